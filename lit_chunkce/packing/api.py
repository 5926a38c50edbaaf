"""Packed rows: each document gets the result that it would get alone, in memory that is linear in the tokens.

The first packed batch that a model meets starts a trial (``packing_trial.py``), which picks a plan (``plans.py``).
Each call then reads its documents from the batch and applies that plan. The model and its config are not changed.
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
from lit_chunkce.batch import Batch
from lit_chunkce.documents import Documents
from lit_chunkce.head.errors import UnsupportedModelError
from lit_chunkce.head.find import base_model
from lit_chunkce.head.forward import ChunkedForward
from lit_chunkce.packing.apart import LABELS, Inputs, as_arguments, as_inputs, is_sharded
from lit_chunkce.packing.plans import HiddenStatesCall, ModelCall, Plan
from lit_chunkce.packing.trial import Call, Outcome, choose_plan

_WAYS_OUT = "You can use one document a row (packing=False), or let them see each other (attend_across_documents=True)."
LONG_ROW = 2048
_outcomes: weakref.WeakKeyDictionary[nn.Module, dict[object, Outcome]] = weakref.WeakKeyDictionary()
_trial_lock = threading.RLock()


def packed_call(
    model: nn.Module,
    batch: Batch,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    chunked: ChunkedForward | None,
    isolation: str,
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Gives the ``kwargs`` for one ``model(*args, **kwargs)`` inside, in which ``batch``'s documents stay apart."""
    if isolation in ("model", "none"):
        return contextlib.nullcontext(kwargs)
    return _packed_call(model, batch, args, kwargs, chunked, torch.compiler.is_compiling())


@untraced_context
def _packed_call(
    model: nn.Module,
    batch: Batch,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    chunked: ChunkedForward | None,
    is_traced: bool,
) -> Iterator[dict[str, Any]]:
    base = base_model(model)
    is_long = not is_traced and _is_long_and_unpacked(model, batch, kwargs)
    documents = batch.documents if is_long or batch.needs_isolation else None
    if is_long and batch.layout is None:
        rows, width = kwargs["input_ids"].shape
        documents = Documents.of_lengths([[width]] * rows, width, batch.labels.device)
    if documents is not None and getattr(getattr(base, "config", None), "is_encoder_decoder", False):
        if documents.shares_rows:
            raise _refusal(type(base).__name__, "it has an encoder and a decoder")
    elif documents is not None:
        call, inputs = ModelCall(model, chunked), as_inputs(args, kwargs)
        plan = _plan_for(call, batch, inputs, documents)
        if plan is not None and (plan == Plan(masks=True) or documents.shares_rows or not is_long):
            with call.applying(plan, documents, inputs) as given:
                yield as_arguments(given)[1]
            return
    yield kwargs


def _is_long_and_unpacked(model: nn.Module, batch: Batch, kwargs: dict[str, Any]) -> bool:
    """Whether these are long rows of text with one document each, which are to take the way of packed rows.

    Padding, a sliding window or eager attention would make a sequence × sequence array for them too.
    """
    ids, base = kwargs.get("input_ids"), base_model(model)
    if batch.marks_documents or not isinstance(ids, Tensor) or ids.shape[-1] < LONG_ROW:
        return False
    if {name for name, value in kwargs.items() if isinstance(value, Tensor)} - {"input_ids", "attention_mask", *LABELS}:
        return False
    is_compiled = any(type(part).__name__ == "OptimizedModule" for part in model.modules())  # keep its graph whole
    has_mask = bool(inner_models(base)) and attention_implementation(base.config) in ("sdpa", "eager")
    return has_mask and not is_compiled and not _communicates(model)


def _communicates(model: nn.Module) -> bool:
    return is_sharded(model) or any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules())


def packed_hidden_states(
    owner: nn.Module, function: Callable[[Mapping[str, Any]], Any], batch: Batch, *, isolation: str
) -> Any:
    """``function(batch)``, with the documents kept apart. ``function`` uses the modules of ``owner``."""
    if isolation in ("model", "none") or (documents := batch.documents) is None:
        return function(batch.fields)
    call, inputs = HiddenStatesCall(owner, function), as_inputs((), batch.fields)
    if (plan := _plan_for(call, batch, inputs, documents)) is None or plan == Plan():
        return function(batch.fields)
    return call.run(plan, documents, inputs)


@untraced
def _plan_for(call: Call, batch: Batch, inputs: Inputs, documents: Documents) -> Plan | None:
    """None if the call is right as it is."""
    # All ranks reach the trial together only if it depends on the batch's keys, and not on its values.
    if not batch.marks_documents and documents.shares_rows and _communicates(call.model):
        raise ValueError("A sharded model needs position_ids in packed batches. A numbered attention_mask will not do.")
    key = (
        type(call),
        getattr(call, "chunked", None) is None,
        *(attention_implementation(part.config) for part in call.pretrained),
    )
    with _trial_lock:
        outcomes = _outcomes.setdefault(call.owner, {})
        if key not in outcomes:
            outcomes[key] = choose_plan(call, inputs, documents, batch.fields.get("input_ids"))
    outcome = outcomes[key]
    if outcome.plan is None:
        if documents.shares_rows:
            raise _refusal(call.name, outcome.failure)
        return None
    if (outcome.plan.apart or outcome.failure) and documents.shares_rows and not outcome.is_reported:
        outcome.is_reported = True
        apart = (
            f"{call.name} would let the documents of a packed row affect each other (through a convolution, a "
            "recurrence, or attention that ignores position_ids), so each runs as a row of its own. The results are "
            "right, but a step makes several calls."
        )
        unchecked = (
            f"Cannot check that {call.name} keeps packed documents apart: {outcome.failure}. It gets the rows as they "
            "are, and has to do that itself, by position_ids."
        )
        warnings.warn(f"{unchecked if outcome.failure else apart} {_WAYS_OUT}", stacklevel=1)
    if outcome.failure:
        return None
    is_plain = not (documents.shares_rows or documents.has_padding or outcome.plan.masks or is_sharded(call.model))
    return None if outcome.plan.apart and is_plain else outcome.plan


def _refusal(name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot keep the packed documents of {name} apart: {reason}. {_WAYS_OUT}")
