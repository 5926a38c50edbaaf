"""Run a module's call again in backward, as it ran in forward.

The second pass finds the module as the first one found it: its mode, its adapters and their scalings, its hooks and
the values of its buffers. It has the same autocast and draws the same random numbers. What it changes is dropped.
Nothing here waits for the device.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_values, version_of
from lit_chunkce.model.override import overrides_of, overriding
from lit_chunkce.model.random_state import (
    capture_random_state,
    drawing_device,
    keeping_random_state,
    restore_random_state,
)
from lit_chunkce.model.snapshot import SMALL, Attributes

Value = TypeVar("Value")
_variables: list[ContextVar[Any]] = []


def replayed(variable: ContextVar[Value]) -> ContextVar[Value]:
    """Have every replay see this variable as its first pass did. It needs a default, and must hold no graph."""
    _variables.append(variable)
    return variable


# While rows share their prefixes, the tokens of the batch that the model's one shorter row stands for.
batch_tokens = replayed(ContextVar("batch_tokens", default=0))


class Replay:
    """One call of ``module``, on the device of ``like``: once inside ``first_pass``, then inside ``again``."""

    def __init__(self, module: nn.Module, like: Tensor) -> None:
        self.module, self.device = module, drawing_device(like)
        self.autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in {"cpu", like.device.type}
            if torch.amp.is_autocast_available(kind)
        ]

    @contextlib.contextmanager
    def first_pass(self) -> Iterator[None]:
        self.parts = list(self.module.modules())
        self.attributes = attributes = Attributes(self.parts)
        self.overrides = [(part, found) for part in self.parts if (found := overrides_of(part))]
        self.variables = [(variable, variable.get()) for variable in _variables]
        self.random_state = capture_random_state(self.device)
        before = [(x, version_of(x), _copy(x)) for x in attributes.tensors.values() if _may_be_written(x)]
        # What an earlier call left on the module has a graph. Holding that would chain all steps' graphs together.
        kept = {key: _detached(x) for key, x in attributes.tensors.items() if x.grad_fn is not None}
        try:
            yield
        finally:
            # BatchNorm's writes do not show in the version, so every small copy is kept.
            kept |= {id(x): copy for x, version, copy in before if x.numel() < SMALL or version_of(x) != version}
            self.versions = [(x, version) for x, version, _ in before if id(x) not in kept]
            attributes.swap_tensors(kept)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        if any(version_of(tensor) != version for tensor, version in self.versions):
            raise RuntimeError(
                f"A large buffer of {type(self.module).__name__} was modified by an inplace operation after its "
                "forward, which backward has to run again. Change the buffer after backward, or assign a new tensor."
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeping_random_state(self.device))
            stack.callback(Attributes(self.parts).restore)
            # This pass writes to copies, so the model's buffers change once, and a later replay starts as this one.
            originals = [tensor for tensor in self.attributes.tensors.values() if _may_be_written(tensor)]
            copies = [(tensor, _copy(tensor)) for tensor in originals]
            self.attributes.swap_tensors({id(tensor): copy for tensor, copy in copies})
            self.attributes.restore()
            self.attributes.swap_tensors({id(copy): tensor for tensor, copy in copies})
            restore_random_state(self.random_state, self.device)
            for part, overrides in self.overrides:
                stack.enter_context(overriding(part, **overrides))
            for variable, value in self.variables:
                stack.callback(variable.reset, variable.set(value))
            for settings in self.autocast:
                stack.enter_context(torch.autocast(*settings))
            yield


def checkpoint(module: nn.Module, function: Callable[..., Value], like: Tensor, *args: Any) -> Value:
    """``function(like, *args)``, which uses ``module``. Only its arguments are saved, and backward replays it."""
    replay, has_run = Replay(module, like), False

    def run(*given: Any) -> Value:
        nonlocal has_run
        context, has_run = replay.again() if has_run else replay.first_pass(), True
        with context:
            return function(*given)

    return torch.utils.checkpoint.checkpoint(run, like, *args, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]


def _may_be_written(tensor: Tensor) -> bool:
    """Large tensors of integers or bytes are masks and quantised weights."""
    is_state = tensor.numel() < SMALL or (tensor.is_floating_point() and tensor.element_size() > 1)
    return is_state and not tensor.requires_grad and has_values(tensor)


def _copy(tensor: Tensor) -> Tensor:
    copy = tensor.clone()
    vars(copy).update(vars(tensor))  # libraries keep notes on their buffers
    return copy


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
