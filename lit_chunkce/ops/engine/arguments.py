"""One call of the pass, flattened to what a ``torch.library`` operator can take and return."""

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """Local, plain tensors. Where a weight is None, the hidden states beside it are logits already."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    labels: Tensor
    token_weights: Tensor | None = None
    class_weights: Tensor | None = None
    banned: Tensor | None = None
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None


class Settings(NamedTuple):
    """All that is not a tensor. 0 and "" stand for "not set"."""

    dtype: torch.dtype  # the inputs' or autocast's
    device_kind: str
    backend: str
    vocab_size: int  # over all shards, without padding
    shard_start: int
    shard_width: int  # this rank's words, without padding
    widest_shard: int  # every rank plans with this, so that all take the same chunks
    group: str
    hidden_grad: bool
    weight_grad: bool
    bias_grad: bool
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float
    logit_scale: float
    softcap: float
    chunk_size: int
    memory_budget: int
    static_shapes: bool
    gradient_tolerance: float
    stats: bool
    rank: bool
    entropy: bool
    entropy_grad: bool
    divergence: str
    temperature: float
    jsd_weight: float
    hard_label_weight: float
    teacher_logit_scale: float
    teacher_softcap: float


class Outputs(NamedTuple):
    """Per-token tensors are flat. What was not asked for is empty."""

    loss: Tensor
    entropy: Tensor
    total_weight: Tensor  # what "mean" divides by
    mask: Tensor
    nll: Tensor
    predictions: Tensor
    rank: Tensor
    divergence: Tensor
    table: Tensor  # [sums, tokens]: lets backward turn recomputed logits into gradients
    hidden_grad: Tensor
    weight_grad: Tensor
    bias_grad: Tensor


def accumulate_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def spans(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]
