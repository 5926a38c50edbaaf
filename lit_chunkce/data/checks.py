"""Checks on the data module's arguments."""

import codecs
import math
from collections.abc import Mapping
from typing import Any

from lit_chunkce.data.records import FIELD_NAMES

_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
_SOURCE_OPTIONS = {
    "split": str, "config": str, "revision": str, "dtype": str, "encoding": str, "delimiter": str, "quoting": bool,
}  # fmt: skip


def check_sources(groups: Mapping[str, Any]) -> list[str]:
    """Return the dataset types: every source's name, in order of first mention."""
    example = '{"chat": "chats.jsonl"}'
    for argument, group in groups.items():
        if group is not None and not (isinstance(group, Mapping) and all(isinstance(n, str) and n for n in group)):
            raise ValueError(f"{argument} must map names to sources, as in {example}; got {repr(group)[:80]}.")
    types = list(dict.fromkeys(name for group in groups.values() for name in group or ()))
    if not types:
        raise ValueError(f"There is no data. Name it in `sources`, as in --data.sources '{example}'.")
    return types


def check_weights(weights: Mapping[str, float] | None, names: list[str]) -> None:
    if weights is None:
        return
    if set(weights) != set(names):
        raise ValueError(f"weights must name exactly the sources {names}, got {list(weights)}.")
    if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
        raise ValueError(f"weights must be finite, at least 0 and not all 0, got {dict(weights)}.")


def check_names(**arguments: Any) -> None:
    for argument, names in arguments.items():
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{argument} must be a list of strings, got {names!r}.")


def check_fields(fields: Mapping[str, Any], types: list[str]) -> None:
    for key, value in fields.items():
        if isinstance(value, Mapping):
            if key not in types:
                raise ValueError(f"fields has a mapping under {key!r}, which is not one of the sources {types}.")
            check_fields(value, [])
        elif key not in FIELD_NAMES or not isinstance(value, str):
            raise ValueError(f"fields maps one of {', '.join(FIELD_NAMES)} to your key, got {key!r}: {value!r}.")


def fields_for(name: str, fields: Mapping[str, str | Mapping[str, str]]) -> dict[str, str]:
    shared = {key: value for key, value in fields.items() if isinstance(value, str)}
    own = fields.get(name)
    return {**shared, **own} if isinstance(own, Mapping) else shared


def check_source_options(name: str, options: Mapping[str, Any]) -> None:
    """What a source's mapping holds besides its ``path``."""
    for key, value in options.items():
        if key not in _SOURCE_OPTIONS:
            raise ValueError(f"Source {name!r} has the option {key!r}; expected one of {', '.join(_SOURCE_OPTIONS)}.")
        if not isinstance(value, _SOURCE_OPTIONS[key]):
            raise ValueError(f"Source {name!r}: {key} must be a {_SOURCE_OPTIONS[key].__name__}, got {value!r}.")
    if options.get("dtype", _DTYPES[0]) not in _DTYPES:
        raise ValueError(f"Source {name!r}: dtype must be one of {', '.join(_DTYPES)}, got {options['dtype']!r}.")
    if len(options.get("delimiter", ",")) != 1:
        raise ValueError(f"Source {name!r}: delimiter must be one character, got {options['delimiter']!r}.")
    try:
        codecs.lookup(options.get("encoding", "utf-8"))
    except LookupError as error:
        raise ValueError(f"Source {name!r}: {error}.") from None
