"""The allocations of a simulated step, in order, and the memory in use that follows from them.

What a block of memory is for may be known only later: a gradient is an activation until backward stores it. So the
ledger keeps every event, and adds them up at the end.
"""

import weakref
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_chunkce.memory.places import Place

PHASES = ("set-up", "forward", "backward", "optimizer")


class Kind(IntEnum):
    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER_STATE = 2
    ACTIVATION = 3
    OTHER = 4
    HOST = 5  # offloaded
    OUTER_GRADIENT = 6  # this step's, of a weight outside the blocks; sharding keeps it whole until backward ends
    OPTIMIZER_TEMPORARY = 7


class Levels(NamedTuple):
    """The state after each event."""

    bytes_by_kind: NDArray[np.float64]  # [kinds, events]
    phases: NDArray[np.int64]  # indices of PHASES
    places: list[Place | None]


class Ledger:
    """``alignment`` is what the allocator rounds a block up to. ``length`` is the step's sequence length."""

    def __init__(self, alignment: int, length: int) -> None:
        self.alignment, self.length = alignment, length
        self.phase = "set-up"
        self.place: Place | None = None
        self.has_square = False  # whether some tensor was sequence × sequence
        self._kinds: list[Kind] = []  # by block
        self._alive: dict[int, tuple[int, int, weakref.ref[object]]] = {}  # (block, bytes, watcher) by storage
        self._events: list[tuple[int, int, str, Place | None]] = []  # (block, change in bytes, phase, place)
        self._replaceable: int | None = None

    def enter(self, tensor: Tensor, replaces: Tensor | None = None) -> None:
        """Book its storage, unless it is known. It takes over the block of ``replaces`` if that is the next to die."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) in self._alive:
            return
        size = -(-storage.nbytes() // self.alignment) * self.alignment
        self._kinds.append(Kind.OPTIMIZER_TEMPORARY if self.phase == "optimizer" else Kind.ACTIVATION)
        self._alive[key] = (len(self._kinds) - 1, size, weakref.ref(storage, lambda _: self._leave(key)))
        self._events.append((len(self._kinds) - 1, size, self.phase, self.place))
        self._replaceable = None if replaces is None else id(replaces.untyped_storage())

    def temporary(self, size: int, kind: Kind) -> None:
        """Memory that an operation has used inside."""
        self._kinds.append(kind)
        self._events += [(len(self._kinds) - 1, change, self.phase, self.place) for change in (size, -size)]
        self._replaceable = None

    def label(self, tensors: Iterable[object], kind: Kind) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                self.enter(tensor)
                self._kinds[self._alive[id(tensor.untyped_storage())][0]] = kind

    def move(self, place: Place) -> None:
        self.place = place

    def levels(self) -> Levels:
        """Closes the ledger."""
        self._alive.clear()
        blocks, changes, phases, places = zip(*self._events, strict=True)
        sizes = np.zeros((len(Kind), len(blocks)))
        sizes[np.array(self._kinds)[list(blocks)], np.arange(len(blocks))] = changes
        return Levels(sizes.cumsum(1), np.array([PHASES.index(phase) for phase in phases]), list(places))

    def _leave(self, key: int) -> None:
        block, size, _ = self._alive.pop(key)
        position = len(self._events) - (key == self._replaceable)
        self._events.insert(position, (block, -size, self.phase, self.place))
        self._replaceable = None
