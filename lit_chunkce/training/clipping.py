"""Clipping by norm under the sharded strategies, where Lightning's own refuses or fails."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.optim import Optimizer

from lit_chunkce.ops.sharding import is_dtensor


def clips_by_norm_itself(trainer: Trainer, algorithm: Any) -> bool:
    return algorithm in (None, "norm") and isinstance(trainer.strategy, (FSDPStrategy, ModelParallelStrategy))


@torch.no_grad()
def clip_across_meshes(optimizer: Optimizer, max_norm: float) -> None:
    """``clip_grad_norm_`` for a model whose gradients lie on different device meshes, or on none."""
    by_mesh: dict[Any, list[Any]] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                layout = (gradient.device_mesh, gradient.placements) if is_dtensor(gradient) else None
                by_mesh.setdefault(layout, []).append(gradient)
    norms: list[Any] = [torch.nn.utils.get_total_norm(gradients) for gradients in by_mesh.values()]
    if norms:
        total = torch.stack([(norm.full_tensor() if is_dtensor(norm) else norm).float() for norm in norms]).norm()
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for gradient in (gradient for gradients in by_mesh.values() for gradient in gradients):
            (gradient.to_local() if is_dtensor(gradient) else gradient).mul_(factor)
