"""The CUDA allocator's snapshots. PyTorch documents these calls, but under private names."""

from collections.abc import Callable
from typing import Any

import torch

from lit_chunkce._compat import private

_FEATURE = "A CUDA memory snapshot"


def take_snapshot() -> dict[str, Any]:
    snapshot: dict[str, Any] = private(torch, "cuda.memory._snapshot", _FEATURE)()
    return snapshot


def record_stack_traces() -> None:
    private(torch, "cuda.memory._record_memory_history", _FEATURE)(max_entries=100_000)


def observe_out_of_memory(observer: Callable[..., None]) -> None:
    """The allocator calls ``observer`` just before it raises. It cannot be removed again."""
    private(torch, "_C._cuda_attach_out_of_memory_observer", _FEATURE)(observer)
