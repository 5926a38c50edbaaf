"""Clipping by norm under the sharded strategies, where Lightning's own refuses or fails."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from lit_chunkce.ops.sharding import is_dtensor


def clips_by_norm_itself(trainer: Trainer, algorithm: Any) -> bool:
    return algorithm in (None, "norm") and isinstance(trainer.strategy, (FSDPStrategy, ModelParallelStrategy))


@torch.no_grad()
def gradient_norm(optimizer: Optimizer) -> Tensor | None:
    """The norm of all gradients, which may lie on different device meshes, or on none. None if there are none."""
    by_layout: dict[Any, list[Tensor]] = {}
    for gradient in _gradients(optimizer):
        layout = (gradient.device_mesh, gradient.placements) if is_dtensor(gradient) else None
        by_layout.setdefault(layout, []).append(gradient.coalesce().values() if gradient.is_sparse else gradient)
    norms: list[Any] = [torch.nn.utils.get_total_norm(gradients) for gradients in by_layout.values()]
    whole = [(norm.full_tensor() if is_dtensor(norm) else norm).float() for norm in norms]
    return torch.linalg.vector_norm(torch.stack(whole)) if whole else None


@torch.no_grad()
def clip_across_meshes(optimizer: Optimizer, max_norm: float) -> None:
    """``clip_grad_norm_`` for such gradients."""
    if (norm := gradient_norm(optimizer)) is not None:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for gradient in _gradients(optimizer):
            (gradient.to_local() if is_dtensor(gradient) else gradient).mul_(factor)


def _gradients(optimizer: Optimizer) -> list[Any]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
