"""The divergences on a tile, in plain torch operations.

The forward KL and the cross-entropy can leave both sides' exponentials in their buffers, so that the gradient p - q
is one more pass. The others work on float32 copies of the two tiles.
"""

import math

import torch
from torch import Tensor

from lit_chunkce.ops.objectives.base import LOG_ZERO
from lit_chunkce.ops.objectives.cross_entropy import LEAST_FACTOR, CrossEntropy
from lit_chunkce.ops.objectives.divergence import Distillation

# For a shift that is guessed from a row's first tile, as ``torch_backend`` describes.
UNSHIFTED = (-20.0, 30.0)  # a first tile whose maxima lie between these needs no shift
LARGEST_SUM = math.exp(45)  # of one tile. Its reciprocal is still well above LEAST_FACTOR.
_LARGEST_OFFSET = 4.0  # between two unshifted sides. The KL is then a difference of numbers of this size.


class DistillationTiles(Distillation):
    def __init__(self, hard: CrossEntropy, sums: Tensor) -> None:
        super().__init__(hard, sums)
        inputs = self.grid.inputs
        self._keeps = self.grid.plan.keeps_exponentials  # the student's and the teacher's, each in its own buffer
        self._finite = hard.finite and inputs.teacher_weight is not None and inputs.teacher_bias is None
        self._shifts: list[Tensor] = []  # of each tile's kept exponentials, [2, rows]
        self._factors: tuple[Tensor, Tensor] | None = None  # of the last tile: the teacher's, and the row's
        may_look = not (self.grid.plan.device.accelerator or self.settings.static_shapes)
        self._guesses = may_look and self._keeps and self.settings.divergence == "forward_kl"
        self._unshifted = False

    def scan_normalisers(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        works = tiles if self._keeps else [self.scratch.work(name, tiles[0]) for name in ("log p", "log q")]
        logits = [self.transforms[index].read(tiles[index], columns, works[index]) for index in range(2)]
        raises = columns.start == 0 or not self._guesses
        if raises:
            self.raise_maxima(rows, self._shifts_for(torch.stack([z.amax(1) for z in logits])))
        student, teacher = logits
        if not self._unshifted:
            student, teacher = (torch.sub(logits[i], self.maxima[i, rows, None], out=works[i]) for i in range(2))
        terms = None
        if self.under_teacher:
            terms = self._finite_ratio(rows, teacher, student, out=self.scratch.work("z", student))
            if self.settings.divergence == "cross_entropy":
                terms.sub_(teacher.clamp_(min=LOG_ZERO))
        totals = torch.stack([student.exp_().sum(1), teacher.exp_().sum(1)])
        if not raises and not float(totals.amax()) <= LARGEST_SUM:
            self._guesses = False
            return self.scan_normalisers(rows, columns, [operand.fill(rows, columns) for operand in self.grid.operands])
        self.totals[:, rows].add_(totals)
        if terms is not None:
            self.value[rows].add_(terms.mul_(teacher).sum(1))
        if self._keeps:
            if columns.start == 0:
                self._shifts.clear()
            self._shifts.append(self.maxima[:, rows].clone() if raises else self._shifts[-1])
        return None

    def _shifts_for(self, maxima: Tensor) -> Tensor:
        self._unshifted = False
        if self._guesses:
            lowest, highest = map(float, maxima.aminmax())
            self._guesses = math.isfinite(lowest) and math.isfinite(highest)
            in_range = UNSHIFTED[0] <= lowest <= highest <= UNSHIFTED[1]
            self._unshifted = in_range and float((maxima[0] - maxima[1]).abs().amax()) <= _LARGEST_OFFSET
        return maxima.zero_() if self._unshifted else maxima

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
        if self._keeps:
            on_teacher, factor = self._kept_factors(rows, columns.start // self.grid.plan.tile)
            raw.addcmul_(tiles[1], on_teacher[:, None])
            return factor

        upstream = self._upstream_or_nan(rows)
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

    def _upstream_or_nan(self, rows: slice) -> Tensor:
        return self.upstream[rows].masked_fill(self.undefined(rows), torch.nan)

    def _kept_factors(self, rows: slice, tile: int) -> tuple[Tensor, Tensor]:
        """a and f such that the gradient, a multiple of p - q, is f · (the student's tile + a · the teacher's)."""
        if self._factors is None or tile == 0 or self._shifts[tile] is not self._shifts[tile - 1]:
            on_p, on_q = (self._shifts[tile] - self.maxima[:, rows]).exp_().div_(self.totals[:, rows])
            on_p.clamp_(min=LEAST_FACTOR[on_p.dtype])
            self._factors = -on_q / on_p, self._upstream_or_nan(rows).mul_(on_p)
        return self._factors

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
