"""Unbiased gradients from a sample of the vocabulary's columns, for ``gradient_tolerance``."""

import torch
from torch import Tensor

from lit_chunkce.ops.engine.gradients import HeadGradients, add_product
from lit_chunkce.ops.engine.operands import Grid, length
from lit_chunkce.ops.engine.plan import spans
from lit_chunkce.ops.sampled.columns import ColumnSampler
from lit_chunkce.ops.sampled.random_stream import fresh_generator
from lit_chunkce.ops.sampled.sketch import Sketch, shares


class SampledGradients(HeadGradients):
    """Runs the two gradient matmuls on some columns of each chunk's logit gradient G.

    The matmuls' other operands are centred, because their means would magnify the noise. The means' part comes from
    G's row and column sums.
    """

    def __init__(self, grid: Grid) -> None:
        if grid.inputs.hidden.device.type == "mps":
            raise ValueError("gradient_tolerance needs float64 for its probabilities, which MPS lacks.")
        super().__init__(grid, zeroed=True)
        self.term, self.scratch, self.dtype = self.terms[0], grid.scratch, grid.plan.wide
        self.labels = grid.tokens.labels - grid.settings.shard_start
        self.may_wait = not grid.plan.device.accelerator
        least_fixed_count = None if self.may_wait else 2 * self.scratch.rows
        self.sampler = ColumnSampler(grid.settings.gradient_tolerance, fresh_generator(), least_fixed_count)
        self.norms = grid.tokens.weights.new_zeros(self.head.entries)
        self.column_sums: Tensor | None = None  # over the sampled chunks
        self.sketch: Sketch | None = None
        self.exact = False  # sampling did not pay, so the rest of the call does not try

    def add(self, rows: slice, columns: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        if self.exact:
            super().add(rows, columns, gradient, factor)
            return
        if factor is not None:
            gradient.mul_(factor[:, None])
        torch.linalg.vector_norm(gradient, dim=0, dtype=self.dtype, out=self.norms[columns])

    def finish_rows(self, rows: slice) -> None:
        if not self.exact and not self._add_sampled(rows):
            self.exact = True
            for columns in self.grid.tiles:
                super().add(rows, columns, self.head.tile(rows, columns))
        super().finish_rows(rows)

    def finish(self) -> None:
        weight, bias, entries = self.term.weight, self.results[2], self.head.entries
        if self.sketch is not None and self.column_sums is not None:
            if weight is not None:
                weight[:entries].addmm_(self.column_sums[:, None], self.sketch.hidden_mean[None])
            if bias is not None:
                bias[:entries] += self.column_sums
        super().finish()

    def _add_sampled(self, rows: slice) -> bool:
        """False, with nothing added, if the exact matmuls would be as quick."""
        sizes, certain, term = shares(self.norms, self.norms), self._label_columns(rows), self.term
        if self.sketch is None:
            if self.may_wait and not self.sampler.pays(sizes, certain):  # the sketch can only ask for more columns
                return False
            self.sketch = Sketch(self.head, rows, self.grid.tiles, self.dtype)
        row_sums = column_sums = None
        if term.hidden is not None:
            of_hidden, row_sums = self.sketch.of_hidden(rows, self.norms)
            sizes = sizes.maximum(of_hidden)
        if term.weight is not None or self.results[2] is not None:
            of_weight, column_sums = self.sketch.of_weight(rows)
            sizes = sizes if term.weight is None else sizes.maximum(of_weight)
        if (sample := self.sampler.sample(sizes, certain)) is None:
            return False
        self._multiply(rows, self.sketch, *sample)
        if row_sums is not None:
            term.started_hidden_sum(rows).addcmul_(row_sums[:, None], self.sketch.weight_mean)
        if column_sums is not None:
            self.column_sums = column_sums if self.column_sums is None else self.column_sums.add_(column_sums)
        return True

    def _label_columns(self, rows: slice) -> Tensor:
        labels, entries = self.labels[rows], self.head.entries
        labels = labels.masked_fill((labels < 0) | (labels >= entries), entries)
        return torch.zeros(entries + 1, dtype=torch.bool, device=labels.device).index_fill_(0, labels, True)[:entries]

    def _multiply(self, rows: slice, sketch: Sketch, kept: Tensor, scales: Tensor) -> None:
        term, product, scratch, plan = self.term, self.term.product, self.scratch, self.grid.plan
        tokens, whole = length(rows), self.head.tile(rows, slice(0, self.head.entries))
        centred = scratch.per_token("centred", tokens, product.width, plan.dtype)
        torch.sub(product.hidden(rows), sketch.hidden_mean, out=centred)

        def rows_for(name: str, entries: Tensor, dtype: torch.dtype) -> Tensor:
            return scratch.per_entry(name, len(entries), product.width, dtype, max_entries=plan.sample_tile)

        for entries, scale in zip(
            kept.split(plan.sample_tile), scales.to(self.dtype).split(plan.sample_tile), strict=True
        ):
            gathered = scratch.flat("sample", plan.sample_tile * scratch.rows, plan.dtype)[: len(entries) * tokens]
            if scratch.vocab_major:
                sample = torch.index_select(whole.T, 0, entries, out=gathered.view(len(entries), tokens)).T
            else:
                sample = torch.index_select(whole, 1, entries, out=gathered.view(tokens, len(entries)))
            sample.mul_(scale)
            if term.hidden is not None:
                source = torch.index_select(
                    product.weight, 0, entries, out=rows_for("W", entries, product.weight.dtype)
                )
                weight = torch.sub(source, sketch.weight_mean, out=rows_for("centred W", entries, plan.dtype))
                add_product(scratch, term.started_hidden_sum(rows), sample, weight, store=False, per_token=True)
            if term.weight is not None:
                part = rows_for("sampled dW", entries, self.dtype)
                for piece in spans(len(entries), plan.tile):
                    add_product(scratch, part[piece], sample[:, piece].T, centred, store=True, per_token=False)
                term.weight.index_add_(0, entries, part)
