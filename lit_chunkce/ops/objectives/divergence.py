"""Divergences between a student and a teacher, as sums over words."""

import torch
import torch.distributed as dist
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Inputs
from lit_chunkce.ops.objectives.base import LOG_ZERO, Objective, Transform, global_maximum, raise_maximum, word_vector
from lit_chunkce.ops.objectives.cross_entropy import CrossEntropy
from lit_chunkce.ops.sharding import all_reduce

SUMS = 7


class Distillation(Objective):
    """With p the student and q the teacher, an expectation under q is a running sum, and takes one sweep.

    The other divergences normalise p and q in a first sweep, and are summed in a second.

    ``hard`` is the student's cross-entropy without temperature. It gives the token statistics too.
    """

    value: Tensor

    def __init__(self, inputs: Inputs, hard: CrossEntropy, table: Tensor) -> None:
        settings = self.settings = hard.settings
        self.hard, self.scratch, self.table = hard, hard.scratch, table
        self.maxima, self.totals, self.sums = table[0:2], table[2:4], table[4:6]
        # The divergence's finite terms; the student's KL that its gradient is centred on; the largest log-ratio.
        self.value, self.centre, self.largest_ratio = table[4:]
        self._scans_hard = settings.stats or settings.hard_label_weight > 0
        self._under_teacher = settings.divergence in ("forward_kl", "cross_entropy")
        self.sweeps = hard.sweeps if self._under_teacher else 2
        heat, banned = settings.temperature, hard.transform.banned
        teacher_bias = word_vector(inputs.teacher_bias, settings, is_global=False)
        self.transforms = (
            Transform(hard.transform.bias, settings.logit_scale / heat, settings.softcap / heat, banned),
            Transform(teacher_bias, settings.teacher_logit_scale / heat, settings.teacher_softcap / heat, banned),
        )
        self.upstream = torch.zeros_like(self.value)

    def start(self) -> None:
        self.table.zero_()
        self.maxima.fill_(torch.finfo(self.table.dtype).min)

    def scan(self, sweep: int, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        if self._scans_hard and sweep < self.hard.sweeps:
            self.hard.scan(sweep, rows, columns, tiles)
        if sweep == 0:
            self._scan_normalisers(rows, columns, tiles)
        elif not self._under_teacher:
            self._scan_divergence(rows, columns, tiles)

    def merge(self, sweep: int, rows: slice) -> None:
        if self._scans_hard and sweep < self.hard.sweeps:
            self.hard.merge(sweep, rows)
        group = self.settings.group
        if group and sweep == 0:
            self._raise_maxima(rows, global_maximum(self.maxima[:, rows], group))
            all_reduce(self.totals[:, rows], group)
        if group and sweep == (0 if self._under_teacher else 1):
            all_reduce(self.sums[:, rows], group)
            all_reduce(self.largest_ratio[rows], group, dist.ReduceOp.MAX)

    def divergences(self) -> Tensor:
        values, (student_total, teacher_total) = self.value, self.totals
        if self._under_teacher:
            normalisers = student_total / teacher_total if self.settings.divergence == "forward_kl" else student_total
            values = values / teacher_total + normalisers.log()
        values = values.masked_fill(self.largest_ratio == torch.inf, torch.inf)
        return values.masked_fill_(~(self.totals > 0).all(0), torch.nan)  # NaN logits must show

    def losses(self) -> Tensor:
        hard = self.settings.hard_label_weight
        if hard == 1:
            return self.hard.losses()
        return (1 - hard) * self.divergences() + (hard * self.hard.losses() if hard else 0)

    def set_upstream(self, loss: Tensor, entropy: Tensor | None) -> None:
        hard = self.settings.hard_label_weight
        self.hard.set_upstream(loss * hard, None)
        self.upstream = loss * ((1 - hard) * self.transforms[0].scale)

    def gradient_bound(self) -> Tensor:
        return self.hard.gradient_bound() + 64 * self.upstream.abs()

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        kind, raw = self.settings.divergence, tiles[0]
        slope = self._work("soft slope", raw) if self.settings.softcap else None
        upstream = self.upstream[rows, None]
        # A pass over a tile costs as much as the arithmetic in it, so the last operation writes the result home.
        direct = raw.dtype == self.table.dtype and not self.settings.hard_label_weight
        if self._under_teacher:
            student, spare = self._shifted_logits(rows, columns, tiles, slope)
            on_p, on_q = upstream / self.totals[:, rows, None]
            soft = torch.addcmul(student.exp_().mul_(on_p), spare.exp_(), -on_q, out=raw if direct else student)
        else:
            log_p, spare = self._log_probabilities(rows, columns, tiles, slope)
            p = torch.exp(log_p, out=self._work("p", raw))
            if kind == "jsd":
                self._log_mixture(p, spare.exp_(), out=spare)
                upstream = upstream * (1 - self.settings.jsd_weight)
            centred = log_p.sub_(spare).nan_to_num_(0, 0, 0).sub_(self.centre[rows, None])
            soft = torch.mul(centred.mul_(p), upstream, out=raw if direct else centred)
        self.transforms[0].chain(soft, columns, slope)
        if self.settings.hard_label_weight:
            self.hard.gradient(rows, columns, tiles)
            soft.add_(spare.copy_(raw))
        if not direct:
            raw.copy_(soft)

    def _scan_normalisers(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        works = [self._work(name, raw) for name, raw in zip(("log p", "log q"), tiles, strict=True)]
        logits = [self.transforms[index].read(tiles[index], columns, works[index]) for index in range(2)]
        self._raise_maxima(rows, torch.stack([z.amax(1) for z in logits]))
        student, teacher = (torch.sub(logits[i], self.maxima[i, rows, None], out=works[i]) for i in range(2))
        terms = None
        if self._under_teacher:
            terms = self._finite_ratio(rows, teacher, student, out=self._work("p", tiles[0]))
            if self.settings.divergence == "cross_entropy":
                terms.sub_(teacher.clamp_(min=LOG_ZERO))
        self.totals[0, rows] += student.exp_().sum(1)
        self.totals[1, rows] += teacher.exp_().sum(1)
        if terms is not None:
            self.value[rows] += terms.mul_(teacher).sum(1)

    def _raise_maxima(self, rows: slice, candidates: Tensor) -> None:
        maxima = self.maxima[:, rows]
        if self._under_teacher:  # the running value's terms are relative to both maxima, and weighted by exp
            student_shift, teacher_shift = (maxima - torch.maximum(maxima, candidates)).nan_to_num_()
            shift = teacher_shift.clamp_(min=LOG_ZERO) * (self.settings.divergence == "forward_kl") - student_shift
            self.value[rows].addcmul_(shift, self.totals[1, rows]).mul_(teacher_shift.exp())
        raise_maximum(maxima, self.totals[:, rows], candidates)

    def _finite_ratio(self, rows: slice, first: Tensor, second: Tensor, out: Tensor) -> Tensor:
        """first - second. Where the first gives a word nothing it is 0; where only the second does, that is noted."""
        ratio = torch.sub(first, second, out=out).nan_to_num_(0, torch.inf, 0)
        self.largest_ratio[rows] = torch.maximum(self.largest_ratio[rows], ratio.amax(1))
        return ratio.nan_to_num_(posinf=0)

    def _scan_divergence(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        kind, raw = self.settings.divergence, tiles[0]
        log_p, log_q = self._log_probabilities(rows, columns, tiles, None)
        if kind == "jsd":
            p, q = torch.exp(log_p, out=self._work("p", raw)), torch.exp(log_q, out=self._work("q", raw))
            log_p.clamp_(min=LOG_ZERO)
            log_q.clamp_(min=LOG_ZERO).sub_(log_p)
            log_p.sub_(self._log_mixture(p, q, out=self._work("soft slope", raw)))  # log p/m
            teacher_kl = log_q.add_(log_p).mul_(q).sum(1)
            student_kl = log_p.mul_(p).sum(1)
            self.centre[rows] += student_kl
            self.value[rows] += torch.lerp(student_kl, teacher_kl, self.settings.jsd_weight)
            return

        self.sums[:, rows] += self._finite_ratio(rows, log_p, log_q, out=log_q).mul_(log_p.exp_()).sum(1)

    def _shifted_logits(self, rows: slice, columns: slice, tiles: list[Tensor], slope: Tensor | None) -> list[Tensor]:
        """The student's and the teacher's z - max z."""
        shifted = []
        for index, name in enumerate(("log p", "log q")):
            work = self._work(name, tiles[index])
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

    def _work(self, name: str, raw: Tensor) -> Tensor:
        return self.scratch.like(name, raw, self.table.dtype)
