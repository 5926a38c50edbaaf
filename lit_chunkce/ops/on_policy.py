"""Two small per-token helpers for on-policy distillation and reinforcement learning."""

import torch
import torch.distributed as dist
from torch import Tensor

from lit_chunkce._validation import check_number
from lit_chunkce.ops.engine.plan import accumulate_dtype
from lit_chunkce.ops.sharding import is_distributed


def kl_estimate(log_p: Tensor, log_q: Tensor) -> Tensor:
    """eʳ - 1 - r with r = log_p - log_q: for tokens sampled from q, and only those, it estimates KL(q‖p).

    Args:
        log_p: The sampled tokens' log-probabilities under p, [...].
        log_q: The same under q, [...].

    Returns:
        [...], in at least float32. It is differentiable, and never negative.

    Example:
        >>> kl_estimate(torch.tensor([-1.0, -2.0]), torch.tensor([-1.0, -1.0]))
        tensor([0.0000, 0.3679])
    """
    if log_p.shape != log_q.shape:
        raise ValueError(f"log_p and log_q must have one shape, got {tuple(log_p.shape)} and {tuple(log_q.shape)}.")
    dtype = accumulate_dtype(torch.promote_types(log_p.dtype, log_q.dtype))
    ratio = log_p.to(dtype) - log_q.to(dtype)
    near = ratio.abs() < 0.1
    # Near 0 the subtraction cancels, so sum the series r²/2 · (1 + r/3 · (1 + r/4 · ...)).
    small = ratio.where(near, 0)
    series = torch.ones_like(small)
    for order in range(11, 2, -1):
        series = 1 + series * small / order
    far = torch.expm1(ratio) - ratio.clamp(max=torch.finfo(dtype).max)
    return torch.where(near, series * small.square() / 2, far)


def masked_whiten(
    values: Tensor,
    mask: Tensor,
    *,
    shift_mean: bool = True,
    eps: float = 1e-8,
    group: "dist.ProcessGroup | None" = None,
    sync: bool = True,
) -> Tensor:
    """(values - mean) / sqrt(variance + eps) where ``mask`` is set, and 0 elsewhere.

    The mean and the unbiased variance are constants for autograd. With fewer than two values the variance is 0.

    Args:
        values: Floats, such as advantages, [...].
        mask: Which of them count, [...].
        shift_mean: If false, the mean is added back.
        eps: Added to the variance.
        group: The ranks that the mean and the variance cover, by default all. Each of them must call this.
        sync: If false, they cover this rank only.

    Returns:
        [...], in the dtype of ``values``.

    Example:
        >>> masked_whiten(torch.tensor([1.0, 2.0, 3.0, 9.0]), torch.tensor([1, 1, 1, 0]))
        tensor([-1.,  0.,  1.,  0.])
    """
    if values.shape != mask.shape:
        raise ValueError(f"mask must have the values' shape {tuple(values.shape)}, got {tuple(mask.shape)}.")
    if not values.is_floating_point():
        raise ValueError(f"values must have a floating-point dtype, got {values.dtype}.")
    check_number("eps", eps, low=0)

    def total(tensor: Tensor) -> Tensor:
        summed = tensor.sum()
        if sync and is_distributed():
            dist.all_reduce(summed, group=group)
        return summed

    mask = mask.bool()
    wide = values.to(torch.float32 if values.device.type == "mps" else torch.float64).where(mask, 0)
    count = total(mask)
    mean = total(wide.detach()) / count.clamp(min=1)
    centred = (wide - mean).where(mask, 0)
    variance = total(centred.detach().square()) / (count - 1).clamp(min=1)
    whitened = centred * (variance + eps).clamp(min=torch.finfo(wide.dtype).tiny).rsqrt()
    return (whitened if shift_mean else (whitened + mean).where(mask, 0)).to(values.dtype)
