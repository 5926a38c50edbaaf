"""What one pass over a head is given, what it is asked, and what it returns.

A caller makes one ``Request``. It goes down unchanged, beside the ``Head`` and the ``Targets``, and one ``Result``
comes back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lit_chunkce._validation import check_choice, check_integer, check_number, check_positive
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.stats import TokenStats

# "capture" computes nothing. It asks a model for its head and hidden states, to serve as a teacher.
Mode = Literal["loss", "logprobs", "distillation", "token_loss", "top_logprobs", "soft_cross_entropy", "capture"]
DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", "cross_entropy")


class Head(NamedTuple):
    """The logits softcap · tanh(logit_scale · raw / softcap), over ``vocab_size`` entries.

    raw = hidden · weightᵀ + adapter_hidden · adapter_weightᵀ + bias. Without a weight, ``hidden`` holds the raw logits.
    The scale and the softcap are the model's own; a student may have them here or in the request's options, but not in
    both.
    """

    hidden: Tensor  # [..., D]
    weight: Tensor | None = None  # [V, D]
    bias: Tensor | None = None  # [V]
    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    # A low-rank term, as LoRA adds. Its dtype may differ from the weight's.
    adapter_hidden: Tensor | None = None  # [..., r]
    adapter_weight: Tensor | None = None  # [V, r]


class KnownLabels(NamedTuple):
    """What the host saw before the labels went to the device. With it, a pass need not wait to count them.

    It also vouches that no label is negative, and that token weights are finite and not negative. If it is false, the
    loss is NaN.
    """

    counted: int  # at most this many tokens count
    largest: int  # no label is above this


class Targets(NamedTuple):
    """What is given for each token. All of it lines up with the head's hidden states.

    In every mode the labels say which tokens count, and they are what the statistics are about.
    """

    labels: Tensor  # [...]
    token_weights: Tensor | None = None  # [...]
    per_token: tuple[Tensor, ...] = ()  # for "token_loss": each is [...], and may have more dimensions after those
    indices: Tensor | None = None  # for "soft_cross_entropy": [..., k]
    probabilities: Tensor | None = None  # for "soft_cross_entropy": [..., k]
    known: KnownLabels | None = None


@dataclass(frozen=True)
class Request:
    """What to compute. Fields that belong to another mode are not read."""

    mode: Mode
    options: LossOptions
    stats: bool = True  # return TokenStats
    vocab_group: "torch.distributed.ProcessGroup | None" = None
    # For every mode but "loss".
    temperature: float = 1.0
    banned: Tensor | None = None
    # For "logprobs": also return each token's differentiable entropy. For "token_loss": pass it to the objective.
    entropy: bool = False
    # For "distillation".
    divergence: str = "forward_kl"
    jsd_weight: float = 0.5
    hard_label_weight: float = 0.0
    # For "loss" and "logprobs": also return each token's differentiable logsumexp.
    logsumexp: bool = False
    # For "token_loss": objective(logprobs, *per_token), or objective(logprobs, entropy, *per_token).
    objective: Callable[..., Tensor] | None = None
    # For "top_logprobs".
    k: int = 1

    def __post_init__(self) -> None:
        check_positive("temperature", self.temperature)
        if self.mode == "token_loss" and not callable(self.objective):
            raise TypeError(f"objective must be a function of the log-probabilities, got {self.objective!r}.")
        if self.mode == "top_logprobs":
            check_integer("k", self.k, low=1)
        if self.mode != "distillation":
            return
        check_choice("divergence", self.divergence, DIVERGENCES)
        check_number("jsd_weight", self.jsd_weight)
        if not 0 < self.jsd_weight < 1:
            raise ValueError(f"jsd_weight must be strictly between 0 and 1, got {self.jsd_weight}.")
        check_number("hard_label_weight", self.hard_label_weight, low=0, high=1)
        if self.options.class_weights is not None:
            raise ValueError("class_weights have no meaning for a divergence. Use token_weights.")


class Result(NamedTuple):
    """``value`` is the loss, the labels' log-probabilities ("logprobs") or the k largest, [..., k] ("top_logprobs")."""

    value: Tensor
    total_weight: Tensor  # what a mean divides by
    stats: TokenStats | None = None
    entropy: Tensor | None = None  # differentiable, unlike the one in the statistics
    logsumexp: Tensor | None = None  # differentiable too
    indices: Tensor | None = None  # for "top_logprobs": [..., k]
