"""The checkpoint that the command line keeps, so that a stopped run is not lost."""

from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException


class RecentCheckpoint(ModelCheckpoint):
    """Writes recent.ckpt every half hour, and on a signal where that is safe."""

    def __init__(self, dirpath: Any) -> None:
        super().__init__(
            dirpath, "recent", train_time_interval=timedelta(minutes=30), enable_version_counter=False,
            save_on_exception=True,
        )  # fmt: skip
        self._updating = False

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._updating = True

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._updating = False
        super().on_train_batch_end(*args, **kwargs)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Saving needs every rank, and whole weights. Only SIGTERM waits for the end of the batch.
        alone = isinstance(exception, KeyboardInterrupt) and trainer.world_size == 1 and not self._updating
        if alone or isinstance(exception, SIGTERMException):
            super().on_exception(trainer, pl_module, exception)

    def state_dict(self) -> dict[str, Any]:
        return {}  # or a Trainer without this callback would warn when it resumes
