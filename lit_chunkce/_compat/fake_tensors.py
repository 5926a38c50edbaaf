"""Fake tensors and dispatch modes. PyTorch documents both, but keeps them in private modules."""

import logging
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from lit_chunkce._compat import private
from lit_chunkce._compat.dispatch import mode_base

_FEATURE = "Estimating memory"


def dispatch_mode(handler: Any) -> Any:
    """A context in which every operation goes to ``handler(operator, types, args, kwargs)``."""
    device, cpu = torch.ops.prim.device.default, torch.device("cpu")
    plainly = private(torch, "_C.DisableTorchFunction", _FEATURE)

    class Mode(mode_base()):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # nothing is compiled in the mode, and the wrapper costs time
            return False

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator is device:  # two calls in three
                return cpu
            with plainly():
                return handler(operator, types, args, kwargs or {})

    return Mode()


def writes_to_arguments(operator: Any) -> bool:
    return bool(private(operator, "_schema.is_mutable", _FEATURE))


def base_of(view: Tensor) -> Tensor | None:
    base: Tensor | None = private(view, "_base", _FEATURE)
    return base


class Fakes:
    """Makes tensors that claim to be on the CPU, and have no memory."""

    def __init__(self) -> None:
        module = private(torch, "_subclasses.fake_tensor", _FEATURE)
        self.tensor_type: type[Tensor] = private(module, "FakeTensor", _FEATURE)
        self.mode = private(module, "FakeTensorMode", _FEATURE)(allow_fallback_kernels=False)
        self.mode.cache_enabled = False  # the caller keeps a faster one
        self._log = logging.getLogger(module.__name__)
        names = ("DataDependentOutputException", "DynamicOutputShapeException")
        self.value_errors: tuple[type[Exception], ...] = tuple(private(module, name, _FEATURE) for name in names)
        self._cpu, self._make = torch.device("cpu"), private(Tensor, "_make_subclass", _FEATURE)
        self._attributes = vars(module.FakeTensor(self.mode, torch.empty(0, device="meta"), self._cpu))

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operation's result on fake arguments."""
        if operator.name() == "aten::_grouped_mm":  # mixtures of experts; torch knows its shapes for bfloat16 only
            left, right, *offsets = args
            groups = () if left.ndim != right.ndim else left.shape[:1] if left.ndim == 3 else offsets[0].shape
            return self.wrap(torch.empty(*groups, left.shape[-2], right.shape[-1], dtype=left.dtype, device="meta"))
        with self.mode, mock.patch.object(self._log, "disabled", True):  # it would print each error that it raises
            return operator(*args, **kwargs)

    def wrap(self, meta: Tensor) -> Tensor:
        """What the constructor makes, without its checks, which would take a quarter of a simulation's time."""
        fake: Tensor = self._make(self.tensor_type, meta, dispatch_device=True, device_for_backend_keys=self._cpu)
        vars(fake).update(self._attributes)
        return fake
