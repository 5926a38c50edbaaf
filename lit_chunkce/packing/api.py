"""Packed rows: each document gets the result that it would get alone, in memory that is linear in the tokens.

The first packed batch that a model meets starts an analysis (``proof.py``), which chooses a plan (``plan.py``). Each
call then applies that plan to its own documents (``calls.py``). The model and its config are not changed.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.transformers_attention import attention_implementation, inner_models
from lit_chunkce._untraced import untraced, untraced_context
from lit_chunkce.batch import LABEL_KEYS, Batch
from lit_chunkce.documents import Documents
from lit_chunkce.head.forward import ChunkedForward
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.packing.calls import Packed, PackedHiddenStates, PackedModel
from lit_chunkce.packing.plan import Inputs, Isolation, Plan, as_arguments, as_inputs
from lit_chunkce.packing.proof import Outcome, choose_plan
from lit_chunkce.packing.samples import Samples
from lit_chunkce.packing.split import is_sharded

_LONG_ROW = 2048
_WAYS_OUT = (
    "A model that mixes tokens only by lit_chunkce.document_attention, and takes its positions from position_ids, "
    "keeps its rows packed. If yours keeps documents apart in a way of its own, give document_isolation='model', and "
    "confirm it with check_module. You can also use one document a row (packing=False), or let them see each other "
    "(attend_across_documents=True)."
)
_outcomes: weakref.WeakKeyDictionary[nn.Module, dict[object, Outcome]] = weakref.WeakKeyDictionary()
_analysis_lock = threading.RLock()


def packed_call(
    model: nn.Module, batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any], *,
    chunked: ChunkedForward | None, isolation: Isolation = "auto",
) -> contextlib.AbstractContextManager[dict[str, Any]]:  # fmt: skip
    """Gives the ``kwargs`` for one ``model(*args, **kwargs)`` inside, in which ``batch``'s documents stay apart."""
    return _packed_call(model, batch, args, kwargs, chunked, isolation, torch.compiler.is_compiling())


@untraced_context
def _packed_call(
    model: nn.Module, batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any], chunked: ChunkedForward | None,
    isolation: Isolation, is_traced: bool,
) -> Iterator[dict[str, Any]]:  # fmt: skip
    call, inputs = PackedModel(model, chunked), as_inputs(args, kwargs)
    documents, plan = batch.documents, None
    if getattr(getattr(call.base, "config", None), "is_encoder_decoder", False):
        if documents is not None and documents.shares_rows and isolation in ("auto", "split"):
            raise _refusal(call.name, "it has an encoder and a decoder")
    elif documents is not None and _is_packed_for(call, batch):
        inputs = inputs if isolation == "none" else with_restarts(inputs, batch)
        plan = _plan_for(call, batch, inputs, documents, isolation)
    elif isolation == "auto" and not is_traced and (documents := _unpacked_rows(call, batch, kwargs)) is not None:
        outcome = outcome_for(call, batch, inputs, documents, isolation)
        plan = Plan(masks=True) if outcome.plan.masks and not (outcome.plan.split or any(outcome.refusals)) else None
    if plan is None or documents is None:
        yield kwargs
        return
    documents = whole_rows(documents.shape, documents.device) if isolation == "none" else documents
    inputs = inputs if isolation == "none" else call.prepare(plan, documents, inputs)
    with call.applying(plan, documents, inputs):
        yield as_arguments(inputs)[1]


def packed_hidden_states(
    owner: nn.Module, function: Callable[[Mapping[str, Any]], Any], batch: Batch, *, isolation: Isolation = "auto"
) -> Any:
    """``function`` of the batch's fields, with the documents kept apart. It uses the modules of ``owner``."""
    call = PackedHiddenStates(owner, function)
    if (prepared := _prepared_batch(call, batch, isolation)) is None:
        return function(batch.fields)
    return call.run(*prepared)[0]


@untraced
def _prepared_batch(call: Packed, batch: Batch, isolation: Isolation) -> tuple[Plan, Documents, Inputs] | None:
    if (documents := batch.documents) is None or not batch.needs_isolation:
        return None
    inputs = as_inputs((), batch.fields)
    inputs = inputs if isolation == "none" else call.prepare(Plan(), documents, with_restarts(inputs, batch))
    if (plan := _plan_for(call, batch, inputs, documents, isolation)) is None:
        return None
    return plan, documents, inputs if isolation == "none" else call.prepare(plan, documents, inputs)


def _is_packed_for(call: PackedModel, batch: Batch) -> bool:
    """A forward that takes a mask hides left padding itself, but GPT-2's and others still count it in positions."""
    is_text = not any(
        isinstance(value, Tensor) and value.is_floating_point() and name not in LABEL_KEYS
        for name, value in batch.fields.items()
    )
    if batch.marks_documents or not call.takes_mask or (is_text and "position_ids" in call.parameters):
        return batch.needs_isolation
    return batch.documents is not None and batch.documents.shares_rows


def with_restarts(inputs: Inputs, batch: Batch) -> Inputs:
    """Positions that run on through a document's start, which another key marks, start again there."""
    layout, given = batch.layout, inputs.get("position_ids")
    if given is None or layout is None or layout.position_ids is None or batch.values is None:
        return inputs
    positions = layout.positions()
    differs = positions != layout.position_ids
    if not (differs if layout.visible is None else differs & layout.visible).any():
        return inputs
    return inputs | {"position_ids": positions.to(given.device, non_blocking=True)}


def is_mask_costly(tokens: Tensor) -> bool:
    """transformers' own mask takes a row's length squared in memory, and on a GPU a wait for the device."""
    return tokens.is_cuda or tokens.shape[-1] >= _LONG_ROW


def _unpacked_rows(call: PackedModel, batch: Batch, kwargs: dict[str, Any]) -> Documents | None:
    """Rows of text with one document each, if they are better off without transformers' own mask."""
    ids, model = kwargs.get("input_ids"), call.model
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not is_mask_costly(ids) or not inner_models(call.base):
        return None
    tensors = {name for name, value in kwargs.items() if isinstance(value, Tensor)}
    if tensors - {"input_ids", "attention_mask", *LABEL_KEYS} or kwargs.get("use_cache"):
        return None
    is_compiled = any(type(part).__name__ == "OptimizedModule" for part in model.modules())  # keep its graph whole
    if attention_implementation(call.base.config) not in ("sdpa", "eager") or is_compiled or is_sharded(model):
        return None
    return whole_rows((len(ids), ids.shape[1]), ids.device) if batch.layout is None else batch.documents


def whole_rows(shape: tuple[int, int], device: torch.device) -> Documents:
    return Documents.of_lengths([[shape[1]]] * shape[0], shape[1], device)


def _plan_for(call: Packed, batch: Batch, inputs: Inputs, documents: Documents, isolation: Isolation) -> Plan | None:
    """None if the call is right as it is."""
    if isolation in ("model", "none"):
        return Plan(reads_documents=True, ignores_documents=isolation == "none")
    must_isolate = documents.shares_rows or (documents.has_left_padding and not call.takes_mask)
    # All ranks make the same calls only if that depends on the batch's keys, and not on its values.
    if not batch.marks_documents and is_sharded(call.model):
        if not must_isolate:
            return None
        raise ValueError(
            "A sharded model needs position_ids in a batch with packed rows, or with left padding that its forward "
            "takes no attention_mask for."
        )
    outcome = outcome_for(call, batch, inputs, documents, isolation)
    if refusal := outcome.refusals[any(part.training for part in call.model.modules())]:
        if must_isolate:
            raise _refusal(call.name, refusal)
        return None
    if outcome.plan.split and documents.shares_rows and isolation == "auto" and not outcome.is_reported:
        outcome.is_reported = True
        warnings.warn(
            f"{call.name} may let the documents of a packed row affect each other: {outcome.reason}. So each runs as "
            f"a row of its own, and a step makes several calls. {_WAYS_OUT}",
            stacklevel=1,
        )
    is_plain = not (documents.shares_rows or documents.has_padding or outcome.plan.masks or is_sharded(call.model))
    return None if outcome.plan.split and is_plain else outcome.plan


def outcome_for(call: Packed, batch: Batch, inputs: Inputs, documents: Documents, isolation: Isolation) -> Outcome:
    """A model is analysed again only when its modules, its adapter or the inputs of its tokens are other ones."""
    per_token = [name for name, value in inputs.items() if getattr(value, "shape", ())[:2] == documents.shape]
    key = (
        (call.is_hidden_states, call.chunked is None, isolation, str(vars(call.owner).get("active_adapter"))),
        frozenset(per_token) - {*LABEL_KEYS, call.label_name, "position_ids"},
        hash(tuple(map(id, call.owner.modules()))),
        tuple(attention_implementation(part.config) for part in call.pretrained),
    )
    with _analysis_lock:
        outcomes = _outcomes.setdefault(call.owner, {})
        if key not in outcomes:
            samples = Samples(call, inputs, documents, batch.fields.get("input_ids"))
            outcomes[key] = choose_plan(samples, always_split=isolation == "split")
        return outcomes[key]


def _refusal(name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot keep the packed documents of {name} apart: {reason}. {_WAYS_OUT}")
