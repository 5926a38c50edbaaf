"""The built-in GPT under FSDP2 and tensor parallelism. It also shows how to shard a model of your own."""

from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import DeviceMesh

from lit_chunkce.lightning.module import ChunkedLMModule
from lit_chunkce.lightning.strategies import SequenceParallelStrategy
from lit_chunkce.pretrained.gpt import GPT


class ParallelGPTModule(ChunkedLMModule):
    """A ``ChunkedLMModule`` that shards a ``GPT`` over the mesh of ``ModelParallelStrategy``.

    It takes the arguments of ``ChunkedLMModule``. Under any other strategy it leaves the model whole.
    """

    _sharded = False

    def configure_model(self) -> None:
        if self._sharded or self._trainer is None or not isinstance(self.trainer.strategy, ModelParallelStrategy):
            return
        if isinstance(self.trainer.strategy, SequenceParallelStrategy):  # it shards the model itself
            return
        if not isinstance(self.model, GPT):
            raise TypeError(f"ParallelGPTModule shards the built-in GPT, got {type(self.model).__name__}.")
        shard_gpt(self.model, self.trainer.strategy.device_mesh)
        self._sharded = True


def shard_gpt(model: GPT, mesh: DeviceMesh) -> GPT:
    """Split heads, feed-forward layers and the vocabulary over "tensor_parallel", then shard over "data_parallel".

    Args:
        model: Changed in place.
        mesh: A device mesh with those two dimensions.

    Returns:
        The same model.
    """
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    tied, ranks = model.lm_head.weight is model.embedding.weight, mesh["tensor_parallel"].size()
    if ranks > 1:
        heads = model.embedding.embedding_dim // model.head_dim
        if heads % ranks:
            raise ValueError(f"heads={heads} must be a multiple of tensor_parallel_size={ranks}.")
        plan: dict[str, Any] = {f"blocks.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "up")}
        plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("out", "down")}
        plan["embedding"] = RowwiseParallel(input_layouts=Replicate())
        plan["lm_head"] = ColwiseParallel(output_layouts=Shard(-1))
        parallelize_module(model, mesh["tensor_parallel"], plan)
        if tied:  # each style made a parameter of its own; both are split by vocabulary
            model.lm_head.weight = model.embedding.weight
    if mesh["data_parallel"].size() > 1:
        for block in model.blocks:
            fully_shard(block, mesh=mesh["data_parallel"])
        fully_shard(model, mesh=mesh["data_parallel"])
    return model
