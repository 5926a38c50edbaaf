"""The DataLoaders over a data module's rows, on this rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lit_chunkce.data.batches import Row, RowDataset, collate
from lit_chunkce.data.sampling import MixingSampler, Progress, ResumableLoader, ShardSampler, outlive_stop_signals
from lit_chunkce.ops.sharding import is_distributed


@dataclass(frozen=True)
class Loaders:
    """``shard`` is the ``distributed_sampler_kwargs`` that were set by hand. A Trainer's own come first."""

    trainer: Trainer | None
    shard: Mapping[str, int] | None
    batch_size: int
    num_workers: int

    def for_training(
        self, rows: RowDataset, weights: Mapping[int, float] | None, seed: int, progress: Progress
    ) -> DataLoader[Row]:
        sampler = MixingSampler(
            rows,
            *self._replicas_and_rank(),
            weights=weights,
            batch_size=self.batch_size,
            seed=seed,
            progress=progress,
            batch_limit=self._batch_limit,
        )
        return ResumableLoader(rows, sampler=sampler, **self._options())

    def for_evaluation(self, rows: RowDataset, sampler: type[ShardSampler] = ShardSampler) -> DataLoader[Row]:
        return DataLoader(rows, sampler=sampler(rows, *self._replicas_and_rank()), **self._options())

    def _replicas_and_rank(self) -> tuple[int, int]:
        if self.trainer is not None or self.shard is not None:
            # These count data-parallel ranks only, so tensor-parallel ranks get the same rows.
            shard = (self.trainer.distributed_sampler_kwargs if self.trainer else self.shard) or {}
            return shard.get("num_replicas", 1), shard.get("rank", 0)
        if is_distributed():
            return torch.distributed.get_world_size(), torch.distributed.get_rank()
        return 1, 0

    def _options(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "collate_fn": collate,
            "num_workers": self.num_workers,
            "worker_init_fn": outlive_stop_signals,
            "pin_memory": self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            "generator": torch.Generator(),  # or each pass would draw from the generator that dropout uses
        }

    def _batch_limit(self) -> float | None:
        return self.trainer.num_training_batches if self.trainer else None
