"""The profiler below its public class, which would record every operation too and so double a small step's time."""

import os
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from lit_chunkce._compat import private

_FEATURE = "Measuring CPU memory"


def profiler_is_running() -> bool:
    return bool(private(torch, "autograd._profiler_enabled", _FEATURE)())


class AllocationProfiler:
    """Records this thread's allocations and nothing else. Only one profiler can run at a time."""

    def __init__(self) -> None:
        names = ("_prepare_profiler", "_enable_profiler", "_disable_profiler")
        self._prepare, self._enable, self._disable = (private(torch.autograd, name, _FEATURE) for name in names)
        self._allocation = private(torch, "_C._profiler._EventType.Allocation", _FEATURE)
        self._no_operations = {private(torch, "_C._profiler.RecordScope.TORCHSCRIPT_FUNCTION", _FEATURE)}
        self._result: Any = None
        self._running = False

    def start(self) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints two lines each time
        config, activities = torch.autograd.profiler.profile(profile_memory=True).config(), {ProfilerActivity.CPU}
        self._prepare(config, activities)
        self._enable(config, activities, self._no_operations)
        self._running = True

    def stop(self) -> None:
        if self._running:
            self._running = False
            self._result = self._disable()

    def events(self) -> list[tuple[int, int, int]]:
        """(nanoseconds, address, bytes) of the last run in order, with negative bytes for a release."""
        found, pending = [], list(self._result.experimental_event_tree())
        for event in pending:
            pending += event.children
            if event.tag == self._allocation and (fields := event.extra_fields).device.type == "cpu":
                found.append((event.start_time_ns, fields.ptr, fields.alloc_size))
        return sorted(found, key=lambda event: event[0])
