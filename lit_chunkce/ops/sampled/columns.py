"""Choose a sample of the vocabulary's columns, given each one's share of the gradient's norm."""

import math

import torch
from torch import Tensor

from lit_chunkce.ops.engine.plan import ALIGNMENT, round_up

_WORTHWHILE_SHARE = 0.7  # above this share of the columns, gathering them costs more than it saves
_HEADROOM = 1.25  # a GPU fixes the number of columns at the first chunk, and later ones may need more


class ColumnSampler:
    """Keeps a column of relative size s with probability q = min(1, s / τ), and scales it by 1/q.

    The relative variance is Σ (1/q - 1)·s², so τ follows from the tolerance. With ``least_fixed_count``, the first
    sample fixes the number of columns, so that later ones need not wait for the device.
    """

    def __init__(self, tolerance: float, generator: torch.Generator, least_fixed_count: int | None) -> None:
        self.tolerance, self.generator, self.least_fixed_count = tolerance, generator, least_fixed_count
        self.count: int | None = None

    def pays(self, sizes: Tensor, certain: Tensor) -> bool:
        return float(self._probabilities(sizes, certain).sum()) <= _WORTHWHILE_SHARE * sizes.shape[0]

    def sample(self, sizes: Tensor, certain: Tensor) -> tuple[Tensor, Tensor] | None:
        """The kept columns and their scales, or None if the exact matmuls would be as quick."""
        entries, count = sizes.shape[0], self.count
        broken = 0 * sizes.sum()  # NaN and inf must reach the gradients
        q = self._probabilities(sizes, certain)
        if count is None:
            needed = float(q.sum() + broken)
            if not needed <= _WORTHWHILE_SHARE * entries:
                return None
            count = math.ceil(needed)
            if self.least_fixed_count is not None:
                count = self.count = round_up(max(int(needed * _HEADROOM), self.least_fixed_count), ALIGNMENT)
                if count > _WORTHWHILE_SHARE * entries:
                    return None
                q = self._probabilities(sizes, certain)

        # Systematic sampling: equally spaced points on the running sum of q hit column v with probability q[v].
        offset = float(torch.rand((), dtype=torch.float64, generator=self.generator, device="cpu"))
        points = torch.arange(count, dtype=torch.float64, device=sizes.device) + offset
        found = torch.searchsorted(q.cumsum(0), points, right=True)
        kept = found.clamp(max=entries - 1)
        return kept, q[kept].reciprocal().masked_fill_(found >= entries, 0) + broken

    def _probabilities(self, sizes: Tensor, certain: Tensor) -> Tensor:
        """q for the tolerance or, once the count is fixed, for that count."""
        sizes = sizes.masked_fill(certain, 0)
        ascending, place = sizes.sort().values, torch.arange(sizes.shape[0], device=sizes.device)
        # thresholds[i] is τ if the i + 1 smallest columns are the uncertain ones. The last that agrees is right.
        if self.count is None:
            thresholds = (self.tolerance**2 + ascending.square().cumsum(0)) / ascending.cumsum(0)
        else:
            free = self.count - certain.sum() - place.flip(0)
            thresholds = (ascending.cumsum(0) / free).masked_fill_(free <= 0, -1)
        last = (place * (ascending <= thresholds)).amax()
        return (sizes / thresholds[last[None]]).nan_to_num_(0).clamp_(max=1).masked_fill_(certain, 1)
