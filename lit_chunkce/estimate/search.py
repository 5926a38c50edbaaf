"""The longest context that fits, from few traces.

Over the length: each stretch of the step is fitted with a line, or a parabola if some array is sequence × sequence.
The next length to try is where the first of them runs out of memory, and bisection takes over where no fit serves.

Over the depth: where a model's blocks are alike, each stretch is linear in their number too, so copies with two and
with four blocks stand in for it. One trace of the whole model decides whether they may.
"""

import copy
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.polynomial import polynomial
from torch import nn

from lit_chunkce.backbone.api import unchunk_backbone
from lit_chunkce.estimate.trace import Setup, Trace, trace_step
from lit_chunkce.model.errors import UnsupportedModelError

STEP, LONGEST = 64, 2**21  # lengths are multiples of the first, up to the second
FIRST_LENGTH = 4352  # past most chunk sizes, and unlike any model's widths
_CLOSE_ENOUGH = 1.02
_MOST_FITS = 10
_DEPTHS = (2, 4)  # even, since many models alternate between two kinds of block


class Tracer(Protocol):
    def __call__(self, length: int, setup: Setup) -> Trace: ...


def longest_context(trace_at: Callable[[int], Trace], memory_mib: float, limit: int, start: int) -> tuple[int, Trace]:
    """The longest length that fits, and its trace. If none does, 0 and the trace of the shortest."""
    traces: dict[int, Trace] = {}
    shortest, start = min(STEP, limit), min(start, limit // 2)
    first = [max(shortest, length // STEP * STEP) for length in (start, 2 * start, 3 * start // 2)]
    length = first[0]
    while True:
        traces[length] = trace = trace_at(length)
        too_long = min((known for known in traces if traces[known].peak_mib > memory_mib), default=limit + 1)
        fits = max((known for known in traces if known < too_long), default=0)
        if too_long == shortest:
            return 0, traces[shortest]
        if fits == limit:
            return limit, traces[limit]
        points = 3 if trace.has_square else 2
        if untried := [known for known in first[:points] if known not in traces]:
            length = untried[0]
            continue
        nearest = sorted(traces, key=lambda known: abs(np.log(known / length)))[:points]
        length = _where_memory_ends({known: traces[known] for known in nearest}, memory_mib, limit)
        close = max(fits * _CLOSE_ENOUGH, fits + STEP)
        fit_agrees = length <= fits * _CLOSE_ENOUGH and length < limit
        is_full = fits and traces[fits].peak_mib * _CLOSE_ENOUGH**2 >= memory_mib
        if fits and (too_long <= min(close, limit) or (fit_agrees and is_full)):
            return fits, traces[fits]
        if fit_agrees or length >= too_long or len(traces) >= _MOST_FITS:  # no polynomial serves, so bisect
            length = min(limit, max(fits + STEP, min((fits + too_long) // 2, 2 * fits) // STEP * STEP))


def _where_memory_ends(traces: dict[int, Trace], memory_mib: float, limit: int) -> int:
    """The length before the first at which some stretch's polynomial through these traces passes the memory."""
    peaks = [trace.stretches.flatten() for trace in traces.values()]
    coefficients = polynomial.polyfit(list(traces), peaks, len(traces) - 1)
    ratio = 1.004  # one grid step, which also leaves the next trace a little room
    lengths = np.append(STEP * ratio ** np.arange(np.log(max(limit / STEP, 1)) / np.log(ratio)), limit)
    fitting = lengths[polynomial.polyval(lengths, coefficients).max(0) <= memory_mib]
    longest = int(fitting.max(initial=0))
    return limit if longest == limit else int(longest / ratio) // STEP * STEP


def make_tracer(module: nn.Module, setup: Setup, length: int) -> Tracer:
    """Traces shallow copies of ``module`` if those predict its step at this length, and otherwise all of it.

    Only the peaks and the host memory of such a trace are those of the whole model.
    """

    def whole(length: int, setup: Setup) -> Trace:
        return trace_step(module, length, setup, names=False)

    stacks = {name: len(part) for name, part in module.named_modules() if isinstance(part, nn.ModuleList)}
    name = max(stacks, key=stacks.__getitem__, default="")
    if stacks.get(name, 0) <= sum(_DEPTHS):
        return whole
    copies = [unchunk_backbone(copy.deepcopy(module)) for _ in _DEPTHS]
    for shallow, depth in zip(copies, _DEPTHS, strict=True):
        del shallow.get_submodule(name)[depth:]  # type: ignore[operator]

    def by_depth(length: int, setup: Setup) -> Trace:
        fewer, more = (trace_step(shallow, length, setup, names=False) for shallow in copies)
        steps = (stacks[name] - _DEPTHS[0]) / (_DEPTHS[1] - _DEPTHS[0])
        stretches = fewer.stretches + steps * (more.stretches - fewer.stretches)
        host_mib = fewer.host_mib + steps * (more.host_mib - fewer.host_mib)
        return more._replace(peak_mib=float(stretches.max()), host_mib=host_mib, stretches=stretches)

    try:
        predicted, true = (tracer(length, setup).stretches for tracer in (by_depth, whole))
    except UnsupportedModelError:
        return whole
    return by_depth if np.allclose(predicted.max(1), true.max(1), rtol=0.005) else whole
