"""Packed rows: each document gets the result that it would get alone, in memory that is linear in the tokens.

The first packed batch that a model meets starts a trial (``packing_trial.py``), which picks a plan (``plans.py``).
Each call then reads its documents from the batch and applies that plan. The model and its config are not changed.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.transformers_attention import attention_implementation
from lit_chunkce.backbone.apart import Inputs, as_arguments, as_inputs, is_sharded, parameters_of
from lit_chunkce.backbone.documents import Documents, find_documents
from lit_chunkce.backbone.packing_trial import Call, Outcome, choose_plan
from lit_chunkce.backbone.plans import HiddenStatesCall, ModelCall, Plan
from lit_chunkce.heads.errors import UnsupportedModelError
from lit_chunkce.heads.find import base_model, head_at, head_paths, unwrap
from lit_chunkce.heads.labels import document_starts

_WAYS_OUT = (
    "Give it one document a row (packing=False), or let documents see each other (attend_across_documents=True)."
)
_outcomes: weakref.WeakKeyDictionary[nn.Module, dict[object, Outcome]] = weakref.WeakKeyDictionary()
_trial_lock = threading.RLock()


def separate_documents(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    head: str | nn.Module | None = None,
    label_argument: str | None = None,
    ignore_index: int = -100,
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """For your own loop: inside this context, the documents of a packed batch do not affect each other.

    ``ChunkedLMModule`` and the mixin do this by themselves. Backward may come after the context has ended.

    Args:
        model: The model that you call inside, with or without ``chunk_head`` or Fabric's wrapper.
        batch: Its keyword arguments: ``input_ids`` and ``position_ids``, both [batch, sequence], and any others.
            A document starts where ``position_ids`` start again.
        head: The layer that makes the logits, or its dotted name. By default it is found.
        label_argument: For a plain model with its own loss, the parameter that receives the shifted labels.
        ignore_index: The label that is not scored. What follows a row's last document with a label is padding.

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
    kwargs, parameters = dict(batch), parameters_of(base_model(model))
    if batch.get("labels") is not None and batch.get("position_ids") is not None:
        starts = document_starts(batch["position_ids"], batch["labels"].ndim)
        kwargs["labels"] = batch["labels"].masked_fill(starts, ignore_index)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in {"position_ids", "attention_mask"} - set(parameters):
            kwargs.pop(name, None)
        if "input_ids" in kwargs and "input_ids" not in parameters:
            kwargs[list(parameters)[1]] = kwargs.pop("input_ids")
    layer = head_at(unwrap(model), head_paths(unwrap(model), head)[0])
    if label_argument is not None and label_argument in batch:
        batch = {"shift_labels": batch[label_argument], **batch}
    return packed_call(model, batch, (), kwargs, head=layer, ignore_index=ignore_index, label_argument=label_argument)


def packed_call(
    model: nn.Module,
    batch: Mapping[str, Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    ignore_index: int,
    chunked: Any = None,
    head: Any = None,
    label_argument: str | None = None,
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Gives the ``kwargs`` for one ``model(*args, **kwargs)`` inside, in which ``batch``'s documents stay apart."""

    @contextlib.contextmanager
    def context() -> Iterator[dict[str, Any]]:
        documents, base = find_documents(batch, ignore_index), base_model(model)
        if documents is not None and getattr(getattr(base, "config", None), "is_encoder_decoder", False):
            if documents.shares_rows:
                raise _refusal(type(base).__name__, "it has an encoder and a decoder")
        elif documents is not None:
            layer = head if chunked is None else head_at(chunked.model, chunked.paths[0])
            call, inputs = ModelCall(model, layer, label_argument), as_inputs(args, kwargs)
            if (plan := _plan_for(call, batch, inputs, documents)) is not None:
                with call.applying(plan, documents, inputs) as given:
                    yield as_arguments(given)[1]
                return
        yield kwargs

    return _Untraced(context)


def packed_hidden_states(
    owner: nn.Module, function: Callable[[Mapping[str, Any]], Tensor], batch: Mapping[str, Any], *, ignore_index: int
) -> Tensor:
    """``function(batch)``, with the documents kept apart. ``function`` uses the modules of ``owner``."""
    call, inputs = HiddenStatesCall(owner, function), as_inputs((), batch)
    documents = torch.compiler.disable(find_documents)(batch, ignore_index)
    plan = None if documents is None else _plan_for(call, batch, inputs, documents)
    return function(batch) if plan is None or plan == Plan() else call.run(plan, documents, inputs)


@torch.compiler.disable
def _plan_for(call: Call, batch: Mapping[str, Any], inputs: Inputs, documents: Documents) -> Plan | None:
    """None if the call is right as it is."""
    # All ranks reach the trial together only if it depends on the batch's keys, and not on its values.
    communicates = is_sharded(call.model) or isinstance(call.model, nn.parallel.DistributedDataParallel)
    if communicates and batch.get("position_ids") is None:
        raise ValueError("A sharded model needs position_ids in packed batches. A numbered attention_mask will not do.")
    key = (type(call), *(attention_implementation(part.config) for part in call.pretrained))
    with _trial_lock:
        outcomes = _outcomes.setdefault(call.owner, {})
        if key not in outcomes:
            outcomes[key] = choose_plan(call, inputs, documents, batch.get("input_ids"))
    outcome = outcomes[key]
    if outcome.plan is None:
        if documents.shares_rows:
            raise _refusal(call.name, outcome.failure)
        return None
    if outcome.plan.apart and documents.shares_rows and not outcome.is_reported:
        outcome.is_reported = True
        warnings.warn(
            f"{call.name} would let the documents of a packed row affect each other (through a convolution, a "
            "recurrence, or attention that ignores position_ids), so each runs as a row of its own. The results are "
            f"right, but a step makes several calls. To avoid that: {_WAYS_OUT[0].lower()}{_WAYS_OUT[1:]}",
            stacklevel=1,
        )
    is_plain = not (documents.shares_rows or documents.has_padding or outcome.plan.masks or is_sharded(call.model))
    return None if outcome.plan.apart and is_plain else outcome.plan


def _refusal(name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot keep the packed documents of {name} apart: {reason}. {_WAYS_OUT}")


class _Untraced:
    """A context that ``torch.compile`` does not look into, though it may compile what runs inside."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[dict[str, Any]]]) -> None:
        self._make = make

    @torch.compiler.disable
    def __enter__(self) -> dict[str, Any]:
        self._context = self._make()
        return self._context.__enter__()

    @torch.compiler.disable
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return self._context.__exit__(kind, error, traceback)
