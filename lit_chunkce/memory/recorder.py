"""Follows a batch through its phases, with a probe for the bytes and a tracker for the modules.

The monitor calls ``begin``, then ``lap`` at each change of phase, then ``end``. Each lap goes to the ``StepMemory``
objects in ``steps``. Following the modules is called tracing, and is done only where it is cheap or needed.
"""

import statistics
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce.memory.places import Place, PlaceTracker, chunked_head_of
from lit_chunkce.memory.probes import AllocatorProbe, Probe, choose_probe
from lit_chunkce.memory.step import MIB, Holdings, StepMemory, holdings_of

PASSES = ("forward", "backward")
_RECENT_STEPS = 20
_SMALLEST_ALARM_MIB = 1.0
_TRACING_SHARE = 0.01  # of the time between two records


class Recorder:
    def __init__(self) -> None:
        self.phase = "set-up or loading"
        self.shapes: list[tuple[int, ...]] = []
        self.steps = [StepMemory()]
        self.run_peak = 0
        self.probe: Probe | None = None
        self.tracker: PlaceTracker | None = None
        self.traced_step: int | None = None
        self.usual: dict[str, Place] = {}  # where each phase peaked when it was last traced
        self.optimizers: list[Any] = []
        self._models: list[weakref.ref[nn.Module]] = []
        self._device = torch.device("cpu")
        self._holdings: Holdings | None = None  # None in a step that is not recorded
        self._must_trace = True
        self._tracing_seconds = self._batch_seconds = self._watched = 0.0
        self._began: float | None = None  # None unless a training batch is being watched
        self._level = self._pass_start = 0
        self._pass_peak: tuple[int, Place | None] = (0, None)
        self._spikes = {phase: deque[float](maxlen=_RECENT_STEPS) for phase in PASSES}

    @property
    def models(self) -> list[nn.Module]:
        return [model for reference in self._models if (model := reference()) is not None]

    def add_model(self, model: nn.Module) -> None:
        self._models = [weakref.ref(known) for known in dict.fromkeys([*self.models, model])]

    def head(self) -> str | None:
        return chunked_head_of(self.models)

    def watch(self, device: torch.device, profiler_in_use: bool, recorded: bool) -> None:
        """Start a probe, if this is recorded or measuring is free."""
        self.end()
        self._device, self._holdings, self._watched = device, None, time.perf_counter()
        try:
            probe, reason = choose_probe(device, profiler_in_use), ""
        except RuntimeError as error:
            probe, reason = None, f" {error}"
        if probe is None:
            warnings.warn(f"BackwardMemoryMonitor cannot measure memory on {device} here.{reason}", stacklevel=1)
        elif recorded or isinstance(probe, AllocatorProbe):
            self.probe, self._level = probe, probe.start()
            self._holdings = holdings_of(self.models, self.optimizers, device) if recorded else None

    def begin(self, batch: Any, step: int, interval: int) -> None:
        """A forward starts, just after ``watch``."""
        self.phase, self.shapes = "forward", list(dict.fromkeys(_shapes(batch)))
        if self.probe is None:
            return
        self._began = self._watched
        self._start_pass()
        for memory in self.steps:
            memory.start(self._level, self._holdings or Holdings())
        # On the CPU, a small model's recorded step is mostly the probe's start, beside which tracing is little.
        probe_start = time.perf_counter() - self._watched
        is_cheap = self._tracing_seconds <= max(_TRACING_SHARE * self._batch_seconds * interval, probe_start / 5)
        if self._must_trace or (is_cheap and self._holdings is not None) or self._continues(step):
            self._must_trace = False
            try:
                self.tracker, self.traced_step = PlaceTracker(self.models, self.probe.mark), step
            except RuntimeError as error:
                warnings.warn(str(error), stacklevel=1)

    def lap(self, phase: str | None = None) -> int:
        """Book what has happened since the last lap under ``phase``. Returns its peak."""
        if self.probe is None:
            return 0
        spans = self.probe.lap()
        top = max(spans, key=lambda span: span.peak)
        self._level, self.run_peak = spans[-1].points[-1][1], max(self.run_peak, top.peak)
        if top.peak > self._pass_peak[0]:
            self._pass_peak = (top.peak, top.place)
        if phase is not None and self._holdings is not None:
            before, self._holdings = self._holdings, holdings_of(self.models, self.optimizers, self._device)
            for memory in self.steps:
                memory.add(phase, spans, before, self._holdings, self.usual.get(phase))
        return top.peak

    def end_pass(self, phase: str, factor: float) -> tuple[float, float, str] | None:
        """Forward or backward is over. Returns an unusual spike, the recent median, and a sentence on its place."""
        if self.probe is None:
            return None
        self.lap(phase)
        (peak, place), recent = self._pass_peak, self._spikes[phase]
        spike = max(0, peak - self._pass_start)
        self._start_pass()
        if phase == "backward":
            for memory in self.steps:
                memory.note("backward_spike_mib", spike)
        if place is not None:
            self.usual[phase] = place
        usual = statistics.median(recent) if len(recent) >= 3 else None
        recent.append(spike / MIB)
        if usual is None or spike / MIB <= max(factor * usual, usual + _SMALLEST_ALARM_MIB):
            return None
        self._must_trace = True
        return spike / MIB, usual, self.where(phase, place, "It peaked")

    def end_optimizer(self) -> None:
        """Under manual optimization, another forward may follow."""
        self.lap("optimizer")
        self._start_pass()
        self.phase = "forward"

    def next_step(self) -> StepMemory:
        """Returns the step that has ended."""
        ended, self.steps = self.steps[0], [StepMemory()]
        return ended

    def where(self, phase: str, place: Place | None, opening: str) -> str:
        """A sentence that names ``place``, or else what is known from an earlier step."""
        if place is not None:
            return f" {opening} {place.in_head(self.head())}."
        if phase in self.usual:
            return f" At step {self.traced_step}, {phase} peaked {self.usual[phase].in_head(self.head())}."
        return ""

    def stop_tracing(self) -> None:
        if self.tracker is not None and self.probe is not None:
            self.tracker.stop()
            self.probe.mark(None)
            # Forward has about twice backward's changes. Its own count would include a first step's trial runs.
            self._tracing_seconds = 3 * self.tracker.changes * self.probe.mark_seconds
        self.tracker = None

    def end(self) -> None:
        self.stop_tracing()
        if isinstance(self.probe, AllocatorProbe):
            self.run_peak = max(self.run_peak, self.probe.run_peak)
            for memory in self.steps if self.phase != "evaluation" else ():
                memory.note("reserved_peak_mib", self.probe.reserved_peak)
                memory.figures["allocator_retries"] = self.probe.retries
        if self.probe is not None:
            self.probe.stop()
            if self._began is not None:
                self._batch_seconds = time.perf_counter() - self._began
        self.probe, self._began, self.phase = None, None, "set-up or loading"

    def _continues(self, step: int) -> bool:
        """A step is traced in all its micro-batches. Under Fabric with an optimizer of one's own, it never ends."""
        return self.traced_step == step and bool(self.optimizers)

    def _start_pass(self) -> None:
        self._pass_start, self._pass_peak = self._level, (0, None)


def _shapes(batch: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(batch, Tensor):
        yield tuple(batch.shape)
    elif isinstance(batch, (Mapping, list, tuple)):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _shapes(part)
