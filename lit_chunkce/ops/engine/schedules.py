"""The chunk loops. Every loss, back end and kind of parallelism runs through these."""

from collections.abc import Iterable

from torch import Tensor

from lit_chunkce.ops.engine.gradients import Gradients, HeadGradients
from lit_chunkce.ops.engine.operands import Grid
from lit_chunkce.ops.objectives.base import Objective
from lit_chunkce.ops.objectives.cross_entropy import CrossEntropy


def one_pass(grid: Grid, objective: Objective, gradients: Gradients | None) -> None:
    """One matmul for the per-token sums ("evaluate"), and two more for ``gradients`` from the kept rows ("fused")."""
    for rows in grid.chunks:
        for sweep in range(objective.sweeps):
            kept = sweep > 0 and grid.plan.whole_rows
            for columns in grid.tiles:
                tiles = []  # each [rows, columns]
                for operand in grid.operands:
                    tiles.append(operand.tile(rows, columns) if kept else operand.fill(rows, columns))
                objective.scan(sweep, rows, columns, tiles)
            objective.merge(sweep, rows)
        if gradients is None:
            continue
        parts = (
            (columns, objective.gradient(rows, columns, [operand.tile(rows, columns) for operand in grid.operands]))
            for columns in grid.tiles
        )
        for columns, factor in _joined(parts) if grid.plan.joins_tiles else parts:  # the factor is [rows]
            gradients.add(rows, columns, grid.operands[0].tile(rows, columns), factor)
        gradients.finish_rows(rows)


def _joined(parts: Iterable[tuple[slice, Tensor | None]]) -> list[tuple[slice, Tensor | None]]:
    """Neighbours with one factor, as one tile. Usually that is the whole row, and one wide matmul beats several."""
    joined: list[tuple[slice, Tensor | None]] = []
    for columns, factor in parts:
        start = joined.pop()[0].start if joined and joined[-1][1] is factor else columns.start
        joined.append((slice(start, columns.stop), factor))
    return joined


def online(grid: Grid, objective: Objective, hard: CrossEntropy, gradients: HeadGradients) -> None:
    """Two matmuls in one tile of memory, for a frozen head: sum exp(z - shift) @ W, as attention does."""
    head, term = gradients.head, gradients.terms[0]
    for rows in grid.chunks:
        shift: Tensor | None = None  # [rows]
        for columns in grid.tiles:
            tile = head.fill(rows, columns)  # [rows, columns]
            objective.scan(0, rows, columns, [tile])
            if shift is not None and shift is not hard.shifts[-1]:
                term.hidden_sum(rows).mul_((shift - hard.shifts[-1]).exp_()[:, None])
            shift = hard.shifts[-1]
            gradients.add(rows, columns, tile)
        objective.merge(0, rows)
        if shift is not None:  # the tiles left the label out, because its p - 1 needs full precision
            labels = hard.labels[rows].clamp(0, head.entries - 1)
            label_gradient = hard.label_gradient(rows).where(labels == hard.labels[rows], 0)
            total = term.hidden_sum(rows).mul_(hard.softmax_factor(rows, shift)[:, None])  # [rows, D]
            total.addcmul_(term.product.weight[labels], label_gradient[:, None])
        gradients.finish_rows(rows)


def second_pass(grid: Grid, objective: Objective, gradients: Gradients) -> None:
    """The three matmuls of "two_pass" in backward. Tiles are the outer loop, so dW finishes tile by tile."""
    for columns in grid.tiles:
        for rows in grid.chunks:
            tiles = [operand.fill(rows, columns) for operand in grid.operands]
            objective.gradient(rows, columns, tiles)
            gradients.add(rows, columns, tiles[0])
            gradients.finish_rows(rows)
        gradients.finish_columns(columns)
