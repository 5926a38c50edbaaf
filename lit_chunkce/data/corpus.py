"""The rows of each split, laid out for a stage and kept in step with what the model has been trained on."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lit_chunkce.data.batches import RowDataset
from lit_chunkce.data.held_out import SeenDocuments
from lit_chunkce.data.layout import Indices, Layout, scoring_layout, training_layout
from lit_chunkce.data.report import describe, describe_cuts
from lit_chunkce.data.sampling import Plan
from lit_chunkce.data.splits import Part, Splits
from lit_chunkce.data.tokenizer import TokenizerView

_SPLITS_OF_STAGE = {
    "fit": ("train", "val"),
    "validate": ("train", "val"),
    "test": ("test",),
    "predict": ("predict",),
    None: ("train", "val", "test"),
}


@dataclass(frozen=True)
class RowSettings:
    """How documents become rows. ``count`` gives the bytes, characters and words of a run of tokens."""

    types: list[str]
    seq_len: int
    packing: bool
    test_stride: int
    disjoint: bool
    tokenizer: TokenizerView
    count: Callable[[Indices], Indices]


class Corpus:
    """A checkpoint is loaded after setup, and may change the split. So rows change in place, and are checked last."""

    def __init__(self) -> None:
        self.rows: dict[str, RowDataset] = {}
        self.stage: str | None = None
        self.seen = self._seen_once_trained = SeenDocuments()
        self.by_source = False  # the split is that of an earlier release's checkpoint
        self._parts: dict[str, list[Part]] = {}

    def set_up(self, stage: str | None, splits: Splits, settings: RowSettings, seen: SeenDocuments) -> None:
        """A fit may be of a new model, so it starts from ``seen`` alone."""
        self.stage, self._splits, self._settings = stage, splits, settings
        self.seen = seen if stage == "fit" else self.seen | seen
        self.by_source &= stage != "fit"
        for split in _SPLITS_OF_STAGE[stage]:
            self.rows.pop(split, None)
        self._lay_out()

    def add_seen(self, seen: SeenDocuments) -> None:
        self.seen |= seen
        self._lay_out()

    def start_training(self) -> None:
        """From now on the training documents are not scored."""
        self.seen = self._seen_once_trained
        if self.stage is None:
            self.lay_out_scoring("test")

    def state_dict(self) -> dict[str, Any]:
        return {"documents": self.seen.state_dict(), "split_by_source": self.by_source}

    def restore(self, state: Mapping[str, Any], plan: Plan | None) -> None:
        """Keep a checkpoint's documents on their side of the split. ``plan`` is that of its epoch."""
        self.seen, self.by_source = SeenDocuments.from_state_dict(state["documents"]), False
        if not self.rows:
            return
        is_unlisted = state["documents"] is None
        trains = "train" in _SPLITS_OF_STAGE[self.stage]
        guesses = is_unlisted and self.stage == "test" and not self._splits.test
        if plan and state["split_by_source"] and (trains or guesses):
            train, _, seen = replace(self._splits, by_source=True).for_training(SeenDocuments())
            if plan.was_made_for(RowDataset(self._training_layouts(train), self._settings.seq_len, 0, False)):
                self.seen, self.by_source = self.seen | seen, True
            elif is_unlisted:
                cause = "The checkpoint is of an earlier release, and was trained on other rows than these sources give"
                if not trains:
                    raise ValueError(f"{cause}, so there is no telling what is held out. Give test_sources.")
                rank_zero_warn(
                    f"{cause}. It lists no documents, so it may have been trained on some that now validate."
                )
        self._lay_out()

    def checked(self, split: str) -> RowDataset:
        """The rows of a split, unless they would give a false score or no training."""
        if split == "train":
            replace(self._splits, by_source=self.by_source).check_training(self._parts[split])
        elif split != "predict":
            self._splits.check_scoring(self._parts[split], f"{split}_sources")
        return self.rows[split]

    def summaries(self) -> list[dict[str, Any]]:
        """Those of the caches that this stage reads."""
        splits = [split for split in _SPLITS_OF_STAGE[self.stage] if split in self.rows]
        return [layout.cache.summary for split in splits for layout in self.rows[split].layouts]

    def stop_token_ids(self) -> list[int]:
        """The tokens that end the training texts, the most frequent first."""
        stops, weights = Counter[int](), self._splits.weights
        for layout in self.rows["train"].layouts if "train" in self.rows else ():
            if weights is None or weights[self._settings.types[layout.type_id]]:
                stops.update(dict(layout.cache.summary["stop_ids"]))
        return [token for token, _ in stops.most_common()]

    def lay_out_scoring(self, split: str) -> None:
        splits, how = self._splits, self._settings
        parts = splits.for_testing(self.seen) if split == "test" else splits.for_prediction()
        windows = (how.seq_len, how.test_stride, how.disjoint)
        layouts = [scoring_layout(splits.open(s), how.types.index(s.name), chosen, *windows) for s, chosen in parts]
        self._set_rows(split, parts, layouts)

    def _lay_out(self) -> None:
        for split in _SPLITS_OF_STAGE[self.stage]:
            if split == "train":
                self._lay_out_training()
            elif split != "val":
                self.lay_out_scoring(split)

    def _lay_out_training(self) -> None:
        splits = replace(self._splits, by_source=self.by_source)
        train, val, self._seen_once_trained = splits.for_training(self.seen)
        splits.report_training(train, val, self._seen_once_trained)
        self._set_rows("train", train, self._training_layouts(train))
        self._set_rows("val", val, self._training_layouts(val))
        if self.stage == "fit":
            self.seen = self._seen_once_trained

    def _training_layouts(self, parts: list[Part]) -> list[Layout]:
        how, cache = self._settings, self._splits.open
        return [training_layout(cache(s), how.types.index(s.name), on, how.seq_len, how.packing) for s, on in parts]

    def _set_rows(self, split: str, parts: list[Part], layouts: list[Layout]) -> None:
        how, view, is_scoring = self._settings, self._settings.tokenizer, split in ("test", "predict")
        self._parts[split] = parts
        if split in self.rows:
            self.rows[split].set_layouts(layouts)
        else:
            count = how.count if is_scoring else None
            is_packed = how.packing and not is_scoring
            self.rows[split] = RowDataset(layouts, how.seq_len, view.pad_id, is_packed, count, how.types)
        for (source, _), layout in zip(parts, layouts, strict=True):
            summary = layout.cache.summary
            is_reported = split == "val" and source in dict(self._parts["train"])
            notes = [] if is_reported else describe(summary)
            if not is_reported and summary["unknown_tokens"] and view.unknown_id not in (view.start_id, view.end_id):
                notes.append(f"{summary['unknown_tokens']} tokens are the unknown token")
            if not is_scoring:
                notes += describe_cuts(layout.cut_answers(), split, how.seq_len)
            for note in notes:
                rank_zero_warn(f"Source {source.name!r}: {note}.")
