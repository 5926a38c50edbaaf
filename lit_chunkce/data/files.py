"""Finding a source's files, and reading their lines."""

import glob
import gzip
import io
import json
import os
import warnings
import zlib
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

_PIECE_CHARS = 2**16
_ENCODING_ADVICE = (
    'Save the file as UTF-8 text, or state its encoding, as in {"name": {"path": ..., "encoding": "cp1252"}}. '
    'UTF-16 with no byte-order mark is "utf-16-le" or "utf-16-be".'
)


class Kind(IntEnum):
    """How a file is read. The numbers are part of the cache's key."""

    JSON = 0
    TEXT = 1
    CSV = 2
    TSV = 3
    PARQUET = 4
    ARROW = 5
    NPY = 6
    BIN = 7


_KINDS = {".txt": Kind.TEXT, ".jsonl": Kind.JSON, ".ndjson": Kind.JSON, ".json": Kind.JSON}
_KINDS |= {f".{kind.name.lower()}": kind for kind in Kind if kind > Kind.TEXT}
_EXPECTED = ", ".join(_KINDS)
# A path with any other ending may be records under an odd name, which must not be taken for prose.
_PROSE_AND_CODE = (".md", ".markdown", ".rst", ".tex", ".py", ".c", ".h", ".cpp", ".rs", ".go", ".java", ".js", ".ts")


def kind_of(path: Path) -> Kind:
    """The kind of a file that ``find_files`` gave."""
    return _KINDS.get(_suffix(path), Kind.TEXT)


def find_files(location: str) -> list[Path]:
    """The files that a path, folder or glob names, in an order that is the same on every machine.

    A glob that spells out an ending, as ``*.md`` does, gives files of that kind, whatever it is.
    """
    if os.path.isfile(location):
        if _suffix(Path(location)) not in (*_KINDS, *_PROSE_AND_CODE):
            raise ValueError(
                f"{location}: cannot tell the format from the name. Expected one of {_EXPECTED}, with or without .gz. "
                "To read it as plain text, name it by a glob that spells out its ending."
            )
        return [Path(location)]
    matches = [location] if os.path.isdir(location) else sorted(glob.glob(location, recursive=True))
    if not matches and glob.escape(location) == location:
        raise FileNotFoundError(f"{location}: found no file or folder of that name (working folder: {Path.cwd()}).")
    direct = {Path(match) for match in matches if not os.path.isdir(match)}
    seen: set[str] = set()
    found = direct | {path for match in matches if os.path.isdir(match) for path in _walk(match, seen)}
    name, ending = Path(location).name, _suffix(Path(location))
    named = direct if (ending and "*" not in ending) or glob.escape(name) == name else set()
    # Beside text and JSON files, a table is more often an index or a copy of them than more data.
    known = {path for path in found if _suffix(path) in _KINDS}
    files = named | ({path for path in known if kind_of(path) <= Kind.TEXT} or known)
    if not files:
        raise FileNotFoundError(
            f"{location}: found no file there that is one of {_EXPECTED} (working folder: {Path.cwd()}). "
            "Other text files are read when a glob names them, as '**/*.md' does."
        )
    if others := found - files:
        warnings.warn(
            f"{location}: left out {len(others)} file(s) of other kinds, such as {min(others)}. "
            "To read them too, add a glob that names their ending.",
            stacklevel=2,
        )
    return sorted(files)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line of a file with its number, ending in a line feed whatever the file has. A long one comes in pieces."""
    number = 1
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            with io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek(4)[:4])) as text:
                while piece := text.readline(_PIECE_CHARS):
                    if "\0" in piece:
                        raise ValueError(f"{path}, line {number}: a NUL byte. {_ENCODING_ADVICE}")
                    yield number, piece
                    number += piece.endswith("\n")
        except UnicodeDecodeError as error:
            number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise ValueError(f"{path}, line {number}: not valid {error.encoding.upper()}. {_ENCODING_ADVICE}") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}, from line {number} on: the file is damaged or cut short ({error}).") from None


def _walk(folder: str, seen: set[str]) -> Iterator[Path]:
    """The files under a folder that are not hidden. Links are followed, and no folder is entered twice."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _suffix(path: Path) -> str:
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]
