"""The ranks that split the same rows, and what all ranks settle before each call of a model."""

import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from lit_chunkce.batch import Batch
from lit_chunkce.model.errors import UnsupportedModelError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_DIFFERENT_BATCHES = (
    "Ranks {} split the same rows, but got different batches. Let Lightning add the sampler, or give yours the "
    "strategy's distributed_sampler_kwargs. An iterable dataset must be sharded by those too, and a dataset that draws "
    "random numbers needs the same seed on all ranks of a group."
)


@dataclass(frozen=True, eq=False)
class Ranks:
    """``size`` consecutive ranks, of which this is number ``index``. A memory estimate has no process groups.

    Attributes:
        size: How many ranks split a row.
        index: This rank's place among them.
        group: Those ranks.
        across: One rank of each group, this one included. They have different batches.
        hosts: All ranks over gloo, so that comparing batches is no wait for the device.
        verdicts: For estimates, whose copies of one model are judged once, and not each by itself.
    """

    size: int
    index: int = 0
    group: "ProcessGroup | None" = None
    across: "ProcessGroup | None" = None
    hosts: "ProcessGroup | None" = None
    verdicts: dict[object, Any] | None = None

    def settle(self, batch: Batch, problem: str, is_new: bool) -> bool:
        """Whether the call is new to any rank. All raise if one has a ``problem``, so that none is left waiting."""
        reports: list[Any] = [(_checksum(batch), problem, is_new)]
        if self.hosts is not None:
            reports *= self.hosts.size()
            dist.all_gather_object(reports, reports[0], self.hosts)
        checksums, problems, news = zip(*reports, strict=True)
        for first in range(0, len(reports), self.size):
            if len(set(checksums[first : first + self.size])) > 1:
                raise ValueError(_DIFFERENT_BATCHES.format(f"{first} to {first + self.size - 1}"))
        if found := problem or next(filter(None, problems), ""):
            raise UnsupportedModelError(found)
        return any(news)


def _checksum(batch: Batch) -> int:
    """Of the values that the reader has on the host. With ``static_shapes`` that may be only the shape."""
    checksum = zlib.crc32(str(batch.labels.shape).encode())
    for name in ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels", "token_weights"):
        value = (batch.values or {}).get(name)
        if isinstance(value, torch.Tensor) and value.is_cpu and value.numel():
            checksum = zlib.crc32(value.detach().contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
