"""Go back to a position in a plain DataLoader: draw its order again, and leave out the rows that were seen."""

import operator
import zlib
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, islice
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lit_chunkce.lightning.callbacks.position import from_all_ranks
from lit_chunkce.lightning.resuming.resume_point import Position
from lit_chunkce.lightning.resuming.trackers import CannotSeekError, Tracker


class IndexTracker(Tracker):
    """The loader's iterator draws its indices through this tracker. Nothing is loaded to go back to a position."""

    @staticmethod
    def fits(loader: Any) -> bool:
        """Whether each batch is known to come from the sampler's next indices."""
        is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__ and loader.in_order
        return is_plain and not isinstance(loader.dataset, IterableDataset) and bool(sized_len(loader))

    def __init__(self, loader: Any, trainer: Trainer) -> None:
        super().__init__(loader, trainer)
        self._slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self._slot)
        self._drawn: deque[Any] = deque()  # workers draw indices ahead
        self._rest: Iterable[Any] | None = None  # of a resumed pass
        self.latest_indices: list[Any] = []  # for reports on the last batch

    def _open(self, rest: Iterable[Any] | None = None) -> Iterator[Any]:
        self._drawn, self._rest, own = deque(), rest, vars(self.loader)
        before = {name: own[name] for name in (self._slot, "generator")}
        own[self._slot] = _Indices(self)  # a DataLoader refuses setattr for it
        if rest is not None:
            own["generator"] = None  # this pass has drawn its workers' seed from it already
        try:
            return iter(self.loader)  # type: ignore[no-any-return]
        finally:
            own.update(before)

    def indices(self) -> Iterator[Any]:
        """As ``iter(sampler)``. A sampler may shuffle now, or at its first index."""
        is_new = self._rest is None
        if is_new:
            self._now.random_states[:] = [self._random_state()]
        order = iter(self._sampler if self._rest is None else self._rest)

        def noted() -> Iterator[Any]:
            if is_new:
                self._now.random_states.append(self._random_state())
            for index in order:
                self._drawn.append(index)
                yield index

        return noted()

    def _fetch(self) -> Any:
        batch, now = next(self._batches), self._now
        self.latest_indices = list(self._rows_of(self._drawn.popleft()))
        now.rows.extend(map(_key, self.latest_indices))
        now.batches, now.row_count = now.batches + 1, len(now.rows)
        return batch

    def _seek(self, position: Position, ranks: list[Position]) -> int | None:
        if len(position.rows) != position.row_count:
            raise CannotSeekError("it was another kind of loader")
        order = self._replay(self._sampler, position)
        first = list(islice(order, position.batches))
        is_same = array("q", (_key(row) for index in first for row in self._rows_of(index))) == position.rows
        if all(from_all_ranks(self._trainer, is_same and len(ranks) == self._trainer.world_size)):
            self._batches = self._open(order)
            return None
        # Ranks share their indices under a DistributedSampler. Otherwise each may have data of its own.
        is_shared = isinstance(self.loader.sampler, DistributedSampler) or len(ranks) != self._trainer.world_size
        seen = reduce(operator.or_, (Counter(one.rows) for one in (ranks if is_shared else [position])))
        self._now.rows = array("q", seen.elements())
        whole = list(islice(chain(first, order), int(min(len(self), self._trainer.num_training_batches))))
        rest = self._unseen(whole, seen)
        # Ranks must take the same number of steps. Like a DistributedSampler, one that is short repeats a few rows.
        short = max(from_all_ranks(self._trainer, len(rest))) - len(rest)
        rest += [index[:1] if self._slot == "batch_sampler" else index for index in whole[:short]]
        self._now.batches, self._now.row_count = len(whole) - len(rest), len(self._now.rows)
        self._batches = self._open(rest)
        return self._now.batches

    def _unseen(self, whole: list[Any], seen: Counter[int]) -> list[Any]:
        rest = []
        for index in whole:
            rows = []
            for row in self._rows_of(index):
                seen[_key(row)] -= 1
                if seen[_key(row)] < 0:
                    rows.append(row)
            if rows:
                rest.append(rows if self._slot == "batch_sampler" or isinstance(index, list) else index)
        if self.loader.batch_size:
            return list(BatchSampler(list(chain(*rest)), self.loader.batch_size, self.loader.drop_last))
        return rest

    def _rows_of(self, index: Any) -> Any:
        """Without batching, a data set may still take a list of indices at once."""
        return index if self._slot == "batch_sampler" or isinstance(index, list) else [index]


class _Indices:
    """The sampler that an ``IndexTracker`` gives its loader's iterator."""

    def __init__(self, tracker: IndexTracker) -> None:
        self._tracker = tracker

    def __iter__(self) -> Iterator[Any]:
        return self._tracker.indices()

    def __len__(self) -> int:
        return len(self._tracker)


def _key(index: Any) -> int:
    """A sampler may give keys that are no numbers."""
    try:
        return operator.index(index)
    except TypeError:
        return zlib.crc32(repr(index).encode())
