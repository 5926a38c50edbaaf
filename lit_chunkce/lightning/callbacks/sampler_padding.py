"""Leave out the sample that a DistributedSampler repeats to give all ranks the same number."""

import warnings
from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities import CombinedLoader, rank_zero_warn
from torch import Tensor
from torch.utils.data import DistributedSampler

from lit_chunkce.documents import document_starts
from lit_chunkce.ops.stats import TokenStats


def real_rows(loaders: Any, loader_index: int, batch_index: int) -> int | None:
    """How many samples of this evaluation batch come before the repeated one. None if it has none."""
    loader = CombinedLoader(loaders).flattened[loader_index]
    batcher = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(loader if batcher is None else batcher, "sampler", None)
    size: int | None = 1 if batcher is None else getattr(batcher, "batch_size", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return None
    dataset: Any = sampler.dataset
    if not size:
        if len(dataset) % sampler.num_replicas:
            rank_zero_warn("The sampler repeats samples, and batches of no fixed size hide which. Some count twice.")
        return None
    last = len(sampler) - 1
    repeats = last * sampler.num_replicas + sampler.rank >= len(dataset)
    return last % size if repeats and batch_index == last // size else None


def without_repeat(stats: TokenStats, rows: int, position_ids: Tensor | None) -> TokenStats:
    """The repeated sample is the batch's last row, or its last document if a collator has packed the samples."""
    if rows and (stats.mask.ndim < 2 or stats.mask.shape[0] != rows + 1):
        if position_ids is not None and position_ids.shape == stats.mask.shape:
            numbers = document_starts(position_ids, position_ids.ndim).flatten().cumsum(0).view_as(stats.mask)
            if numbers.max() == rows + 1:
                return replace(stats, mask=stats.mask & (numbers <= rows))
        warnings.warn(
            "The sampler repeats a sample, and the batch's rows and documents are not samples. It counts twice.",
            stacklevel=1,
        )
        return stats
    mask = stats.mask.clone()
    mask[rows:] = False
    return replace(stats, mask=mask)
