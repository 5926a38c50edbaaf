"""Checks on the data module's arguments, and on whether the model can take the data."""

import codecs
import importlib
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning_utilities.core.imports import RequirementCache
from torch import nn

from lit_chunkce.data.records import FIELD_NAMES

_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
_SOURCE_OPTIONS = {
    "split": str, "config": str, "revision": str, "dtype": str, "encoding": str, "delimiter": str, "quoting": bool,
}  # fmt: skip


def require(package: str, needed_by: str) -> Any:
    """Import a package that the base install lacks. One that is installed and broken raises its own error."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        if error.name != package and RequirementCache(package):
            raise
        raise ImportError(f"{needed_by} needs the {package} package: pip install {package}") from error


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


def check_fits(model: nn.Module, tokenizer_size: int, largest_id: int, seq_len: int, positions_used: int) -> None:
    """Refuse data that the model cannot take. Its embeddings would only say "index out of range", or kill the GPU."""
    vocab, positions = getattr(_token_embedding(model), "num_embeddings", 0), position_limit(model)
    if 0 < positions < positions_used:
        raise ValueError(f"seq_len={seq_len} is more than the {positions} positions that the model has.")
    if 0 < vocab <= largest_id:
        raise ValueError(
            f"The data has token {largest_id}, but the model has only {vocab} embeddings. "
            f"Use the model's own tokenizer, or give the model a vocabulary of {tokenizer_size}."
        )


def position_limit(model: nn.Module) -> int:
    """The number of positions that a model has learned embeddings for, or 0 if it has no such hard limit."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    tokens = _token_embedding(model)
    others = [part for part in model.modules() if isinstance(part, nn.Embedding) and part is not tokens]
    learned = any(0 <= other.num_embeddings - positions <= 2 for other in others)  # some have two rows to spare
    return positions if learned else 0


def _token_embedding(model: Any) -> nn.Embedding | None:
    tokens = getattr(model, "embedding", None)
    with suppress(AttributeError, NotImplementedError):
        tokens = model.get_input_embeddings()
    return tokens if isinstance(tokens, nn.Embedding) else None
