"""Score a batch with a LightningModule's model, or with its ``hidden_states`` and its head."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lit_chunkce.heads.api import find_chunked
from lit_chunkce.heads.eager import eager
from lit_chunkce.heads.find import base_model, head_at, head_paths, unwrap
from lit_chunkce.heads.forward import REQUEST, ChunkedForward, Request
from lit_chunkce.heads.labels import BATCH_ONLY, batch_labels
from lit_chunkce.heads.overrides import forward_replaced
from lit_chunkce.heads.placeholder import Placeholder
from lit_chunkce.heads.session import Session
from lit_chunkce.heads.stand_in import StandIn
from lit_chunkce.heads.task import Task
from lit_chunkce.ops.options import LossOptions

_NOT_FOR_THE_MODEL = ("labels", "shift_labels", "token_weights")


def model_arguments(model: nn.Module, batch: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The batch's fields that the model's forward can take."""
    base = base_model(model)
    parameters = inspect.signature(type(base).forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    kwargs = {
        name: value
        for name, value in batch.items()
        if name not in _NOT_FOR_THE_MODEL
        and (name in parameters or (takes_any and name not in BATCH_ONLY and isinstance(value, (Tensor, int))))
    }
    if "use_cache" in parameters or (takes_any and hasattr(getattr(base, "config", None), "use_cache")):
        kwargs.setdefault("use_cache", False)  # with a cache, transformers lets attention cross packed documents
    if "input_ids" in parameters or "input_ids" not in batch:
        return (), kwargs
    kwargs.pop("input_ids", None)
    return (batch["input_ids"],), kwargs


def label_arguments(batch: Mapping[str, Any], causal: bool, ignore_index: int) -> dict[str, Tensor]:
    labels, needs_shift = batch_labels(batch, causal, ignore_index)
    return {"labels" if needs_shift else "shift_labels": labels}


def chunked_forward(model: nn.Module, head: Any, label_argument: str | None, options: dict[str, Any]) -> ChunkedForward:
    """A forward for ``model`` that is not installed. What ``chunk_head`` was told holds unless overridden."""
    core, installed = unwrap(model), find_chunked(model)
    if installed is None:
        return ChunkedForward(core, head_paths(core, head), LossOptions(**options), label_argument, causal=True)
    paths = installed.paths if head is None else head_paths(installed.model, head)
    merged = replace(installed.options, **options)
    forward = ChunkedForward(
        installed.model, paths, merged, label_argument or installed.label_argument, installed.causal
    )
    forward.info = installed.info
    return forward


def score_with_model(
    model: nn.Module, forward: ChunkedForward, batch: Mapping[str, Any], causal: bool, task_fields: dict[str, Any]
) -> Any:
    core = forward.model
    config = getattr(core, "config", None)
    is_seq2seq = getattr(config, "is_encoder_decoder", False)
    has_labels = batch.get("labels") is not None or batch.get("shift_labels") is not None
    if is_seq2seq and not has_labels:
        raise ValueError(f"{type(core).__name__} is an encoder-decoder model, so its batches need 'labels'.")
    # Some causal models expect shifted labels. With unshifted ones they would learn to copy their input.
    force_shift = not has_labels or type(base_model(core)).__name__.endswith("ForCausalLM")
    request = Request(force_shift=force_shift, **task_fields)
    args, kwargs = model_arguments(model, batch)
    kwargs |= label_arguments(batch, causal, task_fields["options"].ignore_index)
    with forward_replaced(core, forward):
        return model(*args, **kwargs, **{REQUEST: request})


@eager
def score_hidden_states(
    name: str, head: nn.Module, hidden: Tensor, batch: Mapping[str, Any], causal: bool, task: Task
) -> tuple[Session, Tensor | None]:
    if not isinstance(hidden, Tensor):
        raise TypeError(f"{name}.hidden_states must return a tensor, got {type(hidden).__name__}.")
    labels, needs_shift = batch_labels(batch, causal, task.options.ignore_index)
    if hidden.shape[:-1] != labels.shape:
        raise ValueError(f"{name}.hidden_states gave shape {tuple(hidden.shape)} for labels of {tuple(labels.shape)}.")
    session = Session(name, head, task, labels, needs_shift, source="caller")
    logits: Placeholder = StandIn(head, name, session.cross_entropy).forward(hidden)
    return session, session.finish(logits)


def own_head(module: nn.Module, head: str | nn.Module | None) -> nn.Module:
    """The head beside ``hidden_states``. No forward would show a wrong guess, so there is little guessing."""
    if head is not None:
        return head_at(module, head_paths(module, head)[0])
    if "lm_head" in module._modules:
        return head_at(module, "lm_head")
    linear = [name for name, child in module.named_children() if isinstance(unwrap(child), nn.Linear)]
    named = [path for path, _ in module.named_modules() if path.endswith(".lm_head")]
    if len(linear) + len(named) != 1:
        raise ValueError(f"{type(module).__name__} has no lm_head. Name the layer that makes the logits with head=.")
    return head_at(module, linear[0]) if linear else module.get_submodule(named[0])


def inside_root_unit(module: Any, function: Callable[[], Any]) -> Any:
    """If FSDP2 shards the LightningModule itself, its parameters are whole only inside its forward."""
    if not hasattr(type(module), "_get_fsdp_state") or module._get_fsdp_state()._training_state.name == "FORWARD":
        return function()
    own_forward = module.forward

    def enter() -> Any:
        with forward_replaced(module, own_forward):  # ``function`` may need the real one
            return function()

    with forward_replaced(module, enter):
        return module()
