"""Catch the matmul that makes the logits, however it is written, and return lazy logits in its place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lit_chunkce._compat.capture import has_values, inside_autograd_function, view_base
from lit_chunkce.heads.capture.expression import Product, Source, autocast_dtype
from lit_chunkce.heads.capture.logits import LazyLogits, Reader
from lit_chunkce.heads.capture.view import View
from lit_chunkce.heads.errors import unsupported
from lit_chunkce.ops.sharding import is_dtensor

_MATMULS = ("linear", "matmul", "__matmul__", "mm", "addmm", "einsum")


def is_plain_weight(weight: Tensor) -> bool:
    """False for a quantised weight, which only its own kernels can multiply."""
    known = type(weight) in (Tensor, nn.Parameter) or is_dtensor(weight) or not has_values(weight)
    return known and weight.ndim == 2 and weight.is_floating_point()


def lazy(source: Source, reader: Reader) -> LazyLogits:
    if inside_autograd_function() and not reader.in_function:
        raise unsupported(
            reader.name,
            "its head runs inside a reentrant checkpoint or another autograd.Function, whose backward would build the "
            "logits. Compute the head and its loss outside it: chunking saves their memory already.",
        )
    return LazyLogits(replace(View.of(source), detached=reader.differentiates and not torch.is_grad_enabled()), reader)


class InsideHead(TorchFunctionMode):
    """For the forward of a head: any matmul that gives each token one value per vocabulary entry is lazy."""

    def __init__(self, reader: Reader, tokens: int, vocab: int) -> None:
        super().__init__()
        self.reader, self.tokens, self.vocab = reader, tokens, vocab

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = _as_product(func, args, kwargs or {})
        if found is None or (found.hidden.shape[:-1].numel(), found.vocab) != (self.tokens, self.vocab):
            return func(*args, **(kwargs or {}))
        return lazy(found, self.reader)


class WithWeights(TorchFunctionMode):
    """For a model whose head is only a weight: a matmul with that, or with a matrix made from it, is lazy."""

    def __init__(self, weights: dict[str, Tensor], on_use: Callable[[str, Source], Tensor]) -> None:
        super().__init__()
        self.on_use = on_use
        self.origins = WeakIdKeyDictionary({weight: (path, len(weight)) for path, weight in weights.items()})
        self.shapes = [shape for w in weights.values() for shape in (tuple(w.shape), tuple(w.shape[::-1]))]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.compile can trace this test, so only operations on a matrix of the weight's shape break its graph.
        kwargs = kwargs or {}
        if func is not F.embedding:
            for value in _operands(args, kwargs):
                if value.ndim == 2 and tuple(value.shape) in self.shapes:
                    return self._follow(func, args, kwargs)
        return func(*args, **kwargs)

    @torch.compiler.disable
    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        found = _as_product(func, args, kwargs)
        origin = None if found is None else self._origin(found.weight)
        if found is not None and origin is not None and origin[1] == found.vocab:
            return self.on_use(origin[0], found)
        result = func(*args, **kwargs)
        origins = [origin for value in _operands(args, kwargs) if (origin := self._origin(value))]
        if (
            origins
            and found is None
            and isinstance(result, Tensor)
            and result.ndim == 2
            and origins[0][1] in result.shape
        ):
            self.origins[result] = origins[0]
            self.shapes += [] if tuple(result.shape) in self.shapes else [tuple(result.shape)]
        return result

    def _origin(self, tensor: Tensor) -> tuple[str, int] | None:
        found: tuple[str, int] | None = self.origins.get(tensor) or self.origins.get(view_base(tensor))
        return found


def _operands(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    values = [
        item for value in (*args, *kwargs.values()) for item in (value if type(value) in (list, tuple) else [value])
    ]
    return [value for value in values if isinstance(value, Tensor) and not isinstance(value, LazyLogits)]


def _as_product(func: Any, args: Any, kwargs: dict[str, Any]) -> Product | None:
    """The operation as hidden · weightᵀ + bias, if it is that."""
    name = getattr(func, "__name__", "")
    if name not in _MATMULS or (kwargs and name != "linear") or any(isinstance(arg, LazyLogits) for arg in args):
        return None
    bias, transposed = None, True
    if name == "linear":
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        hidden, weight, bias, transposed = given["input"], given["weight"], given.get("bias"), False
    elif name == "einsum":
        if (parsed := _parse_einsum(*args)) is None:
            return None
        hidden, weight, transposed = parsed
    else:
        bias, hidden, weight = args if name == "addmm" else (None, *args)
    if isinstance(hidden, LazyLogits) or not is_plain_weight(weight) or (bias is not None and bias.ndim != 1):
        return None
    weight = weight.T if transposed else weight
    return Product(hidden, len(weight), autocast_dtype(hidden), weight, bias)


def _parse_einsum(equation: Any, *operands: Any) -> tuple[Tensor, Tensor, bool] | None:
    """(hidden, weight, whether it is [D, V]) for an equation such as "btd,vd->btv"."""
    tensors = operands[0] if len(operands) == 1 else operands
    inputs, _, output = str(equation).replace(" ", "").partition("->")
    if len(tensors) != 2 or inputs.count(",") != 1 or not output:
        return None
    pairs = list(zip(inputs.split(","), tensors, strict=True))
    for (tokens, hidden), (matrix, weight) in (pairs, pairs[::-1]):
        summed, entry = tokens[-1], output[-1]
        if tokens[:-1] == output[:-1] and summed not in output and matrix in (summed + entry, entry + summed):
            return hidden, weight, matrix[0] == summed
    return None
