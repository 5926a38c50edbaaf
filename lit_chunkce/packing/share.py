"""``share_prefixes``: documents that start alike compute their common start once.

The model's body gets one row with each distinct token (``prefixes.py``), and its hidden states go back to their places
in the batch before the head (``split.py``). So labels, losses and statistics know nothing of it.

That is right if a token's result depends only on the inputs of its document up to it. The proof for packed rows shows
most of that. Short trials here show the rest: attention is causal, nothing is drawn at random, the body takes no loss
over its tokens, and which of the batch's fields it reads.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.capture import has_values
from lit_chunkce._compat.dispatch import dispatch_mode
from lit_chunkce._compat.transformers_attention import attention_implementation
from lit_chunkce._untraced import uncompiled, untraced, untraced_context
from lit_chunkce.batch import LABEL_KEYS, Batch
from lit_chunkce.documents import Documents
from lit_chunkce.head.forward import ChunkedForward
from lit_chunkce.host_copies import on_host
from lit_chunkce.model.flow import tensors_in
from lit_chunkce.model.random_state import capture_random_state
from lit_chunkce.model.trial import trial
from lit_chunkce.packing.api import outcome_for, whole_rows
from lit_chunkce.packing.calls import Packed, PackedHiddenStates, PackedModel
from lit_chunkce.packing.plan import Inputs, Isolation, Observer, Plan, as_arguments, as_inputs, describes_packing
from lit_chunkce.packing.prefixes import Branches
from lit_chunkce.packing.proof import has_side_losses
from lit_chunkce.packing.samples import SHORT, Samples

_LEAST_SAVING = 1 / 32  # of the tokens. A common start token alone does not repay the gathering.
_WITHOUT_OPERATOR = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data.__get__)  # type: ignore[attr-defined]
_has_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()

Prepared = tuple[Plan, Documents, Inputs]


@dataclass
class _Verdict:
    """Why a model cannot share, or else the inputs that it never reads."""

    reason: str = ""
    unread: frozenset[str | int] = frozenset()


@untraced
def shared_call(
    model: nn.Module, batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any], *,
    chunked: ChunkedForward, isolation: Isolation,
) -> contextlib.AbstractContextManager[dict[str, Any]] | None:  # fmt: skip
    """As ``packed_call``. None if the batch is to run as it would without sharing."""
    call = PackedModel(model, chunked)
    prepared = _prepared(call, batch, as_inputs(args, kwargs), isolation)
    return None if prepared is None else _applying(call, *prepared)


@untraced_context
def _applying(call: PackedModel, plan: Plan, documents: Documents, inputs: Inputs) -> Iterator[dict[str, Any]]:
    with call.applying(plan, documents, inputs):
        yield as_arguments(inputs)[1]


def shared_hidden_states(
    owner: nn.Module, function: Callable[[Mapping[str, Any]], Any], batch: Batch, *, isolation: Isolation
) -> Any:
    """As ``packed_hidden_states``. None if the batch is to run as it would without sharing."""
    call = PackedHiddenStates(owner, function)
    prepared = _prepared(call, batch, as_inputs((), batch.fields), isolation)
    return None if prepared is None else call.run(*prepared)[0]


@untraced
def _prepared(call: Packed, batch: Batch, inputs: Inputs, isolation: Isolation) -> Prepared | None:
    if not has_values(batch.labels):  # an estimate counts every token
        return None
    if isolation in ("split", "none"):
        return _declined(call, "attend_across_documents or document_isolation='split' is set")
    if getattr(getattr(call.base, "config", None), "is_encoder_decoder", False):
        return _declined(call, "it has an encoder and a decoder")
    ids = batch.fields.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.shape != batch.labels.shape or not ids.numel():
        return _declined(call, "its batches do not have input_ids and labels of one shape, [batch, sequence]")
    # The ranks of a sharded model run the proof together, so it comes before anything that depends on values.
    documents = batch.documents or whole_rows((len(ids), ids.shape[1]), ids.device)
    plan, verdict = _judged(call, batch, inputs, documents)
    if verdict.reason:
        return _declined(call, verdict.reason)
    if batch.documents is None and (batch.layout is not None or inputs.get("attention_mask") is not None):
        return _declined(call, "the attention_mask hides more than padding at a row's ends")
    positions = (
        torch.arange(ids.shape[1], device="cpu").expand(ids.shape)
        if batch.layout is None
        else batch.layout.positions().cpu()
    )
    if inputs.get("position_ids") is not None and (batch.layout is None or batch.layout.position_ids is None):
        return _declined(call, "its position_ids are not one number for each token")

    read = {name: x for name, x in _tensors(call, inputs, documents).items() if name not in verdict.unread}
    if others := [name for name, x in read.items() if x.shape != ids.shape or x.requires_grad]:
        return _declined(call, f"it reads {others[0]!r}, which is not one constant for each token")
    known = {id(batch.fields.get(name)): value for name, value in (batch.values or {}).items()}
    features = on_host({str(name): known.get(id(x), x) for name, x in read.items()}, may_wait=True) or {}
    branches = Branches.of(documents, [positions, *features.values()])
    # Left padding always goes this way, so that positions count from each row's first token in every batch.
    saving = 1 - branches.shape[1] / sum(span.length for span in documents.real)
    if saving < _LEAST_SAVING and not documents.has_left_padding:
        return None
    if "position_ids" in call.parameters or inputs.get("position_ids") is not None:
        inputs = inputs | {"position_ids": positions.contiguous().to(ids.device, non_blocking=True)}
    plan, batch.branches = replace(plan, branches=branches), branches
    return plan, documents, call.prepare(plan, documents, inputs)


def _declined(call: Packed, reason: str) -> Prepared | None:
    if call.owner not in _has_warned:
        _has_warned.add(call.owner)
        warnings.warn(
            f"share_prefixes does not apply to {call.name}: {reason}. Each row computes its own start, as it does "
            "without that option.",
            stacklevel=1,
        )
    return None


def _tensors(call: Packed, inputs: Inputs, documents: Documents) -> dict[str | int, Tensor]:
    """The inputs that may tell two tokens apart, besides their positions. A model's labels go to its head."""
    skipped = {"attention_mask", "position_ids", *(() if call.is_hidden_states else (*LABEL_KEYS, call.label_name))}
    return {
        name: value
        for name, value in inputs.items()
        if isinstance(value, Tensor) and value.ndim and name not in skipped
        if not describes_packing(name, value, documents.shape)
    }


def _judged(call: Packed, batch: Batch, inputs: Inputs, documents: Documents) -> tuple[Plan, _Verdict]:
    """The trials run once for each set of inputs, and of modes and dropout rates."""
    outcome = outcome_for(call, batch, inputs, documents, "auto")
    plan = replace(outcome.plan, split="body" if call.bodies else "heads")
    if outcome.plan.split or any(outcome.refusals):
        return plan, _Verdict(outcome.reason or max(outcome.refusals))
    if plan.rescales_rope:
        return plan, _Verdict("its rotary frequencies depend on each row's length")
    if any(attention_implementation(part.config) == "flex_attention" for part in call.pretrained):
        return plan, _Verdict("it uses flex attention")
    modes = [(part.training, isinstance(part, nn.Dropout) and part.p > 0) for part in call.owner.modules()]
    key = frozenset(_tensors(call, inputs, documents)), tuple(modes)
    if key not in outcome.prefix_verdicts:
        samples = Samples(call, inputs, documents, batch.fields["input_ids"])
        try:
            with torch.inference_mode(False), torch.enable_grad(), uncompiled:
                outcome.prefix_verdicts[key] = _try_sharing(samples, plan)
        finally:
            torch.clear_autocast_cache()  # its copies of the weights belong to the trials' graphs
    return plan, outcome.prefix_verdicts[key]


def _try_sharing(samples: Samples, plan: Plan) -> _Verdict:
    call, device = samples.call, samples.real.device
    if has_side_losses(samples, plan, any(part.training for part in call.owner.modules())):
        return _Verdict("it may take a loss over its tokens, such as a router's, which would count a common start once")
    documents, inputs = samples.of(plan, [[SHORT], [SHORT - 2]], SHORT)
    # Each input gets a tensor of its own, so that a read of one is no read of another.
    watched = {name: x.clone() for name, x in _tensors(call, inputs, documents).items()}
    tokens = torch.tensor([[0] * SHORT, [0] * 3 + [1] * (SHORT - 3)], device="cpu")
    try:
        with trial(call.model), _Reads(watched) as reads, dispatch_mode(reads.run):
            call.attempt(replace(plan, split=None), documents, inputs | watched, Observer())
        with trial(call.model):
            before = capture_random_state(device)
            call.attempt(replace(plan, branches=Branches.of(documents, [tokens])), documents, inputs, Observer())
            after = capture_random_state(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return _Verdict(f"it fails on a row of branches ({type(error).__name__}: {str(error).rstrip('.')})")
    if any(not torch.equal(state, after[name]) for name, state in before.items() if isinstance(state, Tensor)):
        return _Verdict("it draws random numbers, as dropout does, and each row needs its own. Set dropout to 0")
    return _Verdict(unread=frozenset(reads.unread))


class _Reads(TorchFunctionMode):
    """Keeps the inputs whose values no operation has used. Operators are to go through ``run``."""

    def __init__(self, inputs: Mapping[str | int, Tensor]) -> None:
        super().__init__()
        self.unread = dict(inputs)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        used = set(map(id, tensors_in([args, kwargs])))
        self.unread = {name: x for name, x in self.unread.items() if id(x) not in used}
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {}) if func in _WITHOUT_OPERATOR else func(*args, **kwargs or {})
