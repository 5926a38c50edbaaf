"""One call of the pass, flattened to what a ``torch.library`` operator can take and return."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The inputs that can get a gradient. They come first in ``Inputs``, and their gradients last in ``Outputs``.
DIFFERENTIABLE = 5


class Inputs(NamedTuple):
    """Local, plain tensors. Where a weight is None, the hidden states beside it are logits already."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    adapter_hidden: Tensor | None
    adapter_weight: Tensor | None
    labels: Tensor
    token_weights: Tensor | None = None
    class_weights: Tensor | None = None
    banned: Tensor | None = None
    indices: Tensor | None = None  # sparse targets, in place of the labels' one entry
    probabilities: Tensor | None = None
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    teacher_adapter_hidden: Tensor | None = None
    teacher_adapter_weight: Tensor | None = None
    known_labels: Tensor | None = None  # ``KnownLabels``, on the CPU


class Settings(NamedTuple):
    """All that is not a tensor. 0 and "" stand for "not set". ``LossOptions`` and ``Request`` explain their own."""

    dtype: torch.dtype  # the inputs' or autocast's
    device_kind: str  # a key of DEVICES
    backend: str  # a key of BACKENDS
    vocab_size: int  # over all shards, without padding
    shard_start: int  # this rank's first vocabulary entry
    shard_size: int  # this rank's entries, without padding
    largest_shard: int  # every rank plans with this, so that all take the same chunks
    needs_grad: Sequence[bool]  # for each differentiable input
    group_name: str = ""  # of the ranks that share the vocabulary
    reduction: str = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float = 0.0
    chunk_size: int = 0
    memory_budget: int = 0
    static_shapes: bool = False
    gradient_tolerance: float = 0.0
    with_predictions: bool = False
    with_rank: bool = False
    with_entropy: bool = False
    with_logsumexp: bool = False
    differentiable_entropy: bool = False
    differentiable_logsumexp: bool = False
    has_objective: bool = False  # a Python function of each token's log-probability gives the upstream gradient
    top_k: int = 0
    divergence: str = ""
    temperature: float = 1.0
    jsd_weight: float = 0.0
    hard_label_weight: float = 0.0
    teacher_logit_scale: float = 1.0
    teacher_softcap: float = 0.0


class Outputs(NamedTuple):
    """Per-token tensors are flat, with N rows. What was not asked for is empty."""

    # These four can be differentiated.
    loss: Tensor
    entropy: Tensor
    logsumexp: Tensor
    entry_logprobs: Tensor  # [N, k], of the top entries or of the sparse targets
    top_indices: Tensor  # [N, k]
    total_weight: Tensor  # what "mean" divides by
    mask: Tensor
    nll: Tensor
    predictions: Tensor
    rank: Tensor
    divergence: Tensor
    # The rest is for backward.
    visited: Tensor  # how many tokens count. It is on the CPU, so that backward need not wait to read it.
    row_sums: Tensor  # [sums, N]: lets the second pass turn logits into gradients
    logit_grad: Tensor  # [N, V]: the left operand of a dW matmul that waits for backward
    scaled_hidden: Tensor  # [N, D]: its right operand
    hidden_grad: Tensor
    weight_grad: Tensor
    bias_grad: Tensor
    adapter_hidden_grad: Tensor
    adapter_weight_grad: Tensor


class Upstream(NamedTuple):
    """The gradients that arrive for each token's loss, entropy and logsumexp."""

    loss: Tensor
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
