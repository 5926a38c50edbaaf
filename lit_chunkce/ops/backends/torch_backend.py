"""The tile code in plain torch operations, for any device.

Every operation is a pass over the tile, and the passes are what the loss costs beyond its matmuls. So they work in
place where the logits are not needed again, and the usual loss makes them all in one sweep, while the tile is in cache.

exp(z - shift) needs a shift that keeps it in range. There are two ways to one:

- The running maximum is always safe. It costs a pass to find and a pass to subtract.
- The CPU can look at values without waiting, so it guesses one shift for the whole row from the first tile, and mostly
  needs none. A tile whose sum shows that the guess was too low is computed again, and the call goes on the safe way.
"""

import math

import torch
from torch import Tensor

from lit_chunkce.ops.backends.torch_divergence import LARGEST_SUM, UNSHIFTED, DistillationTiles
from lit_chunkce.ops.engine.operands import Grid, length, write_entries
from lit_chunkce.ops.engine.plan import ALIGNMENT
from lit_chunkce.ops.objectives.base import LOG_ZERO
from lit_chunkce.ops.objectives.cross_entropy import LEAST_FACTOR, CrossEntropy, over_factor, raise_maximum

__all__ = ["CrossEntropyTiles", "DistillationTiles"]


class CrossEntropyTiles(CrossEntropy):
    def __init__(self, grid: Grid, sums: Tensor) -> None:
        super().__init__(grid, sums)
        settings = grid.settings
        read_again = settings.divergence or (grid.plan.whole_rows and not self.keeps_exponentials)
        self._overwrites = grid.operands[0].dtype == sums.dtype and not read_again
        # The entropy would lose precision under a shift that is far from the maximum.
        self._guesses = not (grid.plan.device.accelerator or settings.static_shapes or settings.with_entropy)
        self._guess, self._subtracts_guess = sums.new_empty(0), False
        self._factors: list[Tensor] = []  # of this chunk's tiles

    def scan_sums(self, rows: slice, columns: slice, raw: Tensor) -> None:
        settings, work = self.settings, self.scratch.work
        slope = work("slope", raw) if self.keeps_exponentials and settings.softcap else None
        z = self.transform.apply(raw, columns, raw if self._overwrites else work("z", raw), slope)
        inside, column = self._find_labels(rows, columns)
        label_logit = z.gather(1, column).where(inside, 0)
        weighted = None
        if settings.label_smoothing:
            weighted = z.sum(1) if self.class_weights is None else z @ self.class_weights[columns]
        best = None
        if settings.with_predictions:
            largest, best = _first_maximum(z)
        else:
            largest = z.amax(1) if columns.start == 0 or not self._guesses else self.maximum[rows]
        if self._guesses and columns.start == 0:
            self._guess_shift(largest)

        if self._guesses:
            total = (z.sub_(self._guess[:, None]) if self._subtracts_guess else z).exp_().sum(1)
            if not float(total.amax()) <= LARGEST_SUM:
                self._guesses = False
                if columns.start:
                    self._settle(rows, columns.start)
                return self.scan_sums(rows, columns, self.grid.operands[0].fill(rows, columns))

        self.label_logit[rows].add_(label_logit[:, 0])
        if weighted is not None:
            self.weighted_logits[rows].add_(weighted)
        maximum = self.maximum[rows]
        if best is not None:
            self.predictions[rows] = torch.where(largest > maximum, best + columns.start, self.predictions[rows])
        if self._guesses:
            self.total[rows].add_(total)
            torch.maximum(maximum, largest, out=maximum)
            if columns.stop == settings.shard_size:
                self._settle(rows, columns.stop)
        else:
            self._add_under_maximum(rows, z, largest)

        if self.keeps_exponentials:
            online = self.grid.plan.schedule == "online"
            if online or columns.start == 0:
                self.shifts.clear()
            self.shifts.append(self._guess if self._guesses else maximum.clone())
            if slope is not None:
                z.mul_(slope)
            if online:  # the schedule adds the label's gradient itself
                z.scatter_(1, column, z.gather(1, column).masked_fill_(inside, 0))
            if z is not raw:
                raw.copy_(z)
        return None

    def _guess_shift(self, maxima: Tensor) -> None:
        lowest, highest = map(float, maxima.aminmax())
        self._guesses = math.isfinite(lowest) and math.isfinite(highest)
        self._subtracts_guess = not UNSHIFTED[0] <= lowest <= highest <= UNSHIFTED[1]
        self._guess = maxima if self._subtracts_guess else torch.zeros_like(maxima)

    def _settle(self, rows: slice, seen: int) -> None:
        """Move the total of the first ``seen`` entries from the guess to a "maximum" that is close to the true one."""
        maximum, total = self.maximum[rows], self.total[rows]
        if not self.settings.with_predictions:  # else it is the true one
            # If the label is likely, it is its logit. The total is then 1 + the others, and a small loss is exact.
            labels = self.labels[rows]
            label_logit = self.label_logit[rows].where((labels >= 0) & (labels < seen), -torch.inf)
            torch.maximum(total.log().add_(self._guess).sub_(1), label_logit, out=maximum)
        total.div_((maximum - self._guess).exp_())

    def _add_under_maximum(self, rows: slice, z: Tensor, largest: Tensor) -> None:
        """Add a tile to the sums, and leave exp(z - running maximum) in it if that is kept."""
        maximum, total = self.maximum[rows], self.total[rows]
        moment = self.moment[rows] if self.settings.with_entropy else None
        raise_maximum(maximum, total, largest, moment)
        if moment is None:
            total += z.sub_(maximum[:, None]).exp_().sum(1)
            return
        shifted, exponentials = z, self.scratch.work("spare", z)
        if self.keeps_exponentials:
            shifted, exponentials = exponentials, z
        total += torch.exp(torch.sub(z, maximum[:, None], out=shifted), out=exponentials).sum(1)
        if not self.finite:
            shifted.clamp_(min=LOG_ZERO)
        if shifted.is_cpu and shifted.stride(1) == 1:  # one pass, where a product and a sum make two
            moment += torch.bmm(shifted[:, None], exponentials[:, None].mT).view(-1)
        else:
            moment += shifted.mul_(exponentials).sum(1)

    def scan_rank(self, rows: slice, columns: slice, raw: Tensor) -> None:
        z = self.transform.apply(raw, columns, self.scratch.work("z", raw))
        label_logit, spare = self.label_logit[rows, None], self.scratch.work("spare", raw)
        above = torch.gt(z, label_logit, out=spare).sum(1)
        entries = torch.arange(z.shape[1], device=z.device, dtype=z.dtype)
        torch.lt(entries, (self.labels[rows, None] - columns.start).to(z.dtype), out=spare)
        self.rank[rows] += (above + z.eq_(label_logit).mul_(spare).sum(1)).long()

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> Tensor | None:
        if self.keeps_exponentials:
            if columns.start == 0:
                self._finish_kept_rows(rows)
            return self._factors[int(columns.start) // self.grid.plan.tile]

        raw, on, work = tiles[0], self.coefficients_of(rows), self.scratch.work
        inside, column = self._find_labels(rows, columns)
        slope = work("slope", raw) if self.settings.softcap else None
        z = self.transform.apply(raw, columns, raw if raw.dtype == self.sums.dtype else work("z", raw), slope)
        z.sub_(self.maximum[rows, None])
        factor = (self.softmax_coefficient(rows) / self.total[rows])[:, None]
        if on.entropy is not None:  # log p + H is z - max, less its mean under p
            on_z, mean = (-on.entropy / self.total[rows])[:, None], (self.moment[rows] / self.total[rows])[:, None]
            finite = z if self.finite else z.clamp_(min=LOG_ZERO)
            factor = torch.addcmul(factor - on_z * mean, finite, on_z, out=work("spare", raw))
        z.exp_().mul_(factor)
        z.scatter_add_(1, column, -on.label[:, None].where(inside, 0))
        if on.smoothing is not None and self.class_weights is not None:
            z.addcmul_(on.smoothing[:, None], self.class_weights[columns], value=-1)
        elif on.smoothing is not None:
            z.sub_(on.smoothing[:, None])
        self.transform.chain(z, columns, slope)
        if z is not raw:
            raw.copy_(z)
        return None

    def _finish_kept_rows(self, rows: slice) -> None:
        """Find each tile's factor, and write the labels' entries. Tiles with one shift share one factor."""
        on, whole = self.coefficients_of(rows), slice(0, self.settings.shard_size)
        least = (on.softmax.abs() + on.label.abs()).mul_(LEAST_FACTOR[self.sums.dtype])
        self._factors = []
        for number, shift in enumerate(self.shifts):
            if not number or shift is not self.shifts[number - 1]:
                factor = self.softmax_factor(rows, shift)
                factor = factor.abs().maximum(least).copysign_(factor)
            self._factors.append(factor)
        kept, (inside, column) = self.grid.operands[0].tile(rows, whole), self._find_labels(rows, whole)
        label_factor = torch.stack(self._factors, 1).gather(1, column // self.grid.plan.tile)
        at_label = over_factor(self.label_gradient(rows)[:, None], label_factor).to(kept.dtype)
        write_entries(kept, column, at_label.where(inside, kept.gather(1, column)))

    def _find_labels(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """Whether each label is in the tile, and its column there (any valid one if not), [rows, 1]."""
        offset = self.labels[rows, None] - columns.start
        column = offset.clamp(0, length(columns) - 1)
        return column == offset, column


def _first_maximum(z: Tensor) -> tuple[Tensor, Tensor]:
    """``z.max(1)``. On the CPU that is ten times slower than ``amax``, so only the best block is searched."""
    main = z.shape[1] - z.shape[1] % ALIGNMENT
    if not main or z.device.type != "cpu":
        maximum, index = z.max(1)
        return maximum, index
    if z.stride(0) == 1:  # amax is only fast if its result has the input's layout
        block_maxima = z[:, :main].T.unflatten(0, (-1, ALIGNMENT)).amax(1).T
    else:
        block_maxima = z[:, :main].unflatten(1, (-1, ALIGNMENT)).amax(2)
    maximum, block = block_maxima.max(1)
    start = block * ALIGNMENT
    index = start + z.gather(1, start[:, None] + torch.arange(ALIGNMENT, device=z.device)).argmax(1)
    if main == z.shape[1]:
        return maximum, index
    last_maximum, last_index = z[:, main:].max(1)
    return maximum.maximum(last_maximum), torch.where(last_maximum > maximum, last_index + main, index)
