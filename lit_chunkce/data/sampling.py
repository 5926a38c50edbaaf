"""The order of rows: mixing, sharding across ranks, and resuming.

The order depends only on the seed and the epoch. So the whole state of a loader is two numbers, the epoch and the
batches read, and it is the same on every rank and for any number of workers.
"""

import math
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_chunkce._stored.formats import DATA_STATE_VERSION, check_version
from lit_chunkce.data.batches import FILLER, Row, RowDataset
from lit_chunkce.data.layout import Indices


class ShardSampler(DistributedSampler[int]):
    """Every row once, in order, with filler rows so that all ranks take the same number of batches.

    Lightning and Fabric leave a ``DistributedSampler`` alone, and wrap any other sampler in one.
    """

    def __init__(self, rows: RowDataset, num_replicas: int, rank: int) -> None:
        super().__init__(rows, num_replicas=num_replicas, rank=rank, shuffle=False)
        self.row_count = len(rows)

    def __len__(self) -> int:
        return math.ceil(self.row_count / self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._shard(np.arange(self.row_count)))

    def _shard(self, order: Indices) -> Indices:
        own = order[self.rank :: self.num_replicas]
        return np.concatenate([own, np.full(len(self) - len(own), FILLER)])


class InterleavingSampler(ShardSampler):
    """Sources take turns, so that ``limit_val_batches`` still sees every type."""

    def __init__(self, rows: RowDataset, num_replicas: int, rank: int) -> None:
        super().__init__(rows, num_replicas, rank)
        self._sizes = [len(layout) for layout in rows.layouts]

    def __iter__(self) -> Iterator[int]:
        times = np.concatenate([np.arange(size) / size for size in self._sizes])
        return map(int, self._shard(np.argsort(times, kind="stable")))


class Progress:
    """How far training has read. It is the same on every rank, so rank 0's checkpoint serves all.

    It counts epochs itself: on resume Lightning's epoch number depends on which hook saved the checkpoint, and
    Fabric's starts again at 0.
    """

    def __init__(self) -> None:
        self.epoch: int | None = None
        self.batches = 0
        self.plan: list[int] = []  # what the order of rows depends on
        self.fingerprint: str | None = None  # of the rows themselves; release 0.1.0 kept none
        self._resuming = False

    def start_pass(self, first_epoch: int, batches_per_epoch: float, plan: list[int], rows: RowDataset) -> None:
        if self._resuming and (plan != self.plan or self.fingerprint not in (None, rows.fingerprint)):
            warnings.warn(
                "The data, seed, weights, batch size or number of ranks differ from the checkpoint's, so the rest of "
                "this epoch may repeat or miss rows.",
                stacklevel=2,
            )
        elif self._resuming and self.fingerprint is None and rows.rescored_chats:
            warnings.warn(
                "Chats are now scored differently than by the release that wrote this checkpoint, so the batches may "
                "differ from those of the unbroken run.",
                stacklevel=2,
            )
        if self.epoch is None:
            self.epoch = first_epoch
        elif not self._resuming or self.batches >= batches_per_epoch:
            self.epoch, self.batches = self.epoch + 1, 0
        self.plan, self.fingerprint, self._resuming = plan, rows.fingerprint, False

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": DATA_STATE_VERSION,
            "epoch": self.epoch,
            "batches": self.batches,
            "plan": list(self.plan),
            "fingerprint": self.fingerprint,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version("The version of the saved data state", state.get("version", 1), DATA_STATE_VERSION)
        self.epoch, self.batches, self.plan = state["epoch"], state["batches"], list(state["plan"])
        self.fingerprint, self._resuming = state.get("fingerprint"), self.epoch is not None


class MixingSampler(ShardSampler):
    """A new shuffle each epoch, with each source spread evenly through it in its share."""

    def __init__(
        self,
        rows: RowDataset,
        num_replicas: int,
        rank: int,
        *,
        weights: list[float] | None,
        batch_size: int,
        seed: int,
        progress: Progress,
        batch_limit: Callable[[], float],
    ) -> None:
        super().__init__(rows, num_replicas, rank)
        self.rows = rows
        self.seed = seed
        self.progress = progress
        self._batch_size = batch_size
        self._batch_limit = batch_limit
        self._sizes = self._quotas = [len(layout) for layout in rows.layouts]
        if weights is not None:
            total = sum(size for size, weight in zip(self._sizes, weights, strict=True) if weight)
            self._quotas = [max(round(total * weight / sum(weights)), 1) if weight else 0 for weight in weights]
        self.row_count = sum(self._quotas)

    def start_pass(self) -> None:
        batches_per_epoch = min(math.ceil(len(self) / self._batch_size), self._batch_limit())
        plan = [self.seed, self.num_replicas, self._batch_size, *self._sizes, *self._quotas]
        self.progress.start_pass(self.epoch, batches_per_epoch, plan, self.rows)

    def __iter__(self) -> Iterator[int]:
        epoch = self.progress.epoch or 0
        rng = np.random.default_rng([self.seed, epoch])
        rows = np.concatenate([self._draw(source, epoch) for source in range(len(self._sizes))])
        times = np.concatenate([(np.arange(quota) + rng.random(quota)) / max(quota, 1) for quota in self._quotas])
        return map(int, self._shard(rows[np.argsort(times)])[self.progress.batches * self._batch_size :])

    def _draw(self, source: int, epoch: int) -> Indices:
        """The source's next rows. It goes on where the last epoch stopped, so a small weight still reaches all."""
        size, quota = self._sizes[source], self._quotas[source]
        if not quota:
            return np.empty(0, dtype=np.int64)
        first_cycle, offset = divmod(epoch * quota, size)
        cycles = range(first_cycle, first_cycle + math.ceil((offset + quota) / size))
        shuffles = [np.random.default_rng([self.seed, source, cycle, 1]).permutation(size) for cycle in cycles]
        return np.concatenate(shuffles)[offset : offset + quota] + sum(self._sizes[:source])


class ResumableLoader(StatefulDataLoader):  # type: ignore[misc]
    """A loader whose whole state is its sampler's ``Progress``, so it resumes with any number of workers."""

    def __iter__(self) -> Iterator[Row]:
        # A generator, so nothing is decided before the first batch: Lightning calls iter() before it knows the epoch
        # and its length.
        if not isinstance(self.sampler, MixingSampler):  # overfit_batches swaps the sampler
            yield from super().__iter__()
            return
        self.sampler.start_pass()
        for batch in super().__iter__():
            self.sampler.progress.batches += 1
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.progress.state_dict() if isinstance(self.sampler, MixingSampler) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict and isinstance(self.sampler, MixingSampler):
            self.sampler.progress.load_state_dict(state_dict)


def outlive_stop_signals(worker_id: int) -> None:
    """A ``worker_init_fn``. Ctrl+C and schedulers signal every process of a run, which still has a step to finish."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # macOS and Windows cannot tell who sent a signal
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_parent_asks, daemon=True).start()


def _exit_when_parent_asks() -> None:
    """The loader ends a stuck worker with SIGTERM too, and that one must still work."""
    parent = multiprocessing.parent_process()
    while parent is not None and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)
