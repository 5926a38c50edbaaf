"""What a module with the mixin and its callbacks tell each other about the current step."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lit_chunkce.head.forward import HeadInfo
from lit_chunkce.metrics.base import TokenMetric
from lit_chunkce.ops.stats import TokenStats


@dataclass
class Scored:
    """One call of ``chunked_loss``."""

    batch: Any
    stats: TokenStats
    total_weight: Tensor | None  # None unless the loss is a mean
    loss: Tensor  # detached, with any auxiliary loss


@dataclass
class LoggedMetrics:
    """What a ``ChunkedLMModule`` was told to log. What is None comes from the data module."""

    types: list[str] | None
    token_bytes: Tensor | None
    metrics: list[tuple[str, TokenMetric]]


@dataclass
class StepRecord:
    """Callbacks read this, and never the module's own attributes."""

    extra_stats: tuple[str, ...] = ()  # what the metrics need from the loss
    logged: LoggedMetrics | None = None  # None for a module that does its own logging
    head: HeadInfo | None = None  # None until the first call
    is_open: bool = False  # calls are kept only while a Trainer runs, which clears them at each batch
    calls: list[Scored] = field(default_factory=list)

    def weight(self, device: torch.device) -> Tensor:
        """The tokens behind this step's loss. A step that took no mean through ``chunked_loss`` weighs 1."""
        weights = [call.total_weight for call in self.calls if call.total_weight is not None]
        return torch.stack(weights).sum() if weights else torch.ones((), device=device)


def step_record(module: Any) -> StepRecord:
    """The module's record. A module without the mixin gets an empty one, which nothing else reads."""
    record = getattr(module, "chunked_step", None)
    return record if isinstance(record, StepRecord) else StepRecord()
