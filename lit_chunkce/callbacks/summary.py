"""The table that closes a run on the command line."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_chunkce.callbacks.memory.monitor import BackwardMemoryMonitor
from lit_chunkce.training.record import step_record

_COLUMNS = {"accuracy": "accuracy", "bits_per_byte": "bits/byte", "loss": "loss"}
_LOGIT_COPIES = 3  # plain training holds the logits, their log-softmax and a gradient when backward starts


class RunSummary(Callback):
    """When training ends, prints accuracy and bits per byte by type, the memory peak, and the logits' size."""

    def __init__(self) -> None:
        self._tokens = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        for call in step_record(pl_module).calls:
            self._tokens = max(self._tokens, call.stats.mask.numel())

        if 0 < trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True  # Lightning then validates once more, so the table describes the final model

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            print("\n".join(["", *self._table(trainer), "", *self._memory(trainer, pl_module), *self._files(trainer)]))

    def _table(self, trainer: Trainer) -> list[str]:
        logged = trainer.callback_metrics
        stage = "val" if "val/accuracy" in logged else "train"
        prefix = f"{stage}/accuracy"
        parts = [key.removeprefix(prefix) for key in logged if key == prefix or key.startswith(prefix + "/")]
        rows = [["validation" if stage == "val" else "last training step", *_COLUMNS.values()]]
        for part in sorted(parts, key=lambda part: part == ""):
            values = [logged.get(f"{stage}/{name}{part}") for name in _COLUMNS]
            rows.append([part[1:] or "all", *("-" if value is None else f"{float(value):.3f}" for value in values)])
        width = max(len(row[0]) for row in rows)
        return [row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows] if parts else []

    def _memory(self, trainer: Trainer, module: Any) -> list[str]:
        lines = []
        for monitor in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(monitor, BackwardMemoryMonitor) and monitor.history:
                spike = max(record["backward_spike_mib"] for record in monitor.history)
                lines.append(f"Memory peak: {monitor.peak_mib:,.0f} MiB, with a backward spike of {spike:,.0f} MiB.")
        if self._tokens and (head := step_record(module).head) is not None:
            words = head.vocab_size or 0
            size = self._tokens * words * 4 / 2**20
            lines.append(
                f"Full logits ({self._tokens:,} tokens x {words:,} words, float32) would take {size:,.0f} MiB more. "
                f"A plain loss holds {_LOGIT_COPIES} such arrays: an estimated {_LOGIT_COPIES * size:,.0f} MiB."
            )
        return lines

    def _files(self, trainer: Trainer) -> list[str]:
        checkpoint = getattr(trainer.checkpoint_callback, "best_model_path", "")
        logs = [f"Logs: {logger.log_dir}" for logger in trainer.loggers if logger.log_dir]
        return logs + ([f"Checkpoint: {checkpoint}"] if checkpoint else [])
