"""Where a tile of logit gradients goes: through two matmuls into float32 sums, or into the logits' own gradient."""

import torch
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Inputs, Settings, accumulate_dtype
from lit_chunkce.ops.engine.operands import LinearHead, length
from lit_chunkce.ops.engine.scratch import Scratch
from lit_chunkce.ops.engine.tokens import Tokens
from lit_chunkce.ops.sharding import all_reduce


class Gradients:
    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None

    def add(self, rows: slice, columns: slice, gradient: Tensor) -> None:
        raise NotImplementedError

    def finish_rows(self, rows: slice) -> None:
        """No more tiles come before another chunk's do."""

    def finish_columns(self, columns: slice) -> None:
        """Every chunk has been added for these words."""

    def finish(self) -> None:
        """Everything has been added."""


class LogitGradients(Gradients):
    def __init__(self, logits: Tensor, tokens: Tokens, scratch: Scratch) -> None:
        self.hidden = self._matrix = logits.new_zeros(tokens.mask.shape[0], logits.shape[-1])
        self.tokens, self.scratch = tokens, scratch

    def add(self, rows: slice, columns: slice, gradient: Tensor) -> None:
        staging = self.scratch.dense("student given", length(rows), length(columns), self._matrix.dtype)
        self._matrix[:, columns].index_copy_(0, self.tokens.index[rows], staging.copy_(gradient))


class HeadGradients(Gradients):
    """Sums the gradients of the hidden states, the weight and the bias. ``unscale`` multiplies them at the end."""

    def __init__(self, head: LinearHead, inputs: Inputs, settings: Settings, unscale: Tensor | None) -> None:
        assert inputs.weight is not None
        self.head, self.scratch, self.group, self.unscale = head, head.scratch, settings.group, unscale
        self.dtype = accumulate_dtype(settings.dtype)
        # With words in the outer loop a tile of dW is finished at once, so only that tile needs float32.
        self._tile_sums = self.scratch.plan.schedule == "recompute" and inputs.weight.dtype != self.dtype
        self._rows_started = self._columns_started = False
        weight = inputs.weight
        if settings.hidden_grad:
            self.hidden = weight.new_zeros((inputs.labels.numel(), head.width), dtype=self.dtype)
        if settings.weight_grad:
            self.weight = weight.new_zeros(weight.shape, dtype=weight.dtype if self._tile_sums else self.dtype)
        if settings.bias_grad:
            self.bias = weight.new_zeros(weight.shape[0], dtype=self.dtype)

    def hidden_sum(self, rows: slice) -> Tensor:
        """The chunk's hidden gradient so far."""
        total = self.scratch.per_token("hidden gradient", length(rows), self.head.width, self.dtype)
        if not self._rows_started:
            total.zero_()
            self._rows_started = True
        return total

    def add(self, rows: slice, columns: slice, gradient: Tensor) -> None:
        for part in self.head.aligned_parts(length(columns)):
            if self.hidden is not None:
                weight = self.head.weight_tile(columns)[part]
                self._add_product(self.hidden_sum(rows), gradient[:, part], weight, per_token=True)
            if self.weight is not None:
                total = self._weight_sum(columns)[part]
                self._add_product(total, gradient[:, part].T, self.head.hidden(rows), per_token=False)
        if self.bias is not None:
            self.bias[columns].add_(self._column_sums(gradient))

    def finish_rows(self, rows: slice) -> None:
        if self.hidden is not None:
            self.hidden.index_add_(0, self.head.tokens.index[rows], self.hidden_sum(rows))
            self._rows_started = False

    def finish_columns(self, columns: slice) -> None:
        if self.weight is not None and self._tile_sums:
            total = self._weight_sum(columns)
            self.weight[columns] = total if self.unscale is None else total.mul_(self.unscale)
            self._columns_started = False

    def finish(self) -> None:
        if self.hidden is not None:
            all_reduce(self.hidden, self.group)
        for total in (self.hidden, None if self._tile_sums else self.weight, self.bias):
            if total is not None and self.unscale is not None:
                total.mul_(self.unscale)

    def _weight_sum(self, columns: slice) -> Tensor:
        assert self.weight is not None
        if not self._tile_sums:
            return self.weight[columns]
        total = self.scratch.per_word("weight gradient", length(columns), self.head.width, self.dtype)
        if not self._columns_started:
            total.zero_()
            self._columns_started = True
        return total

    def _column_sums(self, gradient: Tensor) -> Tensor:
        out = self.scratch.per_word("column sums", gradient.shape[1], 1, self.dtype).view(-1)
        return torch.sum(gradient, 0, dtype=self.dtype, out=out)

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor, *, per_token: bool) -> None:
        if left.dtype == total.dtype:
            total.addmm_(left, right)
        elif self.scratch.plan.device.float32_out:
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            take = self.scratch.per_token if per_token else self.scratch.per_word
            product = take(f"product {per_token}", total.shape[0], total.shape[1], left.dtype)
            total.add_(torch.mm(left, right, out=product))
