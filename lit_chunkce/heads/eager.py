"""Keep ``torch.compile`` out of the code that swaps heads and records operations."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it imports the compiler only when called

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Compile neither this function nor what it calls."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def eager_frame(function: Function) -> Function:
    """Compile what this function calls, but not the function itself."""
    return _disable_dynamo(function, recursive=False)  # type: ignore[return-value]
