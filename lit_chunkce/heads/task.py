"""What a head is asked to compute."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lit_chunkce.heads.steps import Folded
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.request import Head, Request


@dataclass
class OpenHead:
    """A head while its weight is whole, with the hidden states that it was given."""

    hidden: Tensor
    words: int
    project: Callable[[Tensor], Tensor]  # any hidden states to their final logits
    linear: Head | None  # set if the fast pass can stand in for ``project``
    folded: Folded


@dataclass
class Task:
    options: LossOptions
    token_weights: Tensor | None = None
    banned: Tensor | None = None
    temperature: float | None = None  # set to ask for log-probabilities
    entropy: bool = False
    teacher: OpenHead | None = None
    distillation: dict[str, Any] = field(default_factory=dict)
    capture: bool = False  # compute nothing, and hand the open head out: it is a teacher's
    capture_copies: bool = False  # FSDP frees the weight when the forward ends


def as_teacher(teacher: OpenHead, head: Head, task: Task) -> Head:
    """``head`` holds some of the teacher's rows: its hidden states if it is linear, and otherwise its logits."""
    folded = teacher.folded
    return head._replace(logit_scale=folded.scale, softcap=folded.softcap, vocab_size=folded.vocab_size)


def as_request(task: Task, options: LossOptions) -> Request:
    if task.temperature is not None:
        return Request("logprobs", options, temperature=task.temperature, banned=task.banned, entropy=task.entropy)
    return Request("distillation" if task.teacher else "loss", options, banned=task.banned, **task.distillation)
