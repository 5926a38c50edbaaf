"""Cross-entropy as five sums per token. A back end supplies the code that reads and overwrites a tile."""

from abc import abstractmethod

import torch
import torch.distributed as dist
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Inputs, Settings
from lit_chunkce.ops.engine.scratch import Scratch
from lit_chunkce.ops.engine.tokens import Tokens
from lit_chunkce.ops.objectives.base import Objective, Transform, global_maximum, raise_maximum, word_vector
from lit_chunkce.ops.sharding import all_reduce

SUMS = 5


class CrossEntropy(Objective):
    """With p = softmax(z), c the class weights and H the entropy, the gradient of a token's logit z[v] is

        p[v] · (on_softmax + on_lse · logsumexp(z) - on_entropy · (log p[v] + H))
            - on_label · [v is the label] - on_smoothing · c[v]

    The five ``on_`` coefficients hold the options, the token's weight and the upstream gradient.
    """

    maximum: Tensor
    total: Tensor
    moment: Tensor
    label_logit: Tensor
    weighted_logits: Tensor
    on_softmax: Tensor
    on_lse: Tensor
    on_entropy: Tensor
    on_label: Tensor
    on_smoothing: Tensor

    def __init__(self, inputs: Inputs, settings: Settings, tokens: Tokens, scratch: Scratch, table: Tensor) -> None:
        self.settings, self.scratch, self.table = settings, scratch, table
        self.sweeps = 2 if settings.rank else 1  # the rank needs the label's logit first
        # max z, Σ exp(z - max), Σ exp(z - max)·(z - max), the label's z, Σ c·z
        self.maximum, self.total, self.moment, self.label_logit, self.weighted_logits = table
        self.labels = tokens.labels - settings.shard_start
        self.predictions = torch.zeros_like(tokens.labels)
        self.rank = torch.zeros_like(tokens.labels)
        bias = word_vector(inputs.bias, settings, is_global=False)
        banned = word_vector(inputs.banned, settings, is_global=True)
        self.transform = Transform(bias, settings.logit_scale, settings.softcap, banned)
        self.class_weights = word_vector(inputs.class_weights, settings, is_global=True)
        self.label_banned = None if inputs.banned is None else inputs.banned[tokens.labels]
        self.label_weights: Tensor | float = 1.0
        self.class_weight_sum: Tensor | float = settings.vocab_size
        if inputs.class_weights is not None:
            self.label_weights = inputs.class_weights[tokens.labels].to(table.dtype)
            self.class_weight_sum = inputs.class_weights[: settings.vocab_size].sum(dtype=table.dtype)
        self.coefficients = torch.zeros_like(table)
        self.on_softmax, self.on_lse, self.on_entropy, self.on_label, self.on_smoothing = self.coefficients

    def start(self) -> None:
        self.table.zero_()
        self.maximum.fill_(torch.finfo(self.table.dtype).min)  # finite, so that a tile of banned words makes no NaN

    @abstractmethod
    def scan_sums(self, rows: slice, columns: slice, raw: Tensor) -> None:
        """Update the table and the predictions."""

    @abstractmethod
    def scan_rank(self, rows: slice, columns: slice, raw: Tensor) -> None:
        """Count the words that come before the label."""

    def scan(self, sweep: int, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        (self.scan_rank if sweep else self.scan_sums)(rows, columns, tiles[0])

    def merge(self, sweep: int, rows: slice) -> None:
        group = self.settings.group
        if not group:
            return
        if sweep:
            all_reduce(self.rank[rows], group)
            return
        maximum = global_maximum(self.maximum[rows], group)
        if self.settings.stats:
            best = self.predictions[rows].add_(self.settings.shard_start)
            best.masked_fill_(self.maximum[rows] < maximum, self.settings.vocab_size)
            all_reduce(best, group, dist.ReduceOp.MIN)
        raise_maximum(self.maximum[rows], self.total[rows], maximum, self.moment[rows])
        all_reduce(self.table[1:, rows], group)

    def nll(self) -> Tensor:
        return self.maximum - self.label_logit + self.total.log()  # in this order, large logits cancel exactly

    def logsumexp(self, rows: slice = slice(None)) -> Tensor:
        return self.maximum[rows] + self.total[rows].log()

    def entropy(self, rows: slice = slice(None)) -> Tensor:
        return self.total[rows].log() - self.moment[rows] / self.total[rows]

    def losses(self) -> Tensor:
        smoothing, z_loss = self.settings.label_smoothing, self.settings.z_loss
        losses = self.nll() * self.label_weights * (1 - smoothing)
        if smoothing:
            uniform = self.logsumexp() * self.class_weight_sum - self.weighted_logits
            losses += uniform * (smoothing / self.settings.vocab_size)
        if z_loss:
            losses += z_loss * self.logsumexp().square()
        return losses

    def set_upstream(self, loss: Tensor, entropy: Tensor | None) -> None:
        settings = self.settings
        loss = loss * settings.logit_scale
        self.on_label.copy_(loss * self.label_weights * (1 - settings.label_smoothing))
        self.on_smoothing.copy_(loss * (settings.label_smoothing / settings.vocab_size))
        self.on_softmax.copy_(self.on_label + self.on_smoothing * self.class_weight_sum)
        self.on_lse.copy_(loss * (2 * settings.z_loss))
        if entropy is not None:
            self.on_entropy.copy_(entropy * settings.logit_scale)
        if self.label_banned is not None:
            self.on_label.masked_fill_(self.label_banned, 0)

    def gradient_bound(self) -> Tensor:
        return self.on_softmax.abs() + self.on_label.abs() + 64 * self.on_lse.abs() + 16 * self.on_entropy.abs()
