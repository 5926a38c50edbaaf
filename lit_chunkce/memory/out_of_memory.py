"""What the monitor adds to an out-of-memory error: where it happened, and on CUDA a snapshot.

By the time a callback hears of the error, the failed step's tensors have partly been freed. So the snapshot is taken
by an observer that the allocator calls before it raises, and is only written afterwards.
"""

import functools
import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch

from lit_chunkce._compat.cuda_snapshots import observe_out_of_memory, record_stack_traces, take_snapshot
from lit_chunkce.memory.places import Place, module_in_traceback
from lit_chunkce.memory.recorder import PASSES, Recorder


class _Observer:
    """One serves the whole process, since the allocator cannot remove it."""

    def __init__(self) -> None:
        self.is_armed = False
        self.snapshot: dict[str, Any] | None = None

    def __call__(self, *sizes: int) -> None:
        if self.is_armed:
            self.snapshot = take_snapshot()


@functools.cache
def _observer() -> _Observer:
    observer = _Observer()
    observe_out_of_memory(observer)
    return observer


class Snapshots:
    """CUDA snapshots for one monitor, from the first step that it watches until ``close``."""

    def __init__(self, stack_traces: bool) -> None:
        self._observer: _Observer | None = None
        try:
            _check_allocator()
            self._observer = _observer()
            if stack_traces:
                record_stack_traces()
        except RuntimeError as error:
            if stack_traces:
                warnings.warn(f"BackwardMemoryMonitor will write nothing to snapshot_dir. {error}", stacklevel=1)

    def arm(self) -> None:
        """Also forgets the snapshot of an earlier error, which the program must have caught."""
        if self._observer is not None:
            self._observer.is_armed, self._observer.snapshot = True, None

    def close(self) -> None:
        if self._observer is not None:
            self._observer.is_armed, self._observer.snapshot = False, None

    def write(self, path: Path) -> str:
        """Returns a sentence for the error's note."""
        try:
            save_snapshot(path, None if self._observer is None else self._observer.snapshot)
        except Exception as error:  # the original error matters more
            return f" Writing a CUDA memory snapshot failed: {error}"
        return f" A CUDA memory snapshot is in {path}."


def save_snapshot(path: str | os.PathLike[str], snapshot: dict[str, Any] | None = None) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError("A memory snapshot needs CUDA.")
    _check_allocator()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(pickle.dumps(take_snapshot() if snapshot is None else snapshot))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "allocate memory" in str(error)


def describe_failure(error: BaseException, recorder: Recorder, step: int, rank: int) -> str:
    phase, tracker = recorder.phase, recorder.tracker
    note = f"Out of memory in the {phase} phase of step {step}, on rank {rank}."
    # The traceback knows the module in any forward. In backward it holds none, unless a forward is recomputed.
    module = module_in_traceback(error.__traceback__, recorder.models)
    place = Place(module) if module else tracker.place if tracker is not None and phase in PASSES else None
    note += recorder.where(phase, place, "It happened")
    return note + (f" The batch's shapes were {recorder.shapes}." if phase in (*PASSES, "optimizer") else "")


def _check_allocator() -> None:
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise RuntimeError(f"CUDA memory snapshots need PyTorch's native allocator; {backend} keeps no history.")
