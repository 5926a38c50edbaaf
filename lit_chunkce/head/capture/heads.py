"""Make a model's heads return lazy logits, for one call in one thread."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_hooks, held_tensors, version_of
from lit_chunkce._untraced import untraced, untraced_context
from lit_chunkce.head.capture.expression import HeadCall, Source, autocast_dtype
from lit_chunkce.head.capture.logits import LazyLogits, Reader
from lit_chunkce.head.capture.products import HeadWeight, lazy
from lit_chunkce.head.errors import HeadNotUsed, unsupported
from lit_chunkce.head.find import head_at, output_width, part_at
from lit_chunkce.model.override import OnRead, is_call_overridden, overriding, plain_type
from lit_chunkce.model.wrappers import unwrap

_HEAD_INPUT: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("head_input", default=None)


class HeadState:
    """What a head's forward may depend on besides its input. The head runs later than the model calls it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.value = self._read()

    def has_changed(self) -> bool:
        return self.value != self._read()

    def accept(self) -> None:
        """The head has run, and what it changed in itself is no fault."""
        self.value = self._read()

    def _read(self) -> tuple[Any, ...]:
        # Hooks and wrappers swap a head's tensors by design, as sharding and offloading do.
        swaps = any(
            has_hooks(part) or unwrap(part) is not part or "forward" in vars(part) for part in self.module.modules()
        )
        tensors = [] if swaps else [(id(tensor), version_of(tensor)) for tensor in held_tensors(self.module)]
        return head_settings(self.module, (bool, str, float, int, type(None))), tensors


def head_settings(module: nn.Module, kinds: tuple[type, ...]) -> str:
    """The classes of a head, and its attributes of these kinds, such as its mode and its active adapters."""

    def is_setting(value: Any) -> bool:
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        return all(type(item) in kinds for item in items)

    settings = [
        (plain_type(part), [item for item in vars(part).items() if is_setting(item[1])]) for part in module.modules()
    ]
    return repr(settings)


class DeferredHead:
    """Takes the place of a head module's call."""

    def __init__(self, module: nn.Module, name: str, on_use: Callable[[Source], Any]) -> None:
        self.module, self.name, self.on_use = module, name, on_use
        self.state: HeadState | None = None

    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden, *extra = *args, *kwargs.values()
        if extra or not isinstance(hidden, Tensor) or isinstance(hidden, LazyLogits):
            raise unsupported(
                self.name,
                "its head takes more than one tensor of hidden states. Name its last linear layer with head=.",
            )
        if isinstance(self.module, torch.jit.ScriptModule):
            raise unsupported(self.name, "its head is TorchScript. Give it the module that was scripted.")
        if (vocab := output_width(self.module)) is None:
            raise unsupported(self.name, "its head does not say how many logits it gives. Set its out_features.")
        if self.state is None or self.state.has_changed():
            self.state = HeadState(self.module)
        return self.on_use(HeadCall(hidden, vocab, autocast_dtype(hidden), self.module, self.state))


@untraced_context
def replacing_head_input(change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """In this thread and block, a chunked head gets ``change`` of the hidden states that the model gives it."""
    token = _HEAD_INPUT.set(change)
    try:
        yield
    finally:
        _HEAD_INPUT.reset(token)


@untraced_context
def lazy_heads(model: nn.Module, paths: tuple[str, ...], reader: Reader) -> Iterator[list[str]]:
    """Yields a list, which fills with the path of each head that is used."""
    used: list[str] = []
    heads = {id(part): (path, part) for path in reversed(paths) for part in [part_at(model, path)]}

    running = True

    def on_use(path: str, source: Source) -> LazyLogits | None:
        if not running:  # the model has kept a matrix that it made from its weight
            return None
        used.append(path)
        change = _HEAD_INPUT.get()
        return lazy(source if change is None else replace(source, hidden=change(source.hidden)), reader)

    with contextlib.ExitStack() as stack:
        for path, part in heads.values():
            use = functools.partial(on_use, path)
            if isinstance(part, Tensor):
                for owner, name in _holders(model, path, part):
                    stack.enter_context(
                        overriding(owner, **{name: OnRead(functools.partial(HeadWeight, vocab=len(part), on_use=use))})
                    )
            elif is_call_overridden(part):
                raise unsupported(reader.name, "a model around it is chunked too. Call chunk_head on one of the two.")
            else:
                stack.enter_context(overriding(part, call=DeferredHead(part, reader.name, use)))
        try:
            yield used
        finally:
            running = False
    if not used:
        raise HeadNotUsed(
            f"Cannot chunk the head of {reader.name}: its forward never calls {' or '.join(map(repr, paths))}, and "
            "makes no logits from it. If another layer or weight is the head, name it with head=."
        )


def _holders(model: nn.Module, path: str, weight: Tensor) -> set[tuple[nn.Module, str]]:
    """Each module that has this weight, and its name there."""
    tied = [
        (part, name)
        for part in model.modules()
        for name, found in part.named_parameters(recurse=False)
        if found is weight
    ]
    return {(unwrap(head_at(model, path)), path.rpartition(".")[2]), *tied}
