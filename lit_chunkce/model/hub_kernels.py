"""Keep a transformers model from fetching code while it trains."""

import logging
import os

from torch import nn

from lit_chunkce._compat.hub_kernels import turn_kernels_off

_WANTED = "_lit_chunkce_keeps_hub_kernels"


def keep_hub_kernels(model: nn.Module) -> None:
    """Note that the user asked for this model's kernels from the hub."""
    vars(model)[_WANTED] = True


def drop_hub_kernels(model: nn.Module) -> None:
    """Turn ``use_kernels`` off in each transformers model inside ``model``, unless the user asked for it.

    ``from_pretrained`` turns it on by default, and each ``train()`` or ``eval()`` on a GPU then downloads kernels and
    runs them. The model does not record whether that was the default. So asking means a ``kernel_config``, or
    ``USE_HUB_KERNELS=1`` in the environment.
    """
    if os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE"):
        return
    for part in model.modules():
        is_on = isinstance(getattr(type(part), "use_kernels", None), property) and part.use_kernels
        if is_on and getattr(part, "kernel_config", None) is None and _WANTED not in vars(part):
            turn_kernels_off(part)
            logging.getLogger(__name__).info(
                "%s will not fetch kernels from the hub. Set USE_HUB_KERNELS=1 to let it.", type(part).__name__
            )
