"""Any metric, split by dataset type."""

from collections.abc import Mapping, Sequence
from typing import Unpack

from torch import Tensor

from lit_chunkce.metrics.accuracy import TokenAccuracy
from lit_chunkce.metrics.base import MetricOptions, TokenMetric, integer_field
from lit_chunkce.metrics.split import SplitMetric
from lit_chunkce.ops.stats import TokenStats


class PerType(SplitMetric):
    """Computes a dict from each type's name to the metric over its tokens. A type without tokens gives NaN.

    Args:
        metric: The metric to split. It may be a ``ByPosition``.
        types: The names. A token belongs to the one whose index is its ``type_ids`` in ``update``.
        kwargs: As for ``TokenMetric``. By default those of ``metric``.

    Example:
        >>> import torch
        >>> metric = PerType(TokenAccuracy(), ["prose", "code"])
        >>> metric.update(torch.eye(2), torch.tensor([0, 0]), type_ids=torch.tensor([0, 1]))
        >>> {name: value.item() for name, value in metric.compute().items()}
        {'prose': 1.0, 'code': 0.0}
    """

    def __init__(self, metric: TokenMetric, types: Sequence[str], **kwargs: Unpack[MetricOptions]) -> None:
        names = type_names(types)
        super().__init__(metric, len(names), **kwargs)
        self.types = names

    def _parts(self) -> list[str]:
        return self.types

    def _part_of(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> Tensor:
        return integer_field("type_ids", fields, stats, self)[0].expand_as(stats.mask)

    def _stray_message(self, count: int) -> str:
        return (
            f"type_ids must be in [0, {len(self.types)}) for the types {self.types}, "
            f"but {count} tokens had one out of range."
        )


class PerTypeAccuracy(PerType):
    """``PerType(TokenAccuracy(top_k), types)``.

    Args:
        types: The names of the types, in the order of ``type_ids``.
        top_k: How many vocabulary entries count as a hit.
        kwargs: As for ``TokenMetric``.
    """

    higher_is_better = True

    def __init__(self, types: Sequence[str], top_k: int = 1, **kwargs: Unpack[MetricOptions]) -> None:
        super().__init__(TokenAccuracy(top_k), types, **kwargs)


def type_names(types: Sequence[str]) -> list[str]:
    names = [] if isinstance(types, (str, set, frozenset)) else list(types)
    if not names or not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise ValueError(f"types must be a list of distinct, non-empty names, got {types!r}.")
    return names
