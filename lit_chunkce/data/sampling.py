"""The order of rows: mixing, sharding across ranks, and resuming.

The order depends only on the seed and the epoch. So the whole state of a loader is the epoch and the rows read, and it
is the same on every rank, and holds for any batch size and any number of ranks or workers.
"""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader, DistributedSampler

from lit_chunkce._stored.data_state import upgrade_data_state
from lit_chunkce._stored.formats import DATA_STATE_VERSION
from lit_chunkce.data.batches import FILLER, Row, RowDataset
from lit_chunkce.data.layout import Indices


class ShardSampler(DistributedSampler[int]):
    """Every row once, in order, with filler rows so that all ranks take the same number of batches.

    Lightning and Fabric leave a ``DistributedSampler`` alone, and wrap any other sampler in one.
    """

    def __init__(self, rows: RowDataset, num_replicas: int, rank: int) -> None:
        super().__init__(rows, num_replicas=num_replicas, rank=rank, shuffle=False)
        self.rows = rows

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        return self._shard(np.arange(len(self.rows)))

    def share_out(self, num_replicas: int, rank: int) -> None:
        """Take another share, for a strategy under which several ranks read the same rows."""
        self.num_replicas, self.rank = num_replicas, rank

    def _shard(self, order: Indices) -> Iterator[int]:
        padded = np.concatenate([order, np.full(-len(order) % self.num_replicas, FILLER)])
        return map(int, padded[self.rank :: self.num_replicas])

    @property
    def _sizes(self) -> list[int]:
        return [len(layout) for layout in self.rows.layouts]


class InterleavingSampler(ShardSampler):
    """Sources take turns, so that ``limit_val_batches`` still sees every type."""

    def __iter__(self) -> Iterator[int]:
        times = np.concatenate([np.arange(size) / max(size, 1) for size in self._sizes])
        return self._shard(np.argsort(times, kind="stable"))


@dataclass(frozen=True)
class Plan:
    """What an epoch is made of."""

    order: list[int]  # what the order of rows depends on: the seed, each source's rows, and its rows in an epoch
    fingerprint: str | None  # of the rows themselves
    rows_per_batch: int  # on all ranks together
    rows: int
    batches: float  # that are read, which the Trainer may limit

    def has_rows_of(self, other: "Plan") -> bool:
        return self.order == other.order and self.fingerprint in (None, other.fingerprint)

    def has_batches_of(self, other: "Plan") -> bool:
        return self.has_rows_of(other) and self.rows_per_batch == other.rows_per_batch

    def was_made_for(self, rows: RowDataset) -> bool:
        """Whether this plan was made for these rows, in whatever order."""
        sizes = self.order[1 : len(self.order) // 2 + 1]
        return sizes == list(map(len, rows.layouts)) and self.fingerprint in (None, rows.fingerprint)


class Progress:
    """How far training has read. It is the same on every rank, so rank 0's checkpoint serves all.

    It counts epochs itself: on resume Lightning's epoch number depends on which hook saved the checkpoint, and
    Fabric's starts again at 0.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.epoch: int | None = None
        self.batches = self.rows = 0
        self.plan: Plan | None = None
        self.is_resuming = False  # the next pass goes on from here, and is no new epoch

    def start_epoch(self, first_epoch: int, plan: Plan) -> None:
        self.epoch = first_epoch if self.epoch is None else self.epoch + 1
        self.batches, self.rows, self.plan = 0, 0, plan

    def advance(self, batches: int) -> None:
        assert self.plan is not None
        self.batches, self.rows = self.batches + batches, self.rows + batches * self.plan.rows_per_batch

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "batches": self.batches, "rows": self.rows}
        return {"version": DATA_STATE_VERSION, **place, "plan": self.plan and asdict(self.plan)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = upgrade_data_state(state)
        self.epoch, self.batches, self.rows = state["epoch"], state["batches"], state["rows"]
        self.plan, self.is_resuming = state["plan"] and Plan(**state["plan"]), True


class MixingSampler(ShardSampler):
    """A new shuffle each epoch, with each source spread evenly through it in its share.

    ``weights`` are by type. ``batch_limit`` gives the batches that a Trainer reads in an epoch, or None without one.
    """

    def __init__(
        self,
        rows: RowDataset,
        num_replicas: int,
        rank: int,
        *,
        weights: Mapping[int, float] | None,
        batch_size: int,
        seed: int,
        progress: Progress,
        batch_limit: Callable[[], float | None],
    ) -> None:
        super().__init__(rows, num_replicas, rank)
        self.seed = seed
        self.progress = progress
        self.batch_limit = batch_limit
        self._weights = weights
        self._batch_size = batch_size

    @property
    def _rows_per_batch(self) -> int:
        return self._batch_size * self.num_replicas

    @property
    def _quotas(self) -> list[int]:
        if self._weights is None:
            return self._sizes
        weights = [self._weights[layout.type_id] for layout in self.rows.layouts]
        total = sum(size for size, weight in zip(self._sizes, weights, strict=True) if weight)
        return [max(round(total * weight / sum(weights)), 1) if weight else 0 for weight in weights]

    def __len__(self) -> int:
        return math.ceil(sum(self._quotas) / self.num_replicas)

    def plan(self) -> Plan:
        rows = sum(self._quotas)
        batches = min(math.ceil(rows / self._rows_per_batch), self.batch_limit() or math.inf)
        return Plan(
            [self.seed, *self._sizes, *self._quotas], self.rows.fingerprint, self._rows_per_batch, rows, batches
        )

    def is_between_epochs(self) -> bool:
        saved, plan = self.progress.plan, self.plan()
        if saved is None or self.progress.rows >= saved.rows:
            return True
        # States of earlier releases do not know the Trainer's limit, so today's counts too where it can.
        return self.progress.batches >= min(saved.batches, plan.batches if saved.has_batches_of(plan) else math.inf)

    def adopt_progress(self) -> None:
        """Count the progress of an unfinished epoch in this run's batches. Other rows get a whole pass."""
        progress, plan = self.progress, self.plan()
        assert progress.plan is not None
        if not progress.plan.has_rows_of(plan):
            rank_zero_warn(
                "The data, seed, weights or seq_len differ from the checkpoint's, so its epoch starts again."
            )
            progress.rows = 0
        elif progress.plan.fingerprint is None and self.rows.rescored_chats:
            rank_zero_warn(
                "Chats are now scored differently than by the release that wrote this checkpoint, so the batches may "
                "differ from those of the unbroken run."
            )
        left = math.ceil((plan.rows - progress.rows) / plan.rows_per_batch)
        progress.batches, progress.plan = math.ceil(plan.rows / plan.rows_per_batch) - left, plan

    def start_pass(self) -> None:
        if self.progress.is_resuming and not self.is_between_epochs():
            self.adopt_progress()
        else:
            self.progress.start_epoch(self.epoch, self.plan())
        self.progress.is_resuming = False

    def __iter__(self) -> Iterator[int]:
        epoch, sizes, quotas = self.progress.epoch or 0, self._sizes, self._quotas
        rng = np.random.default_rng([self.seed, epoch])
        starts = np.cumsum([0, *sizes])
        rows = np.concatenate([self._draw(at, sizes[at], quotas[at], epoch) + starts[at] for at in range(len(sizes))])
        times = np.concatenate([(np.arange(quota) + rng.random(quota)) / max(quota, 1) for quota in quotas])
        return self._shard(rows[np.argsort(times)][self.progress.rows :])

    def _draw(self, source: int, size: int, quota: int, epoch: int) -> Indices:
        """The source's next rows. It goes on where the last epoch stopped, so a small weight still reaches all."""
        if not quota:
            return np.empty(0, dtype=np.int64)
        first_cycle, offset = divmod(epoch * quota, size)
        cycles = range(first_cycle, first_cycle + math.ceil((offset + quota) / size))
        shuffles = [np.random.default_rng([self.seed, source, cycle, 1]).permutation(size) for cycle in cycles]
        return np.concatenate(shuffles)[offset : offset + quota]


class ResumableLoader(DataLoader[Row]):
    """A loader whose whole state is its sampler's ``Progress``, so it resumes with any number of workers."""

    latest_indices: Any = None  # for reports on the last batch

    def __iter__(self) -> Iterator[Row]:  # type: ignore[override]
        # A generator, so nothing is decided before the first batch: Lightning calls iter() before it knows the epoch
        # and its length.
        if not isinstance(self.sampler, MixingSampler):  # overfit_batches swaps the sampler
            yield from super().__iter__()
            return
        self.sampler.start_pass()
        for batch, indices in zip(super().__iter__(), self.batch_sampler or self.sampler, strict=False):
            self.latest_indices = indices
            self.sampler.progress.advance(1)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.progress.state_dict() if isinstance(self.sampler, MixingSampler) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        sampler = self.sampler
        if not state_dict or not isinstance(sampler, MixingSampler):
            return
        sampler.progress.load_state_dict(state_dict)
        saved, plan = sampler.progress.plan, sampler.plan()
        # A Trainer that calls this, and not resume(), ends the epoch by its own count of the old batches.
        if sampler.batch_limit() is None or saved is None or sampler.is_between_epochs():
            return
        if sampler.progress.batches and not saved.has_batches_of(plan):
            raise ValueError(
                "The checkpoint is from the middle of an epoch, and the batch size, the number of ranks or the data "
                "differ from its own, so Lightning would skip or repeat rows. Resume with the same settings until the "
                "epoch ends, or with a ChunkedLMModule that has exact_resume on, which adapts to them."
            )

    def resume(self, state: dict[str, Any], skip: int = 0) -> int:
        """Go on from ``state``, after ``skip`` more batches of the run that saved it.

        Returns:
            How many of this loader's batches count as done. The next pass gives the others, which are the rest of the
            epoch's rows, or else starts the next epoch.
        """
        sampler = self.sampler
        if not state or not isinstance(sampler, MixingSampler):
            return 0
        progress = sampler.progress
        progress.load_state_dict(state)
        if sampler.is_between_epochs():
            if not skip:
                return 0
            progress.start_epoch(sampler.epoch, progress.plan or sampler.plan())
        progress.advance(skip)
        if sampler.is_between_epochs():
            return int(sampler.plan().batches)
        sampler.adopt_progress()
        return progress.batches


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
