"""``torch.compiler.disable``, for functions that keep their types, and for context managers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch

from lit_chunkce._shared import Shared

Function = TypeVar("Function", bound=Callable[..., Any])
Parameters = ParamSpec("Parameters")
Yielded = TypeVar("Yielded")

# The stance belongs to the process. Threads that each set it and put it back could leave compiling off for good.
uncompiled = Shared(lambda: torch.compiler.set_stance("force_eager"))


def untraced(function: Function) -> Function:
    """Compile neither this function nor what it calls."""
    return cast(Function, torch.compiler.disable(function))


def untraced_frame(function: Function) -> Function:
    """Compile what this function calls, but not the function itself."""
    return cast(Function, torch.compiler.disable(function, recursive=False))


class _Context(Generic[Yielded]):
    def __init__(self, context: contextlib.AbstractContextManager[Yielded]) -> None:
        self._context = context

    @untraced
    def __enter__(self) -> Yielded:
        return self._context.__enter__()

    @untraced
    def __exit__(self, *error: Any) -> bool | None:
        return self._context.__exit__(*error)


def untraced_context(
    function: Callable[Parameters, Iterator[Yielded]],
) -> Callable[Parameters, contextlib.AbstractContextManager[Yielded]]:
    """``contextlib.contextmanager``. Entering and leaving are not compiled, but what runs in the block may be."""
    make = contextlib.contextmanager(function)

    @functools.wraps(function)
    def context(*args: Parameters.args, **kwargs: Parameters.kwargs) -> contextlib.AbstractContextManager[Yielded]:
        return _Context(make(*args, **kwargs))

    return untraced(context)
