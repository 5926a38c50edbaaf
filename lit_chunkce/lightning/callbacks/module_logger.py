"""The metrics that ``ChunkedLMModule`` logs."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lit_chunkce.lightning.callbacks.metrics_logger import Entry, MetricsLogger, loader_suffix, split_kinds
from lit_chunkce.lightning.callbacks.position import ends_optimizer_step, spans_ranks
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
        self._extra_losses: dict[tuple[str, int], dict[str, Tensor]] = {}  # the same, by stage and dataloader

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._objective = None

    def join(self, exchange: Exchange) -> None:
        super().join(exchange)
        module, objective, self._objective = exchange.trainer.lightning_module, self._objective, None
        calls = torch.full((1,), float(objective is not None), device=module.device)  # a rank without a loss adds too
        terms = torch.cat([calls.new_zeros(2) if objective is None else objective, calls])
        exchange.add_floats(terms, lambda totals: self._log_loss(module, totals) if totals[2] else None)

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

    def _update(self, stage: str, loader: int, module: Any, outputs: Any, batch: Any, rows: int | None = None) -> None:
        super()._update(stage, loader, module, outputs, batch, rows)
        sums = self._extra_losses.setdefault((stage, loader), {})
        for call in step_record(module).calls:
            for name, loss in call.extra_losses.items():
                sums[name] = sums.get(name, 0) + _terms(loss, call.total_weight)

    def _hand_over(self, exchange: Exchange, stage: str, loaders: int) -> Exchange:
        module = exchange.trainer.lightning_module
        local = {
            f"{stage}/{name}{loader_suffix(loader, loaders)}": terms
            for loader in range(loaders)
            for name, terms in self._extra_losses.pop((stage, loader), {}).items()
        }

        def log(key: str, totals: Tensor) -> None:
            if key.split("/")[1] in {"loss", *(entry.name for entry in self._entries(stage, module))}:
                raise ValueError(f"An extra loss would be logged as {key!r}, as a metric is. Give it another name.")
            self._log(module, key, (totals[0] / totals[1].clamp(min=1e-30)).float(), prog_bar=False)

        def gather(count: Tensor) -> None:
            ranks: list[Any] = [None] * dist.get_world_size()
            if count:
                dist.all_gather_object(ranks, {key: terms.tolist() for key, terms in local.items()})
                for key in sorted({key for rank in ranks for key in rank}):
                    log(key, torch.tensor([rank[key] for rank in ranks if key in rank]).sum(0))

        if spans_ranks(exchange.trainer):  # the ranks may have different names, so they first agree that there are any
            exchange.add(torch.full((1,), len(local), device=module.device), gather)
        else:
            for key, terms in local.items():
                exchange.add_floats(terms, functools.partial(log, key))
        return super()._hand_over(exchange, stage, loaders)

    def _note_objective(self, module: Any, outputs: Any, is_due: bool) -> None:
        if step_record(module).logged is None:
            return
        for loss, weight in _losses(module, outputs):
            terms = _terms(loss, weight)
            self._objective = terms if self._objective is None else self._objective + terms
        if not is_due and self._objective is not None and ends_optimizer_step(module.trainer):
            # For callbacks that watch it. The value stays on the device.
            self._log_loss(module, mean_over_ranks(self._objective, module.trainer))
            self._objective = None

    def _log_loss(self, module: Any, totals: Tensor) -> None:
        loss = (totals[0] / totals[1].clamp(min=1e-30)).float()
        self._log(module, "train/loss", loss, prog_bar=loss.is_cpu)


def _terms(loss: Tensor, weight: Tensor | None) -> Tensor:
    weight = loss.new_ones(()) if weight is None else weight
    return torch.stack([loss.detach().float().reshape(()) * weight, weight.float()])


def _losses(module: Any, outputs: Any) -> list[tuple[Tensor, Tensor | None]]:
    """The batch's losses, each with its weight. A manual step need not return one, so then each call's counts."""
    record = step_record(module)
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return [(loss.float() * module.trainer.accumulate_grad_batches, record.weight(module.device))]
    if module.automatic_optimization:
        return []
    return [(call.loss, call.total_weight) for call in record.calls if call.loss.numel() == 1]
