"""Free the last step's gradients before forward.

A Trainer frees them between forward and backward. With a chunked head the step peaks at the end of forward, so they
would lie under the peak, as large as the trained weights.
"""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DeepSpeedStrategy

from lit_chunkce._origin import package_of

_HOOKS = ("on_train_batch_start", "training_step", "on_before_zero_grad", "optimizer_zero_grad", "optimizer_step")


class EarlyZeroGrad(Callback):
    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        starts_window = batch_idx % trainer.accumulate_grad_batches == 0  # as Lightning decides it
        holds_its_own = isinstance(trainer.strategy, DeepSpeedStrategy)
        if starts_window and not holds_its_own and nothing_reads_old_gradients(pl_module, trainer.callbacks):
            trainer.optimizers[0].zero_grad()


def nothing_reads_old_gradients(module: LightningModule, callbacks: Sequence[Callback] = ()) -> bool:
    """Whether the hooks that could look at them are all Lightning's and this package's own."""
    hooks = [getattr(module, name) for name in _HOOKS] + [callback.on_before_zero_grad for callback in callbacks]
    packages = set(map(package_of, hooks))
    return module.automatic_optimization and packages <= {"lightning", "lit_chunkce"}
