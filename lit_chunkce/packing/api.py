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
from lit_chunkce.documents import Documents, find_documents
from lit_chunkce.head.api import find_chunked
from lit_chunkce.head.errors import UnsupportedModelError
from lit_chunkce.head.find import base_model
from lit_chunkce.head.forward import ChunkedForward
from lit_chunkce.head.labels import BATCH_ONLY, document_starts
from lit_chunkce.packing.apart import LABELS, Inputs, as_arguments, as_inputs, is_sharded, parameters_of
from lit_chunkce.packing.plans import HiddenStatesCall, ModelCall, Plan
from lit_chunkce.packing.trial import Call, Outcome, choose_plan

_WAYS_OUT = "You can use one document a row (packing=False), or let them see each other (attend_across_documents=True)."
_LONG_ROW = 2048
_outcomes: weakref.WeakKeyDictionary[nn.Module, dict[object, Outcome]] = weakref.WeakKeyDictionary()
_trial_lock = threading.RLock()


def separate_documents(model: nn.Module, batch: Mapping[str, Any]) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """For your own loop: inside this context, the documents of a packed batch do not affect each other.

    ``ChunkedLMModule`` and the mixin do this by themselves. Backward may come after the context has ended.

    Args:
        model: The model that you call inside, in Fabric's wrapper or not. Call ``chunk_head`` on it first.
        batch: Its keyword arguments: ``input_ids`` and ``position_ids``, both [batch, sequence], and any others.
            A document starts where ``position_ids`` start again. What follows a row's last document with a label
            is padding.

    Returns:
        A context that gives the keyword arguments to call the model with, once. In them, unshifted ``labels`` are
        ignored at the start of each document. For a forward with no ``input_ids`` parameter, the ids are under the
        name of its first.

    Example:
        >>> from lit_chunkce import GPT, chunk_head
        >>> model, ids = chunk_head(GPT(vocab_size=100)), torch.tensor([[5, 6, 7, 8, 9]])
        >>> batch = {"input_ids": ids, "labels": ids, "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
        >>> with separate_documents(model, batch) as inputs:
        ...     loss = model(**inputs).loss
        >>> inputs["labels"]
        tensor([[-100,    6,    7, -100,    9]])
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be a mapping of the model's keyword arguments, got {type(batch).__name__}.")
    parameters = parameters_of(base_model(model))
    kwargs = {name: value for name, value in batch.items() if name not in BATCH_ONLY or name in parameters}
    chunked = find_chunked(model)
    ignore_index = -100 if chunked is None else chunked.options.ignore_index
    labels, positions = batch.get("labels"), batch.get("position_ids")
    if labels is not None and positions is not None and (chunked is None or chunked.causal):
        kwargs["labels"] = labels.masked_fill(document_starts(positions, labels.ndim), ignore_index)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in {"position_ids", "attention_mask"} - set(parameters):
            kwargs.pop(name, None)
        if "input_ids" in kwargs and "input_ids" not in parameters:
            kwargs[list(parameters)[1]] = kwargs.pop("input_ids")
    if chunked is not None and chunked.label_argument not in (None, "labels") and chunked.label_argument in batch:
        batch = {"shift_labels": batch[chunked.label_argument], **batch}
    return packed_call(model, batch, (), kwargs, ignore_index=ignore_index, chunked=chunked)


def packed_call(
    model: nn.Module,
    batch: Mapping[str, Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    ignore_index: int,
    chunked: ChunkedForward | None,
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Gives the ``kwargs`` for one ``model(*args, **kwargs)`` inside, in which ``batch``'s documents stay apart."""
    return _packed_call(model, batch, args, kwargs, ignore_index, chunked, torch.compiler.is_compiling())


@untraced_context
def _packed_call(
    model: nn.Module,
    batch: Mapping[str, Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    ignore_index: int,
    chunked: ChunkedForward | None,
    is_traced: bool,
) -> Iterator[dict[str, Any]]:
    base = base_model(model)
    is_long = not is_traced and _is_long_and_unpacked(model, batch, kwargs)
    documents = find_documents(batch, ignore_index, unpacked=is_long)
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


def _is_long_and_unpacked(model: nn.Module, batch: Mapping[str, Any], kwargs: dict[str, Any]) -> bool:
    """Whether these are long rows of text with one document each, which are to take the way of packed rows.

    Padding, a sliding window or eager attention would make a sequence × sequence array for them too.
    """
    ids, base = kwargs.get("input_ids"), base_model(model)
    if batch.get("position_ids") is not None or not isinstance(ids, Tensor) or ids.shape[-1] < _LONG_ROW:
        return False
    if {name for name, value in kwargs.items() if isinstance(value, Tensor)} - {"input_ids", "attention_mask", *LABELS}:
        return False
    is_compiled = any(type(part).__name__ == "OptimizedModule" for part in model.modules())  # keep its graph whole
    has_mask = bool(inner_models(base)) and attention_implementation(base.config) in ("sdpa", "eager")
    return has_mask and not is_compiled and not _communicates(model)


def _communicates(model: nn.Module) -> bool:
    return is_sharded(model) or any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules())


def packed_hidden_states(
    owner: nn.Module, function: Callable[[Mapping[str, Any]], Tensor], batch: Mapping[str, Any], *, ignore_index: int
) -> Tensor:
    """``function(batch)``, with the documents kept apart. ``function`` uses the modules of ``owner``."""
    if (documents := untraced(find_documents)(batch, ignore_index)) is None:
        return function(batch)
    call, inputs = HiddenStatesCall(owner, function), as_inputs((), batch)
    if (plan := _plan_for(call, batch, inputs, documents)) is None or plan == Plan():
        return function(batch)
    return call.run(plan, documents, inputs)


@untraced
def _plan_for(call: Call, batch: Mapping[str, Any], inputs: Inputs, documents: Documents) -> Plan | None:
    """None if the call is right as it is."""
    # All ranks reach the trial together only if it depends on the batch's keys, and not on its values.
    if batch.get("position_ids") is None and _communicates(call.model):
        raise ValueError("A sharded model needs position_ids in packed batches. A numbered attention_mask will not do.")
    key = (
        type(call),
        getattr(call, "chunked", None) is None,
        *(attention_implementation(part.config) for part in call.pretrained),
    )
    with _trial_lock:
        outcomes = _outcomes.setdefault(call.owner, {})
        if key not in outcomes:
            outcomes[key] = choose_plan(call, inputs, documents, batch.get("input_ids"))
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
