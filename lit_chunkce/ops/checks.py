"""Checks on shapes, dtypes and devices. None of them reads a tensor's values."""

from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_tensors(reference: Any, **tensors: Any) -> None:
    """Each is a tensor on the device of ``reference``, or None."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
        if tensor.device != reference.device:
            first = next(iter(tensors))
            raise ValueError(f"{name} is on device {tensor.device}, but {first} is on {reference.device}.")


def check_labels(labels: Tensor, token_weights: Tensor | None) -> None:
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise ValueError(f"labels must have an integer dtype, got {labels.dtype}.")
    if token_weights is not None and token_weights.shape != labels.shape:
        raise ValueError(
            f"token_weights must have the labels' shape {tuple(labels.shape)}, got {tuple(token_weights.shape)}."
        )


def check_head(prefix: str, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, labels: Tensor) -> None:
    """``weight`` is None where ``hidden`` holds logits."""
    name = prefix + ("logits" if weight is None else "hidden")
    if hidden.ndim < 1 or hidden.shape[:-1] != labels.shape:
        raise ValueError(
            f"{name} must have one row per label: got shape {tuple(hidden.shape)} with labels of shape "
            f"{tuple(labels.shape)}. Nothing is shifted here."
        )
    for label, tensor in ((name, hidden), (prefix + "weight", weight), (prefix + "bias", bias)):
        if tensor is not None and tensor.dtype not in _FLOATS:
            raise ValueError(f"{label} must have a dtype among {_FLOATS}, got {tensor.dtype}.")
    if weight is None:
        return
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{prefix}weight must have shape [vocabulary, {hidden.shape[-1]}] to match {name} of shape "
            f"{tuple(hidden.shape)}, got {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{prefix}bias must have shape ({weight.shape[0]},), got {tuple(bias.shape)}.")


def compute_dtype(prefix: str, hidden: Tensor, weight: Tensor | None, bias: Tensor | None) -> torch.dtype:
    """The dtype that ``F.linear`` would compute in."""
    if weight is None:
        return hidden.dtype
    device = hidden.device.type
    others = {"weight": weight.dtype} if bias is None else {"weight": weight.dtype, "bias": bias.dtype}
    if device != "meta" and torch.is_autocast_enabled(device) and torch.float64 not in (hidden.dtype, *others.values()):
        return torch.get_autocast_dtype(device)
    for name, dtype in others.items():
        if dtype != hidden.dtype:
            raise ValueError(
                f"{prefix}{name} has dtype {dtype}, but {prefix}hidden has {hidden.dtype}. Cast one, or use autocast."
            )
    return hidden.dtype


def check_word_vector(name: str, vector: Tensor | None, vocab_size: int, padded_size: int) -> None:
    if vector is not None and (vector.ndim != 1 or vector.shape[0] not in (vocab_size, padded_size)):
        raise ValueError(f"{name} must have one value per word, shape ({vocab_size},), got {tuple(vector.shape)}.")


def effective_vocabulary(name: str, vocab_size: int | None, rows: int) -> int:
    if rows < 1:
        raise ValueError("weight (or logits) must have at least one word, got a vocabulary of 0.")
    if vocab_size is not None and vocab_size > rows:
        raise ValueError(f"{name}={vocab_size} is more than the head's {rows} words.")
    return rows if vocab_size is None else int(vocab_size)
