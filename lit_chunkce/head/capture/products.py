"""Catch the matmul that makes the logits, however it is written, and return lazy logits in its place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.capture import has_values, inside_autograd_function, tensor_without_data
from lit_chunkce._untraced import untraced
from lit_chunkce.head.capture.expression import Product, Source, autocast_dtype
from lit_chunkce.head.capture.logits import LazyLogits, Reader
from lit_chunkce.head.capture.view import View
from lit_chunkce.head.errors import unsupported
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


class HeadWeight(Tensor):
    """What a model gets when it reads a weight that is its head, or makes another matrix from that.

    It acts as the real matrix, except in a matmul that gives one value per vocabulary entry. That goes to ``on_use``,
    which may return lazy logits. Having no data of its own, it is opaque to ``torch.compile``.
    """

    matrix: Tensor
    vocab: int
    on_use: Callable[[Product], Tensor | None]

    def __new__(cls, matrix: Tensor, vocab: int, on_use: Callable[[Product], Tensor | None]) -> "HeadWeight":
        weight = tensor_without_data(cls, matrix.shape, matrix.dtype)
        weight.matrix, weight.vocab, weight.on_use = matrix, vocab, on_use
        return weight

    def __init__(self, matrix: Tensor, vocab: int, on_use: Callable[[Product], Tensor | None]) -> None:
        self.in_function = inside_autograd_function()

    @classmethod
    @untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seen: list[HeadWeight] = []

        args, kwargs = _real(tuple(args), seen), {name: _real(value, seen) for name, value in (kwargs or {}).items()}
        if inside_autograd_function() and not seen[0].in_function:  # autograd does not know that the two are one
            cls.__torch_dispatch__("an autograd.Function", types)
        found = _as_product(func, args, kwargs)
        for weight in seen:
            if found is None or found.vocab != weight.vocab or weight.matrix is found.hidden:
                continue
            if (logits := weight.on_use(found)) is not None:
                return logits
        result = func(*args, **kwargs)
        is_matrix = isinstance(result, Tensor) and result.ndim == 2 and seen[0].vocab in result.shape
        follows = is_matrix and found is None and func is not F.embedding and not isinstance(result, LazyLogits)
        return cls(result, seen[0].vocab, seen[0].on_use) if follows else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise unsupported("this model", f"it hands its head's weight to {func}. Make the head an nn.Linear of its own.")


def _real(value: Any, seen: list[HeadWeight]) -> Any:
    """The argument with the real matrix in place of each ``HeadWeight``, which is added to ``seen``."""
    if type(value) in (list, tuple):
        return type(value)([_real(item, seen) for item in value])
    if isinstance(value, HeadWeight):
        seen.append(value)
        return value.matrix
    return value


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
