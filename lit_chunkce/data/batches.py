"""Rows of the token cache as tensors."""

import bisect
import itertools

import numpy as np
import torch
from torch.utils.data import Dataset

from lit_chunkce.data.layout import Layout, share_counts

IGNORE_INDEX = -100
FILLER = -1  # the index of a row that scores nothing, and evens out the ranks
_COUNT_NAMES = ("num_bytes", "num_chars", "num_words")

Row = dict[str, torch.Tensor]


class RowDataset(Dataset[Row]):
    """The rows of several sources, one source after another."""

    def __init__(self, layouts: list[Layout], seq_len: int, pad_id: int, packed: bool, counted: bool = False) -> None:
        self.layouts = layouts
        self.seq_len = seq_len
        self.pad_id = pad_id
        self.packed = packed
        self._counts = [share_counts(layout) for layout in layouts] if counted else None
        self._starts = [0, *itertools.accumulate(map(len, layouts))]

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
            inputs[used:stop] = layout.cache.tokens[start:end]
            targets = layout.cache.tokens[first + 1 : end + 1].astype(np.int64)
            scored = layout.cache.scored[first + 1 : end + 1]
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
