"""Checks on shapes, dtypes and devices. Only ``check_label_values`` reads a tensor's values."""

from typing import Any

import torch
from torch import Tensor

from lit_chunkce._compat.operators import is_fake
from lit_chunkce.ops.engine.tokens import out_of_range
from lit_chunkce.ops.request import Head

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_HEAD_TENSORS = ("weight", "bias", "adapter_hidden", "adapter_weight")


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
    if not _is_integer(labels):
        raise ValueError(f"labels must have an integer dtype, got {labels.dtype}.")
    if token_weights is not None and token_weights.shape != labels.shape:
        raise ValueError(
            f"token_weights must have the labels' shape {tuple(labels.shape)}, got {tuple(token_weights.shape)}."
        )


def check_label_values(labels: Tensor, vocab_size: int, ignore_index: int) -> None:
    """The error that calls with static shapes cannot raise. It waits for the device once."""
    if torch.compiler.is_compiling() or labels.is_meta or is_fake(labels):
        return
    labels = labels.long()
    wrong = (labels != ignore_index) & (labels != labels.clamp(0, vocab_size - 1))
    if count := int(wrong.sum()):
        raise ValueError(out_of_range("labels", int(labels[wrong][0]), count, vocab_size, ignore_index))


def check_per_token(name: str, tensor: Any, labels: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}. The objective can close over numbers.")
    check_tensors(labels, **{"labels": labels, name: tensor})
    if tensor.shape[: labels.ndim] != labels.shape:
        raise ValueError(
            f"{name} must have a value for each label, shape {tuple(labels.shape)}, got {tuple(tensor.shape)}. "
            "Expand one value a sequence with tensor[:, None].expand_as(labels)."
        )


def check_sparse_targets(indices: Any, probabilities: Any, shape: tuple[int, ...]) -> None:
    """``shape`` is that of the tokens."""
    for name, tensor in (("indices", indices), ("probabilities", probabilities)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    if not _is_integer(indices):
        raise ValueError(f"indices must have an integer dtype, got {indices.dtype}.")
    if not probabilities.is_floating_point():
        raise ValueError(f"probabilities must have a floating-point dtype, got {probabilities.dtype}.")
    if indices.ndim != len(shape) + 1 or indices.shape[:-1] != shape or indices.shape[-1] == 0:
        raise ValueError(
            f"indices must have k ≥ 1 entries for each of the tokens of shape {tuple(shape)}, got shape "
            f"{tuple(indices.shape)}."
        )
    if probabilities.shape != indices.shape:
        raise ValueError(
            f"probabilities must have the indices' shape {tuple(indices.shape)}, got {tuple(probabilities.shape)}."
        )


def check_head(prefix: str, head: Head, reference: Tensor, labels: Tensor) -> None:
    """``reference`` is the student's hidden states. The weight is None where ``hidden`` holds logits."""
    hidden, weight, bias = head.hidden, head.weight, head.bias
    name = prefix + ("logits" if weight is None else "hidden")
    tensors = {name: hidden, **{prefix + field: getattr(head, field) for field in _HEAD_TENSORS}}
    check_tensors(reference, **{"hidden": reference, **tensors})
    if hidden.ndim < 1 or hidden.shape[:-1] != labels.shape:
        raise ValueError(
            f"{name} must have one row per label: got shape {tuple(hidden.shape)} with labels of shape "
            f"{tuple(labels.shape)}. Nothing is shifted here."
        )
    for label, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in _FLOATS:
            raise ValueError(f"{label} must have a dtype among {_FLOATS}, got {tensor.dtype}.")
        if tensor is not None and weight is None and label != name:
            raise ValueError(f"{label} needs {prefix}weight. Add it to logits that exist already.")
    if weight is None:
        return
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{prefix}weight must have shape [vocabulary, {hidden.shape[-1]}] to match {name} of shape "
            f"{tuple(hidden.shape)}, got {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{prefix}bias must have shape ({weight.shape[0]},), got {tuple(bias.shape)}.")
    if head.adapter_hidden is None and head.adapter_weight is None:
        return
    low, high = [() if part is None else tuple(part.shape) for part in (head.adapter_hidden, head.adapter_weight)]
    if not low or low[:-1] != tuple(labels.shape) or high != (weight.shape[0], low[-1]):
        raise ValueError(
            f"{prefix}adapter_hidden must be [..., r] with a row per label, and {prefix}adapter_weight "
            f"[{weight.shape[0]}, r], got shapes {low} and {high}."
        )


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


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


def check_vocab_vector(name: str, vector: Tensor | None, vocab_size: int, padded_size: int) -> None:
    if vector is not None and (vector.ndim != 1 or vector.shape[0] not in (vocab_size, padded_size)):
        raise ValueError(
            f"{name} must have one value per vocabulary entry, shape ({vocab_size},), got {tuple(vector.shape)}."
        )


def effective_vocabulary(name: str, vocab_size: int | None, rows: int) -> int:
    if rows < 1:
        raise ValueError("weight (or logits) must have at least one vocabulary entry, got 0.")
    if vocab_size is not None and vocab_size > rows:
        raise ValueError(f"{name}={vocab_size} is more than the head's {rows} vocabulary entries.")
    return rows if vocab_size is None else int(vocab_size)
