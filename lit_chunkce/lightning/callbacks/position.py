"""Where a Trainer is in its loop, and among the ranks."""

from typing import TypeVar

import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch import Trainer

from lit_chunkce._compat.fit_loop import ends_optimizer_step, steps_done
from lit_chunkce.ops.sharding import is_distributed

__all__ = ["ends_optimizer_step", "from_all_ranks", "reached_max_steps", "spans_ranks", "steps_done"]

_Value = TypeVar("_Value")


def spans_ranks(trainer: Trainer | Fabric) -> bool:
    """A one-device Trainer may run inside a process group, as when rank 0 alone tests after a fit."""
    return trainer.world_size > 1 and is_distributed()


def from_all_ranks(trainer: Trainer | Fabric, value: _Value) -> list[_Value]:
    """Each rank's ``value``, in rank order. Every rank must call this."""
    if not spans_ranks(trainer):
        return [value]
    values = [value] * trainer.world_size
    dist.all_gather_object(values, value)
    return values


def reached_max_steps(trainer: Trainer) -> bool:
    return 0 <= trainer.max_steps <= trainer.global_step
