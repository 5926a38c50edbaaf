"""Any metric, split by position in the document."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Unpack

import torch
from torch import Tensor

from lit_chunkce._validation import check_integer
from lit_chunkce.metrics.base import MetricOptions, TokenMetric
from lit_chunkce.metrics.split import SplitMetric
from lit_chunkce.ops.stats import TokenStats


class ByPosition(SplitMetric):
    """Computes a dict from each range of positions to the metric over its tokens, to show whether context helps.

    A token's position is its ``position_ids`` in ``update``, which start again at each document of a packed row.
    Without them it is its index in the row. A range without tokens gives NaN.

    Args:
        metric: The metric to split. It may be a ``PerType``.
        edges: Rising positions at which a new range starts. [4, 10] gives the keys "0-3", "4-9" and "10+".
        kwargs: As for ``TokenMetric``. By default those of ``metric``.

    Example:
        >>> from lit_chunkce import TokenCount
        >>> metric = ByPosition(TokenCount(), [4, 10])
        >>> metric.update(torch.zeros(1, 12, 5), torch.zeros(1, 12, dtype=torch.long))
        >>> {name: value.item() for name, value in metric.compute().items()}
        {'0-3': 4.0, '4-9': 6.0, '10+': 2.0}
    """

    def __init__(self, metric: TokenMetric, edges: Sequence[int], **kwargs: Unpack[MetricOptions]) -> None:
        given = edges.tolist() if isinstance(edges, Tensor) else edges
        starts = list(given) if isinstance(given, Iterable) else []
        for edge in starts:
            check_integer("Each of edges", edge, low=1)
        if not starts or any(first >= second for first, second in pairwise(starts)):
            raise ValueError(f"edges must be a rising list of positions, such as [256, 1024], got {edges!r}.")
        super().__init__(metric, len(starts) + 1, **kwargs)
        self.edges = [int(edge) for edge in starts]
        self.log_name = f"{metric.log_name or type(metric).__name__}_by_position"

    def _parts(self) -> list[str]:
        return [*(f"{start}-{end - 1}" for start, end in pairwise([0, *self.edges])), f"{self.edges[-1]}+"]

    def _part_of(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> Tensor:
        shape, positions = stats.mask.shape, fields.get("position_ids")
        if positions is None:
            positions = torch.arange(shape[-1], device=stats.mask.device)
        given = tuple(positions.shape)
        while positions.ndim > len(shape):  # multimodal positions have one row per axis, and the first counts tokens
            positions = positions[0]
        if positions.shape not in (shape, shape[-1:], (1, shape[-1])):
            raise ValueError(f"position_ids must have the tokens' shape {tuple(shape)}, got {given}.")
        # One comparison an edge, since a tensor of edges would have to be copied to the device.
        return (torch.stack([positions >= edge for edge in (0, *self.edges)]).sum(0) - 1).expand(shape)

    def _stray_message(self, count: int) -> str:
        return f"position_ids must not be negative, but those of {count} counted tokens were."
