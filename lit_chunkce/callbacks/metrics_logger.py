"""Feed and log the metrics from any LightningModule's steps."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import MetricCollection

from lit_chunkce.heads.labels import Alignment, as_mapping, batch_labels
from lit_chunkce.metrics.base import BATCH_FIELDS, TokenMetric
from lit_chunkce.metrics.per_type import PerType
from lit_chunkce.ops.functional import stats_from_logits
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.stats import TokenStats

Metrics = dict[str, TokenMetric] | list[TokenMetric] | TokenMetric
_IN_PROGRESS_BAR = ("train/accuracy", "val/loss", "val/accuracy")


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
            raise TypeError(f"metrics must be lit_chunkce metrics, got {type(metric).__name__}.")
        key = (name or metric.log_name or type(metric).__name__, isinstance(metric, PerType))
        if key in named:
            raise ValueError(f"Two metrics would be logged as {key[0]!r}. Give metrics as a dict, with your own names.")
        named[key] = metric
    return [(name, metric) for (name, _), metric in named.items()]


def ends_optimizer_step(trainer: Trainer) -> bool:
    loop = trainer.fit_loop.epoch_loop
    return loop._accumulated_batches_reached() or loop._num_ready_batches_reached()


def steps_done(trainer: Trainer) -> int:
    """The step that Lightning logs under. Unlike ``global_step``, it is the same all through a batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class MetricsLogger(Callback):
    """Logs ``<stage>/<name>`` and ``<stage>/<name>/<type>`` from the ``logits`` or ``stats`` that a step returns.

    Validation and test values cover the epoch. Training values cover the optimizer step that is logged.

    Args:
        metrics: A metric, a list or a dict of them, or a ``MetricCollection``. Each stage works on copies.
        causal: Whether the batch's ``labels`` are shifted before they meet the logits.
    """

    def __init__(self, metrics: Metrics, causal: bool = True) -> None:
        self.metrics, self.causal = named_metrics(metrics), causal
        self._running: dict[tuple[str, int], list[tuple[str, TokenMetric]]] = {}
        self._silent_stages: set[str] = set()
        self._first_step = 0

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._running.clear()
        if hasattr(pl_module, "_extra_stats"):
            pl_module._extra_stats = tuple({*pl_module._extra_stats, *self._extra_stats()})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = steps_done(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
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
            rows = _real_rows(trainer, batch_idx, dataloader_idx)
            self._update("val", dataloader_idx, pl_module, outputs, batch, rows)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._update("test", dataloader_idx, pl_module, outputs, batch, _real_rows(trainer, batch_idx, dataloader_idx))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_stage("val", pl_module, len(trainer.num_val_batches))

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_stage("test", pl_module, len(trainer.num_test_batches))

    def _metrics_for(
        self, stage: str, module: Any, stats: TokenStats, batch: Mapping[str, Any]
    ) -> list[tuple[str, TokenMetric]]:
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
        found = [(scored.stats, scored.batch) for scored in getattr(module, "_scored", None) or ()]
        if not found and stage not in self._silent_stages:
            self._silent_stages.add(stage)
            rank_zero_warn(f"MetricsLogger logs nothing under {stage}/: the step returns no 'logits' or 'stats'.")
        return found

    def _stats_of(self, logits: Any, batch: Mapping[str, Any]) -> TokenStats:
        first = self.metrics[0][1]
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
            if (stage, loader) not in self._running:
                chosen = self._metrics_for(stage, module, stats, fields)
                self._running[stage, loader] = [(name, _fresh(metric, module)) for name, metric in chosen]
            if rows is not None and stats.mask.ndim > 1 and stats.mask.shape[0] == rows + 1:
                stats = stats.map(torch.clone)
                stats.mask[rows:] = False
            given = {name: fields[name] for name in BATCH_FIELDS if fields.get(name) is not None}
            for _, metric in self._running[stage, loader]:
                metric.update(stats, **given)

    def _log_stage(self, stage: str, module: LightningModule, loaders: int) -> None:
        for loader in range(loaders):
            suffix = f"/dataloader_idx_{loader}" if loaders > 1 else ""
            for name, metric in self._running.pop((stage, loader), ()):
                result = metric.compute()
                by_type = isinstance(result, dict)
                for part, value in result.items() if by_type else [("", result)]:
                    key = f"{stage}/{name}/{part}" if by_type else f"{stage}/{name}"
                    # NaN means that no token counted, but a NaN loss must show.
                    if not math.isnan(value) or (name == "loss" and not by_type):
                        self._log(module, key + suffix, value, prog_bar=key in _IN_PROGRESS_BAR)

    def _log(self, module: LightningModule, key: str, value: Tensor, prog_bar: bool) -> None:
        # Every rank has the same value. Lightning warns unless an epoch's value is synced, and "max" cannot round it.
        on_step = key.startswith("train/")
        module.log(
            key, value.float(), prog_bar=prog_bar, on_step=on_step, on_epoch=not on_step, sync_dist=not on_step,
            reduce_fx="max", batch_size=1, add_dataloader_idx=False,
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


def _real_rows(trainer: Trainer, batch_index: int, loader_index: int) -> int | None:
    """The rows before a DistributedSampler's repeat of a sample, which evens out the ranks. None if there is none."""
    loop: Any = trainer._evaluation_loop
    loader = loop._combined_loader.flattened[loader_index]
    sampler: Any = getattr(loader, "sampler", None)
    size: int | None = getattr(loader, "batch_size", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last or not size:
        return None
    dataset: Any = sampler.dataset
    last = len(sampler) - 1
    repeats = last * sampler.num_replicas + sampler.rank >= len(dataset)
    return last % size if repeats and batch_index == last // size else None
