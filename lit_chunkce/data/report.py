"""What reading a source found out. It is kept with the tokens, so that a run which uses the cache reports it too."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_chunkce.data.records import Record


@dataclass
class Report:
    """Counts what a source holds and training will not see, and the tokens at which its texts stop."""

    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # what happened: how often, and where first
    stop_ids: Counter[int] = field(default_factory=Counter)
    records: int = 0
    texts: int = 0  # and completions
    chats: int = 0
    rescored_chats: int = 0  # those that release 0.1.0 may have scored differently
    labels: dict[str, str] = field(default_factory=dict)  # a few values of the answers' "label", each with its place
    splits: list[str] = field(default_factory=list)  # the splits that records name in their "split"

    def count(self, document: object, where: str) -> None:
        """Take note of a record, or of a text file."""
        self.records += 1
        self.texts += not isinstance(document, Record) or bool(document.text)
        if not isinstance(document, Record):
            return
        self.records += len(document.starts or ())
        for note in document.notes or ():
            self.note(note, where)
        if document.label is not None and len(self.labels) < 3:
            self.labels.setdefault(document.label, _place(where))
        if document.split not in (None, *self.splits):
            self.splits.append(str(document.split))

    def note(self, what: str, where: str) -> None:
        count, first = self.notes.get(what) or (0, _place(where))
        self.notes[what] = (count + 1, first)


def _place(where: str) -> str:
    """The cache goes by content, so the name of a folder or of the source would go stale in it."""
    return os.path.basename(re.sub(r"^Source .*, (?=record)", "", where))


def describe(summary: Mapping[str, Any]) -> list[str]:
    """A sentence, without its full stop, for each kind of thing that a cache's summary says is left out."""
    lines = [f"{what} ({count:,} time(s), first at {first})" for what, (count, first) in summary["notes"].items()]
    if skipped := summary.get("skipped_records"):
        lines.append(
            f"left out {skipped} of {summary['records']} records, which have nothing to score (an empty file, or no "
            "text, completion or assistant turn)"
        )
    return lines


def describe_cuts(answers: int, split: str, seq_len: int) -> list[str]:
    """A sentence like those of ``describe``, if any answers of the split are cut."""
    text = f"{answers:,} {'validation ' * (split == 'val')}answer(s) are cut in two by the end of a row"
    return [f"{text}, and go on in another. To keep them whole, raise seq_len={seq_len}"] if answers else []
