"""Telling from their names which files, or which sources, are meant for validation or testing."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("validation", "valid", "val", "dev", "eval", "evaluation", "validate"),
    "test": ("test", "testing", "holdout", "heldout", "devtest", "tst"),
}
SPLIT_OF = {name: split for split, names in SPLIT_NAMES.items() for name in names}
_FILLERS = ("of", "set", "data", "dataset", "split", "part", "shard")


class _Mark(NamedTuple):
    split: str | None
    other_words: tuple[str, ...]


def splits_named(paths: Sequence[Sequence[str]], hold_records: Sequence[bool]) -> list[str | None]:
    """The split that each path names, or None. A path is given as its parts, without a file's ending.

    A note may well be called "test" or "dev log". So a document counts only beside a twin that says "train", as
    ``wiki.test.txt`` does beside ``wiki.train.txt``, or where "validation" and "test" both stand alone. A file of
    records needs less.
    """
    marks = [_mark(parts) for parts in paths]
    present = set(marks)
    has_train = any(mark.split == "train" for mark in present)
    has_both = {_Mark("val", ()), _Mark("test", ())} <= present
    all_named = has_train and all(mark.split for mark in present)

    def counts(mark: _Mark, is_records: bool) -> bool:
        if not mark.other_words and (has_both or all_named):
            return True
        if is_records and (has_train or not mark.other_words or _Mark(None, mark.other_words) in present):
            return True
        return _Mark("train", mark.other_words) in present

    splits = [mark.split if counts(mark, kind) else None for mark, kind in zip(marks, hold_records, strict=True)]
    return splits if {"val", "test"} & set(splits) else [None] * len(splits)


def twins_named(paths: Sequence[Sequence[str]]) -> list[str | None]:
    """The split of each path that differs from another in one part only, where that other says "train"."""

    def split_beside(path: Sequence[str], other: Sequence[str]) -> str | None:
        pairs = [(_mark_of(own), _mark_of(twin)) for own, twin in zip(path, other, strict=True) if own != twin]
        is_twin = len(pairs) == 1 and pairs[0][1] == _Mark("train", pairs[0][0].other_words)
        return pairs[0][0].split if is_twin else None

    def split_of(path: Sequence[str]) -> str | None:
        if not any(_mark_of(part).split in ("val", "test") for part in path):
            return None
        return next(filter(None, (split_beside(path, other) for other in paths if len(other) == len(path))), None)

    return list(map(split_of, paths))


def _mark(parts: Sequence[str]) -> _Mark:
    """The innermost part that names a split decides."""
    marks = [_mark_of(part) for part in reversed(parts)]
    return next((mark for mark in marks if mark.split), marks[0] if marks else _Mark(None, ()))


@functools.lru_cache(4096)
def _mark_of(part: str) -> _Mark:
    """By the last word in it that names a split."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", part).lower()
    pieces = re.findall(r"[^\W_]+", re.sub(r"(h[eo]ld)[\W_]out", r"\1out", spaced))
    words = [re.sub(r"(set|data)?\d*$", "", piece) for piece in pieces]
    others = tuple(word for word in words if word.isalpha() and word not in (*SPLIT_OF, *_FILLERS))
    return _Mark(next((SPLIT_OF[word] for word in reversed(words) if word in SPLIT_OF), None), others)
