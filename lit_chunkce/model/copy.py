"""Copy a model's modules without its weights. For a copy with weights of its own, there is ``copy.deepcopy``."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

from lit_chunkce._compat.modules import copyable_attributes
from lit_chunkce.model.override import plain_type
from lit_chunkce.model.patch import INSTALLED, Patch, patch_behind

Model = TypeVar("Model", bound=nn.Module)


def copy_module(
    module: Model, swap: Callable[[Tensor], Tensor] | None = None, *, hooks: bool = True, patches: bool = False
) -> Model:
    """New modules that hold the original's tensors or ``swap`` of each. ``patches`` keeps this package's patches.

    Setting an attribute of either does not reach the other. A buffer that is written in place does, so try a copy out
    inside ``trial``. A closure that another library made around the original still calls the original.
    """
    copies: dict[int, Any] = {id(part): object.__new__(plain_type(part)) for part in module.modules()}

    def copied(value: Any, depth: int = 0) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, Tensor):
            return value if swap is None else copies.setdefault(id(value), swap(value))
        if not patches and isinstance(patch := patch_behind(value), Patch):
            return copied(patch.__wrapped__)
        if patches and (_is_our_hook(value) or isinstance(value, Patch) or _is_our_record(value)):
            return copy.deepcopy(value, copies)
        if isinstance(value, MethodType) and id(value.__self__) in copies:
            return MethodType(value.__func__, copies[id(value.__self__)])
        if type(value) is functools.partial:  # accelerate binds a forward in this way
            return functools.partial(copied(value.func), *map(copied, value.args), **value.keywords)
        if type(value) in (dict, OrderedDict) and depth < 2:
            items = [(key, item) for key, item in value.items() if patches or not _is_our_hook(item)]
            return type(value)((key, copied(item, depth + 1)) for key, item in items)
        if type(value) in (list, tuple, set) and depth < 2:
            return type(value)(copied(item, depth + 1) for item in value)
        return value

    for part in module.modules():
        state = copyable_attributes(part, hooks)
        if not patches:
            _drop_patches(state)
        vars(copies[id(part)]).update({name: copied(value) for name, value in state.items()})
    return copies[id(module)]  # type: ignore[no-any-return]


def _is_our_hook(value: Any) -> bool:
    return isinstance(value, MethodType) and isinstance(value.__self__, Patch)


def _is_our_record(value: Any) -> bool:
    return type(value).__module__.startswith("lit_chunkce.") and not isinstance(value, nn.Module)


def _drop_patches(state: dict[str, Any]) -> None:
    patches: tuple[Patch, ...] = state.pop(INSTALLED, ())
    for patch in reversed(patches):
        if patch_behind(state.get(patch.method)) is patch:
            state[patch.method] = patch.previous
            if patch.previous is None:
                del state[patch.method]
