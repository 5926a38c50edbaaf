"""Cross-entropy as five sums per token. A back end supplies the code that reads and overwrites a tile.

With p = softmax(z), c the class weights and H the entropy, the gradient of a token's logit z[v] is

    p[v] · (softmax + logsumexp · logsumexp(z) - entropy · (log p[v] + H)) - label · [v is the label] - smoothing · c[v]

where the five names are ``Coefficients``. Without the entropy and smoothing terms that is a multiple of
exp(z - shift), for any shift, but at the label. So the sweep that makes the sums can leave the exponentials in the
buffer. When the row is finished, only the label's entry is rewritten, and the multiple goes to the matmuls as a factor.
"""

from abc import abstractmethod
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Upstream
from lit_chunkce.ops.engine.operands import Grid, Transform
from lit_chunkce.ops.objectives.base import LOG_ZERO, Objective
from lit_chunkce.ops.sharding import all_reduce

SUMS = 5
# The label's gradient is stored divided by the row factor, so the factor may not vanish beside it. It is at least this
# share of the coefficients. That matters only for entries whose gradient is smaller still.
LEAST_FACTOR = {torch.float32: 1e-24, torch.float64: 1e-200}


class Coefficients(NamedTuple):
    """They hold the options, each token's weight and the upstream gradient. None is 0."""

    softmax: Tensor
    label: Tensor
    logsumexp: Tensor | None
    entropy: Tensor | None
    smoothing: Tensor | None


class CrossEntropy(Objective):
    coefficients: Coefficients
    logit_grad: Tensor | None = None  # where the gradient of logits that exist already goes

    def __init__(self, grid: Grid, sums: Tensor) -> None:
        inputs, settings, labels = grid.inputs, grid.settings, grid.tokens.labels
        self.grid, self.settings, self.scratch, self.sums = grid, settings, grid.scratch, sums
        self.sweeps = 2 if settings.with_rank else 1  # the rank needs the label's logit first
        self.keeps_exponentials = grid.plan.keeps_exponentials and not settings.divergence
        self.shifts: list[Tensor] = []  # of the exponentials in each tile that is kept
        # max z or a number near it, Σ exp(z - max), Σ exp(z - max)·(z - max), the label's z, Σ c·z
        self.maximum, self.total, self.moment, self.label_logit, self.weighted_logits = sums.unbind()
        self.labels = labels - settings.shard_start if settings.shard_start else labels
        self.predictions = torch.zeros_like(labels) if settings.with_predictions else labels.new_empty(0)
        self.rank = torch.zeros_like(labels) if settings.with_rank else labels.new_empty(0)
        bias = grid.vocab_vector(inputs.bias, is_global=False)
        banned = grid.vocab_vector(inputs.banned, is_global=True)
        self.transform = Transform(bias, settings.logit_scale, settings.softcap, banned)
        # A matmul's logits are finite, or something has gone wrong that should show.
        self.finite = inputs.weight is not None and bias is None and banned is None
        self.class_weights = grid.vocab_vector(inputs.class_weights, is_global=True)
        self.label_banned = None if inputs.banned is None else inputs.banned[labels]
        self.label_weights: Tensor | None = None
        self.class_weight_sum: Tensor | float = settings.vocab_size
        if inputs.class_weights is not None:
            self.label_weights = inputs.class_weights[labels].to(sums.dtype)
            self.class_weight_sum = inputs.class_weights[: settings.vocab_size].sum(dtype=sums.dtype)
        self._first_row = 0  # of the coefficients

    def start(self) -> None:
        self.maximum.fill_(torch.finfo(self.sums.dtype).min)  # finite, so that a tile of banned entries makes no NaN

    @abstractmethod
    def scan_sums(self, rows: slice, columns: slice, raw: Tensor) -> None:
        """Update the sums and the predictions."""

    @abstractmethod
    def scan_rank(self, rows: slice, columns: slice, raw: Tensor) -> None:
        """Count the entries that come before the label."""

    def scan(self, sweep: int, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        (self.scan_rank if sweep else self.scan_sums)(rows, columns, tiles[0])

    def merge(self, sweep: int, rows: slice) -> None:
        group = self.settings.group_name
        if not group:
            return
        if sweep:
            all_reduce(self.rank[rows], group)
            return
        maximum = all_reduce(self.maximum[rows].clone(), group, dist.ReduceOp.MAX)
        if self.settings.with_predictions:
            best = self.predictions[rows].add_(self.settings.shard_start)
            best.masked_fill_(self.maximum[rows] < maximum, self.settings.vocab_size)
            all_reduce(best, group, dist.ReduceOp.MIN)
        raise_maximum(self.maximum[rows], self.total[rows], maximum, self.moment[rows])
        all_reduce(self.sums[1:, rows], group)

    def nll(self, rows: slice = slice(None)) -> Tensor:
        # In this order, large logits cancel exactly.
        return (self.maximum[rows] - self.label_logit[rows]).add_(self.total[rows].log())

    def logsumexp(self, rows: slice = slice(None)) -> Tensor:
        return self.maximum[rows] + self.total[rows].log()

    def entropy(self, rows: slice = slice(None)) -> Tensor:
        return self.total[rows].log() - self.moment[rows] / self.total[rows]

    def logprobs_of(self, logits: Tensor) -> Tensor:
        """From some final logits of every visited token, [visited, k]."""
        return (logits - self.maximum[:, None]).sub_(self.total.log()[:, None])

    def losses(self) -> Tensor:
        smoothing = self.settings.label_smoothing
        losses = self.nll() if self.label_weights is None else self.nll() * self.label_weights
        if smoothing:
            uniform = self.logsumexp() * self.class_weight_sum - self.weighted_logits
            losses = losses * (1 - smoothing) + uniform * (smoothing / self.settings.vocab_size)
        return self.with_z_loss(losses)

    def with_z_loss(self, losses: Tensor) -> Tensor:
        return losses + self.settings.z_loss * self.logsumexp().square() if self.settings.z_loss else losses

    def set_upstream(self, rows: slice, upstream: Upstream) -> None:
        settings, scale = self.settings, self.settings.logit_scale
        loss = upstream.loss if scale == 1 else upstream.loss * scale
        softmax = label = loss if self.label_weights is None else loss * self.label_weights[rows]
        smoothing = None
        if settings.label_smoothing:
            label = label * (1 - settings.label_smoothing)
            smoothing = loss * (settings.label_smoothing / settings.vocab_size)
            softmax = label + smoothing * self.class_weight_sum
        if upstream.logsumexp is not None:
            softmax = softmax + upstream.logsumexp * scale
        if self.label_banned is not None:
            label = label.masked_fill(self.label_banned[rows], 0)
        logsumexp = loss * (2 * settings.z_loss) if settings.z_loss else None
        entropy = None if upstream.entropy is None else upstream.entropy * scale
        self.coefficients, self._first_row = Coefficients(softmax, label, logsumexp, entropy, smoothing), rows.start

    def coefficients_of(self, rows: slice) -> Coefficients:
        own, (softmax, label, *others) = (
            slice(rows.start - self._first_row, rows.stop - self._first_row),
            self.coefficients,
        )
        return Coefficients(softmax[own], label[own], *(None if other is None else other[own] for other in others))

    def gradient_bound(self) -> Tensor:
        softmax, label, logsumexp, entropy, _ = self.coefficients
        bound = softmax.abs() + label.abs()
        for coefficient, largest_term in ((logsumexp, 64), (entropy, 16)):
            if coefficient is not None:
                bound += largest_term * coefficient.abs()
        return bound

    def softmax_coefficient(self, rows: slice) -> Tensor:
        """What multiplies p, apart from the entropy's term."""
        on = self.coefficients_of(rows)
        return on.softmax if on.logsumexp is None else on.softmax + on.logsumexp * self.logsumexp(rows)

    def softmax_factor(self, rows: slice, shift: Tensor) -> Tensor:
        """What turns exp(z - shift) into the softmax's part of the gradient."""
        return (shift - self.maximum[rows]).exp_().mul_(self.softmax_coefficient(rows)).div_(self.total[rows])

    def label_gradient(self, rows: slice) -> Tensor:
        gradient = self.softmax_factor(rows, self.label_logit[rows]) - self.coefficients_of(rows).label
        slope = self.transform.slope_at(self.label_logit[rows])
        return gradient if slope is None else gradient.mul_(slope)


def raise_maximum(maximum: Tensor, total: Tensor, candidate: Tensor, moment: Tensor | None = None) -> None:
    """Move running sums of exp(z - maximum), and of that times (z - maximum), to a larger maximum, in place."""
    raised = torch.maximum(maximum, candidate)
    shift = (maximum - raised).clamp_(min=LOG_ZERO)
    decay = shift.exp()
    if moment is not None:
        moment.addcmul_(shift, total).mul_(decay)
    total.mul_(decay)
    maximum.copy_(raised)


def over_factor(gradient: Tensor, factor: Tensor) -> Tensor:
    """What a tile must hold for this gradient. A factor is 0 only where the gradient is."""
    return (gradient / factor).masked_fill_(factor == 0, 0)
