"""Follow each training loader through its pass, so that a resumed epoch has each row once.

While a fit lasts, Lightning reads each loader through a tracker. There is one kind for each way back to a position:

- ``StatefulTracker``: the loader has ``state_dict``, and goes back itself.
- ``IndexTracker``: a DataLoader with a sampler. The order is drawn again, and the rows that were seen are left out.
- ``Tracker``: anything else. The pass is read again up to the position, and a checksum shows that it is the same.
"""

import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Self

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lit_chunkce._compat.fit_loop import reads_ahead
from lit_chunkce.lightning.resuming.resume_point import Position
from lit_chunkce.model.random_state import RandomState, capture_random_state, restore_random_state

_CPU = torch.device("cpu")
_MOST_PUT_BACK = 1000  # batches


class CannotSeekError(Exception):
    """The loader cannot go back to the position. The text says why."""


class Tracker:
    """Stands in for a loader, and for its iterator."""

    def __init__(self, loader: Any, trainer: Trainer) -> None:
        self.loader, self._trainer = loader, trainer
        self._data = getattr(loader, "dataset", None)
        self._has_checksum = True
        self._batches: Iterator[Any] = iter(())
        self._now, self._kept = Position(), Position()  # the second is what a checkpoint would get
        self._is_sought = self._is_rebatching = False
        # A generator cannot start again. So what was read from it, and not trained on, is kept for its next opening.
        self._is_one_shot, self._put_back = isinstance(loader, Iterator), list[Any]()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's workers may get a pickle of the Trainer, and an open iterator has none."""
        return tuple, ()

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Self:
        if not self._is_sought:
            self._now, self._is_rebatching, self._batches = self._position_at_start(), False, iter(())
            self._batches = self._open()
            self._kept = self._snapshot()
        self._is_sought = False
        return self

    def __next__(self) -> Any:
        # Lightning reads one batch ahead of a loader without a length, so the position before that batch is wanted.
        before = self._snapshot() if self._now.batches == 1 or reads_ahead(self._trainer) else self._kept
        batch = self._fetch()
        self._kept = before
        return batch

    def position(self, epoch_is_read: bool) -> Position:
        """Loaders differ in what their state means at an epoch's end. There, an earlier one is kept."""
        if not (epoch_is_read or reads_ahead(self._trainer)) and self._kept.row_count != self._now.row_count:
            self._kept = self._snapshot()
        skip = self._now.batches - self._kept.batches if epoch_is_read else 0
        return replace(self._kept, skip=skip, generators=self._generator_states())

    def seek(self, position: Position, ranks: list[Position]) -> int | None:
        """Make the next ``iter`` go on from ``position``. ``ranks`` has the position of each rank that saved.

        Returns:
            How many of today's batches count as done. None if they are the same batches as before.
        """
        if position.data_length not in (None, sized_len(self._data)):
            raise CannotSeekError(f"its data had {position.data_length} rows, and now has {sized_len(self._data)}")
        self._now, self._is_rebatching = replace(position, skip=0, length=sized_len(self.loader)), False
        done = self._seek(position, ranks)
        self._kept, self._is_sought = replace(self._now), True
        return done

    def seek_end(self, position: Position) -> None:
        """Leave the loader as it was at the end of an epoch."""
        self._restore_generators(position.generators)
        self._now, self._kept = replace(position, batches=position.batches + position.skip), position

    def start_again(self) -> None:
        self._is_sought = False

    def _position_at_start(self) -> Position:
        size = getattr(self.loader, "batch_size", None)
        size = size if isinstance(size, int) else None
        return Position(batch_size=size, length=sized_len(self.loader), data_length=sized_len(self._data))

    def _snapshot(self) -> Position:
        return replace(self._now)

    def _open(self) -> Iterator[Any]:
        self._now.random_states.append(self._random_state())
        return chain(self._put_back, self.loader) if self._is_one_shot else iter(self.loader)

    def _fetch(self) -> Any:
        now = self._now
        if len(now.random_states) == 1:
            now.random_states.append(self._random_state())
        batch = next(self._batches)
        if self._is_one_shot:
            self._put_back = [batch] if now.batches == 0 and reads_ahead(self._trainer) else []
        if self._is_rebatching:
            now.extra_rows += self.loader.batch_size
            now.row_count += self.loader.batch_size
        else:
            now.batches, now.row_count = now.batches + 1, now.row_count + (now.batch_size or 1)
            now.checksum = _checksum(batch, now.checksum) if self._has_checksum else 0
        return batch

    def _seek(self, position: Position, ranks: list[Position]) -> int | None:
        loader = source = self.loader
        self._is_rebatching = isinstance(loader, DataLoader) and self._has_other_batches(position)
        if self._is_rebatching:  # workers take turns by the batch, so only the old size gives the old order
            source = DataLoader(
                loader.dataset, position.batch_size, num_workers=loader.num_workers, collate_fn=list,
                worker_init_fn=loader.worker_init_fn, multiprocessing_context=loader.multiprocessing_context,
                generator=loader.generator,
            )  # fmt: skip
        if self._is_one_shot:
            source, self._put_back = chain(self._put_back, loader), []
        self._batches, checksum = self._replay(source, position), 0
        for _ in range(position.batches):
            batch = next(self._batches, None)
            checksum = _checksum(loader.collate_fn(batch) if self._is_rebatching and batch else batch, checksum)
            if self._is_one_shot and batch is not None and position.batches <= _MOST_PUT_BACK:
                self._put_back.append(batch)
        if checksum != position.checksum and self._is_one_shot and position.batches > _MOST_PUT_BACK:
            raise ValueError(
                "The training data is an iterator that gives other batches than in the checkpoint's run, and it cannot "
                "start again, so rows would be lost. Give the same batches, or a DataLoader. If the iterator is "
                "random, or goes on from the right place by itself, set exact_resume=False."
            )
        if checksum != position.checksum:
            raise CannotSeekError("its batches are other ones when they are read again")
        if not self._is_rebatching:
            return None
        rows: Any = islice(chain.from_iterable(self._batches), position.extra_rows, None)
        self._batches = map(loader.collate_fn, BatchSampler(rows, loader.batch_size, loader.drop_last))
        return self._batches_for(position.row_count, position.data_length)

    def _has_other_batches(self, position: Position) -> bool:
        size = getattr(self.loader, "batch_size", None)
        return bool(size and position.batch_size and (size != position.batch_size or position.extra_rows))

    def _batches_for(self, seen: int, total: int | None) -> int | None:
        """The count of done batches that leaves as many as the other rows fill."""
        if total is None:
            return None
        rest: Any = range(seen, total)
        return len(self.loader) - len(BatchSampler(rest, self.loader.batch_size, self.loader.drop_last))

    def _replay(self, source: Iterable[Any], position: Position) -> Iterator[Any]:
        """Open ``source`` with the random state that the pass had, ready for its first batch."""
        states: list[dict[str, Any]] = [*position.random_states, {}, {}]
        at_open, at_first = states[:2]
        self._restore_random_state(at_open)
        opened = iter(source)
        self._restore_random_state(at_first)
        return opened

    def _generators(self) -> dict[str, torch.Generator]:
        batcher = getattr(self.loader, "batch_sampler", None)
        owners = [self.loader, self._data, batcher, *(getattr(one, "sampler", None) for one in (self.loader, batcher))]
        found = {f"generator {index}": getattr(owner, "generator", None) for index, owner in enumerate(owners)}
        return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}

    def _generator_states(self) -> RandomState:
        return {name: generator.get_state() for name, generator in self._generators().items()}

    def _restore_generators(self, state: RandomState) -> None:
        for name, generator in self._generators().items():
            if name in state:
                generator.set_state(state[name])

    def _random_state(self) -> RandomState:
        return capture_random_state(_CPU) | self._generator_states()

    def _restore_random_state(self, state: RandomState) -> None:
        restore_random_state(state, _CPU)
        self._restore_generators(state)


class StatefulTracker(Tracker):
    def __init__(self, loader: Any, trainer: Trainer) -> None:
        super().__init__(loader, trainer)
        self._has_checksum = self._is_stream = isinstance(self._data, IterableDataset)

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)

    def seek(self, position: Position, ranks: list[Position]) -> int | None:
        if not hasattr(self.loader, "resume"):
            return super().seek(position, ranks)
        # The built-in data modules' loader finds its own place, for any batch size, ranks and data.
        done: int = self.loader.resume(copy.deepcopy(position.state), position.skip)
        self._now, self._is_sought = replace(self._position_at_start(), batches=done, row_count=done), True
        self._kept, self._batches = self._snapshot(), iter(self.loader)
        return None if done == position.batches and position.length in (None, len(self.loader)) else done

    def seek_end(self, position: Position) -> None:
        if hasattr(self.loader, "resume"):
            self.loader.resume(copy.deepcopy(position.state), position.skip)
        elif position.length in (None, sized_len(self.loader)) and not self._has_other_batches(position):
            self._load(position)
        super().seek_end(position)

    def _snapshot(self) -> Position:
        return replace(self._now, state=copy.deepcopy(self.loader.state_dict()))

    def _seek(self, position: Position, ranks: list[Position]) -> int | None:
        has_other_batches = self._has_other_batches(position)
        if len(ranks) != self._trainer.world_size:
            raise CannotSeekError("its state holds for one number of ranks only")
        if not has_other_batches and position.length not in (None, sized_len(self.loader)):
            raise CannotSeekError(f"it had {position.length} batches, and now has {sized_len(self.loader)}")
        if has_other_batches and not isinstance(self.loader, DataLoader):
            raise CannotSeekError("its state may hold for one batch size only")
        if has_other_batches and self._is_stream and not hasattr(self._data, "state_dict"):
            return super()._seek(position, ranks)  # torchdata would skip as many batches, of the new size
        self._load(position)
        if position.skip:
            self._now = self._snapshot()
        if not has_other_batches:
            return None
        self._now.batch_size = self.loader.batch_size
        return self._batches_for(position.row_count, sized_len(self._data if self._is_stream else self.loader.sampler))

    def _load(self, position: Position) -> None:
        self.loader.load_state_dict(copy.deepcopy(position.state))
        self._batches = iter(self.loader)
        for _ in range(position.skip):
            next(self._batches, None)


def _checksum(batch: Any, crc: int) -> int:
    """Of the batch's integers, so of its tokens. Reading those on a GPU would wait for it."""
    if isinstance(batch, Tensor):
        is_read = batch.is_cpu and not (batch.is_floating_point() or batch.is_sparse or batch.is_nested)
        return zlib.crc32(batch.numpy().tobytes(), crc) if is_read else crc
    if isinstance(batch, (Mapping, list, tuple)):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            crc = _checksum(part, crc)
    return zlib.crc32(batch.encode(errors="replace"), crc) if isinstance(batch, str) else crc
