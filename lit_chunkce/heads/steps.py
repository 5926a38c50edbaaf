"""What a model does to its logits between the head and the loss, and whether the fast pass can do the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LOGITS = object()  # marks the logits among a step's arguments


@dataclass(frozen=True)
class Step:
    """One operation that treats every token alike."""

    name: str
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, logits: Tensor) -> Tensor:
        return self.function(*(logits if arg is LOGITS else arg for arg in self.args), **self.kwargs)


def replay(steps: tuple[Step, ...], logits: Tensor) -> Tensor:
    for step in steps:
        logits = step(logits)
    return logits


def keep_words(logits: Tensor, words: int) -> Tensor:
    return logits[..., :words]


@dataclass
class Folded:
    """The steps as z = softcap · tanh(scale · (logits + bias) / softcap), over the first ``vocab_size`` words."""

    scale: float = 1.0
    softcap: float | None = None
    bias: Tensor | None = None
    vocab_size: int | None = None


def fold(steps: tuple[Step, ...], words: int) -> Folded | None:
    """None if the steps are more than scale, bias and softcap."""
    folded = Folded()
    for step in steps:
        others = [arg for arg in step.args if arg is not LOGITS]
        logits_first = step.args[0] is LOGITS
        if step.name == "cast":
            continue
        if step.kwargs or len(others) > 1 or len(step.args) - len(others) > 1:
            return None
        number = _number(others[0]) if others else None
        if step.name == "keep_words":
            folded.vocab_size = others[0]
        elif step.name == "tanh" and folded.softcap is None:
            folded.softcap = 1.0
        elif number and (step.name == "mul" or (step.name == "div" and logits_first)):
            factor = number if step.name == "mul" else 1 / number
            folded.scale *= factor
            folded.softcap = folded.softcap and folded.softcap * abs(factor)
        elif step.name in ("add", "sub") and logits_first and folded.softcap is None and isinstance(others[0], Tensor):
            term = others[0].reshape(-1).expand(folded.vocab_size or words) / folded.scale
            term = torch.nn.functional.pad(term if step.name == "add" else -term, (0, words - term.shape[0]))
            folded.bias = term if folded.bias is None else folded.bias + term
        else:
            return None
    return folded


def rescales(steps: tuple[Step, ...]) -> bool:
    """Whether the model applies a scale or a softcap of its own."""
    return any(
        step.name == "tanh" or (step.name in ("mul", "div") and all(_number(arg) != 1 for arg in step.args))
        for step in steps
    )


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        return float(value) if value.numel() == 1 and not value.requires_grad else None
    return float(value) if isinstance(value, (int, float)) else None
