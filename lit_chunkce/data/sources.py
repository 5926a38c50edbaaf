"""One named source, as a stream of documents with a fingerprint of its content."""

import hashlib
import json
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lit_chunkce.data.files import find_files, is_plain_text, read_json_records
from lit_chunkce.data.records import Record, parse_record

# A path, folder or glob; several of them; or records. Path comes last, or jsonargparse saves a list as its str().
SourceLike = str | Iterable[str | Mapping[str, Any] | Path] | Path


class Source:
    def __init__(self, name: str, content: SourceLike, fields: Mapping[str, str]) -> None:
        self.name = name
        self.fields = dict(fields)
        self._locations: list[Any] = []
        self._records: Iterable[Any] = ()
        self._spool: str | None = None
        if isinstance(content, str | os.PathLike):
            self._locations = [content]
        elif isinstance(content, Mapping | bytes) or not (
            isinstance(content, Iterable) or hasattr(content, "__getitem__")
        ):
            raise ValueError(
                f"Source {name!r} must be a path, a list of paths or an iterable of records, got "
                f"{type(content).__name__}. From a dictionary of splits, pick one."
            )
        elif isinstance(content, list | tuple) and all(isinstance(item, str | os.PathLike) for item in content):
            self._locations = list(content)
        else:
            self._records = content
        if "" in self._locations:
            raise ValueError(f"Source {name!r} is an empty string; expected a file, a folder or a glob.")

    def fingerprint(self) -> str:
        """A hash of everything that is read. File names and dates take no part."""
        digest = hashlib.sha256(json.dumps(self.fields, sort_keys=True).encode())
        for path in self._files():
            with path.open("rb") as file:
                digest.update(bytes([is_plain_text(path)]) + hashlib.file_digest(file, "sha256").digest())
        for _, record in self._given_records():
            digest.update(_to_json(record).encode())
        return digest.hexdigest()

    def documents(self) -> Iterator[tuple[str, Record | Path]]:
        """Each document and where it is. A text file comes as its path, since it may not fit in memory."""
        for path in self._files():
            if is_plain_text(path):
                yield str(path), path
                continue
            empty = True
            for document in self._parse((f"{path}, line {line}", raw) for line, raw in read_json_records(path)):
                empty = False
                yield document
            if empty:  # often a failed export, so it is reported with the other empty records
                yield str(path), Record()
        yield from self._given_records()

    def _files(self) -> list[Path]:
        return list(dict.fromkeys(path for location in self._locations for path in find_files(location)))

    def _parse(self, located: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Record]]:
        for where, raw in located:
            try:
                yield where, parse_record(raw, self.fields)
            except ValueError as error:
                raise ValueError(f"{where}: {error}.") from None

    def _given_records(self) -> Iterator[tuple[str, Record]]:
        def where(number: int) -> str:
            return f"Source {self.name!r}, record {number}"

        parsed = self._parse((where(number), raw) for number, raw in enumerate(self._records, 1))
        if not isinstance(self._records, Iterator):
            yield from parsed
            return
        # A generator runs once, but is read twice: for the fingerprint, then for the tokens.
        if self._spool is None:
            descriptor, self._spool = tempfile.mkstemp(prefix="lit_chunkce-", suffix=".jsonl")
            weakref.finalize(self, Path(self._spool).unlink, missing_ok=True)
            with open(descriptor, "w", encoding="ascii") as spool:
                spool.writelines(_to_json(record) + "\n" for _, record in parsed)
                spool.write("end\n")
        with open(self._spool, encoding="ascii") as spool:
            for number, line in enumerate(spool, 1):
                if line == "end\n":
                    return
                yield where(number), Record(**json.loads(line))
        raise ValueError(f"Source {self.name!r} is a generator that failed part-way. Pass a new one.")


def _to_json(record: Record) -> str:
    return json.dumps(vars(record), default=str)
