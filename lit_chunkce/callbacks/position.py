"""Where a Trainer is in its loop, and among the ranks."""

from lightning.pytorch import Trainer

from lit_chunkce.ops.sharding import is_distributed


def spans_ranks(trainer: Trainer) -> bool:
    """A one-device Trainer may run inside a process group, as when rank 0 alone tests after a fit."""
    return trainer.world_size > 1 and is_distributed()


def ends_optimizer_step(trainer: Trainer) -> bool:
    loop = trainer.fit_loop.epoch_loop
    return loop._accumulated_batches_reached() or loop._num_ready_batches_reached()


def steps_done(trainer: Trainer) -> int:
    """The step that Lightning logs under. Unlike ``global_step``, it is the same all through a batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
