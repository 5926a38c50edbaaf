"""Carry a loss through the output hook of a column-parallel head, which shards or gathers the last dimension."""

from typing import Any

import torch
from torch import Tensor

from lit_chunkce.ops.sharding import is_dtensor


def replicate(values: Tensor, like: Any) -> Tensor:
    """A DTensor on the mesh of ``like``, with one copy of the values for each rank along a new last dimension."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = like.device_mesh
    copies = _Copies.apply(values, mesh.size())  # type: ignore[no-untyped-call]
    return DTensor.from_local(copies, mesh, [Replicate()], run_check=False)


def first_copy(output: Any) -> Any:
    return _First.apply(output.to_local() if is_dtensor(output) else output)  # type: ignore[no-untyped-call]


class _Copies(torch.autograd.Function):
    """With ``_First``: every copy carries the whole gradient, so the copies' gradients are not added."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, count: int) -> Tensor:
        return values[..., None].expand(*values.shape, count).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override, unused-ignore]
        return gradient[..., 0], None


class _First(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor) -> Tensor:
        ctx.shape = copies.shape
        return copies[..., 0].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return gradient[..., None].expand(ctx.shape).contiguous()
