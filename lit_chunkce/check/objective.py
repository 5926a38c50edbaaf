"""What a module's training step asks for, and the two ways to compute it: as configured, and plain."""

import contextlib
import functools
import inspect
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from torch import Tensor

from lit_chunkce.check.reference import PlainLoss
from lit_chunkce.head.api import find_chunked
from lit_chunkce.head.find import part_at
from lit_chunkce.model.override import overriding
from lit_chunkce.model.trial import trial
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.scoring.hidden_states import own_head

_METHODS = ("chunked_loss", "token_logprobs", "token_loss", "soft_cross_entropy", "top_logprobs", "logit_chunks")


class _Called(BaseException):
    """Ends the step at its first call. No ``except Exception`` in the step catches it."""


@dataclass
class Objective:
    """``method`` of the module, with ``arguments``. ``unchecked`` has what the step asks for beyond that."""

    options: LossOptions
    label_argument: str | None
    method: str = "chunked_loss"
    arguments: dict[str, Any] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)

    def configured(self, module: Any, batch: dict[str, Any]) -> Tensor:
        result = getattr(module, self.method)(batch, **self.arguments)
        return (result.loss if self.method == "chunked_loss" else -result).sum()  # type: ignore[no-any-return]

    def plain(self, module: Any) -> PlainLoss:
        model = module._language_model()
        head = part_at(module, own_head(module, module._head[0])) if model is None else None
        plain = PlainLoss(module, model, head, self.options, self.label_argument)
        return plain if self.method == "chunked_loss" else replace(plain, with_extra=False, **self.arguments)


def step_objective(module: Any, batch: Any) -> tuple[Objective, Any]:
    """Runs the training step up to its first call of the head. Also gives the batch that the step passes to it."""
    method, given, unchecked = "chunked_loss", dict[str, Any](), []

    def stop(name: str, batch: Any, *_: Any, **arguments: Any) -> NoReturn:
        raise _Called(name, batch, arguments)

    # A step that optimises by itself could change the weights, and one that needs its Trainer cannot run.
    is_own = not type(module).training_step.__module__.startswith(("lightning.", "lit_chunkce."))
    if is_own and module.automatic_optimization:
        stops = {name: functools.partial(stop, name) for name in _METHODS}
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        try:
            with contextlib.suppress(Exception), trial(module), overriding(module, **stops):
                module.training_step(batch, *[0] * takes_index)
        except _Called as called:
            method, batch, given = called.args

    model = module._language_model()
    installed = None if model is None else find_chunked(model)
    label_argument = module._label_argument or (installed.label_argument if installed else None)
    if method == "token_logprobs":
        options = replace(module._options(method, {}), reduction="sum", z_loss=0, label_smoothing=0, class_weights=None)
        arguments: dict[str, Any] = {name: given[name] for name in ("temperature", "banned") if name in given}
        return Objective(options, label_argument, method, arguments), batch
    if method != "chunked_loss" or given.get("teacher") is not None:
        name = "distillation" if method == "chunked_loss" else method
        unchecked.append(f"the step's {name}. The labels' cross-entropy was compared in its place.")
    arguments = {name: value for name, value in given.items() if name in vars(LossOptions()) and not unchecked}
    options = module._options("chunked_loss", arguments)
    if options.gradient_tolerance:
        unchecked.append("gradient_tolerance, which adds noise on purpose. The exact gradients were compared.")
        arguments["gradient_tolerance"] = 0.0
    return Objective(options, label_argument, "chunked_loss", arguments, unchecked), batch
