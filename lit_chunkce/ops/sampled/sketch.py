"""Estimate each column's share of both gradients, from their projections on a few random directions.

A column's norm in the logit gradient G is not enough. A rare entry's probability varies smoothly with the hidden state,
so its small gradients add up in dW, and the rows of W differ in length.
"""

import torch
from torch import Tensor

from lit_chunkce.ops.engine.operands import LinearHead, length
from lit_chunkce.ops.engine.plan import SKETCH_WIDTH

_MEAN_STRIDE = 16  # any centre gives the same expectation, so some of the weight's rows are enough


class Sketch:
    """The centres of the two matmuls' other operands, and those operands in a few directions.

    Each projection has a last column of ones, which yields G's row or column sums in the same matmul.
    """

    def __init__(self, head: LinearHead, first_chunk: slice, tiles: list[slice], dtype: torch.dtype) -> None:
        self.head, self.product, self.tiles, self.dtype = head, head.products[0], tiles, dtype
        # The same at every call: they only shape the probabilities, and any of those give unbiased gradients.
        generator, count = torch.Generator().manual_seed(0), SKETCH_WIDTH - 1
        directions = torch.randn(self.product.width, count, generator=generator, device="cpu", dtype=torch.float32)
        self.directions = (directions / count**0.5).to(self.product.weight.device, dtype, non_blocking=True)
        self.hidden_mean = self.product.hidden(first_chunk).mean(0, dtype=dtype)
        sums = [self.product.weight[tile][::_MEAN_STRIDE].mean(0, dtype=dtype) * length(tile) for tile in tiles]
        self.weight_mean = torch.stack(sums).sum(0) / head.entries
        self._weight: tuple[Tensor, Tensor] | None = None

    def of_hidden(self, rows: slice, norms: Tensor) -> tuple[Tensor, Tensor]:
        """The shares of the centred hidden gradient, given the columns' ``norms``, and G's row sums."""
        if self._weight is None:
            directions = self.directions.to(self.head.scratch.plan.dtype)
            centred = torch.cat([self.product.weight_tile(tile) @ directions for tile in self.tiles]).to(self.dtype)
            operand, _ = self._operand(centred.sub_(self.weight_mean @ self.directions), 1.0)
            self._weight = operand, operand[:, :-1].to(self.dtype).norm(dim=1)
        operand, lengths = self._weight
        product = norms.new_zeros(SKETCH_WIDTH, length(rows))  # on the CPU, this way round is twice as fast
        for tile in self.tiles:
            product += operand[tile].T @ self.head.tile(rows, tile).T
        return shares(norms * lengths, product[:-1]), product[-1]

    def of_weight(self, rows: slice) -> tuple[Tensor, Tensor]:
        """The centred rows' shares of the chunk's dW, and G's column sums."""
        mean = self.hidden_mean @ self.directions
        scale = min(1.0, 2.0 ** (2 - length(rows).bit_length()))  # so that no float16 sum overflows
        operand, unit = self._operand(self.product.hidden(rows).to(self.dtype) @ self.directions - mean, scale)
        product = operand.new_empty(self.head.entries, SKETCH_WIDTH)
        for tile in self.tiles:
            torch.mm(self.head.tile(rows, tile).T, operand, out=product[tile])
        product = product.to(self.dtype).div_(scale)
        centred, sums = product[:, :-1].mul_(unit), product[:, -1:]
        lengths = centred.norm(dim=1)
        return shares(lengths, centred.addcmul_(sums, mean).norm(dim=1)), sums[:, 0].clone()

    def _operand(self, projection: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The projection and its ones, at most ``scale`` in size, and the unit that the projection is in."""
        unit = projection.abs().amax().clamp(min=1e-30)
        operand = torch.cat([projection.div_(unit), torch.ones_like(projection[:, :1])], 1)
        return operand.mul_(scale).to(self.head.scratch.plan.dtype), unit


def shares(norms: Tensor, whole: Tensor) -> Tensor:
    total: Tensor = whole.double().norm()
    return norms.double() / total.masked_fill(total == 0, 1)
