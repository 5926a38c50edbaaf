"""Feed and log the metrics from any LightningModule's steps.

Each stage and dataloader has copies of the metrics, which its batches update on the device. When a value is due, all
their sums go into one ``Exchange``, and the copies are reset.
"""

import functools
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torchmetrics import MetricCollection

from lit_chunkce._compat.lightning_logs import print_keys_as_text, restore_printing, withdraw_step_keys
from lit_chunkce.batch import Batch, as_fields, metric_fields, read_batch
from lit_chunkce.head.labels import Alignment
from lit_chunkce.lightning.callbacks.position import ends_optimizer_step, steps_done
from lit_chunkce.lightning.callbacks.publishing import (
    Checksum,
    Exchange,
    SharesExchange,
    checksum_of,
    is_logged,
    log_epoch,
    log_step,
)
from lit_chunkce.lightning.callbacks.sampler_padding import real_rows, without_repeat
from lit_chunkce.lightning.record import step_record
from lit_chunkce.metrics.base import TokenMetric, ignored_label
from lit_chunkce.metrics.per_type import PerType
from lit_chunkce.metrics.split import splits_of
from lit_chunkce.ops.functional import stats_from_logits
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.stats import TokenStats

Metrics = dict[str, TokenMetric] | list[TokenMetric] | TokenMetric
_IN_PROGRESS_BAR = ("train/loss", "train/accuracy", "val/loss", "val/accuracy")


class Entry(NamedTuple):
    """A metric to log. It is left out unless the first batch has the fields or statistics that it ``needs``."""

    name: str
    metric: TokenMetric
    needs: frozenset[str] = frozenset()


@dataclass
class _Running:
    """The copies of one stage and dataloader. All ranks have the same ones, whatever their batches held."""

    entries: list[Entry]
    fed: list[TokenMetric] | None = None  # None until a batch has come
    checksum: Checksum = 0  # of the tokens that they were fed


def split_kinds(metric: TokenMetric) -> tuple[type, ...]:
    return tuple(PerType if isinstance(split, PerType) else type(split) for split in splits_of(metric))


def named_metrics(metrics: Metrics | MetricCollection) -> list[tuple[str, TokenMetric]]:
    """A split metric may share its name with a plain one, since its keys are <name>/<part>."""
    given: Iterable[tuple[Any, Any]]
    if isinstance(metrics, (Mapping, MetricCollection)):
        given = metrics.items()
    else:
        given = [(None, metric) for metric in (metrics if isinstance(metrics, Iterable) else [metrics])]
    named: dict[tuple[str, tuple[type, ...]], TokenMetric] = {}
    for name, metric in given:
        if not isinstance(metric, TokenMetric):
            found = f"the class {metric.__name__}" if isinstance(metric, type) else type(metric)
            raise TypeError(f"metrics must be instances of lit_chunkce metrics, got {found}.")
        key = (name or metric.log_name or type(metric).__name__, split_kinds(metric))
        if key in named:
            raise ValueError(f"Two metrics would be logged as {key[0]!r}. Give metrics as a dict, with your own names.")
        named[key] = metric
    return [(name, metric) for (name, _), metric in named.items()]


class MetricsLogger(SharesExchange, Callback):
    """Logs ``<stage>/<name>`` and ``<stage>/<name>/<part>`` from the ``logits`` or ``stats`` that a step returns.

    Validation and test values cover the epoch. Training values cover the optimizer step that is logged.

    Args:
        metrics: A metric, a list or a dict of them, or a ``MetricCollection``. Each stage works on copies.
        causal: Whether the batch's ``labels`` are shifted before they meet the logits, [..., sequence, vocab].

    Example:
        >>> from lit_chunkce import Perplexity, TokenAccuracy
        >>> callbacks = [MetricsLogger([Perplexity(), TokenAccuracy(top_k=5)])]  # for Trainer(callbacks=callbacks)
    """

    _checked_stages: Set[str] = frozenset()

    def __init__(self, metrics: Metrics, causal: bool = True) -> None:
        self.metrics, self.causal = named_metrics(metrics), causal
        self._running: dict[tuple[str, int], _Running] = {}
        self._silent_stages: set[str] = set()
        self._first_step: int | None = None
        self._train_keys: set[str] = set()

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._running.clear()
        record = step_record(pl_module)
        record.extra_stats = tuple({*record.extra_stats, *self._extra_stats()})

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._running.clear()
        restore_printing(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(trainer, Trainer):
            self.teardown(trainer, pl_module, "")

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        rank_zero_warn("MetricsLogger needs a Trainer. Under Fabric, call metric.update(out.stats) in your loop.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        withdraw_step_keys(trainer, self._train_keys)  # a type may have no tokens in the next logged step
        self._train_keys.clear()
        if self._first_step is None:
            self._first_step = steps_done(trainer)
        is_due = is_logged(trainer, batch_idx, self._first_step)
        if is_due:
            self._update("train", 0, pl_module, outputs, batch)
        self._note_objective(pl_module, outputs, is_due)
        if is_due and ends_optimizer_step(trainer):
            self.publish(trainer)

    def join(self, exchange: Exchange) -> None:
        self._hand_over(exchange, "train", loaders=1)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            rows = real_rows(trainer.val_dataloaders, dataloader_idx, batch_idx)
            self._update("val", dataloader_idx, pl_module, outputs, batch, rows)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        rows = real_rows(trainer.test_dataloaders, dataloader_idx, batch_idx)
        self._update("test", dataloader_idx, pl_module, outputs, batch, rows)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._hand_over(Exchange(trainer), "val", len(trainer.num_val_batches)).run()

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._hand_over(Exchange(trainer), "test", len(trainer.num_test_batches)).run()

    def _entries(self, stage: str, module: Any) -> list[Entry]:
        return [Entry(name, metric) for name, metric in self.metrics]

    def _note_objective(self, module: Any, outputs: Any, is_due: bool) -> None:
        """Called after each training batch. ``is_due`` says whether its step is logged."""

    def _extra_stats(self) -> tuple[str, ...]:
        return tuple({name for _, metric in self.metrics for name in metric.extra_stats})

    def _find_stats(self, stage: str, module: Any, outputs: Any, batch: Any) -> list[tuple[TokenStats, Any]]:
        """The step's statistics, each with its batch."""
        stats, logits = _part(outputs, "stats"), _part(outputs, "logits")
        if isinstance(outputs, TokenStats) or isinstance(stats, TokenStats):
            return [(outputs if stats is None else stats, _fields_of(batch))]
        first = outputs[0] if isinstance(outputs, list) and outputs else outputs
        if logits is None and isinstance(first, Tensor) and first.ndim >= 2:
            logits = outputs
        if logits is not None and self.metrics:
            read = self._read(stage, batch)
            return [(self._stats_of(logits, read), read)]
        found = [(call.stats, call.batch) for call in step_record(module).calls]
        if not found and stage not in self._silent_stages:
            self._silent_stages.add(stage)
            rank_zero_warn(f"MetricsLogger logs nothing under {stage}/: the step returns no 'logits' or 'stats'.")
        return found

    def _read(self, stage: str, batch: Any) -> Batch:
        """Reading the labels waits for the device, so only each stage's first batch is checked there."""
        is_first, self._checked_stages = stage not in self._checked_stages, {*self._checked_stages, stage}
        if isinstance(batch, (tuple, list)) and len(batch) == 3 and self._splits_by_type():
            batch = as_fields(batch, per_token_types=True)
        ignore_index = ignored_label(self.metrics[0][1])
        return read_batch(
            batch, causal=self.causal, ignore_index=ignore_index, needs_documents=False, may_wait=is_first
        )

    def _splits_by_type(self) -> bool:
        return any(PerType in split_kinds(metric) for _, metric in self.metrics)

    def _stats_of(self, logits: Any, batch: Batch) -> TokenStats:
        first, labels, needs_shift, ignore_index = (
            self.metrics[0][1],
            batch.labels,
            batch.needs_shift,
            batch.ignore_index,
        )
        alignment = Alignment(needs_shift)
        if needs_shift and isinstance(logits, Tensor) and logits.shape[:-1] == labels[..., 1:].shape:
            alignment.prefix = -1  # the step has dropped the last position already
        options = LossOptions(ignore_index=ignore_index, extra_stats=self._extra_stats())
        targets = alignment.to_hidden(labels.long(), ignore_index)
        return alignment.stats_to_labels(stats_from_logits(logits, targets, options, first.vocab_group), ignore_index)

    def _running_for(self, stage: str, loader: int, module: LightningModule) -> _Running:
        if (stage, loader) not in self._running:
            entries = self._entries(stage, module)
            self._running[stage, loader] = _Running([e._replace(metric=_fresh(e.metric, module)) for e in entries])
        return self._running[stage, loader]

    def _update(self, stage: str, loader: int, module: Any, outputs: Any, batch: Any, rows: int | None = None) -> None:
        for stats, source in self._find_stats(stage, module, outputs, batch):
            given = metric_fields(source, stats.mask)
            running = self._running_for(stage, loader, module)
            if running.fed is None:
                offered = {*given, *(() if stats.divergence is None else ("divergence",))}
                running.fed = [entry.metric for entry in running.entries if entry.needs <= offered]
            counted = stats if rows is None else without_repeat(stats, rows, given.get("position_ids"))
            inputs = (source.fields if isinstance(source, Batch) else source).get("input_ids")
            running.checksum = checksum_of(module.trainer, running.checksum, [inputs, stats.labels, given])
            for metric in running.fed:
                metric.update(counted, **given)

    def _hand_over(self, exchange: Exchange, stage: str, loaders: int) -> Exchange:
        """Hand over the stage's sums, to be logged when the exchange runs, and start again."""
        module = exchange.trainer.lightning_module
        fed: dict[int, Tensor] = {}  # for each dataloader, how many ranks had a batch

        def log(loader: int, entry: Entry, sums: Tensor) -> None:
            for part, value in entry.metric._counted_values(sums).items() if fed[loader] else ():
                key = f"{stage}/{entry.name}/{part}" if part else f"{stage}/{entry.name}"
                self._log(module, key + loader_suffix(loader, loaders), value.float(), prog_bar=key in _IN_PROGRESS_BAR)

        for loader in range(loaders):
            running = self._running_for(stage, loader, module)
            had_batch = torch.full((1,), int(running.fed is not None), device=module.device)
            exchange.add(had_batch, functools.partial(fed.__setitem__, loader))
            for entry in running.entries:
                receive = functools.partial(log, loader, entry)
                exchange.add(entry.metric.sums, receive, entry.metric.process_group, running.checksum)
                entry.metric.reset()
            running.fed, running.checksum = None, 0
        return exchange

    def _log(self, module: LightningModule, key: str, value: Tensor, prog_bar: bool) -> None:
        if key.startswith("train/"):
            self._train_keys.add(key)
            log_step(module, key, value, prog_bar)
            return
        if "[" in key or ":" in key:
            print_keys_as_text(module.trainer)
        log_epoch(module, key, value, prog_bar)


def loader_suffix(loader: int, loaders: int) -> str:
    return f"/dataloader_idx_{loader}" if loaders > 1 else ""


def _part(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def _fresh(metric: TokenMetric, module: LightningModule) -> TokenMetric:
    copy = metric.clone().to(module.device)
    copy.reset()
    return copy


def _fields_of(batch: Any) -> Mapping[str, Any]:
    """A step that returns its statistics may have a batch of any form."""
    is_triple = isinstance(batch, (tuple, list)) and len(batch) == 3 and isinstance(batch[2], Tensor)
    return batch if isinstance(batch, Mapping) else {"type_ids": batch[2]} if is_triple else {}
