"""Lightning's training loop: its counters, its open loader, and the methods that resuming wraps.

The loop runs in this order. ``fit_loop`` counts the epochs, and its ``epoch_loop`` the batches.

    fit_loop.run
        fit_loop.on_run_start             on_train_start
        for each epoch:                   on_train_epoch_start, then iter(loader)
            for each batch:
                epoch_loop.advance        fetch, forward, backward, the optimizer's step, on_train_batch_end
                epoch_loop.on_advance_end validation if it is due, plateau schedulers, the loggers' step
            fit_loop.on_advance_end       on_train_epoch_end, plateau schedulers
"""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning.fabric.utilities import data as fabric_data
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lit_chunkce._compat import private

_FEATURE = "Exact resuming"
_NEEDED = (
    *(f"fit_loop.{name}" for name in (
        "run", "on_run_start", "on_advance_end", "on_run_end", "setup_data", "on_iteration_done", "epoch_progress",
        "_data_fetcher", "_combined_loader", "_combined_loader_states_to_load", "_last_train_dl_reload_epoch",
    )),
    *(f"fit_loop.epoch_loop.{name}" for name in (
        "advance", "on_advance_end", "done", "update_lr_schedulers", "batch_progress", "val_loop",
        "_batches_that_stepped", "_skip_next_val",
    )),
    "_logger_connector._callback_metrics",
)  # fmt: skip


@dataclass
class Counters:
    """How far the loop has come. ``batches`` are those of the latest epoch."""

    epochs_started: int = 0
    batches: int = 0
    total_batches: int = 0
    logged_steps: int = 0
    epoch_is_read: bool = False


@dataclass
class LoaderState:
    """The states of the stateful training loaders, once ``fetched`` batches of the epoch had left them."""

    states: list[dict[str, Any]]
    fetched: int


def check_fit_loop(trainer: Trainer) -> None:
    """Raises a RuntimeError if this Lightning lacks a name that the functions below use."""
    private(fabric_data, "_set_sampler_epoch", _FEATURE)
    for path in _NEEDED:
        private(trainer, path, _FEATURE)


def ends_optimizer_step(trainer: Trainer) -> bool:
    """Whether the current batch is the last of its accumulation window."""
    loop, feature = trainer.fit_loop.epoch_loop, "Finding the end of an optimizer step"
    return any(
        private(loop, name, feature)() for name in ("_accumulated_batches_reached", "_num_ready_batches_reached")
    )


def steps_done(trainer: Trainer) -> int:
    """The step that Lightning logs under. Unlike ``global_step``, it is the same all through a batch."""
    return int(private(trainer, "fit_loop.epoch_loop._batches_that_stepped", "Logging by step"))


def read_counters(trainer: Trainer) -> Counters:
    batches = trainer.fit_loop.epoch_loop.batch_progress
    started = trainer.fit_loop.epoch_progress.current.started  # type: ignore[attr-defined]
    return Counters(started, batches.current.ready, batches.total.ready, steps_done(trainer), batches.is_last_batch)


def write_counters(trainer: Trainer, counters: Counters, inside_epoch: bool) -> None:
    """Also turns off Lightning's own guesses about where the checkpoint was saved."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit_loop.epoch_progress.reset()
    fit_loop.epoch_progress.increment_by(counters.epochs_started - inside_epoch)
    if inside_epoch:
        fit_loop.epoch_progress.increment_ready()
        fit_loop.epoch_progress.increment_started()
    epoch_loop.batch_progress.reset()
    epoch_loop.batch_progress.increment_by(counters.batches, counters.epoch_is_read)
    epoch_loop.batch_progress.total.increment_by(counters.total_batches - counters.batches)
    epoch_loop._batches_that_stepped = counters.logged_steps
    fit_loop._combined_loader_states_to_load = []
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


def saved_progress(checkpoint: dict[str, Any]) -> tuple[Counters, LoaderState, set[str]]:
    """What Lightning itself stored of the loop, and which of "epoch", "batch" and "batch hooks" were unfinished."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    current = batches["current"]
    counters = Counters(
        epochs["started"], current["processed"], batches["total"]["processed"],
        loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0),
        batches["is_last_batch"] and current["ready"] == current["processed"],
    )  # fmt: skip
    unfinished = {
        "epoch": epochs["processed"] < epochs["started"],
        "batch": current["processed"] < current["ready"],
        "batch hooks": current["completed"] < current["processed"],
    }
    loader = LoaderState(loop["state_dict"].get("combined_loader", []), current["processed"])
    return counters, loader, {name for name, is_so in unfinished.items() if is_so}


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def loader_state(trainer: Trainer, delivered: int) -> LoaderState:
    """Lightning reads one batch ahead of a loader that has no length, so ``fetched`` can exceed ``delivered``."""
    states = [copy.deepcopy(loader.state_dict()) for loader in train_loaders(trainer) if is_stateful(loader)]
    return LoaderState(states, delivered + len(getattr(trainer.fit_loop._data_fetcher, "batches", ())))


def seek_loader(trainer: Trainer, state: LoaderState | None, delivered: int) -> None:
    """Open the training loader after ``delivered`` batches. Without a state it starts at its first batch."""
    fetcher, loaders = trainer.fit_loop._data_fetcher, train_loaders(trainer)
    assert fetcher is not None
    stateful = [loader for loader in loaders if is_stateful(loader)]
    for loader in loaders:
        fabric_data._set_sampler_epoch(loader, trainer.current_epoch)
    for loader, saved in zip(stateful, state.states if state else (), strict=False):
        loader.load_state_dict(copy.deepcopy(saved))
    start = state.fetched if state else delivered
    iter(fetcher)
    fetcher.fetched += start
    for _ in range(start, delivered):
        next(fetcher, None)
    if fetcher.length is not None and delivered >= fetcher.length:  # also if the data has become shorter
        fetcher.done = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def loader_epoch(trainer: Trainer) -> float:
    """The epoch in which the loader was made, from which ``reload_dataloaders_every_n_epochs`` counts."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def set_loader_epoch(trainer: Trainer, epoch: float) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def skip_next_validation(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop._skip_next_val = True


def latest_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """The dict behind ``callback_metrics``. Reading that property would compute unfinished metrics too."""
    return trainer._logger_connector._callback_metrics


def finish_epoch(trainer: Trainer, validation_is_next: bool) -> None:
    """Run the rest of the current epoch, and its end."""
    epoch_loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    assert fetcher is not None
    if validation_is_next:
        epoch_loop.on_advance_end(fetcher)
    with suppress(StopIteration):
        while not epoch_loop.done:
            epoch_loop.advance(fetcher)
            epoch_loop.on_advance_end(fetcher)
    trainer.fit_loop.on_advance_end()


def close_epoch(trainer: Trainer, step_schedulers: bool) -> None:
    """Count the current epoch as over, without its hooks."""
    if step_schedulers:
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    trainer.fit_loop.epoch_progress.increment_processed()
    trainer.fit_loop.epoch_progress.increment_completed()


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Whether the buffer is in ``state_dict``, which cannot be called here: under FSDP it gathers the weights."""
    return buffer_name not in getattr(module, "_non_persistent_buffers_set", ())
