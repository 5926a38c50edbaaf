"""Unbiased gradients from a sample of the vocabulary's columns, for ``gradient_tolerance``."""

import torch
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Inputs, Settings, spans
from lit_chunkce.ops.engine.gradients import HeadGradients
from lit_chunkce.ops.engine.operands import LinearHead, length
from lit_chunkce.ops.engine.schedules import Grid
from lit_chunkce.ops.sampled.columns import ColumnSampler
from lit_chunkce.ops.sampled.random_stream import fresh_generator
from lit_chunkce.ops.sampled.sketch import Sketch, shares


class SampledGradients(HeadGradients):
    """Runs the two gradient matmuls on some columns of each chunk's logit gradient G.

    The matmuls' other operands are centred, because their means would magnify the noise. The means' part comes from
    G's row and column sums.
    """

    def __init__(
        self, head: LinearHead, inputs: Inputs, settings: Settings, unscale: Tensor | None, grid: Grid
    ) -> None:
        super().__init__(head, inputs, settings, unscale)
        if inputs.hidden.device.type == "mps":
            raise ValueError("gradient_tolerance needs float64 for its probabilities, which MPS lacks.")
        self.grid, self.labels = grid, head.tokens.labels - settings.shard_start
        self.may_wait = not self.scratch.plan.device.accelerator
        least_fixed_count = None if self.may_wait else 2 * self.scratch.rows
        self.sampler = ColumnSampler(settings.gradient_tolerance, fresh_generator(), least_fixed_count)
        self.norms = head.tokens.weights.new_zeros(head.words)
        self.column_sums: Tensor | None = None  # over the sampled chunks
        self.sketch: Sketch | None = None
        self.exact = False  # sampling did not pay, so the rest of the call does not try

    def add(self, rows: slice, columns: slice, gradient: Tensor) -> None:
        if self.exact:
            super().add(rows, columns, gradient)
        else:
            torch.linalg.vector_norm(gradient, dim=0, dtype=self.dtype, out=self.norms[columns])

    def finish_rows(self, rows: slice) -> None:
        if not self.exact and not self._add_sampled(rows):
            self.exact = True
            for columns in self.grid.tiles:
                super().add(rows, columns, self.head.tile(rows, columns))
        super().finish_rows(rows)

    def finish(self) -> None:
        if self.sketch is not None and self.column_sums is not None:
            if self.weight is not None:
                self.weight[: self.head.words].addmm_(self.column_sums[:, None], self.sketch.hidden_mean[None])
            if self.bias is not None:
                self.bias[: self.head.words] += self.column_sums
        super().finish()

    def _add_sampled(self, rows: slice) -> bool:
        """False, with nothing added, if the exact matmuls would be as quick."""
        sizes, certain = shares(self.norms, self.norms), self._label_columns(rows)
        if self.sketch is None:
            if self.may_wait and not self.sampler.pays(sizes, certain):  # the sketch can only ask for more columns
                return False
            self.sketch = Sketch(self.head, rows, self.grid.tiles, self.dtype)
        row_sums = column_sums = None
        if self.hidden is not None:
            of_hidden, row_sums = self.sketch.of_hidden(rows, self.norms)
            sizes = sizes.maximum(of_hidden)
        if self.weight is not None or self.bias is not None:
            of_weight, column_sums = self.sketch.of_weight(rows)
            sizes = sizes if self.weight is None else sizes.maximum(of_weight)
        if (sample := self.sampler.draw(sizes, certain)) is None:
            return False
        self._multiply(rows, self.sketch, *sample)
        if row_sums is not None:
            self.hidden_sum(rows).addcmul_(row_sums[:, None], self.sketch.weight_mean)
        if column_sums is not None:
            self.column_sums = column_sums if self.column_sums is None else self.column_sums.add_(column_sums)
        return True

    def _label_columns(self, rows: slice) -> Tensor:
        labels, words = self.labels[rows], self.head.words
        labels = labels.masked_fill((labels < 0) | (labels >= words), words)
        return torch.zeros(words + 1, dtype=torch.bool, device=labels.device).index_fill_(0, labels, True)[:words]

    def _multiply(self, rows: slice, sketch: Sketch, kept: Tensor, scales: Tensor) -> None:
        head, scratch, dtype = self.head, self.scratch, self.scratch.plan.dtype
        tokens, tile = length(rows), scratch.plan.sample_tile
        whole = head.tile(rows, slice(0, head.words))
        centred = torch.sub(
            head.hidden(rows), sketch.hidden_mean, out=scratch.per_token("centred", tokens, head.width, dtype)
        )
        for words, scale in zip(kept.split(tile), scales.to(self.dtype).split(tile), strict=True):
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
                torch.sub(torch.index_select(head.weight, 0, words, out=source), sketch.weight_mean, out=weight)
                self._add_product(self.hidden_sum(rows), sample, weight, per_token=True)
            if self.weight is not None:
                part = scratch.per_sampled_word("sampled gradient", size, head.width, self.dtype).zero_()
                for piece in spans(size, scratch.plan.tile):
                    self._add_product(part[piece], sample[:, piece].T, centred, per_token=False)
                self.weight.index_add_(0, words, part)
