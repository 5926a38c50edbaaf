"""The place in a run from which a checkpoint goes on, and its stored form, which ``weights_only=True`` loads."""

from array import array
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from lit_chunkce._compat.fit_loop import Counters
from lit_chunkce.model.random_state import RandomState, capture_random_state

Next = Literal["first epoch", "batch", "validation", "epoch's schedulers", "next epoch"]


@dataclass
class Position:
    """Where one training loader is in its pass over the data. Each kind of loader fills in what it needs.

    Attributes:
        batches: How many it has given, of ``batch_size`` rows.
        batch_size: None if the loader does not say.
        length: The loader's, in batches.
        data_length: Its data set's, in rows.
        row_count: The rows that it has given.
        state: A stateful loader's own state.
        skip: How many of ``batches`` came after that state.
        random_states: As the pass was opened, and at its first batch. They decide the order.
        generators: The states of the loader's own generators.
        rows: The indices that it has given. Positions of one pass share this, and own its first ``row_count``.
        checksum: Of a stream's batches.
        extra_rows: The rows that a stream has given after ``batches``, in batches of another size.
    """

    batches: int = 0
    batch_size: int | None = None
    length: int | None = None
    data_length: int | None = None
    row_count: int = 0
    state: Any = None
    skip: int = 0
    random_states: list[RandomState] = field(default_factory=list)
    generators: RandomState = field(default_factory=dict)
    rows: "array[int]" = field(default_factory=lambda: array("q"))
    checksum: int = 0
    extra_rows: int = 0

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {
            "random_states": [_random_to_plain(state) for state in self.random_states],
            "generators": _random_to_plain(self.generators),
            "rows": torch.from_numpy(np.array(self.rows[: self.row_count])),
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        position = cls(**plain)
        position.random_states = [_random_from_plain(state) for state in position.random_states]
        position.generators = _random_from_plain(position.generators)
        position.rows = array("q", position.rows.tolist())
        return position


@dataclass
class ResumePoint:
    """One rank's state at a moment when no gradient is waiting for the optimizer.

    Attributes:
        next: What the run does next. "validation" is all that follows a batch, whether validation is due or not.
        counters: The loop's counters.
        random_state: None while the hooks before ``next`` are still running. A checkpoint then takes the current one.
        positions: One for each training loader.
        loader_epoch: The epoch in which the loaders were made.
        buffers: The module's buffers, such as BatchNorm's statistics, which a forward may change.
        validated: For each validation since this moment, its batch count and the random state after it.
        inexact: Why the run cannot go on from here as it would have, if so.
    """

    next: Next = "first epoch"
    counters: Counters = field(default_factory=Counters)
    random_state: RandomState | None = field(default_factory=dict)
    positions: list[Position] = field(default_factory=list)
    loader_epoch: float | None = None
    buffers: dict[str, Tensor] = field(default_factory=dict)
    validated: dict[int, RandomState | None] = field(default_factory=dict)
    inexact: str = ""

    @property
    def is_after_epoch(self) -> bool:
        return self.next != "first epoch" and (self.counters.epoch_is_read or self.next not in ("batch", "validation"))

    def to_plain(self, device: torch.device) -> dict[str, Any]:
        def plain(state: RandomState | None) -> RandomState:
            return _random_to_plain(seeded_random_state(device) if state is None else state)

        return vars(self) | {
            "counters": dict(vars(self.counters)),
            "random_state": plain(self.random_state),
            "positions": [position.to_plain() for position in self.positions],
            "buffers": {name: buffer.cpu() for name, buffer in self.buffers.items()},
            "validated": {batches: plain(state) for batches, state in self.validated.items()},
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        return replace(
            cls(**plain),
            counters=Counters(**plain["counters"]),
            random_state=_random_from_plain(plain["random_state"]),
            positions=[Position.from_plain(position) for position in plain["positions"]],
            validated={batches: _random_from_plain(state) for batches, state in plain.get("validated", {}).items()},
        )

    def without_random_state(self) -> Self:
        return replace(self, random_state={}, validated={batches: {} for batches in self.validated})


def seeded_random_state(device: torch.device) -> RandomState:
    return {"seed": str(torch.initial_seed()), **capture_random_state(device)}


def has_another_seed(state: RandomState) -> bool:
    """Whether this run was given a seed other than the state's. An unseeded torch draws one of 64 bits."""
    return "seed" in state and torch.initial_seed() < 2**32 and state["seed"] != str(torch.initial_seed())


def _random_to_plain(state: RandomState) -> RandomState:
    """Tensors become text, since weights_only refuses bytes, and a load may move a tensor to another device."""
    plain = {name: part.numpy().tobytes().hex() if isinstance(part, Tensor) else part for name, part in state.items()}
    if "numpy" in plain:
        plain["numpy"] = tuple(part.tolist() if isinstance(part, np.ndarray) else part for part in plain["numpy"])
    return plain


def _random_from_plain(plain: RandomState) -> RandomState:
    texts = {name: part for name, part in plain.items() if isinstance(part, str) and name != "seed"}
    return plain | {name: torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8) for name, text in texts.items()}
