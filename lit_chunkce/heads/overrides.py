"""Change a module for the length of a block: its forward, its mode or its hooks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from lit_chunkce.heads.errors import unsupported


@contextlib.contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    previous = module.__dict__.get("forward")
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        module.__dict__.pop("forward", None)
        if previous is not None:
            module.__dict__["forward"] = previous


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextlib.contextmanager
def hooks_only_looking(model_name: str, modules: set[nn.Module]) -> Iterator[None]:
    """A forward hook that means to change the logits would change the loss instead. Sharding hooks may."""

    def guarded(hook: Callable[..., Any]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            output = arguments[-1]
            version = _version_of(output)
            returned = hook(*arguments)
            if not (returned is None or returned is output) or version != _version_of(output):
                raise unsupported(model_name, "a hook on its head changes the head's output. Do that in the model.")

        return call

    foreign = [
        (module._forward_hooks, key, hook)
        for module in modules
        for key, hook in module._forward_hooks.items()
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed")
    ]
    try:
        for hooks, key, hook in foreign:
            hooks[key] = guarded(hook)
        yield
    finally:
        for hooks, key, hook in foreign:
            if key in hooks:
                hooks[key] = hook


def _version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
