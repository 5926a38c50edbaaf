"""The paths under which the pickles and configs of releases 0.1.0 and 0.2.0 look for classes."""

import importlib
import sys
from types import ModuleType
from typing import Any

from lit_chunkce._stored.old_pickles import DROPPED, Dropped, train_without_cache
from lit_chunkce._stored.pickles import find_class

_REMOVED = (
    "backbone.methods", "backbone.token_wise", "callbacks.memory.estimate", "callbacks.memory.monitor",
    "callbacks.memory_monitor", "callbacks.metrics_logger", "callbacks.progress_logger", "callbacks.summary", "fabric",
    "heads.conventions", "heads.errors", "heads.forward", "heads.labels", "heads.output", "models.gpt",
    "models.parallel", "models.pretrained", "module", "training.mixin", "training.optimizer", "training.record",
)  # fmt: skip


def register_old_paths() -> None:
    """Enter each removed module in ``sys.modules``, with its removed parents. Its classes are found by their names."""
    for path in _REMOVED:
        name = f"lit_chunkce.{path}"
        sys.modules[name] = module = ModuleType(name)
        vars(module)["__getattr__"] = _find
        while (name := name.rpartition(".")[0]) not in sys.modules:
            sys.modules[name] = ModuleType(name)
    vars(importlib.import_module("lit_chunkce.backbone.api"))["_train_without_cache"] = train_without_cache


def _find(name: str) -> Any:
    if name.startswith("__"):  # tools that walk sys.modules ask for __file__
        raise AttributeError(name)
    return Dropped if name in DROPPED else find_class(name)
