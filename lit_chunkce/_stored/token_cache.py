"""Taking over token caches of earlier formats, so that a large corpus need not be tokenized again.

Each function copies the three files of ``old`` to ``new``, and returns what it knows of their summary. It raises an
``OSError``, a ``ValueError`` or a ``KeyError`` if the folder is missing or damaged, or if its tokens may be wrong.
"""

import hashlib
import json
import re
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

# An entry of documents.bin, in all formats.
DOCUMENT = np.dtype(
    [("start", "<i8"), ("length", "<i8"), ("targets", "<i8"), ("counts", "<i8", 3), ("crc", "<u4"), ("end_added", "?")]
)
_FILES = ("tokens.bin", "scored.bin", "documents.bin")
_BLOCK_TOKENS = 2**20
# Keys of a record or a message that format 2 passed over. A table's cell has its quotes escaped.
_UNREAD_IN_FORMAT_2 = re.compile(
    r'"\s*(system\w*|functions|input_ids|\w*loss_\w+|masked|train\w+|label)\s*\\?":', re.IGNORECASE
)


def copy_format_2(old: Path, new: Path, stored_records: Iterable[Any], table_rows: Iterable[Any]) -> dict[str, Any]:
    """``stored_records`` are the source's records as its files hold them, and ``table_rows`` those from CSV files."""
    summary: dict[str, Any] = json.loads((old / "summary.json").read_bytes())
    if summary["chats"] and summary["notes"]:
        raise ValueError("its template may have dropped parts of a chat")
    if any(len(row) == 1 for row in table_rows):
        raise ValueError("a table with one column may have lost commas")
    if any(_UNREAD_IN_FORMAT_2.search(json.dumps(record, default=str)) for record in stored_records):
        raise ValueError("a key may have been passed over")
    for name in _FILES:
        with open(shutil.copyfile(old / name, new / name), "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != summary["checksums"][name]:
                raise ValueError("damaged")
    return summary


def copy_format_1(old: Path, new: Path, sizes: Iterable[list[int]]) -> dict[str, Any]:
    """For plain text only: format 1 may hold wrong masks for chats, and wrong byte counts after a prompt.

    It has no checksums, so each document is compared with its CRC, and with its bytes and characters in ``sizes``.
    """
    summary: dict[str, Any] = json.loads((old / "summary.json").read_bytes())
    if summary["chats"]:
        raise ValueError("not plain text")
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
    if at != summary["tokens"]:
        raise ValueError("cut short")
    for name in _FILES:
        shutil.copyfile(old / name, new / name)
    return summary | {"largest_id": largest}
