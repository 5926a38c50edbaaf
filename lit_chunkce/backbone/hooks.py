"""Hooks inside a part. One that only looks may see each chunk. One that changes a value needs the part whole.

The analysis cannot tell them apart without firing them on made-up tokens, so they are watched while the chunks run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from lit_chunkce._compat.capture import version_of
from lit_chunkce._compat.hooks import call_hooks
from lit_chunkce.model.flow import tensors_in


class HookChangesValues(Exception):
    """Ends a call in chunks, which is then made whole."""


def has_call_hooks(parts: Sequence[nn.Module]) -> bool:
    return any(table for part in parts for table in call_hooks(part))


@contextlib.contextmanager
def watching_hooks(parts: Sequence[nn.Module]) -> Iterator[None]:
    hooks = [(table, key, hook) for part in parts for table in call_hooks(part) for key, hook in table.items()]
    for table, key, hook in hooks:
        table[key] = functools.partial(_watched, hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook


def _watched(hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
    def contents() -> list[object]:
        keywords = [sorted(value) for value in given if isinstance(value, dict)]  # PEFT adds some in place
        return [*keywords, *((id(tensor), version_of(tensor)) for tensor in tensors_in(given))]

    before = contents()
    returned = hook(module, *given)
    if contents() != before or (returned is not None and returned is not given[-1]):
        raise HookChangesValues
    return returned
