"""The callbacks that a module of this package installs on its Trainer, besides its logger."""

from lightning.pytorch import Callback

from lit_chunkce.callbacks.checkpoint import BestBeforeResume, RecentCheckpoint
from lit_chunkce.training.early_zero_grad import EarlyZeroGrad
from lit_chunkce.training.new_settings import NewSettings
from lit_chunkce.training.resume import ExactResume
from lit_chunkce.training.step_tracker import StepTracker
from lit_chunkce.training.storage import SafeStorage
from lit_chunkce.training.transfer import KeepHostCopies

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
