"""Unbiased gradients from a sample of the vocabulary's columns, for ``gradient_tolerance``."""

import math

import torch
from torch import Tensor

from lit_chunkce.ops.draws import fresh_generator
from lit_chunkce.ops.gradients import HeadGradients
from lit_chunkce.ops.operands import LinearHead, length
from lit_chunkce.ops.plan import ALIGNMENT
from lit_chunkce.ops.problem import Inputs, Settings, round_up, spans
from lit_chunkce.ops.schedules import Grid

_WORTHWHILE_SHARE = 0.7  # above this share of the columns, gathering them costs more than it saves
_HEADROOM = 1.25  # a GPU fixes the number of columns at the first chunk, and later ones may need more


class SampledGradients(HeadGradients):
    """Keeps column v of a chunk's logit gradient G with probability q = min(1, ‖G[:, v]‖ / τ), and scales it by 1/q.

    The variance is Σ (1/q - 1)·‖G[:, v]‖², so τ follows from the tolerance. Both matmuls' other operands are
    centred, because their means would magnify the noise. The means' part comes from G's exact row and column sums.
    """

    def __init__(
        self, head: LinearHead, inputs: Inputs, settings: Settings, unscale: Tensor | None, grid: Grid
    ) -> None:
        super().__init__(head, inputs, settings, unscale)
        if inputs.hidden.device.type == "mps":
            raise ValueError("gradient_tolerance needs float64 for its probabilities, which MPS lacks.")
        self.grid, self.tolerance = grid, settings.gradient_tolerance
        self.labels = head.tokens.labels - settings.shard_start
        self.generator = fresh_generator()
        self.norms = head.tokens.weights.new_zeros(head.words)
        self.column_sums = torch.zeros_like(self.norms)
        self.count: int | None = None  # columns a chunk, once an accelerator has fixed it
        self.exact = False  # sampling did not pay, so the rest of the call does not try
        self.means: tuple[Tensor, Tensor] | None = None

    def add(self, rows: slice, columns: slice, gradient: Tensor) -> None:
        if self.exact:
            super().add(rows, columns, gradient)
        else:
            torch.linalg.vector_norm(gradient, dim=0, dtype=self.dtype, out=self.norms[columns])

    def finish_rows(self, rows: slice) -> None:
        if not self.exact:
            sample = self._draw(rows)
            if sample is not None:
                self._add_sample(rows, *sample)
            else:
                self.exact = True
                for columns in self.grid.tiles:
                    super().add(rows, columns, self.head.tile(rows, columns))
        super().finish_rows(rows)

    def finish(self) -> None:
        if self.means is not None and self.weight is not None:
            self.weight[: self.head.words].addmm_(self.column_sums[:, None], self.means[1][None])
        if self.means is not None and self.bias is not None:
            self.bias[: self.head.words] += self.column_sums
        super().finish()

    def _draw(self, rows: slice) -> tuple[Tensor, Tensor] | None:
        """The kept columns and their scales, or None if the exact matmuls would be as quick."""
        words = self.head.words
        norms = self.norms.double()
        allowed_variance = self.tolerance**2 * norms.square().sum()
        labels = self.labels[rows].masked_fill((self.labels[rows] < 0) | (self.labels[rows] >= words), words)
        certain = torch.zeros(words + 1, dtype=torch.bool, device=norms.device).index_fill_(0, labels, True)[:words]
        norms = norms.masked_fill(certain, 0)
        ascending = norms.sort().values
        sums = ascending.cumsum(0)

        def probabilities(thresholds: Tensor) -> Tensor:
            # thresholds[i] is τ if the i + 1 smallest columns are the uncertain ones. The last that agrees is right.
            last = (torch.arange(words, device=norms.device) * (ascending <= thresholds)).amax()
            return (norms / thresholds[last[None]]).nan_to_num_(0).clamp_(max=1).masked_fill_(certain, 1)

        count = self.count
        if count is None:
            q = probabilities((allowed_variance + ascending.square().cumsum(0)) / sums)
            needed = float(q.sum() + 0 * allowed_variance)  # NaN and inf must reach the gradients, by the exact path
            if not needed <= _WORTHWHILE_SHARE * words:
                return None
            count = math.ceil(needed)
            if self.scratch.plan.device.accelerator:
                count = self.count = round_up(max(int(needed * _HEADROOM), 2 * self.scratch.rows), ALIGNMENT)
                if count > _WORTHWHILE_SHARE * words:
                    return None
        if self.count is not None:
            places = count - certain.sum() - torch.arange(words - 1, -1, -1, device=norms.device)
            q = probabilities((sums / places).masked_fill_(places <= 0, -1))

        # Systematic sampling: equally spaced points on the running sum of q hit column v with probability q[v].
        offset = float(torch.rand((), dtype=torch.float64, generator=self.generator, device="cpu"))
        points = torch.arange(count, dtype=torch.float64, device=norms.device) + offset
        found = torch.searchsorted(q.cumsum(0), points, right=True)
        kept = found.clamp(max=words - 1)
        return kept, q[kept].reciprocal().masked_fill_(found >= words, 0).to(self.dtype)

    def _add_sample(self, rows: slice, kept: Tensor, scales: Tensor) -> None:
        head, scratch, dtype = self.head, self.scratch, self.scratch.plan.dtype
        tokens, tile = length(rows), scratch.plan.sample_tile
        if self.means is None:
            self.means = (
                self._mean([head.weight[columns] for columns in self.grid.tiles]),
                self._mean([head.hidden(rows)]),
            )
        weight_mean, hidden_mean = self.means
        self._add_sums(rows, weight_mean)
        whole = head.tile(rows, slice(0, head.words))
        centred = torch.sub(head.hidden(rows), hidden_mean, out=scratch.per_token("centred", tokens, head.width, dtype))
        for words, scale in zip(kept.split(tile), scales.split(tile), strict=True):
            size = words.shape[0]
            gathered = scratch.per_sampled_word("sample", size, tokens, dtype, max_width=scratch.rows)
            if scratch.word_major:
                sample = torch.index_select(whole.T, 0, words, out=gathered).T
            else:
                sample = torch.index_select(whole, 1, words, out=gathered.view(tokens, size))
            sample.mul_(scale)
            if self.hidden is not None:
                source = scratch.per_sampled_word("sampled rows", size, head.width, head.weight.dtype)
                weight = scratch.per_sampled_word("centred rows", size, head.width, dtype)
                torch.sub(torch.index_select(head.weight, 0, words, out=source), weight_mean, out=weight)
                self._add_product(self.hidden_sum(rows), sample, weight, per_token=True)
            if self.weight is not None:
                part = scratch.per_sampled_word("sampled gradient", size, head.width, self.dtype).zero_()
                for piece in spans(size, scratch.plan.tile):
                    self._add_product(part[piece], sample[:, piece].T, centred, per_token=False)
                self.weight.index_add_(0, words, part)

    def _add_sums(self, rows: slice, weight_mean: Tensor) -> None:
        """The exact part: G's row sums times the mean weight, and its column sums, which ``finish`` uses."""
        row_sums = self.norms.new_zeros(length(rows))
        for columns in self.grid.tiles:
            gradient = self.head.tile(rows, columns)
            if self.hidden is not None:
                row_sums += gradient.sum(1, dtype=self.dtype)
            if self.weight is not None or self.bias is not None:
                self.column_sums[columns] += self._column_sums(gradient)
        if self.hidden is not None:
            self.hidden_sum(rows).addcmul_(row_sums[:, None], weight_mean)

    def _mean(self, blocks: list[Tensor]) -> Tensor:
        total = blocks[0].new_zeros(blocks[0].shape[1], dtype=self.dtype)
        for block in blocks:
            total += block.sum(0, dtype=self.dtype)
        return total / sum(block.shape[0] for block in blocks)
