"""Run a module's call again in backward, as it ran in forward.

The second pass finds the module as the first one found it: its mode, its adapters and their scalings, its hooks and
the values of its buffers. The containers and objects among its arguments are put back too, since layers pass state in
them. It has the same autocast and draws the same random numbers. What it changes is dropped. Nothing here waits for
the device.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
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
_release = ContextVar[contextlib.ExitStack | None]("release", default=None)


def replayed(variable: ContextVar[Value]) -> ContextVar[Value]:
    """Have every replay see this variable as its first pass did. It needs a default, and must hold no graph."""
    _variables.append(variable)
    return variable


# While rows share their prefixes, the tokens of the batch that the model's one shorter row stands for.
batch_tokens = replayed(ContextVar("batch_tokens", default=0))


class Replay:
    """One call of ``module``, on the device of ``like``: once inside ``first_pass``, then inside ``again``.

    ``arguments`` are those that autograd does not save for the second pass.
    """

    def __init__(self, module: nn.Module, like: Tensor, arguments: Sequence[Any] = ()) -> None:
        self.module, self.device, self.arguments = module, drawing_device(like), arguments
        self.autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in {"cpu", like.device.type}
            if torch.amp.is_autocast_available(kind)
        ]

    @contextlib.contextmanager
    def first_pass(self) -> Iterator[None]:
        modules = [self.module, *(value for value in self.arguments if isinstance(value, nn.Module))]
        self.parts = list(dict.fromkeys(part for module in modules for part in module.modules()))
        # Blocks share their masks and rotary tables, so a copy for each would cost too much.
        self.given = Attributes([], self.arguments, self.module)
        self.given_versions = [(tensor, version_of(tensor)) for tensor in self.given.tensors.values()]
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
        if any(version_of(tensor) != version for tensor, version in self.given_versions):
            raise RuntimeError(
                f"An argument of {type(self.module).__name__} was modified by an inplace operation, and backward has "
                "to run its forward again. Assign a new tensor instead, or pass a clone."
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeping_random_state(self.device))
            stack.callback(Attributes(self.parts, self.arguments).restore)
            self.given.restore()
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


def checkpoint(
    module: nn.Module, function: Callable[[Tensor], Value], hidden: Tensor, arguments: Sequence[Any] = ()
) -> Value:
    """``function(hidden)``, which uses ``module`` and ``arguments``. It saves ``hidden``, and backward replays it."""
    pending, has_run = [(function, Replay(module, hidden, arguments))], False
    if (release := _release.get()) is not None:
        release.callback(pending.clear)

    def run(hidden: Tensor) -> Value:
        nonlocal has_run
        if not pending:
            raise RuntimeError("Backward reached a graph that was made while lit_chunkce tried the model out.")
        function, replay = pending[0]
        context, has_run = replay.again() if has_run else replay.first_pass(), True
        with context:
            return function(hidden)

    return torch.utils.checkpoint.checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]


@contextlib.contextmanager
def releasing_checkpoints() -> Iterator[None]:
    """Checkpoints that are made inside let go of their arguments at the end.

    An argument that a block wrote to holds the graph that holds it. Only backward ends that cycle, which Python's
    garbage collector cannot see.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_release.reset, _release.set(stack))
        yield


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
