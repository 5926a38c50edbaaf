"""Keep a module's arguments in its checkpoints, in a form that ``weights_only=True`` loads."""

import os
from types import FrameType
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor

from lit_chunkce._compat.hyperparameters import built_by_command_line, set_hyperparameters


def save_plain_arguments(module: LightningModule, frame: FrameType | None) -> None:
    """Save the arguments of the outermost ``__init__``. Objects are left out: give them again when you load."""
    calls = [] if frame is None else collect_init_args(frame, [], classes=(type(module),))
    arguments = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in (calls[-1] if calls else {}).items()
    }
    try:
        if built_by_command_line():  # its config is plain already
            module.save_hyperparameters(logger=False)
        else:
            set_hyperparameters(module, {name: value for name, value in arguments.items() if _is_plain(value)})
    except RuntimeError as error:  # training works without them
        rank_zero_warn(str(error))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return _is_plain([*value, *value.values()])
    return value is None or type(value) in (bool, int, float, str, Tensor)
