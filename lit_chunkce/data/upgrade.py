"""Taking over a token cache of format 1, so that a large corpus need not be tokenized again.

Only plain text is taken over: format 1 may hold wrong masks for chats, and wrong byte counts after a prompt. It has no
checksums either, so every document is compared with its CRC, and its size with the source.
"""

import json
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lit_chunkce.data.encoding import Encoder
from lit_chunkce.data.records import Record
from lit_chunkce.data.report import Report
from lit_chunkce.data.sources import Snapshot

# An entry of documents.bin, in both formats.
DOCUMENT = np.dtype(
    [("start", "<i8"), ("length", "<i8"), ("targets", "<i8"), ("counts", "<i8", 3), ("crc", "<u4"), ("end_added", "?")]
)
_BLOCK_TOKENS = 2**20


def copy_first_version(
    old: Path, new: Path, snapshot: Snapshot, encoder: Encoder, report: Report
) -> dict[str, int] | None:
    """Copy the files of ``old`` to ``new`` and return their totals, or return None if they may not be right."""
    try:
        summary = json.loads((old / "summary.json").read_bytes())
        if summary["chats"]:
            return None
        totals = {key: summary[key] for key in ("documents", "tokens", "skipped_records", "unknown_tokens")}
        totals["largest_id"] = _verify(old, totals["tokens"], _sizes(snapshot, encoder, report), encoder, report)
        for name in ("tokens.bin", "scored.bin", "documents.bin"):
            shutil.copyfile(old / name, new / name)
    except (OSError, ValueError, KeyError):
        return None
    return totals


def _sizes(snapshot: Snapshot, encoder: Encoder, report: Report) -> Iterator[list[int]]:
    """The bytes and characters of each document that has any text."""
    for where, document in snapshot.documents(report):
        report.records += 1
        if not isinstance(document, Record):
            size, piece = np.zeros(3, dtype=np.int64), ""
            for piece in document:
                size += encoder.count(piece)
            if piece:
                yield (size[:2] + (not piece.endswith("\n"))).tolist()
            continue
        if document.prompt or document.messages is not None or document.ids is not None:
            raise ValueError("not plain text")
        for note in document.notes or ():
            report.note(note, where)
        if document.text:
            yield encoder.count(document.counted_text or document.text)[:2].tolist()


def _verify(old: Path, total: int, sizes: Iterator[list[int]], encoder: Encoder, report: Report) -> int:
    """The largest token id. Raises a ``ValueError`` at the first thing that is not as it must be."""
    at = largest = 0
    with (old / "tokens.bin").open("rb") as tokens, (old / "scored.bin").open("rb") as scored:
        for entry, size in zip(np.fromfile(old / "documents.bin", DOCUMENT), sizes, strict=True):
            length, crc, targets = int(entry["length"]), 0, 0
            for start in range(0, length, _BLOCK_TOKENS):
                count = min(_BLOCK_TOKENS, length - start)
                ids = np.frombuffer(tokens.read(4 * count), "<u4", count)
                crc, largest = zlib.crc32(ids.tobytes(), crc), max(largest, int(ids.max()))
                targets += scored.read(count).count(1)
            found = [at, targets, targets + 1, crc, *size]
            if found != [entry["start"], entry["targets"], length, entry["crc"], *entry["counts"][:2]]:
                raise ValueError("damaged, or made from other text")
            at += length
            report.stop_ids.update([] if encoder.end_id is None else [encoder.end_id])
    if at != total:
        raise ValueError("cut short")
    return largest
