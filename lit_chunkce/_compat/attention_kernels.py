"""The operators behind fused attention, which torch and flash-attn name only privately."""

from typing import Any

import torch
from torch import Tensor

from lit_chunkce._compat import private

# Each returns the output, the log-sum-exp and whatever else its backward needs, and writes to no argument.
FUSED_ATTENTION = frozenset({
    "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable", "_flash_attention_forward", "_efficient_attention_forward",
    "_cudnn_attention_forward", "_varlen_attn", "_flash_attn_forward", "_flash_attn_varlen_forward",
})  # fmt: skip


def is_fused_attention(operator: Any) -> bool:
    return operator.__name__.partition(".")[0] in FUSED_ATTENTION


def fused_attention_on_fakes(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of a GPU's kernel, for fake tensors of shape [batch, heads, length, dim]."""
    kernel = private(torch.ops.aten, "_scaled_dot_product_efficient_attention", "A memory estimate for a GPU")
    output, log_sum_exp, *_ = kernel(query, key, value, None, True)
    return output, log_sum_exp
