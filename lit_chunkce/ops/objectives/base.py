"""What the chunk loops ask of a loss."""

from abc import ABC, abstractmethod

from torch import Tensor

from lit_chunkce.ops.engine.arguments import Upstream

# exp() of this is 0 in every dtype. Raising -inf to it keeps 0 · log p at 0.
LOG_ZERO = -1e4


class Objective(ABC):
    """A loss as sums over the vocabulary. ``tiles`` holds the raw logits of the student, and perhaps a teacher's."""

    sweeps: int  # how often the logits are read before the gradient is known

    @abstractmethod
    def start(self) -> None:
        """Prepare zeroed sums for a forward pass."""

    @abstractmethod
    def scan(self, sweep: int, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        """Add a tile to the per-token sums."""

    @abstractmethod
    def merge(self, sweep: int, rows: slice) -> None:
        """End a sweep: join the sums of the ranks that share the vocabulary."""

    @abstractmethod
    def losses(self) -> Tensor:
        """Each visited token's loss, before its token weight."""

    @abstractmethod
    def set_upstream(self, rows: slice, upstream: Upstream) -> None:
        """Give the upstream gradients of ``rows``: all visited tokens, or the chunk whose gradient comes next."""

    @abstractmethod
    def gradient_bound(self) -> Tensor:
        """For each of those tokens, a generous estimate of its largest logit gradient."""

    @abstractmethod
    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> Tensor | None:
        """Turn the student's tile into its gradient, or into that divided by the row factors that it returns."""
