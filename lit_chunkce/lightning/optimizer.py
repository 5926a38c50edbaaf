"""The default optimizer and its learning-rate schedule."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from lit_chunkce._validation import check_choice, check_integer, check_number


def decay_groups(module: nn.Module) -> list[dict[str, Any]]:
    """The trained parameters, with no weight decay on biases and norms."""
    from_matrices: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            owner = module.get_submodule(name.rpartition(".")[0])
            # FSDP1 flattens parameters, so their shape says nothing there.
            is_matrix = isinstance(owner, (nn.Linear, nn.Embedding)) or type(owner).__name__ == "Conv1D"
            from_matrices[parameter.ndim >= 2 or (is_matrix and name.endswith("weight"))].append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": from_matrices[True]},
        {"params": from_matrices[False], "weight_decay": 0.0},
    ]
    if not any(group["params"] for group in groups):
        raise ValueError(f"{type(module).__name__} has no parameter that requires a gradient.")
    return [group for group in groups if group["params"]]


@dataclass
class Schedule:
    """The learning rate's factor at each optimizer step: a linear warm-up, then a decay to ``min_ratio``."""

    kind: str
    warmup_steps: int | None
    min_ratio: float

    def __post_init__(self) -> None:
        check_choice("schedule", self.kind, ("cosine", "linear", "constant"))
        check_number("min_lr_ratio", self.min_ratio, low=0, high=1)
        if self.warmup_steps is not None:
            check_integer("warmup_steps", self.warmup_steps, low=0)

    def factor(self, step: int, total_steps: float) -> float:
        known = 0 < total_steps < math.inf
        warmup = self.warmup_steps
        if warmup is None:
            warmup = min(100, int(total_steps) // 20) if known else 100
        if step < warmup:
            return (step + 1) / warmup
        if self.kind == "constant" or not known:
            return 1.0
        done = min(1.0, (step - warmup) / max(1, total_steps - warmup))
        left = 1 - done if self.kind == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_ratio + (1 - self.min_ratio) * left
