"""What a chunked model returns: its own outputs without the logits, and with the loss and the token statistics."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_chunkce._compat.capture import register_container
from lit_chunkce.head.capture.logits import LazyLogits
from lit_chunkce.head.labels import Alignment, carried
from lit_chunkce.ops.request import Request, Result
from lit_chunkce.ops.stats import TokenStats, present_fields

NO_LOSS = ("logprobs", "top_logprobs", "capture")  # modes in which the model's loss is dropped
_NONE_IF_ABSENT = ("logits", "aux_loss", "past_key_values", "cache", "hidden_states", "attentions")


class ChunkedOutput(OrderedDict[str, Any]):
    """Read by attribute, key or position, like a Hugging Face output. It has ``loss`` and ``stats``, and no logits.

    ``total_weight`` is what the mean divided by: the number of counted tokens, or the sum of their weights.
    ``extra_losses``, where a model has any, are the named terms that ``loss`` holds besides the head's.
    """

    loss: Tensor
    stats: TokenStats
    total_weight: Tensor

    def __getattr__(self, name: str) -> Any:
        if name in self or name in _NONE_IF_ABSENT:
            return self.get(name)
        raise AttributeError(f"The output has no {name!r}, only {list(self)}.")

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


@dataclasses.dataclass
class ChunkedTuple:
    """For a model that returns a tuple: it unpacks as that tuple did, with None for the logits."""

    loss: Tensor
    stats: TokenStats
    total_weight: Tensor
    outputs: tuple[Any, ...]

    @property
    def logits(self) -> None:
        return None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)

    def __getitem__(self, index: int | slice) -> Any:
        return self.outputs[index]


class ChunkedLoss(Tensor):
    """For a model that returns a bare loss: that tensor, which can also be read as a ``ChunkedOutput``."""

    stats: TokenStats
    total_weight: Tensor
    logits = aux_loss = past_key_values = cache = hidden_states = attentions = None
    _new_loss: Tensor | None = None

    @classmethod
    def of(cls, loss: Tensor, stats: TokenStats, total_weight: Tensor) -> "ChunkedLoss":
        result = loss.as_subclass(cls)
        result.stats, result.total_weight = stats, total_weight
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = Tensor.__torch_function__(func, (Tensor,), args, kwargs)  # type: ignore[no-untyped-call]
        # Wrappers cast and clone a model's output. Any other result is a plain tensor.
        if func in (Tensor.to, Tensor.float, Tensor.clone) and isinstance(args[0], cls) and result is not args[0]:
            return cls.of(result, args[0].stats, args[0].total_weight)
        return result

    @property
    def loss(self) -> Tensor:
        return self.as_subclass(Tensor) if self._new_loss is None else self._new_loss

    @loss.setter
    def loss(self, value: Tensor) -> None:
        self._new_loss = value

    def __format__(self, format_spec: str) -> str:
        return format(self.loss, format_spec)

    def keys(self) -> tuple[str, ...]:
        return ("loss", "stats", "total_weight")

    def items(self) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in self.keys()]

    def values(self) -> list[Any]:  # type: ignore[override]
        return [value for _, value in self.items()]

    def get(self, name: str, default: Any = None) -> Any:
        return dict(self.items()).get(name, default)

    def __len__(self) -> int:
        return self.shape[0] if self.ndim else len(self.keys())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind() if self.ndim else self.keys())

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            setattr(self, key, value)
        else:
            super().__setitem__(key, value)

    def __contains__(self, item: Any, /) -> bool:
        return item in self.keys() if isinstance(item, str) else super().__contains__(item)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return getattr(self, key) if key in vars(self) else dict(self.items())[key]
        return self.values()[key] if type(key) in (int, slice) and not self.ndim else super().__getitem__(key)


class OutputStats(TokenStats, Mapping[str, Any]):
    """``TokenStats`` that are a mapping too, because that is what other trainers can gather, pad and join."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if len(args) == 1 and isinstance(args[0], Mapping):
            super().__init__(**args[0])
        else:
            super().__init__(*args, **kwargs)
        if isinstance(self.predictions, np.ndarray):
            # Batches of different lengths were padded with -100, which as a bool is true.
            self.mask = self.mask & (self.predictions >= 0)
            for name, value in self.items():
                if value.dtype.kind == "f":
                    setattr(self, name, np.where(self.mask, value, 0))

    def __getitem__(self, name: str) -> Any:
        return present_fields(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(present_fields(self))

    def __len__(self) -> int:
        return len(present_fields(self))


def named_parts(output: Any) -> dict[str, Any] | None:
    if isinstance(output, Mapping):
        return dict(output)
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return dict(zip(output._fields, output, strict=True))
    return None


def lazy_logits_in(output: Any) -> list[LazyLogits]:
    if isinstance(output, LazyLogits):
        if output.view_.is_adjusted:
            output.refuse("an operation with a tensor that differs from token to token")
        return [output]
    named = named_parts(output)
    parts = named.values() if named is not None else output if isinstance(output, (tuple, list)) else ()
    return [found for part in parts for found in lazy_logits_in(part)]


def own_loss(output: Any) -> Any:
    """The loss among a model's outputs, or None."""
    if (named := named_parts(output)) is not None:
        return named.get("loss")
    if isinstance(output, (tuple, list)):
        return next((part for part in output if is_real(part) and part.numel() == 1), None)
    return output if is_real(output) else None


def is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, LazyLogits)


def build_output(output: Any, loss: Tensor, stats: TokenStats, total_weight: Tensor) -> ChunkedOutput | ChunkedTuple:
    stats = OutputStats(present_fields(stats))
    if isinstance(output, (tuple, list)) and not hasattr(output, "_fields"):
        return ChunkedTuple(loss, stats, total_weight, tuple(None if lazy_logits_in(part) else part for part in output))
    named = named_parts(output) or {}
    others = {name: part for name, part in named.items() if part is not None and not lazy_logits_in(part)}
    return ChunkedOutput({"loss": loss} | others | {"loss": loss, "stats": stats, "total_weight": total_weight})


def add_extra_losses(output: Any, losses: Mapping[str, Tensor], request: Request) -> None:
    """Add a model's own terms to the loss. They then stand only under ``extra_losses``, so none is added twice."""
    if not losses or request.mode in NO_LOSS:
        return
    if request.options.reduction == "none":
        if any(loss.requires_grad for loss in losses.values()):
            raise ValueError(f"reduction='none' leaves no loss to add the model's {list(losses)} to. Use 'mean'.")
        return
    output.loss = sum((loss.reshape(()).to(output.loss.device) for loss in losses.values()), output.loss)
    output.extra_losses = {name: loss.detach().reshape(()) for name, loss in losses.items()}


def _flatten_tuple(output: ChunkedTuple) -> tuple[list[Any], list[bool]]:
    present = [part for part in output.outputs if part is not None]
    return [output.loss, output.stats, output.total_weight, *present], [part is None for part in output.outputs]


def _unflatten_tuple(values: Iterable[Any], absent: list[bool]) -> ChunkedTuple:
    parts = iter(values)
    return ChunkedTuple(next(parts), next(parts), next(parts), tuple(None if gap else next(parts) for gap in absent))


register_container(
    OutputStats,
    lambda stats: (list(stats.values()), list(stats)),
    lambda values, names: OutputStats(**dict(zip(names, values, strict=True))),
)
register_container(ChunkedTuple, _flatten_tuple, _unflatten_tuple)
register_container(
    ChunkedOutput,
    lambda output: (list(output.values()), list(output)),
    lambda values, names: ChunkedOutput(zip(names, values, strict=True)),
)


def output_of(result: Result, alignment: Alignment | None, request: Request, output: Any, loss: Any) -> Any:
    """A pass's result at the caller's labels, beside the model's other outputs."""
    assert result.stats is not None
    ignored, shape = request.options.ignore_index, result.stats.mask.shape
    stats = result.stats if alignment is None else alignment.stats_to_labels(result.stats, ignored)
    if request.mode not in NO_LOSS:
        return build_output(output, loss, stats, result.total_weight)
    fields = {
        "logprobs": (result.value, -torch.inf if result.indices is not None else 0),
        "entropy": (result.entropy, 0),
        "indices": (result.indices, ignored),
    }
    return ChunkedOutput(
        stats=stats,
        **{
            name: values if alignment is None else carried(alignment.to_labels, values, shape, fill)
            for name, (values, fill) in fields.items()
            if values is not None
        },
    )
