"""Token shards: .npy and .bin files of token ids, which are read where they are and never copied."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lit_chunkce.data.files import Kind, kind_of

_BLOCK_TOKENS = 2**18
_LLMC_MARKS = (20240520, 20240801)  # the first int32 of the header that llm.c and modded-nanogpt write
_LLMC_HEADER_BYTES = 1024


@dataclass(frozen=True)
class Shard:
    """Where the ids are in a file. A two-dimensional array has rows of ``width`` tokens."""

    path: Path
    dtype: str
    offset: int
    length: int
    width: int

    @classmethod
    def open(cls, path: Path, dtype: str | None) -> "Shard":
        """Reads only the header. ``dtype`` is that of a .bin file; a .npy file states its own."""
        if path.suffix.lower() == ".gz":
            raise ValueError(f"{path}: a token shard is memory-mapped, so it cannot be compressed. Unpack it.")
        if kind_of(path) is Kind.NPY:
            try:
                array = np.lib.format.open_memmap(path, mode="r")
            except ValueError as error:
                raise ValueError(f"{path}: cannot be read as an array of token ids ({error}).") from None
            if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
                raise ValueError(
                    f"{path}: expected integers in one or two dimensions, in C order, got {array.dtype} {array.shape}."
                )
            return cls(path, array.dtype.str, array.offset, array.size, array.shape[-1])
        if dtype is None:
            raise ValueError(
                f"{path}: a .bin file does not say how wide its token ids are. State its dtype, by giving the source "
                f'as {{"path": "{path.name}", "dtype": "uint16"}}.'
            )
        size, width = path.stat().st_size, np.dtype(dtype).itemsize
        has_header = size >= _LLMC_HEADER_BYTES and np.fromfile(path, "<i4", 1)[0] in _LLMC_MARKS
        offset = _LLMC_HEADER_BYTES if has_header else 0
        length, spare = divmod(size - offset, width)
        if spare:
            raise ValueError(f"{path}: its {size:,} bytes are no whole number of {dtype}. Is it cut short?")
        shard = cls(path, dtype, offset, length, length)
        # Read at half their width, ids look like tokens with a 0 or 1 after each.
        head = shard.read(0, min(length, 4096))
        if width < 8 and length >= 64 and head[1::2].max() <= 3 < head[::2].max():
            raise ValueError(f"{path}: every second id is almost 0, so its dtype must be wider than {dtype}.")
        return shard

    def read(self, start: int, end: int) -> NDArray[np.int64]:
        """A copy of some ids. Unlike reading through a memory map, it leaves nothing resident."""
        offset = self.offset + start * np.dtype(self.dtype).itemsize
        return np.fromfile(self.path, self.dtype, end - start, offset=offset).astype(np.int64)

    def check(self, vocab_size: int) -> int:
        """Refuse an id that is not in the vocabulary, and return the largest."""
        largest = 0
        for at in range(0, self.length, _BLOCK_TOKENS):
            ids = self.read(at, min(at + _BLOCK_TOKENS, self.length))
            if len(wrong := np.flatnonzero((ids < 0) | (ids >= vocab_size))):
                raise ValueError(
                    f"{self.path}, token {at + wrong[0]:,}: the id {ids[wrong[0]]} is beyond the tokenizer's "
                    f"vocabulary of {vocab_size:,}. Check the dtype, and that this tokenizer made the file."
                )
            largest = max(largest, int(ids.max()))
        return largest

    def documents(self, start_id: int | None, end_id: int | None) -> Iterator[tuple[int, int, int, bool]]:
        """Each document's start, length and CRC-32, and whether an end token closes it.

        That end token also opens the next document, unless a start token does.
        """
        start = crc = 0
        for at in range(0, self.length, _BLOCK_TOKENS):
            ids = self.read(at, min(at + _BLOCK_TOKENS + 1, self.length))  # one more, to see what follows
            block = ids[:_BLOCK_TOKENS].astype("<u4")
            row_ends = np.arange(at + 1, at + 1 + len(block)) % self.width == 0
            ends = (np.flatnonzero(row_ends | (block == end_id)) + 1).tolist()
            for first, end in itertools.pairwise([0, *ends]):
                if at + end - start > 1:
                    crc = zlib.crc32(block[first:end].tobytes(), crc)
                    yield start, at + end - start, crc, bool(block[end - 1] == end_id)
                opens_itself = row_ends[end - 1] or ids[end] == start_id != end_id
                start, crc = at + end - (not opens_itself), 0
            crc = zlib.crc32(block[ends[-1] if ends else 0 :].tobytes(), crc)
