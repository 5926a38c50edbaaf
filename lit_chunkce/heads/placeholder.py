"""What the head returns instead of logits: it records what the model does with them, and computes nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_chunkce.heads.eager import eager
from lit_chunkce.heads.errors import UnsupportedModelError, unsupported
from lit_chunkce.heads.steps import LOGITS, Step, keep_words

# Each of these maps to a function that takes the logits in any position.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div, "pow": torch.pow, "neg": torch.neg,
    "tanh": torch.tanh, "sigmoid": torch.sigmoid, "exp": torch.exp, "abs": torch.abs, "clamp": torch.clamp,
    "clamp_min": torch.clamp_min, "clamp_max": torch.clamp_max, "masked_fill": torch.masked_fill,
    "nan_to_num": torch.nan_to_num,
}  # fmt: skip
_ALIASES = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "clip": "clamp",
}
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_TRANSPOSES = ("transpose", "permute", "swapaxes", "movedim")


@dataclass(frozen=True)
class Recording:
    model_name: str
    on_loss: Callable[..., Tensor]  # receives the placeholder and the arguments of F.cross_entropy
    hidden: Tensor  # the head's input
    rows: Tensor  # for each position, its row of the flattened hidden states
    words: int
    word_axis: int  # the vocabulary's place among the dimensions
    dtype: torch.dtype
    device: torch.device
    autocast_dtype: torch.dtype | None  # at the head's call, which may be inside a block that turns it off
    steps: tuple[Step, ...] = ()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.hidden.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)


class Placeholder:
    """It is no Tensor, so no operation can get past it unrecorded."""

    def __init__(self, recording: Recording, is_view: bool = False) -> None:
        self.recording, self._has_views = recording, is_view

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.recording.rows.shape)
        sizes.insert(self.recording.word_axis, self.recording.words)
        return torch.Size(sizes)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        self._refuse("bool()")

    def __iter__(self) -> NoReturn:
        raise TypeError("Chunked logits cannot be iterated over.")  # what code that probes for iterables expects

    def __deepcopy__(self, memo: Any) -> "Placeholder":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "recording" or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("dtype", "device"):
            return getattr(self.recording, name)
        if name == "ndim":
            return self.dim()
        if not callable(getattr(Tensor, name)):
            self._refuse(f".{name}")
        return lambda *args, **kwargs: self._apply(name, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})

    @eager
    def __getitem__(self, key: Any) -> "Placeholder":
        leading, last = self._split_key(key)
        recording = self.recording
        if not (isinstance(last, slice) and last.start in (None, 0) and last.step in (None, 1)):
            self._refuse("indexing of the vocabulary")
        if any(isinstance(part, list) or (isinstance(part, Tensor) and part.dtype != torch.bool) for part in leading):
            self._refuse("indexing by a list of positions")
        words = len(range(recording.words)[last])
        if words != recording.words:
            step = Step("keep_words", keep_words, (LOGITS, words), {})
            recording = replace(recording, words=words, steps=(*recording.steps, step))
        return self._view(recording, recording.rows[leading])

    @eager
    def __setitem__(self, key: Any, value: Any) -> None:
        leading, last = self._split_key(key)
        if not isinstance(value, (int, float)) or not all(isinstance(p, slice) and p == slice(None) for p in leading):
            self._refuse("item assignment")
        chosen = torch.zeros(self.recording.words, dtype=torch.bool, device=self.recording.device)
        chosen[last] = True
        self._apply("masked_fill_", (self, chosen, value), {})

    @eager
    def _apply(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording = self.recording
        if name == "is_contiguous":
            return True
        if name in ("contiguous", "clone"):
            return self if name == "contiguous" else Placeholder(recording)
        if name in _CASTS and args[0] is self:
            probe = torch.empty(0, dtype=recording.dtype, device=recording.device)
            probe = getattr(probe, name)(*args[1:], **kwargs)
            if (probe.dtype, probe.device) == (recording.dtype, recording.device):
                return self
            if probe.is_floating_point():
                steps = (*recording.steps, Step("cast", Tensor.to, (LOGITS, probe.device, probe.dtype), {}))
                return Placeholder(replace(recording, dtype=probe.dtype, device=probe.device, steps=steps))
        if name in _RESHAPES and recording.word_axis == recording.rows.ndim:
            shape = getattr(torch.empty(self.shape, device="meta"), name)(*args[1:], **kwargs).shape
            if shape[-1] == recording.words:
                return self._view(recording, recording.rows.reshape(shape[:-1]))
        if name in _TRANSPOSES:
            # A tensor whose dimension i has size i + 2 shows where each dimension goes.
            sizes = getattr(torch.empty(tuple(range(2, self.dim() + 2)), device="meta"), name)(
                *args[1:], **kwargs
            ).shape
            order, axis = [size - 2 for size in sizes], recording.word_axis
            rows = recording.rows.permute([dim - (dim > axis) for dim in order if dim != axis])
            return self._view(recording, rows, order.index(axis))
        return self._elementwise(name, args, kwargs)

    def _elementwise(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Placeholder":
        recording, in_place = self.recording, name.endswith("_")
        plain = _ALIASES.get(name.rstrip("_"), name.rstrip("_"))
        if plain not in _ELEMENTWISE or "out" in kwargs or recording.word_axis != recording.rows.ndim:
            self._refuse(f"{name}()")
        if in_place and (self._has_views or args[0] is not self):
            self._refuse(f"{name}() on logits that share memory with another tensor")

        def constant(value: Any) -> Any:
            if isinstance(value, Placeholder):
                self._refuse(f"{name}() of two sets of logits")
            if not isinstance(value, Tensor):
                return value
            if value.ndim > self.dim() or value.shape[:-1].numel() != 1 or value.numel() not in (1, recording.words):
                self._refuse(f"{name}() with a tensor of shape {tuple(value.shape)}")
            return value.reshape(-1) if value.ndim else value

        operands = tuple(LOGITS if arg is self else constant(arg) for arg in args)
        step = Step(plain, _ELEMENTWISE[plain], operands, {key: constant(value) for key, value in kwargs.items()})
        if in_place:
            self.recording = replace(recording, steps=(*recording.steps, step))
            return self
        return Placeholder(replace(recording, steps=(*recording.steps, step)))

    def _split_key(self, key: Any) -> tuple[tuple[Any, ...], Any]:
        """An index as its part for the leading dimensions and its part for the vocabulary."""
        if self.recording.word_axis != self.recording.rows.ndim:
            self._refuse("indexing after a transpose")
        parts = list(key) if isinstance(key, tuple) else [key]
        masks = [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
        used = sum(part is not None and part is not Ellipsis for part in parts) + sum(m.ndim - 1 for m in masks)
        gap = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
        parts[gap : gap + 1] = [slice(None)] * (self.dim() - used)
        return tuple(parts[:-1]), parts[-1]

    def _view(self, recording: Recording, rows: Tensor, word_axis: int | None = None) -> "Placeholder":
        self._has_views = True
        return Placeholder(replace(recording, rows=rows, word_axis=rows.ndim if word_axis is None else word_axis), True)

    def _refuse(self, operation: str) -> NoReturn:
        raise unsupported(self.recording.model_name, f"it applies {operation} to its logits, which needs them whole.")


@eager
def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    nested = [item for value in values if isinstance(value, (list, tuple)) for item in value]
    placeholder = next((value for value in (*values, *nested) if isinstance(value, Placeholder)), None)
    name = getattr(func, "__name__", repr(func))
    if placeholder is None:
        raise UnsupportedModelError(f"{name}() cannot take chunked logits.")
    if func is F.cross_entropy and args and args[0] is placeholder:
        return placeholder.recording.on_loss(*args, **kwargs)
    if not any(arg is placeholder for arg in args):
        placeholder._refuse(f"{name}()")
    return placeholder._apply(name, args, kwargs)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: self._apply(name, (*others, self) if reflected else (self, *others), {})


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(Placeholder, f"__{_name}__", _operator(_name))
    setattr(Placeholder, f"__i{_name}__", _operator(f"{_name}_"))
    setattr(Placeholder, f"__r{_name}__", _operator(_name, reflected=_name not in ("add", "mul")))
for _name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Placeholder, f"__{_name}__", _operator(_name))
