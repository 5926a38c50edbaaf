"""One named source, as a stream of documents with a fingerprint of its content."""

import copy
import hashlib
import itertools
import json
import math
import os
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_chunkce.data import data_sets, readers
from lit_chunkce.data.checks import check_source_options
from lit_chunkce.data.files import Kind, kind_of, read_lines, read_stretch, stem_of, suffix_of
from lit_chunkce.data.folders import find_files
from lit_chunkce.data.records import Record, names_a_record, parse_record
from lit_chunkce.data.report import Report
from lit_chunkce.data.shards import Shard
from lit_chunkce.data.split_names import SPLIT_OF, splits_named

# A path, folder, glob or data set's name; one of those with options; several; or records.
# Path comes last, or jsonargparse saves a list as its str().
SourceLike = str | Mapping[str, Any] | Iterable[str | Mapping[str, Any] | Path] | Path
# A text file comes as its lines, since it may not fit in memory.
Document = Record | Iterator[str]
_TAIL = 0.02


class Source:
    """What the user gave under one name. ``purpose`` is "train", "val" or "test", and picks among its splits."""

    def __init__(
        self, name: str, content: SourceLike, fields: Mapping[str, str], ignored: Collection[str], purpose: str
    ) -> None:
        self.name, self.fields, self.purpose = name, dict(fields), purpose
        self.ignored = sorted({key.strip().lower() for key in ignored})
        self.options: Mapping[str, Any] = {}
        self.split: str | None = None  # of its files, if this is a part of a source
        self.splits_lone_file = False  # see has_tail
        self._parts: dict[str, Source] = {}
        self._found: dict[Path, str | None] | None = None
        self._unsteady = False
        self._locations: list[Any] = []
        self._records: Any = ()
        self._spool: str | None = None
        if isinstance(content, Mapping) and "path" in content:
            self.options = {key: value for key, value in content.items() if key != "path"}
            check_source_options(name, self.options)
            content = content["path"]
            if "split" in self.options and hasattr(content, "data") and hasattr(content, "num_rows"):
                content = data_sets.select_split(f"Source {name!r}", content, self.options["split"])
                self.options = {key: value for key, value in self.options.items() if key != "split"}
        if isinstance(content, str | os.PathLike):
            self._locations = [content]
        elif isinstance(content, Mapping | bytes) or not (
            isinstance(content, Iterable) or hasattr(content, "__getitem__")
        ):
            raise ValueError(
                f"Source {name!r} must be a path, a list of paths, a mapping with a 'path' or an iterable of records, "
                f"got {type(content).__name__}. From a dictionary of splits, pick one."
            )
        elif isinstance(content, list | tuple) and all(isinstance(item, str | os.PathLike) for item in content):
            self._locations = list(content)
        else:
            self._records = content
            if given := sorted(self.options.keys() & {"split", "config", "revision"}):
                raise ValueError(f"Source {name!r}: {given[0]} is for files and data sets, and this is records.")
        if "" in self._locations:
            raise ValueError(f"Source {name!r} is an empty string; expected a file, a folder or a glob.")

    def forget_files(self) -> None:
        """Look for the files again when they are next needed."""
        self._found, self._parts = None, {}

    def splits(self) -> set[str | None]:
        """The splits that the files' names show, if the source names none. None stands for files without one."""
        found = set() if "split" in self.options else set(self._files().values())
        return found if len(found) > 1 else set()

    def place(self) -> list[str]:
        """The parts of the source's one path, without an ending. Empty if it has several, or names its split."""
        if len(self._locations) != 1 or "split" in self.options:
            return []
        path = Path(self._locations[0])
        return [*path.parts[:-1], stem_of(path)]

    def part(self, split: str) -> "Source":
        """The source with only the files of one of its ``splits``, or with "all"."""
        if not self.splits():
            return self
        if split not in self._parts:
            self._parts[split] = copy.copy(self)
            self._parts[split].split = split
        return self._parts[split]

    def has_tail(self) -> bool:
        """Whether the source is one text file that is read as two documents, so that its end can be held out."""
        files = self._chosen_files() if self.splits_lone_file and not self.splits() else []
        return (
            len(files) == 1 and kind_of(files[0]) is Kind.TEXT and not any(map(data_sets.is_data_set, self._expanded()))
        )

    def locate(self) -> tuple[list[Path], dict[str, Any]]:
        """The files to read, and the data sets by name."""
        names = [name for name in self._expanded() if data_sets.is_data_set(name) and self.split in (None, "all")]
        return self._chosen_files(), {name: data_sets.open_data_set(name, self.options, self.purpose) for name in names}

    def read_file(self, path: Path, report: Report) -> readers.Located:
        """The records of a file that is not plain text, as it holds them."""
        if kind_of(path) is Kind.JSON:
            return readers.read_json(path, self.options.get("encoding"))
        if kind_of(path) in (Kind.CSV, Kind.TSV):
            return readers.read_table(path, self.options, lambda keys: names_a_record(keys, self.fields), report)
        return data_sets.read_arrow(path)

    def _expanded(self) -> list[str]:
        return [os.path.expanduser(location) for location in self._locations]

    def _files(self) -> dict[Path, str | None]:
        """Each file once, however many links lead to it, with the split that its place names."""
        if self._found is None:
            places: dict[str, tuple[Path, tuple[str, ...]]] = {}
            for location in (name for name in self._expanded() if not data_sets.is_data_set(name)):
                if self.options.keys() & {"config", "revision"}:
                    raise ValueError(f"{location}: config and revision are for data sets, and this names files.")
                # Among several folders, each one's own name may be that of a split.
                folder = (Path(location).name,) if len(self._locations) > 1 and os.path.isdir(location) else ()
                for path, place in find_files(location, self._holds_records).items():
                    # A train.py beside a test.py is no pair of splits.
                    name = (stem_of(path),) if kind_of(path) is not Kind.TEXT or suffix_of(path) == ".txt" else ()
                    places.setdefault(os.path.realpath(path), (path, (*folder, *place[:-1], *name)))
            paths = [path for path, _ in places.values()]
            splits = splits_named([place for _, place in places.values()], [kind_of(p) is not Kind.TEXT for p in paths])
            self._found = dict(zip(paths, splits, strict=True))
        return self._found

    def _chosen_files(self) -> list[Path]:
        files, asked = self._files(), self.split or self.options.get("split")
        present = set(files.values())
        wanted = SPLIT_OF.get(asked or "", asked or self.purpose)
        # Validation and testing pick their own files only from a source that has them, or that has some to train on.
        has_choice = len(present) > 1 and (present & {"train", wanted} or (wanted == "train" and None in present))
        if wanted == "all" or not (asked or has_choice):
            return list(files)
        also_unnamed = wanted == "train" or (not asked and "train" not in present)
        chosen = [path for path, split in files.items() if split == wanted or (also_unnamed and split is None)]
        if files and not chosen:
            raise ValueError(
                f"Source {self.name!r}: this names files, and none has a name that says {asked or wanted!r}. Name the "
                'files themselves, or a split that they have, as in {"name": {"path": ..., "split": "all"}}.'
            )
        return chosen

    def _holds_records(self, table: Path) -> bool:
        with suppress(ValueError):
            return any(
                names_a_record(list(row), self.fields)
                for _, row in itertools.islice(self.read_file(table, Report()), 1)
            )
        return False

    def parse(self, located: readers.Located) -> Iterator[tuple[str, Record]]:
        """Check each record, and say where one is that fails."""
        for where, raw in located:
            try:
                yield where, parse_record(raw, self.fields, self.ignored)
            except ValueError as error:
                raise ValueError(f"{where}: {error}.") from None

    def given_records(self) -> Iterator[tuple[str, Record]]:
        """The records that were passed as Python objects."""

        def where(number: int) -> str:
            return f"Source {self.name!r}, record {number}"

        schema = getattr(getattr(self._records, "features", None), "arrow_schema", None)
        rows = self._records if schema is None else data_sets.as_written(self._records, schema)
        parsed = self.parse((where(number), raw) for number, raw in enumerate(rows, 1))
        if not isinstance(self._records, Iterator) and not self._unsteady:
            yield from parsed
            return
        # Records are read twice, for the fingerprint and for the tokens, so those that come only once are kept on disk.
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

    def keep_next_pass(self) -> None:
        """For an iterable that gives other records each time."""
        self._unsteady = True


class Snapshot:
    """A source as it is now. Its ``fingerprint`` is a hash of all that is read; file names and dates take no part."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._files, self._data_sets = source.locate()
        self.has_tail = source.has_tail()
        tokens = [path for path in self._files if kind_of(path) in (Kind.NPY, Kind.BIN)]
        if tokens and (len(tokens) < len(self._files) or self._data_sets):
            raise ValueError(f"Source {source.name!r} has token shards, such as {tokens[0]}, among other data. Give "
                             "them a source of their own, or name the others by a glob.")  # fmt: skip
        self._stamps = self._stat_files()
        self.shards = [Shard.open(path, source.options.get("dtype")) for path in tokens]
        digest = self._hash_stored()
        for _, record in source.given_records():
            digest.update(_to_json(record).encode())
        self.fingerprint = digest.hexdigest()
        self._read = ""  # the fingerprint again, as of the end of documents()

    @property
    def names(self) -> list[str]:
        """What the place of a document may start with: each file, each data set, and the source for its records."""
        return [*map(str, self._files), *self._data_sets, f"Source {self.source.name!r}"]

    def documents(self, report: Report) -> Iterator[tuple[str, Document]]:
        """Each document, and where it is."""
        source, encoding = self.source, self.source.options.get("encoding")
        for path in self._files:
            if self.has_tail:
                size = sum(len(piece) for _, piece in read_lines(path, encoding))
                cut = size - math.ceil(_TAIL * size)
                yield from ((str(path), read_stretch(path, encoding, *ends)) for ends in ((0, cut), (cut, size)))
            elif kind_of(path) is Kind.TEXT:
                yield str(path), (piece for _, piece in read_lines(path, encoding))
            else:
                yield from self._records_of(str(path), source.read_file(path, report))
        for name, data_set in self._data_sets.items():
            yield from self._records_of(name, data_sets.read_dataset(name, data_set))
        digest = self._hash_stored()
        for where, record in source.given_records():
            digest.update(_to_json(record).encode())
            yield where, record
        self._read = digest.hexdigest()

    def has_changed(self) -> bool:
        """After reading: whether what was read may differ from what was hashed."""
        read = self._hash_stored().hexdigest() if self.shards else self._read
        return read != self.fingerprint or self._stamps != self._stat_files()

    def stored_records(self, only_csv: bool = False) -> Iterator[Any]:
        """The records as the files and data sets hold them."""
        kinds = (Kind.CSV, Kind.TSV) if only_csv else ()
        for path in self._files:
            if kind_of(path) in kinds or not (kinds or kind_of(path) is Kind.TEXT):
                yield from (raw for _, raw in self.source.read_file(path, Report()))
        for name, data_set in () if kinds else self._data_sets.items():
            yield from (raw for _, raw in data_sets.read_dataset(name, data_set))

    def _records_of(self, name: str, located: readers.Located) -> Iterator[tuple[str, Record]]:
        document = None
        for document in self.source.parse(located):
            yield document
        if document is None:  # often a failed export, so it is reported with the other empty records
            yield name, Record()

    def _stat_files(self) -> list[tuple[int, int, int]]:
        # A hash alone would miss a file that was changed and changed back.
        return [(stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, self._files)]

    def _hash_stored(self) -> "hashlib._Hash":
        digest = hashlib.sha256(json.dumps(self.source.fields, sort_keys=True).encode())
        if self.source.options:
            digest.update(json.dumps(self.source.options, sort_keys=True).encode())
        if self.has_tail:
            digest.update(f"tail {_TAIL}".encode())
        if self.source.ignored:
            digest.update(json.dumps(self.source.ignored).encode())
        for path in self._files:
            with path.open("rb") as file:
                digest.update(bytes([kind_of(path)]) + hashlib.file_digest(file, "sha256").digest())
        for data_set in self._data_sets.values():
            digest.update(str(data_set.features).encode())
            for batch in data_sets.dataset_batches(data_set):
                digest.update(batch.serialize())
        return digest


def _to_json(record: Record) -> str:
    # The later fields are left out while they are empty, so that plain text has the fingerprint it had in 0.1.0.
    later = ("variables", "ids", "scored", "notes", "starts", "label", "split")
    return json.dumps({k: v for k, v in vars(record).items() if v is not None or k not in later}, default=str)
