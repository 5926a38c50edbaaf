"""Tell the objects that carry a model's state, such as keys that its layers share, from a library's machinery."""

import argparse
import functools
import sys
from collections import UserDict, UserList
from pathlib import PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from lit_chunkce._origin import package_of

_PLAIN = (SimpleNamespace, argparse.Namespace, UserDict, UserList)
# Their objects follow the weights or the run, and break if they are put back to an earlier state.
_MACHINERY = frozenset({"torch", "lightning", "lit_chunkce", "bitsandbytes"})


@functools.lru_cache(maxsize=1024)
def carries_state(kind: type, model_package: str) -> bool:
    """Whether it is a plain namespace, or a class of the model's own package or of the user's code.

    What can be called is left out. A hook, for one, may collect gradients while backward replays a part.
    """
    if any("__call__" in vars(base) or package_of(base) in _MACHINERY for base in kind.__mro__):
        return False
    if issubclass(kind, _PLAIN):
        return True
    package = package_of(kind)
    if package in sys.stdlib_module_names:
        return False
    file = PurePath(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    return package == model_package or not any(name in file.parts for name in ("site-packages", "dist-packages"))


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[MemberDescriptorType]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in bases for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]


def read_slots(owner: object) -> dict[MemberDescriptorType, Any]:
    """The attributes that are not in ``vars(owner)``."""
    kind: type = type(owner)
    return {slot: slot.__get__(owner) for slot in _slots(kind) if hasattr(owner, slot.__name__)}


def write_slots(owner: object, values: dict[MemberDescriptorType, Any]) -> None:
    for slot in read_slots(owner).keys() - values.keys():
        slot.__delete__(owner)
    for slot, value in values.items():
        slot.__set__(owner, value)
