"""The default optimizer and its learning-rate schedule, and the module's settings for an optimizer of the user's."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.adamw import adamw

from lit_chunkce._validation import check_choice, check_integer, check_number

DEFAULTS: dict[str, Any] = {"lr": 3e-4, "weight_decay": 0.01, "betas": (0.9, 0.95)}
_VARIANTS = ("amsgrad", "maximize", "capturable", "differentiable", "fused")


class CompensatedAdamW(AdamW):
    """torch's AdamW, with Kahan summation for bfloat16 weights, so that steps too small to move them still add up.

    AdamW's update goes into a ``compensation`` beside each such weight. The weight takes from there what it can hold,
    and the rest waits for the next step. That costs 2 bytes for each weight of a matrix. Other weights get torch's own
    step, and a state of torch's AdamW loads as it is. ``ChunkedLMModule`` uses this by itself.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        betas: The decay rates of the two moments. With a second one above 0.98, that moment is kept in float32.
        eps: Added to the denominator.
        weight_decay: Decoupled, as in AdamW.

    Example:
        >>> weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
        >>> optimizer = CompensatedAdamW([weight], lr=2**-10, weight_decay=0)
        >>> for _ in range(64):
        ...     weight.grad = torch.ones_like(weight)
        ...     optimizer.step()
        >>> weight.item()  # torch's AdamW leaves it at 1
        0.9375
    """

    compensates = True  # off only while the layout of a state without compensations is wanted

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            mixed = {weight for weight in weights if _has_mixed_types(self._state_of(weight, group))}
            self._update(group, [weight for weight in weights if weight not in mixed], group["foreach"])
            self._update(group, [weight for weight in weights if weight in mixed], foreach=False)
        return loss

    def _update(self, group: dict[str, Any], weights: list[Any], foreach: bool | None) -> None:
        targets = [self.state[weight].get("compensation", weight) for weight in weights]
        self._descend(group, weights, targets, foreach)
        for weight, target in zip(weights, targets, strict=True):
            if target is not weight:
                _move(weight, target, float(group["lr"]) * group["weight_decay"])

    def _descend(self, group: dict[str, Any], weights: list[Any], targets: list[Tensor], foreach: bool | None) -> None:
        """Apply the weights' step to ``targets``."""
        states = [self.state[weight] for weight in weights]
        adamw(
            targets,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            foreach=foreach if weights else False, has_complex=any(weight.is_complex() for weight in weights),
            amsgrad=False, maximize=False, beta1=group["betas"][0], beta2=group["betas"][1], lr=group["lr"],
            weight_decay=group["weight_decay"], eps=group["eps"],
        )  # fmt: skip

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch casts the state to its weight's type, which would round what is in float32."""
        super().load_state_dict(state_dict)
        saved, own = (
            chain(*(g["params"] for g in groups)) for groups in (state_dict["param_groups"], self.param_groups)
        )
        for key, weight in zip(saved, own, strict=True):
            for name, part in state_dict["state"].get(key, {}).items() if weight.dtype == torch.bfloat16 else ():
                if name in ("exp_avg_sq", "compensation"):
                    self.state[weight][name] = part.to(weight.device)

    def _new_state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        step = torch.zeros((), dtype=torch.float32, device="cpu")
        return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}

    def _state_of(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[weight]
        if not state:
            state |= self._new_state(weight, group)
        if weight.dtype == torch.bfloat16 and self.compensates:
            if "compensation" not in state:
                # A norm's weights are near 1, where even a bfloat16 compensation is too coarse for a step of 1e-5.
                state["compensation"] = torch.zeros_like(weight, dtype=torch.float32 if weight.ndim < 2 else None)
            if "exp_avg_sq" in state:
                # bfloat16 has steps of up to 0.8%, so a slower decay would be rounded away.
                dtype = torch.float32 if group["betas"][1] > 0.98 else weight.dtype
                state["exp_avg_sq"] = state["exp_avg_sq"].to(dtype)
        return state


def _has_mixed_types(state: dict[str, Tensor]) -> bool:
    """torch's step over many tensors at once needs one type."""
    return len({part.dtype for name, part in state.items() if name != "step"}) > 1


def _move(weight: Tensor, compensation: Tensor, decay: float) -> None:
    """Move as much of the compensation into the weight as its precision can hold."""
    if decay:
        compensation.add_(weight, alpha=-decay)
    before = weight.clone()
    weight.add_(compensation)
    compensation.add_(before.sub_(weight))


def compensated(optimizer: Optimizer) -> Optimizer:
    """The same algorithm with Kahan summation, if this is a new, plain AdamW of torch's on bfloat16 weights."""
    groups = optimizer.param_groups
    if type(optimizer) is not AdamW or optimizer.state or any(group[name] for group in groups for name in _VARIANTS):
        return optimizer
    if not any(weight.dtype == torch.bfloat16 for group in groups for weight in group["params"]):
        return optimizer
    return CompensatedAdamW(groups, **{name: optimizer.defaults[name] for name in ("eps", *DEFAULTS)})


def apply_settings(optimizer: Optimizer, factory: object, settings: dict[str, Any]) -> None:
    """Give the user's optimizer the settings that the module was given. Refuse one that it lacks, or has otherwise."""
    arguments = inspect.signature(type(optimizer)).parameters
    given = getattr(factory, "keywords", {})
    if given.keys() >= arguments.keys() - {"params"}:  # a config spells every default out
        given = {}
    for name, value in settings.items():
        own = [_as_tuple(group.get(name)) for group in optimizer.param_groups]
        default = _as_tuple(arguments[name].default) if name in arguments else None
        if own[0] is not None and name not in given and set(own) == {default}:
            for group in [optimizer.defaults, *optimizer.param_groups]:
                set_option(group, name, value)
        elif value not in own and value != DEFAULTS[name]:  # saved configs and checkpoints spell the default out
            option = "learning_rate" if name == "lr" else name
            found = f"has no {name}" if own[0] is None else f"was made with {name}={own[0]}"
            raise ValueError(
                f"The module has {option}={value}, but its optimizer, {type(optimizer).__name__}, {found}. Give it in "
                f"one place only. In a config, {option}: {'null' if name == 'lr' else DEFAULTS[name]} takes it back."
            )


def set_option(group: dict[str, Any], name: str, value: Any) -> None:
    if isinstance(group.get(name), Tensor):  # a compiled step holds on to it
        group[name].fill_(value)
    else:
        group[name] = value


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def is_linear(module: nn.Module) -> bool:
    """GPT-2's ``Conv1D`` is a linear layer with a transposed weight."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def decay_groups(module: nn.Module) -> list[dict[str, Any]]:
    """The trained parameters, with no weight decay on biases and norms."""
    from_matrices: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            owner = module.get_submodule(name.rpartition(".")[0])
            # FSDP1 flattens parameters, so their shape says nothing there.
            is_matrix = is_linear(owner) or isinstance(owner, nn.Embedding)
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
    """The learning rate's factor at each optimizer step: a linear warm-up, then a decay to ``min_ratio``.

    "wsd" (warm-up, stable, decay) stays at the peak until the last ``decay_steps``, and then falls in a line.
    """

    kind: str
    warmup_steps: int | None
    min_ratio: float
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        check_choice("schedule", self.kind, ("cosine", "linear", "constant", "wsd"))
        check_number("min_lr_ratio", self.min_ratio, low=0, high=1)
        if self.warmup_steps is not None:
            check_integer("warmup_steps", self.warmup_steps, low=0)
        if self.decay_steps is not None:
            check_integer("decay_steps", self.decay_steps, low=1)
            if self.kind != "wsd":
                raise ValueError(f"decay_steps is for schedule='wsd'. The schedule is {self.kind!r}.")

    def factor(self, step: int, total_steps: float) -> float:
        known = 0 < total_steps < math.inf
        warmup = self.warmup_steps
        if warmup is None:
            warmup = min(100, int(total_steps) // 20) if known else 100
        if step < warmup:
            return (step + 1) / warmup
        if self.kind == "constant" or not known:
            return 1.0
        start: float = warmup
        if self.kind == "wsd":
            start = max(warmup, total_steps - (self.decay_steps or math.ceil(total_steps / 5)))
        done = min(1.0, max(0, step - start) / max(1, total_steps - start))
        left = (1 + math.cos(math.pi * done)) / 2 if self.kind == "cosine" else 1 - done
        return self.min_ratio + (1 - self.min_ratio) * left
