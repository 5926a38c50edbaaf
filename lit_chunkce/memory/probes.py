"""Ways to read memory use over time: a GPU's allocator, the CPU profiler's events, or polling.

A probe cuts time into spans. ``mark`` starts a new one and is cheap, so it can be called at every module. ``lap``
hands over the spans since the last lap, and is called a few times a step. All sizes are bytes.
"""

import contextlib
import gc
import mmap
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lit_chunkce._compat.profiler import AllocationProfiler, profiler_is_running
from lit_chunkce.memory.places import Place
from lit_chunkce.ops.sharding import is_dtensor

_MARKER_BYTES = 1237  # a prime, so hardly the size of a tensor


class Span(NamedTuple):
    """A stretch of time in one place. Its first point is its start, and its last one its end."""

    place: Place | None  # None where modules were not followed
    points: list[tuple[float, int]]  # (seconds, bytes in use)

    @property
    def peak(self) -> int:
        return max(size for _, size in self.points)


class Probe(ABC):
    mark_seconds = 90e-6  # what a mark costs with the hooks behind it, as measured on a Llama

    @abstractmethod
    def start(self) -> int:
        """Begin to watch, and return what is in use."""

    @abstractmethod
    def mark(self, place: Place | None) -> None:
        """What follows happens in ``place``."""

    @abstractmethod
    def lap(self) -> list[Span]:
        """The spans since the last lap; at least one."""

    def stop(self) -> None:  # noqa: B027 (most probes hold nothing)
        """Stop watching."""


class _GaugeProbe(Probe):
    """For sources that know only the present use, and the peak since they were last read."""

    @abstractmethod
    def read(self) -> tuple[int, int]:
        """The peak since the last call, and what is in use now."""

    def start(self) -> int:
        self._spans: list[Span] = []
        self._place: Place | None = None
        self._first = (time.perf_counter(), self.read()[1])
        return self._first[1]

    def mark(self, place: Place | None) -> None:
        (peak, current), now = self.read(), time.perf_counter()
        self._spans.append(Span(self._place, [self._first, ((self._first[0] + now) / 2, peak), (now, current)]))
        self._place, self._first = place, (now, current)

    def lap(self) -> list[Span]:
        self.mark(self._place)
        spans, self._spans = self._spans, []
        return spans


class AllocatorProbe(_GaugeProbe):
    """The allocator keeps its statistics on the host, so reading them never waits for the device."""

    mark_seconds = 300e-6  # an estimate: torch builds a dict of over a hundred counters for each reading

    def __init__(self, device: torch.device) -> None:
        self.device, self.backend = device, torch.get_device_module(device)
        self.run_peak = self.reserved_peak = self.retries = 0

    def start(self) -> int:
        current = super().start()
        self.reserved_peak = 0
        return current

    def read(self) -> tuple[int, int]:
        stats = self.backend.memory_stats(self.device)
        self.backend.reset_peak_memory_stats(self.device)
        peak = stats.get("allocated_bytes.all.peak", 0)
        self.run_peak = max(self.run_peak, peak)
        self.reserved_peak = max(self.reserved_peak, stats.get("reserved_bytes.all.peak", 0))
        self.retries = stats.get("num_alloc_retries", 0)
        return peak, stats.get("allocated_bytes.all.current", 0)


class PollingProbe(_GaugeProbe):
    """Reads a gauge every millisecond, so it can miss a shorter peak."""

    def __init__(self, gauge: Callable[[], int]) -> None:
        self.gauge, self._peak, self._done = gauge, 0, threading.Event()

    def start(self) -> int:
        threading.Thread(target=self._poll, daemon=True).start()
        return super().start()

    def read(self) -> tuple[int, int]:
        current = self.gauge()
        peak, self._peak = max(self._peak, current), current
        return peak, current

    def stop(self) -> None:
        self._done.set()

    def _poll(self) -> None:
        while not self._done.wait(0.001):
            reading = self.gauge()
            self._peak = max(self._peak, reading)


class ProfilerProbe(Probe):
    """Exact for CPU tensors, temporaries inside kernels included.

    The profiler cannot size a block that is older than it, and prints a warning when one is freed. So the probe
    holds on to those blocks, and lets go of them between laps, while the profiler is off.
    """

    def __init__(self) -> None:
        self._profiler = AllocationProfiler()
        self._older: list[UntypedStorage] = []
        self._newer: dict[int, int] = {}  # bytes by address
        self._marks: deque[tuple[int, Place | None]] = deque()
        self._place: Place | None = None

    def start(self) -> int:
        self._older = storages_of(_live_tensors(), torch.device("cpu"))
        return self._resume()

    def mark(self, place: Place | None) -> None:
        # An allocation of its own puts the mark among the others in their true order, whatever the clocks say.
        self._marks.append((UntypedStorage(_MARKER_BYTES, device="cpu").data_ptr(), place))
        self._place = place

    def lap(self) -> list[Span]:
        self.mark(self._place)
        self._profiler.stop()
        spans: list[Span] = []
        level = self._level
        for nanoseconds, address, size in self._profiler.events():
            marked = size == _MARKER_BYTES and any(address == own for own, _ in self._marks)
            if size > 0 and not marked:
                level += size - self._newer.get(address, 0)  # an unseen thread, such as gloo's, freed that block
                self._newer[address] = size
            else:
                level -= self._newer.pop(address, 0)
            if spans:
                spans[-1].points.append((nanoseconds / 1e9, level))
            if marked:
                while (mark := self._marks.popleft())[0] != address:
                    pass  # made in a thread that the profiler does not see
                spans.append(Span(mark[1], [(nanoseconds / 1e9, level)]))
        references, self._older = [weakref.ref(storage) for storage in self._older], []
        self._older = [storage for reference in references if (storage := reference()) is not None]
        spans[-1].points.append((spans[-1].points[-1][0], self._resume()))
        return spans

    def stop(self) -> None:
        self._profiler.stop()
        self._older = []

    def _resume(self) -> int:
        # FSDP gives old storages new blocks, which the profiler has seen.
        older = sum(storage.nbytes() for storage in self._older if storage.data_ptr() not in self._newer)
        self._level: int = older + sum(self._newer.values())
        self._marks.clear()
        self._profiler.start()
        self.mark(self._place)
        return self._level


def choose_probe(device: torch.device, profiler_in_use: bool) -> Probe | None:
    """None if nothing can measure this device."""
    if device.type in ("cuda", "xpu"):
        return AllocatorProbe(device)
    if device.type == "mps":
        return PollingProbe(torch.mps.current_allocated_memory)
    if device.type != "cpu":
        return None
    if not (profiler_in_use or profiler_is_running()):
        return ProfilerProbe()
    resident = Path("/proc/self/statm")
    return PollingProbe(lambda: int(resident.read_text().split()[1]) * mmap.PAGESIZE) if resident.exists() else None


def storages_of(tensors: Iterable[object], device: torch.device) -> list[UntypedStorage]:
    """The blocks of memory on ``device`` behind the tensors among these, each once. A sharded one has its shard."""
    found: dict[int, UntypedStorage] = {}
    with torch.no_grad():
        for tensor in tensors:
            with contextlib.suppress(RuntimeError, AttributeError):  # sparse and half-built tensors
                local = tensor.to_local() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
                if type(local) is Tensor or isinstance(local, torch.nn.Parameter):
                    storage = local.untyped_storage()
                    if storage.device.type == device.type and storage.data_ptr():
                        found[id(storage)] = storage
    return list(found.values())


def _live_tensors() -> Iterator[Tensor | None]:
    objects = gc.get_objects()
    tensor_types = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor)}
    for tensor in [item for item in objects if type(item) in tensor_types]:
        yield tensor
        with contextlib.suppress(RuntimeError, AttributeError):
            yield tensor.grad if tensor.is_leaf else None
