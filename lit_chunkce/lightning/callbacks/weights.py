"""Keep the weights sound: trained in the right mode and precision, and never saved unless they are finite.

A gradient that is not finite makes the weights so, and they stay so. It is therefore enough to look at them when the
run waits for the device anyway: at a logged step, at a save, and at its end.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lit_chunkce.lightning.callbacks.position import from_all_ranks
from lit_chunkce.lightning.callbacks.publishing import Exchange, SharesExchange
from lit_chunkce.lightning.patches import PatchingCallback, do_nothing, wrap
from lit_chunkce.lightning.precision import check_weights_can_learn, spare_from_rounding
from lit_chunkce.model.hub_kernels import drop_hub_kernels
from lit_chunkce.model.wrappers import unwrap
from lit_chunkce.ops.sharding import is_dtensor


class NonFiniteWeightsError(FloatingPointError):
    """Training has made a weight infinite or NaN."""


class WeightGuard(SharesExchange, PatchingCallback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        drop_hub_kernels(pl_module)
        spare_from_rounding(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        drop_hub_kernels(pl_module)  # configure_model may have made the model since
        _leave_eval_mode(pl_module)
        for optimizer in trainer.optimizers:
            check_weights_can_learn(optimizer)

    def join(self, exchange: Exchange) -> None:
        """Ride on the one read of a logged step, if a logger makes one."""
        trainer = exchange.trainer
        weights = _trained(trainer.lightning_module).values()
        found = _is_not_finite(weights, trainer.strategy.root_device).long().reshape(1)
        exchange.add(found, lambda ranks: _refuse(trainer, "") if ranks else None)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        check_finite(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_finite(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, NonFiniteWeightsError):  # later callbacks may save on an exception
            wrap(trainer, trainer, "save_checkpoint", do_nothing)


def check_finite(trainer: Trainer) -> None:
    """Raise on every rank if any rank has a weight that is not finite. Every rank must call this."""
    module, found = trainer.lightning_module, None
    # A mask may hold -inf, so in buffers only NaN counts.
    nans = {name: buffer.isnan().any() for name, buffer in _floats(module.named_buffers()).items()}
    trained = _trained(module)
    if _is_not_finite(trained.values(), module.device):
        found = next(name for name, weight in trained.items() if not weight.isfinite().all())
    found = found or next((name for name, has_nan in nans.items() if has_nan), None)
    if found := next(filter(None, from_all_ranks(trainer, found)), None):
        _refuse(trainer, f", first in {found}")


def _refuse(trainer: Trainer, place: str) -> None:
    raise NonFiniteWeightsError(
        f"The weights are not finite after step {trainer.global_step}{place}. A loss or a gradient was infinite or "
        "NaN. These weights are not saved, and earlier checkpoints are whole. Resume from one with a lower learning "
        "rate, or in another precision, or without the data that caused it."
    )


def _trained(module: nn.Module) -> dict[str, Tensor]:
    return _floats((name, weight) for name, weight in module.named_parameters() if weight.requires_grad)


def _floats(tensors: Iterable[tuple[str, Any]]) -> dict[str, Tensor]:
    """This rank's part of each."""
    local = {name: (tensor.detach().to_local() if is_dtensor(tensor) else tensor) for name, tensor in tensors}
    return {
        name: part for name, part in local.items() if part.is_floating_point() and part.numel() and not part.is_meta
    }


@torch.no_grad()
def _is_not_finite(weights: Iterable[Tensor], device: torch.device) -> Tensor:
    """The largest magnitude cannot overflow, as a sum might, and it keeps a NaN."""
    return ~torch.nn.utils.get_total_norm(weights, math.inf).isfinite().to(device, non_blocking=True)


def _leave_eval_mode(module: LightningModule) -> None:
    """``from_pretrained`` returns a model in eval mode, and the Trainer would train it so, without dropout.

    A second pretrained model may be a reference that is meant to stay so, and Lightning warns about those itself.
    """
    model = dict(module.named_children()).get("model")
    found = _pretrained_parts(module) if model is None else [unwrap(model), *_pretrained_parts(model)]
    for part in found if model is not None or len(found) == 1 else ():
        if not part.training and any(parameter.requires_grad for parameter in part.parameters()):
            part.train()
            rank_zero_info(
                f"{type(part).__name__} was in eval mode, and is now in train mode, with any dropout on. To train it "
                "in eval mode, call its eval() in on_train_start."
            )


def _pretrained_parts(module: nn.Module) -> list[nn.Module]:
    """The outermost Hugging Face models in ``module`` that have something to train."""
    if hasattr(type(module), "get_input_embeddings") and hasattr(type(module), "from_pretrained"):
        return [module] if any(parameter.requires_grad for parameter in module.parameters()) else []
    return [part for child in module.children() for part in _pretrained_parts(child)]
