"""The private names of torch that following tokens through its operators needs."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lit_chunkce._compat import private

_FEATURE = "Following tokens through a model"
_flags_lock = threading.RLock()
_saved_flags: dict[str, deque[bool]] = {}


class Signature(NamedTuple):
    """An operator's name without its namespace, its arguments with their defaults, and those that it writes to."""

    name: str
    defaults: dict[str, Any]
    written: tuple[str, ...]


@functools.cache
def signature_of(operator: Any) -> Signature:
    schema = private(operator, "_schema", _FEATURE)
    return Signature(
        schema.name.partition("::")[2],
        {argument.name: argument.default_value for argument in schema.arguments},
        tuple(argument.name for argument in schema.arguments if argument.is_write),
    )


def dispatch_mode(handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any], *, compiles: bool = False) -> Any:
    """A context in which every operator goes to ``handle(operator, args, kwargs)``.

    Compiled code runs uncompiled in it, unless it ``compiles``. Then ``handle`` gets only what that code still calls.
    """
    mode = _mode_type(compiles)()
    mode.handle = handle
    return mode


def without_mode(mode: Any) -> contextlib.AbstractContextManager[Any]:
    """A context that this running mode does not slow down, unless another was entered after it."""
    modes = private(torch, "utils._python_dispatch", _FEATURE)
    is_innermost = private(modes, "_get_current_dispatch_mode", _FEATURE)() is mode
    return private(modes, "_pop_mode_temporarily", _FEATURE)() if is_innermost else contextlib.nullcontext()


@functools.cache
def mode_base() -> Any:
    """A ``TorchDispatchMode`` that several threads may enter and leave in any order.

    torch notes in flags of the process that a mode is on, and each mode puts back the flags that it found. If two
    overlap, the second finds them set and leaves them so, and dynamo's guards then fail under every later mode. With
    one stack of flags for all, the last to leave puts back what the first found.
    """

    class Base(private(torch, "utils._python_dispatch.TorchDispatchMode", _FEATURE)):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            own: dict[str, Any] = self.__dict__
            own.update({name: _saved_flags.setdefault(name, x) for name, x in own.items() if isinstance(x, deque)})

        def __enter__(self) -> Any:
            with _flags_lock:
                return super().__enter__()

        def __exit__(self, *error: Any) -> None:
            with _flags_lock:
                super().__exit__(*error)

    return Base


@functools.cache
def _mode_type(compiles: bool) -> Any:
    class Mode(mode_base()):  # type: ignore[misc]
        supports_higher_order_operators = compiles

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return compiles

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # A wrapper such as DTensor goes first, and comes back with the operators on the tensors inside it.
            if any(hasattr(kind, "__tensor_flatten__") for kind in types):
                return NotImplemented
            return self.handle(func, args, kwargs or {})

    return Mode


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Without asking a subclass or a mode, which might compute the tensor for it."""
    with private(torch, "_C.DisableTorchFunction", _FEATURE)():
        return tensor.untyped_storage()


def running_backward() -> int:
    """A number that stands for the backward pass that is running, or -1."""
    return int(private(torch, "_C._current_graph_task_id", _FEATURE)())


def custom_function(node: Any) -> type | None:
    """The ``torch.autograd.Function`` whose call made this node of the graph, if one did."""
    return private(node, "_forward_cls", _FEATURE) if isinstance(node, torch.autograd.function.FunctionCtx) else None


def output_layouts(node: Any) -> list[tuple[tuple[int, ...], torch.dtype | None]]:
    """The shape and the dtype of each output of the call that made this node."""
    return [(tuple(output.shape), output.dtype) for output in private(node, "_input_metadata", _FEATURE)]
