"""Hugging Face data sets, on disk or on the hub, and the rows of Parquet and Arrow files."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lit_chunkce._validation import require
from lit_chunkce.data.files import Kind, kind_of
from lit_chunkce.data.readers import Located
from lit_chunkce.data.split_names import SPLIT_NAMES

_BATCH_ROWS = 256
_HUB_NAME = re.compile(r"[\w][\w.-]*/[\w][\w.-]*")
_FILE_ENDING = re.compile(r"\.[A-Za-z]\w{0,7}$")


def _datasets(needed_by: object) -> Any:
    return require("datasets", f"Reading {needed_by}")


def is_data_set(location: str) -> bool:
    """Whether this is a ``save_to_disk`` folder, or a name on the hub."""
    if location.startswith("hf://") or _is_saved(location):
        return True
    # A mistyped path should get its own error, and should not be sent anywhere.
    if os.path.lexists(location.split("/")[0]) or glob.escape(location) != location:
        return False
    return bool(_HUB_NAME.fullmatch(location)) and not _FILE_ENDING.search(location)


def _is_saved(location: str) -> bool:
    saved = ("state.json", "dataset_info.json"), ("dataset_dict.json",)
    return any(all(os.path.isfile(os.path.join(location, name)) for name in names) for names in saved)


def open_data_set(location: str, options: Mapping[str, Any], purpose: str) -> Any:
    """The split that ``options`` name, or else the one for ``purpose``."""
    split = options.get("split")
    if _is_saved(location):
        if given := sorted(options.keys() & {"config", "revision"}):
            raise ValueError(f"{location}: {given[0]} is for data sets on the hub, and this is a saved folder.")
        found = _datasets(location).load_from_disk(location)
        if split:
            return select_split(location, found, split)
    else:
        datasets = _datasets(f"{location!r}, which is no file or folder here, from the hub")
        name = re.sub("^hf://(datasets/)?", "", location)
        try:
            found = datasets.load_dataset(name, options.get("config"), split=split, revision=options.get("revision"))
        except Exception as error:  # the hub's client has many types of its own
            raise FileNotFoundError(
                f"{location}: no such file or folder in {Path.cwd()}, and it does not load as a data set from the "
                f'hub ({error}). A config or split goes in {{"name": {{"path": ..., "config": ..., "split": ...}}}}.'
            ) from error
    if not isinstance(found, Mapping):
        return found
    for name in SPLIT_NAMES[purpose]:
        if name in found:
            return found[name]
    raise ValueError(
        f"{location} has the splits {list(found)}, and no {SPLIT_NAMES[purpose][0]!r}. "
        'Name one, as in {"name": {"path": ..., "split": ...}}.'
    )


def select_split(name: str, found: Any, split: str) -> Any:
    """The rows of a ``Dataset`` or a ``DatasetDict`` that a split names, such as "train[:80%]+test"."""
    datasets = _datasets(name)
    splits = found if isinstance(found, Mapping) else {str(found.split or "train").partition("[")[0]: found}
    if split == "all":
        return datasets.concatenate_datasets(list(splits.values()))
    if split in splits:
        return splits[split]
    try:
        parts = datasets.ReadInstruction.from_spec(split).to_absolute({key: len(rows) for key, rows in splits.items()})
    except ValueError as error:
        raise ValueError(f"{name} has the splits {list(splits)}, and no {split!r} ({error}).") from None
    return datasets.concatenate_datasets([splits[part.splitname].select(range(part.from_, part.to)) for part in parts])


def read_arrow(path: Path) -> Located:
    """The rows of a Parquet or Arrow file."""
    _datasets(path)
    import pyarrow.parquet

    number = 0
    with path.open("rb") as file:
        try:
            if kind_of(path) is Kind.PARQUET:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
            elif file.peek(6)[:6] == b"ARROW1":
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:  # Arrow's stream format, which datasets writes
                batches = pyarrow.ipc.open_stream(file)
            for number, row in enumerate(_rows(batches), 1):
                yield f"{path}, row {number}", row
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            kind = kind_of(path).name.title()
            raise ValueError(f"{path}, from row {number + 1} on: cannot be read as {kind} ({error}).") from None


def dataset_batches(dataset: Any) -> Iterator[Any]:
    """A ``datasets.Dataset`` as Arrow record batches."""
    return (batch for table in dataset.with_format("arrow").iter(_BATCH_ROWS) for batch in table.to_batches())


def read_dataset(name: str, dataset: Any) -> Located:
    """The rows of a ``datasets.Dataset``."""
    for number, row in enumerate(_rows(dataset_batches(dataset)), 1):
        yield f"{name}, row {number}", row


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from as_written(batch.slice(start, _BATCH_ROWS).to_pylist(), batch.schema, decode_json=True)


def as_written(rows: Iterable[Mapping[str, Any]], schema: Any, decode_json: bool = False) -> Iterator[dict[str, Any]]:
    """Rows without the nulls that Arrow adds, such as the arguments of every other tool in each tool call."""
    import pyarrow

    def restore(value: Any, kind: Any) -> Any:
        if isinstance(kind, pyarrow.StructType) and isinstance(value, dict):
            kinds = {field.name: field.type for field in kind}
            return {key: restore(item, kinds.get(key)) for key, item in value.items() if item is not None}
        if isinstance(kind, pyarrow.MapType) and isinstance(value, list):
            return {str(key): restore(item, kind.item_type) for key, item in value}
        if isinstance(value, list) and value and not isinstance(value[0], int):
            return [restore(item, getattr(kind, "value_type", None)) for item in value]
        is_json = decode_json and isinstance(value, str) and isinstance(kind, pyarrow.JsonType)
        return json.loads(value) if is_json else value

    columns = {field.name: field.type for field in schema}
    return ({key: restore(value, columns.get(key)) for key, value in row.items()} for row in rows)
