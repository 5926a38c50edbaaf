"""A vocabulary that is split between ranks: as a DTensor, or as plain shards and a process group."""

import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_chunkce._compat.operators import process_group

_distinct_ranks: Any = WeakIdKeyDictionary()


class VocabShard(NamedTuple):
    """Where this rank's vocabulary entries lie."""

    start: int
    total: int
    largest: int  # of all ranks' shards
    group_name: str = ""


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_dtensor(value: object) -> bool:
    if type(value) in (Tensor, torch.nn.Parameter):
        return False
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if any DTensor exists
    return module is not None and isinstance(value, module.DTensor)


def all_reduce(tensor: Tensor, group: str, op: Any = None) -> Tensor:
    """Reduce in place over the group with this name. An empty name means that there is only this rank."""
    if group:
        dense = tensor.contiguous()
        dist.all_reduce(dense, dist.ReduceOp.SUM if op is None else op, process_group(group))
        if dense is not tensor:
            tensor.copy_(dense)
    return tensor


def note_repeated(tensor: Tensor, distinct: "dist.ProcessGroup") -> None:
    """Other ranks hold the same values, so a sum over ranks is to take only those of ``distinct``."""
    _distinct_ranks[tensor] = distinct


def distinct_ranks(tensor: Tensor) -> "dist.ProcessGroup | None":
    """What ``note_repeated`` was told. None stands for all ranks."""
    return None if torch.compiler.is_compiling() else _distinct_ranks.get(tensor)


def whole(tensor: Any, name: str) -> Any:
    """A plain tensor with all of the values. Its gradient is the same on every rank."""
    if not is_dtensor(tensor):
        return tensor
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{name} must be replicated or sharded, got placements {tensor.placements}.")
    return tensor.full_tensor()


def split_vocabulary(
    tensor: Any, dim: int, name: str, group: "dist.ProcessGroup | None", static_shapes: bool
) -> tuple[Tensor, VocabShard]:
    """This rank's part of a tensor that has the vocabulary along ``dim``, and where that part lies."""
    size = tensor.shape[dim]
    if is_dtensor(tensor):
        if group is not None:
            raise ValueError(f"vocab_group is for plain shards, but {name} is a DTensor, which knows its group.")
        return _split_dtensor(tensor, dim % tensor.ndim, name)
    if group is None or group.size() == 1:
        return tensor, VocabShard(0, size, size)
    if static_shapes:
        raise ValueError("vocab_group exchanges the shards' sizes, which static_shapes=True forbids. Use a DTensor.")
    gathered = torch.zeros(group.size(), dtype=torch.int64, device=tensor.device)
    gathered[group.rank()] = size
    sizes = all_reduce(gathered, group.group_name).tolist()
    return tensor, VocabShard(sum(sizes[: group.rank()]), sum(sizes), max(sizes), group.group_name)


def _split_dtensor(tensor: Any, dim: int, name: str) -> tuple[Tensor, VocabShard]:
    size, mesh = tensor.shape[dim], tensor.device_mesh
    if mesh.ndim == 1 and tensor.placements[0].is_replicate():
        return tensor.to_local(), VocabShard(0, size, size)
    placement = tensor.placements[0]
    if mesh.ndim != 1 or not placement.is_shard() or placement.dim % tensor.ndim != dim:
        raise ValueError(
            f"{name} must be sharded by vocabulary, as Shard({dim}), on a one-dimensional mesh; got "
            f"{tensor.placements}. A weight that FSDP shards is only whole inside its module's forward: use chunk_head."
        )
    largest = -(-size // mesh.size())
    start = min(size, largest * mesh.get_local_rank())
    return tensor.to_local(), VocabShard(start, size, largest, mesh.get_group().group_name)
