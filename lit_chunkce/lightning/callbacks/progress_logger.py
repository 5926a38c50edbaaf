"""What shows whether a long run is healthy: its learning rate, gradient norm, tokens, speed and MFU."""

import math
import time
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lit_chunkce._compat.lightning_logs import withdraw_step_keys
from lit_chunkce._validation import check_number
from lit_chunkce.batch import read_batch
from lit_chunkce.lightning.callbacks.position import ends_optimizer_step, spans_ranks, steps_done
from lit_chunkce.lightning.callbacks.publishing import (
    Checksum,
    Exchange,
    SharesExchange,
    checksum_of,
    data_parallel_group,
    is_logged,
    log_step,
    without_module,
)
from lit_chunkce.lightning.clipping import gradient_norm
from lit_chunkce.lightning.flops import ModelFlops, peak_flops
from lit_chunkce.lightning.record import step_record


class ProgressLogger(LearningRateMonitor, SharesExchange):
    """Logs ``train/grad_norm``, ``train/tokens_seen``, ``train/tokens_per_second`` and ``train/mfu``, for any module.

    It is also Lightning's ``LearningRateMonitor``, so the rates are logged under that callback's keys. The norm is
    taken before clipping, over all optimizers. Tokens are the batches' input positions on all ranks, without those
    that an ``attention_mask`` hides; their count is saved in checkpoints. The speed leaves validation out.
    MFU is the FLOPs that the model needs, with attention counted by document, as a share of the devices' peak. A
    module's ``flops_per_batch`` takes the place of that count.

    Args:
        peak_flops: One device's peak FLOPs a second. By default Lightning's figure; without one there is no MFU.

    Example:
        >>> callbacks = [ProgressLogger()]  # for Trainer(callbacks=callbacks)
    """

    peak_flops: float | None = None
    _checksum: Checksum = 0  # of the batches since the last logged step
    _flops_checksum: Checksum = 0  # of what the model ran on, which a step may have cut from them

    def __init__(self, peak_flops: float | None = None) -> None:
        super().__init__(logging_interval="step")
        if peak_flops is not None:
            check_number("peak_flops", peak_flops, low=1)
        self.peak_flops = peak_flops
        self._peak: float | None = None  # of all devices, while MFU is logged
        self._model_flops: ModelFlops | None = None
        self._flops: Tensor | float = 0.0  # on this rank, since the last logged step
        self._cannot_count = False
        self.tokens_seen = 0  # on all ranks, up to the last logged step
        self._unlogged: Tensor | int = 0  # on this rank, in the steps since then
        self._in_step: Tensor | int = 0  # kept apart, since a resumed run starts an unfinished step again
        self._ranks = 1
        self._norms: dict[int, Tensor] = {}  # by the id of each optimizer that has stepped in this batch
        self._first_step: int | None = None
        self._batch_index = 0
        self._since = self._paused_at = 0.0
        self._keys: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return without_module(self)

    def state_dict(self) -> dict[str, Any]:
        # No collective, since a rank may be saving alone. The other ranks are taken to have seen as much as this one.
        return {"tokens_seen": self.tokens_seen + int(self._unlogged) * self._ranks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.tokens_seen, self._unlogged = state_dict["tokens_seen"], 0

    def on_train_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.loggers:  # LearningRateMonitor refuses to run without one
            super().on_train_start(trainer, *args, **kwargs)
        self._ranks = dist.get_world_size(data_parallel_group(trainer)) if spans_ranks(trainer) else 1
        peak = self.peak_flops or peak_flops(trainer)
        self._peak, self._model_flops, self._flops = peak and peak * trainer.world_size, None, 0.0
        self._cannot_count = False
        self._first_step, self._since, self._in_step = None, time.perf_counter(), 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.loggers:
            super().on_train_batch_start(cast(Trainer, _OnTheHost(trainer)), pl_module, batch, batch_idx)
        if self._first_step is None:
            self._first_step = steps_done(trainer)
        withdraw_step_keys(trainer, self._keys)
        self._keys, self._norms, self._batch_index = set(), {}, batch_idx
        self._in_step = self._in_step + _count_tokens(batch)
        self._checksum = checksum_of(trainer, self._checksum, _inputs_of(batch))
        step_record(pl_module).forwards = [] if self._peak else None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not is_logged(trainer, self._batch_index, self._first_step):
            return
        if (norm := _gradient_norm(trainer, optimizer)) is not None:
            self._norms[id(optimizer)] = norm.float()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._peak:
            self._count_flops(pl_module, batch)
        if not ends_optimizer_step(trainer):
            return
        self._end_step()
        if is_logged(trainer, batch_idx, self._first_step):
            self.publish(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused_at = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since += time.perf_counter() - self._paused_at

    def join(self, exchange: Exchange) -> None:
        """Add this step's values, unless they are logged. ``MetricsLogger`` calls this, to share its collective."""
        if self._keys:
            return
        self._end_step()
        device = exchange.trainer.strategy.root_device
        norms = [torch.zeros((), device=device), *(norm.to(device) for norm in self._norms.values())]
        norm = torch.linalg.vector_norm(torch.stack(norms)).reshape(1)
        tokens = torch.zeros(1, dtype=torch.int64, device=device) + self._unlogged
        module = exchange.trainer.lightning_module
        if self._peak:  # a rank that cannot count adds NaN
            flops, self._flops = torch.zeros(1, device=device) + (math.nan if self._cannot_count else self._flops), 0.0
            exchange.add_floats(flops, lambda total: self._log_mfu(module, float(total)), self._flops_checksum)
        exchange.add(tokens, lambda total: self._log_tokens(module, int(total)), checksum=self._checksum)
        exchange.add_floats(norm, lambda total: self._log_norm(module, float(total) / exchange.trainer.world_size))
        self._checksum = self._flops_checksum = 0

    def _end_step(self) -> None:
        self._unlogged, self._in_step = self._unlogged + self._in_step, 0

    def _count_flops(self, module: LightningModule, batch: Any) -> None:
        record = step_record(module)
        forwards, record.forwards = record.forwards, None
        inputs = [read.labels for read, _ in forwards] if forwards else _inputs_of(batch)
        self._flops_checksum = checksum_of(module.trainer, self._flops_checksum, inputs)
        if (given := getattr(module, "flops_per_batch", None)) is not None:
            self._flops = self._flops + float(given)
        elif not self._cannot_count:
            try:
                for read, with_backward in forwards or [
                    (read_batch(batch, needs_documents=False, may_wait=False), True)
                ]:
                    self._model_flops = self._model_flops or ModelFlops.of(module, read)
                    self._flops = self._flops + self._model_flops.count(read, with_backward)
            except Exception as error:  # a log must not end the run
                self._cannot_count = True
                rank_zero_warn(
                    f"train/mfu is not logged, since the FLOPs of {type(module).__name__} cannot be counted "
                    f"({error}). Give the module a flops_per_batch."
                )

    def _log_mfu(self, module: LightningModule, flops: float) -> None:
        if self._peak and not math.isnan(flops):
            self._log(module, "train/mfu", flops / (time.perf_counter() - self._since) / self._peak)

    def _log_tokens(self, module: LightningModule, tokens: int) -> None:
        now = time.perf_counter()  # the exchange has waited for the device
        self.tokens_seen += tokens
        self._log(module, "train/tokens_seen", self.tokens_seen)
        self._log(module, "train/tokens_per_second", tokens / (now - self._since))
        self._unlogged, self._since = 0, now

    def _log_norm(self, module: LightningModule, norm: float) -> None:
        if self._norms:
            self._log(module, "train/grad_norm", norm)

    def _log(self, module: LightningModule, key: str, value: float) -> None:
        self._keys.add(key)
        log_step(module, key, torch.tensor(value, dtype=torch.float64, device="cpu"))


class _OnTheHost:
    """The Trainer as ``LearningRateMonitor`` sees it. That copies each rate to the root device, a wait on a GPU."""

    strategy = SimpleNamespace(root_device=torch.device("cpu"))

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def _inputs_of(batch: Any) -> Any:
    """Other fields, such as a rank's own notes, say nothing about which tokens it has."""
    has_ids = isinstance(batch, Mapping) and "input_ids" in batch
    return [batch["input_ids"], batch.get("position_ids")] if has_ids else batch


def _count_tokens(batch: Any) -> Tensor | int:
    """The positions of ``input_ids``, or else of the batch's first tensor."""
    if isinstance(batch, Tensor):
        return batch.shape[:2].numel()
    if isinstance(batch, Mapping) and isinstance(inputs := batch.get("input_ids"), Tensor):
        mask = batch.get("attention_mask")
        return mask.ne(0).sum() if isinstance(mask, Tensor) and mask.shape == inputs.shape else inputs.numel()
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else ()
    return next((_count_tokens(part) for part in parts if isinstance(part, (Tensor, Mapping))), 0)


def _gradient_norm(trainer: Trainer, optimizer: Optimizer) -> Tensor | None:
    """None where the parameters hold no gradients, as under DeepSpeed."""
    norm, model = gradient_norm(optimizer), cast(Any, trainer.strategy.model)
    if not isinstance(trainer.strategy, FSDPStrategy) or model.sharding_strategy.name == "NO_SHARD":
        return norm
    # FSDP's shards are plain tensors, and a rank may have none.
    square = torch.zeros((), device=trainer.strategy.root_device) if norm is None else norm.float().square()
    dist.all_reduce(square, group=model.process_group)
    return square.sqrt()
