"""What ``lightning predict`` writes."""

import json
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from lit_chunkce.lightning.callbacks.summary import print_text
from lit_chunkce.lightning.run_folder import run_folder
from lit_chunkce.lightning.strategies import SequenceParallelStrategy
from lit_chunkce.ops.stats import TokenStats, present_fields


class WritePredictions(BasePredictionWriter):
    """A line of JSON for each row, with its scored tokens' statistics. Each rank with rows of its own has a file."""

    file: Path
    writes: bool

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder: Path = trainer.strategy.broadcast(run_folder(trainer))
        folder.mkdir(parents=True, exist_ok=True)
        size = trainer.strategy.size if isinstance(trainer.strategy, SequenceParallelStrategy) else 1
        self.file = folder / f"predictions{f'-rank{trainer.global_rank}' if trainer.world_size > size else ''}.jsonl"
        self.writes = trainer.global_rank % size == 0  # ranks that split a row have the same results
        if self.writes:
            self.file.write_text("")

    def write_on_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, prediction: Any, indices: Any, batch: Any, *_: int
    ) -> None:
        if not self.writes:
            return
        rows = [prediction]  # a subclass's own predict_step may return anything
        if isinstance(prediction, TokenStats):
            fields = present_fields(prediction.map(lambda tensor: tensor.cpu()))
            masks = fields.pop("mask")
            rows = [{name: field[row][mask] for name, field in fields.items()} for row, mask in enumerate(masks)]
            if types := getattr(trainer.datamodule, "types", None):  # type: ignore[attr-defined]
                for row, type_id in zip(rows, batch.get("type_ids", ()), strict=False):
                    row["type"] = types[type_id]
        with open(self.file, "a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=_as_json) + "\n" for row in rows)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.writes:
            print_text(f"Predictions: {self.file}")


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", str(value))
