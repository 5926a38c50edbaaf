"""The operations that leave one number per token. Each is checked here, and handed to the logits' ``Reader``."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lit_chunkce._compat.capture import has_values
from lit_chunkce.head.capture.view import View

if TYPE_CHECKING:
    from lit_chunkce.head.capture.logits import LazyLogits


def adjusted_per_token(
    logits: "LazyLogits", name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> "LazyLogits | None":
    """For the steps of a cross-entropy that is written out for stability. None for any other operation.

    Such code subtracts a number from each token's logits, may set the label's to -inf, and takes a logsumexp.
    """
    view, first = logits.view_, bool(args) and args[0] is logits
    others = [arg for arg in args if isinstance(arg, Tensor) and not isinstance(arg, type(logits))]
    if len(others) == 1 and not (kwargs or view.log_sign) and view.axis == view.rows.ndim and view.rows.numel() > 1:
        other, rest = others[0], [arg for arg in args if not isinstance(arg, Tensor)]
        if name in ("add", "sub") and first and not rest and other.shape == (*view.rows.shape, 1):
            term = other if name == "add" else -other
            return logits.derived(replace(view, offset=term if view.offset is None else view.offset + term))
        fills = (name == "masked_fill" and first) or (name == "where" and args[-1] is logits)
        if fills and rest == [-torch.inf] and other.shape == view.shape and view.excluded is None:
            return logits.derived(replace(view, excluded=other))
    adjusted = any(isinstance(arg, type(logits)) and arg.view_.is_adjusted for arg in _flattened(args))
    if adjusted and name != "logsumexp":
        logits.refuse(f"{name}(), after an operation with a tensor that differs from token to token,")
    return None


def _flattened(args: tuple[Any, ...]) -> list[Any]:
    return [item for arg in args for item in (arg if isinstance(arg, (list, tuple)) else [arg])]


def at_labels(logits: "LazyLogits", labels: Tensor) -> Tensor:
    view = logits.derived(logits.view_).view_
    logprobs = logits.reader.label_logprobs(view, labels)
    return view.log_sign * logprobs if view.log_sign else logprobs + logits.reader.logsumexp(view)


def _along_vocab(logits: "LazyLogits", name: str, dim: Any) -> View:
    view = logits.view_
    dims = dim if isinstance(dim, (tuple, list)) else [dim]
    if [None if dim is None else dim % len(view.shape) for dim in dims] != [view.axis]:
        logits.refuse(f"{name}() over positions")
    if view.log_sign < 0 and name != "gather":
        logits.refuse(f"{name}() after a negated log_softmax")
    return logits.derived(view).view_


def _log_softmax(logits: "LazyLogits", dim: int | None = None, dtype: Any = None, **_: Any) -> "LazyLogits":
    view = _along_vocab(logits, "log_softmax", dim)
    return logits.derived(replace(view, log_sign=1, dtype=dtype or view.dtype))


def _argmax(logits: "LazyLogits", dim: int | None = None, keepdim: bool = False) -> Tensor:
    view = _along_vocab(logits, "argmax", dim)
    best = logits.reader.argmax(view)
    return best.unsqueeze(view.axis) if keepdim else best


def _logsumexp(logits: "LazyLogits", dim: Any, keepdim: bool = False) -> Tensor:
    view = _along_vocab(logits, "logsumexp", dim)
    if view.log_sign:
        logits.refuse("logsumexp() after log_softmax")
    values = logits.reader.logsumexp(view)
    if view.excluded is not None:
        labels = view.excluded.view(torch.uint8).argmax(-1)
        one_each = view.excluded.gather(-1, labels[..., None]).all() & (view.excluded.count_nonzero() == labels.numel())
        if has_values(one_each) and not one_each:
            logits.refuse("a mask that is not one vocabulary entry a token")
        logprobs = logits.reader.label_logprobs(view, labels)
        values = values + (-logprobs.clamp(max=-1e-30).expm1()).log()  # log(1 - p)
    values = values if view.offset is None else values + view.offset[..., 0]
    return values.unsqueeze(view.axis) if keepdim else values


def _gather(logits: "LazyLogits", dim: int, index: Tensor, **_: Any) -> Tensor:
    view = _along_vocab(logits, "gather", dim)
    if index.shape[view.axis] != 1 or index.squeeze(view.axis).shape != view.rows.shape:
        logits.refuse("gather() of more than each position's label", "Use model_soft_cross_entropy for several.")
    return at_labels(logits, index.squeeze(view.axis)).unsqueeze(view.axis)


def _cross_entropy(
    logits: "LazyLogits", target: Tensor, size_average: Any = None, reduce: Any = None, **rest: Any
) -> Tensor:
    view = logits.derived(logits.view_).view_
    if target.is_floating_point() or size_average is not None or reduce is not None or view.log_sign < 0:
        logits.refuse("a cross-entropy with soft targets, size_average or reduce", "Use model_soft_cross_entropy.")
    if view.axis != min(1, view.rows.ndim) or view.rows.shape != target.shape:
        raise ValueError(
            f"{logits.reader.name} compares logits of {tuple(view.shape)} with labels of {tuple(target.shape)}."
        )
    return logits.reader.cross_entropy(view, target, **rest)


def _nll_loss(logits: "LazyLogits", target: Tensor, **rest: Any) -> Tensor:
    if logits.view_.log_sign != 1:
        logits.refuse("nll_loss() without log_softmax", "If the head ends in one, name its linear layer with head=.")
    return _cross_entropy(logits, target, **rest)


HANDLERS: dict[str, Callable[..., Any]] = {
    "log_softmax": _log_softmax, "gather": _gather, "logsumexp": _logsumexp, "argmax": _argmax,
    "cross_entropy": _cross_entropy, "nll_loss": _nll_loss,
}  # fmt: skip
