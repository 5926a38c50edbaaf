"""Checks on plain arguments. Each error names the argument, what it must be, and what it was.

``require`` checks for an optional package.
"""

import importlib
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


def require(module: str, needed_by: str = "This") -> Any:
    """Import from a package that the base install lacks. One that is installed and broken raises its own error."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(f"{needed_by} needs the {package} package: pip install {package}") from None
