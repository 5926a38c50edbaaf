"""The device that a step is planned for, when its tensors are fake and only claim to be on the CPU.

``estimate_memory`` describes the device in a profile. A model's forward has no argument that could carry it to the
head, the attention and the blocks, so they look it up here. It holds for one thread, and others may train meanwhile.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DeviceProfile:
    device: torch.device  # "cuda" stands for a recent NVIDIA card, with Triton and flash attention
    # Stands in for ``save_on_cpu``, where the device has memory of its own.
    offloading: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    # How many chunks of a block to run. From the second on, each takes the memory that the one before it took.
    most_chunks: int | None = None


_profile: ContextVar[DeviceProfile | None] = ContextVar("device_profile", default=None)


@contextlib.contextmanager
def assume_device(profile: DeviceProfile) -> Iterator[None]:
    token = _profile.set(profile)
    try:
        yield
    finally:
        _profile.reset(token)


def assumed_profile() -> DeviceProfile | None:
    """None in a real step, and in compiled code, which no estimate runs."""
    return None if torch.compiler.is_dynamo_compiling() else _profile.get()


def planned_device(device: torch.device) -> torch.device:
    """The device to choose kernels and sizes for, given that of the tensors."""
    profile = assumed_profile()
    return device if profile is None else profile.device
