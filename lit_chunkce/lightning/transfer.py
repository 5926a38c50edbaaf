"""Note a batch's layout as it goes to the device, so that finding its documents needs no wait."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lit_chunkce.lightning.patches import PatchingCallback, wrap
from lit_chunkce.packing.host_copies import keep_host_copies

_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")  # batch_to_device runs both


class KeepHostCopies(PatchingCallback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        owners = (pl_module, getattr(trainer, "datamodule", None) or pl_module)
        hooks = [trainer.strategy.batch_to_device, *(getattr(owner, name) for owner in owners for name in _HOOKS)]
        # A transfer of the user's own may change the values too.
        if stage == "fit" and all(getattr(hook, "__module__", "").startswith("lightning.") for hook in hooks):
            wrap(trainer, trainer.strategy, "batch_to_device", _transfer)


def _transfer(move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    moved = move(batch, *args, **kwargs)
    keep_host_copies(batch, moved)
    return moved
