"""The sources of each stage, and the documents of them that it may use. What is held out is never trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_chunkce.data.cache import TokenCache
from lit_chunkce.data.held_out import Mask, SeenDocuments, divide, union
from lit_chunkce.data.sources import Source
from lit_chunkce.data.split_names import splits_named, twins_named

_DEFAULT_VAL_FRACTION = 0.02
_MEANT = "If the overlap is meant, set allow_overlap=True."

Part = tuple[Source, Mask]  # a source, and which of its documents are used


@dataclass(frozen=True)
class Splits:
    """The data module's arguments that decide the splits. ``open`` gives a source's tokens.

    ``by_source`` splits as earlier releases did, for their checkpoints: each source alone, with all of its files.
    """

    train: list[Source]
    val: list[Source]
    test: list[Source]
    val_fraction: float | None
    weights: Mapping[str, float] | None
    seed: int
    allow_overlap: bool
    open: Callable[[Source], TokenCache]
    by_source: bool = False

    def sources(self) -> dict[str, list[Source]]:
        """The sources for "train", "val" and "test", once those of ``train`` are sorted by their names."""
        if self.by_source:
            return {"train": [s.part("all") for s in self.train], "val": [s.part("all") for s in self.val], "test": []}
        groups = {"train": [], "val": list(self.val), "test": list(self.test)}
        names = splits_named([[source.name] for source in self.train], [True] * len(self.train))
        twins = twins_named([source.place() for source in self.train])
        for source, by_name, by_path in zip(self.train, names, twins, strict=True):
            if (named := by_name or by_path) in ("val", "test"):
                groups[named].append(source)
                continue
            own = source.splits()
            groups["train"] += [source] if not own or own & {"train", None} else []
            for split, given in (("val", self.val), ("test", self.test)):
                groups[split] += [source.part(split)] if split in own and not given else []
        return groups

    def unfiltered(self, stage: str) -> list[Source]:
        """The sources of the predict stage, or of the test stage if the model has not been trained on them."""
        if stage == "predict":
            return self.test or [source.part("all") for source in self.train] or self.val
        return self.test or [self._to_evaluate(source) for source in self.train] or self.val

    def _to_evaluate(self, source: Source) -> Source:
        own = source.splits()
        return source.part("all" if "train" not in own else "test" if "test" in own else "val")

    def for_training(self, seen: SeenDocuments) -> tuple[list[Part], list[Part], SeenDocuments]:
        """The parts to train on, those to validate on, and what a model will have seen once it is trained."""
        groups = self.sources()
        train = groups["train"]
        fractions = [self._fraction(source, groups["val"]) for source in train]
        caches = list(map(self.open, train))
        ends = (self.open(s).hashes[1:] for s, share in zip(train, fractions, strict=True) if share and s.has_tail())
        seen |= SeenDocuments(drawn=union(ends))  # of a file's two parts, it is the end that validates
        if self.by_source or self.allow_overlap:
            earlier = SeenDocuments() if self.by_source else seen
            alone = zip(caches, fractions, strict=True)
            divisions = [divide([cache], [fraction], union(), earlier, self.seed)[0] for cache, fraction in alone]
            val = [(source, SeenDocuments().untrained(self.open(source))) for source in groups["val"]]
        else:
            reserved = union(self.open(source).hashes for source in groups["val"] + groups["test"])
            divisions = divide(caches, fractions, reserved, seen, self.seed)
            val = [(source, seen.untrained(self.open(source))) for source in groups["val"]]
        trained, drawn = [], []
        for source, cache, division in zip(train, caches, divisions, strict=True):
            val += [(source, division.val)] if division.val.any() else []
            trained += [cache.hashes[division.train]] if self._weight(source.name) else []
            drawn.append(cache.hashes[division.val])
        parts = [(source, division.train) for source, division in zip(train, divisions, strict=True)]
        return parts, val, seen | SeenDocuments(union(trained), union(drawn))

    def check_training(self, train: list[Part]) -> None:
        """Refuse a split that leaves nothing to train on, or that would train on rows marked as held out."""
        left = {source.name for source, chosen in train if chosen.any()}
        wanted = [name for name, weight in (self.weights or {}).items() if weight]
        if empty := [name for name in wanted or ([] if left else [s.name for s in self.train]) if name not in left]:
            raise ValueError(
                f"Nothing of the sources {empty} is left to train on: all of it is held out for validation or testing. "
                'A source with a name such as "test" is held out, so rename it. So are files with such names, unless '
                f'the source has "split": "all". And so is whatever val_sources or test_sources hold. {_MEANT}'
            )
        named: dict[str, None] = {}
        for source, _ in [] if self.by_source else train:
            named |= dict.fromkeys(self.open(source).summary["splits"])
            if len(named) > 1:
                raise ValueError(
                    f"The sources, up to {source.name!r}, have records whose 'split' says {' and '.join(named)}. Give "
                    'the held-out ones as val_sources or test_sources. To train on them all, set ignore_keys=["split"].'
                )

    def report_training(self, train: list[Part], val: list[Part], seen: SeenDocuments) -> None:
        """Say what is held out beyond the fraction that was asked for, and where nothing is."""
        groups, validated = self.sources(), dict(val)
        for source in groups["val"] + groups["test"]:
            if source in self.train:
                rank_zero_warn(
                    f"Source {source.name!r} is held out, as its name says, or its path. To train on it, rename it, or "
                    'for a path give it "split": "all".'
                )
        for source, chosen in train:
            if not self.by_source and (own := sorted(map(str, source.splits() - {"train", None}))):
                rank_zero_info(f"Source {source.name!r}: the files of its {' and '.join(own)} split are held out.")
            if count := np.count_nonzero(~(chosen | validated.get(source, False))):
                rank_zero_warn(
                    f"Source {source.name!r}: {count:,} document(s) are not trained on, since they are also held out "
                    f"for validation or testing. {_MEANT}"
                )
            if self._fraction(source, groups["val"]) and source not in validated:
                cause = "is one document" if len(chosen) == 1 else "has only copies, or documents that are trained on"
                rank_zero_warn(
                    f"Source {source.name!r} {cause}, so none of it is held out for validation. Give val_sources or "
                    "more documents (a .txt file is one), or set val_fraction=0."
                )
        for source, chosen in val:
            if source in groups["val"]:
                self._report_trained(source, chosen)
            if self.by_source and (count := np.count_nonzero(chosen & ~seen.untrained(self.open(source)))):
                rank_zero_warn(
                    f"Source {source.name!r}: this run keeps the split of an earlier release's checkpoint, in which "
                    f"{count:,} validation document(s) are also trained on. A new run would hold them out."
                )

    def for_testing(self, seen: SeenDocuments) -> list[Part]:
        """The parts that the test stage scores: none that the model has been trained on."""
        seen = SeenDocuments() if self.allow_overlap else seen

        def untrained(sources: list[Source]) -> list[Part]:
            return [(source, seen.untrained(self.open(source))) for source in sources]

        groups = self.sources()
        if self.test or not len(seen.trained) or all(chosen.all() for _, chosen in untrained(groups["train"])):
            parts = untrained(self.unfiltered("test"))
        elif groups["test"]:
            parts = untrained(groups["test"])
        else:
            parts = untrained(groups["val"] + groups["train"])
            if count := sum(np.count_nonzero(chosen) for _, chosen in parts):
                rank_zero_info(f"Without test_sources, the test stage scores the {count:,} held-out document(s).")
            return parts
        for source, chosen in parts:
            self._report_trained(source, chosen)
            if source.split not in (None, "all"):
                rank_zero_info(f"Source {source.name!r}: the files of its {source.split} split are scored.")
        return parts

    def for_prediction(self) -> list[Part]:
        """Every document, since a prediction is no score."""
        return [(source, SeenDocuments().untrained(self.open(source))) for source in self.unfiltered("predict")]

    @staticmethod
    def check_scoring(parts: list[Part], argument: str) -> None:
        """Refuse a score that only documents of the model's own training could give."""
        if parts and not any(chosen.any() for _, chosen in parts):
            raise ValueError(
                f"The model was trained on every document of the sources {[source.name for source, _ in parts]}, so "
                f"none is left to score. Give {argument} that it has not seen. {_MEANT}"
            )

    def _report_trained(self, source: Source, chosen: Mask) -> None:
        if count := np.count_nonzero(~chosen):
            rank_zero_warn(f"Source {source.name!r}: {count:,} document(s) are not scored, as they were trained on.")

    def _fraction(self, source: Source, val: list[Source]) -> float:
        if any(source.name == other.name for other in self.val):
            return 0.0
        if self.val_fraction is not None:
            return self.val_fraction
        has_own = any(other.name == source.name or other in self.train for other in val)
        return 0.0 if self.val or has_own else _DEFAULT_VAL_FRACTION

    def _weight(self, name: str) -> float:
        return 1.0 if self.weights is None else self.weights[name]
