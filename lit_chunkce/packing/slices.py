"""What attention has to know where each rank holds a slice of the rows. ``sequence/cut.py`` does the work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from lit_chunkce.documents import Documents


class Slicing(Protocol):
    width: int

    def part(self, whole: Tensor, dim: int) -> Tensor: ...
    def whole(self, part: Tensor, dim: int) -> Tensor: ...
    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]: ...
    def to_tokens(self, attended: Tensor) -> Tensor: ...
    def for_own_heads(self, module: nn.Module, kwargs: dict[str, Any], query: Tensor, key: Tensor) -> Any: ...
    def check_mask(self, implementation: str, rule: Callable[..., Tensor]) -> None: ...


@dataclass(frozen=True)
class SlicedDocuments(Documents):
    """The documents of whole rows, of which the model gets this rank's slice."""

    cut: Slicing


def cut_of(documents: Documents) -> Slicing | None:
    return documents.cut if isinstance(documents, SlicedDocuments) else None


def held_shape(documents: Documents) -> tuple[int, int]:
    """Of the tokens that the model runs on."""
    return (documents.shape[0], documents.cut.width) if isinstance(documents, SlicedDocuments) else documents.shape
