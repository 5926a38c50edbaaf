"""What true half precision must not round, and what half-precision weights cannot learn."""

import re
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from lit_chunkce._compat.capture import has_values
from lit_chunkce.lightning.optimizer import CompensatedAdamW
from lit_chunkce.lightning.patches import wrap
from lit_chunkce.ops.sharding import is_dtensor

_TIMES_POSITION = re.compile("freq|rotary|(?<!p)rope|theta|alibi|slope|timescale", re.IGNORECASE)
_SAMPLE = 4096  # weights looked at in each tensor


def spare_from_rounding(trainer: Trainer) -> None:
    """Under "bf16-true" and "16-true" Lightning casts every float of the model and of each batch."""
    if trainer.precision in ("bf16-true", "16-true"):
        wrap(trainer, trainer.precision_plugin, "convert_module", convert_module)
        wrap(trainer, trainer.precision_plugin, "convert_input", _convert_input)


def convert_module(convert: Callable[[nn.Module], nn.Module], model: nn.Module) -> nn.Module:
    """``convert(model)``, but rotary frequencies and the like stay as they are. A position multiplies their error.

    They are known by their names. Any other buffer may be a mask or a table that meets the activations, and must take
    their type.
    """
    kept = []
    for module in model.modules():
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        frozen = [(name, weight) for name, weight in module.named_parameters(recurse=False) if not weight.requires_grad]
        for name, tensor in [*buffers, *frozen]:
            names = name if isinstance(tensor, nn.Parameter) else f"{type(module).__name__}.{name}"
            if tensor.is_complex() or (
                tensor.ndim == 1 and tensor.element_size() > 2 and _TIMES_POSITION.search(names)
            ):
                kept.append((module, name, tensor.data))
    converted = convert(model)
    for module, name, values in kept:
        if getattr(module, name).dtype != values.dtype:
            getattr(module, name).data = values
    return converted


def _convert_input(convert: Callable[[Any], Any], batch: Any) -> Any:
    converted = convert(batch)
    if isinstance(converted, MutableMapping) and "token_weights" in converted:
        converted["token_weights"] = batch["token_weights"]
    return converted


def check_weights_can_learn(optimizer: Optimizer) -> None:
    """Adam moves a weight by about the learning rate. A step under half the gap to the next value is rounded away."""
    is_ours = isinstance(optimizer, CompensatedAdamW)
    if type(optimizer) not in (Adam, AdamW) and not is_ours:  # others take other steps, or keep their own remainders
        return
    for group in optimizer.param_groups:
        # Below float16's least value, eps is 0, and so is the square of a small gradient: Adam then divides by 0.
        if group["eps"] < 3e-8 and any(p.dtype == torch.float16 and p.requires_grad for p in group["params"]):
            raise ValueError(
                "The trained weights are in float16, where Adam's steps are not finite. Load the model in bfloat16, "
                "or in float32 with precision='16-mixed', or train LoRA adapters."
            )
    if not is_ours and (share := _share_that_cannot_move(optimizer)) > 0.1:
        rank_zero_warn(
            f"About {share:.0%} of the trained weights cannot move: they are in half precision, where torch's "
            f"{type(optimizer).__name__} rounds away a step as small as the learning rate. Use "
            "lit_chunkce.CompensatedAdamW, or keep the weights in float32 with precision='bf16-mixed'."
        )


def _share_that_cannot_move(optimizer: Optimizer) -> float:
    """The share of the optimizer's weights that a step of the peak learning rate leaves as they are."""
    stuck, total = [], 0
    for group in optimizer.param_groups:
        rate = max(float(group["lr"]), float(group.get("initial_lr", 0)))
        for parameter in group["params"] if rate else ():
            weights = (parameter.to_local() if is_dtensor(parameter) else parameter).detach()
            total += weights.numel() * parameter.requires_grad
            if parameter.requires_grad and weights.element_size() == 2 and weights.numel() and has_values(weights):
                sample = weights.flatten()[:: weights.numel() // _SAMPLE | 1]
                stuck.append(((sample.float() + rate).to(sample.dtype) == sample).float().mean() * weights.numel())
    return sum(map(float, stuck)) / max(total, 1)
