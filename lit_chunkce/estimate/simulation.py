"""Run PyTorch code without its memory, and keep a ledger of what it would have allocated.

1. Weights are fake tensors, and so is whatever is computed from them. Other small tensors, such as labels, masks
   and positions, stay real, so code that reads them takes the branches of a real step.
2. An operation on fake tensors is worked out by PyTorch's fake mode once for each set of shapes. After that its
   results are made from the remembered shapes, which is several times as fast.
3. Each new storage is entered in the ledger, and again when it dies.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lit_chunkce._compat.fake_tensors import Fakes, base_of, dispatch_mode, writes_to_arguments
from lit_chunkce.estimate.ledger import Kind, Ledger
from lit_chunkce.ops.operator import scratch_bytes

aten = torch.ops.aten
_META = torch.device("meta")
_BACKWARD_SUM = aten.add.Tensor
_KNOWN: dict[Any, Any] = {}  # results by operation and arguments, shared between simulations
_MOST_KNOWN = 50_000


class ValuesNeeded(RuntimeError):
    """The code has asked a fake tensor for its values."""


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class _Output(NamedTuple):
    layout: _Layout
    offset: int  # from that of the source
    source: int | None  # the argument whose storage it shares
    is_source: bool


class Simulation:
    """Inside ``mode``, code runs on fake tensors. Others stay real if they have at most ``real_limit`` elements."""

    def __init__(self, ledger: Ledger, real_limit: int) -> None:
        self.ledger, self.real_limit = ledger, real_limit
        self.mode = dispatch_mode(self._dispatch)
        self._fakes = Fakes()
        if len(_KNOWN) > _MOST_KNOWN:
            _KNOWN.clear()
        self._default_dtype = torch.get_default_dtype()
        self._spoilt: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # real, but written to from a fake tensor

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A fake tensor like a model's own, or a copy of one that is small enough to stay real."""
        if not tensor.is_meta and type(tensor) is Tensor and self._stays_real(_layout(tensor)):
            return tensor.detach().to("cpu", copy=True)
        return self._fresh(_layout(tensor))

    def _dispatch(self, operator: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(kind is not self._fakes.tensor_type and kind is not Tensor for kind in types):
            return NotImplemented  # the subclass goes first, and what it calls comes back here
        if operator is aten.index.Tensor:  # a real mask has a known size
            args = (args[0], [part for index in args[1] for part in self._as_integers(index)])
        tensors: list[Tensor] = []
        key = (operator, self._default_dtype, _describe(args, tensors), _describe(kwargs.items(), tensors))
        if kwargs.get("device") == _META or (tensors and not types and "device" not in kwargs and tensors[0].is_meta):
            return operator(*args, **kwargs)  # the code itself is working out shapes
        if all(map(self._has_values, tensors)):
            result = self._with_values(operator, args, kwargs, key, tensors)
        elif torch.Tag.inplace_view in operator.tags:  # it changes the tensor object itself
            result = operator(*args, **kwargs)
        else:
            result = self._without_values(operator, args, kwargs, key, tensors)
        self._book(operator, args, tensors, result)
        return result

    def _with_values(self, operator: Any, args: Any, kwargs: Any, key: Any, tensors: list[Tensor]) -> Any:
        if not (operator.is_view or writes_to_arguments(operator)):
            try:
                outputs = _leaves(self._outputs(operator, args, kwargs, key, tensors))
            except ValuesNeeded:
                outputs = []
            if not all(self._stays_real(output.layout) for output in outputs):
                return self._without_values(operator, args, kwargs, key, tensors)
        return operator(*args, **kwargs)

    def _without_values(self, operator: Any, args: Any, kwargs: Any, key: Any, tensors: list[Tensor]) -> Any:
        if operator.is_view and not isinstance(tensors[0], self._fakes.tensor_type):
            return operator(*args, **kwargs)

        def make(output: _Output) -> Tensor:
            if output.source is None:
                return self._fresh(output.layout)
            source, (shape, stride, dtype) = tensors[output.source], output.layout
            if not isinstance(source, self._fakes.tensor_type):
                self._spoilt.add(source.untyped_storage())
                return source
            if output.is_source:
                if source.shape != shape:  # an out= argument takes the result's shape
                    source.resize_(shape)
                return source
            offset = output.offset + source.storage_offset() * source.itemsize // dtype.itemsize
            meta = torch.empty(0, dtype=dtype, device=_META)
            return self._fakes.wrap(meta.set_(source.untyped_storage(), offset, shape, stride))

        return _replace(self._outputs(operator, args, kwargs, key, tensors), _Output, make)

    def _outputs(self, operator: Any, args: Any, kwargs: Any, key: Any, tensors: list[Tensor]) -> Any:
        """The operation's result, with an ``_Output`` in place of each tensor."""
        if (known := _KNOWN.get(key)) is not None:
            return known
        copies: list[Tensor] = []  # so that the fake mode never holds on to a tensor that is in the ledger

        def copy(tensor: Tensor) -> Tensor:
            copies.append(self._fresh(_layout(tensor)))
            return copies[-1]

        def describe(tensor: Tensor) -> _Output:
            storage = tensor.untyped_storage()
            source = next((index for index, own in enumerate(copies) if own.untyped_storage() is storage), None)
            is_source = source is not None and writes_to_arguments(operator)
            return _Output(_layout(tensor), int(tensor.storage_offset()), source, is_source)

        given, named = (
            _replace(args, Tensor, copy),
            dict(zip(kwargs, _replace(list(kwargs.values()), Tensor, copy), strict=True)),
        )
        try:
            result = self._fakes.run(operator, given, named)
        except self._fakes.value_errors:
            raise ValuesNeeded(f"{operator} needs the values of a tensor that was computed from weights") from None
        if operator is aten.as_strided.default and len(args) > 3 and args[3] is not None:  # its offset is absolute
            return describe(result)._replace(offset=args[3] - tensors[0].storage_offset())
        _KNOWN[key] = known = _replace(result, Tensor, describe)
        return known

    def _book(self, operator: Any, args: Any, tensors: list[Tensor], result: Any) -> None:
        if operator.is_view:
            return
        ledger = self.ledger
        # Autograd adds into a gradient that nothing else holds, but never while a dispatch mode is on.
        may_reuse = operator is _BACKWARD_SUM and ledger.phase == "backward" and not torch.is_grad_enabled()
        for tensor in [result] if isinstance(result, Tensor) else _leaves(result, Tensor):
            ledger.enter(tensor, replaces=tensors[0] if may_reuse and base_of(tensors[0]) is None else None)
            if tensor.shape.count(ledger.length) > 1:
                ledger.has_square = True
        if operator.namespace == "lit_chunkce":
            ledger.temporary(scratch_bytes(operator, args), Kind.OTHER)

    def _fresh(self, layout: _Layout) -> Tensor:
        return self._fakes.wrap(torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=_META))

    def _has_values(self, tensor: Tensor) -> bool:
        is_real = not isinstance(tensor, self._fakes.tensor_type) and not tensor.is_meta
        return is_real and not (self._spoilt and tensor.untyped_storage() in self._spoilt)

    def _stays_real(self, layout: _Layout) -> bool:
        return math.prod(layout.shape) <= self.real_limit

    def _as_integers(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        is_mask = index is not None and index.dtype == torch.bool and self._has_values(index)
        return index.nonzero(as_tuple=True) if index is not None and is_mask else (index,)


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _describe(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """A hashable form of these arguments. Their tensors are added to ``tensors``."""
    described: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            described.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            described.append(_describe(value, tensors))
        else:
            described.append((type(value), value))  # 1 and 1.0 are equal, but give different dtypes
    return tuple(described)


def _replace(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        parts = [_replace(part, kind, function) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return value


def _leaves(value: Any, kind: type = _Output) -> list[Any]:
    found: list[Any] = []
    _replace(value, kind, found.append)
    return found
