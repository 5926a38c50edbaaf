"""Resume any checkpoint to the weights of the unbroken run.

Lightning guesses from its counters which hook saved a checkpoint, and it keeps no accumulated gradients. So:

1. While training runs, ``ExactResume`` keeps a ``ResumePoint``: the latest moment with no gradient waiting. It moves
   when the optimizer has stepped, and at an epoch's end.
2. Every checkpoint gets that point, for each rank. The weights cannot have changed since.
3. On resume the counters, the loader and the random state go back to the point, and the rest of its epoch is run from
   here. The batches of an unfinished accumulation window are so run again, which rebuilds their gradients under any
   strategy. A validation that had finished among them is not repeated.

``_compat/fit_loop.py`` shows the loop whose methods are wrapped.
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
from torch import Tensor, nn

from lit_chunkce._compat import fit_loop as loop
from lit_chunkce.lightning.callbacks.position import from_all_ranks, reached_max_steps
from lit_chunkce.lightning.patches import PatchingCallback, when_run_ends, wrap
from lit_chunkce.lightning.resuming.resume_point import (
    Next,
    ResumePoint,
    capture_random_state,
    has_another_seed,
    points_from_counters,
    restore_random_state,
)

_KEY = "lit_chunkce_resume"
_LARGEST_BUFFER = 2**16  # elements. Statistics are small, and a larger buffer is a mask or a table.


class ExactResume(PatchingCallback):
    """Puts the place to resume from into each checkpoint, and goes on from there."""

    def __init__(self) -> None:
        self._reset(None)

    def _reset(self, point: ResumePoint | None) -> None:
        self._point = point  # None unless a fit was set up
        self._loaded: ResumePoint | None = None  # from a checkpoint, until training goes on from it
        self._loaded_metrics: dict[str, float] = {}
        self._loaders: list[loop.LoaderState] = []  # the latest two states in this epoch
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self._has_started = False
        self._step_before_batch = 0
        self._update: str | None = None  # within a batch: "begun" just before the optimizer's step, then "done"
        self._gradients_wait = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        self._reset(None)
        try:
            loop.check_fit_loop(trainer)
        except RuntimeError as error:
            rank_zero_warn(str(error))
            return
        self._point = ResumePoint()
        fit_loop = trainer.fit_loop
        wrap(trainer, fit_loop, "run", partial(self._run, trainer))
        wrap(trainer, fit_loop, "on_run_start", partial(self._start, trainer))
        wrap(trainer, fit_loop.epoch_loop, "advance", partial(self._batch, trainer))
        wrap(trainer, fit_loop.epoch_loop, "on_advance_end", partial(self._after_batch, trainer))
        wrap(trainer, fit_loop, "on_advance_end", partial(self._after_epoch, trainer))

    # Keeping the point

    def _mark(self, trainer: Trainer, what_is_next: Next, hooks_are_over: bool = True) -> None:
        counters = loop.read_counters(trainer)
        read = 0 if what_is_next == "first epoch" else counters.batches
        self._point = ResumePoint(
            what_is_next,
            counters,
            capture_random_state(trainer.strategy.root_device) if hooks_are_over else None,
            next((state for state in reversed(self._loaders) if state.states and state.fetched <= read), None),
            loop.loader_epoch(trainer),
            {name: getattr(*place).detach().clone() for name, place in self._buffers.items()},
            inexact="gradients were waiting at the end of its epoch" if self._gradients_wait else "",
        )

    def _batch(self, trainer: Trainer, advance: Callable[[Any], None], fetcher: Any) -> None:
        if loop.read_counters(trainer).batches == 0:
            self._loaders = [loop.loader_state(trainer, 0)]
        self._step_before_batch, self._update = trainer.global_step, None
        advance(fetcher)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._update = self._update or "begun"

    def _after_optimizer_step(self, *_: Any) -> None:
        self._update = "done"

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._point is None:
            return
        stepped = self._update == "done" or trainer.global_step != self._step_before_batch
        self._update, self._gradients_wait = None, not stepped
        counters = loop.read_counters(trainer)
        # Loaders differ in what their state means at either end of an epoch. So a state from inside it is kept, and
        # the batches after it are fetched again on resume.
        if (stepped or counters.batches == 1) and not counters.epoch_is_read:
            self._loaders = [*self._loaders[-1:], loop.loader_state(trainer, counters.batches)]
        if stepped:
            self._mark(trainer, "validation", hooks_are_over=False)

    def _after_batch(self, trainer: Trainer, validate: Callable[[Any], None], fetcher: Any) -> None:
        point, batches, device = self._point, loop.read_counters(trainer).batches, trainer.strategy.root_device
        assert point is not None
        if point.random_state is None:
            point.random_state = capture_random_state(device)
        after_validation = point.validated.get(batches)
        if after_validation is not None:
            loop.skip_next_validation(trainer)
        validate(fetcher)
        if after_validation is not None:
            restore_random_state(after_validation, device)
        elif batches in point.validated:
            point.validated[batches] = capture_random_state(device)
        if point.next == "validation":
            self._mark(trainer, "batch")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._point is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._point.validated[loop.read_counters(trainer).batches] = None

    def _after_epoch(self, trainer: Trainer, end_epoch: Callable[[], None]) -> None:
        # An epoch that max_steps or early stopping cuts short ends too. A longer run goes on inside it.
        is_cut_short = (trainer.should_stop or reached_max_steps(trainer)) and not loop.read_counters(
            trainer
        ).epoch_is_read
        if not is_cut_short:
            self._mark(trainer, "epoch's schedulers", hooks_are_over=False)
        end_epoch()
        if not is_cut_short:
            self._mark(trainer, "next epoch")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        point = self._loaded or self._point
        if point is None:
            return
        if self._update == "done" or (self._update == "begun" and trainer.interrupted):
            point = replace(point, inexact="it was saved in the middle of the optimizer's step")
        elif self._loaded is not None and not self._has_started:
            point = replace(point, inexact="it was saved while its own run was still being resumed")
        checkpoint[_KEY] = {
            "ranks": from_all_ranks(trainer, point.to_plain(trainer.strategy.root_device)),
            # Early stopping and plateau schedulers may still have to read these.
            "metrics": {key: float(value) for key, value in loop.latest_metrics(trainer).items() if value.numel() == 1},
        }

    # Going on from it

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning's tuners load a checkpoint after their trial, and set the loop right themselves.
        if self._point is None or self._has_started or trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        if _KEY in checkpoint:
            points = [ResumePoint.from_plain(plain) for plain in checkpoint[_KEY]["ranks"]]
            self._loaded_metrics = checkpoint[_KEY]["metrics"]
        else:
            points = points_from_counters(checkpoint, trainer.accumulate_grad_batches)
        point = points[trainer.global_rank % len(points)]
        if point.inexact:
            _warn_inexact(point.inexact)
        if point.random_state and len(points) != trainer.world_size:
            _warn_inexact(f"it was saved by {len(points)} ranks, and this run has {trainer.world_size}")
            point = point.without_random_state()
        elif has_another_seed(point.random_state or {}):
            _warn_inexact("this run has another seed, which now decides dropout")
            point = point.without_random_state()
        self._loaded = replace(point, inexact="")

    def _run(self, trainer: Trainer, run: Callable[[], None]) -> None:
        self._has_started, point = True, self._loaded
        if point is not None:
            loop.write_counters(trainer, point.counters, inside_epoch=point.next != "first epoch")
            loop.latest_metrics(trainer).update(
                {key: torch.tensor(value) for key, value in self._loaded_metrics.items()}
            )
        if point is not None and point.next == "validation" and reached_max_steps(trainer):
            trainer.fit_loop.setup_data()  # Lightning would return at once, without the last validation
            trainer.fit_loop.on_run_start()
            trainer.fit_loop.on_run_end()
        else:
            run()

    def _start(self, trainer: Trainer, call_hooks: Callable[[], None]) -> None:
        self._watch(trainer)
        point, self._loaded = self._loaded, None
        if point is None:
            self._loaders = [loop.loader_state(trainer, 0)]
            self._mark(trainer, "first epoch", hooks_are_over=False)
            call_hooks()
            self._mark(trainer, "first epoch")
            return
        self._go_to(trainer, point)
        call_hooks()
        restore_random_state(point.random_state or {}, trainer.strategy.root_device)
        if point.next in ("batch", "validation"):
            # The epoch's first hook has been run before. Only these two forget what it told them.
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, (ProgressBar, GradientAccumulationScheduler)):
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)
            loop.finish_epoch(trainer, validation_is_next=point.next == "validation")

    def _watch(self, trainer: Trainer) -> None:
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, torch.optim.Optimizer) and "state" in vars(optimizer):  # not a library's stand-in
                when_run_ends(trainer, optimizer.register_step_post_hook(self._after_optimizer_step).remove)
        self._buffers = {
            f"{path}.{name}": (module, name)
            for path, module in trainer.lightning_module.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if type(buffer) is Tensor and buffer.numel() <= _LARGEST_BUFFER and loop.is_persistent(module, name)
        }

    def _go_to(self, trainer: Trainer, point: ResumePoint) -> None:
        self._point, self._loaders = point, [point.loader] if point.loader else []
        _check_loaders(trainer, point)
        if point.loader is not None or point.next in ("batch", "validation"):
            loop.seek_loader(trainer, point.loader, 0 if point.next == "first epoch" else point.counters.batches)
        if point.loader_epoch is not None:
            loop.set_loader_epoch(trainer, point.loader_epoch)
        for name in point.buffers.keys() & self._buffers.keys():
            getattr(*self._buffers[name]).detach().copy_(point.buffers[name])
        if point.next in ("epoch's schedulers", "next epoch"):
            loop.close_epoch(trainer, step_schedulers=point.next == "epoch's schedulers")
            point.next = "next epoch"


def _check_loaders(trainer: Trainer, point: ResumePoint) -> None:
    """Warn of a loader that cannot give the batches that the unbroken run would have had."""
    if point.next == "first epoch":
        return
    loaders = loop.train_loaders(trainer)
    plain = [loader for loader in loaders if not loop.is_stateful(loader)]
    advice = "Use torchdata's StatefulDataLoader to resume exactly"
    if point.next in ("batch", "validation") and not point.counters.epoch_is_read:
        if plain:
            _warn_inexact(f"a plain {type(plain[0]).__name__} is not resumable, and starts its epoch again. {advice}")
        elif len(point.loader.states if point.loader else ()) != len(loaders):
            _warn_inexact("it holds no state for these training loaders, which start their epoch again")
            point.loader = None
    elif any(getattr(getattr(loader, "sampler", None), "generator", None) is not None for loader in plain):
        _warn_inexact(f"a plain DataLoader is not resumable, and its own generator starts again. {advice}")


def _warn_inexact(reason: str) -> None:
    message = f"This checkpoint will not resume exactly as the unbroken run went on: {reason}."
    warnings.warn(message, stacklevel=2)
