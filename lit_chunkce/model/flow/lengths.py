"""A number of tokens, as the model's Python code gets it from ``shape``, which reports how it is used.

It is a ``SymInt`` because torch's functions and ``torch.Size`` take one wherever they take an int. A subclass of int
would not do: ``range``, ``math.log`` and a product with a float read its value without a call that could be seen.
"""

import operator
from collections.abc import Callable
from typing import Any, Literal, Protocol

import torch

# A "size" is a whole axis of tokens, or a multiple of one. A "count" is the number of tokens that an expert got.
Role = Literal["size", "count", "other"]


class Observer(Protocol):
    tokens: int
    shortest: int

    def is_token_size(self, size: int) -> bool: ...
    def length_is_used(self, how: str) -> None: ...
    def branch(self, outcome: bool, what: str) -> bool: ...


class Length(torch.SymInt):
    def __init__(self, value: int, role: Role, observer: Observer, is_remainder: bool = False) -> None:
        self.value, self.role, self.observer, self.is_remainder = value, role, observer, is_remainder

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for the model's isinstance(n, int)
        return int

    def __index__(self) -> int:
        self.observer.length_is_used("a plain number")
        return self.value

    __int__ = __index__

    def __float__(self) -> float:
        return float(self.__index__())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return Length(-self.value, "other", self.observer)

    def __hash__(self) -> int:
        return id(self)  # so a cache that is keyed by lengths never hands one of these to a later call

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


def is_length(value: Any) -> bool:
    return type(value) is Length


def without_lengths(value: Any, found: list[Length]) -> Any:
    """A torch function's argument with plain ints. The lengths that it held are added to ``found``."""
    if is_length(value):
        found.append(value)
        return value.value
    if type(value) is slice:
        return slice(*without_lengths((value.start, value.stop, value.step), found))
    if type(value) in (tuple, list, torch.Size):
        count, items = len(found), [without_lengths(item, found) for item in value]
        return type(value)(items) if len(found) > count else value
    return value


def _role(name: str, left: Any, right: Any) -> Role:
    roles = {x.role for x in (left, right) if is_length(x)}
    a, b = without_lengths((left, right), [])
    if name in ("add", "sub") and (b == 0 or (a == 0 and name == "add")) and len(roles) == 1:
        return roles.pop()  # type: ignore[no-any-return]
    if roles == {"count"}:
        return "count" if name in ("add", "sub") and is_length(left) and is_length(right) else "other"
    is_multiple = name == "mul" or (name == "floordiv" and is_length(left) and a % b == 0)
    return "size" if roles == {"size"} and is_multiple else "other"


def _arithmetic(name: str, is_reflected: bool) -> Callable[[Length, Any], Any]:
    def method(self: Length, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)
        result = getattr(operator, name)(*without_lengths((left, right), []))
        if type(result) is int:
            return Length(result, _role(name, left, right), self.observer, is_remainder=name == "mod")
        self.observer.length_is_used("arithmetic")
        return result

    return method


def _comparison(name: str) -> Callable[[Length, Any], Any]:
    compare = getattr(operator, name)

    def method(self: Length, other: Any) -> Any:
        value, observer = without_lengths(other, []), self.observer
        if not isinstance(value, (int, float)):
            return NotImplemented
        outcome = compare(self.value, value)
        if self.role == "count":  # an expert that got no tokens is skipped
            is_settled = other.role == "count" and name in ("eq", "ne") if is_length(other) else value == 0
        elif self.role == "other" or is_length(other):
            is_settled = value == self.value and is_length(other) and self.role == other.role == "size"
        else:
            is_same_size = value == self.value and observer.is_token_size(self.value)
            least = observer.shortest * (1 if self.value % observer.tokens else self.value // observer.tokens)
            is_settled = is_same_size or (value <= least and compare(least, value) == outcome)
        what = "a comparison of a remainder" if self.is_remainder else "a comparison"
        return outcome if is_settled else observer.branch(outcome, what)

    return method


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "lshift", "rshift", "and", "or"):
    for _prefix in ("", "r"):
        setattr(Length, f"__{_prefix}{_name}__", _arithmetic(_name + "_" * (_name in ("and", "or")), bool(_prefix)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Length, f"__{_name}__", _comparison(_name))
