"""The label convention: from a batch to the labels at each hidden state, and from there back to the caller's."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_chunkce._compat.capture import has_values
from lit_chunkce.ops.stats import TokenStats, masked_value, present_fields

BATCH_ONLY = ("type_ids", "num_bytes", "num_chars", "num_words")  # for the metrics, unless a model names them
LIKE_TARGETS = ("label", "label_ids", "target", "targets", "target_ids", "y", "shifted_labels", "shift_label")
_LIKE_LABELS = (*LIKE_TARGETS, "loss_mask", "label_mask", "completion_mask", "assistant_mask", "assistant_masks")
_TOKEN_FIELDS = ("input_ids", "decoder_input_ids", "labels", "shift_labels")
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # how token files are stored; few operations take them
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, *WIDE_UNSIGNED)


def as_mapping(batch: Any) -> Mapping[str, Any]:
    """The batch as a mapping, with token ids in a dtype that an embedding takes."""
    if isinstance(batch, Mapping):
        narrow = [name for name in _TOKEN_FIELDS if getattr(batch.get(name), "dtype", None) in _NARROW_INTEGERS]
        return {**batch, **{name: batch[name].long() for name in narrow}} if narrow else batch
    if isinstance(batch, Tensor):
        return as_mapping({"input_ids": batch})
    if isinstance(batch, (tuple, list)) and len(batch) in (1, 2) and all(isinstance(part, Tensor) for part in batch):
        return as_mapping(dict(zip(("input_ids", "shift_labels"), batch, strict=False)))
    found = [type(part).__name__ for part in batch[:8]] if isinstance(batch, (tuple, list)) else type(batch).__name__
    raise TypeError(f"A batch must be a mapping with 'input_ids', or a pair of tensors (inputs, targets), not {found}.")


def batch_labels(batch: Mapping[str, Any], causal: bool, ignore_index: int) -> tuple[Tensor, bool]:
    """The batch's labels, and whether they still have to be shifted."""
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"], False
    if batch.get("labels") is not None:
        return batch["labels"], causal
    if "input_ids" not in batch:
        raise ValueError(f"A batch needs 'input_ids', 'labels' or 'shift_labels'; this one has {list(batch)}.")
    inputs = batch["input_ids"]
    skipped = torch.zeros_like(inputs, dtype=torch.bool)
    mask = batch.get("attention_mask")
    if mask is not None and mask.shape == inputs.shape:
        skipped |= mask == 0
        if causal:  # the first token after left padding, or of another document in a mask that numbers them
            skipped[..., 1:] |= mask[..., 1:] != mask[..., :-1]
    elif mask is not None:
        raise ValueError(f"An attention_mask of shape {tuple(mask.shape)} does not show the padding. Give 'labels'.")
    if causal and batch.get("position_ids") is not None:
        skipped |= document_starts(batch["position_ids"], inputs.ndim)
    return inputs.long().masked_fill(skipped, ignore_index), causal


def warn_of_unread_labels(batch: Mapping[str, Any], label_argument: str | None = None) -> None:
    given = ("labels", "shift_labels", "token_weights", label_argument)
    if "input_ids" not in batch or any(batch.get(name) is not None for name in given if name):
        return
    for name in _LIKE_LABELS:
        if isinstance(batch.get(name), Tensor) and batch[name].shape == batch["input_ids"].shape:
            warnings.warn(
                f"The batch's {name!r} is not read, and its inputs serve as its labels. Give 'labels' (lined up with "
                "the inputs) or 'shift_labels' (shifted already), with the ignore index where a token does not count.",
                stacklevel=1,
            )


class LabelWatch:
    """Warns of the two usual mistakes in a batch's labels: another name, and a shift that was done already."""

    settled = False  # reading the labels waits for the device, so it ends with the first batch that shows anything

    def check(
        self, batch: Mapping[str, Any], causal: bool, ignore_index: int, label_argument: str | None = None
    ) -> None:
        warn_of_unread_labels(batch, label_argument)
        if causal and batch.get("shift_labels") is None:
            self.check_shift(batch.get("input_ids"), batch.get("labels"), ignore_index)

    def check_shift(self, inputs: Any, labels: Any, ignore_index: int, shifted: bool | Tensor = True) -> None:
        """``shifted`` says whether the loss shifts ``labels``."""
        if self.settled or labels is inputs or not (isinstance(inputs, Tensor) and isinstance(labels, Tensor)):
            return
        if inputs.shape != labels.shape or not inputs.ndim or not has_values(labels):
            return
        labels, inputs = labels[..., :-1].long(), inputs.to(labels.device).long()
        counted = labels != ignore_index
        differences = [((labels != other) & counted & shifted).sum() for other in (inputs[..., :-1], inputs[..., 1:])]
        from_own, from_next, count = torch.stack([*differences, counted.sum()]).tolist()
        self.settled = count > 2
        if self.settled and 4 * from_next < from_own:  # a few differ where packed documents meet
            warnings.warn(
                "The 'labels' are the inputs shifted by one already, and a causal model shifts them again, so it is "
                "scored on the token after next. Give them as 'shift_labels'.",
                stacklevel=1,
            )


def document_starts(position_ids: Tensor, ndim: int) -> Tensor:
    while position_ids.ndim > ndim:  # multimodal positions have one row per axis, and the first counts tokens
        position_ids = position_ids[0]
    starts = torch.ones_like(position_ids, dtype=torch.bool)
    starts[..., 1:] = position_ids[..., 1:] <= position_ids[..., :-1]
    return starts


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
