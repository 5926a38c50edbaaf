"""Feed and log the metrics from any LightningModule's steps."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torchmetrics import MetricCollection

from lit_chunkce.callbacks.position import ends_optimizer_step, spans_ranks, steps_done
from lit_chunkce.callbacks.sampler_padding import real_rows, without_repeat
from lit_chunkce.heads.labels import Alignment, as_mapping, batch_labels, warn_of_unread_labels
from lit_chunkce.metrics.base import BATCH_FIELDS, TokenMetric
from lit_chunkce.metrics.per_type import PerType
from lit_chunkce.ops.functional import stats_from_logits
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.stats import TokenStats
from lit_chunkce.training.record import step_record

Metrics = dict[str, TokenMetric] | list[TokenMetric] | TokenMetric
_INPUTS = ("stats", "divergence", *BATCH_FIELDS)
_IN_PROGRESS_BAR = ("train/loss", "train/accuracy", "val/loss", "val/accuracy")


def named_metrics(metrics: Metrics | MetricCollection) -> list[tuple[str, TokenMetric]]:
    """A per-type metric may share its name with a plain one, since its keys are <name>/<type>."""
    given: Iterable[tuple[Any, Any]]
    if isinstance(metrics, (Mapping, MetricCollection)):
        given = metrics.items()
    else:
        given = [(None, metric) for metric in (metrics if isinstance(metrics, Iterable) else [metrics])]
    named: dict[tuple[str, bool], TokenMetric] = {}
    for name, metric in given:
        if not isinstance(metric, TokenMetric):
            found = f"the class {metric.__name__}" if isinstance(metric, type) else type(metric)
            raise TypeError(f"metrics must be instances of lit_chunkce metrics, got {found}.")
        key = (name or metric.log_name or type(metric).__name__, isinstance(metric, PerType))
        if key in named:
            raise ValueError(f"Two metrics would be logged as {key[0]!r}. Give metrics as a dict, with your own names.")
        named[key] = metric
    return [(name, metric) for (name, _), metric in named.items()]


class MetricsLogger(Callback):
    """Logs ``<stage>/<name>`` and ``<stage>/<name>/<type>`` from the ``logits`` or ``stats`` that a step returns.

    Validation and test values cover the epoch. Training values cover the optimizer step that is logged.

    Args:
        metrics: A metric, a list or a dict of them, or a ``MetricCollection``. Each stage works on copies.
        causal: Whether the batch's ``labels`` are shifted before they meet the logits.
    """

    def __init__(self, metrics: Metrics, causal: bool = True) -> None:
        self.metrics, self.causal = named_metrics(metrics), causal
        self._running: dict[tuple[str, int], tuple[set[str], list[tuple[str, TokenMetric]]]] = {}
        self._silent_stages: set[str] = set()
        self._first_step = 0
        self._train_keys: set[str] = set()

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._running.clear()
        record = step_record(pl_module)
        record.extra_stats = tuple({*record.extra_stats, *self._extra_stats()})

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        rank_zero_warn("MetricsLogger needs a Trainer. Under Fabric, call metric.update(out.stats) in your loop.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = steps_done(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._withdraw_train_keys(trainer)
        step = steps_done(trainer)
        batches_left = trainer.num_training_batches - batch_idx
        is_last = step + 1 == trainer.max_steps or batches_left <= trainer.accumulate_grad_batches
        if trainer._logger_connector.should_update_logs or is_last or step == self._first_step:
            self._update("train", 0, pl_module, outputs, batch)
            if ends_optimizer_step(trainer):
                self._log_stage("train", pl_module, loaders=1)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            rows = real_rows(trainer, batch_idx, dataloader_idx)
            self._update("val", dataloader_idx, pl_module, outputs, batch, rows)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._update("test", dataloader_idx, pl_module, outputs, batch, real_rows(trainer, batch_idx, dataloader_idx))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_stage("val", pl_module, len(trainer.num_val_batches))

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_stage("test", pl_module, len(trainer.num_test_batches))

    def _metrics_for(self, stage: str, module: Any, offered: set[str]) -> list[tuple[str, TokenMetric]]:
        """``offered`` names those of ``_INPUTS`` that a first batch had."""
        return self.metrics

    def _extra_stats(self) -> tuple[str, ...]:
        return tuple({name for _, metric in self.metrics for name in metric.extra_stats})

    def _find_stats(self, stage: str, module: Any, outputs: Any, batch: Any) -> list[tuple[TokenStats, Any]]:
        """The step's statistics, each with its batch."""
        stats, logits = _part(outputs, "stats"), _part(outputs, "logits")
        if isinstance(outputs, TokenStats) or isinstance(stats, TokenStats):
            return [(outputs if stats is None else stats, batch)]
        first = outputs[0] if isinstance(outputs, list) and outputs else outputs
        if logits is None and isinstance(first, Tensor) and first.ndim >= 2:
            logits = outputs
        if logits is not None and self.metrics:
            return [(self._stats_of(logits, as_mapping(batch)), batch)]
        found = [(call.stats, call.batch) for call in step_record(module).calls]
        if not found and stage not in self._silent_stages:
            self._silent_stages.add(stage)
            rank_zero_warn(f"MetricsLogger logs nothing under {stage}/: the step returns no 'logits' or 'stats'.")
        return found

    def _stats_of(self, logits: Any, batch: Mapping[str, Any]) -> TokenStats:
        first = self.metrics[0][1]
        warn_of_unread_labels(batch)
        labels, needs_shift = batch_labels(batch, self.causal, first.ignore_index)
        alignment = Alignment(needs_shift)
        if needs_shift and isinstance(logits, Tensor) and logits.shape[:-1] == labels[..., 1:].shape:
            alignment.prefix = -1  # the step has dropped the last position already
        options = LossOptions(ignore_index=first.ignore_index, extra_stats=self._extra_stats())
        targets = alignment.to_hidden(labels.long(), first.ignore_index)
        return alignment.stats_to_labels(
            stats_from_logits(logits, targets, options, first.vocab_group), first.ignore_index
        )

    def _update(self, stage: str, loader: int, module: Any, outputs: Any, batch: Any, rows: int | None = None) -> None:
        for stats, source in self._find_stats(stage, module, outputs, batch):
            fields = source if isinstance(source, Mapping) else {}
            given = {name: fields[name] for name in BATCH_FIELDS if fields.get(name) is not None}
            if (stage, loader) not in self._running:
                offered = {"stats", *given, *(() if stats.divergence is None else ("divergence",))}
                chosen = self._metrics_for(stage, module, offered)
                self._running[stage, loader] = offered, [(name, _fresh(metric, module)) for name, metric in chosen]
            for _, metric in self._running[stage, loader][1]:
                metric.update(stats if rows is None else without_repeat(stats, rows), **given)

    def _log_stage(self, stage: str, module: LightningModule, loaders: int) -> None:
        for loader in range(loaders):
            suffix = f"/dataloader_idx_{loader}" if loaders > 1 else ""
            for name, metric in self._agreed_metrics(stage, loader, module):
                with metric.sync_context(process_group=metric.process_group, should_sync=spans_ranks(module.trainer)):
                    sums = metric.sums.cpu()
                for part, value in metric._counted_values(sums).items():
                    key = f"{stage}/{name}/{part}" if part else f"{stage}/{name}"
                    self._log(module, key + suffix, value, prog_bar=key in _IN_PROGRESS_BAR)

    def _agreed_metrics(self, stage: str, loader: int, module: LightningModule) -> list[tuple[str, TokenMetric]]:
        """Every rank must sync the same metrics, even one that had no batch, or a batch without some field."""
        offered, running = self._running.pop((stage, loader), (set(), []))
        if not spans_ranks(module.trainer):
            return running
        flags = torch.tensor([int(name in offered) for name in _INPUTS], device=module.device)
        dist.all_reduce(flags)
        anywhere = {name for name, count in zip(_INPUTS, flags.tolist(), strict=True) if count}
        mine = {(name, type(metric)): metric for name, metric in running}
        return [
            (name, mine[name, type(metric)] if (name, type(metric)) in mine else _fresh(metric, module))
            for name, metric in (self._metrics_for(stage, module, anywhere) if anywhere else [])
        ]

    def _withdraw_train_keys(self, trainer: Trainer) -> None:
        """Lightning writes a key's last value again at every logged step, even when that type had no tokens in it."""
        results = trainer._results
        while results is not None and self._train_keys:
            results.pop(f"on_train_batch_end.{self._train_keys.pop()}", None)

    def _log(self, module: LightningModule, key: str, value: Tensor, prog_bar: bool) -> None:
        # Every rank has the same value. Lightning warns unless an epoch's value is synced, and "max" cannot round it.
        on_step = key.startswith("train/")
        if on_step:
            self._train_keys.add(key)
        module.log(
            key, value.float().to(module.device), prog_bar=prog_bar, on_step=on_step, on_epoch=not on_step,
            sync_dist=not on_step, reduce_fx="max", batch_size=1, add_dataloader_idx=False,
        )  # fmt: skip


def _part(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def _fresh(metric: TokenMetric, module: LightningModule) -> TokenMetric:
    """An empty copy that sums over the data-parallel ranks only."""
    copy = metric.clone().to(module.device)
    copy.reset()
    mesh = getattr(module.trainer.strategy, "_device_mesh", None)
    if copy.process_group is None and mesh is not None and "data_parallel" in (mesh.mesh_dim_names or ()):
        copy.process_group = mesh["data_parallel"].get_group()
    return copy
