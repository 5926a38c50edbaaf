"""The tile code as launches of the Triton row kernels. Importing this module imports Triton.

If one tile holds the whole vocabulary, one launch makes every sweep and the gradient. Otherwise each step of the
schedule is a launch of its own, and the sums pass through memory.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from lit_chunkce.ops.backends.triton_divergence import KINDS, divergence_kernel
from lit_chunkce.ops.backends.triton_kernel import row_kernel
from lit_chunkce.ops.engine.operands import Grid, Operand, length
from lit_chunkce.ops.engine.plan import ALIGNMENT, round_up
from lit_chunkce.ops.objectives.cross_entropy import LEAST_FACTOR, Coefficients, CrossEntropy
from lit_chunkce.ops.objectives.divergence import Distillation

BLOCK = 4096
WARPS = 8
_NO_COEFFICIENTS = (None,) * len(Coefficients._fields)


class CrossEntropyTiles(CrossEntropy):
    def __init__(self, grid: Grid, sums: Tensor) -> None:
        super().__init__(grid, sums)
        settings, plan = grid.settings, grid.plan
        self.one_launch = plan.tile >= settings.largest_shard and not settings.group_name
        alone = not (settings.divergence or settings.has_objective)
        self._gradient_with_sums = self.one_launch and alone and plan.schedule == "fused"
        if self.one_launch:
            self.sweeps = 1
        self.scale, self.softcap = self.constant(settings.logit_scale, 1), self.constant(settings.softcap, 0)

    def constant(self, value: float, neutral: float | None = None) -> Tensor | None:
        """As a kernel's argument, a number would be rounded to float32."""
        return None if value == neutral else self.sums.new_full((1,), value)

    def scan_sums(self, rows: slice, columns: slice, raw: Tensor) -> None:
        rank = self.one_launch and self.settings.with_rank
        self._launch(rows, columns, raw, sums=True, rank=rank, gradient=self._gradient_with_sums)

    def scan_rank(self, rows: slice, columns: slice, raw: Tensor) -> None:
        self._launch(rows, columns, raw, rank=True)

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> Tensor | None:
        if not self._gradient_with_sums:
            self._launch(rows, columns, tiles[0], gradient=True)
        return self._per_tile(rows, columns)

    def source(self, operand: Operand, rows: slice, columns: slice, tile: Tensor) -> tuple[Any, ...]:
        """A tile as the kernels take it: its start, its row stride, an index of its rows, and its readable width."""
        if operand.in_place is None:
            return tile, tile.stride(0), None, round_up(length(columns), ALIGNMENT)
        index = operand.in_place.index
        return tile, tile.stride(0), None if index is None else index[rows], length(columns)

    def destination(self, rows: slice, columns: slice, tile: Tensor) -> tuple[Any, ...]:
        """Where the student's gradient goes, in the same form."""
        student, index = self.grid.operands[0], self.grid.tokens.index
        if student.in_place is None or self.logit_grad is None:
            return self.source(student, rows, columns, tile)
        out = self.logit_grad[rows if index is None else slice(None), columns]
        return out, out.stride(0), None if index is None else index[rows], length(columns)

    def shared_arguments(self, rows: slice, columns: slice, gradient: bool) -> tuple[Any, ...]:
        """What both kernels take after their tiles."""
        in_place = any(operand.in_place is not None for operand in self.grid.operands)
        class_weights = self.class_weights if self.settings.label_smoothing else None
        return (
            rows.start, self.sums.shape[1], columns.start, length(columns), round_up(length(columns), ALIGNMENT),
            self.labels, self.grid.tokens.ignored if in_place else None, _from(self.transform.bias, columns),
            _from(self.transform.banned, columns), _from(class_weights, columns), self.scale, self.softcap, self.sums,
            *(self.coefficients_of(rows) if gradient else _NO_COEFFICIENTS),
        )  # fmt: skip

    def _per_tile(self, rows: slice, columns: slice) -> Tensor | None:
        """Holds the shift of the tile's kept exponentials, and once the row is finished their factor."""
        if not self.keeps_exponentials:
            return None
        return self.scratch.flat(f"shift from {columns.start}", self.scratch.rows, self.sums.dtype)[: length(rows)]

    def _launch(
        self, rows: slice, columns: slice, raw: Tensor, sums: bool = False, rank: bool = False, gradient: bool = False
    ) -> None:
        settings = self.settings
        with _on_device_of(raw):
            row_kernel[(length(rows),)](
                *self.source(self.grid.operands[0], rows, columns, raw), *self.destination(rows, columns, raw),
                *self.shared_arguments(rows, columns, gradient),
                self.predictions if settings.with_predictions else None, self.rank if rank else None,
                self._per_tile(rows, columns),
                SUMS=sums, GRADIENT=gradient, ENTROPY=settings.with_entropy, SMOOTHING=settings.label_smoothing > 0,
                LEAST_FACTOR=LEAST_FACTOR[self.sums.dtype], BLOCK=BLOCK, num_warps=WARPS,
            )  # fmt: skip


class DistillationTiles(Distillation):
    hard: CrossEntropyTiles

    def __init__(self, hard: CrossEntropyTiles, sums: Tensor) -> None:
        super().__init__(hard, sums)
        settings = self.settings
        self._gradient_with_sums = hard.one_launch and self.grid.plan.schedule == "fused"
        if hard.one_launch:
            self.sweeps = 1
        self._constants = (
            hard.constant(settings.teacher_logit_scale, 1),
            hard.constant(settings.teacher_softcap, 0),
            hard.constant(1 / settings.temperature, 1),
            hard.constant(settings.jsd_weight) if settings.divergence == "jsd" else None,
        )

    def scan_normalisers(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        second = self.hard.one_launch and not self.under_teacher
        self._launch(rows, columns, tiles, normalisers=True, divergence=second, gradient=self._gradient_with_sums)

    def scan_divergence(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        self._launch(rows, columns, tiles, divergence=True)

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        if not self._gradient_with_sums:
            self._launch(rows, columns, tiles, gradient=True)

    def _launch(
        self, rows: slice, columns: slice, tiles: list[Tensor], normalisers: bool = False, divergence: bool = False,
        gradient: bool = False,
    ) -> None:  # fmt: skip
        hard, (student, teacher) = self.hard, self.grid.operands
        with _on_device_of(tiles[0]):
            divergence_kernel[(length(rows),)](
                *hard.source(student, rows, columns, tiles[0]), *hard.source(teacher, rows, columns, tiles[1]),
                *hard.destination(rows, columns, tiles[0]),
                *hard.shared_arguments(rows, columns, gradient and self.settings.hard_label_weight > 0),
                _from(self.transforms[1].bias, columns), *self._constants, self.sums,
                self.upstream if gradient else None,
                KIND=KINDS[self.settings.divergence], NORMALISERS=normalisers, DIVERGENCE=divergence,
                BLOCK=BLOCK, num_warps=WARPS,
            )  # fmt: skip


def _from(vector: Tensor | None, columns: slice) -> Tensor | None:
    return None if vector is None else vector[columns.start :]


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, which need not be the tensor's."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()
