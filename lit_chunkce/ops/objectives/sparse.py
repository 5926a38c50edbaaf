"""Objectives about k vocabulary entries a token: sparse targets, and the search for the most likely entries.

The back end's cross-entropy does all the work on whole tiles. What is added here touches [tokens, k] numbers, or
searches a tile with ``topk``, so it is written once, in torch operations.
"""

import math

import torch
from torch import Tensor

from lit_chunkce._compat.operators import process_group
from lit_chunkce.ops.engine.arguments import Upstream
from lit_chunkce.ops.engine.operands import length, write_entries
from lit_chunkce.ops.engine.plan import keeps_order
from lit_chunkce.ops.objectives.base import Objective
from lit_chunkce.ops.objectives.cross_entropy import CrossEntropy, over_factor
from lit_chunkce.ops.sharding import all_reduce


class OnCrossEntropy(Objective):
    """An objective that leaves to ``hard`` whatever it does not override."""

    def __init__(self, hard: CrossEntropy) -> None:
        self.hard, self.settings, self.sweeps = hard, hard.settings, hard.sweeps

    def start(self) -> None:
        self.hard.start()

    def scan(self, sweep: int, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        self.hard.scan(sweep, rows, columns, tiles)

    def merge(self, sweep: int, rows: slice) -> None:
        self.hard.merge(sweep, rows)

    def losses(self) -> Tensor:
        return torch.zeros_like(self.hard.total)

    def set_upstream(self, rows: slice, upstream: Upstream) -> None:
        self.hard.set_upstream(rows, upstream)

    def gradient_bound(self) -> Tensor:
        return self.hard.gradient_bound()

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> Tensor | None:
        return self.hard.gradient(rows, columns, tiles)


class SparseTargets(OnCrossEntropy):
    """-Σ q · log p[indices]. Its gradient is p · Σq, less q at the indices."""

    upstream: Tensor

    def __init__(self, hard: CrossEntropy) -> None:
        super().__init__(hard)
        inputs, tokens, settings = hard.grid.inputs, hard.grid.tokens, hard.settings
        assert inputs.indices is not None
        assert inputs.probabilities is not None
        shape = (tokens.mask.shape[0], inputs.indices.shape[-1])
        indices = tokens.visited(inputs.indices.reshape(shape), settings.ignore_index)
        self.unused = indices == settings.ignore_index
        self.indices = (indices - settings.shard_start).masked_fill_(self.unused, -1).contiguous()
        probabilities = tokens.visited(inputs.probabilities.reshape(shape))
        self.probabilities = probabilities.to(hard.sums.dtype).masked_fill(self.unused, 0)
        self.logits = torch.zeros_like(self.probabilities)  # final ones, at the indices

    def scan(self, sweep: int, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        if sweep == 0:
            self._read_logits(rows, columns, tiles[0])
        self.hard.scan(sweep, rows, columns, tiles)

    def merge(self, sweep: int, rows: slice) -> None:
        self.hard.merge(sweep, rows)
        if sweep == 0:
            all_reduce(self.logits[rows], self.settings.group_name)

    def logprobs(self) -> Tensor:
        return self.hard.logprobs_of(self.logits).masked_fill_(self.unused, 0)

    def losses(self) -> Tensor:
        terms = self.logprobs().masked_fill_(self.probabilities == 0, 0).mul_(self.probabilities)
        # 0 · total lets a NaN logit show even where every probability is 0.
        return self.hard.with_z_loss(0 * self.hard.total - terms.sum(1))

    def set_upstream(self, rows: slice, upstream: Upstream) -> None:
        self.hard.set_upstream(rows, upstream)
        on = self.hard.coefficients
        self.upstream = on.softmax
        self.hard.coefficients = on._replace(softmax=on.softmax * self.probabilities.sum(1), label=on.label * 0)

    def gradient_bound(self) -> Tensor:
        return self.hard.gradient_bound() + self.upstream.abs() * self.probabilities.abs().sum(1)

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> Tensor | None:
        hard, tile = self.hard, tiles[0]
        if not hard.grid.plan.gradients_in_forward:
            self._read_logits(rows, columns, tile)
        factor = hard.gradient(rows, columns, tiles)

        # p · Σq - q cancels, so the targets' entries are computed again at full precision, and overwritten.
        inside, column = self._find(rows, columns)
        z, indices = self.logits[rows], self.indices[rows]
        first_equal = torch.searchsorted(indices.sort(1).values, indices)  # an index may come more than once
        q = torch.zeros_like(z).scatter_add_(1, first_equal, self.probabilities[rows]).gather(1, first_equal)
        on_softmax = hard.softmax_coefficient(rows) / hard.total[rows]
        values = (z - hard.maximum[rows, None]).exp_().mul_(on_softmax[:, None]).sub_(q.mul_(self.upstream[rows, None]))
        hard.transform.chain(values, column + columns.start, hard.transform.slope_at(z))
        if factor is not None:
            values = over_factor(values, factor[:, None])
        values = values.to(tile.dtype).where(inside, tile.gather(1, column))
        # A target in another tile repeats the write of one that is in this tile, so that no two writes disagree.
        place = torch.arange(z.shape[1], device=z.device).where(inside, inside.view(torch.uint8).argmax(1, True))
        write_entries(tile, column.gather(1, place), values.gather(1, place))
        return factor

    def _find(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        offset = self.indices[rows] - columns.start
        column = offset.clamp(0, length(columns) - 1)
        return column == offset, column

    def _read_logits(self, rows: slice, columns: slice, raw: Tensor) -> None:
        inside, column = self._find(rows, columns)
        z = raw.gather(1, column).to(self.logits.dtype)
        self.logits[rows] = self.hard.transform.apply(z, column + columns.start, z).where(inside, self.logits[rows])


class TopEntries(OnCrossEntropy):
    """Keeps each token's k largest logits while the tiles go by."""

    def __init__(self, hard: CrossEntropy) -> None:
        super().__init__(hard)
        self.k = hard.settings.top_k
        self.logits = hard.sums.new_empty(len(hard.labels), self.k)
        self.indices = torch.empty_like(self.logits, dtype=torch.int64)
        self._keeps_order = keeps_order(hard.grid.inputs, hard.settings)  # then the search needs no copy of the tile
        self._best: tuple[Tensor, Tensor] | None = None  # of this chunk so far: logits, and this rank's entries

    def scan(self, sweep: int, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        if sweep == 0:
            raw, transform = tiles[0], self.hard.transform
            z = raw if self._keeps_order else transform.apply(raw, columns, self.hard.scratch.work("final", raw))
            logits, indices = _largest(z, min(self.k, length(columns)))
            logits, indices = logits.to(self.logits.dtype), indices + columns.start
            if self._keeps_order:
                transform.apply(logits, indices, logits)
            if self._best is not None:
                logits, indices = torch.cat([self._best[0], logits], 1), torch.cat([self._best[1], indices], 1)
            logits, place = logits.topk(min(self.k, logits.shape[1]), 1)
            self._best = logits, indices.gather(1, place)
        self.hard.scan(sweep, rows, columns, tiles)

    def merge(self, sweep: int, rows: slice) -> None:
        self.hard.merge(sweep, rows)
        if sweep:
            return
        best, self._best = self._best, None
        if self.settings.group_name:
            best = self._best_of_all_ranks(length(rows), best)
        assert best is not None
        self.logits[rows], self.indices[rows] = best

    def logprobs(self) -> Tensor:
        return self.hard.logprobs_of(self.logits)

    def _best_of_all_ranks(self, tokens: int, own: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
        name, group = self.settings.group_name, process_group(self.settings.group_name)
        logits = self.logits.new_zeros(tokens, group.size() * self.k)
        numbers = torch.zeros_like(logits, dtype=torch.int64)  # entry + 1, and 0 where a short shard has none
        if own is not None:
            mine = slice(group.rank() * self.k, group.rank() * self.k + own[0].shape[1])
            logits[:, mine], numbers[:, mine] = own[0], own[1] + (self.settings.shard_start + 1)
        all_reduce(logits, name)
        all_reduce(numbers, name)
        order = logits.clamp(min=torch.finfo(logits.dtype).min).masked_fill_(numbers == 0, -torch.inf)
        place = order.topk(self.k, 1).indices
        return logits.gather(1, place), numbers.gather(1, place) - 1


def _largest(z: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """``z.topk(k)``, in any order. On the CPU that is many times slower than ``amax``, so most entries are ruled out.

    The columns are dealt into groups. The k largest entries lie in the k groups with the largest maxima.
    """
    members = math.isqrt(z.shape[1] // k)
    if z.device.type != "cpu" or members < 8:
        values, columns = z.topk(k, 1, sorted=False)
        return values, columns
    groups = z.shape[1] // members
    best = z[:, : groups * members].unflatten(1, (members, groups)).amax(1).topk(k, 1, sorted=False).indices
    candidates = (best[:, None] + torch.arange(0, groups * members, groups, device=z.device)[:, None]).flatten(1)
    left_over = torch.arange(groups * members, z.shape[1], device=z.device)
    if len(left_over):
        candidates = torch.cat([candidates, left_over.expand(z.shape[0], -1)], 1)
    values, place = z.gather(1, candidates).topk(k, 1, sorted=False)
    return values, candidates.gather(1, place)
