"""Records that are tokenized already: which tokens are kept, which are scored, and where documents start."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_chunkce.data.keys import refusal
from lit_chunkce.data.messages import from_json, show
from lit_chunkce.documents import LENGTH_KEYS, NUMBER_KEYS, OFFSET_KEYS

IGNORE_INDEX = -100
MASKS = (
    "completion_mask", "assistant_masks", "assistant_mask", "response_mask", "loss_mask", "loss_masks", "token_weights",
    "loss_weights",
)  # fmt: skip
_LENGTHS = (*LENGTH_KEYS, "sequence_lengths")
_NUMBERS = (*NUMBER_KEYS, "segment_ids")
_OTHER_TARGETS = ("shift_labels", "targets", "target_ids", "decoder_input_ids")
_READ = (*MASKS, *_LENGTHS, *OFFSET_KEYS, *_NUMBERS, "attention_mask", "special_tokens_mask", "labels")
_PER_TOKEN = re.compile(r"(\w+_)?(mask|label|weight|advantage|reward)s?(_ids)?")
_BOUNDARY = re.compile(
    r"(prompt|prefix|source|context)_len(gth)?s?|\w*boundaries"
    r"|(answer|response|completion|seq|doc(ument)?)_start(s|_idx?|_index)?"
)

Integers = NDArray[np.int64]


def read_tokens(value: Any, labels: Any, keys: Mapping[str, Any]) -> tuple[list[int], list[bool], list[int]]:
    """The ids, which are scored, and where each document after the first starts. ``keys`` is the whole record."""
    ids = _integers(value, "input_ids")
    scored = np.ones(len(ids), dtype=bool)
    if labels is not None:
        labels = _integers(labels, "labels", len(ids))
        scored = labels != IGNORE_INDEX
    elif name := next((name for name in _OTHER_TARGETS if name in keys), None):
        raise ValueError(f"the record has {name!r}. Give 'labels', which stand at the place of their own token")
    _refuse_unread(keys, len(ids), has_labels=labels is not None)
    for name in keys.keys() & MASKS:
        mask = _numbers(keys[name], name, len(ids))
        if not np.isin(mask, (0, 1)).all():
            raise refusal("the record", name, "it holds other values than 0 and 1, and a token is scored or not")
        scored &= mask != 0
    kept = np.ones(len(ids), dtype=bool)
    if "attention_mask" in keys:
        kept = _integers(keys["attention_mask"], "attention_mask", len(ids)) != 0
    if labels is not None and len(wrong := np.flatnonzero(scored & kept & (labels != ids))):
        raise ValueError(
            f"labels[{wrong[0]}] is {labels[wrong[0]]}, but input_ids[{wrong[0]}] is {ids[wrong[0]]}. A label is "
            f"{IGNORE_INDEX} or the token at its own place; do not shift the labels"
        )
    if (
        "token_type_ids" in keys
        and len(np.unique(_integers(keys["token_type_ids"], "token_type_ids", len(ids))[kept])) > 1
    ):
        raise refusal("the record", "token_type_ids", "a batch cannot pass them to the model")
    return ids[kept].tolist(), scored[kept].tolist(), _document_starts(keys, kept)


def _refuse_unread(keys: Mapping[str, Any], length: int, has_labels: bool) -> None:
    """Other programs' names for which tokens are scored, and for where documents start."""
    is_masked = has_labels or not keys.keys().isdisjoint(MASKS)
    for name in sorted(keys.keys() - set(_READ)):
        value: Any = from_json(keys[name]) if _PER_TOKEN.fullmatch(name) else None
        is_per_token = (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0) and len(value) == length
        # Beside labels or a mask, a prompt's length only says the same again.
        if is_per_token or (_BOUNDARY.fullmatch(name) and (not is_masked or re.match(r"seq|doc|\w*boundaries", name))):
            cause = "say which tokens are scored with 'labels' or 'loss_mask', and where documents end with"
            raise refusal("the record", name, f"{cause} 'seq_lengths'")


def _document_starts(keys: Mapping[str, Any], kept: NDArray[np.bool_]) -> list[int]:
    """Places among the kept tokens. All keys that show more than one document must agree."""
    found = {}
    for name in [
        name for name in (*_LENGTHS, *OFFSET_KEYS, *_NUMBERS, "attention_mask", "position_ids") if name in keys
    ]:
        if name in _NUMBERS and np.ndim(from_json(keys[name])) == 0:  # the record's own number
            continue
        if name in _LENGTHS or name in OFFSET_KEYS:
            values = _integers(keys[name], name)
            lengths = values if name in _LENGTHS else np.diff(values)
            if (lengths < 0).any() or lengths.sum() not in (len(kept), kept.sum()):
                raise ValueError(f"{name} covers {lengths.sum()} tokens, and input_ids has {len(kept)}")
            numbers = np.repeat(np.arange(len(lengths)), lengths)
            is_start = np.diff(numbers[kept] if len(numbers) == len(kept) else numbers) != 0
        else:
            steps = np.diff(_integers(keys[name], name, len(kept))[kept])
            if name == "position_ids" and (steps > 1).any():
                raise refusal("the record", name, "they skip positions, and a document's are counted from 0")
            is_start = steps != (name == "position_ids")
        if is_start.any():
            found[name] = (np.flatnonzero(is_start) + 1).tolist()
    if len(set(map(tuple, found.values()))) > 1:
        raise ValueError(f"{' and '.join(found)} disagree on where the documents start")
    return next(iter(found.values()), [])


def _numbers(value: Any, name: str, length: int | None) -> NDArray[Any]:
    try:
        array = np.asarray(from_json(value))
    except ValueError:  # rows of unequal lengths
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "iubf":
        raise ValueError(f"{name} must be a list of integers, got {show(value)}")
    if length not in (None, len(array)):
        raise ValueError(f"{name} has {len(array)} entries, and input_ids {length}")
    return array


def _integers(value: Any, name: str, length: int | None = None) -> Integers:
    array = _numbers(value, name, length)
    if array.dtype.kind == "f" and not np.all((abs(array) < 2**53) & (array == array.round())):
        raise ValueError(f"{name} must be a list of integers, got {show(value)}")
    return array.astype(np.int64)
