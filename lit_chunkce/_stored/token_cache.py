"""Taking over token caches of earlier formats, so that a large corpus need not be tokenized again.

Each copier copies the three files of ``old`` to ``new``, and returns what it knows of their summary. It raises an
``OSError``, a ``ValueError`` or a ``KeyError`` if the folder is missing or damaged, or if its tokens may be wrong.
"""

import hashlib
import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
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


def take_over(
    earlier: Mapping[int, Path], new: Path, snapshot: Any, encoder: Any, new_report: Callable[[], Any]
) -> tuple[dict[str, Any], Any] | None:
    """Fill ``new`` from one of the folders of ``earlier`` formats, and return its summary and report.

    The source is read, but not tokenized. The last three are the ``Snapshot``, ``Encoder`` and ``Report`` of ``data``.
    """
    with suppress(OSError, ValueError, KeyError):
        tables = snapshot.stored_records(only_csv=True)
        summary, report = _copy_format_2(earlier[2], new, snapshot.stored_records(), tables), new_report()
        for where, document in snapshot.documents(report):
            report.count(document, where)
            if getattr(document, "messages", None) and not _is_written_as_before(document, encoder):
                raise ValueError("a chat is written differently now")
        report.stop_ids.update(dict(summary["stop_ids"]))
        report.chats, report.rescored_chats = summary["chats"], summary["rescored_chats"]
        return summary, report
    with suppress(OSError, ValueError, KeyError):
        report = new_report()
        summary = _copy_format_1(earlier[1], new, _sizes(snapshot, encoder, report))
        if encoder.end_id is not None:
            report.stop_ids[encoder.end_id] = summary["documents"]
        return summary, report
    return None


def _is_written_as_before(record: Any, encoder: Any) -> bool:
    """Format 2 escaped no tokens. Its own template wrote no names, and always the start token."""
    spelled: list[str] = []
    for value in (*(record.messages or ()), record.tools, record.variables):
        encoder.escaper.escape(value, spelled)
    has_names = any("name" in message for message in record.messages or ())
    return not spelled and (encoder.template.source is not None or (encoder.template.writes_bos and not has_names))


def _sizes(snapshot: Any, encoder: Any, report: Any) -> Iterator[list[int]]:
    """The bytes and characters of each document that has any text."""
    for where, document in snapshot.documents(report):
        report.count(document, where)
        if isinstance(document, Iterator):
            size, piece = np.zeros(3, dtype=np.int64), ""
            for piece in document:
                size += encoder.count(piece)
            if piece:
                yield (size[:2] + (not piece.endswith("\n"))).tolist()
        elif document.prompt or document.messages is not None or document.ids is not None:
            raise ValueError("not plain text")
        elif document.text:
            yield encoder.count(document.counted_text or document.text)[:2].tolist()


def _copy_format_2(old: Path, new: Path, stored_records: Iterable[Any], table_rows: Iterable[Any]) -> dict[str, Any]:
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


def _copy_format_1(old: Path, new: Path, sizes: Iterable[list[int]]) -> dict[str, Any]:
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
