"""Save and restore the global random streams: those of torch on the CPU and on one device, of Python and of NumPy."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_chunkce._compat.capture import has_values

RandomState = dict[str, Any]  # by stream: "cpu", "python", "numpy", and the device's type


def capture_random_state(device: torch.device) -> RandomState:
    """An accelerator keeps its generator on the host, so this does not wait for it."""
    state = {"cpu": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device.type not in ("cpu", "meta") and hasattr(backend := torch.get_device_module(device), "get_rng_state"):
        state[device.type] = backend.get_rng_state(device)
    return state


def restore_random_state(state: RandomState, device: torch.device) -> None:
    """A stream that ``state`` lacks is left as it is."""
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """What is drawn in the block is drawn again after it."""
    state = capture_random_state(device)
    try:
        yield
    finally:
        restore_random_state(state, device)


def drawing_device(tensor: Tensor) -> torch.device:
    """The device whose generator draws for this tensor. A fake tensor's device may not exist."""
    return tensor.device if has_values(tensor) else torch.device("cpu")
