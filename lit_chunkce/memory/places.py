"""Which module is running, in forward and in backward.

1. Forward hooks keep a stack of the modules that are running.
2. Whenever a module starts or ends, the autograd nodes made since are found from its inputs or outputs. Each gets a
   hook that names, in backward, the module that made it. Recomputed forwards pass through the same hooks.
3. The forward hooks come off while ``torch.compile`` traces, so compiled code never holds them, and is one unit.

PyTorch's ``ModuleTracker`` does not serve: its global hooks recompile, and it takes a module's backward to last
until its inputs' gradients are complete, which a residual connection delays.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lit_chunkce._compat.compile_events import around_each_compile, without_guarded_hooks
from lit_chunkce.head.api import head_info


class Place(NamedTuple):
    module: str = ""  # the innermost one that is running; "" in the outermost one's own code, such as a loss
    after: str = ""  # the last layer that has returned since that module started
    gradient_bytes: int = 0  # of the parameters whose gradients backward has made so far

    def __str__(self) -> str:
        if self.module:
            return f"in {self.module}, after {self.after}" if self.after else f"in {self.module}"
        return f"after {self.after}" if self.after else "outside any submodule"

    def in_head(self, head: str | None) -> "Place":
        """A chunked head returns at once, and does its work when the loss is taken. That time is the head's."""
        before, found, _ = f".{self.after}.".rpartition(f".{head}.")
        return self._replace(module=(before + found).strip("."), after="") if head and found else self


def module_names(models: list[nn.Module]) -> dict[nn.Module, str]:
    """Dotted names as in ``named_modules``. Those of any model but the first start with its class."""
    names: dict[nn.Module, str] = {}
    for index, model in enumerate(models):
        for name, module in model.named_modules(prefix=type(model).__name__ if index else ""):
            names.setdefault(module, name)
    return names


def chunked_head_of(models: list[nn.Module]) -> str | None:
    """The name of the chunked head, if there is one."""
    for candidate in (part for model in models for part in (model, *model.children())):
        with contextlib.suppress(ValueError):
            return head_info(candidate).name
    return None


def module_in_traceback(traceback: TracebackType | None, models: list[nn.Module]) -> str | None:
    """The innermost submodule whose Python code an exception passed through."""
    names, found = {id(module): name for module, name in module_names(models).items()}, None
    while traceback is not None:
        found = names.get(id(traceback.tb_frame.f_locals.get("self"))) or found
        traceback = traceback.tb_next
    return found


class PlaceTracker:
    """Calls ``report`` whenever the place changes, until ``stop``."""

    def __init__(self, models: list[nn.Module], report: Callable[[Place], None]) -> None:
        self.place, self.changes, self._report = Place(), 0, report
        self._names = {m: name for m, name in module_names(models).items() if not isinstance(m, torch.jit.ScriptModule)}
        self._running: list[tuple[nn.Module, Place]] = []  # each with the place that called it
        self._seen = object()  # marks the nodes that have a hook
        self._gradient_bytes = 0
        self._module_hooks: list[RemovableHandle] = []
        self._node_hooks: list[RemovableHandle] = []
        self._exits = contextlib.ExitStack()
        self._hook_modules()
        self._exits.callback(self._unhook_modules)
        try:
            self._exits.enter_context(around_each_compile(self._unhook_modules, self._hook_modules))
        except RuntimeError:
            self.stop()
            raise
        report(self.place)

    def before_backward(self, loss: Tensor) -> None:
        self._hook_nodes(loss)
        self._gradient_bytes = self.changes = 0

    def leave_modules(self) -> None:
        """Forward and backward are over for now."""
        self._move(Place())

    def stop(self) -> None:
        self._exits.close()
        while self._node_hooks:
            self._node_hooks.pop().remove()

    def _hook_modules(self, *_: object) -> None:
        enter, leave = _Hook(self._enter), _Hook(self._leave)
        for module in without_guarded_hooks(list(self._names)):
            self._module_hooks += [
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
                module.register_forward_hook(leave, always_call=True),  # checkpointing ends a forward by raising
            ]

    def _unhook_modules(self, *_: object) -> None:
        while self._module_hooks:
            self._module_hooks.pop().remove()

    def _enter(self, module: nn.Module, *inputs: Any) -> None:
        if module in self._names:
            self._hook_nodes(inputs)
            self._running.append((module, self.place))
            self._move(Place(self._names[module]))

    def _leave(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        if any(running is module for running, _ in self._running):
            while self._running[-1][0] is not module:  # a compilation has taken this one's hooks away for good
                self._running.pop()
            self._hook_nodes(outputs)
            caller = self._running.pop()[1]
            self._move(Place(caller.module, self.place.after or self._names[module]))

    def _move(self, place: Place) -> None:
        if place[:2] != self.place[:2]:
            self.place, self.changes = Place(place.module, place.after, self._gradient_bytes), self.changes + 1
            self._report(self.place)

    def _hook_nodes(self, values: Any) -> None:
        """The nodes behind ``values`` that have no hook yet were made in the present place."""
        pending: list[Any] = [tensor.grad_fn for tensor in _plain_tensors(values)]
        while pending:
            node = pending.pop()
            if node is None or self._is_seen(node):
                continue
            made = 0
            for source, _ in node.next_functions:
                if type(source).__name__ != "AccumulateGrad":
                    pending.append(source)
                elif not self._is_seen(source):  # a weight's first use is the last to add to its gradient
                    made += source.variable.numel() * source.variable.element_size()
            self._node_hooks.append(node.register_prehook(_Hook(self._in_backward, self.place, made)))

    def _is_seen(self, node: Any) -> bool:
        seen, node.metadata["lit_chunkce"] = node.metadata.get("lit_chunkce"), self._seen
        return seen is self._seen

    def _in_backward(self, place: Place, made: int, gradients: Any) -> None:
        self._move(place)
        self._gradient_bytes += made


class _Hook:
    """A hook that the compiler leaves alone, and that does nothing in a copy or a pickle of its module."""

    def __init__(self, function: Callable[..., None] | None = None, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def __call__(self, *given: Any) -> None:
        if self.function is not None:
            self.function(*self.arguments, *given)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


def _plain_tensors(values: Any) -> Iterator[Tensor]:
    """Leaves out tensor types that react to being looked at, as lazy logits do."""
    if isinstance(values, Tensor):
        if type(values) is Tensor or isinstance(type(values).__torch_function__, BuiltinFunctionType):
            yield values
    elif isinstance(values, (tuple, list, Mapping)):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from _plain_tensors(value)
