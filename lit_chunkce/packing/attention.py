"""Attention inside each document of packed rows, with no sequence × sequence array.

On a recent NVIDIA GPU in half precision, that is one call of PyTorch's variable-length kernel. Elsewhere each run of
equally long documents is one batch for ``scaled_dot_product_attention``.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from lit_chunkce._untraced import untraced


@untraced  # the lengths change with every batch, and each change would compile again
def attend_within_documents(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    *,
    causal: bool = True,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Each token attends to its own document only.

    Args:
        query: [tokens, heads, head_dim], one document after another.
        key: [tokens, key-value heads, head_dim].
        value: As ``key``; its head_dim may differ.
        lengths: The documents' lengths, which add up to the tokens.
        causal: Whether a token sees only itself and those before it.
        scale: Of the scores. By default 1 / sqrt(head_dim).
        dropout: On the attention weights.

    Returns:
        [tokens, heads, the head_dim of ``value``].
    """
    if not dropout and has_varlen_kernel(query, value):
        return variable_length_attention(query, key, value, lengths, (-1, 0 if causal else -1), scale)
    if not takes_grouped_queries(query.device):
        key, value = _for_each_head(query, key), _for_each_head(query, value)
    runs = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
    sizes = [length * count for length, count in runs]
    pieces = zip(runs, *(x.split(sizes) if len(runs) > 1 else [x] for x in (query, key, value)), strict=True)
    outputs = []
    with without_cudnn(query.device):
        for (length, count), *tensors in pieces:
            q, k, v = (x.unflatten(0, (count, length)).transpose(1, 2) for x in tensors)
            attended = F.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
            outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return joined(outputs, 0)


def takes_grouped_queries(device: torch.device) -> bool:
    """A GPU's float32 kernel does not, and PyTorch would fall back to whole score matrices."""
    return device.type == "cpu"


def has_varlen_kernel(query: Tensor, value: Tensor) -> bool:
    """Whether PyTorch's flash kernel takes these tensors."""
    if not query.is_cuda or torch.version.hip or not torch.backends.cuda.is_flash_attention_available():
        return False
    width = query.shape[-1]
    fits = _kernel_dtype(query).itemsize == 2 and width == value.shape[-1] and width % 8 == 0 and width <= 192
    return fits and torch.backends.cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(query.device)[0] >= 8


def variable_length_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], window: tuple[int, int], scale: float | None
) -> Tensor:
    """``window`` is how many tokens to the left and to the right each one sees; -1 means all."""
    dtype, offsets, longest = _kernel_dtype(query), cumulative_lengths(lengths, query.device), max(lengths)
    q, k, v = (_for_each_head(query, x).to(dtype) for x in (query, key, value))
    attended = varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=window)
    assert isinstance(attended, Tensor)
    return attended


def cumulative_lengths(lengths: Sequence[int], device: torch.device) -> Tensor:
    """[documents + 1] offsets in int32, as the kernels take them. The copy does not wait for the device."""
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
    return offsets.to(device, non_blocking=True)


def without_cudnn(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """cuDNN's attention builds a plan for each new length, and documents come in every length."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    """``torch.cat`` that does not copy a single piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


def _kernel_dtype(query: Tensor) -> torch.dtype:
    kind = query.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype


def _for_each_head(query: Tensor, x: Tensor) -> Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)
