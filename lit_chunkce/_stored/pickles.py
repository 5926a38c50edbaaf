"""How this package's objects are pickled, so that a pickle outlives the package's layout.

A pickle names each class as the manual does, through ``load``. It keeps settings, and drops what calls have shown
about a model, which is learned again. The path of ``load`` is stored, so it must never change.
"""

import copyreg
import importlib
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from lit_chunkce._stored.formats import PICKLE_VERSION, check_version
from lit_chunkce._stored.old_pickles import upgrade

# The private classes inside public objects, and where they are today. Pickles hold only the names.
PARTS = {
    "AfterModeChange": "backbone.patches.AfterModeChange",
    "Block": "pretrained.gpt.Block",
    "CheckpointedBlock": "backbone.blocks.CheckpointedBlock",
    "ChunkedForward": "scoring.api.BatchForward",
    "ChunkedPart": "backbone.parts.ChunkedPart",
    "Comparison": "check.report.Comparison",
    "OutputStats": "head.output.OutputStats",
    "Packing": "scoring.calls.Packing",
    "Schedule": "lightning.optimizer.Schedule",
    "WithoutCache": "backbone.blocks.WithoutCache",
}
_LEARNED = ("backbone.judge.Verdict",)  # these come back as None
_VERSION = "_lit_chunkce_pickle"  # in a state, since a user's subclass is not built by ``load``


def find_class(name: str) -> Any:
    return _find(PARTS.get(name, name))


def load(version: int, name: str) -> Any:
    """An empty object of the class with this name, for a pickle to fill."""
    check_version("The pickle's format", version, PICKLE_VERSION)
    return object.__new__(find_class(name))


def register_classes(exported: Mapping[str, Any]) -> None:
    """Have pickles name the classes among ``exported``, and those of ``PARTS``, without their paths."""
    for name, kind in {**exported, **{name: find_class(name) for name in PARTS}}.items():
        if not isinstance(kind, type) or not kind.__module__.startswith("lit_chunkce."):
            continue
        if issubclass(kind, (Tensor, BaseException, dict)):  # they are pickled in ways of their own
            kind.__module__ = "lit_chunkce"
        else:
            copyreg.pickle(kind, partial(_reduce, name))
    for path in _LEARNED:
        copyreg.pickle(_find(path), lambda _: (type(None), ()))


def _reduce(name: str, value: Any) -> Any:
    # A Trainer lends each callback the module's ``log``, which would bring the whole model.
    state = {key: item for key, item in (value.__getstate__() or {}).items() if key not in ("log", "log_dict")}
    return load, (PICKLE_VERSION, name), state


def _find(path: str) -> Any:
    module, _, name = f"lit_chunkce.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


class Stored:
    """A base for classes that learn as they run, or whose attributes have changed. Copies use it too."""

    _learned: ClassVar[tuple[str, ...]] = ()  # the attributes that a pickle drops

    def _construct(self, state: dict[str, Any]) -> None:
        """Give the attributes that ``state`` lacks their first values. Objects that hold this one are still empty."""

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__() or {}
        return {name: value for name, value in state.items() if name not in self._learned} | {_VERSION: PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if is_old := _VERSION not in state:  # releases 0.1.0 and 0.2.0 wrote none
            state, finish = upgrade(self, state)
        check_version("The pickle's format", state.get(_VERSION, 1), PICKLE_VERSION)
        state = {name: value for name, value in state.items() if name != _VERSION and name not in self._learned}
        self._construct(state)
        getattr(super(), "__setstate__", vars(self).update)(state)
        if is_old:
            finish()
