"""What a chunked model returns: its own outputs without the logits, and with the loss and the token statistics."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from lit_chunkce.heads.placeholder import Placeholder
from lit_chunkce.ops.stats import TokenStats

_NONE_IF_ABSENT = ("logits", "aux_loss", "past_key_values", "cache", "hidden_states", "attentions")


class ChunkedOutput(OrderedDict[str, Any]):
    """Read by attribute, key or position, like a Hugging Face output. It has ``loss`` and ``stats``, and no logits.

    ``total_weight`` is what the mean divided by: the number of counted tokens, or the sum of their weights.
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


def named_parts(output: Any) -> dict[str, Any] | None:
    if isinstance(output, Mapping):
        return dict(output)
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return dict(zip(output._fields, output, strict=True))
    return None


def placeholders_in(output: Any) -> list[Placeholder]:
    if isinstance(output, Placeholder):
        return [output]
    named = named_parts(output)
    parts = named.values() if named is not None else output if isinstance(output, (tuple, list)) else ()
    return [found for part in parts for found in placeholders_in(part)]


def own_loss(output: Any) -> Any:
    """The loss among a model's outputs, or None."""
    if (named := named_parts(output)) is not None:
        return named.get("loss")
    if isinstance(output, (tuple, list)):
        return next((part for part in output if isinstance(part, Tensor) and part.numel() == 1), None)
    return output if isinstance(output, Tensor) else None


def build_output(output: Any, loss: Tensor, stats: TokenStats, total_weight: Tensor) -> ChunkedOutput | ChunkedTuple:
    if isinstance(output, (tuple, list)) and not hasattr(output, "_fields"):
        return ChunkedTuple(
            loss, stats, total_weight, tuple(None if placeholders_in(part) else part for part in output)
        )
    named = named_parts(output) or {}
    others = {name: part for name, part in named.items() if part is not None and not placeholders_in(part)}
    return ChunkedOutput({"loss": loss} | others | {"loss": loss, "stats": stats, "total_weight": total_weight})


def _flatten_tuple(output: ChunkedTuple) -> tuple[list[Any], list[bool]]:
    present = [part for part in output.outputs if part is not None]
    return [output.loss, output.stats, output.total_weight, *present], [part is None for part in output.outputs]


def _unflatten_tuple(values: Iterable[Any], absent: list[bool]) -> ChunkedTuple:
    parts = iter(values)
    return ChunkedTuple(next(parts), next(parts), next(parts), tuple(None if gap else next(parts) for gap in absent))


pytree.register_pytree_node(ChunkedTuple, _flatten_tuple, _unflatten_tuple)
pytree.register_pytree_node(
    ChunkedOutput,
    lambda output: (list(output.values()), list(output)),
    lambda values, names: ChunkedOutput(zip(names, values, strict=True)),
)
