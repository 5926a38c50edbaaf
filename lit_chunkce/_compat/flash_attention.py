"""PyTorch's variable-length flash kernel, called by name.

The public ``varlen_attn`` takes no dropout, and from torch 2.14 on it may choose cuDNN, which plans again for each
length. The operator itself has a derivative, and the same leading arguments in torch 2.11 to 2.14.
"""

import torch
from torch import Tensor

from lit_chunkce._compat import private


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, *,
    causal: bool, window: int | None, scale: float | None, dropout: float,
    key_offsets: Tensor, longest_keys: int,
) -> Tensor:  # fmt: skip
    """All three are [tokens, heads, head_dim]. A causal token sees ``window`` tokens, itself included.

    Where a document has more keys than queries, the kernel lines their ends up.
    """
    kernel = private(torch.ops.aten, "_flash_attention_forward", "Attention inside packed documents")
    limits = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    outputs = kernel(
        query, key, value, offsets, key_offsets, longest, longest_keys, dropout, causal, False, scale=scale, **limits
    )
    attended: Tensor = outputs[0]
    return attended
