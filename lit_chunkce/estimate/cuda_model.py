"""Make code on fake CPU tensors allocate what it would on CUDA.

Fake CUDA tensors would be simpler, but autograd aborts on them where torch was built without CUDA. What follows is
taken from PyTorch's documentation of its kernels and of autocast, and has not been checked on a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.attention_kernels import fused_attention_on_fakes
from lit_chunkce.estimate.ledger import Kind, Ledger

# CUDA's autocast runs these in float32, and the CPU's does not.
_IN_FLOAT32 = {
    "softmax",
    "log_softmax",
    "layer_norm",
    "group_norm",
    "pow",
    "__pow__",
    "exp",
    "log",
    "rsqrt",
    "softplus",
}


def offloading_to_host(ledger: Ledger) -> saved_tensors_hooks:
    """As ``save_on_cpu``, with copies that the ledger counts as the host's."""

    def to_host(tensor: Tensor) -> Tensor:
        copy = torch.empty_like(tensor)
        ledger.label([copy], Kind.HOST)
        return copy

    return saved_tensors_hooks(to_host, torch.empty_like)


class CudaKernels(TorchFunctionMode):
    """Inside, attention, dropout and autocast allocate as CUDA's do."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            function = _attention
        elif function is F.dropout:
            function = _dropout
        elif getattr(function, "__name__", "") in _IN_FLOAT32 and torch.is_autocast_enabled("cpu") and args:
            is_half = isinstance(args[0], Tensor) and args[0].dtype in (torch.bfloat16, torch.float16)
            args = (args[0].float(), *args[1:]) if is_half and not hasattr(args[0], "__tensor_flatten__") else args
        return function(*args, **kwargs or {})


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """The GPU keeps a mask of one byte an element, where the CPU keeps floats."""
    return torch.native_dropout(input, p, True)[0] if training and p > 0 else input


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
    is_grouped = query.ndim == 4 and query.shape[1] != key.shape[1]
    # The fused kernels take four dimensions and no float64. Grouped queries need half precision.
    if query.ndim != 4 or query.itemsize == 8 or (is_grouped and (query.itemsize != 2 or attn_mask is not None)):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    output: Tensor = _FusedAttention.apply(query, key, value, mask)  # type: ignore[no-untyped-call]
    return output


class _FusedAttention(torch.autograd.Function):
    """Allocates what flash attention does, and computes nothing. Its dropout keeps no mask."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        output, log_sum_exp = fused_attention_on_fakes(query, key, value)  # an operator, so keep_attention finds it
        ctx.save_for_backward(query, key, value, mask, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, *_ = ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in (query, key, value)]
        scratch = [torch.empty_like(query, dtype=torch.float32)]  # the queries' gradient is summed in float32
        if query.shape[1] != key.shape[1]:  # and the others are made for each query head first
            scratch += [x.new_empty(*query.shape[:2], *x.shape[2:]) for x in (key, value)]
        return (*gradients, torch.empty_like(mask) if ctx.needs_input_grad[3] else None)
