"""Where the documents and the padding of a batch lie: the one rule, for every way to write a packed row."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

NUMBER_KEYS = ("seq_idx", "sequence_id", "sequence_ids", "document_ids", "doc_ids")  # a number a token
OFFSET_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k")
LENGTH_KEYS = ("seq_lengths", "seq_lens", "doc_lens", "document_lengths")
DOCUMENT_KEYS = ("position_ids", *NUMBER_KEYS, *OFFSET_KEYS, *LENGTH_KEYS)
_PADDING_PIECE = 128  # padding attends within pieces this long, so that its cost is linear
_BLOCKED = -1e3  # a mask that is added to the scores hides what is below this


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
    def has_left_padding(self) -> bool:
        return any(span.start > 0 for span in {span.row: span for span in reversed(self.real)}.values())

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


class Layout(NamedTuple):
    """The documents of a batch, token by token. Its tensors are [..., sequence]."""

    starts: Tensor  # True at each document's first token
    visible: Tensor | None  # False in the padding
    position_ids: Tensor | None  # as given, if they count tokens
    has_own_mask: bool  # the batch lays out its attention itself, with a mask that only the model can apply

    def positions(self) -> Tensor:
        """Each token's position in its document: as given where ``position_ids`` start again, or else its place."""
        steps = torch.arange(self.starts.shape[-1], device=self.starts.device)
        origins = (steps * self.starts).cummax(-1).values
        if self.position_ids is None:
            return steps - origins
        restarts = document_starts(self.position_ids, self.starts.ndim)
        return self.position_ids.where(restarts.gather(-1, origins), steps - origins)

    def documents(self, has_label: Tensor | None, device: torch.device) -> Documents | None:
        """The spans, from values on the host. None if only the model's own mask can describe the rows.

        Without a mask, the padding is whatever follows a row's last document that has a label.
        """
        is_packed = bool((self.starts.sum(-1) > 1).any())
        if self.starts.ndim != 2 and is_packed and not self.has_own_mask:
            raise ValueError(f"Packed rows must be [batch, sequence], got tokens of shape {tuple(self.starts.shape)}.")
        if self.has_own_mask or self.starts.ndim != 2:
            return None
        visible = self.visible
        if visible is None:
            numbers = self.starts.cumsum(1)
            visible = numbers <= (numbers if has_label is None else numbers * has_label).amax(1, keepdim=True)
        if (visible[:, 1:] & ~visible[:, :-1] & ~self.starts[:, 1:]).any():
            if is_packed:
                raise ValueError("In packed rows, attention_mask may be 0 only between documents, not inside one.")
            return None
        rows, width = visible.shape
        cuts = self.starts | torch.diff(visible, prepend=~visible[:, :1])
        places = cuts.flatten().nonzero()[:, 0]
        bounds = itertools.pairwise([*places.tolist(), rows * width])
        spans: list[Span] = []
        for (first, end), is_real in zip(bounds, visible.flatten()[places].tolist(), strict=True):
            row, start = divmod(first, width)
            if is_real:
                spans.append(Span(row, start, end - first))
            else:
                spans += _padding(row, start, start + end - first)
        if all(span.is_padding for span in spans):  # a mean over no tokens, such as a router's loss, would be NaN
            spans[0] = spans[0]._replace(is_padding=False)
        return Documents((rows, width), tuple(spans), device)


def document_starts(position_ids: Tensor, ndim: int) -> Tensor:
    """True where positions start again. With more than ``ndim`` dimensions, the first is over axes."""
    if position_ids.ndim > ndim and len(position_ids) != 3:  # of four axes, the first counts tokens
        return document_starts(position_ids[0], ndim)
    later, earlier = position_ids[..., 1:], position_ids[..., :-1]
    restarts = later <= earlier
    if position_ids.ndim > ndim:  # time, height and width: inside an image or a video, time never goes back
        restarts = restarts.all(0) & ((later[0] < earlier[0]) | (later == earlier).all(0) | (later == 0).all(0))
    return torch.cat([restarts.new_ones((*restarts.shape[:-1], 1)), restarts], -1)


def read_layout(fields: Mapping[str, Any], tokens: Tensor, has_values: bool) -> Layout | None:
    """None if the batch says nothing about documents or padding. Several ways of saying it add up.

    ``tokens`` has the tokens' shape. Values are read only with ``has_values``, so the rest can be compiled.
    """
    shape, mask = tokens.shape, fields.get("attention_mask")
    given = {name: fields[name] for name in DOCUMENT_KEYS if fields.get(name) is not None}
    if (mask is None and not given) or not tokens.ndim or not tokens.numel():
        return None
    marks: list[Tensor] = []
    visible, positions, has_own_mask = None, None, mask is not None
    if isinstance(mask, Tensor) and mask.shape == shape and not (has_values and (mask < 0).any()):
        visible, has_own_mask = mask != 0, False
        marks.append(_changes(mask, visible))
    elif isinstance(mask, Tensor) and mask.ndim > len(shape) and mask.shape[-2:] == (shape[-1], shape[-1]):
        marks.append(_blocked_from_previous(mask, len(shape)))
    for name, value in given.items():
        if name == "position_ids":
            if _lines_up(value, shape):
                marks.append(document_starts(value, len(shape)))
                positions = value.long().expand(shape) if value.ndim <= len(shape) else None
        elif name in NUMBER_KEYS:
            if isinstance(value, Tensor) and value.shape == shape:  # one number a row names a record
                marks.append(_changes(value, None))
                if name.startswith("sequence_id"):  # these mark padding with -1
                    visible = value >= 0 if visible is None else visible & (value >= 0)
        elif (offsets := _offsets(name, value, tokens)) is not None:
            starts, inside = _from_offsets(name, offsets, tokens, visible, has_values)
            marks.append(starts)
            if not has_values or not inside.all():
                visible = inside if visible is None else visible & inside
    if not marks and not has_own_mask:
        return None
    seen = torch.ones(shape, dtype=torch.bool, device=tokens.device) if visible is None else visible
    starts = seen.cumsum(-1) == 1
    for mark in marks:
        starts = starts | mark
    return Layout(starts & seen, visible, positions, has_own_mask)


def _lines_up(positions: Any, shape: torch.Size) -> bool:
    if not isinstance(positions, Tensor) or positions.shape[-1:] != shape[-1:] or positions.ndim > len(shape) + 1:
        return False
    return all(size in (1, whole) for size, whole in zip(positions.shape[::-1], shape[::-1], strict=False))


def _changes(numbers: Tensor, visible: Tensor | None) -> Tensor:
    """True where a token's number differs from that of the last visible token."""
    steps = torch.arange(numbers.shape[-1], device=numbers.device)
    last = numbers if visible is None else numbers.gather(-1, (steps * visible).cummax(-1).values)
    return numbers != torch.cat([numbers[..., :1], last[..., :-1]], -1)


def _blocked_from_previous(mask: Tensor, ndim: int) -> Tensor:
    """For a sequence × sequence mask: True where a token sees itself, and not the token before it."""
    own, previous = mask.diagonal(0, -2, -1)[..., 1:], mask.diagonal(-1, -2, -1)
    blocked = own != previous
    if mask.is_floating_point():  # it holds 0 and 1, or is added to the scores
        blocked = ((own == 1) & (previous == 0)) | ((own > _BLOCKED) & (previous <= _BLOCKED))
    blocked = blocked.all(-2) if blocked.ndim > ndim else blocked  # over the heads
    return torch.cat([blocked.new_ones((*blocked.shape[:-1], 1)), blocked], -1)


def _offsets(name: str, value: Any, tokens: Tensor) -> Tensor | None:
    """Where the documents end, [documents] over the flattened tokens or [batch, documents] in each row."""
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
        rows = [torch.as_tensor(row).reshape(-1) for row in value]
        value = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    numbers = torch.as_tensor(value).to(tokens.device, non_blocking=True).long().clamp(min=0)  # padded with 0 or -1
    if name in OFFSET_KEYS:
        return numbers.cummax(-1).values
    # One length a row marks no documents, and may be the length of anything.
    return None if numbers.numel() <= tokens[..., 0].numel() else numbers.cumsum(-1)


def _from_offsets(
    name: str, offsets: Tensor, tokens: Tensor, visible: Tensor | None, has_values: bool
) -> tuple[Tensor, Tensor]:
    """The starts, and which tokens lie before the last offset."""
    rows = offsets.reshape(-1, offsets.shape[-1])
    width, end = tokens.numel() // len(rows), rows[:, -1:]
    places = torch.arange(width, device=tokens.device).expand(len(rows), -1)
    fits = len(rows) in (1, tokens[..., 0].numel())
    if fits and visible is not None:  # they may count only the tokens that the mask leaves
        seen = visible.reshape(len(rows), -1)
        places = torch.where(end == seen.sum(1, keepdim=True), (seen.cumsum(1) - 1).clamp(min=0), places)
    if not fits or (has_values and ((end > width) | (places[:, -tokens.shape[-1], None] > end)).any()):
        raise ValueError(
            f"{name} ends at {end.flatten().tolist()}, which does not fit tokens of shape {tuple(tokens.shape)}. "
            "Give one list over all tokens, or one for each row."
        )
    marked = torch.zeros(len(rows), width + 1, dtype=torch.bool, device=tokens.device)
    starts = marked.scatter(1, rows.clamp(max=width), True).gather(1, places)
    return starts.view(tokens.shape), (places < end).view(tokens.shape)


def _padding(row: int, start: int, end: int) -> list[Span]:
    return [Span(row, at, min(_PADDING_PIECE, end - at), True) for at in range(start, end, _PADDING_PIECE)]
