"""Move values between the caller's labels and the hidden states that predict them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_chunkce.ops.request import KnownLabels, Targets
from lit_chunkce.ops.stats import TokenStats, masked_value, present_fields


def shift_left(values: Tensor, fill: int) -> Tensor:
    return torch.cat([values[..., 1:], torch.full_like(values[..., :1], fill)], -1)


def shift_right(values: Tensor, fill: int) -> Tensor:
    return torch.cat([torch.full_like(values[..., :1], fill), values[..., :-1]], -1)


@dataclass
class Alignment:
    """How the caller's labels lie on the hidden states: after ``prefix`` added positions, and shifted or not."""

    shifted: bool | Tensor  # a tensor where it was read from the labels, so that nothing waits for the device
    prefix: int = 0
    label_shape: tuple[int, ...] | None = None  # set where the hidden states have other leading dimensions
    hidden_shape: tuple[int, ...] | None = None

    def to_hidden(self, per_label: Tensor, fill: int) -> Tensor:
        if self.hidden_shape is not None and self.prefix == 0:
            return self._pick(shift_left(per_label, fill), per_label).reshape(self.hidden_shape)
        padded = torch.cat([per_label.new_full((*per_label.shape[:-1], max(self.prefix, 0)), fill), per_label], -1)
        placed = self._pick(shift_left(padded, fill), padded)
        return placed[..., : self.prefix] if self.prefix < 0 else placed

    def to_labels(self, per_hidden: Tensor, fill: int = 0) -> Tensor:
        if self.label_shape is not None:
            per_hidden = per_hidden.reshape(self.label_shape)
        if self.prefix < 0:  # the model dropped its last hidden states before the head
            per_hidden = torch.cat([per_hidden, per_hidden.new_full((*per_hidden.shape[:-1], -self.prefix), fill)], -1)
        return self._pick(shift_right(per_hidden, fill), per_hidden)[..., max(self.prefix, 0) :]

    def stats_to_labels(self, stats: TokenStats, ignore_index: int) -> TokenStats:
        fields = present_fields(stats).items()
        return TokenStats(**{name: self.to_labels(value, masked_value(name, ignore_index)) for name, value in fields})

    def fits(self, given: Tensor, seen: Tensor, ignore_index: int) -> Tensor:
        """Whether a model's own loss ``seen`` has the ``given`` labels in these places. It may ignore more of them."""
        return ((seen == ignore_index) | (seen == self.to_hidden(given, ignore_index))).all()

    def _pick(self, if_shifted: Tensor, otherwise: Tensor) -> Tensor:
        if isinstance(self.shifted, bool):
            return if_shifted if self.shifted else otherwise
        return torch.where(self.shifted, if_shifted, otherwise)


def align(label_shape: torch.Size, hidden_shape: torch.Size, shifted: bool) -> Alignment | None:
    """None if labels of this shape cannot belong to these hidden states."""
    if label_shape[:-1] == hidden_shape[:-1] and label_shape and hidden_shape:
        prefix = hidden_shape[-1] - label_shape[-1]
        return Alignment(shifted, prefix) if prefix >= (-1 if shifted else 0) else None
    if label_shape and label_shape.numel() == hidden_shape.numel() and len(label_shape) != len(hidden_shape):
        return Alignment(shifted, 0, tuple(label_shape), tuple(hidden_shape))
    return None


class RowAlignment(Alignment):
    """For returned logits, whose positions are ``rows`` of the flattened hidden states."""

    def __init__(self, shifted: bool, rows: Tensor, hidden_shape: torch.Size) -> None:
        super().__init__(shifted)
        self.rows, self.grid = rows, hidden_shape

    def to_hidden(self, per_label: Tensor, fill: int) -> Tensor:
        values = super().to_hidden(per_label, fill).flatten()
        return values.new_full((self.grid.numel(),), fill).index_copy(0, self.rows.flatten(), values).view(self.grid)

    def to_labels(self, per_hidden: Tensor, fill: int = 0) -> Tensor:
        return super().to_labels(per_hidden.flatten()[self.rows], fill)


def carried(move: Callable[[Tensor, int], Tensor], values: Tensor, shape: torch.Size, fill: float = 0) -> Tensor:
    """Apply ``move``, one of an alignment's two maps, to values that may have more dimensions after ``shape``."""
    if values.shape[: len(shape)] != shape:
        raise ValueError(
            f"Each per-token tensor must start with the labels' shape {tuple(shape)}, got {tuple(values.shape)}."
        )
    source = move(torch.arange(shape.numel(), device=values.device).view(shape), -1)
    taken = values.reshape(shape.numel(), *values.shape[len(shape) :])[source]
    return taken.masked_fill((source < 0).view(*source.shape, *[1] * (values.ndim - len(shape))), fill)


class TokenData(NamedTuple):
    """``Targets`` without the labels, which go through the model. All of it lines up with the caller's labels."""

    token_weights: Tensor | None = None
    per_token: tuple[Tensor, ...] = ()
    indices: Tensor | None = None
    probabilities: Tensor | None = None
    known: KnownLabels | None = None

    def targets(self, labels: Tensor, alignment: Alignment, shape: torch.Size, ignore_index: int) -> Targets:
        """Beside ``labels``, which are at the hidden states already. ``shape`` is that of the caller's labels."""

        def moved(values: Tensor | None) -> Any:
            return None if values is None else carried(alignment.to_hidden, values.to(labels.device), shape)

        weights = None if self.token_weights is None else alignment.to_hidden(self.token_weights.to(labels.device), 0)
        if (indices := moved(self.indices)) is not None and indices.ndim > labels.ndim:
            has_no_target = (indices.long() == ignore_index).flatten(labels.ndim).all(-1)
            labels = labels.masked_fill(has_no_target, ignore_index)  # as in the function, it does not count
        return Targets(labels, weights, tuple(map(moved, self.per_token)), indices, moved(self.probabilities))
