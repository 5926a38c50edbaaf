"""Find out, on two tiny packed rows, the cheapest plan under which a model's documents do not affect each other.

1. Three of the rows' documents run alone, through the untouched model.
2. Under each plan in turn, the rows must give those documents the same hidden states.
3. Where the rows stay packed, the document between them is made of NaN. Any convolution, recurrence or masked
   product carries that across, however small its weights are, even if they are still zero.

Meta and fake weights give no values. A plan passes there if the model runs under it.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.modules import has_values, may_be_state
from lit_chunkce.backbone.apart import Inputs, hooked, most_on_any_rank
from lit_chunkce.backbone.document_mask import LENGTH_ARGUMENTS, MaskRequest, document_masks
from lit_chunkce.backbone.documents import Documents, Span
from lit_chunkce.backbone.plans import HiddenStatesCall, ModelCall, Plan, uncompiled
from lit_chunkce.backbone.token_wise import ROUTING, rounding_allowance

Call = ModelCall | HiddenStatesCall
_WIDTH = 23  # a prime, so that a range of this length is a range of places in the row
_IN_TRANSFORMERS = (Plan(masks=True), Plan(masks=True, apart=True, pad=True))
_APART = (Plan(apart=True, pad=True), Plan(apart=True))


@dataclass
class Outcome:
    """The ``plan`` that passed, or else the ``failure``."""

    plan: Plan | None
    failure: str = ""
    is_reported: bool = False


def choose_plan(call: Call, inputs: Inputs, real: Documents, token_ids: Tensor | None) -> Outcome:
    """``inputs`` are a real call's, for a batch with these documents and ``token_ids``."""
    width = min(max(real.shape[1], 4), _WIDTH)
    third = width // 3
    rows = [[third, 1 + third // 4, width - third - 1 - third // 4], [1 + third // 2, width // 2 - (width < 6)]]
    documents = Documents.of_lengths(rows, width, real.device)
    first, poisoned, last, _, beside_padding = documents.real
    plans = (*_IN_TRANSFORMERS, *_APART) if call.pretrained else (Plan(), *_APART)

    with torch.no_grad(), uncompiled(), _leaving_no_trace(call.model, real.device):
        tiny, ids = _tiny_inputs(inputs, real, documents, token_ids)
        notes = _Notes()
        try:
            with notes:
                alone = {span: _alone(call, tiny, documents, span, notes) for span in (first, last, beside_padding)}
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Outcome(None, f"it does not run on a short document ({type(error).__name__}: {error})")
        failure = ""
        for plan in plans:
            if plan.apart and not call.bodies and (notes.sums_tokens or (notes.routes and call.computes_loss)):
                return Outcome(None, "it seems to compute a loss of its own over all tokens, such as a router's")
            failure = _try_plan(call, plan, tiny, documents, alone, (ids, poisoned), notes.allowance)
            if not most_on_any_rank(call.model, bool(failure), real.device):
                return Outcome(plan)
    return Outcome(None, failure or "it failed on another rank")


def _try_plan(
    call: Call,
    plan: Plan,
    inputs: Inputs,
    documents: Documents,
    alone: dict[Span, Tensor],
    poison: tuple[Tensor | None, Span],
    allowance: float,
) -> str:
    """Why the plan fails, or nothing."""
    notes = _Notes()
    try:
        with contextlib.nullcontext(inputs) if plan.apart else _poisoned(call.model, inputs, *poison) as given, notes:
            hidden = call.hidden(plan, documents, given)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it fails on them ({type(error).__name__}: {error})"
    if plan.masks and not plan.apart and notes.counts_places:  # its effect may start only after thousands of tokens
        return "it counts places in the row, not in the document"
    for span, expected in alone.items() if has_values(hidden) else ():
        found = hidden[span.row, span.start : span.start + span.length]
        # Some models drop the last position before the head. The median overlooks a router's coin toss.
        found, expected = (x[: max(span.length - 1, 1)].flatten(1).float() for x in (found, expected))
        excess = (found - expected).norm(dim=1) - allowance * expected.norm(dim=1)
        if not (excess.isfinite().all() and excess.median() <= 0):
            return "a document's hidden states depend on what else is in the batch"
    return ""


def _tiny_inputs(
    inputs: Inputs, real: Documents, tiny: Documents, token_ids: Tensor | None
) -> tuple[Inputs, Tensor | None]:
    """Arguments like the real ones, for the tiny rows, and the token ids among them."""
    ids = None
    if token_ids is not None:
        known = int(token_ids.long().max()) + 1 if has_values(token_ids) else 1
        count = tiny.shape[0] * tiny.shape[1] * token_ids[0, 0].numel()
        ids = (torch.arange(3, 3 + count, device=tiny.device) % known).view(*tiny.shape, *token_ids.shape[2:])
    made: Inputs = {}
    for name, value in inputs.items():
        if name in (*LENGTH_ARGUMENTS, "seq_idx"):
            continue
        if not isinstance(value, Tensor) or value.ndim == 0:
            made[name] = value
        elif name == "position_ids":
            made[name] = tiny.position_ids().expand(*value.shape[:-2], *tiny.shape)
        elif name == "attention_mask":
            made[name] = tiny.attention_mask().to(value.dtype)
        elif value is token_ids or name in (0, "input_ids"):
            made[name] = ids
        elif value.shape[:2] in (real.shape, (1, real.shape[1])):
            like = value[:1, :1].expand(*tiny.shape, *value.shape[2:]).contiguous()
            made[name] = torch.randn_like(like) if name == "inputs_embeds" else like
        elif len(value) == real.shape[0] and value.ndim <= 2:
            made[name] = value[:1].expand(tiny.shape[0], *value.shape[1:])
    return made, ids


def _alone(call: Call, inputs: Inputs, documents: Documents, span: Span, notes: "_Notes") -> Tensor:
    one = Documents.of_lengths([[span.length]], span.length, documents.device)
    row, places = slice(span.row, span.row + 1), slice(span.start, span.start + span.length)
    given: Inputs = {}
    for name, value in inputs.items():
        if name == "position_ids" and value is not None:
            if name in call.required:
                given[name] = value[..., row, places]
        elif isinstance(value, Tensor) and value.ndim:
            given[name] = value[row, places] if value.shape[:2] == documents.shape else value[row]
        else:
            given[name] = value
    notes.is_before_head = True
    with document_masks(MaskRequest(one, True, only_flex=True)) if call.pretrained else contextlib.nullcontext():
        return call.hidden(None, one, given, at_head=lambda: setattr(notes, "is_before_head", False))[0]


@contextlib.contextmanager
def _poisoned(model: nn.Module, inputs: Inputs, ids: Tensor | None, span: Span) -> Iterator[Inputs]:
    def poison(embedded: Tensor) -> Tensor:
        embedded = embedded.clone()
        embedded[span.row, span.start : span.start + span.length] = torch.nan
        return embedded

    def after_embedding(_: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any) -> Tensor | None:
        fits = ids is not None and args and isinstance(output, Tensor) and output.shape[:2] == ids.shape[:2]
        return poison(output) if fits and has_values(output) else None

    if inputs.get("inputs_embeds") is not None:
        inputs = inputs | {"inputs_embeds": poison(inputs["inputs_embeds"])}
    with hooked(*((part, "after", after_embedding) for part in model.modules() if isinstance(part, nn.Embedding))):
        yield inputs


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """No dropout inside. Afterwards the modes, the running statistics and the random state are as they were."""
    modes = {part: part.training for part in model.modules()}
    buffers = [
        (part, name, buffer, buffer.clone())
        for part in modes
        for name, buffer in part.named_buffers(recurse=False)
        if may_be_state(buffer)
    ]
    devices = [] if device.type in ("cpu", "meta") else [device]
    try:
        for part in modes:
            part.training = False  # not eval(), which some adapters take as the sign to merge
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode
        for part, name, buffer, saved in buffers:
            # A quantizer's observer also records in eval mode, and would keep the NaN.
            now = getattr(part, name)
            if now is buffer and buffer.shape == saved.shape and not torch.equal(buffer, saved):
                buffer.copy_(saved)
            elif now is not buffer and isinstance(now, Tensor) and now.isnan().any():
                setattr(part, name, saved)


class _Notes(TorchFunctionMode):
    """What a forward does that no comparison of hidden states would show."""

    def __init__(self) -> None:
        super().__init__()
        self.routes = self.sums_tokens = self.counts_places = False
        self.is_before_head, self.allowance = True, 1e-4
        self._places: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.routes |= name in ROUTING
        if not isinstance(result, Tensor):
            return result
        is_float = result.is_floating_point()
        if name in ("linear", "matmul", "addmm"):
            self.allowance = max(self.allowance, rounding_allowance(result))
        self.sums_tokens |= self.is_before_head and name in ("mean", "sum") and is_float and result.ndim == 0
        is_places = name == "arange" and len(result) == _WIDTH
        if is_places or (args and any(args[0] is places for places in self._places)):
            self.counts_places |= is_float
            if result.dtype != torch.bool:
                self._places.append(result)
        return result
