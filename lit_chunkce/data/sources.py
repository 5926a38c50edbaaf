"""One named source, as a stream of documents with a fingerprint of its content."""

import glob
import hashlib
import json
import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lit_chunkce.data import readers
from lit_chunkce.data.checks import check_source_options
from lit_chunkce.data.files import Kind, find_files, kind_of, read_lines
from lit_chunkce.data.records import Record, names_a_record, parse_record
from lit_chunkce.data.report import Report
from lit_chunkce.data.shards import Shard

# A path, folder, glob or data set's name; one of those with options; several; or records.
# Path comes last, or jsonargparse saves a list as its str().
SourceLike = str | Mapping[str, Any] | Iterable[str | Mapping[str, Any] | Path] | Path
# A text file comes as its lines, since it may not fit in memory.
Document = Record | Iterator[str]

_HUB_NAME = re.compile(r"[\w][\w.-]*/[\w][\w.-]*")
_FILE_ENDING = re.compile(r"\.[A-Za-z]\w{0,7}$")
_SPLIT_NAMES = {"train": ("train",), "val": ("validation", "valid", "val", "dev"), "test": ("test",)}


class Source:
    """What the user gave under one name. ``purpose`` is "train", "val" or "test", and picks a data set's split."""

    options: Mapping[str, Any] = {}
    purpose = "train"
    _unsteady = False

    def __init__(self, name: str, content: SourceLike, fields: Mapping[str, str], purpose: str) -> None:
        self.name, self.fields, self.purpose = name, dict(fields), purpose
        self._locations: list[Any] = []
        self._records: Any = ()
        self._spool: str | None = None
        if isinstance(content, Mapping) and "path" in content:
            self.options = {key: value for key, value in content.items() if key != "path"}
            check_source_options(name, self.options)
            content = content["path"]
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
        if "" in self._locations:
            raise ValueError(f"Source {name!r} is an empty string; expected a file, a folder or a glob.")

    def locate(self) -> tuple[list[Path], dict[str, Any]]:
        """The source's files, each once however many links lead to it, and its data sets by name."""
        files: dict[str, Path] = {}
        data_sets = {}
        for location in (os.path.expanduser(given) for given in self._locations):
            if (data_set := self._open_data_set(location)) is not None:
                data_sets[location] = data_set
                continue
            if self.options.keys() & {"split", "config", "revision"}:
                raise ValueError(f"{location}: split, config and revision are for data sets, and this names files.")
            for path in find_files(location):
                files.setdefault(os.path.realpath(path), path)
        return list(files.values()), data_sets

    def _open_data_set(self, location: str) -> Any:
        """The ``save_to_disk`` folder or the hub data set that ``location`` names, if it names one."""
        split = self.options.get("split")
        saved = ("state.json", "dataset_info.json"), ("dataset_dict.json",)
        if any(all(os.path.isfile(os.path.join(location, name)) for name in names) for names in saved):
            found = readers.import_datasets(location).load_from_disk(location)
        elif self._is_hub_name(location):
            datasets = readers.import_datasets(f"{location!r}, which is no file or folder here, from the hub")
            name, revision = self.options.get("config"), self.options.get("revision")
            try:
                found = datasets.load_dataset(
                    re.sub("^hf://(datasets/)?", "", location), name, split=split, revision=revision
                )
            except Exception as error:  # the hub's client has many types of its own
                raise FileNotFoundError(
                    f"{location}: no such file or folder in {Path.cwd()}, and it does not load as a data set from the "
                    f"hub ({error}). A config or split goes in "
                    '{"name": {"path": ..., "config": ..., "split": ...}}.'
                ) from error
        else:
            return None
        if not isinstance(found, Mapping):
            return found
        for name in [split] if split else _SPLIT_NAMES[self.purpose]:
            if name in found:
                return found[name]
        raise ValueError(
            f"{location} has the splits {list(found)}, and no {split or _SPLIT_NAMES[self.purpose][0]!r}. "
            'Name one, as in {"name": {"path": ..., "split": ...}}.'
        )

    def _is_hub_name(self, location: str) -> bool:
        # A mistyped path should get its own error, and should not be sent anywhere.
        if location.startswith("hf://"):
            return True
        if os.path.lexists(location.split("/")[0]) or glob.escape(location) != location:
            return False
        return bool(_HUB_NAME.fullmatch(location)) and not _FILE_ENDING.search(location)

    def parse(self, located: readers.Located) -> Iterator[tuple[str, Record]]:
        """Check each record, and say where one is that fails."""
        for where, raw in located:
            try:
                yield where, parse_record(raw, self.fields)
            except ValueError as error:
                raise ValueError(f"{where}: {error}.") from None

    def given_records(self) -> Iterator[tuple[str, Record]]:
        """The records that were passed as Python objects."""

        def where(number: int) -> str:
            return f"Source {self.name!r}, record {number}"

        features = getattr(self._records, "features", None)
        rows = (readers.as_written(row, features) if isinstance(features, Mapping) else row for row in self._records)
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

    def documents(self, report: Report) -> Iterator[tuple[str, Document]]:
        """Each document, and where it is."""
        source, encoding = self.source, self.source.options.get("encoding")
        for path in self._files:
            if kind_of(path) is Kind.TEXT:
                yield str(path), (piece for _, piece in read_lines(path, encoding))
            else:
                yield from self._records_of(str(path), self._read_file(path, report))
        for name, data_set in self._data_sets.items():
            yield from self._records_of(name, readers.read_dataset(name, data_set))
        digest = self._hash_stored()
        for where, record in source.given_records():
            digest.update(_to_json(record).encode())
            yield where, record
        self._read = digest.hexdigest()

    def has_changed(self) -> bool:
        """After reading: whether what was read may differ from what was hashed."""
        read = self._hash_stored().hexdigest() if self.shards else self._read
        return read != self.fingerprint or self._stamps != self._stat_files()

    def _read_file(self, path: Path, report: Report) -> readers.Located:
        options, fields = self.source.options, self.source.fields
        if kind_of(path) is Kind.JSON:
            return readers.read_json(path, options.get("encoding"))
        if kind_of(path) in (Kind.CSV, Kind.TSV):
            return readers.read_table(path, options, lambda keys: names_a_record(keys, fields), report)
        return readers.read_arrow(path)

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
        for path in self._files:
            with path.open("rb") as file:
                digest.update(bytes([kind_of(path)]) + hashlib.file_digest(file, "sha256").digest())
        for data_set in self._data_sets.values():
            digest.update(str(data_set.features).encode())
            for batch in readers.dataset_batches(data_set):
                digest.update(batch.serialize())
        return digest


def _to_json(record: Record) -> str:
    # The later fields are left out while they are empty, so that plain text has the fingerprint it had in 0.1.0.
    later = ("variables", "ids", "scored", "notes")
    return json.dumps({k: v for k, v in vars(record).items() if v is not None or k not in later}, default=str)
