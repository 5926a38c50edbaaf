"""One mean over all tokens of an optimizer step, whichever micro-batch or rank they are in.

Each micro-batch's gradient should count by its share of the step's tokens, but their total is known only after the
last one. So each backward is weighted by its tokens over a guess of the total, and the summed gradients are
multiplied by the guess over the true total before the optimizer sees them.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor
from torch.optim import Optimizer

from lit_chunkce.head.labels import as_mapping, batch_labels
from lit_chunkce.lightning.callbacks.position import spans_ranks
from lit_chunkce.ops.sharding import is_distributed, is_dtensor


def mean_over_ranks(values: Tensor, trainer: Trainer | None = None) -> Tensor:
    """Tensor-parallel ranks repeat each other's values, which leaves a mean as it is."""
    if not (is_distributed() if trainer is None else spans_ranks(trainer)):
        return values
    values = values.clone()
    dist.all_reduce(values)
    return values / dist.get_world_size()


def global_mean_scales(
    batches: Iterable[Any], *, causal: bool = True, ignore_index: int = -100, class_weights: Tensor | None = None
) -> list[Tensor]:
    """For the micro-batches of one optimizer step, what to multiply each one's mean loss by before backward.

    The gradient is then that of one mean over all their tokens, on all ranks. Do not also divide by their number.
    Every rank must call this, with its batches on its device.

    Args:
        batches: This rank's micro-batches, each a mapping with ``input_ids`` or an (inputs, targets) pair.
        causal: Whether labels are shifted, so that each position predicts the next token.
        ignore_index: The label of tokens that do not count.
        class_weights: [vocabulary], if the loss has them.

    Returns:
        One scalar for each micro-batch.

    Example:
        >>> import torch
        >>> batches = [{"input_ids": torch.zeros(1, length, dtype=torch.long)} for length in (4, 2)]
        >>> [scale.item() for scale in global_mean_scales(batches)]
        [0.75, 0.25]
    """
    totals = []
    for batch in map(as_mapping, batches):
        labels, needs_shift = batch_labels(batch, causal, ignore_index)
        counted = labels.long() != ignore_index
        weights = (
            counted.float() if batch.get("token_weights") is None else batch["token_weights"].float().where(counted, 0)
        )
        if class_weights is not None:
            weights = weights * class_weights.to(weights)[labels.long().masked_fill(~counted, 0)]
        totals.append((weights[..., 1:] if needs_shift else weights).sum())
    if not totals:
        raise ValueError("batches is empty: give the micro-batches of one optimizer step.")
    return list(_ratio(torch.stack(totals), mean_over_ranks(torch.stack(totals).sum())))


class GlobalMean:
    """Weights each backward by its tokens. The window's total is only known at its end, so gradients are rescaled."""

    def __init__(self) -> None:
        self.nominal: Tensor | None = None  # stands in for the total, so that float16 gradients keep their size
        self.total: Tensor | None = None

    @staticmethod
    def check(trainer: Trainer, module: LightningModule) -> None:
        if not module.automatic_optimization:
            raise ValueError(
                "global_mean needs automatic optimization. Set global_mean=False, and scale each loss with "
                "lit_chunkce.global_mean_scales if you want one mean over all tokens."
            )
        if trainer.world_size > 1 and not is_distributed():
            raise ValueError(
                f"global_mean needs torch.distributed, which {type(trainer.strategy).__name__} does not use. "
                "Set global_mean=False."
            )
        if isinstance(trainer.strategy, DeepSpeedStrategy) and trainer.accumulate_grad_batches > 1:
            raise ValueError(
                "global_mean cannot rescale accumulated gradients under DeepSpeed, which keeps them to itself. "
                "Set global_mean=False or accumulate_grad_batches=1."
            )

    def weigh(self, loss: Tensor, weight: Tensor, positions: int, trainer: Trainer) -> None:
        """Before backward. Lightning has divided ``loss`` by ``accumulate_grad_batches``."""
        if trainer.accumulate_grad_batches == 1:
            factor = _ratio(weight, mean_over_ranks(weight, trainer))
        else:
            if self.nominal is None:
                self.nominal = mean_over_ranks(weight.clamp(min=positions), trainer)
            self.total = weight if self.total is None else self.total + weight
            factor = weight / self.nominal
        if loss.requires_grad:
            loss.register_hook(lambda gradient: (gradient * factor).to(gradient.dtype))

    def rescale(self, optimizer: Optimizer, trainer: Trainer) -> None:
        """After unscaling, and before clipping."""
        if self.nominal is None or self.total is None:
            return
        factor = _ratio(self.nominal * trainer.accumulate_grad_batches, mean_over_ranks(self.total, trainer))
        self.nominal = self.total = None
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    local = gradient.to_local() if is_dtensor(gradient) else gradient
                    local.detach().mul_(factor.to(local.device))


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0, numerator / denominator)
