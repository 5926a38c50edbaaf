"""One mean over all tokens of an optimizer step, whichever micro-batch or rank they are in.

Each micro-batch's gradient should count by its share of the step's tokens, but their total is known only after the
last one. So each backward is weighted by its tokens over a guess of the total, and the summed gradients are
multiplied by the guess over the true total before the optimizer sees them.
"""

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lit_chunkce.batch import read_batch
from lit_chunkce.lightning.callbacks.position import spans_ranks
from lit_chunkce.ops.sharding import is_distributed, is_dtensor

_NEAR_THE_LOSS = 256  # autograd nodes; an auxiliary term leads on into the whole backbone


def mean_over_ranks(values: Tensor, trainer: Trainer | None = None) -> Tensor:
    """Tensor-parallel ranks repeat each other's values, which leaves a mean as it is."""
    if not (is_distributed() if trainer is None else spans_ranks(trainer)):
        return values
    values = values.clone()
    dist.all_reduce(values)
    return values / dist.get_world_size()


def global_mean_scales(
    batches: Iterable[Any],
    *,
    causal: bool = True,
    ignore_index: int = -100,
    class_weights: Tensor | None = None,
    attend_across_documents: bool = False,
) -> list[Tensor]:
    """For the micro-batches of one optimizer step, what to multiply each one's mean loss by before backward.

    The gradient is then that of one mean over all their tokens, on all ranks. Do not also divide by their number.
    Every rank must call this, with its batches on its device.

    Args:
        batches: This rank's micro-batches, each a mapping with ``input_ids`` or an (inputs, targets) pair.
        causal: Whether labels are shifted, so that each position predicts the next token.
        ignore_index: The label of tokens that do not count.
        class_weights: [vocabulary], if the loss has them.
        attend_across_documents: As the model was told. Given labels then count at the start of each document too.

    Returns:
        One scalar for each micro-batch.

    Example:
        >>> import torch
        >>> batches = [{"input_ids": torch.zeros(1, length, dtype=torch.long)} for length in (4, 2)]
        >>> [scale.item() for scale in global_mean_scales(batches)]
        [0.75, 0.25]
    """
    read = partial(
        read_batch,
        causal=causal,
        ignore_index=ignore_index,
        attend_across_documents=attend_across_documents,
        check_shift=False,
        needs_documents=False,
        may_wait=False,
    )
    totals = [read(batch).total_weight(class_weights) for batch in batches]
    if not totals:
        raise ValueError("batches is empty: give the micro-batches of one optimizer step.")
    return list(_ratio(torch.stack(totals), mean_over_ranks(torch.stack(totals).sum())))


class GlobalMean:
    """Weights each backward by its tokens. The window's total is only known at its end, so gradients are rescaled."""

    def __init__(self) -> None:
        self.nominal: Tensor | None = None  # stands in for the total, so that float16 gradients keep their size
        self.total: Tensor | None = None
        self.is_token_mean: bool | None = None  # of the batches in this window
        self.has_announced = False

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

    def note_kind(self, is_token_mean: bool, trainer: Trainer) -> None:
        """A loss that is no mean over tokens weighs 1, which means nothing beside a batch that weighs its tokens."""
        if self.is_token_mean not in (None, is_token_mean):
            raise ValueError(
                "One optimizer step has batches whose loss is chunked_loss's mean over tokens, and batches with "
                "another objective, so no one mean covers them. Set global_mean=False to weight all batches alike."
            )
        self.is_token_mean = is_token_mean
        if not (is_token_mean or self.has_announced) and trainer.accumulate_grad_batches * trainer.world_size > 1:
            self.has_announced = True
            rank_zero_warn(
                "The step's loss is not just one batch's mean over tokens, so global_mean does not apply: all "
                "micro-batches and ranks count alike, as in plain Lightning. Set global_mean=False to say so."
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
        self.is_token_mean = None
        if self.nominal is None or self.total is None:
            return
        factor = _ratio(self.nominal * trainer.accumulate_grad_batches, mean_over_ranks(self.total, trainer))
        self.nominal = self.total = None
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    local = gradient.to_local() if is_dtensor(gradient) else gradient
                    local.detach().mul_(factor.to(local.device))


def reduces_tokens_itself(loss: Tensor, known: list[Tensor]) -> bool:
    """Whether ``loss`` reduces a head's per-token results itself, as a DPO term does. ``known`` are not looked into."""
    seen, pending = {None, *(one.grad_fn for one in known)}, deque([loss.grad_fn])
    while pending and len(seen) < _NEAR_THE_LOSS:
        if (node := pending.popleft()) not in seen and node is not None:
            if "lit_chunkce" in node.name() and getattr(getattr(node, "settings", None), "reduction", "") != "mean":
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0, numerator / denominator)
