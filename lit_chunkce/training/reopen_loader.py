"""Let a stateful loader resume, even though ``configure_optimizers`` asked for the run's length."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class ReopenLoader(Callback):
    """``estimated_stepping_batches`` opens the training loader, and Lightning gives an open one no saved state.

    Sharded strategies load the checkpoint after ``on_fit_start``, and the others before the optimizers are made.
    """

    def __init__(self) -> None:
        self._resuming = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._resuming = False

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._resuming = trainer.state.fn == "fit"
        self.on_fit_start(trainer, pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = trainer.fit_loop
        if self._resuming and loop._data_fetcher is not None:
            loop._data_fetcher.teardown()
            loop._data_fetcher = loop._combined_loader = None
