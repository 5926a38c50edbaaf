"""The place in a run from which a checkpoint goes on, and its stored form."""

import random
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lit_chunkce._compat.fit_loop import Counters, LoaderState, saved_progress

Next = Literal["first epoch", "batch", "validation", "epoch's schedulers", "next epoch"]
RandomState = dict[str, Any]  # by generator; an empty one changes nothing

_RANDOM_STATES_OF_VERSION_1 = "lit_chunkce_random_states"


@dataclass
class ResumePoint:
    """One rank's state at a moment when no gradient is waiting for the optimizer.

    Attributes:
        next: What the run does next. "validation" is all that follows a batch, whether validation is due or not.
        counters: The loop's counters.
        random_state: None while the hooks before ``next`` are still running. A checkpoint then takes the current one.
        loader: The loaders' state at or before this moment. None if they have none, or are as new.
        loader_epoch: The epoch in which the loaders were made.
        buffers: The module's small buffers, such as BatchNorm's statistics, which a forward may change.
        validated: For each validation since this moment, its batch count and the random state after it.
        inexact: Why the run cannot go on from here as it would have, if so.
    """

    next: Next = "first epoch"
    counters: Counters = field(default_factory=Counters)
    random_state: RandomState | None = field(default_factory=dict)
    loader: LoaderState | None = None
    loader_epoch: float | None = None
    buffers: dict[str, Tensor] = field(default_factory=dict)
    validated: dict[int, RandomState | None] = field(default_factory=dict)
    inexact: str = ""

    def to_plain(self, device: torch.device) -> dict[str, Any]:
        """In a form that ``weights_only=True`` loads."""

        def plain(state: RandomState | None) -> RandomState:
            state = capture_random_state(device) if state is None else state
            return {name: _to_plain(name, value) for name, value in state.items()}

        return vars(self) | {
            "counters": dict(vars(self.counters)),
            "random_state": plain(self.random_state),
            "loader": self.loader and dict(vars(self.loader)),
            "buffers": {name: buffer.cpu() for name, buffer in self.buffers.items()},
            "validated": {batches: plain(state) for batches, state in self.validated.items()},
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "ResumePoint":
        loader = plain["loader"] and LoaderState(**plain["loader"])
        return replace(cls(**plain), counters=Counters(**plain["counters"]), loader=loader)

    def without_random_state(self) -> "ResumePoint":
        return replace(self, random_state={}, validated={batches: {} for batches in self.validated})


def points_from_counters(checkpoint: dict[str, Any], accumulate: int) -> list[ResumePoint]:
    """Each rank's point for a checkpoint that has none: one of release 0.1.0, or of a module without the mixin."""
    counters, loader, unfinished = saved_progress(checkpoint)
    point = ResumePoint("batch", counters, loader=None if counters.epoch_is_read else loader)
    ended_a_step = counters.epoch_is_read or counters.batches % accumulate == 0
    if counters.epochs_started == 0:
        point.next, point.loader = "first epoch", None
    elif counters.epoch_is_read and "epoch" not in unfinished:
        point.next = "next epoch"
    elif "batch hooks" in unfinished:
        point.next = "validation"
    elif ended_a_step and "epoch" in unfinished and counters.logged_steps < checkpoint["global_step"]:
        point.next, point.validated = "validation", {counters.batches: {}}  # saved by the validation's last hook
    if "batch" in unfinished or not ended_a_step:
        point.inexact = "it was saved inside an optimizer step, by a release that did not keep that step's batches"
    return [replace(point, random_state=state) for state in checkpoint.get(_RANDOM_STATES_OF_VERSION_1, [{}])]


def capture_random_state(device: torch.device) -> RandomState:
    """The global generators of torch, Python and NumPy. A GPU's is kept on the host, so this does not wait for it."""
    state = {
        "seed": str(torch.initial_seed()),
        "cpu": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(),
    }
    if device.type in ("cuda", "mps", "xpu"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_random_state(state: RandomState, device: torch.device) -> None:
    """Takes a state as captured or as stored."""
    if "cpu" in state:
        torch.set_rng_state(_as_tensor(state["cpu"]))
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(_as_tensor(state[device.type]), device)
    if "python" in state:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])


def has_another_seed(state: RandomState) -> bool:
    """Whether this run was given a seed other than the state's. An unseeded torch draws one of 64 bits."""
    return "seed" in state and torch.initial_seed() < 2**32 and state["seed"] != str(torch.initial_seed())


def _to_plain(name: str, value: Any) -> Any:
    # Text, since weights_only refuses bytes, and a load may move a tensor to another device.
    if isinstance(value, Tensor):
        return value.numpy().tobytes().hex()
    if name == "numpy":
        return tuple(part.tolist() if isinstance(part, np.ndarray) else part for part in value)
    return value


def _as_tensor(state: Tensor | str) -> Tensor:
    return state if isinstance(state, Tensor) else torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
