"""What reading a source found out. It is kept with the tokens, so that a run which uses the cache reports it too."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Report:
    """Counts what a source holds and training will not see, and the tokens at which its texts stop."""

    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # what happened: how often, and where first
    stop_ids: Counter[int] = field(default_factory=Counter)
    records: int = 0
    chats: int = 0
    rescored_chats: int = 0  # those that release 0.1.0 may have scored differently

    def note(self, what: str, where: str) -> None:
        # The cache goes by content, so the name of a folder or of the source would go stale in it.
        count, first = self.notes.get(what) or (0, os.path.basename(re.sub(r"^Source .*, (?=record)", "", where)))
        self.notes[what] = (count + 1, first)


def describe(summary: Mapping[str, Any]) -> list[str]:
    """A sentence, without its full stop, for each kind of thing that a cache's summary says is left out."""
    lines = [f"{what} ({count:,} time(s), first at {first})" for what, (count, first) in summary["notes"].items()]
    if skipped := summary.get("skipped_records"):
        lines.append(
            f"left out {skipped} of {summary['records']} records, which have nothing to score (an empty file, or no "
            "text, completion or assistant turn)"
        )
    return lines
