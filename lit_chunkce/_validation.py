"""Checks on plain arguments. Each error names the argument, what it must be, and what it was."""

import math
import numbers
from typing import Any

from torch import Tensor


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}.")


def check_integer(name: str, value: Any, low: float = -math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < low:
        bound = "" if low == -math.inf else f" of at least {low}"
        raise ValueError(f"{name} must be an integer{bound}, got {value!r}.")


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    if isinstance(value, Tensor):
        raise ValueError(f"{name} must be a Python number, got a tensor, whose gradient would be lost.")
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and low <= value <= high and -math.inf < value < math.inf):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], got {value!r}.")


def check_positive(name: str, value: Any) -> None:
    check_number(name, value)
    if value <= 0:
        raise ValueError(f"{name} must be above 0, got {value!r}.")
