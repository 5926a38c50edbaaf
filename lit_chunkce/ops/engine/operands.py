"""Where a tile of logits comes from, and the buffers that hold it.

A ``Grid`` cuts the logits into chunks of visited tokens (``rows``) and tiles of this rank's vocabulary entries
(``columns``). Its operands, the student and perhaps a teacher, fill a tile with raw logits: by matmuls with a head's
weights, or from logits that exist already. A ``Transform`` turns raw logits into final ones.
"""

import ctypes
import math
import mmap
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Inputs, Settings
from lit_chunkce.ops.engine.plan import ALIGNMENT, Plan, needs_staging, reads_in_place, round_up, spans
from lit_chunkce.ops.engine.tokens import Tokens


def length(span: slice) -> int:
    return int(span.stop - span.start)


def write_entries(tile: Tensor, columns: Tensor, values: Tensor) -> None:
    """``tile.scatter_(1, columns, values)``. On the CPU that would copy all of a half-precision tile to float32."""
    tile[torch.arange(tile.shape[0], device=tile.device)[:, None], columns] = values


def large_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """``torch.empty``, in huge pages where Linux has them, as NumPy asks for its large arrays.

    From this size on the allocator maps fresh memory at every call, and faulting in small pages costs the loss 3 to 5%.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= 32 * 2**20 and hasattr(mmap, "MADV_HUGEPAGE"):
        start, size = round_up(tensor.data_ptr(), mmap.PAGESIZE), tensor.nbytes - 2 * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


class Grid:
    """Everything that the parts of one pass share."""

    def __init__(self, inputs: Inputs, settings: Settings, plan: Plan, tokens: Tokens) -> None:
        self.inputs, self.settings, self.plan, self.tokens = inputs, settings, plan, tokens
        rows = min(plan.rows, len(tokens))
        if rows and not settings.chunk_size:  # chunks of about equal size, because a short last one runs slowly
            rows = min(rows, round_up(math.ceil(len(tokens) / math.ceil(len(tokens) / rows)), 16))
        self.chunks, self.tiles = spans(len(tokens), max(rows, 1)), spans(settings.shard_size, plan.tile)
        # For few tokens on the CPU, W @ h.T can be twice as fast as h @ W.T. Reductions prefer the other layout.
        free = not (plan.backend.row_stride_only or plan.device.accelerator or inputs.weight is None)
        few_tokens = rows <= plan.device.max_rows
        vocab_major = free and not settings.top_k and (plan.whole_rows or plan.second_pass or few_tokens)
        if plan.defers_weight_grad:  # the buffer is an output then, whose shape may not depend on the mask
            rows = inputs.labels.numel()
        self.scratch = Scratch(plan, rows, inputs.hidden.device, vocab_major)
        self.operands = [self._operand("student", inputs.hidden, inputs.weight, *inputs[3:5])]
        if inputs.teacher_hidden is not None:
            adapter = inputs.teacher_adapter_hidden, inputs.teacher_adapter_weight
            self.operands.append(self._operand("teacher", inputs.teacher_hidden, inputs.teacher_weight, *adapter))

    def vocab_vector(self, values: Tensor | None, *, is_global: bool) -> Tensor | None:
        """This rank's part of one value per entry, padded so that a kernel can load whole aligned blocks."""
        if values is None:
            return None
        start, size = self.settings.shard_start if is_global else 0, self.settings.shard_size
        dtype = torch.bool if values.dtype == torch.bool else self.plan.wide
        padded = values.new_zeros(round_up(size, ALIGNMENT), dtype=dtype)
        padded[:size] = values[start : start + size]
        return padded

    def _operand(
        self, name: str, hidden: Tensor, weight: Tensor | None, low_hidden: Tensor | None, low_weight: Tensor | None
    ) -> "Operand":
        if weight is None:
            return GivenLogits(name, self, hidden)
        products = [Product(name, self, hidden, weight)]
        if low_hidden is not None and low_weight is not None:
            products.append(Product(f"{name} adapter", self, low_hidden, low_weight))
        return LinearHead(name, self, products)


class Scratch:
    """Named buffers, allocated once a call. Logits are always indexed [token, entry], whatever their layout."""

    def __init__(self, plan: Plan, rows: int, device: torch.device, vocab_major: bool) -> None:
        self.plan, self.rows, self.device, self.vocab_major = plan, rows, device, vocab_major
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def logits(self, name: str, rows: int, entries: int, dtype: torch.dtype, *, max_entries: int = 0) -> Tensor:
        flat = self.flat(name, self.rows * round_up(max_entries or self.plan.tile, ALIGNMENT), dtype)
        return flat.as_strided((rows, entries), (1, rows) if self.vocab_major else (round_up(entries, ALIGNMENT), 1))

    def work(self, name: str, tile: Tensor) -> Tensor:
        """A float32 (or float64) tile of the same shape and layout."""
        return self.logits(name, tile.shape[0], tile.shape[1], self.plan.wide)

    def per_token(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self.flat(name, self.rows * width, dtype).as_strided((rows, width), (width, 1))

    def per_entry(self, name: str, entries: int, width: int, dtype: torch.dtype, *, max_entries: int = 0) -> Tensor:
        return self.flat(name, (max_entries or self.plan.tile) * width, dtype).as_strided((entries, width), (width, 1))

    def dense(self, name: str, rows: int, entries: int, dtype: torch.dtype) -> Tensor:
        """A contiguous tile, for operations that would copy a strided one."""
        return self.flat(name, self.rows * self.plan.tile, dtype).as_strided((rows, entries), (entries, 1))

    def flat(self, name: str, capacity: int, dtype: torch.dtype) -> Tensor:
        if (name, dtype) not in self._buffers:
            self._buffers[name, dtype] = large_empty((capacity,), dtype, self.device)
        return self._buffers[name, dtype]


class TokenRows:
    """The visited tokens' rows of a tensor, whatever its strides.

    ``reshape`` would copy all of a slice such as ``hidden[:, :-1]``, outside the budget.
    """

    def __init__(self, tensor: Tensor, tokens: Tokens) -> None:
        self.ignored, self.index, width = tokens.ignored, tokens.index, tensor.shape[-1]
        if tensor.is_contiguous() or tensor.numel() == 0:
            self.matrix = tensor.reshape(tokens.mask.shape[0], width)
            return
        sizes = [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
        step = math.gcd(*(stride for _, stride in sizes)) or 1
        place = torch.arange(len(tokens), device=tensor.device) if tokens.index is None else tokens.index
        self.index = torch.zeros_like(place)
        for size, stride in reversed(sizes):
            self.index += place % size * (stride // step)
            place = place // size
        height = 1 + sum((size - 1) * stride // step for size, stride in sizes)
        self.matrix = tensor.as_strided((height, width), (step, tensor.stride(-1)))

    def gather(self, rows: slice, columns: slice, out: Tensor, staging: Tensor | None) -> Tensor:
        """Copy to ``out``. Rows that are picked by index go through ``staging``, if that is given."""
        if self.index is None:
            out.copy_(self.matrix[rows, columns])
        elif staging is None:
            torch.index_select(self.matrix[:, columns], 0, self.index[rows], out=out)
        else:
            out.copy_(torch.index_select(self.matrix[:, columns], 0, self.index[rows], out=staging))
        if self.ignored is not None:  # they may hold NaN, which a zero weight would not remove
            out.masked_fill_(self.ignored[rows, None], 0)
        return out


class Operand(ABC):
    """Gives the logits of ``rows`` and ``columns``, before bias and scale."""

    # Set if the tiles are the caller's own logits. With an index, a tile holds every row and the index picks.
    in_place: TokenRows | None = None

    def __init__(self, name: str, grid: Grid, dtype: torch.dtype) -> None:
        self.name, self.dtype, self.plan, self.scratch = name, dtype, grid.plan, grid.scratch
        self.entries = grid.settings.shard_size

    def tile(self, rows: slice, columns: slice) -> Tensor:
        """The place of these logits in the buffer."""
        if not self.plan.whole_rows:
            return self.scratch.logits(self.name, length(rows), length(columns), self.dtype)
        whole = self.scratch.logits(self.name, length(rows), self.entries, self.dtype, max_entries=self.entries)
        return whole[:, columns]

    @abstractmethod
    def fill(self, rows: slice, columns: slice) -> Tensor:
        """Write the logits to their place, and return it."""


class GivenLogits(Operand):
    def __init__(self, name: str, grid: Grid, logits: Tensor) -> None:
        super().__init__(name, grid, grid.plan.wide)
        self.source = TokenRows(logits, grid.tokens)
        self.in_place = self.source if reads_in_place(logits, grid.inputs, grid.settings) else None

    def tile(self, rows: slice, columns: slice) -> Tensor:
        if self.in_place is None:
            return super().tile(rows, columns)
        return self.source.matrix[rows if self.source.index is None else slice(None), columns]

    def fill(self, rows: slice, columns: slice) -> Tensor:
        if self.in_place is not None:
            return self.tile(rows, columns)
        staging = None
        if self.source.index is not None:
            staging = self.scratch.dense(f"{self.name} given", length(rows), length(columns), self.source.matrix.dtype)
        return self.source.gather(rows, columns, self.tile(rows, columns), staging)


class Product:
    """One term hidden · weightᵀ of a head, with both operands in the matmuls' dtype."""

    def __init__(self, name: str, grid: Grid, hidden: Tensor, weight: Tensor) -> None:
        self.name, self.scratch, self.dtype, self.width = name, grid.scratch, grid.plan.dtype, hidden.shape[-1]
        self._source, self._staged = TokenRows(hidden, grid.tokens), needs_staging(weight, grid.plan)
        weight = weight[: grid.settings.shard_size]
        self.weight = weight if self._staged else weight.to(self.dtype)
        self._loaded_rows: slice | None = None
        self._loaded_columns: slice | None = None

    def hidden(self, rows: slice) -> Tensor:
        """Do not write to the result: it may be the caller's tensor."""
        source, cast = self._source, self._source.matrix.dtype != self.dtype
        if source.index is None and source.ignored is None and not cast:
            return source.matrix[rows]
        out = self.scratch.per_token(f"{self.name} hidden", length(rows), self.width, self.dtype)
        if rows != self._loaded_rows:
            staging = None
            if cast and source.index is not None:
                staging = self.scratch.per_token(f"{self.name} hidden", length(rows), self.width, source.matrix.dtype)
            source.gather(rows, slice(None), out, staging)
            self._loaded_rows = rows
        return out

    def weight_tile(self, columns: slice) -> Tensor:
        if not self._staged:
            return self.weight[columns]
        out = self.scratch.per_entry(f"{self.name} weight", length(columns), self.width, self.dtype)
        if columns != self._loaded_columns:
            out.copy_(self.weight[columns])
            self._loaded_columns = columns
        return out


class LinearHead(Operand):
    """The head's own product, and an adapter's if there is one."""

    def __init__(self, name: str, grid: Grid, products: list[Product]) -> None:
        super().__init__(name, grid, grid.plan.dtype)
        self.products = products

    def fill(self, rows: slice, columns: slice) -> Tensor:
        tile = self.tile(rows, columns)
        for number, product in enumerate(self.products):
            hidden, weight = product.hidden(rows), product.weight_tile(columns)
            for part in aligned_parts(length(columns), self.plan.device.accelerator):
                if self.scratch.vocab_major:
                    out, left, right = tile[:, part].T, weight[part], hidden.T
                else:
                    out, left, right = tile[:, part], hidden, weight[part].T
                if number:
                    torch.addmm(out, left, right, out=out)
                else:
                    torch.mm(left, right, out=out)
        return tile


def aligned_parts(entries: int, accelerator: bool) -> list[slice]:
    """An odd vocabulary would push a whole GPU matmul onto slow kernels, so its last few entries go alone."""
    main = entries - entries % ALIGNMENT
    return [slice(0, main), slice(main, entries)] if accelerator and 0 < main < entries else [slice(0, entries)]


@dataclass
class Transform:
    """z = softcap · tanh(scale · (raw + bias) / softcap), and -inf for banned entries.

    ``columns`` is a tile's slice, or a tensor that gives each raw logit's entry.
    """

    bias: Tensor | None
    scale: float
    softcap: float
    banned: Tensor | None

    def apply(self, raw: Tensor, columns: slice | Tensor, out: Tensor, slope: Tensor | None = None) -> Tensor:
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

    def chain(self, gradient: Tensor, columns: slice | Tensor, slope: Tensor | None) -> Tensor:
        """Take a gradient back through the ban and the softcap. Callers fold the scale into their coefficients."""
        if slope is not None:
            gradient.mul_(slope)
        if self.banned is not None:
            gradient.masked_fill_(self.banned[columns], 0)
        return gradient

    def slope_at(self, z: Tensor) -> Tensor | None:
        """The softcap's derivative, from final logits."""
        return (1 - (z / self.softcap).square()).clamp_(min=0) if self.softcap else None
