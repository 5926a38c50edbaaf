"""Where a Trainer is in its loop, which Lightning does not say in public."""

from lightning.pytorch import Trainer


def ends_optimizer_step(trainer: Trainer) -> bool:
    loop = trainer.fit_loop.epoch_loop
    return loop._accumulated_batches_reached() or loop._num_ready_batches_reached()


def steps_done(trainer: Trainer) -> int:
    """The step that Lightning logs under. Unlike ``global_step``, it is the same all through a batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
