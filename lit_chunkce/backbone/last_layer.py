"""Leave out the matmul that makes a part's output, when backward runs the part again.

No derivative needs the output's value, so this saves a third of a gated feed-forward layer's second pass. The layer is
still called, so autograd and autocast record what they always do.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import version_of
from lit_chunkce._compat.dispatch import dispatch_mode
from lit_chunkce.model.override import overriding

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class LastLayer:
    """``layer`` is left out only if, for every chunk of the first pass, its one call's output was the part's."""

    def __init__(self, layer: nn.Linear | None) -> None:
        self.layer = layer
        self.outputs: list[tuple[weakref.ref[Tensor], int | None]] = []  # in the running chunk

    def watched(self) -> contextlib.AbstractContextManager[None]:
        def watch(output: Tensor) -> Tensor:
            self.outputs.append((weakref.ref(output), version_of(output)))
            return output

        return self._around(lambda call: watch(call()))

    def note(self, result: Tensor) -> None:
        """After each chunk."""
        if [(output() is result, version) for output, version in self.outputs] != [(True, version_of(result))]:
            self.layer = None
        self.outputs.clear()

    def left_out(self) -> contextlib.AbstractContextManager[None]:
        def without_matmul(call: Callable[[], Tensor]) -> Tensor:
            with dispatch_mode(_zeros_for_matmul):
                return call()

        return self._around(without_matmul)

    def _around(self, around: Callable[[Callable[[], Tensor]], Tensor]) -> contextlib.AbstractContextManager[None]:
        if (layer := self.layer) is None:
            return contextlib.nullcontext()
        return overriding(layer, forward=lambda *a, **k: around(lambda: nn.Linear.forward(layer, *a, **k)))


def _zeros_for_matmul(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if operator in _MATMULS:
        return args[-1].new_zeros(args[-2].shape[0], args[-1].shape[1])
    return operator(*args, **kwargs)
