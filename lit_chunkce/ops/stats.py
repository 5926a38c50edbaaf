"""The few numbers per token that one pass over the head leaves behind."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class TokenStats:
    """Detached tensors shaped like the labels. Where ``mask`` is false, floats are 0 and integers are -1.

    Attributes:
        labels: The labels that the loss saw.
        mask: True for the tokens that count.
        nll: Negative log-likelihood in nats, with no smoothing, weights or z-loss.
        predictions: The most likely vocabulary entry. The lowest index wins a tie.
        rank: How many entries come before the label in that order, so 0 is a hit. On request.
        entropy: Entropy of the predicted distribution in nats. On request.
        divergence: The divergence from the teacher, from ``distillation_loss`` only.
        logsumexp: The logarithm of the softmax's denominator, whose square is the z-loss. On request.
    """

    labels: Tensor
    mask: Tensor
    nll: Tensor
    predictions: Tensor
    rank: Tensor | None = None
    entropy: Tensor | None = None
    divergence: Tensor | None = None
    logsumexp: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "TokenStats":
        """Apply a function to every tensor, as in ``stats.map(lambda t: t.cpu())``.

        Args:
            function: Takes one field's tensor and returns the new one.

        Returns:
            New statistics, with the same fields present.
        """
        return TokenStats(**{name: function(value) for name, value in present_fields(self).items()})


def present_fields(stats: TokenStats) -> dict[str, Tensor]:
    values = {name: getattr(stats, name) for name in _FIELDS}
    return {name: value for name, value in values.items() if value is not None}


def masked_value(name: str, ignore_index: int) -> int:
    """What a field holds at a position that does not count."""
    return {"labels": ignore_index, "predictions": -1, "rank": -1}.get(name, 0)


_FIELDS = tuple(TokenStats.__annotations__)
torch.export.register_dataclass(TokenStats, serialized_type_name="lit_chunkce.TokenStats")
