"""Stopping a run on a signal without losing it, and remembering its best checkpoint.

A handler can run between any two operations, on one rank only. So it just notes the signal. At the end of each
optimizer step the ranks vote, on the CPU, and if any has a signal they all save and exit.
"""

import math
import os
import shlex
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_chunkce._compat import signals
from lit_chunkce.lightning.callbacks.position import ends_optimizer_step, reached_max_steps, spans_ranks
from lit_chunkce.lightning.patches import PatchingCallback, do_nothing, when_run_ends, wrap
from lit_chunkce.lightning.resuming.storage import store_safely

_BEST_KEY = "lit_chunkce_best"
_CPU_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by the default group, to make each only once


class RecentCheckpoint(PatchingCallback):
    """On SIGTERM or Ctrl+C, finishes the optimizer step, writes recent.ckpt, and exits with status 143 or 130.

    A second Ctrl+C exits at once. Nothing is written if the Trainer's checkpointing is off. While it is there, all
    checkpoints are written safely. It also remembers the best checkpoint from before a resume, which
    ``ModelCheckpoint`` forgets when the resumed run gets a new folder.

    Args:
        dirpath: By default the folder of the Trainer's checkpoint callback.
        minutes: Also write it this often.
        command: What started the run, without its ``--ckpt_path``. A stop prints it with the new one.
    """

    def __init__(
        self, dirpath: str | os.PathLike[str] | None = None, minutes: float = math.inf, command: str = ""
    ) -> None:
        self.dirpath, self.minutes, self.command = dirpath, minutes, command
        self.best_before: Best | None = None
        self._reset()

    def _reset(self) -> None:
        self._process_id = os.getpid()
        self._is_active = False  # during a fit, until it stops
        self._signal = self._requeue_signal = self._interrupts = 0
        self._saved_at = time.monotonic()
        self._is_updating = self._ended_step = self._has_validated = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._reset()
        store_safely(trainer)
        if trainer.world_size > 1 and not spans_ranks(trainer):  # under XLA the ranks cannot vote
            return
        try:
            methods = signals.signal_methods(trainer)
        except RuntimeError as error:
            rank_zero_warn(str(error))
            return
        self._is_active = stage == "fit"
        if self._is_active:
            wrap(trainer, *methods["after batch"], partial(self._after_batch, trainer))
            if signals.requeues(trainer):
                wrap(trainer, *methods["requeue"], self._ask_to_requeue)
            if spans_ranks(trainer):
                _cpu_group()
                if "broadcast" in methods:  # it waits for the device in each batch, and the vote replaces it
                    wrap(trainer, *methods["broadcast"], do_nothing)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                previous = signal.getsignal(number)
                when_run_ends(trainer, partial(_restore_handler, number, previous))
                signal.signal(number, partial(self._on_signal, trainer, previous))
            wrap(trainer, *methods["install handlers"], partial(signals.keep_own_handlers, trainer))

    def _on_signal(self, trainer: Trainer, previous: Any, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process_id:  # a forked worker has inherited this handler
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if callable(previous) and previous is not signal.default_int_handler:
            previous(number, frame)  # the user's own
        self._interrupts += number == signal.SIGINT
        if trainer.state.fn != "fit" or self._interrupts > 1:
            self._leave_at_once(trainer, number)
        if not self._signal:
            self._signal = number
            hint = " Ctrl+C again leaves at once." if number == signal.SIGINT else ""
            # Not print, which fails if the signal has interrupted another print.
            with suppress(OSError):  # the signal may also have ended the program that reads the output
                os.write(2, f"\n{signal.Signals(number).name}: stopping after this step.{hint}\n".encode())

    def _ask_to_requeue(self, requeue: Callable[..., None], number: int, frame: FrameType | None) -> None:
        self._requeue_signal = number

    def _leave_at_once(self, trainer: Trainer, number: int) -> NoReturn:
        self._is_active = False
        wrap(trainer, trainer, "save_checkpoint", do_nothing)  # on_exception hooks might save half a step
        if trainer.strategy.launcher is not None and trainer.local_rank == 0:
            trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
        raise _exit(number)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._is_updating = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._signal:  # the weights are whole, should a later hook fail on a pipe that the signal has closed
            self._is_updating = False

    def _after_batch(self, trainer: Trainer, validate: Callable[[Any], None], fetcher: Any) -> None:
        self._is_updating = self._has_validated = False
        self._ended_step = ends_optimizer_step(trainer) or not trainer.lightning_module.automatic_optimization
        if self._ended_step:
            self._vote(trainer)  # before validation, which may take longer than a scheduler waits
        validate(fetcher)
        if self._ended_step and self._has_validated and not (trainer.should_stop or reached_max_steps(trainer)):
            self._vote(trainer)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # Ranks may differ in their number of validation batches, so they cannot vote here.
        if self._ended_step and self._signal and trainer.world_size == 1:
            self._vote(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (best := best_checkpoint(trainer, self.best_before)) is not None:
            checkpoint[_BEST_KEY] = tuple(best)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self.best_before = Best(*checkpoint[_BEST_KEY]) if _BEST_KEY in checkpoint else None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._saved_at = time.monotonic()
        self._vote(trainer)  # a signal after the last step still ends the program
        self._is_active = False
        super().teardown(trainer, pl_module, stage)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # A signal to the whole process group also kills a loader's workers, and the next fetch then fails.
        number = self._signal or (signal.SIGINT if isinstance(exception, KeyboardInterrupt) else 0)
        was_active, self._is_active = self._is_active, False
        # Saving needs every rank, and weights that are not half updated.
        if was_active and number and trainer.world_size == 1 and trainer.optimizers and not self._is_updating:
            self._announce(number, self._save(trainer))
            if self._signal:
                wrap(trainer, trainer.strategy, "on_exception", partial(_exit_after, trainer, number))

    def _vote(self, trainer: Trainer) -> None:
        if not self._is_active:
            return
        votes = [self._signal, self._requeue_signal, int(time.monotonic() - self._saved_at >= 60 * self.minutes)]
        if spans_ranks(trainer):
            highest = torch.tensor(votes, device="cpu")
            dist.all_reduce(highest, dist.ReduceOp.MAX, group=_cpu_group())
            votes = highest.tolist()
        number, requeue_signal, is_due = votes
        if requeue_signal:
            self._requeue_signal = 0
            signals.requeue(trainer, requeue_signal)
        if number:
            self._is_active = False
            self._announce(number, self._save(trainer))
            signals.release_ranks(trainer)
            trainer.strategy.barrier()
            if number == signal.SIGTERM:
                signals.note_sigterm(trainer)
            raise _exit(number)
        if is_due:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> str | None:
        self._saved_at = time.monotonic()
        if trainer.checkpoint_callback is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return None
        folder = self.dirpath or getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        path = os.path.join(folder, "recent.ckpt")
        trainer.save_checkpoint(path, weights_only=False)
        return path

    def _announce(self, number: int, path: str | None) -> None:
        saved = "Checkpointing is off, so nothing was saved."
        if path is not None and self.command:
            saved = f"Resume with: {self.command} --ckpt_path {shlex.quote(path)}"
        elif path is not None:
            saved = f"Resume from {path}"
        rank_zero_info(f"Stopped by {signal.Signals(number).name}. {saved}")


def _exit(number: int) -> SystemExit:
    # Not KeyboardInterrupt, which Lightning answers by killing the other ranks and exiting with status 1.
    return (SIGTERMException if number == signal.SIGTERM else SystemExit)(128 + number)


def _exit_after(trainer: Trainer, number: int, on_exception: Callable[..., None], exception: BaseException) -> None:
    on_exception(exception)
    for logger in trainer.loggers:
        logger.finalize("failed")
    raise _exit(number) from exception


def _restore_handler(number: int, previous: Any) -> None:
    signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _cpu_group() -> Any:
    """All ranks, in a group that reduces CPU tensors. Reading a GPU's result would wait for all its queued work."""
    if "gloo" in dist.get_backend():
        return dist.group.WORLD
    if dist.group.WORLD not in _CPU_GROUPS:
        _CPU_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _CPU_GROUPS[dist.group.WORLD]


class Best(NamedTuple):
    """The checkpoint with the best value of the monitored metric."""

    path: str
    monitor: str
    score: float


def monitoring_saver(trainer: Trainer) -> ModelCheckpoint | None:
    """The first checkpoint callback that picks by a metric."""
    savers = (saver for saver in trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint))
    return next((saver for saver in savers if saver.monitor is not None and saver.save_top_k), None)


def best_checkpoint(trainer: Trainer, *known: Best | None) -> Best | None:
    """The best of this run and of those it was resumed from."""
    if (saver := monitoring_saver(trainer)) is None:
        return None
    assert saver.monitor is not None
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    earlier = [*known, *(callback.best_before for callback in callbacks if isinstance(callback, RecentCheckpoint))]
    found = [best for best in earlier if best and best.monitor == saver.monitor and os.path.exists(best.path)]
    if saver.best_model_score is not None:
        found.append(Best(str(saver.best_model_path), saver.monitor, float(saver.best_model_score)))
    return (min if saver.mode == "min" else max)(found, key=lambda best: best.score, default=None)
