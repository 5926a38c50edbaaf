"""The tile code in plain torch operations, for any device.

Every operation is a pass over the tile, and the passes are what the loss costs beyond its matmuls. So they work in
place where the logits are not needed again, and the usual loss makes them all in one sweep, while the tile is in cache.
"""

import torch
from torch import Tensor

from lit_chunkce.ops.engine.operands import Grid, length
from lit_chunkce.ops.engine.plan import ALIGNMENT
from lit_chunkce.ops.objectives.base import LOG_ZERO
from lit_chunkce.ops.objectives.cross_entropy import LEAST_FACTOR, CrossEntropy, over_factor, raise_maximum
from lit_chunkce.ops.objectives.divergence import Distillation


class CrossEntropyTiles(CrossEntropy):
    def __init__(self, grid: Grid, sums: Tensor) -> None:
        super().__init__(grid, sums)
        read_again = grid.settings.divergence or (grid.plan.whole_rows and not self.keeps_exponentials)
        self._overwrites = grid.operands[0].dtype == sums.dtype and not read_again
        # A matmul's logits are finite, or something has gone wrong that should show.
        self.finite = grid.inputs.weight is not None and self.transform.bias is None and self.transform.banned is None

    def scan_sums(self, rows: slice, columns: slice, raw: Tensor) -> None:
        settings, work = self.settings, self.scratch.work
        slope = work("slope", raw) if self.keeps_exponentials and settings.softcap else None
        z = self.transform.apply(raw, columns, raw if self._overwrites else work("z", raw), slope)
        inside, column = self._find_labels(rows, columns)
        self.label_logit[rows] += z.gather(1, column).squeeze(1).where(inside, 0)
        if settings.label_smoothing:
            weights = self.class_weights
            self.weighted_logits[rows] += z.sum(1) if weights is None else z @ weights[columns]

        maximum, moment = self.maximum[rows], self.moment[rows] if settings.with_entropy else None
        if settings.with_predictions:
            tile_maximum, best = _first_maximum(z)
            self.predictions[rows] = torch.where(tile_maximum > maximum, best + columns.start, self.predictions[rows])
        else:
            tile_maximum = z.amax(1)
        raise_maximum(maximum, self.total[rows], tile_maximum, moment)

        if moment is None:
            self.total[rows] += z.sub_(maximum[:, None]).exp_().sum(1)
        else:
            shifted = torch.sub(z, maximum[:, None], out=work("spare", raw))
            self.total[rows] += torch.exp(shifted, out=z).sum(1)
            moment += (shifted if self.finite else shifted.clamp_(min=LOG_ZERO)).mul_(z).sum(1)

        if self.keeps_exponentials:
            self.shifts[columns.start] = maximum.clone()
            if slope is not None:
                z.mul_(slope)
            if self.grid.plan.schedule == "online":  # the schedule adds the label's gradient itself
                z.scatter_(1, column, z.gather(1, column).masked_fill_(inside[:, None], 0))
            if z is not raw:
                raw.copy_(z)

    def scan_rank(self, rows: slice, columns: slice, raw: Tensor) -> None:
        z = self.transform.apply(raw, columns, self.scratch.work("z", raw))
        label_logit, spare = self.label_logit[rows, None], self.scratch.work("spare", raw)
        above = torch.gt(z, label_logit, out=spare).sum(1)
        entries = torch.arange(z.shape[1], device=z.device, dtype=z.dtype)
        torch.lt(entries, (self.labels[rows, None] - columns.start).to(z.dtype), out=spare)
        self.rank[rows] += (above + z.eq_(label_logit).mul_(spare).sum(1)).long()

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> Tensor | None:
        raw, on, work = tiles[0], self.coefficients_of(rows), self.scratch.work
        inside, column = self._find_labels(rows, columns)
        if self.keeps_exponentials:
            factor = self.softmax_factor(rows, self.shifts[columns.start])
            least = (on.softmax.abs() + on.label.abs()).mul_(LEAST_FACTOR[factor.dtype])
            factor = factor.abs().maximum(least).copysign_(factor)
            at_label = over_factor(self.label_gradient(rows), factor).to(raw.dtype)
            raw.scatter_(1, column, at_label[:, None].where(inside[:, None], raw.gather(1, column)))
            return factor

        slope = work("slope", raw) if self.settings.softcap else None
        z = self.transform.apply(raw, columns, raw if raw.dtype == self.sums.dtype else work("z", raw), slope)
        z.sub_(self.maximum[rows, None])
        factor = (self.softmax_coefficient(rows) / self.total[rows])[:, None]
        if on.entropy is not None:  # log p + H is z - max, less its mean under p
            on_z, mean = (-on.entropy / self.total[rows])[:, None], (self.moment[rows] / self.total[rows])[:, None]
            finite = z if self.finite else z.clamp_(min=LOG_ZERO)
            factor = torch.mul(finite, on_z, out=work("spare", raw)).add_(factor - on_z * mean)
        z.exp_().mul_(factor)
        z.scatter_add_(1, column, -on.label.where(inside, 0)[:, None])
        if on.smoothing is not None and self.class_weights is not None:
            z.addcmul_(on.smoothing[:, None], self.class_weights[columns], value=-1)
        elif on.smoothing is not None:
            z.sub_(on.smoothing[:, None])
        self.transform.chain(z, columns, slope)
        if z is not raw:
            raw.copy_(z)
        return None

    def _find_labels(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """Whether each token's label is in the tile, and its column there (any valid one if it is not)."""
        offset = self.labels[rows] - columns.start
        column = offset.clamp(0, length(columns) - 1)
        return column == offset, column[:, None]


class DistillationTiles(Distillation):
    def __init__(self, hard: CrossEntropyTiles, sums: Tensor) -> None:
        super().__init__(hard, sums)
        inputs = self.grid.inputs
        self._keeps = self.grid.plan.keeps_exponentials  # the student's and the teacher's, each in its own buffer
        self._finite = hard.finite and inputs.teacher_weight is not None and inputs.teacher_bias is None
        self._shifts: dict[int, Tensor] = {}

    def scan_normalisers(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        works = tiles if self._keeps else [self.scratch.work(name, tiles[0]) for name in ("log p", "log q")]
        logits = [self.transforms[index].read(tiles[index], columns, works[index]) for index in range(2)]
        self.raise_maxima(rows, torch.stack([z.amax(1) for z in logits]))
        student, teacher = (torch.sub(logits[i], self.maxima[i, rows, None], out=works[i]) for i in range(2))
        terms = None
        if self.under_teacher:
            terms = self._finite_ratio(rows, teacher, student, out=self.scratch.work("z", student))
            if self.settings.divergence == "cross_entropy":
                terms.sub_(teacher.clamp_(min=LOG_ZERO))
        self.totals[0, rows] += student.exp_().sum(1)
        self.totals[1, rows] += teacher.exp_().sum(1)
        if terms is not None:
            self.value[rows] += terms.mul_(teacher).sum(1)
        if self._keeps:
            self._shifts[columns.start] = self.maxima[:, rows].clone()

    def scan_divergence(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        log_p, log_q = self._log_probabilities(rows, columns, tiles, None)
        if self.settings.divergence == "reverse_kl":
            self.sums[4:6, rows] += self._finite_ratio(rows, log_p, log_q, out=log_q).mul_(log_p.exp_()).sum(1)
            return
        work = self.scratch.work
        p, q = torch.exp(log_p, out=work("z", log_p)), torch.exp(log_q, out=work("q", log_p))
        log_p.clamp_(min=LOG_ZERO)
        log_q.clamp_(min=LOG_ZERO).sub_(log_p)
        log_p.sub_(self._log_mixture(p, q, out=work("soft slope", log_p)))  # log p/m
        teacher_kl = log_q.add_(log_p).mul_(q).sum(1)
        student_kl = log_p.mul_(p).sum(1)
        self.centre[rows] += student_kl
        self.value[rows] += torch.lerp(student_kl, teacher_kl, self.settings.jsd_weight)

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> Tensor | None:
        raw, settings = tiles[0], self.settings
        upstream = self.upstream[rows].masked_fill(self.undefined(rows), torch.nan)
        if self._keeps:  # p - q
            on_p, on_q = (self._shifts[columns.start] - self.maxima[:, rows]).exp_().div_(self.totals[:, rows])
            on_p.clamp_(min=LEAST_FACTOR[on_p.dtype])
            raw.addcmul_(tiles[1], (-on_q / on_p)[:, None])
            return upstream.mul_(on_p)

        slope = self.scratch.work("soft slope", raw) if settings.softcap else None
        # A pass over a tile costs as much as the arithmetic in it, so the last operation writes the result home.
        direct = raw.dtype == self.sums.dtype and not settings.hard_label_weight
        if self.under_teacher:
            student, spare = self._shifted_logits(rows, columns, tiles, slope)
            on_p, on_q = (upstream / self.totals[:, rows])[..., None]
            soft = torch.addcmul(student.exp_().mul_(on_p), spare.exp_(), -on_q, out=raw if direct else student)
        else:
            log_p, spare = self._log_probabilities(rows, columns, tiles, slope)
            p = torch.exp(log_p, out=self.scratch.work("z", raw))
            if settings.divergence == "jsd":
                self._log_mixture(p, spare.exp_(), out=spare)
                upstream *= 1 - settings.jsd_weight
            centred = log_p.sub_(spare).nan_to_num_(0, 0, 0).sub_(self.centre[rows, None])
            soft = torch.mul(centred.mul_(p), upstream[:, None], out=raw if direct else centred)
        self.transforms[0].chain(soft, columns, slope)
        if settings.hard_label_weight:
            self.hard.gradient(rows, columns, tiles)
            soft.add_(spare.copy_(raw))
        if not direct:
            raw.copy_(soft)
        return None

    def _finite_ratio(self, rows: slice, first: Tensor, second: Tensor, out: Tensor) -> Tensor:
        """first - second. It is 0 where the first rules an entry out. Where only the second does, that is noted."""
        ratio = torch.sub(first, second, out=out)
        if self._finite:
            return ratio
        self.largest_ratio[rows] = torch.maximum(self.largest_ratio[rows], ratio.nan_to_num_(0, torch.inf, 0).amax(1))
        return ratio.nan_to_num_(posinf=0)

    def _shifted_logits(self, rows: slice, columns: slice, tiles: list[Tensor], slope: Tensor | None) -> list[Tensor]:
        """The student's and the teacher's z - max z."""
        shifted = []
        for index, name in enumerate(("log p", "log q")):
            work = self.scratch.work(name, tiles[index])
            z = self.transforms[index].read(tiles[index], columns, work, None if index else slope)
            shifted.append(torch.sub(z, self.maxima[index, rows, None], out=work))
        return shifted

    def _log_probabilities(
        self, rows: slice, columns: slice, tiles: list[Tensor], slope: Tensor | None
    ) -> list[Tensor]:
        shifted = self._shifted_logits(rows, columns, tiles, slope)
        return [z.sub_(total[rows, None].log()) for z, total in zip(shifted, self.totals, strict=True)]

    def _log_mixture(self, p: Tensor, q: Tensor, out: Tensor) -> Tensor:
        return torch.lerp(p, q, self.settings.jsd_weight, out=out).clamp_(min=torch.finfo(p.dtype).tiny).log_()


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
