"""A LightningModule's ``hparams``, set without ``save_hyperparameters``, which would deep-copy the model."""

import copy
from typing import TYPE_CHECKING, Any

from lightning.pytorch.core.mixins import hparams_mixin
from lightning.pytorch.utilities import model_helpers

from lit_chunkce._compat import private

_FEATURE = "Keeping the module's arguments in its checkpoints"

# A classmethod that refuses a call on an instance, where load_from_checkpoint would seem to load and would not.
if TYPE_CHECKING:
    class_only_method = classmethod
else:
    class_only_method = getattr(model_helpers, "_restricted_classmethod", classmethod)


class IgnoreSavedArguments:
    """A base for a LightningCLI, which would let a checkpoint's ``hparams`` override the options that were typed."""

    def _parse_ckpt_path(self) -> None:
        pass


def built_by_command_line() -> bool:
    """Whether LightningCLI is making the module now, and supplies its config as the arguments."""
    return private(hparams_mixin, "_given_hyperparameters", _FEATURE).get() is not None


def set_hyperparameters(module: Any, arguments: dict[str, Any]) -> None:
    """Keep ``arguments`` for checkpoints, and not for the loggers."""
    private(module, "_set_hparams", _FEATURE)(arguments)
    module._hparams_initial, module._log_hyperparams = copy.deepcopy(module.hparams), False
