"""The callback that reports memory by phase and module, under a Trainer or under Fabric.

It turns their hooks into the ``Recorder``'s phases. At the end of a recorded step the ranks compare figures, and
the worst go to the history and the loggers.
"""

import contextlib
import importlib.util
import logging
import os
import warnings
from collections import deque
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import PyTorchProfiler
from torch import Tensor

from lit_chunkce._validation import check_integer, check_positive
from lit_chunkce.lightning.callbacks.memory_reporting import log_figures, log_folder
from lit_chunkce.lightning.callbacks.position import ends_optimizer_step, from_all_ranks, steps_done
from lit_chunkce.lightning.callbacks.publishing import without_module
from lit_chunkce.lightning.fabric import is_hooked
from lit_chunkce.memory import out_of_memory
from lit_chunkce.memory.plot import figure_class, plot_memory
from lit_chunkce.memory.recorder import Recorder
from lit_chunkce.memory.step import MIB, StepMemory, keep_highest_timeline

_log = logging.getLogger(__name__)
_FIGURES = ("baseline_mib", "forward_peak_mib", "backward_peak_mib", "backward_spike_mib", "optimizer_peak_mib")


class BackwardMemoryMonitor(Callback):
    """Logs memory by phase under ``memory/``, the worst of all ranks. A spike is a pass's peak above its start.

    Each record in ``history`` also names the module at the peak, and splits the peak into its parts. On a GPU the
    monitor resets the allocator's peak counter, so read the run's true peak from ``peak_mib``.

    Args:
        every_n_steps: How often to record, besides the first step. By default the Trainer's ``log_every_n_steps``,
            and under Fabric 1.
        spike_factor: Warn about a spike that is this many times the median of the recent ones.
        history_size: How many records ``history`` keeps.
        plot_path: Where to draw the history when training ends. Needs matplotlib.
        snapshot_dir: Where a CUDA snapshot goes on out-of-memory; by default the log folder. Setting it also makes
            the allocator record stack traces, which slows training.
        auto_plot: Without a ``plot_path``, draw memory.png in the log folder if matplotlib is installed.

    Example:
        >>> monitor = BackwardMemoryMonitor(every_n_steps=10)  # for Trainer(callbacks=[monitor])
        >>> [(record["peak_mib"], record["peak_module"]) for record in monitor.history]
        []
    """

    auto_plot = False
    plotted: Path | None = None  # the picture that the end of training drew
    _snapshots: out_of_memory.Snapshots | None = None

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        spike_factor: float = 2.0,
        history_size: int = 1000,
        plot_path: str | Path | None = None,
        snapshot_dir: str | Path | None = None,
        auto_plot: bool = False,
    ) -> None:
        if every_n_steps is not None:
            check_integer("every_n_steps", every_n_steps, low=1)
        check_integer("history_size", history_size, low=1)
        check_positive("spike_factor", spike_factor)
        if plot_path is not None:
            figure_class()  # fail now, not after training
        self.every_n_steps, self.spike_factor = every_n_steps, spike_factor
        self.plot_path, self.snapshot_dir, self.auto_plot = plot_path, snapshot_dir, auto_plot
        self.history: deque[dict[str, Any]] = deque(maxlen=history_size)
        self.peak_mib = 0.0
        self._step = self._evaluation_peak = 0
        self._first_step: int | None = 0
        self._recorded = False
        self._optimizer_hook: Any = None

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the history, as ``plot_memory`` does.

        Args:
            path: The file to write. Its suffix chooses the format.
        """
        plot_memory({"Memory": self.history}, path)

    def save_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the CUDA allocator's state, for PyTorch's memory visualiser.

        Args:
            path: The pickle to write.
        """
        out_of_memory.save_snapshot(path)

    def __getstate__(self) -> dict[str, Any]:
        live = ("_recorder", "_snapshots")
        kept = {name: value for name, value in without_module(self).items() if name not in live}
        return kept | {"_optimizer_hook": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._recorder = Recorder()
        self._recorder.add_model(pl_module)

    def teardown(self, trainer: Trainer | Fabric, pl_module: Any, stage: str) -> None:
        self._end()
        if isinstance(trainer, Trainer):
            self._recorder.optimizers = []
        if self._snapshots is not None:
            self._snapshots.close()

    def on_after_setup(self, fabric: Fabric, module: Any) -> None:
        self._recorder.add_model(module.module)
        if not is_hooked(fabric):
            warnings.warn(
                "Fabric tells its callbacks nothing of backward, so BackwardMemoryMonitor records nothing. Call "
                "ChunkedLMHook().attach(fabric) before the set-up; add .skip(model) to keep the model's own loss.",
                stacklevel=1,
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run may still have to finish its last step, so only its first batch knows the first step.
        self._first_step, self._recorder.optimizers = None, trainer.optimizers

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = steps_done(trainer)
        if self._first_step is None:
            self._first_step = self._step
        self._begin(trainer, self.every_n_steps or trainer.log_every_n_steps, batch)

    def on_before_forward(self, fabric: Fabric, inputs: Any) -> None:
        """``ChunkedLMHook`` calls this. Fabric has no batches, so a step starts at a forward."""
        if self._recorder.phase == "forward":
            self._recorder.lap("forward")
            return
        if fabric.world_size == 1:  # one rank also publishes each micro-batch
            self._recorder.steps[1:] = [StepMemory()]
        self._begin(fabric, self.every_n_steps or 1, inputs)

    def on_before_backward(self, trainer: Trainer | Fabric, pl_module: Any, loss: Tensor) -> None:
        if isinstance(trainer, Fabric) and self._recorder.phase != "forward":
            self.on_before_forward(trainer, None)
        self._end_pass(trainer, "forward")
        if self._recorder.tracker is not None:
            self._recorder.tracker.before_backward(loss)
        self._recorder.phase = "backward"

    def on_after_backward(self, trainer: Trainer | Fabric, pl_module: Any) -> None:
        recorder = self._recorder
        self._end_pass(trainer, "backward")
        recorder.phase = "forward"
        if recorder.tracker is not None:
            recorder.tracker.leave_modules()
        if isinstance(trainer, Fabric):
            self._end()
            if len(recorder.steps) > 1:  # ranks may differ in their number of micro-batches, so they meet later
                self._publish(trainer, recorder.steps.pop(), _FIGURES[:-1])
        elif pl_module.automatic_optimization:
            recorder.stop_tracing()

    def on_before_optimizer_step(self, trainer: Trainer | Fabric, pl_module: Any, optimizer: Any) -> None:
        recorder = self._recorder
        if isinstance(trainer, Fabric):
            recorder.optimizers = list(dict.fromkeys([*recorder.optimizers, optimizer]))
            self._watch(trainer, self._recorded)
        else:
            recorder.lap()
            if not pl_module.automatic_optimization:  # another forward may follow in the same batch
                self._unhook()
                with contextlib.suppress(AttributeError):  # DeepSpeed's optimizers take no hooks
                    self._optimizer_hook = optimizer.register_step_post_hook(lambda *_: recorder.end_optimizer())
        recorder.phase = "optimizer"

    def on_after_optimizer(self, fabric: Fabric) -> None:
        """``ChunkedLMHook`` calls this."""
        self._recorder.lap("optimizer")
        self._end()
        published = []  # one record for the step takes the place of its micro-batches'
        while fabric.world_size == 1 and self.history and self.history[-1]["step"] == self._step:
            published.append(self.history.pop())
        self._publish(fabric, self._recorder.next_step(), _FIGURES, published[0] if published else None)
        self._step += 1

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._recorder.lap("optimizer" if self._recorder.phase == "optimizer" else None)
        self._end()
        if ends_optimizer_step(trainer):
            self._publish(trainer, self._recorder.next_step(), _FIGURES)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch(trainer, recorded=True)
        self._recorder.phase, self._evaluation_peak = "evaluation", 0

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._evaluation_peak = max(self._evaluation_peak, self._recorder.lap())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        peak = max(self._evaluation_peak, self._recorder.lap())
        self._end()
        if peak and not trainer.sanity_checking:
            worst = max(record["peak_mib"] for record in from_all_ranks(trainer, {"peak_mib": peak / MIB}))
            self.peak_mib = max(self.peak_mib, worst)
            name = "test_peak_mib" if trainer.testing else "validation_peak_mib"
            log_figures(trainer, {name: worst}, steps_done(trainer))

    on_test_start, on_test_batch_end, on_test_end = on_validation_start, on_validation_batch_end, on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end()
        if trainer.strategy.root_device.type == "cuda":  # what came after the last step counts too
            self.peak_mib = max(self.peak_mib, torch.cuda.max_memory_allocated(trainer.strategy.root_device) / MIB)
        path = self.plot_path
        if path is None and self.auto_plot and importlib.util.find_spec("matplotlib"):
            path = log_folder(trainer) / "memory.png"
        if path is not None and self.history and trainer.is_global_zero:
            self.plot(path)
            self.plotted = Path(path)

    def on_exception(self, trainer: Trainer | Fabric, pl_module: Any, exception: BaseException) -> None:
        if out_of_memory.is_out_of_memory(exception):
            note = out_of_memory.describe_failure(exception, self._recorder, self._step, trainer.global_rank)
            if trainer.strategy.root_device.type == "cuda":
                path = Path(self.snapshot_dir or log_folder(trainer), f"out_of_memory_rank{trainer.global_rank}.pickle")
                note += (self._snapshots or out_of_memory.Snapshots(stack_traces=False)).write(path)
            exception.add_note(note)
            _log.error(note)
        self.teardown(trainer, pl_module, "")

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder()

    def _begin(self, runner: Trainer | Fabric, interval: int, batch: Any) -> None:
        self._recorded = self._step == self._first_step or (interval > 0 and (self._step + 1) % interval == 0)
        self._watch(runner, self._recorded)
        self._recorder.begin(batch, self._step, interval)

    def _watch(self, runner: Trainer | Fabric, recorded: bool) -> None:
        self._end()
        device = runner.strategy.root_device
        if device.type == "cuda":
            self._snapshots = self._snapshots or out_of_memory.Snapshots(stack_traces=self.snapshot_dir is not None)
            self._snapshots.arm()
        self._recorder.watch(device, isinstance(getattr(runner, "profiler", None), PyTorchProfiler), recorded)

    def _end_pass(self, runner: Trainer | Fabric, phase: str) -> None:
        if (unusual := self._recorder.end_pass(phase, self.spike_factor)) is not None:
            spike, usual, where = unusual
            warnings.warn(
                f"{phase.capitalize()} memory spike of {spike:.0f} MiB at step {self._step} on rank "
                f"{runner.global_rank}, against a recent median of {usual:.0f} MiB.{where} The batch's shapes were "
                f"{self._recorder.shapes}.",
                stacklevel=1,
            )

    def _unhook(self) -> None:
        if self._optimizer_hook is not None:
            self._optimizer_hook.remove()
            self._optimizer_hook = None

    def _end(self) -> None:
        self._unhook()
        self._recorder.end()
        self.peak_mib = max(self.peak_mib, self._recorder.run_peak / MIB)

    def _publish(
        self, runner: Trainer | Fabric, memory: StepMemory, names: tuple[str, ...], last: dict[str, Any] | None = None
    ) -> None:
        """``last`` is a record that this step has logged already. What it holds is not logged again."""
        recorder = self._recorder
        if not self._recorded or not recorder.run_peak:
            return
        figures, head = dict.fromkeys(names, 0.0) | memory.figures | {"run_peak_mib": self.peak_mib}, recorder.head()
        peak = memory.peak(head) | {"traced_step": recorder.traced_step}
        ranks: list[dict[str, Any]] = from_all_ranks(runner, figures | peak)
        worst = {name: max(rank.get(name, 0.0) for rank in ranks) for name in figures}
        record = {"step": self._step, "batch_shapes": recorder.shapes}
        record |= max(ranks, key=lambda rank: rank.get("peak_mib", 0.0)) | worst
        if timeline := memory.timeline(head):
            keep_highest_timeline(self.history)
            record["timeline"] = timeline
        self.history.append(record)
        self.peak_mib = worst["run_peak_mib"]
        log_figures(runner, {name: size for name, size in worst.items() if size != (last or {}).get(name)}, self._step)
        if isinstance(runner, Trainer):
            runner.progress_bar_metrics["memory/backward_spike_mib"] = worst["backward_spike_mib"]
