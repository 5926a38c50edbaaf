"""The table that closes a run on the command line."""

import sys
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_chunkce.lightning.callbacks.memory_monitor import BackwardMemoryMonitor
from lit_chunkce.lightning.callbacks.position import reached_max_steps
from lit_chunkce.lightning.record import step_record
from lit_chunkce.lightning.resuming.stopping import best_checkpoint

_COLUMNS = {"accuracy": "accuracy", "bits_per_byte": "bits/byte", "loss": "loss"}
_LOGIT_COPIES = 3  # plain training holds the logits, their log-softmax and a gradient when backward starts


class RunSummary(Callback):
    """When training ends, prints accuracy and bits per byte by type, the memory peak, and the logits' size.

    The table describes the last weights: a run that ``max_steps`` ends is validated once more.
    """

    def __init__(self) -> None:
        self._tokens = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        for call in step_record(pl_module).calls:
            self._tokens = max(self._tokens, call.stats.mask.numel())
        _validate_if_last(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _validate_if_last(trainer)  # a run may resume between its last step and that validation

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            print_text(
                "\n".join(["", *self._table(trainer), "", *self._memory(trainer, pl_module), *self._files(trainer)])
            )

    def _table(self, trainer: Trainer) -> list[str]:
        logged = trainer.callback_metrics
        stage = "val" if "val/accuracy" in logged else "train"
        prefix = f"{stage}/accuracy"
        parts = [key.removeprefix(prefix) for key in logged if key == prefix or key.startswith(prefix + "/")]
        rows = [["validation" if stage == "val" else "last training step", *_COLUMNS.values()]]
        for part in sorted(parts, key=lambda part: part == ""):
            values = [logged.get(f"{stage}/{name}{part}") for name in _COLUMNS]
            rows.append([_label(part[1:]), *("-" if value is None else f"{float(value):.3f}" for value in values)])
        width = max(len(row[0]) for row in rows)
        return [row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows] if parts else []

    def _memory(self, trainer: Trainer, module: Any) -> list[str]:
        lines = []
        for monitor in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(monitor, BackwardMemoryMonitor) and monitor.history:
                spike = max(record["backward_spike_mib"] for record in monitor.history)
                lines.append(f"Memory peak: {monitor.peak_mib:,.0f} MiB, with a backward spike of {spike:,.0f} MiB.")
                if name := max(monitor.history, key=lambda record: record.get("peak_mib", 0)).get("peak_module"):
                    lines.append(f"Forward and backward peaked in {name}.")
                if monitor.plotted is not None:
                    lines.append(f"Picture: {monitor.plotted}")
        if self._tokens and (head := step_record(module).head) is not None:
            vocab_size = head.vocab_size or 0
            size = self._tokens * vocab_size * 4 / 2**20
            lines.append(
                f"Full logits ({self._tokens:,} tokens x {vocab_size:,} vocabulary entries, float32) would take "
                f"{size:,.0f} MiB more. A plain loss holds {_LOGIT_COPIES} such arrays: "
                f"an estimated {_LOGIT_COPIES * size:,.0f} MiB."
            )
        return lines

    def _files(self, trainer: Trainer) -> list[str]:
        lines = [f"Logs: {logger.log_dir}" for logger in trainer.loggers if logger.log_dir]
        if (best := best_checkpoint(trainer)) is not None:
            last = trainer.callback_metrics.get(best.monitor)
            other = "" if last is None else f" The last weights, which the table describes, have {float(last):.4g}."
            lines += [f"Checkpoint: {best.path}", f"  It has the best {best.monitor}, {best.score:.4g}.{other}"]
        elif checkpoint := getattr(trainer.checkpoint_callback, "best_model_path", ""):
            lines.append(f"Checkpoint: {checkpoint}")
        return lines


def print_text(text: str) -> None:
    """Print names and paths as they are, even where the terminal's encoding lacks some of their characters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _label(type_name: str) -> str:
    """A type's row. A name is quoted if it could pass for the total, or has characters that steer a terminal."""
    return repr(type_name) if type_name == "all" or not type_name.isprintable() else type_name or "all"


def _validate_if_last(trainer: Trainer) -> None:
    if reached_max_steps(trainer):
        trainer.should_stop = True  # Lightning then validates once more
