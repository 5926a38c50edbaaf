"""Attention inside each document of packed rows, with no sequence × sequence array.

On a recent NVIDIA GPU in half precision, that is one call of PyTorch's variable-length flash kernel. Elsewhere each run
of equally long documents is one batch for ``scaled_dot_product_attention``. What no fused kernel takes runs in tiles.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.utils.checkpoint import checkpoint

from lit_chunkce._compat.flash_attention import flash_attention
from lit_chunkce._untraced import untraced
from lit_chunkce.model.kept_attention import sharing_kept_attention
from lit_chunkce.ops.device_profile import planned_device


@untraced  # the lengths change with every batch, and each change would compile again
def attend_within_documents(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], *,
    causal: bool = True, window: int | None = None, scale: float | None = None, dropout: float = 0.0,
    key_lengths: Sequence[int] | None = None,
) -> Tensor:  # fmt: skip
    """Each token attends to its own document only.

    Args:
        query: [tokens, heads, head_dim], one document after another.
        key: [tokens, key-value heads, head_dim].
        value: As ``key``; its head_dim may differ.
        lengths: The documents' lengths, which add up to the tokens.
        causal: Whether a token sees only itself and those before it.
        window: How many tokens a causal token sees, itself included. By default all.
        scale: Of the scores. By default 1 / sqrt(head_dim).
        dropout: On the attention weights.
        key_lengths: If ``key`` holds longer documents than ``query``, whose tokens are then the last of each.

    Returns:
        [tokens, heads, the head_dim of ``value``].
    """
    is_varlen, key_lengths = has_varlen_kernel(query, value, dropout), key_lengths or lengths
    window = window if window is not None and window < max(key_lengths) else None
    if is_varlen or not takes_grouped_queries(query.device):
        key, value = (_for_each_head(query, x) for x in (key, value))
    if is_varlen:
        q, k, v = (_aligned(x.to(kernel_dtype(query))) for x in (query, key, value))
        offsets = cumulative_lengths(lengths, query.device)
        key_offsets = offsets if key_lengths is lengths else cumulative_lengths(key_lengths, query.device)
        return flash_attention(
            q, k, v, offsets, max(lengths), causal=causal, window=window, scale=scale, dropout=dropout,
            key_offsets=key_offsets, longest_keys=max(key_lengths),
        )  # fmt: skip

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        with without_cudnn(q.device):
            return F.scaled_dot_product_attention(
                q, k, v, mask, dropout, causal and mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )

    def attend_tile(queries: range, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not causal:
            return attend(q, k, v)
        keys = keys_in_band(queries, window)
        k, v = (x[:, :, keys.start : keys.stop] for x in (k, v))
        return attend(q, k, v, band(queries, keys, window, q.device))

    runs = [(pair, len(list(same))) for pair, same in itertools.groupby(zip(lengths, key_lengths, strict=True))]

    def in_runs(x: Tensor, side: int) -> Sequence[Tensor]:
        return x.split([pair[side] * count for pair, count in runs]) if len(runs) > 1 else [x]

    pieces = zip(runs, in_runs(query, 0), in_runs(key, 1), in_runs(value, 1), strict=True)
    outputs = []
    for ((length, keys), count), *tensors in pieces:
        q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in tensors)
        is_fused = _has_fused_kernel(query, value, dropout) and (window is None or keys <= window)
        if is_fused and length == keys:
            attended = attend(q, k, v)
        elif is_fused and 2 * length > keys:  # idle queries in front cost less than a mask, which skips nothing
            attended = attend(F.pad(q, (0, 0, keys - length, 0)), k, v)[:, :, -length:]
        else:
            attended = in_tiles(attend_tile, q, k, v)
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return joined(outputs, 0)


def has_varlen_kernel(query: Tensor, value: Tensor, dropout: float = 0.0) -> bool:
    """Whether PyTorch's flash kernel takes these tensors, and the user has not turned it off."""
    width = query.shape[-1]
    fits = kernel_dtype(query).itemsize == 2 and width == value.shape[-1] and width % 8 == 0 and width <= 256
    if not (fits and planned_device(query.device).type == "cuda" and cuda.flash_sdp_enabled()):
        return False
    if not query.is_cuda:  # a memory estimate for a GPU
        return True
    if torch.version.hip or not cuda.is_flash_attention_available():
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    # The other cards have too little shared memory for the backward of some wide heads.
    is_roomy = (major, minor) == (8, 0) or 9 <= major < 12
    return 8 <= major <= 12 and (is_roomy or width <= 192 or (width > 224 and not dropout))


def takes_grouped_queries(device: torch.device) -> bool:
    """A GPU's float32 kernel does not, and PyTorch would fall back to whole score matrices."""
    return planned_device(device).type == "cpu"


def _has_fused_kernel(query: Tensor, value: Tensor, dropout: float) -> bool:
    """Where it has none, ``scaled_dot_product_attention`` keeps a document's length × length scores."""
    kind = planned_device(query.device).type
    return kind in ("cuda", "xpu") or (kind != "mps" and not dropout and query.shape[-1] == value.shape[-1])


def in_tiles(attend: Callable[[range, Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """``attend(places, queries, k, v)`` on a few queries at a time. All tensors are [batch, heads, length, dim].

    The places count from the first key, and the last query has that of the last key.
    """
    earlier = k.shape[2] - q.shape[2]
    tiles = [range(earlier + tile.start, earlier + tile.stop) for tile in tiles_of(q.shape[2], q.device)]

    def recomputed(*given: range | Tensor) -> Tensor:
        return checkpoint(sharing_kept_attention(attend), *given, use_reentrant=False)  # type: ignore[no-any-return]

    run = recomputed if len(tiles) > 1 and torch.is_grad_enabled() else attend  # the scores would add up to a square
    parts = q.split(list(map(len, tiles)), 2)
    return joined([run(queries, part, k, v) for queries, part in zip(tiles, parts, strict=True)], 2)


def tiles_of(length: int, device: torch.device) -> list[range]:
    size = 256 if planned_device(device).type == "cpu" else 1024
    return [range(start, min(start + size, length)) for start in range(0, length, size)]


def keys_in_band(queries: range, window: int | None) -> range:
    return range(0 if window is None else max(queries.start - window + 1, 0), queries.stop)


def band(queries: range, keys: range, window: int | None, device: torch.device) -> Tensor:
    """[1, 1, queries, keys]: True where a causal query sees a key."""
    causal = torch.ones((1, 1, len(queries), len(keys)), dtype=torch.bool, device=device)
    causal.tril_(queries.start - keys.start)
    return causal if window is None else causal.triu_(queries.start - keys.start - window + 1)


def cumulative_lengths(lengths: Sequence[int], device: torch.device) -> Tensor:
    """[documents + 1] offsets in int32, as the kernels take them. The copy does not wait for the device."""
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
    return offsets.to(device, non_blocking=True)


@contextlib.contextmanager
def without_cudnn(device: torch.device) -> Iterator[None]:
    """cuDNN's attention builds a plan for each new length, and documents come in every length.

    No back end is turned on, and cuDNN stays if the user has left no other fused one.
    """
    has_other = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    turns_off = device.type == "cuda" and cuda.cudnn_sdp_enabled() and has_other
    try:
        if turns_off:
            cuda.enable_cudnn_sdp(False)
        yield
    finally:
        if turns_off:
            cuda.enable_cudnn_sdp(True)


def joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    """``torch.cat`` that does not copy a single piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


def kernel_dtype(query: Tensor) -> torch.dtype:
    """The dtype that ``scaled_dot_product_attention`` would compute in. Autocast leaves float64 alone."""
    kind = query.device.type
    is_cast = torch.is_autocast_enabled(kind) and query.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else query.dtype


def _aligned(x: Tensor) -> Tensor:
    """The flash kernel reads each head in pieces of 16 bytes."""
    is_aligned = x.stride(-1) == 1 and all(step % 8 == 0 for step in (x.storage_offset(), *x.stride()[:-1]))
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _for_each_head(query: Tensor, x: Tensor) -> Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)
