"""Run a model to learn something about it, and leave no trace."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.capture import has_values, is_fsdp_managed
from lit_chunkce._untraced import untraced_context
from lit_chunkce.model.override import overriding
from lit_chunkce.model.replay import releasing_checkpoints
from lit_chunkce.model.snapshot import Snapshot

_turns = threading.RLock()  # modes and attributes are shared, so threads take turns


@untraced_context
def trial(model: nn.Module, *, training: bool | None = None) -> Iterator[None]:
    """After the block, the model and the random streams are as they were before it.

    That covers modes, attributes, hooks, submodules that a forward swaps, buffers, and weights that a forward writes
    to. It does not cover ``.grad``. A LightningModule logs nothing inside. ``training`` sets the mode for the block.
    """
    with _turns, releasing_checkpoints(), contextlib.ExitStack() as stack:
        snapshot = Snapshot(model)
        stack.callback(snapshot.restore)
        if training is not None:
            stack.enter_context(in_mode(model, training))
        for part in model.modules():
            if callable(getattr(type(part), "log_dict", None)):
                stack.enter_context(overriding(part, log=lambda *_, **__: None))
        stack.enter_context(_KeepBeforeWrite(model, snapshot))
        yield


@untraced_context
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Train or eval mode by the flags alone, since ``train()`` may merge adapters into weights, or fetch kernels."""
    with _turns:
        others = [part for part in model.modules() if part.training != training]
        try:
            for part in others:
                part.training = training
            yield
        finally:
            for part in others:
                part.training = not training


def without_dropout(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    return in_mode(model, False)


class _KeepBeforeWrite(TorchFunctionMode):
    """Copies a weight or a large buffer into the snapshot just before something writes to it."""

    def __init__(self, model: nn.Module, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot
        self.by_storage: dict[torch.UntypedStorage, list[Tensor]] = defaultdict(list)
        whole = [part for part in model.modules() if not is_fsdp_managed(part)]
        weights = [weight for part in whole for weight in part.parameters(recurse=False)]
        for tensor in (*weights, *snapshot.attributes.tensors.values()):
            if _has_storage(tensor) and not hasattr(tensor, "ds_id"):
                self.by_storage[tensor.untyped_storage()].append(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        written = kwargs.get("out")
        if name == "embedding" and kwargs.get("max_norm") is not None:
            written = args[1]
        elif _writes_in_place(func, name):
            written = args[0] if args else kwargs.get("tensor")
        if _has_storage(written):
            for tensor in self.by_storage.get(written.untyped_storage(), ()):
                self.snapshot.keep_value(tensor)
        return func(*args, **kwargs)


def _writes_in_place(func: Any, name: str) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or func == Tensor.data.__set__  # type: ignore[attr-defined]
    return name.endswith("_") and name != "requires_grad_"


def _has_storage(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and has_values(tensor)
