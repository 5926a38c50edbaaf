"""Metrics on the log-likelihood: per token, byte, character or word."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from lit_chunkce.metrics.base import MetricOptions, TokenMetric, count_field
from lit_chunkce.metrics.token_bytes import token_byte_table
from lit_chunkce.ops.stats import TokenStats

_BAD_COUNT = (
    "{} is negative, or is given per row for a row that mixes types or ranges of positions; give it per token there."
)


class MeanLoss(TokenMetric):
    """The mean negative log-likelihood per token, in nats. The arguments are those of ``TokenMetric``."""

    higher_is_better = False
    log_name = "loss"

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return stats.nll, stats.mask.long()


class Perplexity(MeanLoss):
    """exp of the mean negative log-likelihood per token. The arguments are those of ``TokenMetric``.

    Example:
        >>> round(Perplexity()(torch.zeros(2, 5, 100), torch.zeros(2, 5, dtype=torch.long)).item())
        100
    """

    log_name = "perplexity"

    def finish(self, numerator: Tensor, denominator: Tensor) -> Tensor:
        return (numerator / denominator).exp()


class _PerplexityPerUnit(Perplexity):
    _unit = ""

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return stats.nll, count_field(self._unit, fields, stats, self)


class CharacterPerplexity(_PerplexityPerUnit):
    """exp(Σ nats / Σ ``num_chars``). The arguments are those of ``TokenMetric``."""

    log_name, _unit, _fault = "character_perplexity", "num_chars", _BAD_COUNT.format("num_chars")


class WordPerplexity(_PerplexityPerUnit):
    """exp(Σ nats / Σ ``num_words``). The arguments are those of ``TokenMetric``."""

    log_name, _unit, _fault = "word_perplexity", "num_words", _BAD_COUNT.format("num_words")


class TokenCount(TokenMetric):
    """How many tokens counted. The arguments are those of ``TokenMetric``."""

    log_name = "tokens"

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return stats.mask.long(), stats.mask.long()

    def finish(self, numerator: Tensor, denominator: Tensor) -> Tensor:
        return denominator


class Entropy(TokenMetric):
    """The mean entropy of the predicted distribution, in nats. The arguments are those of ``TokenMetric``."""

    log_name = "entropy"
    extra_stats = ("entropy",)

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        assert stats.entropy is not None
        return stats.entropy, stats.mask.long()


class Divergence(TokenMetric):
    """The mean divergence from the teacher, for the statistics of a distillation loss.

    The arguments are those of ``TokenMetric``.
    """

    higher_is_better = False
    log_name = "divergence"

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        if stats.divergence is None:
            raise ValueError("Divergence needs the TokenStats of a distillation loss.")
        return stats.divergence, stats.mask.long()


class BitsPerByte(TokenMetric):
    """Σ nats / (ln 2 · Σ UTF-8 bytes).

    Args:
        token_bytes: Each token's length in bytes, [vocab]. A token of length 0 is special, and is in neither sum.
            ``num_bytes`` in ``update`` overrides the lengths, and is needed if there is no table.
        kwargs: As for ``TokenMetric``.

    Example:
        >>> round(BitsPerByte([1] * 256)(torch.zeros(9, 256), torch.arange(9)).item(), 3)
        8.0
    """

    higher_is_better = False
    log_name = "bits_per_byte"
    _fault = "a label is beyond the token_bytes table, or " + _BAD_COUNT.format("num_bytes")

    def __init__(self, token_bytes: list[int] | Tensor | None = None, **kwargs: Unpack[MetricOptions]) -> None:
        super().__init__(**kwargs)
        # No buffer: DDP would broadcast it on every step.
        self.token_bytes = None if token_bytes is None else byte_table(token_bytes)

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, **kwargs: Unpack[MetricOptions]) -> Self:
        """Count each token's true UTF-8 bytes. Warns if the tokenizer loses text, which flatters the result.

        Args:
            tokenizer: A transformers tokenizer or a ``tokenizers.Tokenizer``.
            kwargs: As for ``TokenMetric``.

        Returns:
            The metric. Its ``token_bytes`` is the table, [vocab].
        """
        return cls(token_byte_table(tokenizer), **kwargs)

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        if self.token_bytes is None:
            if "num_bytes" not in fields:
                raise ValueError("BitsPerByte needs num_bytes, or a table: use BitsPerByte.from_tokenizer(tokenizer).")
            counts = count_field("num_bytes", fields, stats, self)
            per_token = fields["num_bytes"].shape == stats.mask.shape
            return stats.nll.masked_fill(counts == 0, 0) if per_token else stats.nll, counts
        table = self.token_bytes = self.token_bytes.to(stats.labels.device)
        lengths = table[stats.labels.clamp(0, table.shape[0] - 1)].masked_fill(stats.labels >= table.shape[0], -1)
        if "num_bytes" not in fields:
            return stats.nll.masked_fill(lengths == 0, 0), lengths
        counts = count_field("num_bytes", fields, stats, self)
        if fields["num_bytes"].shape == stats.mask.shape:
            lengths = counts
        return stats.nll.masked_fill(lengths == 0, 0), counts

    def finish(self, numerator: Tensor, denominator: Tensor) -> Tensor:
        return numerator / (math.log(2) * denominator)


def byte_table(token_bytes: Sequence[int] | Tensor) -> Tensor:
    if hasattr(token_bytes, "get_vocab"):
        raise TypeError("token_bytes is a tokenizer. BitsPerByte.from_tokenizer(tokenizer).token_bytes is its table.")
    table = torch.as_tensor(token_bytes).detach()
    if table.ndim != 1 or table.numel() == 0 or (table < 0).any() or (table != table.long()).any():
        raise ValueError(f"token_bytes must hold one whole, non-negative length per token, got {token_bytes!r:.80}.")
    return table.long()
