"""One step's figures, the parts of its peak and its line over time, from a probe's spans."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import nn

from lit_chunkce.memory.places import Place
from lit_chunkce.memory.probes import Span, storages_of

MIB = 2**20
PARTS = ("parameters_mib", "gradients_mib", "optimizer_state_mib", "activations_mib", "other_mib")
_TIME_SLICES = 300  # a timeline keeps the first, lowest, highest and last point of each


class Holdings(NamedTuple):
    """The bytes that can be counted by looking at the model and its optimizers. Buffers go with the parameters."""

    parameters: int = 0
    gradients: int = 0
    optimizer_state: int = 0


class Point(NamedTuple):
    seconds: float
    mib: float
    phase: str
    place: Place | None


def holdings_of(models: list[nn.Module], optimizers: Iterable[Any], device: torch.device) -> Holdings:
    parameters = [parameter for model in models for parameter in model.parameters()]
    buffers = [buffer for model in models for buffer in model.buffers()]
    states = [state for optimizer in optimizers for state in getattr(optimizer, "state", {}).values()]
    groups: list[Iterable[object]] = [
        [*parameters, *buffers],
        [parameter.grad for parameter in parameters if parameter.is_leaf],
        [value for state in states if isinstance(state, dict) for value in state.values()],
    ]
    return Holdings(*(sum(storage.nbytes() for storage in storages_of(group, device)) for group in groups))


class StepMemory:
    """Collects the laps of one optimizer step."""

    def __init__(self) -> None:
        self.figures: dict[str, float] = {}  # in MiB, each the worst so far
        self.place: Place | None = None  # at the highest point of forward and backward
        self._peak: dict[str, Any] = {}
        self._highest_pass = -1
        self._unexplained = 0  # what was in use at the start, and is none of the holdings
        self._timeline: list[Point] = []

    def start(self, baseline: int, holdings: Holdings) -> None:
        if "baseline_mib" not in self.figures:
            self.figures["baseline_mib"], self._unexplained = baseline / MIB, max(0, baseline - sum(holdings))

    def note(self, name: str, size: int) -> None:
        self.figures[name] = max(self.figures.get(name, 0.0), size / MIB)

    def add(self, phase: str, spans: list[Span], before: Holdings, after: Holdings, usual: Place | None) -> None:
        """``usual`` is where this phase peaked when modules were last followed. It stands in if now they were not."""
        top = max(spans, key=lambda span: span.peak)
        peak, place = top.peak, top.place or usual
        self.note(f"{phase}_peak_mib", peak)
        if phase != "optimizer" and peak > self._highest_pass:
            self._highest_pass, self.place = peak, place
        if peak > self._peak.get("peak_mib", -1) * MIB:
            holdings = after if phase == "optimizer" else before
            if phase == "backward":
                made = 0 if place is None else place.gradient_bytes
                holdings = holdings._replace(gradients=min(after.gradients, before.gradients + made))
            # What outlasts the span is an activation, or the gradient of one. The rest is temporary.
            lasting = 0 if phase == "optimizer" else max(top.points[0][1], top.points[-1][1]) - self._unexplained
            self._peak = {"peak_mib": peak / MIB, "peak_phase": phase, **_parts(peak, holdings, lasting)}
        if top.place is not None or self._timeline:
            offset = (self._timeline[-1].seconds if self._timeline else 0.0) - spans[0].points[0][0]
            points = [Point(at + offset, size / MIB, phase, span.place) for span in spans for at, size in span.points]
            self._timeline = _thinned(self._timeline + points)

    def peak(self, head: str | None) -> dict[str, Any]:
        """What a record says of the peak. ``head`` is the name of a chunked head."""
        place = (self.place or Place()).in_head(head)
        return self._peak | {"peak_module": place.module, "peak_after": place.after}

    def timeline(self, head: str | None) -> list[tuple[float, float, str, str]]:
        """(seconds, MiB, phase, place in words). Empty unless modules were followed."""
        return [
            (seconds, mib, phase, "" if place is None or phase == "optimizer" else str(place.in_head(head)))
            for seconds, mib, phase, place in self._timeline
        ]


def _parts(peak: int, holdings: Holdings, lasting: int) -> dict[str, float]:
    """The parts add up to the peak."""
    sizes, left = [], peak
    for size in (*holdings, lasting - sum(holdings)):
        sizes.append(max(0, min(size, left)))
        left -= sizes[-1]
    return {name: size / MIB for name, size in zip(PARTS, [*sizes, left], strict=True)}


def _thinned(points: list[Point]) -> list[Point]:
    width = points[-1].seconds / _TIME_SLICES or 1.0
    kept = []
    for _, group in groupby(points, lambda point: (point.phase, point.seconds // width)):
        inside = list(group)
        sizes = [point.mib for point in inside]
        kept += [inside[i] for i in sorted({0, sizes.index(min(sizes)), sizes.index(max(sizes)), len(inside) - 1})]
    return kept


def keep_highest_timeline(history: Iterable[dict[str, Any]]) -> None:
    """A timeline has about a thousand points, so of the older records only the highest keeps its own."""
    for record in sorted((record for record in history if "timeline" in record), key=timeline_peak)[:-1]:
        del record["timeline"]


def timeline_peak(record: Any) -> float:
    return float(max(point[1] for point in record["timeline"]))
