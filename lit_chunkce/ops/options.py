"""The loss options, declared once for the functions, the module, the hook and YAML."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from lit_chunkce._validation import check_choice, check_integer, check_number, check_positive

_BYTE_UNITS = (
    ("kib", 2**10), ("mib", 2**20), ("gib", 2**30), ("kb", 10**3), ("mb", 10**6), ("gb", 10**9), ("b", 1), ("", 1),
)  # fmt: skip


@dataclass
class LossOptions:
    """Options of the chunked loss.

    Args:
        ignore_index: The label of tokens that do not count.
        reduction: "mean", "sum" or "none".
        class_weights: One weight per vocabulary entry, as in F.cross_entropy.
        label_smoothing: As in F.cross_entropy.
        z_loss: Adds z_loss * logsumexp(logits)^2 per token.
        logit_scale: Multiplies the logits, bias included.
        softcap: Replaces the scaled logits z with softcap * tanh(z / softcap).
        vocab_size: The head's rows from this one on are padding, and take no part.
        chunk_size: Most tokens in a chunk. By default the memory budget decides.
        memory_budget: Most scratch memory, in bytes or as text such as "256MiB".
        backend: "auto", "torch" or "triton".
        static_shapes: Mask ignored tokens instead of dropping them, and never wait for the device.
        extra_stats: Which of "rank", "entropy" and "logsumexp" to add to the token statistics.
        gradient_tolerance: Experimental. Expected relative error of each gradient; 0 is exact.
    """

    ignore_index: int = -100
    reduction: str = "mean"
    class_weights: list[float] | Tensor | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    chunk_size: int | None = None
    memory_budget: int | str | None = None
    backend: str = "auto"
    static_shapes: bool = False
    extra_stats: Sequence[str] = ()
    gradient_tolerance: float = 0.0

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        check_choice("backend", self.backend, ("auto", "torch", "triton"))
        self.extra_stats = (self.extra_stats,) if isinstance(self.extra_stats, str) else tuple(self.extra_stats)
        for name in self.extra_stats:
            check_choice("extra_stats", name, ("rank", "entropy", "logsumexp"))
        check_integer("ignore_index", self.ignore_index)
        check_number("label_smoothing", self.label_smoothing, low=0, high=1)
        check_number("z_loss", self.z_loss, low=0)
        check_number("logit_scale", self.logit_scale)
        check_number("gradient_tolerance", self.gradient_tolerance, low=0, high=1)
        if self.softcap is not None:
            check_positive("softcap", self.softcap)
        if self.vocab_size is not None:
            check_integer("vocab_size", self.vocab_size, low=1)
        if self.chunk_size is not None:
            check_integer("chunk_size", self.chunk_size, low=1)
        budget_bytes(self.memory_budget)
        if self.gradient_tolerance and self.static_shapes:
            raise ValueError(
                f"gradient_tolerance={self.gradient_tolerance} must wait for the device once a call, which "
                "static_shapes=True forbids. Use one of the two."
            )


# jsonargparse 4.41 ignores total=False, and would require each key in a config.
class HeadKeywords(TypedDict):
    """The options that describe the head and its chunks, as keywords. ``LossOptions`` says what each means."""

    ignore_index: NotRequired[int]
    logit_scale: NotRequired[float]
    softcap: NotRequired[float | None]
    vocab_size: NotRequired[int | None]
    chunk_size: NotRequired[int | None]
    memory_budget: NotRequired[int | str | None]
    backend: NotRequired[str]
    static_shapes: NotRequired[bool]


class ReductionKeywords(HeadKeywords):
    """Those, and the options of any loss that is a sum over tokens."""

    reduction: NotRequired[str]
    z_loss: NotRequired[float]
    extra_stats: NotRequired[Sequence[str]]


class LossKeywords(ReductionKeywords):
    """Every field of ``LossOptions``, for ``**options: Unpack[LossKeywords]``."""

    class_weights: NotRequired[list[float] | Tensor | None]
    label_smoothing: NotRequired[float]
    gradient_tolerance: NotRequired[float]


class _HeadTensorKeywords(TypedDict, total=False):
    bias: Tensor | None
    vocab_group: "torch.distributed.ProcessGroup | None"


class CrossEntropyKeywords(LossKeywords, _HeadTensorKeywords, total=False):
    """The keywords of ``linear_cross_entropy``, for its overloads."""

    token_weights: Tensor | None


class LogprobKeywords(HeadKeywords, _HeadTensorKeywords, total=False):
    """The keywords of ``token_logprobs``, for its overloads."""

    temperature: float
    banned: Tensor | None


class ObjectiveKeywords(ReductionKeywords, LogprobKeywords, total=False):
    """The keywords of ``token_loss`` and ``soft_cross_entropy``, for their overloads."""

    token_weights: Tensor | None


class DistillationKeywords(CrossEntropyKeywords, LogprobKeywords, total=False):
    """The keywords of ``distillation_loss``, for its overloads."""

    divergence: str
    jsd_weight: float
    hard_label_weight: float
    teacher_bias: Tensor | None
    teacher_logit_scale: float
    teacher_softcap: float | None
    teacher_vocab_size: int | None


_OPTION_NAMES = tuple(LossOptions.__annotations__)
_NAMES: dict[type, tuple[str, ...]] = {
    kind: tuple(kind.__annotations__) for kind in (HeadKeywords, ReductionKeywords, LossKeywords)
}


def options_for(receiver: str, accepted: type, keywords: Mapping[str, Any]) -> LossOptions:
    """The options from the keywords of a function that takes those of the TypedDict ``accepted``."""
    check_option_names(receiver, keywords)
    for name in keywords:
        if name not in _NAMES[accepted]:
            raise TypeError(f"{receiver} takes no {name}. Of the loss options it takes {', '.join(_NAMES[accepted])}.")
    return LossOptions(**keywords)


def check_option_names(receiver: str, names: Iterable[str]) -> None:
    """Python's own error would name ``LossOptions``, which the caller may never have heard of."""
    for name in names:
        if name not in _OPTION_NAMES:
            raise TypeError(
                f"{receiver} got an unexpected keyword argument {name!r}. Besides the arguments in its signature, it "
                f"takes the loss options: {', '.join(_OPTION_NAMES)}."
            )


def budget_bytes(budget: int | str | None) -> int:
    """The budget in bytes, or 0 if there is none."""
    if budget is None:
        return 0
    amount: Any = budget
    if isinstance(budget, str):
        text = budget.strip().lower()
        for suffix, unit in _BYTE_UNITS:
            digits = text[: len(text) - len(suffix)].strip()
            if text.endswith(suffix) and digits.replace(".", "", 1).isdecimal():
                amount = float(digits) * unit
                break
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real) or not 1 <= float(amount) < math.inf:
        raise ValueError(f"memory_budget must be a positive number of bytes or text such as '256MiB', got {budget!r}.")
    return int(float(amount))
