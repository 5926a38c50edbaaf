"""Lightning's training loop: its counters, its open loader, and the methods that resuming wraps.

The loop runs in this order. ``fit_loop`` counts the epochs, and its ``epoch_loop`` the batches.

    fit_loop.run
        fit_loop.setup_data               makes the loaders, and opens them
        fit_loop.on_run_start             on_train_start
        for each epoch:                   on_train_epoch_start, then iter(loader)
            for each batch:
                epoch_loop.advance        fetch, forward, backward, the optimizer's step, on_train_batch_end
                epoch_loop.on_advance_end validation if it is due, plateau schedulers, the loggers' step
            fit_loop.on_advance_end       on_train_epoch_end, plateau schedulers
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning.fabric.utilities import data as fabric_data
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lit_chunkce._compat import private

BEFORE_LOADERS_OPEN = "_load_combined_loader_states"  # the last method that setup_data calls before it opens them
_FEATURE = "Exact resuming"
_NEEDED = (
    *(f"fit_loop.{name}" for name in (
        "run", "on_run_start", "on_advance_end", "on_run_end", "setup_data", "on_iteration_done", "epoch_progress",
        "_data_fetcher", "_combined_loader", "_combined_loader_states_to_load", "_last_train_dl_reload_epoch",
        BEFORE_LOADERS_OPEN,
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


def check_fit_loop(trainer: Trainer) -> None:
    """Raises a RuntimeError if this Lightning lacks a name that the functions below use."""
    private(fabric_data, "_set_sampler_epoch", _FEATURE)
    private(CombinedLoader([]), "_flattened", _FEATURE)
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


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def read_through(trainer: Trainer, stand_ins: list[Any]) -> None:
    """Make the loop read these in place of its loaders. The public setter would also show them to the user."""
    assert trainer.fit_loop._combined_loader is not None
    trainer.fit_loop._combined_loader._flattened = stand_ins


def close_loaders(trainer: Trainer, loaders: list[Any]) -> None:
    """Put the loaders back, and end their workers."""
    combined = trainer.fit_loop._combined_loader
    assert combined is not None
    combined.flattened = loaders
    CombinedLoader([loader for loader in loaders if isinstance(loader, DataLoader)]).reset()


def reads_ahead(trainer: Trainer) -> bool:
    """Whether the loop fetches one batch ahead, to find the end of loaders that have no length."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and fetcher.length is None and hasattr(fetcher, "batches")


def set_sampler_epochs(trainer: Trainer) -> None:
    for loader in train_loaders(trainer):
        fabric_data._set_sampler_epoch(loader, trainer.current_epoch)


def reopen_loaders(trainer: Trainer, done: int) -> None:
    """Open the loaders again, with ``done`` batches of the epoch counted as fetched."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    iter(fetcher)
    fetcher.fetched += done
    fetcher.done |= fetcher.length is not None and done >= fetcher.length


def set_batches_done(trainer: Trainer, done: int) -> None:
    progress, fetcher = trainer.fit_loop.epoch_loop.batch_progress, trainer.fit_loop._data_fetcher
    progress.current.reset()
    progress.current.increment_by(done)
    progress.is_last_batch = fetcher is not None and fetcher.done and not getattr(fetcher, "batches", ())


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


def finish_batch(trainer: Trainer) -> None:
    """Run what follows the latest batch: a validation if it is due."""
    assert trainer.fit_loop._data_fetcher is not None
    trainer.fit_loop.epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)


def finish_epoch(trainer: Trainer) -> None:
    """Run the rest of the current epoch, and its end."""
    epoch_loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    assert fetcher is not None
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


def last_saved_step(saver: Any) -> int:
    """The step at which a ``ModelCheckpoint`` last wrote a file. No hook hears of a file with the weights alone."""
    return int(private(saver, "_last_global_step_saved", "Saving a run's last weights"))


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Whether the buffer is in ``state_dict``, which cannot be called here: under FSDP it gathers the weights."""
    return buffer_name not in getattr(module, "_non_persistent_buffers_set", ())


def write_count(tensor: Tensor) -> int:
    """It grows with each write in place, except those through ``.data``."""
    return 0 if tensor.is_inference() else tensor._version
