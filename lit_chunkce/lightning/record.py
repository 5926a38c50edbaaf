"""What a module with the mixin and its callbacks tell each other about the current step."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lit_chunkce.batch import Batch
from lit_chunkce.head.forward import HeadInfo
from lit_chunkce.metrics.base import TokenMetric
from lit_chunkce.ops.stats import TokenStats


@dataclass
class Scored:
    """One call of ``chunked_loss``."""

    batch: Batch
    stats: TokenStats
    total_weight: Tensor | None  # None unless the loss is a mean
    loss: Tensor  # with any auxiliary loss
    extra_losses: dict[str, Tensor]  # the model's own terms in it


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
    has_own_objective: bool = False  # the step has taken log-probabilities with gradients, to reduce them itself
    forwards: list[tuple[Batch, bool]] | None = None  # where FLOPs are counted: each, and whether it has gradients

    @property
    def is_token_mean(self) -> bool:
        """Whether the step's loss is a mean over one batch's tokens, with any auxiliary terms."""
        if self.has_own_objective or not self.calls or any(call.total_weight is None for call in self.calls):
            return False
        return len({id(call.batch.fields.get("input_ids")) for call in self.calls}) == 1

    def weight(self, device: torch.device) -> Tensor:
        """The tokens behind this step's loss. Any other loss than a mean over them weighs 1."""
        if not self.is_token_mean:
            return torch.ones((), device=device)
        return torch.stack([call.total_weight for call in self.calls if call.total_weight is not None]).sum()


def step_record(module: Any) -> StepRecord:
    """The module's record. A module without the mixin gets an empty one, which nothing else reads."""
    record = getattr(module, "chunked_step", None)
    return record if isinstance(record, StepRecord) else StepRecord()
