"""Reading a source without tokenizing it, to see whether a cache of an earlier format still holds its tokens."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lit_chunkce._stored.token_cache import copy_format_1, copy_format_2
from lit_chunkce.data.encoding import Encoder
from lit_chunkce.data.files import Kind
from lit_chunkce.data.records import Record
from lit_chunkce.data.report import Report
from lit_chunkce.data.sources import Snapshot


def take_over(
    earlier: Mapping[int, Path], new: Path, snapshot: Snapshot, encoder: Encoder
) -> tuple[dict[str, Any], Report] | None:
    """Fill ``new`` from one of the folders of ``earlier`` formats, and return its summary and report."""
    with suppress(OSError, ValueError, KeyError):
        tables = snapshot.stored_records((Kind.CSV, Kind.TSV))
        summary, report = copy_format_2(earlier[2], new, snapshot.stored_records(), tables), Report()
        for where, document in snapshot.documents(report):
            report.count(document, where)
            if isinstance(document, Record) and document.messages and not _is_written_as_before(document, encoder):
                raise ValueError("a chat is written differently now")
        report.stop_ids.update(dict(summary["stop_ids"]))
        report.chats, report.rescored_chats = summary["chats"], summary["rescored_chats"]
        return summary, report
    with suppress(OSError, ValueError, KeyError):
        report = Report()
        summary = copy_format_1(earlier[1], new, _sizes(snapshot, encoder, report))
        if encoder.end_id is not None:
            report.stop_ids[encoder.end_id] = summary["documents"]
        return summary, report
    return None


def _is_written_as_before(record: Record, encoder: Encoder) -> bool:
    """Format 2 escaped no tokens. Its own template wrote no names, and always the start token."""
    spelled: list[str] = []
    for value in (*(record.messages or ()), record.tools, record.variables):
        encoder.escaper.escape(value, spelled)
    has_names = any("name" in message for message in record.messages or ())
    return not spelled and (encoder.template.source is not None or (encoder.template.writes_bos and not has_names))


def _sizes(snapshot: Snapshot, encoder: Encoder, report: Report) -> Iterator[list[int]]:
    """The bytes and characters of each document that has any text."""
    for where, document in snapshot.documents(report):
        report.count(document, where)
        if not isinstance(document, Record):
            size, piece = np.zeros(3, dtype=np.int64), ""
            for piece in document:
                size += encoder.count(piece)
            if piece:
                yield (size[:2] + (not piece.endswith("\n"))).tolist()
        elif document.prompt or document.messages is not None or document.ids is not None:
            raise ValueError("not plain text")
        elif document.text:
            yield encoder.count(document.counted_text or document.text)[:2].tolist()
