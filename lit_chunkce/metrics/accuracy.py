"""How often the model's first choices are right."""

from collections.abc import Mapping
from typing import Unpack

import torch
from torch import Tensor

from lit_chunkce._validation import check_integer
from lit_chunkce.documents import document_starts
from lit_chunkce.metrics.base import MetricOptions, TokenMetric
from lit_chunkce.ops.stats import TokenStats


class TokenAccuracy(TokenMetric):
    """The share of tokens whose label is among the most likely vocabulary entries. The lowest index wins a tie.

    Args:
        top_k: How many entries count as a hit. Above 1, ``TokenStats`` need ``extra_stats=("rank",)``.
        kwargs: As for ``TokenMetric``.

    Example:
        >>> TokenAccuracy()(torch.tensor([[2.0, 1.0], [2.0, 1.0]]), torch.tensor([0, 1])).item()
        0.5
    """

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    def __init__(self, top_k: int = 1, **kwargs: Unpack[MetricOptions]) -> None:
        super().__init__(**kwargs)
        check_integer("top_k", top_k, low=1)
        self.top_k = top_k
        self.extra_stats = ("rank",) if top_k > 1 else ()
        self.log_name = "accuracy" if top_k == 1 else f"top_{top_k}_accuracy"

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        hit = stats.predictions == stats.labels if stats.rank is None or self.top_k == 1 else stats.rank < self.top_k
        return (hit & ~stats.nll.isnan()).long(), stats.mask.long()


class SequenceAccuracy(TokenMetric):
    """The share of sequences in which every counted token is right.

    With ``position_ids`` in ``update``, each document of a packed row is a sequence. The arguments are those of
    ``TokenMetric``.
    """

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = 0.0, 1.0
    log_name = "sequence_accuracy"

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        mask = stats.mask
        starts = torch.zeros_like(mask)
        starts[..., :1] = True
        if "position_ids" in fields:
            starts |= document_starts(fields["position_ids"], mask.ndim)
        if "split_by" in fields:
            starts[..., 1:] |= fields["split_by"][..., 1:] != fields["split_by"][..., :-1]
        sequence = starts.reshape(-1).cumsum(0) - 1
        wrong = (mask & ((stats.predictions != stats.labels) | stats.nll.isnan())).reshape(-1).long()
        errors = torch.zeros_like(sequence).index_add_(0, sequence, wrong)[sequence]
        # A sequence is counted at its first counted token: the one with no more before it than the sequence has.
        counted = mask.reshape(-1).long()
        before = counted.cumsum(0) - counted
        before_sequence = torch.zeros_like(sequence).index_add_(0, sequence, before * starts.reshape(-1))[sequence]
        first = mask.reshape(-1) & (before == before_sequence)
        return (first & (errors == 0)).long().view(mask.shape), first.long().view(mask.shape)
