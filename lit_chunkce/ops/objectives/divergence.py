"""Divergences between a student p and a teacher q, as seven sums per token. A back end supplies the tile code.

An expectation under q (the forward KL and the cross-entropy) is a running sum under the running maxima, and takes one
sweep. The reverse KL and the JSD normalise p and q in a first sweep, and are summed in a second.
"""

from abc import abstractmethod

import torch
import torch.distributed as dist
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Upstream
from lit_chunkce.ops.engine.operands import Transform
from lit_chunkce.ops.objectives.base import LOG_ZERO, Objective
from lit_chunkce.ops.objectives.cross_entropy import CrossEntropy, raise_maximum
from lit_chunkce.ops.sharding import all_reduce

SUMS = 7


class Distillation(Objective):
    """``hard`` is the student's cross-entropy without temperature. It gives the token statistics too."""

    upstream: Tensor  # of each token's divergence, times the student's scale

    def __init__(self, hard: CrossEntropy, sums: Tensor) -> None:
        grid, settings = hard.grid, hard.settings
        self.hard, self.grid, self.settings, self.scratch, self.sums = hard, grid, settings, grid.scratch, sums
        self.maxima, self.totals = sums[0:2], sums[2:4]  # the student's, then the teacher's
        # The divergence's finite terms; the student's KL, on which its gradient is centred; inf if a term is.
        self.value, self.centre, self.largest_ratio = sums[4:].unbind()
        self._scans_hard = settings.with_predictions or settings.hard_label_weight > 0
        self.under_teacher = settings.divergence in ("forward_kl", "cross_entropy")
        self.sweeps = hard.sweeps if self.under_teacher else 2
        heat, banned = settings.temperature, hard.transform.banned
        teacher_bias = grid.vocab_vector(grid.inputs.teacher_bias, is_global=False)
        self.transforms = (
            Transform(hard.transform.bias, settings.logit_scale / heat, settings.softcap / heat, banned),
            Transform(teacher_bias, settings.teacher_logit_scale / heat, settings.teacher_softcap / heat, banned),
        )

    def start(self) -> None:
        self.hard.start()
        self.maxima.fill_(torch.finfo(self.sums.dtype).min)

    @abstractmethod
    def scan_normalisers(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        """Update the maxima and the totals, and an expectation under the teacher."""

    @abstractmethod
    def scan_divergence(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        """Add a tile's terms of the reverse KL or the JSD."""

    def scan(self, sweep: int, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        if self._scans_hard and sweep < self.hard.sweeps:
            self.hard.scan(sweep, rows, columns, tiles)
        if sweep == 0:
            self.scan_normalisers(rows, columns, tiles)
        elif not self.under_teacher:
            self.scan_divergence(rows, columns, tiles)

    def merge(self, sweep: int, rows: slice) -> None:
        if self._scans_hard and sweep < self.hard.sweeps:
            self.hard.merge(sweep, rows)
        group = self.settings.group_name
        if group and sweep == 0:
            self.raise_maxima(rows, all_reduce(self.maxima[:, rows].clone(), group, dist.ReduceOp.MAX))
            all_reduce(self.totals[:, rows], group)
        if group and sweep == (0 if self.under_teacher else 1):
            all_reduce(self.sums[4:6, rows], group)
            all_reduce(self.largest_ratio[rows], group, dist.ReduceOp.MAX)

    def raise_maxima(self, rows: slice, candidates: Tensor) -> None:
        maxima = self.maxima[:, rows]
        if self.under_teacher:  # the running value's terms are relative to both maxima, and weighted by exp
            student_shift, teacher_shift = (maxima - torch.maximum(maxima, candidates)).nan_to_num_()
            shift = teacher_shift.clamp_(min=LOG_ZERO) * (self.settings.divergence == "forward_kl") - student_shift
            decay = teacher_shift.exp()  # it goes on the total first, since a masked tile's shift may be -3e38
            self.value[rows].mul_(decay).addcmul_(shift, self.totals[1, rows] * decay)
        raise_maximum(maxima, self.totals[:, rows], candidates)

    def undefined(self, rows: slice = slice(None)) -> Tensor:
        """The tokens with a NaN logit, or with no possible entry. Their loss and gradient are NaN."""
        return ~(self.totals[:, rows] > 0).all(0)

    def divergences(self) -> Tensor:
        values, (student_total, teacher_total) = self.value, self.totals
        if self.under_teacher:
            normalisers = student_total / teacher_total if self.settings.divergence == "forward_kl" else student_total
            values = values / teacher_total + normalisers.log()
        return values.masked_fill(self.largest_ratio == torch.inf, torch.inf).masked_fill_(self.undefined(), torch.nan)

    def losses(self) -> Tensor:
        hard = self.settings.hard_label_weight
        if hard == 1:
            return self.hard.losses()
        return (1 - hard) * self.divergences() + (hard * self.hard.losses() if hard else 0)

    def set_upstream(self, rows: slice, upstream: Upstream) -> None:
        hard = self.settings.hard_label_weight
        self.hard.set_upstream(rows, Upstream(upstream.loss * hard))
        self.upstream = upstream.loss * ((1 - hard) * self.transforms[0].scale)

    def gradient_bound(self) -> Tensor:
        return self.hard.gradient_bound() + 64 * self.upstream.abs()
