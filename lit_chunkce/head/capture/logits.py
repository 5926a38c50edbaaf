"""The tensor that a model gets in place of its logits. It has a shape and no data.

Every torch function on it arrives in ``_dispatch``, and is one of three kinds:

1. It changes the layout or treats every token alike. Then it is recorded, and the result is lazy too.
2. It leaves one number per token, such as a cross-entropy. Then the ``Reader`` runs a pass over the head.
3. It needs the logits whole. Then it is refused.
"""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_chunkce._compat.capture import inside_autograd_function, tensor_without_data
from lit_chunkce._untraced import untraced
from lit_chunkce.head.capture import reads
from lit_chunkce.head.capture.expression import HeadCall, Step, keep_vocab, sources
from lit_chunkce.head.capture.view import View, join_views
from lit_chunkce.head.errors import unsupported


class Reader(Protocol):
    """Computes what a model reads from its logits. Tensors are shaped like ``view.rows``."""

    name: str  # the model's
    differentiates: bool  # gradients were on when the call began
    in_function: bool  # the call began inside an autograd.Function

    @property
    def cross_entropy(self) -> Callable[..., Tensor]:
        """Takes the view, the target, and the keywords of ``F.cross_entropy``."""

    def label_logprobs(self, view: View, labels: Tensor) -> Tensor: ...
    def logsumexp(self, view: View) -> Tensor: ...
    def argmax(self, view: View) -> Tensor: ...


class LazyLogits(Tensor):
    view_: View
    reader: Reader
    shares_memory: bool  # with a view, which would have to follow a change in place

    def __new__(cls, view: View, reader: Reader, shares_memory: bool = False) -> "LazyLogits":
        logits = tensor_without_data(cls, view.shape, view.dtype)
        logits.view_, logits.reader, logits.shares_memory = view, reader, shares_memory
        return logits

    def __init__(self, view: View, reader: Reader, shares_memory: bool = False) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyLogits(shape={tuple(self.view_.shape)})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()  # a model may keep its last logits, and must still be copied and saved

    def __deepcopy__(self, memo: Any) -> None:
        return None

    @classmethod
    @untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", repr(func))
        attribute = func.__self__.__name__ if name == "__get__" else None
        if attribute in _DEVICE_ATTRIBUTES:
            return getattr(torch.empty(0, device=args[0].view_.device), attribute)
        if attribute == "requires_grad" and _is_asked_by_model():
            return args[0].reader.differentiates and not args[0].view_.detached
        if name in _METADATA or (attribute is not None and attribute not in _DATA_ATTRIBUTES):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return _dispatch(attribute or name, tuple(args), dict(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        _find((*args, *(kwargs or {}).values())).refuse(f"{func}")

    def refuse(self, operation: str, instead: str = "") -> NoReturn:
        instead = instead or (
            "A model may take cross_entropy, nll_loss or a gather of its labels, logsumexp and argmax. Do anything "
            "else in a call without labels, or on logit_chunks(model, input_ids)."
        )
        raise unsupported(self.reader.name, f"it applies {operation} to its logits, which needs them whole. {instead}")

    def derived(self, view: View, is_view: bool = False) -> "LazyLogits":
        self.shares_memory |= is_view
        detached = view.detached or (self.reader.differentiates and not torch.is_grad_enabled())
        return LazyLogits(replace(view, detached=detached), self.reader, is_view)


_METADATA = ("size", "dim", "ndimension", "numel", "nelement", "is_floating_point", "is_complex", "is_contiguous",
             "element_size", "stride", "is_inference", "__len__", "__hash__", "__dir__")  # fmt: skip
_DEVICE_ATTRIBUTES = ("device", "is_cpu", "is_cuda", "is_meta")
_DATA_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div, "pow": torch.pow, "neg": torch.neg,
    "tanh": torch.tanh, "sigmoid": torch.sigmoid, "exp": torch.exp, "log": torch.log, "abs": torch.abs,
    "square": torch.square, "clamp": torch.clamp, "clamp_min": torch.clamp_min, "clamp_max": torch.clamp_max,
    "masked_fill": torch.masked_fill, "nan_to_num": torch.nan_to_num, "log_sigmoid": F.logsigmoid,
}  # fmt: skip
_ALIASES = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub",
            "clip": "clamp", "negative": "neg"}  # fmt: skip
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_TRANSPOSES = ("transpose", "permute", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT")
_INSTEAD = {
    "softmax": "Use F.log_softmax and F.nll_loss, or model_distillation for a divergence.",
    "topk": "Use model_top_logprobs, or read the label's rank with extra_stats=('rank',).",
    "max": "Use argmax.",
}


def _is_asked_by_model() -> bool:
    """A model may add a term only if its logits need a gradient. A sharding wrapper would hang a hook on them."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (frame.f_globals.get("__name__", "") for frame in frames if frame.f_code.co_name != "__torch_function__")
    asker = next(name for name in modules if name not in (__name__, "torch._dynamo.eval_frame"))
    return asker.partition(".")[0] not in ("torch", "lightning", "deepspeed", "accelerate", "lit_chunkce")


def _find(values: Any) -> LazyLogits:
    nested = [item for value in values for item in (value if isinstance(value, (list, tuple)) else [value])]
    return next(value for value in nested if isinstance(value, LazyLogits))


def _dispatch(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args and (key := next((key for key in ("input", "tensors") if key in kwargs), None)):
        args = (kwargs.pop(key),)
    logits = _find((*args, *kwargs.values()))
    if inside_autograd_function() and not logits.reader.in_function:
        logits.refuse("an autograd.Function, or a reentrant checkpoint,", "Compute the head and its loss outside it.")
    if name.startswith("__") and name not in ("__getitem__", "__setitem__"):
        name = name.strip("_")
        if _ALIASES.get(name[1:], name[1:]) in _ELEMENTWISE and name[0] in "ri":
            name, args = (name[1:], args[::-1]) if name[0] == "r" else (name[1:] + "_", args)
    if name.startswith("new_") or (
        name in _CASTS and not isinstance(args[0], LazyLogits)
    ):  # only dtype and device count
        return getattr(Tensor, name)(*map(_empty_like, args), **kwargs)
    if "axis" in kwargs:
        kwargs["dim"] = kwargs.pop("axis")
    if (adjusted := reads.adjusted_per_token(logits, name, args, kwargs)) is not None:
        return adjusted
    if name in ("cat", "concat", "concatenate", "stack"):
        return _join(logits, torch.stack if name == "stack" else torch.cat, *args, **kwargs)
    if args and args[0] is logits and "out" not in kwargs:
        if name in _HANDLERS:
            return _HANDLERS[name](*args, **kwargs)
        for names, handler in ((_CASTS, _cast), (_RESHAPES, _reshape), (_TRANSPOSES, _transpose), (_SPLITS, _split)):
            if name in names:
                return handler(logits, name, args[1:], kwargs)
    return _elementwise(logits, name, args, kwargs)


def _elementwise(logits: LazyLogits, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LazyLogits:
    view, in_place = logits.view_, name.endswith("_")
    plain = _ALIASES.get(name.rstrip("_"), name.rstrip("_"))
    if plain == "neg" and view.log_sign and not in_place:
        return logits.derived(replace(view, log_sign=-view.log_sign))
    if plain not in _ELEMENTWISE or "out" in kwargs or view.log_sign:
        logits.refuse(f"{name}()", _INSTEAD.get(name, ""))
    if in_place and (logits.shares_memory or args[0] is not logits):
        logits.refuse(f"{name}()", "They share memory with another tensor, so write it out of place.")
    result = logits.derived(view).view_
    dtype = view.dtype

    def operand(value: Any, part: Any) -> Any:
        nonlocal dtype
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, LazyLogits):
            if value is not logits and not _same_positions(view, value.view_):
                logits.refuse(f"{name}() of two sets of logits", "Take a loss of each, or name a later layer.")
            dtype = torch.promote_types(dtype, value.view_.dtype)
            return part if value is logits else value.view_.parts[0]
        per_entry = view.axis == view.rows.ndim and value.shape[:-1].numel() == 1 and value.numel() == view.vocab
        if view.detached and value.requires_grad and torch.is_grad_enabled():
            logits.refuse(f"{name}() with a trained tensor after detach()", "Detach the hidden states instead.")
        if value.ndim > len(view.shape) or not (per_entry or value.numel() == 1):
            logits.refuse(f"{name}() with a tensor of shape {tuple(value.shape)}")
        dtype = torch.promote_types(dtype, value.dtype) if value.ndim else dtype
        return value.reshape(-1) if value.ndim > 1 else value

    if any(isinstance(value, LazyLogits) for value in kwargs.values()):
        logits.refuse(f"{name}() with logits as a keyword")
    parts = tuple(
        Step(plain, _ELEMENTWISE[plain], tuple(operand(arg, part) for arg in args),
             {key: operand(value, part) for key, value in kwargs.items()})
        for part in view.parts
    )  # fmt: skip
    if in_place:
        if result.detached != view.detached:
            logits.refuse(f"{name}() under no_grad")
        logits.view_ = replace(view, parts=parts)
        return logits
    return LazyLogits(replace(result, parts=parts, dtype=dtype), logits.reader)


def _same_positions(one: View, other: View) -> bool:
    """Whether two sets of logits can meet in one formula, which may hold one call of a head module at most."""
    aligned = one.rows is other.rows or (one.in_order and other.in_order)
    if not aligned or (one.shape, one.axis, one.detached, 0) != (
        other.shape,
        other.axis,
        other.detached,
        other.log_sign,
    ):
        return False
    calls = {source for part in (*one.parts, *other.parts) for source in sources(part) if isinstance(source, HeadCall)}
    return len(one.parts) == len(other.parts) == 1 and len(calls) <= 1


def _empty_like(value: Any) -> Any:
    return torch.empty(0, dtype=value.dtype, device=value.device) if isinstance(value, LazyLogits) else value


def _cast(logits: LazyLogits, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    view = logits.view_

    cast = getattr(_empty_like(logits), name)(*map(_empty_like, args), **kwargs)
    if not isinstance(cast, Tensor):  # type() without arguments
        return cast
    if (cast.dtype, cast.device) == (view.dtype, view.device):
        return logits
    if not cast.is_floating_point():
        logits.refuse(f"a cast to {cast.dtype}")
    target = (cast.dtype,) if cast.device == view.device else (cast.device, cast.dtype)
    return logits.derived(view.then("cast", Tensor.to, *target, dtype=cast.dtype, device=cast.device))


def _reshape(logits: LazyLogits, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LazyLogits:
    view = logits.view_.reshaped(getattr(torch.empty(logits.view_.shape, device="meta"), name)(*args, **kwargs).shape)
    if view is None:
        logits.refuse(f"{name}() across the vocabulary")
    return logits.derived(view, is_view=True)


def _transpose(logits: LazyLogits, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LazyLogits:
    # A tensor whose dimension i has size i + 2 shows where each dimension goes.
    moved = getattr(torch.empty(tuple(range(2, len(logits.view_.shape) + 2)), device="meta"), name)
    sizes = (moved(*args, **kwargs) if callable(moved) else moved).shape
    return logits.derived(logits.view_.permuted([size - 2 for size in sizes]), is_view=True)


def _split(logits: LazyLogits, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[LazyLogits, ...]:
    view, leading = logits.view_, args[: name != "unbind"]
    dim = kwargs.pop("dim", args[len(leading)] if len(args) > len(leading) else 0) % len(view.shape)
    if dim == view.axis:
        logits.refuse(f"{name}() along the vocabulary")
    axis = view.axis - (name == "unbind" and dim < view.axis)
    pieces = getattr(view.rows, name)(*leading, dim=dim - (dim > view.axis), **kwargs)
    return tuple(logits.derived(view.selected(rows, axis), is_view=True) for rows in pieces)


def _join(logits: LazyLogits, join: Callable[..., Tensor], tensors: Any, dim: int = 0) -> LazyLogits:
    dims = len(logits.view_.shape) + (join is torch.stack)
    view = None
    if all(isinstance(tensor, LazyLogits) for tensor in tensors) and dim % dims != dims - 1:
        view = join_views([tensor.view_ for tensor in tensors], join, dim % dims)
    if view is None:
        logits.refuse(f"{join.__name__}() along the vocabulary, or with other tensors,")
    return logits.derived(view)


def _index(logits: LazyLogits, key: Any) -> Tensor:
    leading, last = _split_key(logits, key)
    view = logits.view_
    repeats = any(isinstance(part, list) or (isinstance(part, Tensor) and part.dtype != torch.bool) for part in leading)
    view = view.selected(view.rows[leading])
    if repeats:
        view = view.compacted() or logits.refuse("indexing by a list of positions")
    if isinstance(last, Tensor) and repeats and last.shape == view.rows.shape:  # logits[arange(n), labels]
        return reads.at_labels(logits.derived(view), last)
    if not (isinstance(last, slice) and last.start in (None, 0) and last.step in (None, 1)):
        logits.refuse("indexing of the vocabulary", "Gather the labels, or cut padding off with [..., :size].")
    if (vocab := len(range(view.vocab)[last])) != view.vocab:
        if view.log_sign:
            logits.refuse("indexing of the vocabulary after log_softmax")
        view = view.then(
            "keep_vocab", keep_vocab, vocab, vocab=vocab, in_order=logits.view_.in_order and _is_all(leading)
        )
    return logits.derived(view, is_view=True)


def _assign(logits: LazyLogits, key: Any, value: Any) -> None:
    leading, last = _split_key(logits, key)
    if not isinstance(value, (int, float)) or not _is_all(leading):
        logits.refuse("item assignment")
    chosen = torch.zeros(logits.view_.vocab, dtype=torch.bool, device=logits.view_.device)
    chosen[last] = True
    _elementwise(logits, "masked_fill_", (logits, chosen, value), {})


def _is_all(key: tuple[Any, ...]) -> bool:
    return all(isinstance(part, slice) and part == slice(None) for part in key)


def _split_key(logits: LazyLogits, key: Any) -> tuple[tuple[Any, ...], Any]:
    """An index as its part for the positions and its part for the vocabulary."""
    view, parts = logits.view_, list(key) if isinstance(key, tuple) else [key]
    if view.axis != view.rows.ndim:
        logits.refuse("indexing after a transpose", "Index them first.")
    masks = [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
    used = sum(part is not None and part is not Ellipsis for part in parts) + sum(mask.ndim - 1 for mask in masks)
    gap = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[gap : gap + 1] = [slice(None)] * (len(view.shape) - used)
    return tuple(parts[:-1]), parts[-1]


_SPLITS = ("split", "chunk", "unbind")
_HANDLERS: dict[str, Callable[..., Any]] = {
    "contiguous": lambda logits, *_, **__: logits,
    "clone": lambda logits, **_: logits.derived(logits.view_),
    "detach": lambda logits: logits.derived(replace(logits.view_, detached=True), is_view=True),
    "data": lambda logits: logits.detach(),
    "__getitem__": _index, "__setitem__": _assign, **reads.HANDLERS,
}  # fmt: skip
