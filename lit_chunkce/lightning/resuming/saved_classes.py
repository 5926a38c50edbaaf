"""Build what a checkpoint from the command line names, without letting it choose code to run.

Its arguments never reach jsonargparse unchecked, since that imports and builds any class that they name.
"""

import functools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from torch import nn

from lit_chunkce._stored.identity import identity_of
from lit_chunkce.lightning.resuming.identity import check_model

_Module = TypeVar("_Module", bound=nn.Module)

# Keywords of from_pretrained and LoraConfig that run code, unpickle, or say where to connect and write. Only the
# user may give them. None of them changes what the weights compute.
_USERS_ONLY = {
    "trust_remote_code", "code_revision", "auto_map", "use_kernels", "kernel_config", "kernels_mode",
    "allow_all_kernels", "attn_implementation", "experts_implementation", "weights_only", "config", "adapter_kwargs",
    "token", "proxies", "cache_dir", "offload_folder", "device_map", "megatron_config", "megatron_core",
}  # fmt: skip


def without_privileges(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of ``load_pretrained``, less those that a file may not ask for."""
    return {
        key: without_privileges(value) if isinstance(value, Mapping) else value
        for key, value in options.items()
        if (key not in _USERS_ONLY and not str(key).startswith("_")) or (key, value) == ("attn_implementation", "eager")
    }


def saved_model(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """The ``class_path`` and ``init_args`` of a checkpoint's model, if it names one. The class is one of ours."""
    spec: Any = dict(checkpoint.get("hyper_parameters") or {}).get("model")
    if _is_spec(spec):
        _own_class(spec["class_path"])
    if arguments := identity_of(checkpoint).get("origin", {}).get("arguments"):
        # The name as it was typed holds where the run's folder has moved, and the absolute one from anywhere else.
        typed = spec.get("init_args", {}).get("name", "") if _is_spec(spec) else ""
        moved = {"name": typed} if os.path.isdir(typed) and not os.path.isdir(arguments["name"]) else {}
        spec = {"class_path": "lit_chunkce.load_pretrained", "init_args": arguments | moved}
    if not _is_spec(spec):
        return None
    return {"class_path": spec["class_path"], "init_args": without_privileges(spec.get("init_args") or {})}


def load_module(load: Callable[..., _Module], cls: type, path: Any, *args: Any, **kwargs: Any) -> _Module:
    """Call ``load``, which is Lightning's ``load_from_checkpoint`` of ``cls``, with arguments that are built here."""
    names = ("checkpoint_path", "map_location", "hparams_file", "strict", "weights_only")
    given = dict(zip(names, (path, *args), strict=False)) | kwargs
    given["weights_only"] = given.get("weights_only") is not False  # Lightning would unpickle anything from a URL
    if given.get("hparams_file"):  # the user's, in place of the checkpoint's
        return load(**given)
    checkpoint = _peek(path, given["weights_only"])
    saved = dict(checkpoint.get("hyper_parameters") or {})
    if not {"_instantiator", "_class_path"} & saved.keys():
        return load(**given, _instantiator=None)
    class_path = str(saved.get("_class_path", "lit_chunkce.ChunkedLMModule"))
    if class_path.rpartition(".")[2] not in (kind.__name__ for kind in cls.__mro__):
        _own_class(class_path)
    if _is_spec(saved.get("model")) and "model" not in given:
        saved["model"] = saved_model(checkpoint)
    built = {key: build(value) for key, value in saved.items() if key not in given and not key.startswith("_")}
    with tempfile.TemporaryDirectory() as folder:  # an empty hparams_file hides the checkpoint's own from Lightning
        (empty := Path(folder, "hparams.yaml")).write_text("{}")
        module = load(**built | given | {"hparams_file": empty, "_instantiator": None})
    check_model(module, identity_of(checkpoint))  # an older checkpoint has its settings among those hidden arguments
    return module


def _peek(path: Any, weights_only: bool) -> dict[str, Any]:
    """The checkpoint without its tensors' contents."""
    options: dict[str, Any] = {"map_location": "meta", "weights_only": weights_only}
    if not isinstance(path, (str, os.PathLike)):
        start, checkpoint = path.tell(), torch.load(path, **options)
        path.seek(start)
        return dict(checkpoint)
    with get_filesystem(path).open(path, "rb") as file:  # type: ignore[arg-type]
        return dict(torch.load(file, **options))


def _is_spec(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def build(value: Any) -> Any:
    """A saved argument, with an object for each ``class_path`` in it that names one of ours or a torch optimizer."""
    if isinstance(value, list):
        return [build(item) for item in value]
    if not _is_spec(value):
        return {key: build(item) for key, item in value.items()} if isinstance(value, dict) else value
    arguments = build((value.get("init_args") or {}) | (value.get("dict_kwargs") or {}))
    found = _imported(value["class_path"])
    bases = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    if isinstance(found, type) and issubclass(found, bases) and found.__module__.startswith("torch.optim"):
        return functools.partial(found, **arguments)
    kind = _own_class(value["class_path"])
    return kind(**arguments if isinstance(kind, type) else without_privileges(arguments))


def _imported(class_path: Any) -> Any:
    module, _, name = str(class_path).rpartition(".")
    return getattr(sys.modules.get(module), name, None) if module.startswith(("lit_chunkce", "torch.optim")) else None


def _own_class(class_path: Any) -> Any:
    """A model or a metric of this package, or ``load_pretrained``."""
    found = _imported(class_path)
    is_module = isinstance(found, type) and issubclass(found, nn.Module) and found.__module__.startswith("lit_chunkce.")
    if is_module or found is _imported("lit_chunkce.load_pretrained"):
        return found
    raise ValueError(
        f"The checkpoint names {class_path!r}, and only this package's own classes are built from a file. If it is "
        "yours, give it yourself: with --config, as an argument of load_from_checkpoint, or by calling that on it."
    )
