"""Put a request to a LightningModule's model, or to its ``hidden_states`` and its head."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_hooks
from lit_chunkce._untraced import untraced, untraced_frame
from lit_chunkce.head.call import ModelCall, ModelRequest, output_of
from lit_chunkce.head.capture.heads import lazy_heads
from lit_chunkce.head.capture.routing import overriding
from lit_chunkce.head.conventions import Conventions, Handover
from lit_chunkce.head.find import HeadLike, base_model, head_paths, output_width, part_at, unwrap
from lit_chunkce.head.forward import ChunkedForward, HeadInfo
from lit_chunkce.head.labels import BATCH_ONLY, Alignment, batch_labels
from lit_chunkce.ops.request import Head, Targets
from lit_chunkce.ops.score import score
from lit_chunkce.packing.api import packed_call, packed_hidden_states

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_NOT_FOR_THE_MODEL = ("labels", "shift_labels", "token_weights")


def model_arguments(model: nn.Module, batch: Mapping[str, Any], apart: bool) -> Arguments:
    """The batch's fields that the model's forward can take. ``apart`` says that documents must not see each other."""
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
    if not apart and getattr(parameters.get("position_ids"), "default", None) is not inspect.Parameter.empty:
        kwargs.pop("position_ids", None)  # a model that has them masks by them
    if "input_ids" in parameters or "input_ids" not in batch:
        return (), kwargs
    kwargs.pop("input_ids", None)
    return (batch["input_ids"],), kwargs


def label_arguments(batch: Mapping[str, Any], causal: bool, ignore_index: int, apart: bool) -> dict[str, Tensor]:
    labels, needs_shift = batch_labels(batch, causal, ignore_index)
    positions = batch.get("position_ids")
    if (
        apart
        and needs_shift
        and isinstance(positions, Tensor)
        and positions.shape[-1] == labels.shape[-1]
        and positions.ndim <= labels.ndim
    ):
        labels = labels.long().masked_fill(positions == 0, ignore_index)  # no document predicts the next one's start
    return {"labels" if needs_shift else "shift_labels": labels}


def keeping_apart(
    model: nn.Module,
    chunked: ChunkedForward,
    batch: Mapping[str, Any],
    arguments: Arguments,
    ignore_index: int,
    apart: bool,
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Gives the keyword arguments for one call of the model inside."""
    if not apart:
        return contextlib.nullcontext(arguments[1])
    return packed_call(model, batch, *arguments, ignore_index=ignore_index, chunked=chunked)


def must_shift(model: nn.Module, batch: Mapping[str, Any]) -> bool:
    """Some causal models expect shifted labels. With unshifted ones they would learn to copy their input."""
    core = base_model(model)
    has_labels = batch.get("labels") is not None or batch.get("shift_labels") is not None
    if not has_labels and is_seq2seq(core):
        raise ValueError(f"{type(core).__name__} is an encoder-decoder model, so its batches need 'labels'.")
    return not has_labels or type(core).__name__.endswith("ForCausalLM")


def is_seq2seq(model: nn.Module) -> bool:
    return bool(getattr(getattr(base_model(model), "config", None), "is_encoder_decoder", False))


def hidden_states_of(module: Any, batch: Mapping[str, Any], ignore_index: int, apart: bool) -> Tensor:
    # Finding the documents breaks a compiled graph, so there it is done only for batches with positions.
    if apart and (batch.get("position_ids") is not None or not torch.compiler.is_compiling()):
        hidden = packed_hidden_states(module, module.hidden_states, batch, ignore_index=ignore_index)
    else:
        hidden = module.hidden_states(batch)
    if not isinstance(hidden, Tensor):
        raise TypeError(f"{type(module).__name__}.hidden_states must return a tensor, got {type(hidden).__name__}.")
    return hidden


def score_hidden_states(
    module: nn.Module, info: HeadInfo, hidden: Tensor, labels: dict[str, Tensor], asked: ModelRequest
) -> Any:
    """``info`` names the module's head, and learns which pass it took."""
    given, needs_shift = labels.get("labels", labels.get("shift_labels")), "labels" in labels
    assert given is not None
    if hidden.shape[:-1] != given.shape:
        raise ValueError(
            f"{type(module).__name__}.hidden_states gave shape {tuple(hidden.shape)} "
            f"for labels of {tuple(given.shape)}."
        )
    head: Any
    head, request = part_at(module, info.name), asked.request
    info.vocab_size = output_width(head)
    simple = asked.teacher is None and request.mode in ("loss", "logprobs")
    if not (torch.compiler.is_compiling() and simple and _is_bare(head)):
        return _score_through_head(module, info, hidden, given, needs_shift, asked)

    # Nothing has to run around this head, so it can be part of one compiled graph.
    alignment, weights = Alignment(needs_shift), asked.data.token_weights
    targets = Targets(
        alignment.to_hidden(given.long(), request.options.ignore_index),
        None if weights is None else alignment.to_hidden(weights, 0),
    )
    result = score(
        Head(hidden, head) if isinstance(head, Tensor) else Head(hidden, head.weight, head.bias), targets, request
    )
    info.last_pass = "fast"
    return output_of(
        result, alignment, request, None, alignment.to_labels(result.value) if result.value.ndim else result.value
    )


def _is_bare(head: nn.Module | Tensor) -> bool:
    if isinstance(head, Tensor):
        return type(head) is nn.Parameter
    return type(head) is nn.Linear and not has_hooks(head) and "forward" not in head.__dict__ and _is_bare(head.weight)


@untraced
def _score_through_head(
    module: nn.Module, info: HeadInfo, hidden: Tensor, labels: Tensor, needs_shift: bool, asked: ModelRequest
) -> Any:
    ignored = asked.request.options.ignore_index
    call = ModelCall(type(module).__name__, asked, Handover(labels, needs_shift, "none", Conventions(ignored), ignored))
    with lazy_heads(module, (info.name,), call):
        logits = logits_of(part_at(module, info.name), hidden)
    output = call.finish(logits)
    info.last_pass = call.kind
    return output


def logits_of(head: nn.Module | Tensor, hidden: Tensor) -> Tensor:
    return F.linear(hidden, head) if isinstance(head, Tensor) else head(hidden)


def own_head(module: nn.Module, head: HeadLike | None) -> str:
    """The path of the head beside ``hidden_states``. No forward would show a wrong guess, so little is guessed."""
    children = dict(module.named_children())
    if head is None and "lm_head" in children:
        return "lm_head"
    if head is not None:
        paths = list(head_paths(module, head))
    else:
        paths = [name for name, child in children.items() if isinstance(unwrap(child), nn.Linear)]
        paths += [path for path, _ in module.named_modules() if path.endswith(".lm_head")]
    if len(paths) != 1:
        raise ValueError(
            f"{type(module).__name__} has no lm_head. Name the one layer that makes the logits with head=."
        )
    return paths[0]


@untraced_frame
def inside_own_forward(module: nn.Module, function: Callable[[], Any]) -> Any:
    """If FSDP2 shards the LightningModule itself, its parameters are whole only inside its forward."""
    own_forward = module.forward

    def enter() -> Any:
        with overriding(module, forward=own_forward):  # ``function`` may need the real one
            return function()

    with overriding(module, forward=enter):
        return module()
