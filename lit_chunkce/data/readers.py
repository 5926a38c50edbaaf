"""Records from JSON and CSV files. A reader holds one record at a time, and says where each is."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lit_chunkce.data.files import Kind, kind_of, read_lines
from lit_chunkce.data.report import Report

Located = Iterator[tuple[str, Any]]  # where each record is, and the record

MAX_RECORD_CHARS = 64 * 2**20
_HEADER_LINES = 20  # how far down a table's header may be
_LEADING = "\ufeff\x1a"  # joined files have byte-order marks in the middle, and old ones end in Ctrl+Z
_BETWEEN_VALUES = re.compile(rf"[\s{_LEADING}]*")


def _check_size(chars: int, where: str) -> None:
    if chars > MAX_RECORD_CHARS:
        raise ValueError(
            f"{where}: the record is longer than {MAX_RECORD_CHARS:,} characters. Split it, or save its text as a "
            ".txt file, which has no limit."
        )


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if record[key] is not value and record[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
    return record


def read_json(path: Path, encoding: str | None = None) -> Located:
    """The records of JSON Lines, or of JSON that spreads them over lines or holds them in an array."""
    pieces = read_lines(path, encoding)
    for number, line in pieces:
        try:
            record = json.loads(line, object_pairs_hook=_record)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            yield f"{path}, line {number}", record
        else:
            yield from _JsonValues(path, number, line, pieces)


class _JsonValues:
    """The records from a line that is not one record, up to the next end of a line. An array may be of any size."""

    _decode = json.JSONDecoder(object_pairs_hook=_record).raw_decode

    def __init__(self, path: Path, number: int, text: str, pieces: Iterator[tuple[int, str]]) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._at, self._number = text, 0, number  # the number is that of the line at ``_at``

    def __iter__(self) -> Located:
        while sign := self._next_sign(read_on=False):
            if sign != "[":
                yield self._value()
                continue
            self._move(self._at + 1)
            sign = self._next_sign()
            while sign != "]":
                yield self._value()
                if (sign := self._next_sign()) == ",":
                    self._move(self._at + 1)
                    self._next_sign()
                elif sign != "]":
                    raise self._invalid("expecting a comma or the array's closing bracket", self._at)
            self._move(self._at + 1)

    def _value(self) -> tuple[str, Any]:
        where = f"{self._path}, line {self._number}"
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                place = error.pos - self._at
                # The text so far may end inside a string, or inside a word such as -Infinity.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                _check_size(len(self._text) - self._at, where)
                if not (may_go_on and self._read_more()):
                    raise self._invalid(error.msg.removesuffix(" at"), self._at + place) from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{where}: the record is not valid JSON ({error}).") from None
            else:
                _check_size(end - self._at, where)
                self._move(end)
                return where, value

    def _next_sign(self, read_on: bool = True) -> str:
        while True:
            self._move(_BETWEEN_VALUES.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not (read_on and self._read_more()):
                return self._text[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._at, self._number = to, self._number + self._text.count("\n", self._at, to)

    def _read_more(self) -> bool:
        """Double what is unread, so that a long record is parsed only a few times."""
        parts, size = [self._text[self._at :]], 0
        for _, piece in self._pieces:
            parts.append(piece)
            if (size := size + len(piece)) > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return size > 0

    def _invalid(self, cause: str, place: int) -> ValueError:
        number = self._number + self._text.count("\n", self._at, place)
        found = self._text[place : place + 40].partition("\n")[0]
        return ValueError(
            f"{self._path}, line {self._number}: the record is not valid JSON ({cause} at line {number}, where "
            f"{f'it reads {found!r}' if found else 'the line ends'})."
        )


class _Lines:
    """A file's whole lines for the CSV parser, which refuses a record that never ends."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding = path, encoding
        self.start = 1  # the first line of the record that is being parsed
        self.chars = 0  # read since then

    def __iter__(self) -> Iterator[str]:
        for _, pieces in itertools.groupby(read_lines(self.path, self.encoding), key=lambda pair: pair[0]):
            parts = []
            for _, piece in pieces:
                self.chars += len(piece)
                _check_size(self.chars, self.where())
                parts.append(piece)
            yield "".join(parts).lstrip(_LEADING)

    def where(self) -> str:
        return f"{self.path}, line {self.start}"


def read_table(
    path: Path, options: Mapping[str, Any], is_header: Callable[[list[str]], bool], report: Report
) -> Located:
    """The rows of a CSV or TSV file, each cell as the text that was typed.

    The header is the first line that names the columns of a record, and its delimiter is the file's.
    """
    pieces = _Lines(path, options.get("encoding"))
    lines = iter(pieces)
    quoting: Any = csv.QUOTE_MINIMAL if options.get("quoting", True) else csv.QUOTE_NONE
    delimiters = options.get("delimiter") or ("\t,;|" if kind_of(path) is Kind.TSV else ",;\t|")
    top = list(itertools.islice(lines, _HEADER_LINES))
    limit = csv.field_size_limit(MAX_RECORD_CHARS)
    try:
        filled = [(index, delimiter) for index, line in enumerate(top) if line.strip() for delimiter in delimiters]
        headers = (at for at in filled if is_header(next(csv.reader([top[at[0]]], delimiter=at[1], quoting=quoting))))
        # With no such line, the first one is the header, and the first record's error says what is missing.
        first = filled[0][0] if filled else 0
        above, delimiter = next(headers, (first, max(delimiters, key="".join(top[first : first + 1]).count)))
        for number, line in enumerate(top[:above], 1):
            if line.startswith("```"):  # in a table of one column, the closing fence would pass for a row
                raise ValueError(f"{path}, line {number}: the table is inside a Markdown fence. Remove both fences.")
            if line.strip(f"{delimiter} \n") and not line.lower().startswith("sep="):
                report.note("a line above a table's header is left out", f"{path}, line {number}")
        # If the header has a space after each delimiter, that is the file's style and no part of a cell.
        spaced = any(0 < line.count(delimiter) == line.count(f"{delimiter} ") for line in top[above : above + 1])
        if delimiter not in "".join(top[above : above + 1]):
            delimiter = "\0"  # with one column, a comma is part of the text. No file that is read holds this.
        rest = itertools.chain(top[above:], lines)
        rows = csv.reader(rest, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
        pieces.start = above + 1
        header = next(rows, [])
        while True:
            pieces.start, pieces.chars = above + rows.line_num + 1, 0
            if (row := next(rows, None)) is None:
                return
            if row == header:
                report.note("a row that repeats the table's header is left out", pieces.where())
            elif "".join(row).strip():
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"the row has {len(row)} cell(s), and the header {len(header)}")
                try:
                    record = _record([pair for pair in zip(header, row, strict=False) if pair[0].strip()])
                except ValueError as error:
                    raise ValueError(f"{pieces.where()}: {error}.") from None
                yield pieces.where(), record
    except csv.Error as error:
        raise ValueError(
            f"{pieces.where()}: {error}. A cell with the delimiter, a quote or a line break goes in double quotes. "
            'For other rules, give the source as {"name": {"path": ..., "delimiter": ";"}}, or with "quoting": false.'
        ) from None
    finally:
        csv.field_size_limit(limit)
