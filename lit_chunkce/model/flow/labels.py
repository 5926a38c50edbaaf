"""The token that each element of a tensor belongs to, and what has gone into the tensor.

Labels are kept by storage, in an array with the storage's layout. So a view has the right labels without a rule, and a
write through one view shows in the others. They are numpy arrays, which no mode of torch's counts or fakes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_chunkce._compat.dispatch import storage_of
from lit_chunkce.model.flow.findings import Finding

Owners = NDArray[np.uint8]  # tokens are numbered from 1, and 0 is no token
MOST_TOKENS = 255


@dataclass
class Record:
    """What is known of one storage.

    Attributes:
        findings: Those that went into it.
        sources: The inputs that it derives from.
        is_new: The call made it.
        is_unwritten: It was allocated, and no operator has written to it.
        step: The number of the operator that made it.
        owners: One for each ``unit`` bytes, or None if it holds no token's values.
    """

    findings: frozenset[Finding] = frozenset()
    sources: frozenset[str] = frozenset()
    is_new: bool = True
    is_unwritten: bool = False
    step: int = 0
    owners: Owners | None = None
    unit: int = 1


class Labels:
    """An axis whose size is a multiple of ``period`` counts tokens, even if it holds no token's values."""

    def __init__(self, period: int | None) -> None:
        self.period = period
        self.records: Any = WeakIdKeyDictionary()
        # What is wrong with a view, such as a cut of the token axis, is not wrong with its base.
        self.of_views: dict[int, tuple[Tensor, frozenset[Finding]]] = {}

    def record(self, tensor: Tensor) -> Record | None:
        return self.records.get(storage_of(tensor))  # type: ignore[no-any-return]

    def add(self, tensor: Tensor, record: Record) -> Record:
        self.records[storage_of(tensor)] = record
        return record

    def findings(self, tensor: Tensor) -> frozenset[Finding]:
        stored = record.findings if (record := self.record(tensor)) else frozenset()
        return stored | self.of_views[id(tensor)][1] if id(tensor) in self.of_views else stored

    def owners(self, tensor: Tensor) -> Owners | None:
        record = self.record(tensor)
        return None if record is None or record.owners is None else _window(record, tensor)[..., 0]

    def set_owners(self, tensor: Tensor, owners: Owners | None) -> None:
        record = self.record(tensor)
        assert record is not None
        if owners is not None or record.owners is not None:
            _window(record, tensor)[...] = 0 if owners is None else owners[..., None]

    def is_token_size(self, size: int) -> bool:
        return self.period is not None and size > 0 and size % self.period == 0

    def is_token_axis(self, tensor: Tensor, dim: int) -> bool:
        return tensor.ndim > 0 and (self.is_token_size(tensor.shape[dim]) or varies(self.owners(tensor), dim))

    def has_tokens(self, tensor: Tensor) -> bool:
        return self.owners(tensor) is not None or any(map(self.is_token_size, tensor.shape))


def _window(record: Record, tensor: Tensor) -> Owners:
    """The tensor's part of the record's owners, with a last axis for the units in one element."""
    size = tensor.element_size()
    if record.owners is None:
        record.owners, record.unit = np.zeros(0, np.uint8), size
    if size < record.unit:  # such as the real view of a complex tensor
        record.owners, record.unit = record.owners.repeat(record.unit // size), size
    if (missing := storage_of(tensor).nbytes() // record.unit - len(record.owners)) > 0:
        record.owners = np.concatenate([record.owners, np.zeros(missing, np.uint8)])
    ratio = size // record.unit
    if tensor.numel() == 0:
        return np.zeros((*tensor.shape, ratio), np.uint8)
    strides = (*(stride * ratio for stride in tensor.stride()), 1)
    return np.ndarray((*tensor.shape, ratio), np.uint8, record.owners, int(tensor.storage_offset()) * ratio, strides)


def varies(owners: Owners | None, dim: int) -> bool:
    """Whether any line along this axis holds two different tokens."""
    if owners is None or owners.size == 0 or owners.ndim == 0 or owners.shape[dim] == 1:
        return False
    # Subtracting 1 wraps "no token" around to the largest number, so the minimum passes over it.
    return bool(((owners - np.uint8(1)).min(dim) != np.asarray(owners.max(dim)) + np.array([255], np.uint8)).any())


def clash(first: Owners, second: Owners) -> bool:
    """Whether two different tokens meet in any element."""
    differs = first != second
    return bool(differs.any() and (differs & (first > 0) & (second > 0)).any())
