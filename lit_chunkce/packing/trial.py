"""Find out, on two tiny packed rows, the cheapest plan under which a model's documents do not affect each other.

1. Three of the rows' documents run alone, through the untouched model.
2. Under each plan in turn, the rows must give those documents the same hidden states. Kernels round differently for
   other shapes, so the allowance is measured, by a run in which every matmul is off by one rounding.
3. Where the rows stay packed, the document between them is made of NaN. Any convolution, recurrence or masked
   product carries that across, however small its weights are, even if they are still zero.
4. If no plan passes so, the model may still keep them apart with a mask of its own, and is tried without the NaN.

Dropout is off, also where it ignores eval mode. A model that is random in some other way cannot be compared, so it
gets the plan that is right by construction. On meta and fake weights, a plan passes if the model runs under it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.capture import has_values
from lit_chunkce._compat.modules import may_be_state
from lit_chunkce.backbone.token_wise import ROUTING, rounding_allowance
from lit_chunkce.documents import Documents, Span
from lit_chunkce.head.capture.routing import overriding, without_dropout
from lit_chunkce.packing.apart import Inputs, is_per_row, most_on_any_rank
from lit_chunkce.packing.document_mask import LENGTH_ARGUMENTS, MaskRequest, document_masks
from lit_chunkce.packing.plans import HiddenStatesCall, ModelCall, Plan, uncompiled

Call = ModelCall | HiddenStatesCall
_WIDTH = 23  # a prime, so that a range of this length is a range of places in the row
_IN_TRANSFORMERS = (Plan(masks=True), Plan(masks=True, apart=True, pad=True))
_APART = (Plan(apart=True, pad=True), Plan(apart=True))


@dataclass
class Outcome:
    """The ``plan`` that passed, or else the ``failure``. With both, the plan could not be checked."""

    plan: Plan | None
    failure: str = ""
    is_reported: bool = False


def choose_plan(call: Call, inputs: Inputs, real: Documents, token_ids: Tensor | None) -> Outcome:
    """``inputs`` are a real call's, for a batch with these documents and ``token_ids``."""
    width = min(max(real.shape[1], 4), _WIDTH)
    third = width // 3
    rows = [[third, 1 + third // 4, width - third - 1 - third // 4], [1 + third // 2, third]]  # two are equally long
    documents = Documents.of_lengths(rows, width, real.device)
    first, poisoned, last, _, beside_padding = documents.real
    with torch.no_grad(), uncompiled(), _leaving_no_trace(call.model, real.device):
        tiny, notes = _tiny_inputs(inputs, real, documents, token_ids, bool(call.pretrained)), _Notes()
        if call.takes_positions and isinstance(call, ModelCall):
            tiny.setdefault("position_ids", documents.position_ids())
        try:
            with notes:
                alone = {span: _alone(call, tiny, documents, span, notes) for span in (first, last, beside_padding)}
                again = _alone(call, tiny, documents, last, notes)
                notes.jitters = True
                jittered = _alone(call, tiny, documents, last, notes)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = f"it does not run on a short document ({type(error).__name__}: {error})"
            return Outcome(Plan() if call.takes_positions else None, failure)

        plans = [*_IN_TRANSFORMERS, *_APART] if call.pretrained else [Plan(), *_APART]
        is_random = has_values(again) and not _agree(again, alone[last], notes.allowance)
        if has_values(jittered):
            notes.allowance = max(notes.allowance, min(2 * _errors(jittered, again).median().item(), 0.5))
        if most_on_any_rank(call.model, is_random, real.device):
            plans, alone = plans[-1:], {}
        failure = ""
        for plan in plans:
            if plan.apart and not call.bodies and (notes.sums_tokens or (notes.routes and call.computes_loss)):
                failure = "it seems to compute a loss of its own over all tokens, such as a router's"
                break
            failure = _try_plan(call, plan, tiny, documents, alone, None if plan.apart else poisoned, notes.allowance)
            if not most_on_any_rank(call.model, bool(failure), real.device):
                return Outcome(plan)
        failure = failure or "it failed on another rank"
        if not alone:
            return Outcome(Plan() if call.takes_positions else None, failure)
        leaks = _try_plan(call, Plan(), tiny, documents, alone, None, notes.allowance)
        return Outcome(None, failure) if most_on_any_rank(call.model, bool(leaks), real.device) else Outcome(Plan())


def _try_plan(
    call: Call,
    plan: Plan,
    inputs: Inputs,
    documents: Documents,
    alone: dict[Span, Tensor],
    poisoned: Span | None,
    allowance: float,
) -> str:
    """Why the plan fails, or nothing."""
    notes = _Notes()
    try:
        with _poisoned(call.model, inputs, documents, poisoned) as given, notes:
            hidden = call.hidden(plan, documents, given)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it fails on them ({type(error).__name__}: {error})"
    if plan.masks and not plan.apart and notes.counts_places:  # its effect may start only after thousands of tokens
        return "it counts places in the row, not in the document"
    for span, expected in alone.items() if has_values(hidden) else ():
        if not _agree(hidden[span.row, span.start : span.start + span.length], expected, allowance):
            return "a document's hidden states depend on what else is in the batch"
    return ""


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Each token's relative error, but for the last: some models drop that position before the head."""
    found, expected = (x[: max(len(x) - 1, 1)].flatten(1).float() for x in (found, expected))
    errors: Tensor = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors


def _agree(found: Tensor, expected: Tensor, allowance: float) -> bool:
    # The median overlooks a router's near tie. The first token shows a look at the ids before it, as n-grams take.
    errors = _errors(found, expected) / allowance
    return bool(errors.isfinite().all() and errors.quantile(0.5, interpolation="higher") <= 1 and errors[0] <= 4)


def _tiny_inputs(inputs: Inputs, real: Documents, tiny: Documents, ids: Tensor | None, is_pretrained: bool) -> Inputs:
    """Arguments like the real ones, for the tiny rows. ``ids`` are the real token ids."""
    places = torch.arange(tiny.shape[0] * tiny.shape[1], device=tiny.device).view(tiny.shape)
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
        elif value is ids and value.ndim == 2 and has_values(value):  # the real row may be all padding, or all image
            made[name] = (places + 3) % (int(value.long().max()) + 1)
        elif value.shape[:2] in (real.shape, (1, real.shape[1])):
            made[name] = value[0, places % real.shape[1]]
        elif is_per_row(value, real.shape[0], is_pretrained):
            made[name] = value[:1].expand(tiny.shape[0], *value.shape[1:])
        elif not is_pretrained:
            made[name] = value
    return made


def _alone(call: Call, inputs: Inputs, documents: Documents, span: Span, notes: "_Notes") -> Tensor:
    one = Documents.of_lengths([[span.length]], span.length, documents.device)
    row, places = slice(span.row, span.row + 1), slice(span.start, span.start + span.length)
    given: Inputs = {}
    for name, value in inputs.items():
        if name == "position_ids" and value is not None:
            if name in call.required:
                given[name] = value[..., row, places]
        elif isinstance(value, Tensor) and value.shape[:1] == documents.shape[:1]:
            given[name] = value[row, places] if value.shape[:2] == documents.shape else value[row]
        else:
            given[name] = value
    notes.is_before_head = True
    with document_masks(MaskRequest(one, True, only_flex=True)) if call.pretrained else contextlib.nullcontext():
        return call.hidden(None, one, given, reached_head=lambda: setattr(notes, "is_before_head", False))[0]


@contextlib.contextmanager
def _poisoned(model: nn.Module, inputs: Inputs, documents: Documents, span: Span | None) -> Iterator[Inputs]:
    """The embeddings of this document are NaN inside, whether the model looks them up or is given them."""
    if span is None:
        yield inputs
        return

    def poison(value: Any) -> Any:
        is_embedded = type(value) is Tensor and value.is_floating_point() and value.ndim > 2
        if is_embedded and value.shape[:2] == documents.shape:
            value = value.clone()
            value[span.row, span.start : span.start + span.length] = torch.nan
        return value

    def embed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return poison(forward(*args, **kwargs))

    with contextlib.ExitStack() as stack:
        for part in model.modules():
            if isinstance(part, nn.Embedding):
                stack.enter_context(overriding(part, forward=functools.partial(embed, part.forward)))
        yield {name: poison(value) for name, value in inputs.items()}


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """No dropout inside. Afterwards the running statistics, the random state and the logs are as they were."""
    buffers = [
        (part, name, buffer, buffer.clone())
        for part in model.modules()
        for name, buffer in part.named_buffers(recurse=False)
        if may_be_state(buffer)
    ]
    lists = [(v, len(v)) for part in model.modules() for v in vars(part).values() if type(v) is list]
    loggers = [
        part for part in model.modules() if callable(getattr(type(part), "log_dict", None)) and "log" not in vars(part)
    ]
    devices = [] if device.type in ("cpu", "meta") else [device]
    try:
        for part in loggers:  # a LightningModule may log in its forward
            vars(part)["log"] = lambda *_, **__: None
        with without_dropout(model), torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        for part in loggers:
            vars(part).pop("log", None)
        for collected, length in lists:  # such as the losses of routers
            del collected[length:]
        for part, name, buffer, saved in buffers:
            # A quantizer's observer also records in eval mode, and would keep the NaN.
            now = getattr(part, name)
            if now is buffer and buffer.shape == saved.shape and not torch.equal(buffer, saved):
                buffer.copy_(saved)
            elif now is not buffer and isinstance(now, Tensor) and now.isnan().any():
                setattr(part, name, saved)


class _Notes(TorchFunctionMode):
    """What a forward does that no comparison of hidden states would show. It also switches dropout off."""

    def __init__(self) -> None:
        super().__init__()
        self.routes = self.sums_tokens = self.counts_places = self.jitters = False
        self.is_before_head, self.allowance = True, 5e-4
        self._places: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.startswith("dropout") and args:
            return args[0]
        if name == "scaled_dot_product_attention":
            by_place = len(args) > 4
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if by_place else (args, kwargs | {"dropout_p": 0.0})
        result = func(*args, **kwargs)
        self.routes |= name in ROUTING
        if not isinstance(result, Tensor):
            return result
        is_float = result.is_floating_point()
        if name in ("linear", "matmul", "addmm") and is_float:
            self.allowance = max(self.allowance, rounding_allowance(result))
            if self.jitters and type(result) is Tensor:
                result = result + result * (torch.rand_like(result) - 0.5) * (2 * torch.finfo(result.dtype).eps)
        self.sums_tokens |= self.is_before_head and name in ("mean", "sum") and is_float and result.ndim == 0
        is_places = name == "arange" and len(result) == _WIDTH
        if is_places or (args and any(args[0] is places for places in self._places)):
            self.counts_places |= is_float
            if result.dtype != torch.bool:
                self._places.append(result)
        return result
