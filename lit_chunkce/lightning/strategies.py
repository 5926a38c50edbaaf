"""Sequence parallelism as a strategy of the Trainer and of Fabric.

A group's ranks get the same batches and return the same results, as those of tensor parallelism do. So the groups lie
along the "tensor_parallel" axis of Lightning's mesh, where its samplers and checkpoints know what to do with them.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.fabric.strategies.model_parallel import ModelParallelStrategy as FabricModelParallelStrategy
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lit_chunkce._compat.model_parallel import set_data_parallel_size
from lit_chunkce._validation import check_integer
from lit_chunkce.head.api import find_chunked
from lit_chunkce.lightning.fabric import has_hooks
from lit_chunkce.lightning.requests import RequestPath
from lit_chunkce.model.override import overriding
from lit_chunkce.model.patch import patches_in
from lit_chunkce.model.wrappers import unwrap
from lit_chunkce.scoring.api import BatchForward, chunk_head
from lit_chunkce.sequence.ranks import Ranks
from lit_chunkce.sequence.shard import shard_by_block, weight_uses


class SequenceParallelStrategy(ModelParallelStrategy):
    """Splits each row over ``size`` devices, and shards the model over all devices with FSDP2.

    Each group of ``size`` consecutive ranks loads the same batches, and each of its ranks gets the whole batch's loss
    and statistics. The module needs no ``configure_model``. A model that mixes its tokens in any way but attention is
    refused at its first batch.

    Args:
        size: How many devices share a row. It must divide the number of devices, and that of the attention heads.
        save_distributed_checkpoint: Each rank writes its shards into a folder. If False, rank 0 writes one file.
        process_group_backend: By default NCCL on GPUs, and gloo on the CPU.
        timeout: Of each collective.

    Example:
        >>> from lightning import Trainer
        >>> trainer = Trainer(accelerator="cpu", devices=8, strategy=SequenceParallelStrategy(size=4))
    """

    def __init__(
        self,
        size: int,
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        check_integer("size", size, low=1)
        super().__init__("auto", size, save_distributed_checkpoint, process_group_backend, timeout)
        self.size, self._groups = size, _Groups(size, timeout)

    def setup_environment(self) -> None:
        """Lightning's, with as many groups as the devices allow."""
        self._groups.fit_to(self)
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        """Shard the model, and have its rows split until the run ends.

        Args:
            trainer: The one that this strategy belongs to.
        """
        module = trainer.lightning_module
        if not splits_rows(module):
            raise TypeError(
                f"{type(self).__name__} splits the rows that a ChunkedLMModule, a module with ChunkedLMMixin or a "
                f"model after chunk_head is given. {type(module).__name__} has none of them."
            )
        self._groups.apply(module, self.device_mesh)
        with overriding(module, configure_model=lambda: None):  # Lightning insists that the module has its own
            super().setup(trainer)

    def teardown(self) -> None:
        """The model stays sharded, and runs on whole rows again."""
        if self.lightning_module is not None:
            split_rows(self.lightning_module, None)
        super().teardown()


class FabricSequenceParallelStrategy(FabricModelParallelStrategy):
    """``SequenceParallelStrategy`` for Fabric. Rows are split in each call with labels of a model that was set up.

    Without a ``ChunkedLMHook``, it gives each model ``chunk_head`` itself.

    Args:
        size: How many devices share a row. It must divide the number of devices, and that of the attention heads.
        save_distributed_checkpoint: Each rank writes its shards into a folder. If False, rank 0 writes one file.
        process_group_backend: By default NCCL on GPUs, and gloo on the CPU.
        timeout: Of each collective.

    Example:
        >>> from lightning import Fabric
        >>> fabric = Fabric(accelerator="cpu", devices=8, strategy=FabricSequenceParallelStrategy(size=4))
    """

    def __init__(
        self,
        size: int,
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        check_integer("size", size, low=1)
        super().__init__(self._parallelize, "auto", size, save_distributed_checkpoint, process_group_backend, timeout)
        self.size, self._groups = size, _Groups(size, timeout)

    def setup_environment(self) -> None:
        """Lightning's, with as many groups as the devices allow."""
        self._groups.fit_to(self)
        super().setup_environment()

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], *args: Any) -> Any:
        """Sharding replaces the weights, so optimizers that were made before it are given the new ones.

        Args:
            module: As for Lightning's.
            optimizers: They must not have taken a step.
            args: As for Lightning's.

        Returns:
            What Lightning's returns.
        """
        if any(optimizer.state for optimizer in optimizers):
            raise ValueError("This optimizer has state already. Make it after fabric.setup_module(model).")
        names = {weight: name for name, weight in module.named_parameters()}
        result = super().setup_module_and_optimizers(module, optimizers, *args)
        sharded = dict(module.named_parameters())
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"] = [sharded[names[weight]] if weight in names else weight for weight in group["params"]]
        return result

    def process_dataloader(self, dataloader: DataLoader[Any]) -> DataLoader[Any]:
        """Without a Trainer, a data module of this package has shared out its rows among all ranks.

        Args:
            dataloader: One that Fabric is setting up.

        Returns:
            The same loader, with one share for each group.
        """
        if (share_out := getattr(dataloader.sampler, "share_out", None)) is not None:
            share_out(**self.distributed_sampler_kwargs)
        return dataloader

    def _parallelize(self, module: Any, mesh: DeviceMesh) -> Any:
        if not (splits_rows(module) or has_hooks(self)):
            chunk_head(module, document_isolation="auto")
        self._groups.apply(module, mesh)
        return module


class _Groups:
    """What both strategies do."""

    def __init__(self, size: int, timeout: timedelta | None) -> None:
        self.size, self.timeout = size, timeout
        self.hosts: Any = None

    def fit_to(self, strategy: Any) -> None:
        count, rest = divmod(strategy.world_size, self.size)
        if rest:
            raise ValueError(f"size={self.size} must divide the number of devices, which is {strategy.world_size}.")
        set_data_parallel_size(strategy, count)

    def apply(self, module: nn.Module, mesh: DeviceMesh) -> None:
        units = list(dict.fromkeys(_outermost_units(module, is_needed=True)))
        if max(Counter(weight for unit in units for weight in weight_uses(unit)).values(), default=1) > 1:
            raise ValueError(
                f"Two children of {type(module).__name__} share a weight, and would be sharded apart. Put them into "
                "one model."
            )
        everyone = init_device_mesh(mesh.device_type, (mesh.size(),))
        for unit in units:
            shard_by_block(unit, everyone)
        if self.hosts is None:
            self.hosts = dist.new_group(backend="gloo", timeout=self.timeout)
        rows, across = mesh["tensor_parallel"], mesh["data_parallel"].get_group()
        ranks = Ranks(self.size, rows.get_local_rank(), rows.get_group(), across, self.hosts)
        split_rows(module, ranks if self.size > 1 else None)


def split_rows(module: nn.Module, ranks: Ranks | None) -> None:
    """From now on, whatever scores a batch in ``module`` splits its rows over ``ranks``."""
    shares = False
    for part in module.modules():
        if isinstance(part, RequestPath):
            part._ranks, shares = ranks, shares or part.share_prefixes
    for forward in patches_in(module, BatchForward):
        forward.packing, shares = replace(forward.packing, ranks=ranks), shares or forward.packing.share_prefixes
    if shares and ranks is not None:
        rank_zero_warn("share_prefixes does not apply under sequence parallelism. Each row computes its own start.")


def splits_rows(module: nn.Module) -> bool:
    return any(isinstance(part, RequestPath) for part in module.modules()) or bool(patches_in(module, BatchForward))


def _outermost_units(module: nn.Module, is_needed: bool) -> Iterator[nn.Module]:
    """The modules to shard. FSDP gathers a weight only inside a forward, and a step is none.

    A frozen child that is no language model of ours stays whole, since it may be used in any way.
    """
    module, model = unwrap(module), None
    if isinstance(module, RequestPath):
        module._prepare_model()  # a backbone is easier to judge while its weights are whole
        if (model := module._language_model()) in (None, module):
            yield module
            return
    if find_chunked(module) is not None or not isinstance(module, (LightningModule, nn.ModuleList, nn.ModuleDict)):
        if is_needed or splits_rows(module) or any(weight.requires_grad for weight in module.parameters()):
            yield module
        return
    for name, weight in module.named_parameters(recurse=False):
        if weight.requires_grad:
            raise ValueError(
                f"{type(module).__name__}.{name} is in no forward, so FSDP could not gather it or add up its "
                "gradients. Move it into a submodule that is called."
            )
    for child in module.children():
        yield from _outermost_units(child, is_needed=child is model)
