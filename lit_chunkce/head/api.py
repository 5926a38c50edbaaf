"""Undo ``chunk_head``, look at a chunked head, and send it a request."""

import functools
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import inside_autograd_function, remove_pre_hook
from lit_chunkce._untraced import untraced_frame
from lit_chunkce._validation import check_integer
from lit_chunkce.head.call import ModelTask
from lit_chunkce.head.capture.expression import compute, flat, grid, sources, with_options
from lit_chunkce.head.capture.heads import lazy_heads
from lit_chunkce.head.capture.view import View, join_views
from lit_chunkce.head.errors import HeadNotUsed, unsupported
from lit_chunkce.head.find import HeadLike, head_candidates, is_surely_head
from lit_chunkce.head.forward import ChunkedForward, HeadInfo, installed_forward, routed_to
from lit_chunkce.head.output import lazy_logits_in
from lit_chunkce.model.patch import patches_in
from lit_chunkce.model.wrappers import base_model, unwrap
from lit_chunkce.ops.options import LossOptions

Model = TypeVar("Model", bound=nn.Module)


def unchunk_head(model: Model) -> Model:
    """Undo ``chunk_head``, on the model and on any model inside it.

    Args:
        model: A chunked model. Any other is left as it is.

    Returns:
        The same model, whose calls with labels build logits again.
    """
    for forward in patches_in(model, ChunkedForward):
        remove_pre_hook(forward.module, forward.name_owner)
        forward.remove()
    return model


def head_info(model: nn.Module) -> HeadInfo:
    """Which layer is the head, and which pass its last call took.

    Args:
        model: A chunked model, or a ``ChunkedLMModule`` that has scored a batch.

    Returns:
        The head's ``name``, and its ``last_pass``: "fast", "recomputed", or None before the first.
    """
    info: HeadInfo | None = getattr(getattr(model, "chunked_step", None), "head", None)
    return info or require_chunked(model).info


def logit_chunks(
    model: nn.Module, input_ids: Tensor, chunk_size: int = 128, *, head: HeadLike | None = None, **kwargs: Any
) -> Iterator[Tensor]:
    """Run the model up to its head once, and make its logits a few positions at a time.

    Args:
        model: Any model that ``chunk_head`` takes, chunked or not.
        input_ids: [..., T].
        chunk_size: Positions in a chunk.
        head: As for ``chunk_head``.
        kwargs: Go to the model.

    Returns:
        An iterator over the final logits, each [..., chunk_size, V]. The last chunk may be shorter.
    """
    chunked = find_chunked(model)
    if chunked is None or head is not None:
        core = unwrap(model) if chunked is None else chunked.module
        options, argument = (chunked.options, chunked.label_argument) if chunked else (LossOptions(), None)
        chunked = ChunkedForward(core, head_candidates(core, head), options, argument, causal=True)
    return chunks_of(model, chunked, (input_ids,), kwargs, chunk_size)


class _LogitsOnly:
    """The reader for ``logit_chunks``. It keeps the logits that a loss is given, and gives the model zeros."""

    def __init__(self, name: str) -> None:
        self.name, self.differentiates, self.in_function = name, torch.is_grad_enabled(), inside_autograd_function()
        self.scored: list[View] = []

    def cross_entropy(self, view: View, target: Tensor, reduction: str = "mean", **_: Any) -> Tensor:
        self.scored.append(view)
        return torch.zeros(target.shape if reduction == "none" else (), device=view.device)

    def label_logprobs(self, view: View, labels: Tensor) -> Tensor:
        return self.cross_entropy(view, labels, "none")

    def logsumexp(self, view: View) -> Tensor:
        return torch.zeros(view.rows.shape, device=view.device)

    def argmax(self, view: View) -> Tensor:
        return self.logsumexp(view).long()


def chunks_of(
    model: nn.Module,
    chunked: ChunkedForward,
    args: Any,
    kwargs: dict[str, Any],
    chunk_size: int,
    options: LossOptions | None = None,
) -> Iterator[Tensor]:
    check_integer("chunk_size", chunk_size, low=1)
    if chunked.label_argument is not None:  # without targets it may score one position only
        kwargs = {chunked.label_argument: args[0] if args else kwargs["input_ids"], **kwargs}
    name, guesses = type(chunked.module).__name__, [chunked.paths, *chunked.other_guesses]
    errors: list[ValueError] = []
    for paths in guesses:
        reader = _LogitsOnly(name)
        try:
            with (
                routed_to(chunked.module, lambda own, args, kwargs: own(*args, **kwargs)),
                lazy_heads(chunked.module, paths, reader),
            ):
                output = model(*args, **kwargs)
            break
        except ValueError as error:
            errors.append(error)
            if is_surely_head(paths) and not isinstance(error, HeadNotUsed):
                raise errors[0] from errors[0].__cause__
    else:
        raise errors[0]

    views = [logits.view_ for logits in lazy_logits_in(output)]
    if isinstance(output, list) and len(views) > 1:  # chunks along the sequence
        views = [join_views(views, torch.cat, views[0].rows.ndim - 1) or views[0]]
    view = (views or reader.scored or _no_logits(name))[0].pruned()
    if len(view.parts) > 1:
        raise unsupported(name, "it stacks the logits of several heads. Name one of them with head=.")
    logits = with_options(view.parts[0], options or chunked.options)
    rows = view.rows if views else torch.arange(grid(logits).numel(), device=view.rows.device).view(grid(logits))

    def logits_at(positions: Tensor) -> Tensor:
        chunk = compute(logits, {source: flat(source.hidden)[positions.flatten()] for source in sources(logits)})
        chunk = view.log_sign * chunk.log_softmax(-1) if view.log_sign and views else chunk
        return chunk.view(*positions.shape, -1)  # type: ignore[no-any-return]

    return map(logits_at, rows.split(chunk_size, -1))


def _no_logits(name: str) -> NoReturn:
    raise unsupported(name, "it does not return its head's logits.")


def find_chunked(model: nn.Module) -> ChunkedForward | None:
    """The chunked forward of the model, or of the one that PEFT wraps."""
    found = (installed_forward(unwrap(model)), installed_forward(base_model(model)))
    return next((forward for forward in found if forward is not None), None)


def require_chunked(model: nn.Module) -> ChunkedForward:
    if (forward := find_chunked(model)) is None:
        raise ValueError(f"{type(unwrap(model)).__name__} is not chunked. Call chunk_head(model) first.")
    return forward


@untraced_frame
def send_request(model: nn.Module, chunked: ChunkedForward, task: ModelTask, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the model, through its wrappers, and have its head answer this request. ``kwargs`` hold the labels."""
    with routed_to(chunked.module, functools.partial(chunked.score, task)):
        return model(*args, **kwargs)
