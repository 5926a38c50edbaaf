"""Warn when half-precision weights are too coarse for the learning rate to move them."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Adam, Optimizer

from lit_chunkce._compat.capture import has_values
from lit_chunkce.ops.sharding import is_dtensor

_SAMPLE = 4096  # weights looked at in each tensor


class CoarseWeightsWarning(Callback):
    """Adam moves a weight by about the learning rate. A step under half the gap to the next value is rounded away."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            # Other optimizers take other steps, or keep the rounded-off part themselves.
            if type(optimizer) in (Adam, torch.optim.AdamW) and (share := share_that_cannot_move(optimizer)) > 0.5:
                rank_zero_warn(
                    f"About {share:.0%} of the trained weights cannot move: they are in bfloat16 or float16, where a "
                    "step as small as the learning rate is rounded away. Keep the weights in float32 (with "
                    "precision='bf16-mixed' for speed), or train LoRA adapters."
                )


def share_that_cannot_move(optimizer: Optimizer) -> float:
    """The share of the optimizer's weights that a step of the peak learning rate leaves as they are."""
    stuck, total = [], 0
    for group in optimizer.param_groups:
        rate = max(float(group["lr"]), float(group.get("initial_lr", 0)))
        for parameter in group["params"] if rate else ():
            weights = (parameter.to_local() if is_dtensor(parameter) else parameter).detach()
            total += weights.numel() * parameter.requires_grad
            if parameter.requires_grad and weights.element_size() == 2 and weights.numel() and has_values(weights):
                sample = weights.flatten()[:: weights.numel() // _SAMPLE | 1]
                stuck.append(((sample.float() + rate).to(sample.dtype) == sample).float().mean() * weights.numel())
    return sum(map(float, stuck)) / max(total, 1)
