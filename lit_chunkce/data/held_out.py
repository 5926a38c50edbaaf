"""Which documents train, and which are held out. A document is known by a hash of its tokens, whatever its source."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lit_chunkce.data.cache import TokenCache

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def union(parts: Iterable[Hashes] = ()) -> Hashes:
    return np.unique(np.concatenate([np.empty(0, dtype=np.uint64), *parts]))


@dataclass(frozen=True)
class SeenDocuments:
    """What a model's training has used: the documents that it was given, and those drawn to validate it."""

    trained: Hashes = field(default_factory=union)
    drawn: Hashes = field(default_factory=union)

    def __or__(self, other: "SeenDocuments") -> "SeenDocuments":
        trained = union([self.trained, other.trained])
        return SeenDocuments(trained, np.setdiff1d(union([self.drawn, other.drawn]), trained))

    def untrained(self, cache: TokenCache) -> Mask:
        """Which of a source's documents may be scored."""
        if not len(self.trained):
            return np.ones(len(cache.hashes), dtype=bool)
        places = np.searchsorted(self.trained, cache.hashes).clip(max=len(self.trained) - 1)
        return np.asarray(self.trained[places] != cache.hashes)

    def state_dict(self) -> dict[str, str]:
        return {name: base64.b64encode(hashes.astype("<u8").data).decode() for name, hashes in vars(self).items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, str] | None) -> "SeenDocuments":
        return cls(**{name: np.frombuffer(base64.b64decode(text), "<u8") for name, text in (state or {}).items()})


@dataclass(frozen=True)
class Division:
    """One training source's documents. Those in neither mask are held out by another source."""

    train: Mask
    val: Mask


def divide(
    caches: Sequence[TokenCache], fractions: Sequence[float], reserved: Hashes, seen: SeenDocuments, seed: int
) -> list[Division]:
    """Hold out each source's fraction of its documents, and the ``reserved`` ones, from the training of all sources.

    What is ``seen`` stays on its side, and so does what an earlier source has decided.
    """
    everything = union(cache.hashes for cache in caches)
    trained = np.isin(everything, seen.trained)
    free = trained | ~np.isin(everything, reserved)  # it is too late to reserve what has been trained on
    drawn = np.isin(everything, seen.drawn) & any(fractions)
    divisions = []
    for cache, fraction in zip(caches, fractions, strict=True):
        own = np.searchsorted(everything, cache.hashes)
        # The draw goes by the CRC, as it did before there were hashes, so that a seed keeps its split.
        checksums = cache.documents["crc"]
        distinct = len(np.unique(checksums[free[own]]))
        wanted = min(max(round(fraction * distinct), 1), distinct - 1) if fraction else 0
        undecided = np.unique(checksums[free[own] & ~trained[own] & ~drawn[own]])
        count = min(wanted - len(np.unique(checksums[free[own] & drawn[own]])), len(undecided))
        if count > 0:
            chosen = np.isin(checksums, np.random.default_rng(seed).choice(undecided, count, replace=False))
            drawn[own[chosen & ~trained[own]]] = True
        divisions.append(Division(free[own] & ~drawn[own], free[own] & drawn[own] & bool(fraction)))
        trained[own[divisions[-1].train]] = True
    return divisions
