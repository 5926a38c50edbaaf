"""The kinds of files, and reading their lines."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

_PIECE_CHARS = 2**16
_ENCODING_ADVICE = (
    'Save the file as UTF-8 text, or state its encoding, as in {"name": {"path": ..., "encoding": "cp1252"}}. '
    'UTF-16 with no byte-order mark is "utf-16-le" or "utf-16-be".'
)
_NUL_ADVICE = f"If it is the only fault, remove it. {_ENCODING_ADVICE}"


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


KINDS = {".txt": Kind.TEXT, ".jsonl": Kind.JSON, ".ndjson": Kind.JSON, ".json": Kind.JSON}
KINDS |= {f".{kind.name.lower()}": kind for kind in Kind if kind > Kind.TEXT}


def kind_of(path: Path) -> Kind:
    """A file whose ending is not one of ``KINDS`` is plain text."""
    return KINDS.get(suffix_of(path), Kind.TEXT)


def suffix_of(path: Path) -> str:
    """The ending in lower case, before any .gz."""
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def stem_of(path: Path) -> str:
    """The name without its ending, and without any .gz."""
    return path.name[: len(os.path.splitext(path.name.lower().removesuffix(".gz"))[0])]


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line of a file with its number, ending in a line feed whatever the file has. A long one comes in pieces."""
    number = 1
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            with io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek(4)[:4])) as text:
                while piece := text.readline(_PIECE_CHARS):
                    if "\0" in piece:
                        raise ValueError(f"{path}, line {number}: a NUL byte, which no text has. {_NUL_ADVICE}")
                    yield number, piece
                    number += piece.endswith("\n")
        except UnicodeDecodeError as error:
            number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise ValueError(f"{path}, line {number}: not valid {error.encoding.upper()}. {_ENCODING_ADVICE}") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}, from line {number} on: the file is damaged or cut short ({error}).") from None


def read_stretch(path: Path, encoding: str | None, start: int, end: int) -> Iterator[str]:
    """The characters of a text file from ``start`` to ``end``, in pieces."""
    at = 0
    for _, piece in read_lines(path, encoding):
        if inside := piece[max(start - at, 0) : max(end - at, 0)]:
            yield inside
        at += len(piece)
