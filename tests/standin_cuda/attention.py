"""CUDA's flash and memory-efficient attention: their signatures, their checks and what they allocate.

The scores are computed whole, in float32 on the host, where they do not count as the device's memory. As in the real
kernels, backward trusts the output, the log-sum-exp and the random state that it is handed.
"""

import itertools
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend

from tests.standin_cuda import machine
from tests.standin_cuda.kernels import on_host, register, require

HALF = (torch.float16, torch.bfloat16)


@dataclass
class Attention:
    """The mathematics, on host tensors of shape [..., heads, tokens, head_dim]."""

    scale: float | None
    dropout: float
    seed: int
    left: int | None = None  # how many keys a query sees on each side; None or -1 means all
    right: int | None = None
    bias: torch.Tensor | None = None
    aligns_ends: bool = True  # flash lines the last query up with the last key; the other kernel, the first two

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(self.seed)

    def forward(self, query, key, value):
        query, key, value = self._widened(query, key, value)
        scores = self._scores(query, key)
        lse = scores.logsumexp(-1).nan_to_num(torch.nan, neginf=torch.inf)  # a query that sees no key gives zeros
        return ((scores - lse[..., None]).exp() * self._dropout_factors(scores)) @ value, lse

    def backward(self, grad, query, key, value, out, lse):
        """The gradients of the query, the key, the value and the scores."""
        key_heads, grad = key.shape[-3], grad.float()
        query, key, value = self._widened(query, key, value)
        weights = (self._scores(query, key) - lse[..., None]).exp()
        factors = self._dropout_factors(weights)
        grad_scores = weights * (grad @ value.mT * factors - (grad * out).sum(-1, keepdim=True))
        scaled = grad_scores * self._scale(query)
        for_each_head = scaled.mT @ query, (weights * factors).mT @ grad
        return scaled @ key, *(x.unflatten(-3, (key_heads, -1)).sum(-3) for x in for_each_head), grad_scores

    def _widened(self, query, key, value):
        group = query.shape[-3] // key.shape[-3]
        return query.float(), *(x.float().repeat_interleave(group, -3) for x in (key, value))

    def _scale(self, query):
        return query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _scores(self, query, key):
        scores = query @ key.mT * self._scale(query) + (0 if self.bias is None else self.bias)
        queries, keys = scores.shape[-2:]
        diagonal = keys - queries if self.aligns_ends else 0
        seen = torch.ones(queries, keys, dtype=torch.bool)
        if self.right not in (None, -1):
            seen.tril_(diagonal + self.right)
        if self.left not in (None, -1):
            seen.triu_(diagonal - self.left)
        return scores.masked_fill(~seen, -torch.inf)

    def _dropout_factors(self, scores):
        if not self.dropout:
            return 1.0
        return (torch.rand(scores.shape, generator=self.generator) >= self.dropout) / (1 - self.dropout)


def _new_random_state(like, dropout, dtype=torch.uint64):
    """A seed and an offset. Only dropout advances the device's generator."""
    return (torch.randint(2**62, (2,), device=like.device) if dropout else like.new_zeros(2, dtype=torch.int64)).view(
        dtype
    )


def _seed(random_state):
    return int(on_host(random_state).flatten()[0])


def _rounded_up(number, step):
    return -(-number // step) * step


# Flash attention. Tensors are [batch, tokens, heads, head_dim], or with offsets [tokens, heads, head_dim].


def _check_flash(query, key, value, query_offsets, key_offsets):
    tensors = query, key, value
    require(machine.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    require(query.dtype in HALF, "FlashAttention only support fp16 and bf16 data type")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(query.device == key.device == value.device, "Expected all tensors to be on the same device")
    require(all(x.ndim == (4 if query_offsets is None else 3) for x in tensors), "wrong number of dimensions")
    require(all(x.stride(-1) == 1 for x in tensors), "Input tensor must have contiguous last dimension")
    require(query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "head_size must be a multiple of 8, and at most 256")
    require(key.shape == value.shape and key.shape[-1] == query.shape[-1], "key and value must have the same shape")
    require(query.shape[-2] % key.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    for x in tensors:
        strides = [stride for stride, size in zip(x.stride()[:-1], x.shape, strict=False) if size > 1]
        require(x.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in strides), "misaligned address")
    for offsets in () if query_offsets is None else (query_offsets, key_offsets):
        require(offsets.device == query.device and offsets.is_contiguous(), "cu_seqlens must be contiguous, on CUDA")
        require(offsets.dtype == torch.int32, "cu_seqlens must have dtype int32")


def _sequences(offsets, tensor, longest):
    """An index for each document, or one for the whole batch."""
    if offsets is None:
        return [slice(None)]
    bounds = list(itertools.pairwise(on_host(offsets).tolist()))
    # The real kernel has neither check, and leaves rows unwritten.
    require(bounds[0][0] == 0 and bounds[-1][1] == len(tensor), "cu_seqlens must cover all tokens")
    require(max(end - start for start, end in bounds) <= longest, "a sequence is longer than max_seqlen")
    return [slice(start, end) for start, end in bounds]


def _heads_first(tensor, rows):
    return on_host(tensor)[rows].transpose(-3, -2)


def flash_forward(
    query, key, value, query_offsets, key_offsets, max_q, max_k, dropout, causal, return_debug_mask,
    *, scale=None, window_size_left=None, window_size_right=None, **others,
):  # fmt: skip
    _check_flash(query, key, value, query_offsets, key_offsets)
    require(all(other is None for other in others.values()), f"The stand-in does not emulate {list(others)}")
    random_state = _new_random_state(query, dropout)
    attention = Attention(scale, dropout, _seed(random_state), window_size_left, 0 if causal else window_size_right)
    out = torch.empty_like(query)
    lse = query.new_empty(query.transpose(-3, -2).shape[:-1], dtype=torch.float32)
    for rows, keys in zip(_sequences(query_offsets, query, max_q), _sequences(key_offsets, key, max_k), strict=True):
        _heads_first(out, rows)[...], on_host(lse)[..., rows] = attention.forward(
            _heads_first(query, rows), _heads_first(key, keys), _heads_first(value, keys)
        )
    return out, lse, random_state, query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def flash_backward(
    grad, query, key, value, out, lse, query_offsets, key_offsets, max_q, max_k, dropout, causal, random_state, unused,
    *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    _check_flash(query, key, value, query_offsets, key_offsets)
    require(grad.dtype == out.dtype == query.dtype, "query, out and dout must have the same dtype")
    require(lse.dtype == torch.float32 and lse.shape == query.transpose(-3, -2).shape[:-1], "wrong softmax_lse")
    seed = _seed(random_state) if dropout else 0
    attention = Attention(scale, dropout, seed, window_size_left, 0 if causal else window_size_right)
    grad, out = grad.contiguous(), out.contiguous()
    results = [torch.empty_like(x) for x in (query, key, value)]
    scratch = _flash_backward_scratch(query, key, query_offsets)
    for rows, keys in zip(_sequences(query_offsets, query, max_q), _sequences(key_offsets, key, max_k), strict=True):
        q, g, o = (_heads_first(x, rows) for x in (query, grad, out))
        found = attention.backward(g, q, _heads_first(key, keys), _heads_first(value, keys), o, on_host(lse)[..., rows])
        for result, index, gradient in zip(results, (rows, keys, keys), found[:3], strict=True):
            _heads_first(result, index)[...] = gradient
    del scratch
    return tuple(results)


def _flash_backward_scratch(query, key, offsets):
    """The real kernel sums the query's gradient in float32, and keeps the others' for each query head."""
    heads, width = query.shape[-2:]
    rows = len(query) * _rounded_up(query.shape[1], 128) if offsets is None else len(query) + 128 * (len(offsets) - 1)
    scratch = [query.new_empty(rows, heads, size, dtype=torch.float32) for size in (1, _rounded_up(width, 32))]
    if key.shape[-2] != heads:
        scratch += [key.new_empty(*key.shape[:-2], heads, width) for _ in ("key", "value")]
    return scratch


# scaled_dot_product_attention. Tensors are [batch, heads, tokens, head_dim].


def choose_backend(query, key, value, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    """The first enabled back end that takes these inputs, by CUDA's main rules. There is no cuDNN."""
    tensors = query, key, value
    fused = all(x.ndim == 4 and x.stride(-1) == 1 and x.numel() and len(x) == len(query) for x in tensors)
    if fused and torch.backends.cuda.flash_sdp_enabled() and machine.capability >= (8, 0) and query.dtype in HALF:
        fits = query.shape[-1] == value.shape[-1] <= 256 and (enable_gqa or query.shape[1] == key.shape[1])
        if fits and mask is None and not (causal and query.shape[2] != key.shape[2]):
            return int(SDPBackend.FLASH_ATTENTION)
    if fused and torch.backends.cuda.mem_efficient_sdp_enabled() and query.dtype in (*HALF, torch.float32):
        aligned = all(x.shape[-1] * x.itemsize % 16 == 0 for x in tensors)
        if (
            aligned
            and query.shape[1] == key.shape[1]
            and (query.dtype != torch.bfloat16 or machine.capability >= (8, 0))
        ):
            return int(SDPBackend.EFFICIENT_ATTENTION)
    require(torch.backends.cuda.math_sdp_enabled(), "No available kernel. Aborting execution.")
    return int(SDPBackend.MATH)


def sdpa_flash_forward(query, key, value, dropout=0.0, causal=False, return_debug_mask=False, *, scale=None):
    lengths = query.shape[2], key.shape[2]
    tensors = (x.transpose(1, 2) for x in (query, key, value))
    out, lse, *rest = flash_forward(*tensors, None, None, *lengths, dropout, causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


def sdpa_flash_backward(grad, query, key, value, out, lse, query_offsets, key_offsets, *rest, scale=None):
    tensors = (x.transpose(1, 2) for x in (grad, query, key, value, out))
    return tuple(x.transpose(1, 2) for x in flash_backward(*tensors, lse, None, None, *rest, scale=scale))


def _efficient_attention(bias, dropout, causal, scale, seed):
    bias = None if bias is None else on_host(bias)
    return Attention(scale, dropout, _seed(seed), right=0 if causal else None, bias=bias, aligns_ends=False)


def efficient_forward(query, key, value, bias, compute_lse, dropout=0.0, causal=False, *, scale=None):
    require(bias is None or bias.device == query.device, "Expected all tensors to be on the same device")
    require(bias is None or bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
    batch, heads, tokens, _ = query.shape
    seed, offset = (x.clone() for x in _new_random_state(query, dropout, torch.int64))
    found, found_lse = _efficient_attention(bias, dropout, causal, scale, seed).forward(
        *map(on_host, (query, key, value))
    )
    out = query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)
    lse = query.new_zeros(batch, heads, _rounded_up(tokens, 32) if compute_lse else 0, dtype=torch.float32)
    on_host(out).copy_(found)
    if compute_lse:
        on_host(lse)[..., :tokens] = found_lse
    return out, lse, seed, offset


def efficient_backward(
    grad, query, key, value, bias, out, lse, seed, offset, dropout, needed, causal=False, *, scale=None
):
    tensors = map(on_host, (grad, query, key, value, out))
    found = _efficient_attention(bias, dropout, causal, scale, seed).backward(
        *tensors, on_host(lse)[..., : query.shape[2]]
    )
    return tuple(
        gradient.to(query.device, query.dtype, non_blocking=True) if wanted else None
        for gradient, wanted in zip(found, needed, strict=True)
    )


def install():
    torch.backends.cuda.is_flash_attention_available = lambda: True
    register("_flash_attention_forward", flash_forward)
    register("_flash_attention_backward", flash_backward)
    register("_fused_sdp_choice", choose_backend)
    register("_scaled_dot_product_flash_attention", sdpa_flash_forward)
    register("_scaled_dot_product_flash_attention_backward", sdpa_flash_backward)
    register("_scaled_dot_product_efficient_attention", efficient_forward)
    register("_scaled_dot_product_efficient_attention_backward", efficient_backward)
