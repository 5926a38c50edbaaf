"""Ways to read memory use and its peak: a GPU's allocator, the CPU profiler's events, or polling."""

import contextlib
import ctypes
import gc
import mmap
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


class Probe(ABC):
    """All figures are bytes."""

    @abstractmethod
    def start(self) -> int:
        """Begin to watch, and return what is in use."""

    @abstractmethod
    def lap(self) -> tuple[int, int]:
        """The peak since the last call, and what is in use now."""

    def stop(self) -> None:  # noqa: B027 (most probes hold nothing)
        """Stop watching."""


class AllocatorProbe(Probe):
    """The allocator keeps its statistics on the host, so reading them never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.backend = device, torch.get_device_module(device)
        self.run_peak = self.reserved_peak = self.retries = 0

    def start(self) -> int:
        current = self.lap()[1]
        self.reserved_peak = 0
        return current

    def lap(self) -> tuple[int, int]:
        stats = self.backend.memory_stats(self.device)
        self.backend.reset_peak_memory_stats(self.device)
        peak = stats.get("allocated_bytes.all.peak", 0)
        self.run_peak = max(self.run_peak, peak)
        self.reserved_peak = max(self.reserved_peak, stats.get("reserved_bytes.all.peak", 0))
        self.retries = stats.get("num_alloc_retries", 0)
        return peak, stats.get("allocated_bytes.all.current", 0)


class ProfilerProbe(Probe):
    """Exact for CPU tensors, temporaries inside kernels included. Only one profiler can run at a time."""

    def start(self) -> int:
        # The profiler does not see the end of a tensor that is older than it, so those are followed by reference.
        self._older = _live_storages()
        self._newer: dict[int, int] = {}
        self._running: contextlib.ExitStack | None = None
        self._current = sum(size for _, size in self._older)
        self._resume()
        return self._current

    def lap(self) -> tuple[int, int]:
        self.stop()
        peak = level = self._current
        for _, address, size in sorted(_allocations(self._events.experimental_event_tree())):
            if size > 0:
                self._newer[address] = size
            level += size if size > 0 else -self._newer.pop(address, 0)
            peak = max(peak, level)
        self._older = [(reference, size) for reference, size in self._older if not reference.expired()]
        self._current = sum(size for _, size in self._older) + sum(self._newer.values())
        self._resume()
        return peak, self._current

    def stop(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None

    def _resume(self) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints two lines each time
        self._running = contextlib.ExitStack()
        self._running.enter_context(_without_allocator_warning())
        # Below the profiler's class, because recording every operation too would double a small step's time.
        autograd: Any = torch.autograd
        config = autograd.profiler.profile(profile_memory=True).config()
        activities = {autograd.ProfilerActivity.CPU}
        autograd._prepare_profiler(config, activities)
        autograd._enable_profiler(config, activities, {torch._C._profiler.RecordScope.TORCHSCRIPT_FUNCTION})
        self._running.callback(self._collect)

    def _collect(self) -> None:
        self._events: Any = torch._C._autograd._disable_profiler()


class PollingProbe(Probe):
    """Reads a gauge every millisecond, so it can miss a shorter peak."""

    def __init__(self, gauge: Callable[[], int]) -> None:
        self.gauge = gauge

    def start(self) -> int:
        self._peak, self._done = self.gauge(), threading.Event()
        threading.Thread(target=self._poll, args=(self._done,), daemon=True).start()
        return self._peak

    def lap(self) -> tuple[int, int]:
        current = self.gauge()
        peak, self._peak = max(self._peak, current), current
        return peak, current

    def stop(self) -> None:
        self._done.set()

    def _poll(self, done: threading.Event) -> None:
        while not done.wait(0.001):
            reading = self.gauge()
            self._peak = max(self._peak, reading)


def choose_probe(device: torch.device, profiler_in_use: bool) -> Probe | None:
    """None if nothing can measure this device."""
    if device.type in ("cuda", "xpu"):
        return AllocatorProbe(device)
    if device.type == "mps":
        return PollingProbe(torch.mps.current_allocated_memory)
    if device.type != "cpu":
        return None
    if not (profiler_in_use or torch.autograd._profiler_enabled()):  # type: ignore[attr-defined, unused-ignore]
        return ProfilerProbe()
    resident = Path("/proc/self/statm")
    return PollingProbe(lambda: int(resident.read_text().split()[1]) * mmap.PAGESIZE) if resident.exists() else None


def _allocations(events: Iterable[Any]) -> Iterator[tuple[int, int, int]]:
    """(time, address, bytes), with negative bytes for a release."""
    pending = list(events)
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag == torch._C._profiler._EventType.Allocation and event.extra_fields.device.type == "cpu":
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size


def _live_storages() -> list[tuple[StorageWeakRef, int]]:
    found: dict[int, tuple[StorageWeakRef, int]] = {}
    objects = gc.get_objects()
    tensor_types = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor)}
    for tensor in [item for item in objects if type(item) in tensor_types]:
        with contextlib.suppress(RuntimeError, AttributeError):  # sparse, fake and half-built tensors
            for part in (tensor, tensor.grad if tensor.is_leaf else None):
                local: Any = getattr(part, "_local_tensor", part)
                if type(local) in (Tensor, torch.nn.Parameter) and local.device.type == "cpu":
                    storage = local.untyped_storage()
                    found[storage._cdata] = (StorageWeakRef(storage), storage.nbytes())
    return list(found.values())


@contextlib.contextmanager
def _without_allocator_warning() -> Iterator[None]:
    """torch prints a warning when a tensor older than the profiler is freed, a case that ``lap`` covers."""
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        level = ctypes.c_int()
    previous, level.value = level.value, max(level.value, 2)
    try:
        yield
    finally:
        level.value = previous
