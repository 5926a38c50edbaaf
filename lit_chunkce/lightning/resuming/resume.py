"""Resume any checkpoint to the weights of the unbroken run.

Lightning guesses from its counters which hook saved a checkpoint, and it keeps no accumulated gradients. So:

1. While training runs, ``ExactResume`` keeps a ``ResumePoint``: the latest moment with no gradient waiting. It moves
   when the optimizer has stepped, and at an epoch's end.
2. Every checkpoint gets that point, for each rank. The weights cannot have changed since.
3. On resume the counters, the loader and the random state go back to the point, and the rest of its epoch is run from
   here. The batches of an unfinished accumulation window are so run again, which rebuilds their gradients under any
   strategy. A validation that had finished among them is not repeated.

Lightning has no hook after a batch's validation or after an epoch's last hook, so two methods are wrapped, and two more
on resume. ``_compat/fit_loop.py`` shows the loop.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.utilities import rank_zero_warn

from lit_chunkce._compat import fit_loop as loop
from lit_chunkce._stored.checkpoints import RESUME_KEY, resume_points
from lit_chunkce.lightning.callbacks.position import from_all_ranks, reached_max_steps
from lit_chunkce.lightning.patches import PatchingCallback, when_run_ends, wrap
from lit_chunkce.lightning.resuming.buffers import BufferCopies
from lit_chunkce.lightning.resuming.loaders import positions, seek_loaders, track_loaders
from lit_chunkce.lightning.resuming.resume_point import Next, ResumePoint, has_another_seed, seeded_random_state
from lit_chunkce.model.random_state import restore_random_state


class ExactResume(PatchingCallback):
    """Puts the place to resume from into each checkpoint, and goes on from there."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._point: ResumePoint | None = None  # None unless a fit was set up
        self._loaded: ResumePoint | None = None  # from a checkpoint, until training goes on from it
        self._buffers: BufferCopies | None = None  # None until training starts
        self._may_load = False  # Lightning's tuners load a checkpoint later, and set the loop right themselves
        self._counters_are_set = False
        self._counts_differ = False  # the loaders count batches of a new size, and the loop still counts the old ones
        self._step_before_batch = 0
        self._update: str | None = None  # within a batch: "begun" just before the optimizer's step, then "done"
        self._gradients_wait = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._reset()
        try:
            loop.check_fit_loop(trainer)
        except RuntimeError as error:
            rank_zero_warn(str(error))
            return
        self._point, self._may_load = ResumePoint(), True
        track_loaders(trainer)
        wrap(trainer, trainer.fit_loop.epoch_loop, "on_advance_end", partial(self._after_batch, trainer))
        wrap(trainer, trainer.fit_loop, "on_advance_end", partial(self._after_epoch, trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._may_load &= trainer.strategy.restore_checkpoint_after_setup

    # Keeping the point

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._point is not None and self._buffers is None:
            self._watch(trainer)
            self._mark(trainer, "first epoch", hooks_are_over=False)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._point is not None and self._point.next == "first epoch":
            self._mark(trainer, "first epoch")

    def _watch(self, trainer: Trainer) -> None:
        self._buffers, self._may_load = BufferCopies(trainer.lightning_module), False
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, torch.optim.Optimizer) and "state" in vars(optimizer):  # not a library's stand-in
                when_run_ends(trainer, optimizer.register_step_post_hook(self._after_optimizer_step).remove)

    def _mark(self, trainer: Trainer, what_is_next: Next, hooks_are_over: bool = True) -> None:
        if self._buffers is None:  # in a tuner's trial
            return
        point = ResumePoint(
            what_is_next,
            loop.read_counters(trainer),
            seeded_random_state(trainer.strategy.root_device) if hooks_are_over else None,
            loader_epoch=loop.loader_epoch(trainer),
            buffers=self._buffers.copy(has_stepped=what_is_next == "validation"),
            inexact="gradients were waiting at the end of its epoch" if self._gradients_wait else "",
        )
        point.positions = positions(trainer, point.is_after_epoch)
        self._point = point

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._step_before_batch, self._update = trainer.global_step, None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._update = self._update or "begun"

    def _after_optimizer_step(self, *_: Any) -> None:
        self._update = "done"

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        stepped = self._update == "done" or trainer.global_step != self._step_before_batch
        self._step_before_batch, self._update, self._gradients_wait = trainer.global_step, None, not stepped
        if stepped:
            self._mark(trainer, "validation", hooks_are_over=False)

    def _after_batch(self, trainer: Trainer, validate: Callable[[Any], None], fetcher: Any) -> None:
        point, batches, device = self._point, loop.read_counters(trainer).batches, trainer.strategy.root_device
        assert point is not None
        self._may_load = False
        if point.random_state is None:
            point.random_state = seeded_random_state(device)
        after_validation = point.validated.get(batches)
        if after_validation is not None:
            loop.skip_next_validation(trainer)
        validate(fetcher)
        if after_validation is not None:
            restore_random_state(after_validation, device)
        elif batches in point.validated:
            point.validated[batches] = seeded_random_state(device)
        if point.next == "validation" and not self._counts_differ:
            self._mark(trainer, "batch")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._point is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._point.validated[loop.read_counters(trainer).batches] = None

    def _after_epoch(self, trainer: Trainer, end_epoch: Callable[[], None]) -> None:
        # An epoch that max_steps or early stopping cuts short ends too. A longer run goes on inside it.
        is_over = loop.read_counters(trainer).epoch_is_read or not (trainer.should_stop or reached_max_steps(trainer))
        if is_over:
            self._mark(trainer, "epoch's schedulers", hooks_are_over=False)
        end_epoch()
        if is_over:
            self._mark(trainer, "next epoch")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        point = self._loaded or self._point
        if point is None:
            return
        if self._buffers is not None:
            changed, unknown = self._buffers.to_save(point.buffers)
            is_behind = loop.read_counters(trainer).total_batches != point.counters.total_batches
            reason = f"its buffer {unknown[0]} had just begun to change" if unknown and is_behind else point.inexact
            point = replace(point, buffers=changed, inexact=reason)
        if self._update == "done" or (self._update == "begun" and trainer.interrupted):
            point = replace(point, inexact="it was saved in the middle of the optimizer's step")
        elif self._loaded is not None and not self._counters_are_set:
            point = replace(point, inexact="it was saved while its own run was still being resumed")
        checkpoint[RESUME_KEY] = {
            "ranks": from_all_ranks(trainer, point.to_plain(trainer.strategy.root_device)),
            # Early stopping and plateau schedulers may still have to read these.
            "metrics": {key: float(value) for key, value in loop.latest_metrics(trainer).items() if value.numel() == 1},
        }

    # Going on from it

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not self._may_load or trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        ranks = [ResumePoint.from_plain(plain) for plain in resume_points(checkpoint, trainer.accumulate_grad_batches)]
        point = ranks[trainer.global_rank % len(ranks)]
        if point.inexact:
            _warn_inexact(point.inexact)
        if point.random_state and len(ranks) != trainer.world_size:
            _warn_inexact(f"it was saved by {len(ranks)} ranks, and this run has {trainer.world_size}")
            point = point.without_random_state()
        elif has_another_seed(point.random_state or {}):
            _warn_inexact("this run has another seed, which now decides dropout")
            point = point.without_random_state()
        if not point.random_state and len(ranks) == 1 and RESUME_KEY not in checkpoint:
            ranks *= trainer.world_size  # it does not say how many ranks saved it
        self._loaded, self._may_load = replace(point, inexact=""), False
        metrics = checkpoint.get(RESUME_KEY, {}).get("metrics", {})
        wrap(trainer, trainer.fit_loop, "run", partial(self._run, trainer, metrics))
        wrap(trainer, trainer.fit_loop, "on_run_start", partial(self._resume, trainer, ranks))

    def _run(self, trainer: Trainer, metrics: dict[str, float], run: Callable[[], None]) -> None:
        self._counters_are_set, point = True, self._loaded
        if point is not None:
            loop.write_counters(trainer, point.counters, inside_epoch=point.next != "first epoch")
            loop.latest_metrics(trainer).update({key: torch.tensor(value) for key, value in metrics.items()})
        if point is not None and point.next == "validation" and reached_max_steps(trainer):
            trainer.fit_loop.setup_data()  # Lightning would return at once, without the last validation
            trainer.fit_loop.on_run_start()
            trainer.fit_loop.on_run_end()
        else:
            run()

    def _resume(self, trainer: Trainer, ranks: list[ResumePoint], call_hooks: Callable[[], None]) -> None:
        point, self._loaded = self._loaded, None
        if point is None:
            call_hooks()
            return
        done = self._go_to(trainer, point, ranks)
        call_hooks()
        restore_random_state(point.random_state or {}, trainer.strategy.root_device)
        if point.next not in ("batch", "validation"):
            return
        # The epoch's first hook has been run before. Only these two forget what it told them.
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, (ProgressBar, GradientAccumulationScheduler)):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        self._counts_differ = done != point.counters.batches
        if point.next == "validation":
            loop.finish_batch(trainer)
        if not point.is_after_epoch:
            loop.set_batches_done(trainer, done)
        if self._counts_differ:
            self._counts_differ = False
            self._mark(trainer, "batch")
        loop.finish_epoch(trainer)

    def _go_to(self, trainer: Trainer, point: ResumePoint, ranks: list[ResumePoint]) -> int:
        """Returns how many batches of the epoch count as done."""
        self._watch(trainer)
        assert self._buffers is not None
        self._buffers.restore(point.buffers)
        self._point, point.buffers = point, self._buffers.copy(has_stepped=False)
        done = seek_loaders(trainer, point, ranks)
        if point.loader_epoch is not None:
            loop.set_loader_epoch(trainer, point.loader_epoch)
        if point.next in ("epoch's schedulers", "next epoch"):
            loop.close_epoch(trainer, step_schedulers=point.next == "epoch's schedulers")
            point.next = "next epoch"
        return done


def _warn_inexact(reason: str) -> None:
    message = f"This checkpoint will not resume exactly as the unbroken run went on: {reason}."
    warnings.warn(message, stacklevel=2)
