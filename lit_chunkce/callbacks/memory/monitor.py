"""Memory by phase of the training step, under a Trainer or under Fabric."""

import logging
import os
import statistics
import warnings
from collections import deque
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import PyTorchProfiler
from torch import Tensor
from torch.utils import _pytree as pytree

from lit_chunkce._validation import check_integer, check_positive
from lit_chunkce.callbacks.memory.plot import figure_class, plot_memory
from lit_chunkce.callbacks.memory.probes import AllocatorProbe, Probe, choose_probe
from lit_chunkce.callbacks.position import ends_optimizer_step, steps_done
from lit_chunkce.fabric import is_hooked

_log = logging.getLogger(__name__)
_MIB = 2**20
_FIGURES = ("baseline_mib", "forward_peak_mib", "backward_peak_mib", "backward_spike_mib", "optimizer_peak_mib")
_RECENT_STEPS = 20
_SMALLEST_ALARM_MIB = 1.0


class BackwardMemoryMonitor(Callback):
    """Logs memory by phase under ``memory/``, the worst of all ranks. The spike is backward's peak above its start.

    On a GPU it resets the allocator's peak counter, so read the run's true peak from ``peak_mib``.

    Args:
        every_n_steps: How often to record, besides the first step. By default the Trainer's ``log_every_n_steps``,
            and under Fabric 1.
        spike_factor: Warn about a spike that is this many times the median of the recent ones.
        history_size: How many records ``history`` keeps.
        plot_path: Where to draw the history when training ends. Needs matplotlib.
        snapshot_dir: Where a CUDA snapshot goes on out-of-memory; by default the log folder. Setting it also makes
            the allocator record stack traces, which slows training.
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        spike_factor: float = 2.0,
        history_size: int = 1000,
        plot_path: str | Path | None = None,
        snapshot_dir: str | Path | None = None,
    ) -> None:
        if every_n_steps is not None:
            check_integer("every_n_steps", every_n_steps, low=1)
        check_integer("history_size", history_size, low=1)
        check_positive("spike_factor", spike_factor)
        if plot_path is not None:
            figure_class()  # fail now, not after training
        self.every_n_steps, self.spike_factor = every_n_steps, spike_factor
        self.plot_path, self.snapshot_dir = plot_path, snapshot_dir
        self.history: deque[dict[str, Any]] = deque(maxlen=history_size)
        self.peak_mib = 0.0
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._probe: Probe | None = None
        self._figures: dict[str, float] = {}
        self._phase = "set-up"
        self._step = self._first_step = self._backward_start = 0
        self._recorded = self._tracing = False
        self._shapes: list[tuple[int, ...]] = []
        self._optimizer_hook: Any = None

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the history."""
        plot_memory({"Memory by phase": self.history}, path)

    def save_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the CUDA allocator's state, for PyTorch's memory visualiser."""
        if not torch.cuda.is_available():
            raise RuntimeError("A memory snapshot needs CUDA.")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        torch.cuda.memory._dump_snapshot(os.fspath(path))

    def on_after_setup(self, fabric: Fabric, module: Any) -> None:
        if not is_hooked(fabric):
            warnings.warn(
                "Fabric tells its callbacks nothing of backward, so BackwardMemoryMonitor records nothing. Call "
                "ChunkedLMHook().attach(fabric) before the set-up; add .skip(model) to keep the model's own loss.",
                stacklevel=1,
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step, self._figures = steps_done(trainer), {}

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = steps_done(trainer)
        self._begin(trainer, self.every_n_steps or trainer.log_every_n_steps, batch)

    def on_before_forward(self, fabric: Fabric, inputs: Any) -> None:
        """``ChunkedLMHook`` calls this. Fabric has no batches, so a step starts at a forward."""
        if self._phase != "forward":
            self._begin(fabric, self.every_n_steps or 1, inputs)
        self._lap("forward_peak_mib")

    def on_before_backward(self, trainer: Trainer | Fabric, pl_module: Any, loss: Tensor) -> None:
        if isinstance(trainer, Fabric) and self._phase != "forward":
            self.on_before_forward(trainer, None)
        self._backward_start = self._lap("forward_peak_mib")[1]
        self._phase = "backward"

    def on_after_backward(self, trainer: Trainer | Fabric, pl_module: Any) -> None:
        peak, _ = self._lap("backward_peak_mib")
        if self._probe is not None:
            self._note("backward_spike_mib", peak - self._backward_start)
            self._check_spike(trainer, (peak - self._backward_start) / _MIB)
        self._phase = "forward"
        if isinstance(trainer, Fabric):
            self._end()
            if trainer.world_size == 1:  # ranks may differ in their number of micro-batches, so they meet later
                self._publish(trainer, _FIGURES[:-1])

    def on_before_optimizer_step(self, trainer: Trainer | Fabric, pl_module: Any, optimizer: Any) -> None:
        if isinstance(trainer, Fabric):
            self._watch(trainer)
        else:
            self._lap()
            # With manual optimization, another forward may follow in the same batch.
            self._unhook()
            self._optimizer_hook = optimizer.register_step_post_hook(self._after_optimizer)
        self._phase = "optimizer"

    def on_after_optimizer(self, fabric: Fabric) -> None:
        """``ChunkedLMHook`` calls this."""
        self._lap("optimizer_peak_mib")
        self._end()
        if fabric.world_size > 1:
            self._publish(fabric, _FIGURES)
        else:
            self._join_micro_batches(fabric)
        self._step += 1

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._lap("optimizer_peak_mib" if self._phase == "optimizer" else None)
        self._end()
        if ends_optimizer_step(trainer):
            self._publish(trainer, _FIGURES)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end()
        if trainer.strategy.root_device.type == "cuda":  # validation since the last step counts too
            self.peak_mib = max(self.peak_mib, torch.cuda.max_memory_allocated(trainer.strategy.root_device) / _MIB)
        if self.plot_path is not None and self.history and trainer.is_global_zero:
            self.plot(self.plot_path)

    def on_exception(self, trainer: Trainer | Fabric, pl_module: Any, exception: BaseException) -> None:
        in_step = self._phase in ("forward", "backward", "optimizer")
        phase = (
            self._phase if in_step else "evaluation" if getattr(trainer, "evaluating", False) else "set-up or loading"
        )
        self._end()
        if not isinstance(exception, (torch.OutOfMemoryError, MemoryError)) and "allocate memory" not in str(exception):
            return
        note = f"Out of memory in the {phase} phase of step {self._step}, on rank {trainer.global_rank}."
        if in_step:
            note += f" The batch's shapes were {self._shapes}."
        if trainer.strategy.root_device.type == "cuda":
            # trainer.log_dir would wait for the other ranks, which may never come.
            folder = self.snapshot_dir or next((log.log_dir for log in trainer.loggers if log.log_dir), ".")
            path = Path(folder) / f"out_of_memory_rank{trainer.global_rank}.pickle"
            try:
                self.save_snapshot(path)
                note += f" A CUDA memory snapshot is in {path}."
            except Exception as error:  # the original error matters more
                note += f" Writing a CUDA memory snapshot failed: {error}"
        exception.add_note(note)
        _log.error(note)

    def _begin(self, runner: Trainer | Fabric, interval: int, batch: Any) -> None:
        self._end()
        self._recorded = self._step == self._first_step or (interval > 0 and (self._step + 1) % interval == 0)
        leaves = pytree.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
        self._shapes = list(dict.fromkeys(tuple(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor)))
        self._figures.setdefault("baseline_mib", self._watch(runner) / _MIB)
        self._phase = "forward"

    def _watch(self, runner: Trainer | Fabric) -> int:
        """Start a probe, if this step is recorded or measuring is free. Returns the bytes in use."""
        self._end()
        device = runner.strategy.root_device
        if self.snapshot_dir is not None and device.type == "cuda" and not self._tracing:
            torch.cuda.memory._record_memory_history(max_entries=100_000)
            self._tracing = True
        probe = choose_probe(device, isinstance(getattr(runner, "profiler", None), PyTorchProfiler))
        if probe is None:
            warnings.warn(f"BackwardMemoryMonitor cannot measure memory on {device} here.", stacklevel=1)
        if probe is None or not (self._recorded or isinstance(probe, AllocatorProbe)):
            return 0
        self._probe = probe
        return probe.start()

    def _lap(self, name: str | None = None) -> tuple[int, int]:
        if self._probe is None:
            return 0, 0
        peak, current = self._probe.lap()
        self.peak_mib = max(self.peak_mib, peak / _MIB)
        if name is not None:
            self._note(name, peak)
        return peak, current

    def _note(self, name: str, size: int) -> None:
        self._figures[name] = max(self._figures.get(name, 0.0), size / _MIB)

    def _after_optimizer(self, *_: Any) -> None:
        self._lap("optimizer_peak_mib")
        self._phase = "forward"

    def _unhook(self) -> None:
        if self._optimizer_hook is not None:
            self._optimizer_hook.remove()
            self._optimizer_hook = None

    def _end(self) -> None:
        self._unhook()
        if isinstance(self._probe, AllocatorProbe):
            self.peak_mib = max(self.peak_mib, self._probe.run_peak / _MIB)
            self._note("reserved_peak_mib", self._probe.reserved_peak)
            self._figures["allocator_retries"] = self._probe.retries
        if self._probe is not None:
            self._probe.stop()
        self._probe, self._phase = None, "between steps"

    def _check_spike(self, runner: Trainer | Fabric, spike: float) -> None:
        usual = statistics.median(self._recent) if len(self._recent) >= 3 else None
        self._recent.append(spike)
        if usual is not None and spike > max(self.spike_factor * usual, usual + _SMALLEST_ALARM_MIB):
            warnings.warn(
                f"Backward memory spike of {spike:.0f} MiB at step {self._step} on rank {runner.global_rank}, against "
                f"a recent median of {usual:.0f} MiB. The batch's shapes were {self._shapes}.",
                stacklevel=1,
            )

    def _worst(self, runner: Trainer | Fabric, figures: dict[str, float]) -> dict[str, float]:
        if runner.world_size == 1:
            return figures
        values = torch.tensor(list(figures.values()), device=runner.strategy.root_device)
        torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MAX)
        return dict(zip(figures, values.tolist(), strict=True))

    def _join_micro_batches(self, fabric: Fabric) -> None:
        """One rank has published each backward of this step. Leave one record, and log what differs from the last."""
        figures, self._figures, records = self._figures, {}, []
        while self.history and self.history[-1]["step"] == self._step:
            records.append(self.history.pop())
        if records:
            last = records[0]
            for name in last.keys() - {"step", "batch_shapes"}:
                figures[name] = max(figures.get(name, 0.0), *(record[name] for record in records))
            figures |= {"baseline_mib": records[-1]["baseline_mib"], "run_peak_mib": self.peak_mib}
            self.history.append(last | figures)
            changed = {f"memory/{name}": value for name, value in figures.items() if value != last.get(name)}
            fabric.log_dict(changed, self._step)

    def _publish(self, runner: Trainer | Fabric, names: tuple[str, ...]) -> None:
        figures, self._figures = self._figures, {}
        if not self._recorded or not self.peak_mib:
            return
        worst = self._worst(runner, dict.fromkeys(names, 0.0) | figures | {"run_peak_mib": self.peak_mib})
        self.peak_mib = worst["run_peak_mib"]
        self.history.append({"step": self._step, "batch_shapes": self._shapes, **worst})
        logged = {f"memory/{name}": value for name, value in worst.items()}
        for logger in runner.loggers:
            logger.log_metrics(logged, self._step)
        if isinstance(runner, Trainer):  # self.log would tie these to log_every_n_steps, and repeat stale ones
            runner.callback_metrics.update({key: torch.tensor(value) for key, value in logged.items()})
            runner.progress_bar_metrics["memory/backward_spike_mib"] = worst["backward_spike_mib"]
