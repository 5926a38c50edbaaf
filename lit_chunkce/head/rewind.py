"""Run something a second time as if it were the first: with the same random numbers, and from the same state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_values, kept_state, version_of
from lit_chunkce._untraced import untraced
from lit_chunkce.head.find import is_under_fsdp

LARGEST_STATE = 2**22  # elements. Running statistics are smaller; quantised weights are larger, and never change.


def random_state(like: Tensor) -> Callable[[], None]:
    """A function that puts the generators of the CPU and of this tensor's device back to where they are now."""
    if not has_values(like):
        return lambda: None
    device = like.device
    backend: Any = None if device.type == "cpu" else torch.get_device_module(device)
    on_cpu, on_device = torch.get_rng_state(), None if backend is None else backend.get_rng_state(device)

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        if backend is not None:
            backend.set_rng_state(on_device, device)

    return restore


@contextlib.contextmanager
def leaving_random_state(like: Tensor) -> Iterator[None]:
    """What is drawn in the block is drawn again after it."""
    restore = random_state(like)
    try:
        yield
    finally:
        restore()


class ModelState:
    """What a forward may advance: the generators, buffers, and attributes such as a memory or a count."""

    @untraced
    def __init__(self, model: nn.Module) -> None:
        self.restore_random = random_state(next(model.parameters(), torch.empty(0, device="cpu")))
        # FSDP keeps its own state in such attributes, and that must go on.
        states = [] if is_under_fsdp(model) else kept_state(model)
        self.values = [(state, name, value) for state in states for name, value in state.items() if _is_state(value)]
        tensors = [value for _, _, value in self.values if isinstance(value, Tensor) and not value.requires_grad]
        self.copies = [
            (tensor, version_of(tensor), tensor.clone()) for tensor in tensors if tensor.numel() <= LARGEST_STATE
        ]

    @untraced
    def restore(self) -> None:
        self.restore_random()
        for state, name, value in self.values:
            state[name] = value
        for tensor, version, copy in self.copies:
            if version_of(tensor) != version:
                tensor.copy_(copy)


def _is_state(value: Any) -> bool:
    return value is None or type(value) in (int, float, bool, Tensor)
