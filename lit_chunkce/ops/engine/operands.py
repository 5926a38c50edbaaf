"""Where a tile of raw logits comes from: a matmul with the head's weight, or logits that exist already."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lit_chunkce.ops.engine.plan import ALIGNMENT, needs_staging
from lit_chunkce.ops.engine.scratch import Scratch
from lit_chunkce.ops.engine.tokens import Tokens


def length(span: slice) -> int:
    return int(span.stop - span.start)


class Operand(ABC):
    """Gives the logits of ``rows`` (visited tokens) and ``columns`` (this rank's words), before bias and scale."""

    def __init__(self, name: str, source: Tensor, tokens: Tokens, words: int, scratch: Scratch) -> None:
        self.name, self.tokens, self.words, self.scratch = name, tokens, words, scratch
        self._matrix, self._index = _as_matrix(source, tokens.index)

    def tile(self, rows: slice, columns: slice) -> Tensor:
        """The place of these logits in the buffer."""
        plan = self.scratch.plan
        if plan.whole_rows:
            return self.scratch.logits(self.name, length(rows), self.words, plan.dtype, max_words=self.words)[
                :, columns
            ]
        return self.scratch.logits(self.name, length(rows), length(columns), plan.dtype)

    @abstractmethod
    def fill(self, rows: slice, columns: slice) -> Tensor:
        """Write the logits to their place, and return it."""

    def _gather(self, rows: slice, columns: slice, staging: Tensor, out: Tensor) -> Tensor:
        torch.index_select(self._matrix[:, columns], 0, self._index[rows], out=staging)
        if staging is not out:
            out.copy_(staging)
        if self.tokens.ignored is not None:  # they may hold NaN, which a zero weight would not remove
            out.masked_fill_(self.tokens.ignored[rows, None], 0)
        return out


class GivenLogits(Operand):
    def fill(self, rows: slice, columns: slice) -> Tensor:
        staging = self.scratch.dense(f"{self.name} given", length(rows), length(columns), self._matrix.dtype)
        return self._gather(rows, columns, staging, self.tile(rows, columns))


class LinearHead(Operand):
    def __init__(self, name: str, hidden: Tensor, weight: Tensor, tokens: Tokens, words: int, scratch: Scratch) -> None:
        super().__init__(name, hidden, tokens, words, scratch)
        plan = scratch.plan
        self.width = hidden.shape[-1]
        self._staged = needs_staging(weight, plan.dtype, plan.device)
        self.weight = weight[:words] if self._staged else weight[:words].to(plan.dtype)
        self._loaded_rows: slice | None = None
        self._loaded_columns: slice | None = None

    def hidden(self, rows: slice) -> Tensor:
        out = self.scratch.per_token(f"{self.name} hidden", length(rows), self.width, self.scratch.plan.dtype)
        if rows != self._loaded_rows:
            staging = out
            if out.dtype != self._matrix.dtype:
                staging = self.scratch.per_token(f"{self.name} hidden", length(rows), self.width, self._matrix.dtype)
            self._gather(rows, slice(None), staging, out)
            self._loaded_rows = rows
        return out

    def weight_tile(self, columns: slice) -> Tensor:
        if not self._staged:
            return self.weight[columns]
        out = self.scratch.per_word(f"{self.name} weight", length(columns), self.width, self.scratch.plan.dtype)
        if columns != self._loaded_columns:
            out.copy_(self.weight[columns])
            self._loaded_columns = columns
        return out

    def aligned_parts(self, words: int) -> list[slice]:
        """An odd vocabulary would push a whole GPU matmul onto slow kernels, so its last few words go alone."""
        main = words - words % ALIGNMENT
        if self.scratch.plan.device.accelerator and 0 < main < words:
            return [slice(0, main), slice(main, words)]
        return [slice(0, words)]

    def fill(self, rows: slice, columns: slice) -> Tensor:
        out, hidden, weight = self.tile(rows, columns), self.hidden(rows), self.weight_tile(columns)
        for part in self.aligned_parts(length(columns)):
            if self.scratch.word_major:
                torch.mm(weight[part], hidden.T, out=out[:, part].T)
            else:
                torch.mm(hidden, weight[part].T, out=out[:, part])
        return out


def _as_matrix(tensor: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """A 2-D view, and the rows of it that are the tokens in ``index``.

    ``reshape`` would copy all of a slice such as ``hidden[:, :-1]``, outside the budget.
    """
    width = tensor.shape[-1]
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.reshape(math.prod(tensor.shape[:-1]), width), index
    leading = [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True) if size > 1]
    step = math.gcd(*(stride for _, stride in leading)) or 1
    rows = torch.zeros_like(index)
    for size, stride in reversed(leading):
        rows += index % size * (stride // step)
        index = index // size
    height = 1 + sum((size - 1) * stride // step for size, stride in leading)
    return tensor.as_strided((height, width), (step, tensor.stride(-1))), rows
