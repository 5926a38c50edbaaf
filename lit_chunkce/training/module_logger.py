"""The metrics that ``ChunkedLMModule`` logs."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_chunkce.callbacks.metrics_logger import MetricsLogger
from lit_chunkce.callbacks.position import ends_optimizer_step
from lit_chunkce.metrics.accuracy import TokenAccuracy
from lit_chunkce.metrics.base import TokenMetric
from lit_chunkce.metrics.likelihood import (
    BitsPerByte,
    CharacterPerplexity,
    Divergence,
    MeanLoss,
    Perplexity,
    WordPerplexity,
)
from lit_chunkce.metrics.per_type import PerType
from lit_chunkce.ops.stats import TokenStats
from lit_chunkce.training.global_mean import mean_over_ranks
from lit_chunkce.training.record import step_record


class ModuleLogger(MetricsLogger):
    """Picks its metrics from what the module, the data module and the first batch offer."""

    def __init__(self) -> None:
        super().__init__([])
        self._objective: Tensor | None = None  # (Σ loss · weight, Σ weight) over the optimizer step

    def _metrics_for(self, stage: str, module: Any, offered: set[str]) -> list[tuple[str, TokenMetric]]:
        data, logged = module.trainer.datamodule, step_record(module).logged
        assert logged is not None
        types = logged.types or getattr(data, "types", None)
        token_bytes = getattr(data, "token_bytes", None) if logged.token_bytes is None else logged.token_bytes
        defaults: list[TokenMetric] = [MeanLoss(), Perplexity(), TokenAccuracy()]
        if token_bytes is not None or "num_bytes" in offered:
            defaults.append(BitsPerByte(token_bytes))
        defaults += [kind() for kind in (WordPerplexity, CharacterPerplexity) if kind._unit in offered]
        if "divergence" in offered:
            defaults.append(Divergence())

        whole = {metric.log_name: metric for metric in defaults}
        whole |= {name: metric for name, metric in logged.metrics if not isinstance(metric, PerType)}
        split: dict[str, TokenMetric] = {}
        if types and ("type_ids" in offered or logged.types):
            split = {name: PerType(metric, types) for name, metric in whole.items()}
        split |= {name: metric for name, metric in logged.metrics if isinstance(metric, PerType)}
        if stage == "train":
            del whole["loss"]  # train/loss is the objective, with its smoothing and auxiliary losses
        return [*whole.items(), *split.items()]

    def _find_stats(self, stage: str, module: Any, outputs: Any, batch: Any) -> list[tuple[TokenStats, Any]]:
        record = step_record(module)
        return [] if record.logged is None else [(call.stats, call.batch) for call in record.calls]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._objective = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        record = step_record(pl_module)
        if record.logged is None:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:
            weight = record.weight(pl_module.device).float()
            undivided = loss.detach().float().reshape(()) * trainer.accumulate_grad_batches
            terms = torch.stack([undivided * weight, weight])
            self._objective = terms if self._objective is None else self._objective + terms
        if ends_optimizer_step(trainer) and self._objective is not None:
            total, weight = mean_over_ranks(self._objective, trainer)
            self._objective = None
            self._log(pl_module, "train/loss", total / weight.clamp(min=1e-30), prog_bar=True)
