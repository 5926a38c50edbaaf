"""Patch a module for one caller, without changing it for anyone else. ``patch.py`` has the lasting way.

While a block of ``overriding`` runs, the module's class is a subclass that asks a context variable first. Other
threads find nothing there, and get the module as it is. Its parameters, children and ``__dict__`` are never touched,
and a copy or a pickle made meanwhile has the original class.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import nn

from lit_chunkce._untraced import untraced, untraced_context, untraced_frame

PLAIN_TYPE = "_plain_type"  # the attribute by which the subclass names the original class
_OVERRIDES: ContextVar[Mapping[tuple[int, str], Any]] = ContextVar("overrides", default=MappingProxyType({}))
_lock = threading.RLock()
_users: Counter[int] = Counter()  # of each routed module, over all threads
_subclasses: dict[tuple[type, frozenset[str]], type] = {}


class OnRead(NamedTuple):
    """An override that is made from the attribute's real value each time, since a hook may replace that."""

    change: Callable[[Any], Any]


class _Attribute:
    """A data descriptor, so that it also wins over a forward that was set on the instance."""

    def __init__(self, name: str) -> None:
        self.name = name

    @untraced
    def __get__(self, module: Any, owner: Any) -> Any:
        if module is None:
            return getattr(owner._plain_type, self.name)
        override = _OVERRIDES.get().get((id(module), self.name))
        if override is not None and not isinstance(override, OnRead):
            return override
        if self.name in module.__dict__:
            value = module.__dict__[self.name]
        elif hasattr(plain_type(module), self.name):
            value = getattr(plain_type(module), self.name).__get__(module)
        else:
            value = module.__getattr__(self.name)  # a parameter
        return value if override is None else override.change(value)

    def __set__(self, module: Any, value: Any) -> None:
        module.__dict__[self.name] = value

    def __delete__(self, module: Any) -> None:
        del module.__dict__[self.name]


class _Routed:
    _plain_type: type
    _routed_names: frozenset[str]

    def __init_subclass__(cls) -> None:
        """The module's own class must not take this subclass for a new kind of model."""

    @untraced_frame
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = _OVERRIDES.get().get((id(self), "__call__"))
        return plain_type(self).__call__(self, *args, **kwargs) if call is None else call(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (plain_type(self),), self.__getstate__()


@untraced
def plain_type(module: Any) -> Any:
    """The module's class, as it is outside ``overriding``."""
    return vars(type(module)).get(PLAIN_TYPE, type(module))


def is_call_overridden(module: nn.Module) -> bool:
    return (id(module), "__call__") in _OVERRIDES.get()


@untraced_context
def overriding(module: nn.Module, /, *, call: Any = None, **attributes: Any) -> Iterator[None]:
    """In this thread and block, replace the module's whole call, or attributes such as ``forward``. None keeps one."""
    key, given = id(module), {"__call__": call, **attributes}
    before = _OVERRIDES.get()
    with _lock:
        _users[key] += 1
    try:
        with _lock:
            object.__setattr__(module, "__class__", _routed_type(module, frozenset(attributes)))
        _OVERRIDES.set({**before, **{(key, name): value for name, value in given.items() if value is not None}})
        yield
    finally:
        _OVERRIDES.set(before)
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                object.__setattr__(module, "__class__", plain_type(module))


def overrides_of(module: nn.Module) -> dict[str, Any]:
    """The arguments with which ``overriding`` gives the module what it has now in this thread."""
    if not isinstance(module, _Routed):
        return {}
    found = {name: value for (key, name), value in _OVERRIDES.get().items() if key == id(module)}
    return {"call" if name == "__call__" else name: value for name, value in found.items()}


def _routed_type(module: nn.Module, names: frozenset[str]) -> Any:
    kind = plain_type(module)
    names |= vars(type(module)).get("_routed_names", frozenset())  # those that other blocks are using
    # Subclasses are kept, or torch.compile would take every call for a new model.
    if (kind, names) not in _subclasses:
        # transformers looks its models up by their class's path. Any other is local, which LightningCLI passes over.
        path = kind.__qualname__ if hasattr(kind, "config_class") else f"overriding.<locals>.{kind.__name__}"
        members = {"__module__": kind.__module__, "__qualname__": path, PLAIN_TYPE: kind}
        members |= {"_routed_names": names, **{name: _Attribute(name) for name in names}}
        _subclasses[kind, names] = type(kind)(kind.__name__, (_Routed, kind), members)
    return _subclasses[kind, names]
