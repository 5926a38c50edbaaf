"""Finding a source's files, and reading them as people save them."""

import codecs
import glob
import gzip
import io
import json
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_RECORD_CHARS = 64 * 2**20
_BLOCK_CHARS = 2**16
_TEXT_SUFFIXES = (".txt",)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KNOWN_KINDS = ".txt, .jsonl, .ndjson or .json, each with or without .gz"
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # joined files carry a byte-order mark in the middle


def find_files(location: str | os.PathLike[str]) -> list[Path]:
    """The files that a path, folder or glob names, in an order that is the same on every machine."""
    name = os.path.expanduser(location)
    if os.path.isfile(name):
        if _suffix(Path(name)) not in _TEXT_SUFFIXES + _JSON_SUFFIXES:
            raise ValueError(f"{name}: cannot tell the format from the name. Expected {_KNOWN_KINDS}.")
        return [Path(name)]
    found: set[Path] = set()
    for match in [name] if os.path.isdir(name) else glob.glob(name, recursive=True):
        inside = glob.glob(os.path.join(glob.escape(match), "**", "*"), recursive=True)
        found.update(Path(path) for path in [match, *inside] if not os.path.isdir(path))
    files = sorted(path for path in found if _suffix(path) in _TEXT_SUFFIXES + _JSON_SUFFIXES)
    if not files:
        raise FileNotFoundError(f"{name}: found no file there that is {_KNOWN_KINDS} (working folder: {Path.cwd()}).")
    if others := found.difference(files):
        warnings.warn(f"{name}: left out {len(others)} file(s) of other kinds, such as {min(others)}.", stacklevel=2)
    return files


def is_plain_text(path: Path) -> bool:
    return _suffix(path) in _TEXT_SUFFIXES


def read_blocks(path: Path) -> Iterator[str]:
    """A file's text in blocks, with no byte-order mark and with every line end as a line feed."""
    line = 1
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            encoding = _detect_encoding(stream.read(4096))
            stream.seek(0)
            # Bad bytes are let through as surrogates, so that their line is known.
            errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
            with io.TextIOWrapper(stream, encoding=encoding, errors=errors) as text:
                while block := text.read(_BLOCK_CHARS):
                    if bad := _NOT_TEXT.search(block):
                        line += block.count("\n", 0, bad.start())
                        cause = "a NUL byte" if bad.group() == "\0" else f"not valid {encoding[:6].strip('-').upper()}"
                        raise ValueError(f"{path}, line {line}: {cause}. Save the file as UTF-8 text.")
                    line += block.count("\n")
                    yield block
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:
            raise ValueError(f"{path}, from line {line} on: the file is damaged or cut short ({error}).") from None


def read_json_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each record and its line, from JSON Lines or from a JSON array, holding one record at a time."""
    scanner = _JsonScanner(path)
    while first := scanner.peek():
        if first != "[":
            yield scanner.line, scanner.value()
            continue
        scanner.skip()
        while scanner.peek() != "]":
            if not scanner.peek():
                raise ValueError(f"{path}, line {scanner.line}: the file ends before the array's closing bracket.")
            yield scanner.line, scanner.value()
            if scanner.peek() == ",":
                scanner.skip()
        scanner.skip()


def _suffix(path: Path) -> str:
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def _detect_encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows as NUL bytes on one side of each pair.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
    return record


class _JsonScanner:
    """A cursor over a file's JSON values that knows its line."""

    def __init__(self, path: Path) -> None:
        self.line = 1
        self._path = path
        self._blocks = read_blocks(path)
        self._buffer = ""
        self._at = 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys)

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            blank = _BLANK.match(self._buffer, self._at)
            assert blank is not None
            self._move_to(blank.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        where = f"{self._path}, line {self.line}"
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # The buffer may just end inside a string, an escape or a word such as `false`.
                may_continue = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if may_continue and len(self._buffer) - self._at > MAX_RECORD_CHARS:
                    raise ValueError(
                        f"{where}: the record is longer than {MAX_RECORD_CHARS:,} characters. Split it, or save its "
                        "text as a .txt file, which has no limit."
                    ) from None
                if may_continue and self._read_more():
                    continue
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                found = self._buffer[error.pos : error.pos + 30].split("\n")[0]
                cause = f"{error.msg.removesuffix(' at')} at line {line}, where it reads {found!r}"
                raise ValueError(f"{where}: the record is not valid JSON ({cause}).") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{where}: {error}.") from None
            self._move_to(end)
            return value

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        # Doubling keeps the time to parse a long record linear.
        wanted = min(len(rest), MAX_RECORD_CHARS - len(rest)) // _BLOCK_CHARS + 1
        more = "".join(next(self._blocks, "") for _ in range(wanted))
        if more:
            self._buffer, self._at = rest + more, 0
        return bool(more)
