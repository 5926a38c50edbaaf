"""Keep a module's arguments in its checkpoints, in a form that ``weights_only=True`` loads."""

import copy
import os
from types import FrameType
from typing import Any

from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor


def save_plain_arguments(module: Any, frame: FrameType | None) -> None:
    """Save the arguments of the outermost ``__init__``. Objects are left out: give them again when you load."""
    if _given_hyperparameters.get() is not None:  # the command line supplies its config, which is plain already
        module.save_hyperparameters(logger=False)
        return
    calls = [] if frame is None else collect_init_args(frame, [], classes=(type(module),))
    arguments = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in (calls[-1] if calls else {}).items()
    }
    module._set_hparams({name: value for name, value in arguments.items() if _is_plain(value)})
    module._hparams_initial, module._log_hyperparams = copy.deepcopy(module._hparams), False


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return _is_plain([*value, *value.values()])
    return value is None or type(value) in (bool, int, float, str, Tensor)
