"""The callbacks that a module of this package installs on its Trainer, besides its logger."""

from lightning.pytorch import Callback

from lit_chunkce.training.random_state import RandomState
from lit_chunkce.training.reopen_loader import ReopenLoader
from lit_chunkce.training.step_tracker import StepTracker

MIXIN_CALLBACKS: tuple[type[Callback], ...] = (StepTracker, ReopenLoader)  # for any module with the mixin
MODULE_CALLBACKS: tuple[type[Callback], ...] = (RandomState,)  # what ChunkedLMModule adds, after its logger
