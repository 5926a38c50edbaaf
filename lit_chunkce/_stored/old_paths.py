"""Where the pickles and checkpoints of earlier releases look for classes that have moved."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

_MOVED = {
    "callbacks.memory.estimate": "estimate.api",
    "callbacks.memory.monitor": "lightning.callbacks.memory_monitor",
    "callbacks.memory_monitor": "lightning.callbacks.memory_monitor",
    "callbacks.metrics_logger": "lightning.callbacks.metrics_logger",
    "callbacks.progress_logger": "lightning.callbacks.progress_logger",
    "callbacks.summary": "lightning.callbacks.summary",
    "fabric": "lightning.fabric",
    "heads.conventions": "head.conventions",
    "heads.forward": "head.forward",
    "heads.labels": "head.labels",
    "heads.output": "head.output",
    "models.gpt": "pretrained.gpt",
    "models.parallel": "pretrained.parallel",
    "models.pretrained": "pretrained.load",
    "module": "lightning.module",
    "training.mixin": "lightning.mixin",
    "training.optimizer": "lightning.optimizer",
    "training.record": "lightning.record",
}


def register_old_paths() -> None:
    """Enter each old path in ``sys.modules``, with its removed parent packages."""
    for old, new in _MOVED.items():
        name = f"lit_chunkce.{old}"
        sys.modules[name] = module = ModuleType(name)
        vars(module)["__getattr__"] = partial(_find, new)
        while (name := name.rpartition(".")[0]) not in sys.modules:
            sys.modules[name] = ModuleType(name)


def _find(path: str, name: str) -> Any:
    if name.startswith("__"):  # tools that walk sys.modules ask for __file__
        raise AttributeError(name)
    return getattr(importlib.import_module(f"lit_chunkce.{path}"), name)
