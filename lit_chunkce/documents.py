"""Where the documents and the padding of a batch lie."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_chunkce._compat.capture import has_values
from lit_chunkce.head.labels import document_starts
from lit_chunkce.packing.host_copies import on_host

_PADDING_PIECE = 128  # padding attends within pieces this long, so that its cost is linear


class Span(NamedTuple):
    row: int
    start: int
    length: int
    is_padding: bool = False


@dataclass(frozen=True)
class Documents:
    """``spans`` cover a [batch, sequence] ``shape`` in order, row after row."""

    shape: tuple[int, int]
    spans: tuple[Span, ...]
    device: torch.device

    @classmethod
    def of_lengths(cls, rows: Sequence[Sequence[int]], width: int, device: torch.device) -> "Documents":
        """Each row's documents from its start, and padding up to ``width``."""
        spans: list[Span] = []
        for row, lengths in enumerate(rows):
            starts = [0, *itertools.accumulate(lengths)]
            spans += [Span(row, start, length) for start, length in zip(starts, lengths, strict=False)]
            spans += _padding(row, starts[-1], width)
        return cls((len(rows), width), tuple(spans), device)

    @property
    def lengths(self) -> list[int]:
        return [span.length for span in self.spans]

    @property
    def real(self) -> list[Span]:
        return [span for span in self.spans if not span.is_padding]

    @property
    def has_padding(self) -> bool:
        return any(span.is_padding for span in self.spans)

    @property
    def shares_rows(self) -> bool:
        """Whether some row holds more than one document."""
        return len({span.row for span in self.real}) < len(self.real)

    def per_token(self, values: Sequence[int]) -> Tensor:
        """[batch, sequence], with one of ``values`` for each span."""
        tokens = torch.tensor(values, device="cpu").repeat_interleave(
            torch.tensor(self.lengths, device="cpu"), output_size=self.shape[0] * self.shape[1]
        )
        return tokens.view(self.shape).to(self.device, non_blocking=True)

    def attention_mask(self) -> Tensor:
        """[batch, sequence]: 1 in a document, and 0 in the padding."""
        return self.per_token([int(not span.is_padding) for span in self.spans])

    def position_ids(self) -> Tensor:
        """[batch, sequence]: each token's place in its span."""
        return torch.arange(self.shape[1], device=self.device) - self.per_token([span.start for span in self.spans])


def find_documents(batch: Mapping[str, Any], ignore_index: int, unpacked: bool = False) -> Documents | None:
    """None if the batch says nothing about documents, or lays out its attention itself.

    A document starts where ``position_ids`` start again, or where an ``attention_mask`` that numbers the documents
    (1, 1, 2, 2, 0) changes. Padding is where the mask is 0. Without a mask, it is whatever follows a row's last
    document that has a label. Reading this waits for the device once, unless a Trainer kept the batch's host copies.
    With ``unpacked``, a batch that is not packed counts too, as one document a row.
    """
    names = ("input_ids", "inputs_embeds", "shift_labels", "labels")
    tokens = next((batch[name] for name in names if batch.get(name) is not None), None)
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel():
        return None
    shape = (tokens.shape[0], tokens.shape[1])
    one_a_row = Documents.of_lengths([[shape[1]]] * shape[0], shape[1], tokens.device)
    if positions is None and mask is None:
        return one_a_row if unpacked else None
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == shape):
        return None
    if positions is not None and not (isinstance(positions, Tensor) and positions.shape[-1:] == shape[1:]):
        return None
    if not all(has_values(given) for given in (positions, mask) if given is not None):
        return None if positions is None else one_a_row
    labels = next((batch[name] for name in ("shift_labels", "labels") if batch.get(name) is not None), None)
    positions, mask, labels = on_host(positions, mask, labels if mask is None else None)
    if positions is not None and positions.ndim > 2 and len(positions) != 4 and (positions != positions[:1]).any():
        return None  # time, height and width, which repeat inside an image; a fourth axis would count tokens

    starts = torch.zeros(shape, dtype=torch.bool, device=(mask if positions is None else positions).device)
    if positions is not None:
        starts |= document_starts(positions, 2)
    counts = mask
    if counts is None:
        has_labels = isinstance(labels, Tensor) and labels.shape == shape and has_values(labels)
        counts = labels.long() != ignore_index if has_labels else torch.ones_like(starts)
    starts, counts = torch.stack([starts.long(), counts.long()]).cpu()
    if counts.min() < 0:  # a mask that is added to the scores
        return None
    if mask is None:
        spans = [span for row in range(shape[0]) for span in _until_last_label(row, starts[row], counts[row])]
    else:
        if positions is None and counts.max() <= 1 and not unpacked:
            return None
        rows = [_inside_mask(row, starts[row], counts[row]) for row in range(shape[0])]
        spans = [span for found, _ in rows for span in found]
        if any(has_gap for _, has_gap in rows):
            if not (starts[:, 1:].bool() & (counts[:, 1:] != 0) & (counts.cumsum(1)[:, :-1] != 0)).any():
                return None  # one document a row, with hidden tokens inside
            raise ValueError("In packed rows, attention_mask may be 0 only between documents, not inside one.")
    if all(span.is_padding for span in spans):  # a mean over no tokens, such as a router's loss, would be NaN
        spans[0] = spans[0]._replace(is_padding=False)
    return Documents(shape, tuple(spans), tokens.device)


def _until_last_label(row: int, starts: Tensor, is_scored: Tensor) -> list[Span]:
    scored = is_scored.nonzero()
    last = int(scored[-1]) if len(scored) else -1
    spans = [Span(row, start, end - start) for start, end in _bounds(starts) if start <= last]
    return spans + _padding(row, sum(span.length for span in spans), len(starts))


def _inside_mask(row: int, restarts: Tensor, mask: Tensor) -> tuple[list[Span], bool]:
    """A row's spans, and whether a document goes on after masked tokens."""
    changes = torch.diff(mask, prepend=mask[:1]) != 0
    numbers, is_restart = mask.tolist(), restarts.tolist()
    spans: list[Span] = []
    has_gap, number = False, None
    for start, end in _bounds(changes | (restarts.bool() & (mask != 0))):
        if numbers[start] == 0:
            spans += _padding(row, start, end)
        else:
            has_gap |= numbers[start] == number and not is_restart[start]
            number = numbers[start]
            spans.append(Span(row, start, end - start))
    return spans, has_gap


def _bounds(starts: Tensor) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *(starts[1:].nonzero()[:, 0] + 1).tolist(), len(starts)]))


def _padding(row: int, start: int, end: int) -> list[Span]:
    return [Span(row, at, min(_PADDING_PIECE, end - at), True) for at in range(start, end, _PADDING_PIECE)]
