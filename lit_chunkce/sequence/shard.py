"""FSDP2 over all ranks. Its mean of the gradients is also what adds up the slices of a row."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn

from lit_chunkce._compat.capture import is_fsdp_unit
from lit_chunkce.backbone.find_blocks import find_blocks
from lit_chunkce.model.copy import copy_module
from lit_chunkce.ops.sharding import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def shard_by_block(model: nn.Module, mesh: "DeviceMesh") -> None:
    """Each block becomes a unit, and the model holds the rest. Units that the user has made stay as they are."""
    from torch.distributed.fsdp import fully_shard

    for name, weight in model.named_parameters():
        sharded: Any = weight
        if is_dtensor(weight) and not (sharded.device_mesh.size() == mesh.size() and _is_in_a_unit(model, name)):
            raise ValueError(
                f"{name} is sharded already, and not by FSDP over all ranks, as sequence parallelism needs. Leave the "
                "sharding to the strategy. It cannot be combined with tensor parallelism."
            )
    if is_fsdp_unit(model):
        return
    uses = weight_uses(model)
    for block in dict.fromkeys(block for _, block in find_blocks(model)):
        is_self_contained = all(uses[weight] == count for weight, count in weight_uses(block).items())
        if is_self_contained and not is_fsdp_unit(block):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for buffer in model.buffers():  # a random one would differ between the slices of a row
        if buffer.is_floating_point() and buffer.is_contiguous() and buffer.device.type == mesh.device_type:
            dist.broadcast(buffer, 0)


def gathered(model: nn.Module, is_wanted: bool) -> nn.Module:
    """A plain copy on the CPU. All ranks must call this, and those that do not want it get one without values."""
    from torch.distributed.fsdp import FSDPModule

    def whole(tensor: Any) -> Tensor:
        values = (tensor.full_tensor() if is_dtensor(tensor) else tensor).detach()
        values = values.to("cpu" if is_wanted else "meta", copy=True)
        return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values

    for part in model.modules():
        if isinstance(part, FSDPModule):  # the root stays gathered after a validation
            part.reshard()
    copy = copy_module(model, whole, hooks=False)
    for part in copy.modules():
        if isinstance(part, FSDPModule):  # the class's name goes into an export's config
            object.__setattr__(part, "__class__", type(part).__bases__[-1])
    return copy


def weight_uses(module: nn.Module) -> Counter[int]:
    """Under how many names the module holds each weight."""
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def expect_unused_weights(model: nn.Module) -> None:
    """A slice may send no token to some expert. FSDP then has to reduce zeros for it, as it can from torch 2.13."""
    for part in model.modules():
        if (setter := getattr(part, "set_reduce_scatter_unused_params", None)) is not None:
            setter(True, recurse=False)


def _is_in_a_unit(model: nn.Module, name: str) -> bool:
    path = name.split(".")
    return any(is_fsdp_unit(model.get_submodule(".".join(path[:depth]))) for depth in range(len(path)))
