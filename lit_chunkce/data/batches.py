"""Rows of the token cache as tensors."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lit_chunkce.data.layout import Indices, Layout, share_counts
from lit_chunkce.data.token_records import IGNORE_INDEX

FILLER = -1  # the index of a row that scores nothing, and evens out the ranks
_COUNT_NAMES = ("num_bytes", "num_chars", "num_words")

Row = dict[str, torch.Tensor]


class RowDataset(Dataset[Row]):
    """The rows of several sources, one source after another.

    With ``count``, which measures a run of token ids, each row also has its bytes, characters and words.
    """

    def __init__(
        self,
        layouts: list[Layout],
        seq_len: int,
        pad_id: int,
        packed: bool,
        count: Callable[[Indices], Indices] | None = None,
        types: Sequence[str] = (),
    ) -> None:
        self.types = types
        self.seq_len = seq_len
        self.pad_id = pad_id
        self.packed = packed
        self._count = count
        self.set_layouts(layouts)

    def set_layouts(self, layouts: list[Layout]) -> None:
        """Change the rows in place, since a checkpoint may be loaded once there is a loader over them."""
        self.layouts = layouts
        self._counts = [share_counts(layout, self._count) for layout in layouts] if self._count else None
        self._starts = [0, *itertools.accumulate(map(len, layouts))]
        vars(self).pop("fingerprint", None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_count": None}  # a worker needs only the counts, and not the data module that made them

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what the rows hold. It is the same on every rank, and wherever the files and the cache are."""
        digest = hashlib.sha256()
        for layout in self.layouts:
            digest.update(layout.cache.fingerprint.encode())
            digest.update(np.ascontiguousarray(layout.windows, dtype="<i8").data)
            digest.update(np.ascontiguousarray(layout.bounds, dtype="<i8").data)
        return digest.hexdigest()

    @property
    def rescored_chats(self) -> bool:
        """Whether release 0.1.0, whose checkpoints have no fingerprint, may have scored these rows differently."""
        return any(layout.cache.summary["rescored_chats"] for layout in self.layouts)

    def longest_window(self) -> int:
        """The most tokens of one document that a row holds."""
        lengths = ((layout.windows[:, 3] - layout.windows[:, 1]).max(initial=0) for layout in self.layouts)
        return int(max(lengths, default=0))

    def longest_padding(self) -> int:
        """Of a packed row, where the padding takes positions as a document does."""
        shortest = [layout.row_lengths().min() for layout in self.layouts if len(layout) and self.packed]
        return self.seq_len - int(min(shortest, default=self.seq_len))

    def largest_id(self) -> int:
        return max((layout.cache.summary["largest_id"] for layout in self.layouts if len(layout)), default=0)

    def origin(self, index: int, column: int, first_tokens: list[int]) -> dict[str, Any]:
        """Where the document at this place of a row came from. Nothing if it does not start with these tokens."""
        source = max(bisect.bisect_right(self._starts, index) - 1, 0)
        layout, used = self.layouts[source], 0
        for document, start, _, end in [] if index == FILLER else layout.row(index - self._starts[source]):
            if used == column and layout.cache.tokens(start, end)[: len(first_tokens)].tolist() == first_tokens:
                offset = start - int(layout.cache.documents[document]["start"])
                name = self.types[layout.type_id] if self.types else layout.type_id
                return {"source": name, **layout.cache.origin(document), "token_offset": offset}
            used += end - start
        return {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        if not FILLER <= index < len(self):
            raise IndexError(index)
        source = max(bisect.bisect_right(self._starts, index) - 1, 0)
        layout, row = self.layouts[source], index - self._starts[source]
        inputs = np.full(self.seq_len, self.pad_id, dtype=np.int64)
        labels = np.full(self.seq_len, IGNORE_INDEX, dtype=np.int64)
        positions = np.empty(self.seq_len, dtype=np.int64)
        used = 0
        for _, start, first, end in [] if index == FILLER else layout.row(row):
            stop = used + end - start
            tokens = layout.cache.tokens(start, end + 1)
            inputs[used:stop], targets = tokens[:-1], tokens[first + 1 - start :]
            scored = layout.cache.scored(first + 1, end + 1)
            labels[stop - len(targets) : stop] = np.where(scored, targets, IGNORE_INDEX)
            positions[used:stop] = np.arange(end - start)
            used = stop
        positions[used:] = np.arange(self.seq_len - used)  # the padding is a document of its own

        item = {"input_ids": inputs, "shift_labels": labels, "type_ids": np.array(layout.type_id, dtype=np.int64)}
        if self.packed:
            item["position_ids"] = positions
        else:
            # A filler row attends to one token, since attention over none gives NaN.
            item["attention_mask"] = (np.arange(self.seq_len) < max(used, 1)).astype(np.int64)
        if self._counts is not None:
            for column, name in enumerate(_COUNT_NAMES):
                item[name] = np.array(0 if index == FILLER else self._counts[source][row, column], dtype=np.int64)
        return {name: torch.from_numpy(value) for name, value in item.items()}


def collate(rows: list[Row]) -> Row:
    """Stack rows. A padded batch is cut to its longest row."""
    batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    if "attention_mask" not in batch:
        return batch
    width = int(batch["attention_mask"].sum(dim=1).max())
    return {name: value[:, :width].contiguous() if value.ndim == 2 else value for name, value in batch.items()}
