"""Telling from their names which files, or which sources, are meant for validation or testing."""

import re
from collections.abc import Sequence
from typing import NamedTuple

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("validation", "valid", "val", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "holdout", "heldout"),
}
SPLIT_OF = {name: split for split, names in SPLIT_NAMES.items() for name in names}
_FILLERS = ("of", "set", "data", "dataset", "split", "part", "shard")


class _Mark(NamedTuple):
    split: str | None
    other_words: tuple[str, ...]


def splits_named(paths: Sequence[Sequence[str]], hold_records: Sequence[bool]) -> list[str | None]:
    """The split that each path names, or None. A path is given as its parts, without a file's ending.

    A note may well be called "test" or "dev log". So a document counts only beside a twin that says "train", as
    ``wiki.test.txt`` does beside ``wiki.train.txt``. A file of records needs less.
    """
    marks = [_mark(parts) for parts in paths]
    present = set(marks)
    has_train = any(mark.split == "train" for mark in present)

    def counts(mark: _Mark, is_records: bool) -> bool:
        if is_records and (has_train or not mark.other_words or _Mark(None, mark.other_words) in present):
            return True
        return _Mark("train", mark.other_words) in present

    splits = [mark.split if counts(mark, kind) else None for mark, kind in zip(marks, hold_records, strict=True)]
    return splits if {"val", "test"} & set(splits) else [None] * len(splits)


def _mark(parts: Sequence[str]) -> _Mark:
    """The innermost part that names a split decides, by the last such word in it."""
    marks = []
    for part in reversed(parts):
        pieces = re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", part).lower())
        words = [re.sub(r"(set|data)?\d*$", "", piece) for piece in pieces]
        others = tuple(word for word in words if word.isalpha() and word not in (*SPLIT_OF, *_FILLERS))
        marks.append(_Mark(next((SPLIT_OF[word] for word in reversed(words) if word in SPLIT_OF), None), others))
    return next((mark for mark in marks if mark.split), marks[0] if marks else _Mark(None, ()))
