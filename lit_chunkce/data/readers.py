"""Records from JSON, CSV, Parquet and Arrow files. A reader holds a few records at a time, and says where each is."""

import csv
import importlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import json_stream
from json_stream.select_tokenizer import default_tokenizer
from json_stream.tokenizer import TokenType

from lit_chunkce.data.files import Kind, kind_of, read_lines
from lit_chunkce.data.report import Report

Located = Iterator[tuple[str, Any]]  # where each record is, and the record

MAX_RECORD_CHARS = 64 * 2**20
_HEADER_LINES = 20  # how far down a table's header may be
_BATCH_ROWS = 256
_HALF_PAIR = re.compile(
    r"\\\\|\\ud[89ab]..\\ud[c-f]..|\\u(d[89a-f][0-9a-f]{2})", re.IGNORECASE
)  # group 1, if it is alone
_HIDDEN = "\ufdd0"  # Unicode keeps this character for a program's inner use


class _Lines:
    """A file's lines for a parser. It knows how far the parser has read, and refuses a record that never ends."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding = path, encoding
        self.number, self.text = 0, ""
        self.start: int | None = None  # the first line of the record that is being parsed
        self.failure: ValueError | None = None  # for parsers that wrap what their input raises
        self._chars = 0

    def __iter__(self) -> Iterator[str]:
        try:
            for number, text in read_lines(self.path, self.encoding):
                # Joined files have byte-order marks in the middle, and old ones end in Ctrl+Z.
                piece = text.lstrip("\ufeff\x1a") if number > self.number else text
                self.number, self.text, self._chars = number, text, self._chars + len(piece)
                if self._chars > MAX_RECORD_CHARS:
                    raise ValueError(
                        f"{self.where()}: the record is longer than {MAX_RECORD_CHARS:,} characters. Split it, or save "
                        "its text as a .txt file, which has no limit."
                    )
                if piece:
                    yield piece
        except ValueError as error:
            self.failure = error
            raise

    def where(self) -> str:
        return f"{self.path}, line {self.start or self.number}"

    def end_record(self) -> None:
        self.start, self._chars = None, 0


def read_json(path: Path, encoding: str | None = None) -> Located:
    """The records of JSON Lines, or of a JSON array."""
    lines = _Lines(path, encoding)
    try:
        for value in json_stream.load_many(_for_the_parser(lines), tokenizer=_without_last_commas):
            for record in value if isinstance(value, json_stream.base.StreamingJSONList) else [value]:
                lines.start = lines.number
                yield lines.where(), _plain(record)
                lines.end_record()
    except (ValueError, OSError, RecursionError) as error:
        if lines.failure or not lines.number:
            raise lines.failure or error from None
        cause = re.sub(r" at index \d+$| \(\d\)$", "", str(error))
        cause = cause.replace("Unterminated list at end of file", "the file ends before an array's closing bracket")
        place = f"at line {lines.number}, where it reads {lines.text.strip()[:40]!r}"
        raise ValueError(f"{lines.where()}: the record is not valid JSON ({cause} {place}).") from None


def _for_the_parser(pieces: Iterable[str]) -> Iterator[str]:
    """The parser refuses two things that do no harm: a byte-order mark where files were joined inside a line, and half
    of a surrogate pair, as in a title that was cut inside an emoji. ``_plain`` brings the half back."""
    held = ""
    for piece in itertools.chain(pieces, "\n"):
        if not (whole := piece.rstrip("\\u0123456789abcdefABCDEF")):  # a piece may end inside an escape
            held += piece
            continue
        text, held = held + whole, piece[len(whole) :]
        if "\ufeff" in text:
            text = re.sub(r'(?<=[}\]])\ufeff(?=\[?\s*(\{\s*("\w|\n)|\n))', "", text)
        yield _HALF_PAIR.sub(lambda escape: _HIDDEN + escape[1] if escape[1] else escape[0], text)


def _without_last_commas(file: Any) -> Iterator[tuple[int, Any]]:
    """The JSON tokens of a file, less a comma before a closing bracket, as files that were edited by hand have."""
    comma, *brackets = ((TokenType.OPERATOR, sign) for sign in ",]}")
    tokens = default_tokenizer(file)
    for token in tokens:
        if token == comma and (token := next(tokens, comma)) not in brackets:
            yield comma
        yield token


def _plain(value: Any) -> Any:
    if isinstance(value, str) and _HIDDEN in value:
        return re.sub(_HIDDEN + "(?i:(d[89a-f][0-9a-f]{2}))", lambda half: chr(int(half[1], 16)), value)
    if isinstance(value, json_stream.base.StreamingJSONObject):
        return _record((key, _plain(item)) for key, item in value.items())
    return [_plain(item) for item in value] if isinstance(value, json_stream.base.StreamingJSONList) else value


def _record(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
    return record


def read_table(
    path: Path, options: Mapping[str, Any], is_header: Callable[[list[str]], bool], report: Report
) -> Located:
    """The rows of a CSV or TSV file, each cell as the text that was typed.

    The header is the first line that names the columns of a record, and its delimiter is the file's.
    """
    pieces = _Lines(path, options.get("encoding"))
    lines = _whole_lines(pieces)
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
            if line.strip(f"{delimiter} \n") and not line.lower().startswith("sep="):
                report.note("a line above a table's header is left out", f"{path}, line {number}")
        # If the header has a space after each delimiter, that is the file's style and no part of a cell.
        spaced = any(0 < line.count(delimiter) == line.count(f"{delimiter} ") for line in top[above : above + 1])
        rest = itertools.chain(top[above:], lines)
        rows = csv.reader(rest, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
        pieces.start = above + 1
        header = next(rows, [])
        while True:
            pieces.end_record()
            pieces.start = above + rows.line_num + 1
            if (row := next(rows, None)) is None:
                return
            if row == header:
                report.note("a row that repeats the table's header is left out", pieces.where())
            elif "".join(row).strip():
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"the row has {len(row)} cell(s), and the header {len(header)}")
                yield pieces.where(), _record(pair for pair in zip(header, row, strict=False) if pair[0].strip())
    except (csv.Error, ValueError) as error:
        if pieces.failure:
            raise
        raise ValueError(
            f"{pieces.where()}: {error}. A cell with the delimiter, a quote or a line break goes in double quotes. "
            'For other rules, give the source as {"name": {"path": ..., "delimiter": ";"}}, or with "quoting": false.'
        ) from None
    finally:
        csv.field_size_limit(limit)


def _whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    line = ""
    for piece in pieces:
        line += piece
        if piece.endswith("\n"):
            yield line
            line = ""
    if line:
        yield line


def import_datasets(needed_by: object) -> ModuleType:
    """The ``datasets`` package, which is optional."""
    try:
        return importlib.import_module("datasets")
    except ImportError as error:
        raise ImportError(f"Reading {needed_by} needs the datasets package: pip install datasets") from error


def read_arrow(path: Path) -> Located:
    """The rows of a Parquet or Arrow file."""
    datasets = import_datasets(path)
    import pyarrow.parquet

    number = 0
    with path.open("rb") as file:
        try:
            if kind_of(path) is Kind.PARQUET:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                schema, batches = table.schema_arrow, table.iter_batches(_BATCH_ROWS, use_threads=False)
            elif file.peek(6)[:6] == b"ARROW1":
                table = pyarrow.ipc.open_file(file)
                schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
            else:  # Arrow's stream format, which datasets writes
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            for number, row in enumerate(_rows(batches, datasets.Features.from_arrow_schema(schema)), 1):
                yield f"{path}, row {number}", row
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            kind = kind_of(path).name.title()
            raise ValueError(f"{path}, from row {number + 1} on: cannot be read as {kind} ({error}).") from None


def dataset_batches(dataset: Any) -> Iterator[Any]:
    """A ``datasets.Dataset`` as Arrow record batches."""
    return (batch for table in dataset.with_format("arrow").iter(_BATCH_ROWS) for batch in table.to_batches())


def read_dataset(name: str, dataset: Any) -> Located:
    """The rows of a ``datasets.Dataset``."""
    for number, row in enumerate(_rows(dataset_batches(dataset), dataset.features), 1):
        yield f"{name}, row {number}", row


def _rows(batches: Iterable[Any], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                yield as_written(row, features, decode_json=True)


def as_written(row: Mapping[str, Any], features: Mapping[str, Any], decode_json: bool = False) -> dict[str, Any]:
    """A row without the nulls that Arrow adds, such as the arguments of every other tool in each tool call."""

    def restore(value: Any, feature: Any) -> Any:
        if isinstance(value, dict) and isinstance(feature, Mapping):
            return {key: restore(item, feature.get(key)) for key, item in value.items() if item is not None}
        if isinstance(value, list) and value and not isinstance(value[0], int):
            return [restore(item, getattr(feature, "feature", None)) for item in value]
        is_json = decode_json and isinstance(value, str) and type(feature).__name__ == "Json"
        return json.loads(value) if is_json else value

    return {key: restore(value, features.get(key)) for key, value in row.items()}
