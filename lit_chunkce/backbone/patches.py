"""What the patches of ``chunk_backbone`` share, and the one that keeps them in place."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.compiler import only_inlined
from lit_chunkce.model.flow import is_following
from lit_chunkce.model.override import PLAIN_TYPE
from lit_chunkce.model.patch import Patch, renew_patches
from lit_chunkce.model.wrappers import is_under_fsdp


class _Running(threading.local):
    inside: str | None = None
    block_input: Tensor | None = None


running = _Running()


@contextlib.contextmanager
def now_inside(what: str, block_input: Tensor | None = None) -> Iterator[None]:
    """Notes that this thread is inside a "checkpoint" or a "chunk"."""
    before = running.inside, running.block_input
    running.inside, running.block_input = what, block_input
    try:
        yield
    finally:
        running.inside, running.block_input = before


class BackbonePatch(Patch):
    """Acts only on calls with gradients. ``name`` is its dotted name in the model."""

    def __init__(self, name: str, module: nn.Module, method: str = "forward") -> None:
        super().__init__(module, method)
        self.name = name

    @only_inlined
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active or not torch.is_grad_enabled() or is_following():
            return self.call_wrapped(args, kwargs)
        return self.with_gradients(args, kwargs)

    @only_inlined
    def call_wrapped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """After a graph break, dynamo would look ``__wrapped__``'s bound method up by name, and find this patch."""
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        kind = getattr(type(self.module), PLAIN_TYPE, type(self.module))
        return getattr(kind, self.method)(self.module, *args, **kwargs)

    def with_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class AfterModeChange(BackbonePatch):
    """Stands in for ``train``, in which transformers' kernels assign to the layers' ``forward``."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        renew_patches(self.module, BackbonePatch)
        return result


def has_borrowed_weights(module: nn.Module) -> bool:
    """``functional_call`` takes its weights back before backward could use them again. FSDP1 brings its own back."""
    return not all(isinstance(parameter, nn.Parameter) for parameter in module.parameters()) and not is_under_fsdp(
        module
    )
