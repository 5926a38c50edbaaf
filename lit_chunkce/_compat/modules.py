"""The private state of torch's modules and tensors that trying a model out needs."""

import copy
from types import MethodType
from typing import Any

from torch import Tensor, nn

from lit_chunkce._compat import private
from lit_chunkce._compat.capture import has_values

_FEATURE = "Trying a model's parts"
_LARGE_BUFFER = 2**20  # larger ones are tables and masks, which no forward changes


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Whether ``register_hook`` was called on it."""
    return bool(private(parameter, "_backward_hooks", _FEATURE))


def may_be_state(buffer: Tensor | None) -> bool:
    """Whether a forward might write to this buffer, as it does to running statistics."""
    return type(buffer) is Tensor and buffer.numel() <= _LARGE_BUFFER and has_values(buffer)


def scratch_copy(module: nn.Module) -> nn.Module:
    """A copy to try things on. It shares the parameters, has no hooks, and takes what a forward stores on it."""
    twin: nn.Module = object.__new__(type(module))
    state: dict[str, Any] = vars(nn.Module())
    blank = {name for name in state if "hook" in name} | {"_compiled_call_impl"}
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            state[name] = MethodType(value.__func__, twin)
        elif name not in blank:
            state[name] = copy.copy(value) if isinstance(value, (dict, list, set)) else value
    for name, child in private(module, "_modules", _FEATURE).items():
        state["_modules"][name] = None if child is None else scratch_copy(child)
    for name, buffer in private(module, "_buffers", _FEATURE).items():
        state["_buffers"][name] = buffer.clone() if may_be_state(buffer) else buffer
    vars(twin).update(state)
    return twin
