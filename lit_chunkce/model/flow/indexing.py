"""The rules for operators that take indices, which is how a mixture of experts sends tokens to its experts and back.

An index along the features needs no values. One along the tokens is followed only if it is a router's bookkeeping: the
order of a sort, the places of a mask, or a plain range. The owners then move as the values do, and any token that does
not come back to its own place shows. Any other index along the tokens might reach further in a longer row.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_chunkce.model.flow.labels import Owners, varies
from lit_chunkce.model.flow.operation import CHOICE, COUNT, Operation, collapsed, hardened, is_integer

GATHERS = ("index", "_unsafe_index", "index_select", "gather", "embedding")
SCATTERS = (
    "index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", "scatter", "scatter_add", "scatter_reduce",
)  # fmt: skip


def values_of(tensor: Tensor) -> Any:
    return np.array(tensor.tolist(), dtype=np.int64).reshape(tensor.shape)


class _Index:
    """An operator's indices in the form that numpy takes."""

    def __init__(self, op: Operation) -> None:
        self.op, self.base = op, op.inputs[0]
        labels, base = op.labels, self.base
        given: Any = op.args.get("indices", op.args.get("index"))
        self.is_elementwise = op.name == "gather" or op.name.startswith("scatter")
        if isinstance(given, Tensor):
            given = [*[None] * (op.args.get("dim", 0) % max(base.ndim, 1)), given]
        self.axes: dict[int, tuple[Tensor, int | None]] = {}  # a mask stands for several axes
        self.moves, dim = False, 0
        for index in given:
            is_mask = index is not None and index.dtype == torch.bool
            for axis in range(index.ndim if is_mask else 1):
                if index is not None:
                    self.axes[dim] = index, axis if is_mask else None
                    is_own_mask = is_mask and labels.owners(index) is not None
                    self.moves |= is_own_mask or op.is_bookkeeping(index)
                    if labels.is_token_axis(base, dim) and not (is_own_mask or op.is_bookkeeping(index)):
                        op.report("mixes")
                dim += 1

    def resolve(self, with_values: bool) -> tuple[tuple[Any, ...], Owners | None]:
        """The key, and the indices' own owners as they line up with what the key selects."""
        key: list[Any] = [slice(None)] * self.base.ndim
        parts = []
        for dim, (index, axis) in self.axes.items():
            owners = self.op.labels.owners(index)
            if axis is None:
                key[dim] = values_of(index) if with_values else np.zeros(index.shape, np.int64)
            else:
                places = values_of(index).nonzero()
                key[dim], owners = places[axis] * with_values, None if owners is None else owners[places]
            parts.append(owners)
        owners, dims = self.op.join(*parts), list(self.axes)
        if self.is_elementwise:
            grid = np.indices(key[dims[0]].shape, sparse=True)
            return tuple(key[dim] if dim in dims else grid[dim] for dim in range(len(key))), owners
        # The indices' axes take the place of the indexed ones if those are adjacent, and come first otherwise.
        after = len(key) - dims[-1] - 1 if dims[-1] - dims[0] < len(dims) else len(key) - len(dims)
        return tuple(key), None if owners is None else owners.reshape(owners.shape + (1,) * after)


def gather(op: Operation) -> Owners | None:
    index = _Index(op)
    owners = op.labels.owners(index.base)
    moves = index.moves and any(varies(owners, dim) for dim in index.axes)
    key, of_index = index.resolve(moves)
    if moves:
        op.served_as_index()
    elif not op.is_bookkeeping(index.base):
        op.findings = hardened(op.findings)
    if owners is not None:
        owners = (owners if moves else owners.max(tuple(index.axes), keepdims=True))[key]
    return op.join(owners, of_index)


def scatter(op: Operation) -> Owners | None:
    index = _Index(op)
    base, axes = index.base, tuple(index.axes)
    source = next((op.args[name] for name in ("values", "source", "src") if name in op.args), None)
    key, of_index = index.resolve(index.moves)
    arriving = op.join(of_index, None if source is None else op.labels.owners(source))
    owners = op.labels.owners(base)
    if arriving is None:
        return owners
    written = np.zeros([1 if dim in axes and not index.moves else n for dim, n in enumerate(base.shape)], np.uint8)
    written[key] = arriving
    if (written[key] != arriving).any():  # two tokens may land in one place
        op.report("mixes", is_bookkeeping=is_integer(base) and not index.moves)
        op.sources |= {COUNT}
        return None
    if not index.moves:
        return op.join(collapsed(owners, axes), written)
    if source is None or not op.is_bookkeeping(source):
        op.served_as_index()
    adds = op.args.get("accumulate") or op.args.get("reduce") or op.name.endswith("_add")
    return op.join(owners, written) if adds or owners is None else np.where(written > 0, written, owners)


def nonzero(op: Operation) -> Owners | None:
    """Each row of the result belongs to the token whose place it holds."""
    owners = op.labels.owners(op.inputs[0])
    op.sources = (op.sources | {CHOICE}) - {COUNT}
    if op.labels.has_tokens(op.inputs[0]):
        op.report("mixes", is_bookkeeping=True)
    return None if owners is None else owners[tuple(values_of(op.outputs[0]).T)][:, None]


def count(op: Operation) -> None:
    """How many tokens each expert got."""
    op.sources |= {COUNT}
    op.report("mixes", is_bookkeeping=True)
