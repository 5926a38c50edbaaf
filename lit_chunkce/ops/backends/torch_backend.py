"""Cross-entropy on a tile in plain torch operations, for any device."""

import torch
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Inputs, Settings
from lit_chunkce.ops.engine.plan import ALIGNMENT, keeps_exponentials
from lit_chunkce.ops.engine.scratch import Scratch
from lit_chunkce.ops.engine.tokens import Tokens
from lit_chunkce.ops.objectives.base import LOG_ZERO, raise_maximum
from lit_chunkce.ops.objectives.cross_entropy import CrossEntropy


class TorchCrossEntropy(CrossEntropy):
    def __init__(self, inputs: Inputs, settings: Settings, tokens: Tokens, scratch: Scratch, table: Tensor) -> None:
        super().__init__(inputs, settings, tokens, scratch, table)
        plan = scratch.plan
        # Then scan_sums leaves slope · exp(z - running maximum) in the buffer, and 0 at the label.
        self._keeps = plan.gradients_in_forward and keeps_exponentials(settings, plan.dtype)
        read_once = not (plan.whole_rows or settings.divergence)
        self._overwrites = plan.dtype == table.dtype and (self._keeps or read_once)
        self._kept_maxima: dict[int, Tensor] = {}

    def scan_sums(self, rows: slice, columns: slice, raw: Tensor) -> None:
        settings = self.settings
        slope = self._work("slope", raw) if self._keeps and settings.softcap else None
        z = self.transform.apply(raw, columns, raw if self._overwrites else self._work("z", raw), slope)
        inside, column = self._find_labels(rows, columns)
        self.label_logit[rows] += z.gather(1, column).squeeze(1).where(inside, 0)
        if settings.label_smoothing:
            weights = self.class_weights
            self.weighted_logits[rows] += z.sum(1) if weights is None else z @ weights[columns]

        maximum, moment = self.maximum[rows], self.moment[rows] if settings.entropy else None
        if settings.stats:
            tile_maximum, best = _first_maximum(z)
            self.predictions[rows] = torch.where(tile_maximum > maximum, best + columns.start, self.predictions[rows])
        else:
            tile_maximum = z.amax(1)
        raise_maximum(maximum, self.total[rows], tile_maximum, moment)

        z.sub_(maximum[:, None])
        shifted = None if moment is None else torch.clamp(z, min=LOG_ZERO, out=self._work("spare", raw))
        self.total[rows] += z.exp_().sum(1)
        if moment is not None and shifted is not None:
            moment += shifted.mul_(z).sum(1)

        if self._keeps:
            # The label's p - 1 cancels, so it is added separately, at full precision.
            z.scatter_(1, column, z.gather(1, column).masked_fill_(inside[:, None], 0))
            if slope is not None:
                z.mul_(slope)
            if self.scratch.plan.whole_rows:
                self._kept_maxima[columns.start] = maximum.clone()

    def scan_rank(self, rows: slice, columns: slice, raw: Tensor) -> None:
        z = self.transform.apply(raw, columns, self._work("z", raw))
        label_logit, spare = self.label_logit[rows, None], self._work("spare", raw)
        above = torch.gt(z, label_logit, out=spare).sum(1)
        words = torch.arange(z.shape[1], device=z.device, dtype=z.dtype)
        torch.lt(words, (self.labels[rows, None] - columns.start).to(z.dtype), out=spare)
        self.rank[rows] += (above + z.eq_(label_logit).mul_(spare).sum(1)).long()

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        raw = tiles[0]
        inside, column = self._find_labels(rows, columns)
        if self._keeps:
            raw.mul_(self.softmax_factor(rows, self._kept_maxima[columns.start])[:, None])
            raw.scatter_add_(1, column, self.label_gradient(rows).where(inside, 0)[:, None])
            return

        slope = self._work("slope", raw) if self.settings.softcap else None
        z = self.transform.apply(raw, columns, raw if raw.dtype == self.table.dtype else self._work("z", raw), slope)
        z.sub_(self.maximum[rows, None])
        factor = self.softmax_factor(rows, self.maximum[rows])[:, None]
        if self.settings.entropy_grad:
            # log p + H is z - max less its mean under p.
            centred = torch.clamp(z, min=LOG_ZERO, out=self._work("spare", raw))
            centred.sub_((self.moment[rows] / self.total[rows])[:, None])
            factor = centred.mul_((-self.on_entropy[rows] / self.total[rows])[:, None]).add_(factor)
        z.exp_().mul_(factor)
        z.scatter_add_(1, column, -self.on_label[rows].where(inside, 0)[:, None])
        if self.settings.label_smoothing and self.class_weights is not None:
            z.addcmul_(self.on_smoothing[rows, None], self.class_weights[columns], value=-1)
        elif self.settings.label_smoothing:
            z.sub_(self.on_smoothing[rows, None])
        self.transform.chain(z, columns, slope)
        if z is not raw:
            raw.copy_(z)

    def softmax_factor(self, rows: slice, reference: Tensor) -> Tensor:
        """What turns exp(z - reference) into the softmax's part of the gradient."""
        coefficient = self.on_softmax[rows] + self.on_lse[rows] * self.logsumexp(rows)
        return coefficient * (reference - self.maximum[rows]).exp_() / self.total[rows]

    def label_gradient(self, rows: slice) -> Tensor:
        gradient = self.softmax_factor(rows, self.label_logit[rows]) - self.on_label[rows]
        if self.settings.softcap:
            gradient *= (1 - (self.label_logit[rows] / self.settings.softcap).square()).clamp_(min=0)
        return gradient

    def _find_labels(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """Whether each token's label is in the tile, and its column there (any valid one if it is not)."""
        offset = self.labels[rows] - columns.start
        column = offset.clamp(0, columns.stop - columns.start - 1)
        return column == offset, column[:, None]

    def _work(self, name: str, raw: Tensor) -> Tensor:
        return self.scratch.like(name, raw, self.table.dtype)


def _first_maximum(z: Tensor) -> tuple[Tensor, Tensor]:
    """``z.max(1)``. On the CPU that is ten times slower than ``amax``, so only the best block is searched."""
    if z.shape[1] % ALIGNMENT or z.device.type != "cpu":
        maximum, index = z.max(1)
        return maximum, index
    if z.stride(0) == 1:  # amax is only fast if its result has the input's layout
        block_maxima = z.T.unflatten(0, (-1, ALIGNMENT)).amax(1).T
    else:
        block_maxima = z.unflatten(1, (-1, ALIGNMENT)).amax(2)
    maximum, block = block_maxima.max(1)
    start = block * ALIGNMENT
    return maximum, start + z.gather(1, start[:, None] + torch.arange(ALIGNMENT, device=z.device)).argmax(1)
