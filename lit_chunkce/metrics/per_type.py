"""Any metric, split by dataset type."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lit_chunkce.metrics.accuracy import TokenAccuracy
from lit_chunkce.metrics.base import COLUMNS, DENOMINATOR, FAULTS, TokenMetric, integer_field
from lit_chunkce.ops.stats import TokenStats


class PerType(TokenMetric):
    """Computes a dict from each name in ``types`` to the metric over the tokens whose ``type_ids`` is its index.

    A type without tokens gives NaN.
    """

    def __init__(self, metric: TokenMetric, types: Sequence[str], **kwargs: Any) -> None:
        if not isinstance(metric, TokenMetric) or isinstance(metric, PerType):
            raise TypeError(f"metric must be one of this package's plain metrics, got {type(metric).__name__}.")
        inherited = {"ignore_index": metric.ignore_index, "vocab_group": metric.vocab_group}
        super().__init__(**{**inherited, "process_group": metric.process_group, **kwargs})
        self.metric, self.types = metric, type_names(types)
        self.log_name, self.extra_stats = metric.log_name, metric.extra_stats
        # The last row counts the tokens whose type is out of range.
        self.add_state("sums", torch.zeros(len(self.types) + 1, COLUMNS, dtype=torch.int64), dist_reduce_fx="sum")

    def compute(self) -> dict[str, Tensor]:
        return self._by_type(self.sums)

    def _counted_values(self, sums: Tensor) -> dict[str, Tensor]:
        values = zip(self._by_type(sums).items(), sums[:-1, DENOMINATOR], strict=True)
        return {name: value for (name, value), counted in values if counted}

    def _by_type(self, sums: Tensor) -> dict[str, Tensor]:
        if sums[-1, FAULTS] > 0:
            raise ValueError(
                f"type_ids must be in [0, {len(self.types)}) for the types {self.types}, "
                f"but {int(sums[-1, FAULTS])} tokens had one out of range."
            )
        return dict(zip(self.types, self.metric._value_of(sums[:-1]), strict=True))

    def _batch_sums(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> Tensor:
        types = integer_field("type_ids", fields, stats, self)[0].expand_as(stats.mask)
        rows = self.metric._token_rows(stats, {**fields, "split_by": types})
        unknown = ((types < 0) | (types >= len(self.types))).reshape(-1)
        rows[:, FAULTS] += unknown & stats.mask.reshape(-1)
        index = types.reshape(-1).masked_fill(unknown, len(self.types))
        return rows.new_zeros(self.sums.shape).index_add_(0, index, rows)


class PerTypeAccuracy(PerType):
    """``PerType(TokenAccuracy(top_k), types)``."""

    higher_is_better = True

    def __init__(self, types: Sequence[str], top_k: int = 1, **kwargs: Any) -> None:
        super().__init__(TokenAccuracy(top_k), types, **kwargs)


def type_names(types: Sequence[str]) -> list[str]:
    names = [] if isinstance(types, (str, set, frozenset)) else list(types)
    if not names or not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise ValueError(f"types must be a list of distinct, non-empty names, got {types!r}.")
    return names
