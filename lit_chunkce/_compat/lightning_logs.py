"""The private names of Lightning that logging needs. If one is gone, training goes on with a warning."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import Trainer
from lightning_utilities.core.imports import RequirementCache

from lit_chunkce._compat import private

_LOOPS = ("validate_loop", "test_loop")


def _private_or_warn(owner: Any, path: str, feature: str) -> Any:
    try:
        return private(owner, path, feature)
    except RuntimeError as error:
        warnings.warn(str(error), stacklevel=1)
        return None


def withdraw_step_keys(trainer: Trainer, keys: Iterable[str]) -> None:
    """Forget what ``on_train_batch_end`` logged under these keys. Lightning would repeat it at each logged step."""
    for key in keys:
        if results := _private_or_warn(trainer, "_results", "Leaving stale training metrics out of the logs"):
            results.pop(f"on_train_batch_end.{key}", None)


class _PrintAsText:
    """Stands in for a loop's ``_print_results``, whose Rich table reads [brackets] and :colons: in keys as markup."""

    def __init__(self, print_results: Callable[[list[dict[str, Any]], str], None]) -> None:
        self.print_results = print_results

    def __call__(self, results: list[dict[str, Any]], stage: str) -> None:
        from rich.markup import escape

        def as_text(key: str) -> str:  # a tag that does nothing keeps an emoji's name from being whole
            return ":[none][/]".join(map(escape, key.split(":")))

        self.print_results([{as_text(key): value for key, value in result.items()} for result in results], stage)


def print_keys_as_text(trainer: Trainer) -> None:
    """Make the table of ``validate`` and ``test`` print keys as they are, until ``restore_printing``."""
    restore_printing(trainer)
    if RequirementCache("rich>=10.2.2"):  # as in Lightning, which prints plain text without it
        for loop in (getattr(trainer, name) for name in _LOOPS):
            if print_results := _private_or_warn(loop, "_print_results", "Printing names with brackets"):
                loop._print_results = _PrintAsText(print_results)


def restore_printing(trainer: Trainer) -> None:
    for loop in (getattr(trainer, name) for name in _LOOPS):
        if isinstance(vars(loop).get("_print_results"), _PrintAsText):
            del loop._print_results
