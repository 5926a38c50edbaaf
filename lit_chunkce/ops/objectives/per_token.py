"""Any loss that is a function of each token's own log-probability, in three matmuls.

The gradient of such a loss is the cross-entropy's times the function's derivative, token by token. The derivative is
known as soon as a chunk's softmax is, so autograd takes it there, on a vector with one number a token.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Upstream
from lit_chunkce.ops.objectives.cross_entropy import CrossEntropy
from lit_chunkce.ops.objectives.sparse import OnCrossEntropy


@dataclass
class TokenFunction:
    """The caller's objective, with the flat per-token tensors that it takes."""

    objective: Callable[..., Tensor]
    per_token: list[Tensor]
    z_loss: float
    # What a pass did, chunk by chunk: each token's share of the loss, then that times each derivative. [2 or 3, tokens]
    applied: Tensor | None = None

    def __call__(self, of_head: list[Tensor], per_token: list[Tensor]) -> Tensor:
        """``of_head`` holds the log-probabilities, and then the entropies if the objective takes them."""
        shape = of_head[0].shape
        try:
            losses = self.objective(*of_head, *per_token)
        except (RuntimeError, IndexError) as error:
            error.add_note(
                "The objective of token_loss gets some of the tokens at a time, flattened. Pass it every per-token "
                "tensor as an argument, and let it treat each token alone."
            )
            raise
        if not isinstance(losses, Tensor) or losses.shape != shape or not losses.is_floating_point():
            found = f"{losses.dtype} of shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise ValueError(
                f"objective must return one floating-point loss for each token, element by element. For {shape[0]} "
                f"tokens it returned {found}."
            )
        return losses

    def derivatives(self, of_head: list[Tensor], per_token: list[Tensor], upstream: Tensor) -> list[Tensor]:
        """The losses, and then ``upstream`` times their derivative with respect to each of ``of_head``."""
        # Activation checkpointing must not take this small graph's tensors for its own.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            leaves = [tensor.detach().requires_grad_() for tensor in of_head]
            # Copies, because the objective may work in place.
            losses = self([leaf.clone() for leaf in leaves], [tensor.detach().clone() for tensor in per_token])
            if not losses.requires_grad:
                return [losses, *map(torch.zeros_like, leaves)]
            slopes = torch.autograd.grad((losses * upstream).sum(), leaves, materialize_grads=True)
        return [losses.detach(), *slopes]


class TokenLoss(OnCrossEntropy):
    """Sets each chunk's upstream gradient from the function. The loss itself is computed outside the pass."""

    def __init__(
        self,
        hard: CrossEntropy,
        function: TokenFunction,
        shares: Tensor,
        set_upstream: Callable[[slice, Upstream], None],
    ) -> None:
        super().__init__(hard)
        self.function, self.shares, self._set_upstream = function, shares, set_upstream
        rows = 2 + hard.settings.differentiable_entropy
        function.applied = self._applied = shares.new_zeros(rows, hard.grid.tokens.mask.shape[0])

    def merge(self, sweep: int, rows: slice) -> None:
        hard, tokens, shares = self.hard, self.hard.grid.tokens, self.shares[rows]
        hard.merge(sweep, rows)
        if sweep < self.sweeps - 1:
            return
        of_head = [-hard.nll(rows), *([hard.entropy(rows)] if self.settings.differentiable_entropy else [])]
        place = rows if tokens.index is None else tokens.index[rows]
        _, *slopes = self.function.derivatives(of_head, [tensor[place] for tensor in self.function.per_token], shares)
        if tokens.ignored is not None:
            slopes = [slope.masked_fill(tokens.ignored[rows], 0) for slope in slopes]
        self._applied[:, place] = torch.stack([shares, *slopes])
        logsumexp = shares * (2 * self.function.z_loss) * hard.logsumexp(rows) if self.function.z_loss else None
        self._set_upstream(rows, Upstream(-slopes[0], slopes[1].contiguous() if slopes[1:] else None, logsumexp))
