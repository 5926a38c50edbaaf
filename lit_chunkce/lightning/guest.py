"""The callbacks that a module of this package installs on its Trainer, besides its logger."""

from typing import TYPE_CHECKING

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_chunkce.head.find import Ties, find_ties
from lit_chunkce.lightning.callbacks.early_zero_grad import EarlyZeroGrad
from lit_chunkce.lightning.callbacks.step_tracker import StepTracker
from lit_chunkce.lightning.resuming.new_settings import NewSettings
from lit_chunkce.lightning.resuming.resume import ExactResume
from lit_chunkce.lightning.resuming.stopping import BestBeforeResume, RecentCheckpoint
from lit_chunkce.lightning.resuming.storage import SafeStorage
from lit_chunkce.lightning.transfer import KeepHostCopies

# For any module with the mixin. They leave signals, files and the optimizer as they are.
MIXIN_CALLBACKS: tuple[type[Callback], ...] = (StepTracker, ExactResume, KeepHostCopies)
# What ChunkedLMModule adds, after its logger.
MODULE_CALLBACKS: tuple[type[Callback], ...] = (
    EarlyZeroGrad,
    NewSettings,
    SafeStorage,
    BestBeforeResume,
    RecentCheckpoint,
)

_Base = LightningModule if TYPE_CHECKING else object


class TrainerGuest(_Base):  # type: ignore[valid-type, misc]
    """Adds the callbacks."""

    _ties: Ties | None = None

    @LightningModule.trainer.setter  # type: ignore[attr-defined, untyped-decorator]
    def trainer(self, trainer: Trainer | None) -> None:
        """The Trainer sets this before any hook, so the callbacks go in whichever hooks a subclass overrides."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        callbacks: list[Callback] | None = getattr(trainer, "callbacks", None)
        if callbacks is not None:
            self._ties = self._ties or find_ties(self)  # before any strategy shards the model
            present = {type(callback) for callback in callbacks}
            callbacks[:0] = [kind() for kind in self._callback_types() if kind not in present]

    def _callback_types(self) -> list[type[Callback]]:
        return list(MIXIN_CALLBACKS)
