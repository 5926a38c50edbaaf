"""Deciding which tokens go in which row: windows over long documents, and packing."""

import bisect
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lit_chunkce.data.cache import TokenCache

Indices = NDArray[np.int64]

_OPEN_ROWS = 64  # packing looks at this many unfinished rows, which keeps its time linear
_DECODED_TOKENS = 2**18


@dataclass
class Layout:
    """Rows over one source.

    A window (document, start, first, end) has the inputs ``tokens[start:end]``. Input t has the target
    ``tokens[t + 1]``, and inputs before ``first`` are only context. Row r is ``windows[bounds[r]:bounds[r + 1]]``.
    """

    cache: TokenCache
    type_id: int
    windows: Indices
    bounds: Indices

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def row(self, index: int) -> list[list[int]]:
        windows: list[list[int]] = self.windows[self.bounds[index] : self.bounds[index + 1]].tolist()
        return windows

    def row_lengths(self) -> Indices:
        """Each row's input tokens, without padding."""
        ends = np.concatenate([[0], np.cumsum(self.windows[:, 3] - self.windows[:, 1])])
        return np.diff(ends[self.bounds])

    def cut_answers(self) -> int:
        """The number of answers that go on from one window into the next, in the documents that have a prompt."""
        documents, own = self.cache.documents, self.windows[:, 0]
        has_prompt = (documents["targets"] < documents["length"] - 1)[own]
        count, previous = 0, 0
        for first in np.sort(self.windows[has_prompt & (self.windows[:, 2] > documents["start"][own]), 2]).tolist():
            if self.cache.scored(first, first + 2).all():
                # A document's first token is never scored, so only one answer is scored all the way between two cuts.
                count += not (previous and self.cache.scored(previous, first).all())
                previous = first
        return count


def training_layout(cache: TokenCache, type_id: int, chosen: NDArray[np.bool_], seq_len: int, packing: bool) -> Layout:
    """Rows for training or validation, in which every target of the chosen documents appears once."""
    flat = array("q")
    for document, start, end, targets, _ in _documents(cache):
        if chosen[document]:
            # The end of an answer should see its prompt; for plain text the repeated context is not worth its cost.
            fill = targets < end - start
            for window in _rolling(start, end, seq_len, seq_len, fill):
                if end - start <= seq_len or _has_target(cache, window):
                    flat.extend((document, *window))
    windows = np.frombuffer(flat, dtype=np.int64).reshape(-1, 4)
    if not packing:
        return Layout(cache, type_id, windows, np.arange(len(windows) + 1))
    rows = _pack(windows[:, 3] - windows[:, 1], seq_len)
    bounds = np.concatenate([[0], np.cumsum(np.bincount(rows))])
    return Layout(cache, type_id, windows[np.argsort(rows, kind="stable")], bounds)


def scoring_layout(
    cache: TokenCache, type_id: int, chosen: NDArray[np.bool_], seq_len: int, stride: int, disjoint: bool
) -> Layout:
    """Rows for the test stage: one window each, without the end token that training adds."""
    flat = array("q")
    for document, start, end, _, end_added in _documents(cache):
        if not chosen[document]:
            continue
        end -= end_added
        if disjoint:
            windows = ((at, at, min(at + seq_len - 1, end)) for at in range(start, end, seq_len))
        for window in windows if disjoint else _rolling(start, end, seq_len, stride, fill=True):
            if _has_target(cache, window):
                flat.extend((document, *window))
    return Layout(cache, type_id, np.frombuffer(flat, dtype=np.int64).reshape(-1, 4), np.arange(len(flat) // 4 + 1))


def share_counts(layout: Layout, count: Callable[[Indices], Indices]) -> Indices:
    """Each window's bytes, characters and words: its document's, shared out by targets so that they add up.

    ``count`` gives the three for a run of token ids, and serves the documents that came as tokens.
    """
    shares = np.zeros((len(layout.windows), 3), dtype=np.int64)
    current, done = -1, 0
    for index, (document, _, first, end) in enumerate(layout.windows):
        if document != current:
            current, done = document, 0
            start, length, targets, counts, _, end_added = layout.cache.documents[document].tolist()
            total = targets - end_added
            if counts[0] < 0:
                counts = _count_tokens(layout.cache, start + 1, start + length, count)
        before, done = done, done + int(np.count_nonzero(layout.cache.scored(first + 1, end + 1)))
        shares[index] = [int(size) * done // total - int(size) * before // total for size in counts]
    return shares


def _count_tokens(cache: TokenCache, start: int, end: int, count: Callable[[Indices], Indices]) -> Indices:
    counts = np.array([0, 0, 1])
    for at in range(start, end, _DECODED_TOKENS):
        stop = min(at + _DECODED_TOKENS, end)
        counts += count(cache.tokens(at, stop)[cache.scored(at, stop)]) - [0, 0, 1]  # a word goes on across a block
    return counts


def _documents(cache: TokenCache) -> Iterator[tuple[int, int, int, int, bool]]:
    """Each document's index, the start and end of its inputs, its targets, and whether its end token was added."""
    for offset in range(0, len(cache.documents), 4096):
        block = cache.documents[offset : offset + 4096][["start", "length", "targets", "end_added"]].tolist()
        for index, (start, length, targets, end_added) in enumerate(block, offset):
            yield index, start, start + length - 1, targets, end_added


def _rolling(start: int, end: int, seq_len: int, stride: int, fill: bool) -> Iterator[tuple[int, int, int]]:
    first = start
    while first < end:
        stop = min(first + (seq_len if first == start else stride), end)
        yield max(start, stop - seq_len) if fill else first, first, stop
        first = stop


def _has_target(cache: TokenCache, window: tuple[int, int, int]) -> bool:
    return bool(cache.scored(window[1] + 1, window[2] + 1).any())


def _pack(lengths: Indices, seq_len: int) -> Indices:
    """The row of each window, by best fit. Nothing is cut to fill a row, so an answer stays with its prompt."""
    rows = np.empty(len(lengths), dtype=np.int64)
    open_rows: list[tuple[int, int]] = []  # (room left, row), sorted
    count = 0
    for index, length in enumerate(map(int, lengths)):
        place = bisect.bisect_left(open_rows, (length, 0))
        if place < len(open_rows):
            room, row = open_rows.pop(place)
        else:
            room, row, count = seq_len, count, count + 1
        rows[index] = row
        bisect.insort(open_rows, (room - length, row))
        if len(open_rows) > _OPEN_ROWS:
            del open_rows[0]
    return rows
