"""What one pass over a head is given, what it is asked, and what it returns.

A caller makes one ``Request``. It goes down unchanged, beside the ``Head`` and the ``Targets``, and one ``Result``
comes back.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lit_chunkce._validation import check_choice, check_number, check_positive
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.stats import TokenStats

# "capture" computes nothing. It asks a model for its head and hidden states, to serve as a teacher.
Mode = Literal["loss", "logprobs", "distillation", "capture"]
DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", "cross_entropy")


class Head(NamedTuple):
    """The logits softcap · tanh(logit_scale · (hidden · weightᵀ + bias) / softcap), over ``vocab_size`` entries.

    Without a weight, ``hidden`` holds the logits. The scale and the softcap are the model's own; a student may have
    them here or in the request's options, but not in both.
    """

    hidden: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None


class Targets(NamedTuple):
    """What is given for each token. All of it lines up with the head's hidden states."""

    labels: Tensor
    token_weights: Tensor | None = None


@dataclass(frozen=True)
class Request:
    """What to compute. Fields that belong to another mode are not read."""

    mode: Mode
    options: LossOptions
    stats: bool = True  # return TokenStats
    vocab_group: "torch.distributed.ProcessGroup | None" = None
    # For "logprobs" and "distillation".
    temperature: float = 1.0
    banned: Tensor | None = None
    # For "logprobs": also return each token's differentiable entropy.
    entropy: bool = False
    # For "distillation".
    divergence: str = "forward_kl"
    jsd_weight: float = 0.5
    hard_label_weight: float = 0.0

    def __post_init__(self) -> None:
        check_positive("temperature", self.temperature)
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
    """``value`` is the loss, or in the mode "logprobs" each label's log-probability."""

    value: Tensor
    total_weight: Tensor  # what a mean divides by
    stats: TokenStats | None = None
    entropy: Tensor | None = None  # differentiable, unlike the one in the statistics
