"""``follow_tokens``: run a model in both modes, and down each branch on a length, and collect what reaches what."""

import contextlib
import functools
import gc
import itertools
import pickle
import random
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_chunkce._compat.dispatch import custom_function, dispatch_mode, output_layouts
from lit_chunkce._untraced import uncompiled, untraced
from lit_chunkce.model.flow.findings import Finding
from lit_chunkce.model.flow.functions import FunctionWatcher
from lit_chunkce.model.flow.labels import MOST_TOKENS, Labels, Owners, Record
from lit_chunkce.model.flow.operation import tensors_in
from lit_chunkce.model.flow.operators import follow_operator
from lit_chunkce.model.flow.rules import WITHOUT_LAST
from lit_chunkce.model.flow.tracer import GRADIENTS, WEIGHTS, Tracer
from lit_chunkce.model.snapshot import Attributes
from lit_chunkce.model.trial import trial

Inputs = dict[Any, Any]
_PRIMES = (23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83)
_MOST_BRANCHES = 16


def trace_width(model: nn.Module, *others: int) -> int:
    """A row's length that no other axis in the model is a multiple of. ``others`` are the sizes of further axes."""
    sizes = {size for tensor in itertools.chain(model.parameters(), model.buffers()) for size in tensor.shape}
    return next(prime for prime in _PRIMES if all(size % prime for size in {*sizes, *others} - {0}))


def attention_stand_in(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """For attention that is known to stay inside documents: each token's result takes only its own three vectors.

    All four tensors are [batch, heads, tokens, features]. The result has the heads of ``query``.
    """
    return query.mean(-1, keepdim=True) + key.mean((1, 3), keepdim=True) + value.mean(1, keepdim=True)


@untraced
def follow_tokens(
    model: nn.Module,
    function: Callable[[Inputs], Any],
    inputs: Mapping[Any, Any],
    shape: tuple[int, int],
    *,
    gradients: bool = True,
    by_rows: bool = False,
    shortest: int = 2,
) -> list[Finding]:
    """Every way in which a token's result may depend on more than that token. The model is left as it was.

    Args:
        model: What ``function`` runs. It is put in train mode, and then in eval mode.
        function: From the inputs to a result with the token axes, or a list of such, or a pair of that and any extras.
        inputs: Tensors that have the axes of ``shape``, side by side or as one, belong to those tokens.
        shape: The number of rows, and ``trace_width(model)``.
        gradients: Whether to follow the gradients too.
        by_rows: Report only what crosses between rows. The rows may then have any length.
        shortest: Branches that only a length below this would take are passed over.

    Returns:
        The findings, in the order in which they happened. An empty list means that each token is treated alone.
    """
    if (shape[0] if by_rows else shape[0] * shape[1]) > MOST_TOKENS:
        raise ValueError(f"At most {MOST_TOKENS} tokens can be followed, got rows of shape {shape}.")
    numbers = np.arange(shape[0]).repeat(shape[1]) if by_rows else np.arange(shape[0] * shape[1])
    owners = (numbers + 1).astype(np.uint8).reshape(shape)
    names = {id(module): name for name, module in model.named_modules()}

    def run(training: bool, flipped: Collection[Hashable]) -> Tracer:
        tracer = Tracer(Labels(None if by_rows else shape[1]), names, owners.size, shortest, flipped)
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(gradients),
            trial(model, training=training),
            _eagerly(),
        ):
            try:
                with _reporting_effects(tracer, model):
                    _follow_call(tracer, function, inputs, owners)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                tracer.report("result", Finding("fails", f"{type(error).__name__}: {error}".partition("\n")[0], ""))
        return tracer

    found: dict[Finding, None] = {}
    for training in (True, False):
        tracer = run(training, ())
        _judge_branches(tracer, functools.partial(run, training), found)
        found |= dict.fromkeys(tracer.in_order())
    return list(found)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Nothing is compiled for the short rows, and autocast's copies of the weights pass neither in nor out."""
    torch.clear_autocast_cache()
    try:
        with uncompiled:
            yield
    finally:
        torch.clear_autocast_cache()


@contextlib.contextmanager
def _following(tracer: Tracer) -> Iterator[None]:
    with tracer.running(), FunctionWatcher(tracer), dispatch_mode(functools.partial(follow_operator, tracer)):
        yield


def _judge_branches(taken: Tracer, run: Callable[[Collection[Hashable]], Tracer], known: Collection[Finding]) -> None:
    """A comparison of a length does no harm if its other side raises an error at once, or computes the same."""
    alike: set[Hashable] = set()  # they stay flipped, since one may matter only together with another
    for index, (comparison, (finding, _)) in enumerate(taken.branches.items()):
        if index < _MOST_BRANCHES and replace(finding, target="python") not in known:
            other = run({*alike, comparison})
            is_at_once = comparison in other.branches and other.branches[comparison][1] == len(other.steps)
            if is_at_once and any(found.kind == "fails" for found in other.found):
                continue
            has_no_more = other.found.keys() <= taken.found.keys() and other.branches.keys() <= taken.branches.keys()
            if has_no_more and other.steps == taken.steps:
                alike.add(comparison)
                continue
        taken.report("python", finding)


def _follow_call(tracer: Tracer, function: Callable[[Inputs], Any], inputs: Mapping[Any, Any], owners: Owners) -> None:
    labels, given = tracer.labels, dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, Tensor) and (its := _lined_up(owners, value)) is not None:
            given[name] = value.clone(memory_format=torch.contiguous_format)
            labels.add(given[name], Record(sources=frozenset({str(name)}), is_new=False))
            labels.set_owners(given[name], its)
    with _following(tracer):
        returned = function(given)
    results, extras = returned if isinstance(returned, tuple) else (returned, None)
    tracer.report("result", *(finding for finding, was_enough in tracer.selections.items() if not was_enough))
    for result in tensors_in(results):
        _judge_result(tracer, result, owners)
    tracer.report("extras", *(finding for tensor in tensors_in(extras) for finding in labels.findings(tensor)))


def _judge_result(tracer: Tracer, result: Tensor, owners: Owners) -> None:
    findings = {*tracer.labels.findings(result), *_of_gradients(tracer, result)}
    found, expected = tracer.labels.owners(result), _lined_up(owners, result)
    if expected is None and (expected := _lined_up(owners[:, :-1], result)) is not None:
        findings = {finding for finding in findings if finding.what != WITHOUT_LAST}  # it predicts nothing
    tracer.report("result", *findings)
    if all(finding.kind in ("routes", "random", "place") for finding in findings):
        if found is None or expected is None:
            tracer.report("result", Finding("unknown", "a result without a row for each token", ""))
        elif ((found != expected) & (found > 0)).any():
            tracer.report("result", Finding("mixes", "tokens that do not come back to their places", ""))


def _lined_up(owners: Owners, tensor: Tensor) -> Owners | None:
    """The owners of a tensor that has the token axes, side by side or as one."""
    for arranged in (owners, owners.reshape(-1)):
        for dim in range(tensor.ndim):
            if tensor.shape[dim : dim + arranged.ndim] == arranged.shape:
                return arranged.reshape(arranged.shape + (1,) * (tensor.ndim - dim - arranged.ndim))
    return None


def _of_gradients(tracer: Tracer, result: Tensor) -> Iterator[Finding]:
    """torch's own derivatives cross only where their operators do. A custom function's backward has to be followed."""
    tracer.note_graph(result)
    seen: set[Any] = set()
    waiting: list[Any] = [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        yield from (finding for finding in node.metadata.get(Finding, ()) if not finding.is_bookkeeping)
        function = custom_function(node)
        if function is None or function.__module__.startswith("torch."):
            continue
        gradients = []
        for index, (shape, dtype) in enumerate(output_layouts(node)):
            owners, device = node.metadata.get((Labels, index), (None, result.device))
            gradients.append(gradient := torch.ones(shape, dtype=dtype, device=device))
            tracer.labels.add(gradient, Record(sources=frozenset({GRADIENTS})))
            tracer.labels.set_owners(gradient, owners)
        with torch.no_grad(), _following(tracer):
            returned = node.apply(*gradients)
        # A weight's gradient is a sum over the tokens, and has no token axis.
        for gradient in filter(tracer.labels.has_tokens, tensors_in(returned)):
            yield from tracer.labels.findings(gradient)


@contextlib.contextmanager
def _reporting_effects(tracer: Tracer, model: nn.Module) -> Iterator[None]:
    """What the call leaves behind: replaced attributes and buffers, tensors that it kept, and Python's draws."""
    held, draws = _numbers_and_buffers(model), _python_random_state(model)
    yield
    if _python_random_state(model) != draws:
        tracer.report("python", Finding("random", "Python's or numpy's generator", ""))
    now = _numbers_and_buffers(model)
    for (module, name), value in held.items():
        after = now.get((module, name))
        if after is not value and (isinstance(value, Tensor) or type(after) is not type(value) or after != value):
            tracer.report("state", Finding("state", name, "", module=module))
    tracer.labels.of_views.clear()
    if _kept(tracer):
        gc.collect()
    if kept := _kept(tracer):
        sources = frozenset().union(*(record.sources for record in kept))
        tracer.report("state", Finding("state", "a tensor that outlives the call", "", sources=sources))
        tracer.report("state", *(finding for record in kept for finding in record.findings))


def _kept(tracer: Tracer) -> list[Record]:
    """A table that was computed from the weights alone is only a cache."""
    records = tracer.labels.records.values()
    return [record for record in records if record.sources - {WEIGHTS} or (record.is_new and record.findings)]


def _numbers_and_buffers(model: nn.Module) -> dict[tuple[str, str], Any]:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
        if type(value) in (int, float) or (isinstance(value, Tensor) and not value.requires_grad)
    }


def _python_random_state(model: nn.Module) -> bytes:
    own = [state for _, state in Attributes(list(model.modules())).generators if not isinstance(state, Tensor)]
    return pickle.dumps((random.getstate(), np.random.get_state(), own))
