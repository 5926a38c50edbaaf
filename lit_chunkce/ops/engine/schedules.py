"""The chunk loops. Every loss, back end and kind of parallelism runs through these."""

from dataclasses import dataclass

from lit_chunkce.ops.backends.torch_backend import TorchCrossEntropy
from lit_chunkce.ops.engine.gradients import Gradients, HeadGradients
from lit_chunkce.ops.engine.operands import LinearHead, Operand
from lit_chunkce.ops.objectives.base import Objective


@dataclass
class Grid:
    """The logits, cut into chunks of tokens and tiles of words."""

    operands: list[Operand]  # the student, then the teacher if there is one
    chunks: list[slice]
    tiles: list[slice]
    whole_rows: bool


def evaluate(grid: Grid, objective: Objective) -> None:
    """One matmul: running sums over the tiles."""
    for rows in grid.chunks:
        _scan_chunk(grid, objective, rows)


def fused(grid: Grid, objective: Objective, gradients: Gradients) -> None:
    """Three matmuls: keep a chunk's logits, and turn them into gradients where they lie."""
    for rows in grid.chunks:
        _scan_chunk(grid, objective, rows)
        for columns in grid.tiles:
            tiles = [operand.tile(rows, columns) for operand in grid.operands]
            objective.gradient(rows, columns, tiles)
            gradients.add(rows, columns, tiles[0])
        gradients.finish_rows(rows)


def online(grid: Grid, objective: Objective, gradients: Gradients) -> None:
    """Two matmuls in one tile of memory, for a frozen head: sum softmax(z)·W under a running maximum."""
    head = grid.operands[0]
    assert isinstance(head, LinearHead)
    assert isinstance(objective, TorchCrossEntropy)
    assert isinstance(gradients, HeadGradients)
    for rows in grid.chunks:
        total, reference = gradients.hidden_sum(rows), objective.maximum[rows].clone()
        for columns in grid.tiles:
            tile = head.fill(rows, columns)
            objective.scan_sums(rows, columns, tile)
            total.mul_(reference.sub_(objective.maximum[rows]).exp_()[:, None])
            reference.copy_(objective.maximum[rows])
            gradients.add(rows, columns, tile)
        objective.merge(0, rows)
        if grid.tiles:
            total.mul_(objective.softmax_factor(rows, reference)[:, None])
            labels = objective.labels[rows].clamp(0, head.words - 1)
            on_this_rank = labels == objective.labels[rows]
            label_rows = head.hidden(rows).copy_(head.weight[labels])  # this chunk's hidden states are spent
            total.addcmul_(label_rows, objective.label_gradient(rows).where(on_this_rank, 0)[:, None])
        gradients.finish_rows(rows)


def recompute(grid: Grid, objective: Objective, gradients: Gradients) -> None:
    """Three more matmuls in backward, after ``evaluate``. Words are the outer loop, so dW finishes tile by tile."""
    for columns in grid.tiles:
        for rows in grid.chunks:
            tiles = [operand.fill(rows, columns) for operand in grid.operands]
            objective.gradient(rows, columns, tiles)
            gradients.add(rows, columns, tiles[0])
            gradients.finish_rows(rows)
        gradients.finish_columns(columns)


def _scan_chunk(grid: Grid, objective: Objective, rows: slice) -> None:
    for sweep in range(objective.sweeps):
        kept = sweep > 0 and grid.whole_rows
        for columns in grid.tiles:
            tiles = [(operand.tile if kept else operand.fill)(rows, columns) for operand in grid.operands]
            objective.scan(sweep, rows, columns, tiles)
        objective.merge(sweep, rows)
