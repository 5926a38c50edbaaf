"""A metric that is summed apart for each part of the tokens, in one pass over them.

``sums`` has a row for each part, and a last one for tokens that belong to none. A split of a split has both
dimensions, the outer one first.
"""

from collections.abc import Mapping
from typing import Unpack

import torch
from torch import Tensor

from lit_chunkce.metrics.base import DENOMINATOR, FAULTS, MetricOptions, TokenMetric
from lit_chunkce.ops.stats import TokenStats


class SplitMetric(TokenMetric):
    """A subclass names the parts in ``_parts``, and says in ``_part_of`` which one each token is in."""

    def __init__(self, metric: TokenMetric, parts: int, **kwargs: Unpack[MetricOptions]) -> None:
        if not isinstance(metric, TokenMetric):
            raise TypeError(f"metric must be one of this package's metrics, got {type(metric).__name__}.")
        if any(isinstance(self, type(part)) or isinstance(part, type(self)) for part in splits_of(metric)):
            raise TypeError(f"metric must not be split that way already, got {type(metric).__name__}.")
        inherited: MetricOptions = {
            "ignore_index": metric.ignore_index,
            "vocab_group": metric.vocab_group,
            "process_group": metric.process_group,
        }
        super().__init__(**(inherited | kwargs))
        self.metric = metric
        self.log_name, self.extra_stats = metric.log_name, metric.extra_stats
        self.add_state("sums", torch.zeros(parts + 1, *metric.sums.shape, dtype=torch.int64), dist_reduce_fx="sum")

    def compute(self) -> dict[str, Tensor]:  # type: ignore[override]
        """Returns a scalar for each part, in order. A part without tokens gives NaN."""
        return {name: self._as_result(value) for name, (value, _) in self._by_part(self.sums).items()}

    def _parts(self) -> list[str]:
        raise NotImplementedError

    def _part_of(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> Tensor:
        """Each token's index in ``_parts``, shaped like ``stats.mask``."""
        raise NotImplementedError

    def _stray_message(self, count: int) -> str:
        raise NotImplementedError

    def _counted_values(self, sums: Tensor) -> dict[str, Tensor]:
        return {name: value for name, (value, denominator) in self._by_part(sums).items() if denominator}

    def _by_part(self, sums: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Each part's value and denominator."""
        if strays := int(sums[-1, ..., FAULTS].sum()):
            raise ValueError(self._stray_message(strays))
        if isinstance(self.metric, SplitMetric):
            return {
                f"{outer}/{inner}": found
                for outer, own in zip(self._parts(), sums[:-1], strict=True)
                for inner, found in self.metric._by_part(own).items()
            }
        found = zip(self.metric._value_of(sums[:-1]), sums[:-1, DENOMINATOR], strict=True)
        return dict(zip(self._parts(), found, strict=True))

    def _batch_sums(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> Tensor:
        cell, stray, splits = (
            torch.zeros_like(stats.mask, dtype=torch.int64),
            torch.zeros_like(stats.mask),
            splits_of(self),
        )
        for split in splits:
            part, count = split._part_of(stats, fields), split.sums.shape[0] - 1
            outside = (part < 0) | (part >= count)
            cell, stray = cell * (count + 1) + part.masked_fill(outside, count), stray | outside
        rows = splits[-1].metric._token_rows(stats, {**fields, "split_by": cell})
        rows[:, FAULTS] += (stray & stats.mask).reshape(-1)
        sums = rows.new_zeros(self.sums.shape)
        sums.flatten(0, -2).index_add_(0, cell.reshape(-1), rows)
        return sums


def splits_of(metric: TokenMetric) -> list[SplitMetric]:
    """The splits that ``metric`` makes, from the outermost in."""
    return [metric, *splits_of(metric.metric)] if isinstance(metric, SplitMetric) else []
