"""Patch a module's method until the patch is removed. ``override.py`` has the way for one call.

A patch is an object on the module's instance. So the class and the state_dict stay as they are, and a deep copy or a
pickle points at itself. It runs inside the module's hooks, so FSDP gathers and reduces as often as it did before.
"""

from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Self, TypeVar

from torch import nn

from lit_chunkce._stored.pickles import Stored
from lit_chunkce.model.override import PLAIN_TYPE

INSTALLED = "_lit_chunkce_patches"  # a module's attribute with its patches, the innermost first


class Patch(Stored):
    """Stands in for ``module.<method>``, once installed.

    A subclass defines ``__call__``, which has to pass straight on to ``__wrapped__`` unless the patch is ``active``:
    another library's wrapper may hold on to a patch that was removed.
    """

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.module, self.method, self.active = module, method, True
        self.previous: Callable[..., Any] | None = patch_behind(vars(module).get(method))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What the patch replaces. ``inspect.signature`` follows this, and ``generate`` relies on the signature."""
        kind = getattr(type(self.module), PLAIN_TYPE, type(self.module))  # unlike plain_type, this can be compiled
        return self.previous or getattr(kind, self.method).__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def as_attribute(self) -> Callable[..., Any]:
        """What the module holds while this is its outermost patch. ``patch_behind`` leads back."""
        return self

    def install(self) -> Self:
        """Returns the installed patch: this one, or a removed one of its kind that has taken on its settings."""
        state, patch = vars(self.module), self
        held = next((old for old in self._layers() if type(old) is type(self) and not old.active), None)
        if held is None:
            self.previous = patch_behind(state.get(self.method))
            state[self.method] = self.as_attribute()
        else:  # it keeps its place under the wrapper that holds it
            vars(patch := held).update(vars(self), previous=held.previous)
        patch.active, state[INSTALLED] = True, (*state.get(INSTALLED, ()), patch)
        return patch

    def remove(self) -> None:
        """Patches may be removed in any order."""
        state, self.active = vars(self.module), False
        if others := tuple(patch for patch in state.pop(INSTALLED, ()) if patch is not self):
            state[INSTALLED] = others
        for layer in list(self._layers()):
            if isinstance(layer, Patch) and layer.previous is self:
                layer.previous = self.previous
        if patch_behind(state.get(self.method)) is self:
            del state[self.method]
            if (previous := self.previous) is not None:
                state[self.method] = previous.as_attribute() if isinstance(previous, Patch) else previous

    def _layers(self) -> Iterator[Any]:
        """What a call of the method goes through, the outermost first."""
        layer = vars(self.module).get(self.method)
        while (layer := patch_behind(layer)) is not None:
            yield layer
            layer = layer.previous if isinstance(layer, Patch) else getattr(layer, "__wrapped__", None)


def patch_behind(attribute: Any) -> Any:
    """The patch that a module's attribute stands for. Any other attribute is returned as it is."""
    is_bound = type(attribute) is MethodType and isinstance(attribute.__self__, Patch)
    return attribute.__self__ if is_bound and attribute.__name__ == "forward" else attribute


Kind = TypeVar("Kind", bound=Patch)


def patches_on(module: nn.Module, kind: type[Kind]) -> list[Kind]:
    """The installed patches of this kind on the module itself."""
    return [patch for patch in vars(module).get(INSTALLED, ()) if isinstance(patch, kind)]


def patches_in(model: nn.Module, kind: type[Kind]) -> list[Kind]:
    """The installed patches of this kind on the model and on everything inside it."""
    return [patch for module in model.modules() for patch in patches_on(module, kind)]


def renew_patches(model: nn.Module, kind: type[Patch]) -> None:
    """Patch again each method that was assigned to since, as transformers' kernels do at each change of mode."""
    for patch in patches_in(model, kind):
        if not any(layer is patch for layer in patch._layers()):
            # The new method may be a closure that calls the old patch, so that one stays as it is, and inactive.
            renewed = object.__new__(type(patch))
            vars(renewed).update(vars(patch))
            patch.remove()
            renewed.install()
