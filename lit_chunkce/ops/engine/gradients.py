"""Where a tile of logit gradients goes: through matmuls into float32 sums, or into the logits' own gradient.

A tile G may come with a factor f for each row, and then stands for f·G. The factor goes on the small operands, so
that nothing but the matmuls reads the tile: dH += f·(G @ W), and dW += Gᵀ @ (f·H). No sum is zeroed first. Its first
product is stored, and later ones are added.
"""

import torch
from torch import Tensor

from lit_chunkce.ops.engine.arguments import DIFFERENTIABLE
from lit_chunkce.ops.engine.operands import Grid, LinearHead, Product, Scratch, aligned_parts, large_empty, length
from lit_chunkce.ops.sharding import all_reduce


class Gradients:
    """Takes the tiles of one pass. ``results`` follows the differentiable inputs."""

    def __init__(self) -> None:
        self.results: list[Tensor | None] = [None] * DIFFERENTIABLE

    def add(self, rows: slice, columns: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        raise NotImplementedError

    def finish_rows(self, rows: slice) -> None:
        """No more tiles come before another chunk's do."""

    def finish_columns(self, columns: slice) -> None:
        """Every chunk has been added for these entries."""

    def finish(self) -> None:
        """Everything has been added."""


class LogitGradients(Gradients):
    """The gradient of logits that exist already. A back end that reads them in place writes it itself."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        logits, self.grid = grid.inputs.hidden, grid
        all_written = grid.tokens.index is None and grid.settings.shard_size == logits.shape[-1]
        allocate = logits.new_empty if all_written else logits.new_zeros
        self.results[0] = self.matrix = allocate(grid.tokens.mask.shape[0], logits.shape[-1])

    def add(self, rows: slice, columns: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        index = self.grid.tokens.index
        if self.grid.operands[0].in_place is not None:
            return
        if index is None:
            self.matrix[rows, columns] = gradient
        else:
            staging = self.grid.scratch.dense("student given", length(rows), length(columns), self.matrix.dtype)
            self.matrix[:, columns].index_copy_(0, index[rows], staging.copy_(gradient))


class ProductGradients:
    """The gradients of both operands of one product."""

    def __init__(
        self, grid: Grid, product: Product, weight: Tensor, needs_grad: tuple[bool, bool], *, zeroed: bool, defers: bool
    ) -> None:
        plan, self.product, self.scratch, self.index = grid.plan, product, grid.scratch, grid.tokens.index
        self.wide, self.accelerator, tokens = plan.wide, plan.device.accelerator, grid.tokens.mask.shape[0]
        self.zeroed = zeroed or not (grid.chunks and grid.tiles)
        self.hidden = self.weight = self.scaled_hidden = None
        self._rows_started = False
        # Tiles often share one factor. Then dH is multiplied once, at the end, and so is H, at the start.
        self._owed_factor: Tensor | None = None
        self._hidden_factor: Tensor | None = None
        # With tiles in the outer loop a tile of dW is finished at once, so only that tile needs float32.
        self.sums_by_tile = plan.schedule == "two_pass" and weight.dtype != plan.wide
        if needs_grad[0]:
            allocate = weight.new_zeros if self.zeroed or self.index is not None else weight.new_empty
            self.hidden = allocate((tokens, product.width), dtype=plan.wide)
        if needs_grad[1] and defers:
            self.scaled_hidden = weight.new_empty((tokens, product.width), dtype=plan.wide)
        elif needs_grad[1]:
            self.weight = large_empty(weight.shape, weight.dtype if self.sums_by_tile else plan.wide, weight.device)
            if self.zeroed or grid.settings.shard_size < weight.shape[0]:
                self.weight[0 if self.zeroed else grid.settings.shard_size :].zero_()

    def hidden_sum(self, rows: slice) -> Tensor:
        """The chunk's dH so far."""
        assert self.hidden is not None
        if self.index is None:
            return self.hidden[rows]
        return self.scratch.per_token(f"{self.product.name} dH", length(rows), self.product.width, self.wide)

    def started_hidden_sum(self, rows: slice) -> Tensor:
        """As ``hidden_sum``, and zero if nothing has been added."""
        total, started, self._rows_started = self.hidden_sum(rows), self._rows_started, True
        return total if started else total.zero_()

    def add_to_hidden(self, rows: slice, columns: slice, gradient: Tensor, factor: Tensor | None) -> None:
        total, weight = self.hidden_sum(rows), self.product.weight_tile(columns)
        first = columns.start == 0 if self.index is None else not self._rows_started
        if first:
            self._owed_factor = factor
        elif factor is not self._owed_factor:
            self._apply_owed_factor(total)
        out = total
        if factor is not self._owed_factor:
            out = self.scratch.per_token(f"{self.product.name} part of dH", length(rows), total.shape[1], self.wide)
        for part in aligned_parts(length(columns), self.accelerator):
            store = part.start == 0 and (first or out is not total)
            add_product(self.scratch, out, gradient[:, part], weight[part], store=store, per_token=True)
        if factor is not None and out is not total:
            total.addcmul_(out, factor[:, None])
        self._rows_started = True

    def add_to_weight(self, rows: slice, columns: slice, gradient: Tensor, factor: Tensor | None) -> None:
        hidden = self.product.hidden(rows)
        if self.scaled_hidden is not None:
            kept = self.scaled_hidden[rows]
            kept.copy_(hidden) if factor is None else torch.mul(hidden, factor[:, None], out=kept)
            return
        if factor is not None:
            scaled = self.scratch.per_token(f"{self.product.name} scaled", length(rows), hidden.shape[1], hidden.dtype)
            if columns.start == 0 or factor is not self._hidden_factor:
                torch.mul(hidden, factor[:, None], out=scaled)
            hidden, self._hidden_factor = scaled, factor
        total, store = self.weight_sum(columns), rows.start == 0 and not self.zeroed
        for part in aligned_parts(length(columns), self.accelerator):
            add_product(self.scratch, total[part], gradient[:, part].T, hidden, store=store, per_token=False)

    def finish_rows(self, rows: slice) -> None:
        if self.hidden is not None and self._rows_started:
            self._apply_owed_factor(self.hidden_sum(rows))
            if self.index is not None:
                self.hidden.index_add_(0, self.index[rows], self.hidden_sum(rows))
        self._rows_started = False

    def _apply_owed_factor(self, total: Tensor) -> None:
        if self._owed_factor is not None:
            total.mul_(self._owed_factor[:, None])
        self._owed_factor = None

    def weight_sum(self, columns: slice) -> Tensor:
        assert self.weight is not None
        if not self.sums_by_tile:
            return self.weight[columns]
        return self.scratch.per_entry(f"{self.product.name} dW", length(columns), self.product.width, self.wide)


class HeadGradients(Gradients):
    """The gradients of a linear head's hidden states, weight, bias and adapter."""

    def __init__(self, grid: Grid, *, zeroed: bool = False) -> None:
        super().__init__()
        head, inputs, needs_grad = grid.operands[0], grid.inputs, grid.settings.needs_grad
        assert isinstance(head, LinearHead)
        self.grid, self.head, self.terms = grid, head, []
        self.unit: Tensor | None = None  # in float16 the tiles are scaled, and every sum is in multiples of this
        for product, place in zip(head.products, (0, 3), strict=False):
            weight, wanted = inputs[place + 1], (needs_grad[place], needs_grad[place + 1])
            assert weight is not None
            defers = grid.plan.defers_weight_grad and place == 0
            self.terms.append(term := ProductGradients(grid, product, weight, wanted, zeroed=zeroed, defers=defers))
            self.results[place : place + 2] = term.hidden, term.weight
        if needs_grad[2] and inputs.bias is not None:
            self.results[2] = torch.zeros(inputs.bias.shape, dtype=grid.plan.wide, device=inputs.bias.device)

    def add(self, rows: slice, columns: slice, gradient: Tensor, factor: Tensor | None = None) -> None:
        for term in self.terms:
            if term.hidden is not None:
                term.add_to_hidden(rows, columns, gradient, factor)
            if term.weight is not None or term.scaled_hidden is not None:
                term.add_to_weight(rows, columns, gradient, factor)
        if (bias := self.results[2]) is not None:  # a weight whose hidden states are all 1
            ones = gradient.new_ones(length(rows)) if factor is None else factor.to(gradient.dtype)
            add_product(self.grid.scratch, bias[columns, None], gradient.T, ones[:, None], store=False, per_token=False)

    def finish_rows(self, rows: slice) -> None:
        for term in self.terms:
            term.finish_rows(rows)

    def finish_columns(self, columns: slice) -> None:
        for term in self.terms:
            if term.weight is not None and term.sums_by_tile and self.grid.chunks:
                total = term.weight_sum(columns)
                term.weight[columns] = total if self.unit is None else total.mul_(self.unit)

    def change_unit(self, unit: Tensor) -> None:
        if self.unit is not None:
            self._scale(self.unit / unit)
        self.unit = unit

    def finish(self) -> None:
        if self.unit is not None:
            self._scale(self.unit)
        for term in self.terms:
            if term.hidden is not None:
                all_reduce(term.hidden, self.grid.settings.group_name)

    def _scale(self, factor: Tensor) -> None:
        finished = [term.weight for term in self.terms if term.sums_by_tile]
        for total in self.results:
            if total is not None and not any(total is other for other in finished):
                total.mul_(factor)


def add_product(scratch: Scratch, total: Tensor, left: Tensor, right: Tensor, *, store: bool, per_token: bool) -> None:
    """total += left @ right, or with ``store`` total = left @ right. The total may be wider than the operands."""
    if left.dtype == total.dtype:
        torch.addmm(total, left, right, beta=int(not store), out=total)  # FLOP counters do not see addmm_
    elif scratch.plan.device.float32_out:
        torch.addmm(total, left, right, beta=int(not store), out_dtype=total.dtype, out=total)
    else:
        take = scratch.per_token if per_token else scratch.per_entry
        name = f"product of width {total.shape[1]} per {'token' if per_token else 'entry'}"
        product = torch.mm(left, right, out=take(name, total.shape[0], total.shape[1], left.dtype))
        total.copy_(product) if store else total.add_(product)


def deferred_weight_grad(logit_grad: Tensor, scaled_hidden: Tensor, upstream: Tensor, rows: int, size: int) -> Tensor:
    """The dW matmul that waited for backward, for a weight of ``rows`` rows of which ``size`` are no padding."""
    hidden = torch.mul(scaled_hidden, upstream, out=torch.empty_like(scaled_hidden, dtype=logit_grad.dtype))
    out = hidden.new_empty(rows, hidden.shape[1])
    for part in aligned_parts(size, accelerator=True):
        torch.mm(logit_grad[:, part].T, hidden, out=out[part])
    if size < rows:
        out[size:].zero_()
    return out
