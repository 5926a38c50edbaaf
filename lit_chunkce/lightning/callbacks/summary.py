"""The table that closes a run on the command line."""

import logging
import re
import sys
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lit_chunkce.lightning.callbacks.memory_monitor import BackwardMemoryMonitor
from lit_chunkce.lightning.callbacks.position import reached_max_steps
from lit_chunkce.lightning.patches import PatchingCallback, when_run_ends
from lit_chunkce.lightning.record import step_record
from lit_chunkce.lightning.resuming.stopping import best_checkpoint

_COLUMNS = {"accuracy": "accuracy", "bits_per_byte": "bits/byte", "loss": "loss"}
_LOGIT_COPIES = 3  # plain training holds the logits, their log-softmax and a gradient when backward starts
_BY_POSITION = re.compile(
    r"(?P<name>[^/]+)/(?P<before>(?:.*/)?)(?P<range>\d+(?:-\d+|\+))(?P<after>(?:/.*)?)", re.DOTALL
)


class RunSummary(PatchingCallback):
    """When training ends, prints why, the scores by type and by position, the memory peak, and the logits' size.

    The table describes the last weights: a run that ``max_steps`` ends is validated once more.
    """

    def __init__(self) -> None:
        self._tokens = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        for call in step_record(pl_module).calls:
            self._tokens = max(self._tokens, call.stats.mask.numel())
        _validate_if_last(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning names max_epochs as the reason even if early stopping has cut the last epoch short.
        log, hide = logging.getLogger("lightning.pytorch.utilities.rank_zero"), partial(_is_right_reason, trainer)
        log.addFilter(hide)
        when_run_ends(trainer, partial(log.removeFilter, hide))
        _validate_if_last(trainer)  # a run may resume between its last step and that validation

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            stage = "val" if "val/accuracy" in trainer.callback_metrics else "train"
            logged = {
                key.removeprefix(f"{stage}/"): value
                for key, value in trainer.callback_metrics.items()
                if key.startswith(f"{stage}/")
            }
            tables = [_by_type(logged, "validation" if stage == "val" else "last training step"), _by_position(logged)]
            lines = [line for table in tables if table for line in ["", *table]]
            ending = [why_it_ended(trainer), *self._memory(trainer, pl_module), *self._files(trainer)]
            print_text("\n".join([*lines, "", *ending]))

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


def why_it_ended(trainer: Trainer) -> str:
    """One sentence, for a fit that has ended without an error."""
    if reason := _early_stop(trainer):
        return f"Early stopping ended the run at step {trainer.global_step}. {reason}"
    if reached_max_steps(trainer):
        return f"The run reached max_steps={trainer.max_steps}."
    if trainer.should_stop:
        return f"A callback or max_time ended the run at step {trainer.global_step}."
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch:
        return f"The run reached max_epochs={trainer.max_epochs}, at step {trainer.global_step}."
    return f"The run had no training batches after step {trainer.global_step}."


def _early_stop(trainer: Trainer) -> str | None:
    """EarlyStopping's own words. It keeps them from an earlier run too, so its patience is looked at again."""
    for stopper in trainer.early_stopping_callbacks if trainer.should_stop else ():
        goes_on = stopper.stopping_reason.name == "PATIENCE_EXHAUSTED" and stopper.wait_count < stopper.patience
        if stopper.stopping_reason_message and not goes_on:
            return stopper.stopping_reason_message.removesuffix(" Signaling Trainer to stop.")
    return None


def _is_right_reason(trainer: Trainer, line: logging.LogRecord) -> bool:
    return not (
        str(line.msg).startswith("`Trainer.fit` stopped") and trainer.should_stop and not reached_max_steps(trainer)
    )


def _by_type(logged: dict[str, Any], title: str) -> list[str]:
    parts = [key.removeprefix("accuracy") for key in logged if key.partition("/")[0] == "accuracy"]
    rows = [
        [_label(part[1:]), *(_number(logged.get(name + part)) for name in _COLUMNS)]
        for part in sorted(parts, key=lambda part: part == "")
    ]
    return _table([title, *_COLUMNS.values()], rows)


def _by_position(logged: dict[str, Any]) -> list[str]:
    """A row for each range of positions, and a column for each metric that is split so."""
    columns: dict[str, dict[str, Any]] = {}
    for key, value in logged.items():
        if (found := _BY_POSITION.fullmatch(key)) and f"accuracy/{key.partition('/')[2]}" not in logged:  # not a type
            name = f"{found['name'].removesuffix('_by_position')}/{found['before']}".rstrip("/") + found["after"]
            columns.setdefault(name, {})[found["range"]] = value
    ranges = sorted(
        {part for column in columns.values() for part in column}, key=lambda part: int(re.split("[-+]", part)[0])
    )
    rows = [[part, *(_number(column.get(part)) for column in columns.values())] for part in ranges]
    return _table(["positions", *map(_label, columns)], rows)


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    return [
        row[0].ljust(first)
        + "".join(cell.rjust(max(12, width + 2)) for cell, width in zip(row[1:], widths, strict=True))
        for row in ([header, *rows] if rows else [])
    ]


def _number(value: Any) -> str:
    return "-" if value is None else f"{float(value):.3f}"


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
