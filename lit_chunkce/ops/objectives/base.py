"""What the chunk loops ask of a loss, and the transform from raw logits to final ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Settings, accumulate_dtype, round_up
from lit_chunkce.ops.engine.plan import ALIGNMENT
from lit_chunkce.ops.sharding import all_reduce

# exp() of this is 0 in every dtype. Raising -inf to it keeps 0 · log p at 0.
LOG_ZERO = -1e4


class Objective(ABC):
    """A loss as sums over words. ``tiles`` holds the raw logits of the student and, if there is one, the teacher."""

    sweeps: int  # how often the logits are read before the gradient is known
    table: Tensor  # [sums, visited tokens]

    @abstractmethod
    def scan(self, sweep: int, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        """Add a tile to the per-token sums."""

    @abstractmethod
    def merge(self, sweep: int, rows: slice) -> None:
        """End a sweep: join the sums of the ranks that share the vocabulary."""

    @abstractmethod
    def losses(self) -> Tensor:
        """Each visited token's loss, before its token weight."""

    @abstractmethod
    def set_upstream(self, loss: Tensor, entropy: Tensor | None) -> None:
        """Give the gradient of each visited token's loss and entropy."""

    @abstractmethod
    def gradient_bound(self) -> Tensor:
        """For each token, a generous estimate of its largest logit gradient."""

    @abstractmethod
    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        """Overwrite the student's raw logits with their gradient."""


@dataclass
class Transform:
    """z = softcap · tanh(scale · (raw + bias) / softcap), and -inf for banned words."""

    bias: Tensor | None
    scale: float
    softcap: float
    banned: Tensor | None

    def apply(self, raw: Tensor, columns: slice, out: Tensor, slope: Tensor | None = None) -> Tensor:
        """Write z to ``out``, which may be ``raw``, and the softcap's derivative to ``slope``."""
        if out is not raw:
            out.copy_(raw)
        if self.bias is not None:
            out.add_(self.bias[columns])
        if self.softcap:
            out.mul_(self.scale / self.softcap).tanh_()
            if slope is not None:
                torch.mul(out, out, out=slope).neg_().add_(1)
            out.mul_(self.softcap)
        elif self.scale != 1:
            out.mul_(self.scale)
        if self.banned is not None:
            out.masked_fill_(self.banned[columns], -torch.inf)
        return out

    def read(self, raw: Tensor, columns: slice, out: Tensor, slope: Tensor | None = None) -> Tensor:
        """As ``apply``, but ``raw`` itself if there is nothing to do. Do not write to the result."""
        plain = self.bias is None and self.banned is None and self.scale == 1 and not self.softcap
        return raw if plain and raw.dtype == out.dtype else self.apply(raw, columns, out, slope)

    def chain(self, gradient: Tensor, columns: slice, slope: Tensor | None) -> Tensor:
        """Take a gradient back through the ban and the softcap. Callers fold the scale into their coefficients."""
        if slope is not None:
            gradient.mul_(slope)
        if self.banned is not None:
            gradient.masked_fill_(self.banned[columns], 0)
        return gradient


def word_vector(values: Tensor | None, settings: Settings, *, is_global: bool) -> Tensor | None:
    """This rank's part of one value per word, padded so that a kernel can load whole aligned blocks."""
    if values is None:
        return None
    dtype = torch.bool if values.dtype == torch.bool else accumulate_dtype(settings.dtype)
    start, width = settings.shard_start if is_global else 0, settings.shard_width
    padded = values.new_zeros(round_up(width, ALIGNMENT), dtype=dtype)
    padded[:width] = values[start : start + width]
    return padded


def raise_maximum(maximum: Tensor, total: Tensor, candidate: Tensor, moment: Tensor | None = None) -> None:
    """Move running sums of exp(z - maximum), and of that times (z - maximum), to a larger maximum, in place."""
    raised = torch.maximum(maximum, candidate)
    shift = (maximum - raised).clamp_(min=LOG_ZERO)
    decay = shift.exp()
    if moment is not None:
        moment.addcmul_(shift, total).mul_(decay)
    total.mul_(decay)
    maximum.copy_(raised)


def global_maximum(maximum: Tensor, group: str) -> Tensor:
    return all_reduce(maximum.clone(), group, dist.ReduceOp.MAX)
