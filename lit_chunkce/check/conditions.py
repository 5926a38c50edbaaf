"""The conditions under which the two sides can be compared: weights that show every path, and no random draws."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_chunkce.model.copy import copy_module

_NEAR_ZERO = 1e-4


def working_copy(module: nn.Module, upcast: bool) -> tuple[Any, int]:
    """A copy that takes the gradients, and how many of its parameters were moved off zero.

    It shares the weights' memory, except for those that it moves, or that ``upcast`` turns into float32.
    """
    generator, moved = torch.Generator("cpu").manual_seed(0), 0

    def stand_in(tensor: Tensor) -> Tensor:
        nonlocal moved
        is_half = upcast and is_half_precision(tensor)
        if not (tensor.requires_grad or is_half):
            return tensor
        value = tensor.detach().float() if is_half else tensor.detach()
        if not isinstance(tensor, nn.Parameter):
            return value
        # A weight at zero hides all that is behind it, but only until the first update.
        if tensor.requires_grad and 10 * (is_zero := value.abs() < _NEAR_ZERO).count_nonzero() > value.numel():
            size = 0.5 + torch.rand(value.shape, generator=generator, device="cpu")
            sign = torch.randint(2, value.shape, generator=generator, device="cpu") * 2 - 1
            value, moved = value.where(~is_zero, (sign * size * (0.02 if value.ndim > 1 else 0.1)).to(value)), moved + 1
        return nn.Parameter(value, tensor.requires_grad)

    copy = copy_module(module, stand_in, patches=True)
    for part in copy.modules():
        for name, value in list(vars(part).items()):  # rates that go to a kernel, or that drop whole layers
            if (
                type(value) is float
                and 0 < value < 1
                and ("drop" in name or (name == "p" and "Drop" in str(type(part))))
            ):
                vars(part)[name] = 0.0
    return copy, moved


def is_half_precision(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.dtype in (torch.bfloat16, torch.float16)


class NoRandomDraws(TorchFunctionMode):
    """Dropout keeps everything, and noise is its mean. Two sides with other shapes would get other draws."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.startswith("dropout") and args:
            return args[0]
        if name == "scaled_dot_product_attention":
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if len(args) > 4 else (args, kwargs | {"dropout_p": 0})
        result = func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            return result
        if name in ("rand", "rand_like"):
            result.detach().fill_(0.5)
        elif name in ("randn", "randn_like"):
            result.detach().zero_()
        elif name in ("bernoulli", "bernoulli_"):
            result.detach().fill_(1)
        elif name == "uniform_" and len(args) == 3:
            result.detach().fill_((args[1] + args[2]) / 2)
        return result


def add_rounding_noise(model: nn.Module, epsilon: float, seed: int) -> None:
    """Each layer's output is off by about one rounding, as it is when another kernel computes it."""
    for place, part in enumerate(model.modules()):
        if next(part.parameters(recurse=False), None) is not None:
            part.register_forward_hook(functools.partial(_rounded_otherwise, epsilon, 1_000_003 * seed + place))


def _rounded_otherwise(epsilon: float, seed: int, module: nn.Module, args: Any, output: Any) -> Any:
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        return output
    generator = torch.Generator(output.device).manual_seed(seed)  # the same draw in a checkpoint's second pass
    noise = torch.rand(output.shape, generator=generator, device=output.device)
    return (output + output.detach() * noise.sub_(0.5).mul_(2 * epsilon)).to(output.dtype)
