"""Run each document as a row of its own, for models that would mix the documents of a packed row.

1. The documents form groups, each of which is a batch. The plan says which may share one.
2. The model's body runs once for each group.
3. The groups' hidden states go back to their places in the packed rows, where the head and the loss find them.

A transformers model is cut at its inner model, so that its router logits are put back too. Any other model is cut at
its heads. Both hold for one call in one thread.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_chunkce._compat.transformers_attention import pretrained_modules
from lit_chunkce._untraced import untraced
from lit_chunkce.documents import Documents, Span
from lit_chunkce.head.capture.heads import replacing_head_input
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.model.flow import tensors_in
from lit_chunkce.model.override import overriding
from lit_chunkce.model.wrappers import base_model, is_under_fsdp
from lit_chunkce.ops.sharding import is_distributed
from lit_chunkce.packing.far_targets import SkipLosses
from lit_chunkce.packing.plan import EndOfCall, Inputs, Observer, Plan, as_arguments, as_inputs, describes_packing
from lit_chunkce.packing.prefixes import Branches
from lit_chunkce.packing.running import Step, carry_into_backward


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(type(module).forward).parameters


def required_by(module: nn.Module) -> set[str]:
    named = {name: p for name, p in parameters_of(module).items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return {name for name, parameter in named.items() if parameter.default is parameter.empty}


def is_sharded(model: nn.Module) -> bool:
    """Whether every rank has to call the model equally often."""
    return is_distributed() and (is_under_fsdp(model) or any(hasattr(p, "ds_id") for p in model.parameters()))


def most_on_any_rank(model: nn.Module, count: int, device: torch.device) -> int:
    if not is_sharded(model):
        return count
    most = torch.tensor(int(count), device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def per_token(hidden: Tensor, shape: tuple[int, int]) -> Tensor:
    """A head's input as [batch, sequence, ...], whether it was flattened or lacks the last positions."""
    if hidden.ndim == 2 and len(hidden) % shape[0] == 0:
        hidden = hidden.unflatten(0, (shape[0], len(hidden) // shape[0]))
    if hidden.ndim < 3 or len(hidden) != shape[0] or hidden.shape[1] > shape[1]:
        raise ValueError(f"Hidden states of shape {tuple(hidden.shape)} do not line up with tokens of shape {shape}.")
    missing = shape[1] - hidden.shape[1]
    return torch.cat([hidden, hidden.new_zeros((shape[0], missing, *hidden.shape[2:]))], 1) if missing else hidden


def is_per_row(value: Tensor, rows: int, is_pretrained: bool) -> bool:
    """transformers lists all the images of a batch in one tensor, whichever rows they are in."""
    return len(value) == rows and (value.ndim <= 2 or not is_pretrained)


class Groups:
    """The documents of ``step``, regrouped with the longest first. Each group becomes the step's layout in turn."""

    def __init__(self, model: nn.Module, plan: Plan, step: Step, observer: Observer) -> None:
        self.documents, self.plan, self.step, self.observer = step.documents, plan, step, observer
        self.is_pretrained = bool(pretrained_modules(model))
        self.groups: list[list[Span]] = []
        wasted = 0
        for span in sorted(self.documents.real, key=lambda span: -span.length):
            group = self.groups[-1] if self.groups and plan.sharing != "none" else []
            wasted += group[0].length - span.length if group else 0
            if not group or wasted > (64 + len(group) * group[0].length // 8 if plan.sharing != "equal" else 0):
                self.groups.append(group := [])
                wasted = 0
            group.append(span)
        self.real_groups = len(self.groups)
        # A sharded model communicates in each call. A rank with fewer groups repeats a document, and drops the result.
        spare = most_on_any_rank(model, len(self.groups), self.documents.device) - len(self.groups)
        self.groups += [self.groups[-1][-1:]] * spare

    def __len__(self) -> int:
        return len(self.groups)

    def shape(self, index: int) -> tuple[int, int]:
        return len(self.groups[index]), self.groups[index][0].length

    def start(self, index: int, inputs: Inputs, required: Collection[str], takes_mask: bool) -> Inputs:
        """The arguments for one group, which is to be run next."""
        group, (rows, width), device = self.groups[index], self.documents.shape, self.documents.device
        self.step.documents = layout = Documents.of_lengths([[s.length] for s in group], group[0].length, device)
        steps = torch.arange(group[0].length, device=device)
        spans = torch.tensor([span[:3] for span in group], device="cpu").to(device, non_blocking=True)
        row, start, length = spans.T[:, :, None]
        inside = steps.minimum(length - 1)  # the padding repeats the last token
        regrouped: Inputs = {}
        for name, value in inputs.items():
            if name == "attention_mask" or describes_packing(name, value, (rows, width)):
                continue
            if name == "position_ids" and value is not None:
                positions = value.expand(*value.shape[:-2], rows, width)[..., row, start + inside] + steps - inside
                if self.plan.counts_from_zero or name in required or (positions != steps).any():
                    regrouped[name] = positions
            elif hasattr(value, "get_seq_length") and value.get_seq_length():  # each call would add its tokens to it
                raise UnsupportedModelError(
                    "This model's packed documents each need a row of their own, but it starts from a filled cache, "
                    "as prefix tuning does. Give it one document a row (packing=False)."
                )
            elif not isinstance(value, Tensor) or value.ndim == 0:
                regrouped[name] = value
            elif value.shape[:2] in ((rows, width), (1, width)):
                regrouped[name] = value.expand(rows, *value.shape[1:])[row, start + inside]
            elif is_per_row(value, rows, self.is_pretrained):
                regrouped[name] = value[row[:, 0]]
            else:
                raise UnsupportedModelError(
                    f"This model's packed documents each need a row of their own, but {name!r} of shape "
                    f"{tuple(value.shape)} cannot be split among them. Give it one document a row (packing=False)."
                )
        if "attention_mask" in required or (takes_mask and layout.has_padding):
            mask = layout.attention_mask()
            regrouped["attention_mask"] = torch.ones_like(mask) if self.plan.sharing == "extended" else mask
        self.observer.group_starts(regrouped, layout.shape)
        return regrouped

    @untraced
    def merge(self, outputs: list[Any]) -> Any:
        """One output for the packed rows, from one for each group."""
        last = outputs[-1]
        if isinstance(last, Mapping):
            merged: Any = copy.copy(last)
            for name in last:
                merged[name] = self.merge([output[name] for output in outputs])
            return merged
        if isinstance(last, (tuple, list)):
            return tuple(self.merge(list(items)) for items in zip(*outputs, strict=True))
        if not isinstance(last, Tensor):
            return last
        shapes = list(enumerate(map(self.shape, range(len(self)))))
        if last.ndim == 0:  # a mean over tokens
            counts = [sum(s.length for s in group) * (i < self.real_groups) for i, group in enumerate(self.groups)]
            merged = sum(output * (count / sum(counts)) for output, count in zip(outputs, counts, strict=True))
        elif all(outputs[index].shape[:2] == shape and last.ndim > 2 for index, shape in shapes):
            merged = self._put_back([output.flatten(0, 1) for output in outputs]).unflatten(0, self.documents.shape)
        elif all(len(outputs[index]) == shape[0] * shape[1] for index, shape in shapes):
            merged = self._put_back(outputs)
        else:
            return None  # such as attention weights, which have no place in a packed row
        return self.observer.merged(merged, outputs)

    def _put_back(self, outputs: list[Tensor]) -> Tensor:
        sources: dict[Span, int] = {}
        offset = 0
        for group in self.groups[: self.real_groups]:
            sources |= {span: offset + place * group[0].length for place, span in enumerate(group)}
            offset += len(group) * group[0].length
        documents = self.documents
        # The padding gets the first token's values: they are finite, and no loss reads them.
        index = documents.per_token([sources.get(span, 0) for span in documents.spans])
        index = (index + documents.position_ids() * documents.attention_mask()).flatten()
        return torch.cat(outputs).index_select(0, index.to(outputs[0].device))


class _BranchRow(Groups):
    """One group of one row, which holds each distinct token of the documents once."""

    def __init__(self, branches: Branches, plan: Plan, step: Step, observer: Observer) -> None:
        self.documents, self.plan, self.step, self.observer = step.documents, plan, step, observer
        self.branches, self.groups, self.real_groups = branches, [list(branches.spans)], 1
        self.given: list[Tensor] = []

    def shape(self, index: int) -> tuple[int, int]:
        return self.branches.shape

    @untraced
    def start(self, index: int, inputs: Inputs, required: Collection[str], takes_mask: bool) -> Inputs:
        shape, sources = self.documents.shape, self.branches.sources
        row = {name: value for name, value in inputs.items() if not describes_packing(name, value, shape)}
        for name, value in row.items():
            if isinstance(value, Tensor) and value.shape[:2] in (shape, (1, shape[1])):
                flat = value.expand(shape[0], *value.shape[1:]).flatten(0, 1)
                row[name] = flat.index_select(0, sources.to(value.device))[None]
        # Without a mask, transformers would look for documents in the positions.
        if takes_mask or row.get("attention_mask") is not None:
            row["attention_mask"] = self.branches.attention_mask()
        self.step.documents, self.step.position_ids = self.branches, row.get("position_ids")
        self.given = list(tensors_in(row))
        return row

    @untraced
    def _put_back(self, outputs: list[Tensor]) -> Tensor:
        if self.step.is_recomputed:
            carry_into_backward(self.step, outputs, self.given)
        return outputs[0].index_select(0, self.branches.places.to(outputs[0].device))


def groups_of(model: nn.Module, plan: Plan, step: Step, observer: Observer | None) -> Groups:
    if plan.branches is not None:
        return _BranchRow(plan.branches, plan, step, observer or Observer())
    return Groups(model, plan, step, observer or Observer())


@contextlib.contextmanager
def split_in_body(bodies: list[nn.Module], groups: Groups) -> Iterator[None]:
    """The outermost of ``bodies`` that is called runs once for each group."""
    merges, is_running = 0, False

    def run(body: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal merges, is_running
        if is_running:
            return forward(*args, **kwargs)
        is_running = True
        try:
            calls = _calls(body, groups, args, kwargs, whole=())
            merged = groups.merge([forward(*args, **kwargs) for args, kwargs in calls])
        finally:
            is_running = False
        merges += 1
        return merged

    with contextlib.ExitStack() as stack:
        for body in bodies:
            stack.enter_context(
                overriding(body, forward=functools.wraps(body.forward)(functools.partial(run, body, body.forward)))
            )
        yield
    if not merges:
        raise RuntimeError("Each packed document was to get a row, but the model did not call its inner model.")


@contextlib.contextmanager
def split_until_heads(model: nn.Module, groups: Groups, whole: Collection[str | None]) -> Iterator[None]:
    """All groups but the last stop at the last head. In the last one's call, each head gets the hidden states of all.

    The arguments that are named in ``whole`` are the labels, which stay in packed rows.
    """
    forward, head_calls, is_merged = model.forward, groups.plan.head_calls[model.training], False
    inputs: list[list[Tensor]] = []  # for each group so far, those of its heads
    dropped: dict[int, int] = {}  # how many positions at a row's end each head does not get

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        inputs.clear()
        for given, named in _calls(base_model(model), groups, args, kwargs, whole):
            inputs.append([])
            if len(inputs) == len(groups):
                return forward(*given, **named)
            with contextlib.suppress(EndOfCall), SkipLosses() if head_calls > 1 else contextlib.nullcontext():
                forward(*given, **named)

    def change(hidden: Tensor) -> Tensor:
        nonlocal is_merged
        (rows, length), head = groups.shape(len(inputs) - 1), len(inputs[-1])
        inputs[-1].append(per_token(hidden, (rows, length)))
        dropped.setdefault(head, length - (len(hidden) // rows if hidden.ndim == 2 else hidden.shape[1]))
        if len(inputs) < len(groups):
            if head + 1 == head_calls:
                raise EndOfCall
            return hidden
        if any(len(earlier) <= head for earlier in inputs):
            raise UnsupportedModelError(f"{type(model).__name__} calls its heads more often than it first did.")
        merged, is_merged = groups.merge([earlier[head] for earlier in inputs]), True
        merged = merged[:, : merged.shape[1] - dropped[head]] if dropped[head] else merged
        return merged.flatten(0, 1) if hidden.ndim == 2 else merged  # type: ignore[no-any-return]

    with overriding(model, forward=run), changing_head_inputs(model, groups.plan, change):
        yield
    if not is_merged:
        raise UnsupportedModelError(
            f"The packed documents of {type(model).__name__} each need a row of their own, and only a chunked head "
            "puts them back together. Call the model with its labels."
        )


@contextlib.contextmanager
def changing_head_inputs(model: nn.Module, plan: Plan, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Each head, chunked or not, gets ``change`` of the hidden states that the model gives it."""

    def changed(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return forward(change(hidden))

    with contextlib.ExitStack() as stack:
        stack.enter_context(replacing_head_input(change))
        for head in map(model.get_submodule, plan.other_heads):
            stack.enter_context(overriding(head, forward=functools.partial(changed, head.forward)))
        yield


def _calls(
    module: nn.Module, groups: Groups, args: tuple[Any, ...], kwargs: dict[str, Any], whole: Collection[str | None]
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments of ``module`` for each group in turn. Those named in ``whole`` stay as they are."""
    parameters = parameters_of(module)
    names = [name for name, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]
    inputs = as_inputs(args, kwargs)
    if 1 < len(args) <= len(names):  # the mask and the positions are known by their names
        inputs = as_inputs(args[:1], dict(zip(names[1:], args[1:], strict=False)) | kwargs)
    kept = {name: inputs.pop(name) for name in whole if name is not None and name in inputs}
    for index in range(len(groups)):
        given, named = as_arguments(groups.start(index, inputs, required_by(module), "attention_mask" in parameters))
        yield given, named | kept
