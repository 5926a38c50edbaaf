"""The hooks on modules and parameters, which torch lists only under private names."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lit_chunkce._compat import private

_FEATURE = "chunk_backbone"


def call_hooks(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """The module's own tables of the hooks that run before its forward, and after it."""
    return [private(module, name, _FEATURE) for name in ("_forward_pre_hooks", "_forward_hooks")]


def has_gradient_hooks(owner: Tensor | nn.Module) -> bool:
    """Whether a hook was registered for this parameter's gradient, or for this module's backward."""
    names = ("_backward_hooks",) if isinstance(owner, Tensor) else ("_backward_hooks", "_backward_pre_hooks")
    return any(private(owner, name, _FEATURE) for name in names)
