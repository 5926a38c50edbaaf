"""One request to a module that gives its hidden states and names its head. A bare head needs no lazy logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_hooks
from lit_chunkce._untraced import untraced
from lit_chunkce.batch import Batch, refuse_if
from lit_chunkce.head.call import ModelCall, ModelTask
from lit_chunkce.head.capture.heads import lazy_heads
from lit_chunkce.head.conventions import CallLabels, Conventions
from lit_chunkce.head.find import HeadLike, head_paths, output_width, part_at
from lit_chunkce.head.forward import HeadInfo
from lit_chunkce.head.labels import Alignment
from lit_chunkce.head.output import NO_LOSS, output_of
from lit_chunkce.model.wrappers import unwrap
from lit_chunkce.ops.checks import check_labels
from lit_chunkce.ops.request import Head
from lit_chunkce.ops.score import score
from lit_chunkce.packing.api import packed_hidden_states
from lit_chunkce.packing.share import shared_hidden_states
from lit_chunkce.scoring.calls import Packing
from lit_chunkce.sequence.api import sliced_hidden_states


def hidden_states_of(module: Any, batch: Batch, packing: Packing) -> tuple[Tensor, dict[str, Tensor]]:
    """The module's hidden states with each document as if alone, and the extra losses that came with them."""
    shared = None
    if packing.share_prefixes:
        shared = shared_hidden_states(module, module.hidden_states, batch, isolation=packing.way)
    if shared is not None:
        returned = shared
    elif batch.values is None and torch.compiler.is_compiling():
        if batch.layout is not None and packing.way in ("auto", "split"):
            refuse_if(
                batch.layout.starts[..., 1:].any(),
                "A compiled module finds packed documents and left padding only in batches with position_ids. Give "
                "those, or document_isolation='model' if hidden_states obeys the attention_mask itself.",
            )
        returned = module.hidden_states(batch.fields)
    elif batch.needs_isolation:
        returned = packed_hidden_states(module, module.hidden_states, batch, isolation=packing.way)
    else:
        returned = module.hidden_states(batch.fields)
    return _with_losses(module, returned)


def score_slice(module: Any, info: HeadInfo, batch: Batch, task: ModelTask, packing: Packing) -> tuple[Any, Any]:
    """The whole batch's output and extra losses, from this rank's slice of the rows."""
    assert packing.ranks is not None
    returned, batch, task = sliced_hidden_states(
        module, module.hidden_states, batch, task, packing.ranks, packing.attend_across
    )
    hidden, losses = _with_losses(module, returned)
    assert task.join is not None
    own = task._replace(join=None).with_batch(batch, info.last_pass is None)
    return task.join(score_hidden_states(module, info, hidden, batch, own), losses)


def _with_losses(module: Any, returned: Any) -> tuple[Tensor, dict[str, Tensor]]:
    hidden, extra = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
    losses = dict(extra) if isinstance(extra, Mapping) else {} if extra is None else {"aux_loss": extra}
    if not isinstance(hidden, Tensor) or not all(isinstance(x, Tensor) and x.numel() == 1 for x in losses.values()):
        raise TypeError(
            f"{type(module).__name__}.hidden_states must return a tensor, or that and a scalar loss or a dict of them. "
            f"It returned {type(hidden if not isinstance(hidden, Tensor) else extra).__name__}."
        )
    return hidden, losses


def score_hidden_states(module: nn.Module, info: HeadInfo, hidden: Tensor, batch: Batch, task: ModelTask) -> Any:
    """``info`` names the module's head, and learns which pass it took."""
    if hidden.shape[:-1] != batch.labels.shape:
        raise ValueError(
            f"{type(module).__name__}.hidden_states gave shape {tuple(hidden.shape)} "
            f"for labels of {tuple(batch.labels.shape)}."
        )
    head: Any = part_at(module, info.name)
    info.vocab_size, request = output_width(head), task.request
    if task.teacher is not None or hidden.device != batch.labels.device or not _is_bare(head):
        return _score_through_head(module, info, hidden, batch, task)

    check_labels(batch.labels, task.data.token_weights)
    alignment, options = Alignment(batch.needs_shift), request.options
    targets = task.data.targets(
        alignment.to_hidden(batch.labels.long(), options.ignore_index),
        alignment,
        batch.labels.shape,
        options.ignore_index,
    )
    if isinstance(options.class_weights, Tensor):  # options do not move with a module
        request = replace(request, options=replace(options, class_weights=options.class_weights.to(hidden.device)))
    bare = Head(hidden, head) if isinstance(head, Tensor) else Head(hidden, head.weight, head.bias)
    result = score(bare, targets._replace(known=task.data.known), request)
    info.last_pass = "fast"
    per_token = result.value.ndim and request.mode not in NO_LOSS
    return output_of(result, alignment, request, None, alignment.to_labels(result.value) if per_token else result.value)


def _is_bare(head: nn.Module | Tensor) -> bool:
    if isinstance(head, Tensor):
        return type(head) is nn.Parameter
    return type(head) is nn.Linear and not has_hooks(head) and "forward" not in head.__dict__ and _is_bare(head.weight)


@untraced
def _score_through_head(module: nn.Module, info: HeadInfo, hidden: Tensor, batch: Batch, task: ModelTask) -> Any:
    """The head is called, so that its hooks run and its own forward decides what it computes."""
    ignored = task.request.options.ignore_index
    call = ModelCall(
        type(module).__name__, task, CallLabels(batch.labels, batch.needs_shift, "none", Conventions(ignored), ignored)
    )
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
