"""Put the trackers between Lightning and the training loaders, and take them all back to a checkpoint's positions."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from lit_chunkce._compat import fit_loop as loop
from lit_chunkce.lightning.callbacks.position import from_all_ranks
from lit_chunkce.lightning.patches import when_run_ends, wrap
from lit_chunkce.lightning.resuming.index_tracker import IndexTracker
from lit_chunkce.lightning.resuming.resume_point import Position, ResumePoint
from lit_chunkce.lightning.resuming.trackers import CannotSeekError, StatefulTracker, Tracker
from lit_chunkce.model.random_state import keeping_random_state


def track_loaders(trainer: Trainer) -> None:
    """Until the run ends. ``trainer.train_dataloader`` stays the user's own."""
    when_run_ends(trainer, partial(_remove_trackers, trainer))
    wrap(trainer, trainer.fit_loop, loop.BEFORE_LOADERS_OPEN, partial(_add_trackers, trainer))


def positions(trainer: Trainer, epoch_is_read: bool) -> list[Position]:
    return [tracker.position(epoch_is_read) for tracker in _trackers(trainer)]


def seek_loaders(trainer: Trainer, point: ResumePoint, ranks: list[ResumePoint]) -> int:
    """Go to the point's positions. Returns how many of today's batches count as done in its epoch."""
    trackers, done = _trackers(trainer), point.counters.batches
    if point.next == "first epoch" and not any(position.state for position in point.positions):
        return done
    loop.set_sampler_epochs(trainer)
    saved = list(zip(*(_match(trackers, one.positions) for one in (point, *ranks)), strict=True))
    with keeping_random_state(trainer.strategy.root_device):
        if not point.is_after_epoch and point.next != "first epoch":
            done = _seek(trainer, saved, done)
            loop.reopen_loaders(trainer, done)
            return done
        for tracker, (position, *_) in zip(trackers, saved, strict=True):
            if position is not None and point.is_after_epoch:
                tracker.seek_end(position)
            elif position is not None and position.state:  # nothing has been read yet
                tracker.load_state_dict(position.state)
        if not point.is_after_epoch:
            loop.reopen_loaders(trainer, 0)
    return done


def _seek(trainer: Trainer, saved: list[tuple[Position | None, ...]], done: int) -> int:
    for tracker, (position, *ranks) in zip(_trackers(trainer), saved, strict=True):
        reason, count = "the checkpoint holds no position for it", None
        if position is not None:
            try:
                reason, count = "", tracker.seek(position, [one for one in ranks if one is not None])
            except CannotSeekError as error:
                reason = str(error)
        if reason := next(filter(None, from_all_ranks(trainer, reason)), ""):
            warnings.warn(
                "This checkpoint will not resume exactly as the unbroken run went on: the training loader starts a "
                f"whole new pass, since {reason}. No row is missed.",
                stacklevel=2,
            )
            tracker.start_again()
            count = 0
        # Among several loaders, the one that sets the epoch's length counts.
        if count is not None and (len(saved) == 1 or (sized_len(tracker) or float("inf")) >= _longest(trainer)):
            done = count
    return done


def _longest(trainer: Trainer) -> float:
    return max(sized_len(tracker) or float("inf") for tracker in _trackers(trainer))


def _match(trackers: list[Tracker], saved: list[Position]) -> list[Position | None]:
    """Each tracker's position. Checkpoints before format 3 have positions for the stateful loaders only."""
    is_stateful = [isinstance(tracker, StatefulTracker) for tracker in trackers]
    if len(saved) == len(trackers):
        pairs = zip(is_stateful, saved, strict=True)
        return [position if wanted == (position.state is not None) else None for wanted, position in pairs]
    states = [position for position in saved if position.state is not None]
    return [states.pop(0) if wanted and states else None for wanted in is_stateful]


def _trackers(trainer: Trainer) -> list[Tracker]:
    return loop.train_loaders(trainer)


def _add_trackers(trainer: Trainer, load_states: Callable[[], None]) -> None:
    _remove_trackers(trainer)  # a CombinedLoader of the user's may be set up again
    load_states()
    loop.read_through(trainer, [_kind(loader)(loader, trainer) for loader in loop.train_loaders(trainer)])


def _remove_trackers(trainer: Trainer) -> None:
    loaders = loop.train_loaders(trainer)
    if any(isinstance(loader, Tracker) for loader in loaders):
        loop.close_loaders(trainer, [loader.loader if isinstance(loader, Tracker) else loader for loader in loaders])


def _kind(loader: Any) -> type[Tracker]:
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulTracker
    return IndexTracker if IndexTracker.fits(loader) else Tracker
