"""The metrics that ``ChunkedLMModule`` logs."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_chunkce.lightning.callbacks.metrics_logger import Entry, MetricsLogger, split_kinds
from lit_chunkce.lightning.callbacks.position import ends_optimizer_step
from lit_chunkce.lightning.callbacks.publishing import Exchange
from lit_chunkce.lightning.global_mean import mean_over_ranks
from lit_chunkce.lightning.record import step_record
from lit_chunkce.metrics.accuracy import TokenAccuracy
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


class ModuleLogger(MetricsLogger):
    """Picks its metrics from what the module, the data module and the first batch offer, and logs ``train/loss``."""

    def __init__(self) -> None:
        super().__init__([])
        self._objective: Tensor | None = None  # (Σ loss · weight, Σ weight) over the optimizer step

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._objective = None

    def _entries(self, stage: str, module: Any) -> list[Entry]:
        data, logged = module.trainer.datamodule, step_record(module).logged
        if logged is None:
            return []
        types = logged.types or getattr(data, "types", None)
        token_bytes = getattr(data, "token_bytes", None) if logged.token_bytes is None else logged.token_bytes
        defaults = [
            (MeanLoss(), []),
            (Perplexity(), []),
            (TokenAccuracy(), []),
            (BitsPerByte(token_bytes), ["num_bytes"] if token_bytes is None else []),
            (WordPerplexity(), ["num_words"]),
            (CharacterPerplexity(), ["num_chars"]),
            (Divergence(), ["divergence"]),
        ]
        whole = {metric.log_name: Entry(metric.log_name, metric, frozenset(needs)) for metric, needs in defaults}
        whole |= {name: Entry(name, metric) for name, metric in logged.metrics if not split_kinds(metric)}
        split: dict[tuple[str, tuple[type, ...]], Entry] = {}
        for name, metric, needs in whole.values() if types else ():
            ids = set() if logged.types else {"type_ids"}  # the data module's types are an offer, not a demand
            split[name, (PerType,)] = Entry(name, PerType(metric, types or []), needs | ids)
        split |= {(name, kinds): Entry(name, own) for name, own in logged.metrics if (kinds := split_kinds(own))}
        if stage == "train":
            del whole["loss"]  # train/loss is the objective, with its smoothing and auxiliary losses
        return [*whole.values(), *split.values()]

    def _find_stats(self, stage: str, module: Any, outputs: Any, batch: Any) -> list[tuple[TokenStats, Any]]:
        record = step_record(module)
        return [] if record.logged is None else [(call.stats, call.batch) for call in record.calls]

    def _log_objective(self, module: Any, outputs: Any, exchange: Exchange | None) -> None:
        if step_record(module).logged is None:
            return
        for loss, weight in _losses(module, outputs):
            terms = torch.stack([loss.detach().float().reshape(()) * weight, weight.float()])
            self._objective = terms if self._objective is None else self._objective + terms
        if not ends_optimizer_step(module.trainer):
            return
        objective, self._objective = self._objective, None
        if exchange is not None:  # a rank without a loss must add to it too
            calls = torch.full((1,), float(objective is not None), device=module.device)
            terms = torch.cat([calls.new_zeros(2) if objective is None else objective, calls])
            exchange.add_floats(terms, lambda totals: self._log_loss(module, totals) if totals[2] else None)
        elif objective is not None:  # for callbacks that watch it; the value stays on the device
            self._log_loss(module, mean_over_ranks(objective, module.trainer))

    def _log_loss(self, module: Any, totals: Tensor) -> None:
        loss = (totals[0] / totals[1].clamp(min=1e-30)).float()
        self._log(module, "train/loss", loss, prog_bar=loss.is_cpu)


def _losses(module: Any, outputs: Any) -> list[tuple[Tensor, Tensor]]:
    """The batch's losses, each with its weight. A manual step need not return one, so then each call's counts."""
    record = step_record(module)
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return [(loss.float() * module.trainer.accumulate_grad_batches, record.weight(module.device))]
    if module.automatic_optimization:
        return []
    scalars = [call for call in record.calls if call.loss.numel() == 1]
    return [(call.loss, call.loss.new_ones(()) if call.total_weight is None else call.total_weight) for call in scalars]
