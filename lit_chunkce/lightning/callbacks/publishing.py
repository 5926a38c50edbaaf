"""How values get from the ranks' devices to the loggers.

All that a step logs is put into one ``Exchange`` as integers. It makes one collective and one copy to the host, and
each value is then computed and logged there. So a logged step waits for the device once, and other steps never do.
"""

import functools
import math
import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor

from lit_chunkce.lightning.callbacks.position import spans_ranks, steps_done
from lit_chunkce.model.flow import tensors_in
from lit_chunkce.ops.sharding import is_distributed

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

Receiver = Callable[[Tensor], None]
Checksum = Tensor | int


class Exchange:
    """Sums over the ranks. Every rank must add tensors of the same shapes, in the same order.

    Ranks along the tensor axis may have the same tokens, or each a slice of a row that the user has split. A ratio of
    two sums is right either way. A count comes with the ``checksum`` of its tokens, and equal ones count once.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._parts: dict[ProcessGroup | None, list[tuple[Tensor, Receiver]]] = {}

    def add(
        self, integers: Tensor, receive: Receiver, group: "ProcessGroup | None" = None, checksum: Checksum | None = None
    ) -> None:
        """``receive`` gets the sum, on the CPU. Another ``group`` costs another collective."""
        group = None if group is data_parallel_group(self.trainer) else group
        if checksum is not None and group is None and (axis := _tensor_axis(self.trainer)) is not None:
            rows = integers.new_zeros(axis.size(), 1 + integers.numel())
            rows[axis.get_local_rank()] = torch.cat([integers.new_zeros(1) + checksum, integers.flatten()])
            integers, receive = rows, functools.partial(_once_each, integers.shape, receive)
        self._parts.setdefault(group, []).append((integers, receive))

    def add_floats(self, values: Tensor, receive: Receiver, checksum: Checksum | None = None) -> None:
        """Each rank puts the bits of its float32 vector in a row of its own, so the integer sum leaves them whole."""
        rows = values.new_zeros(self.trainer.world_size, len(values), dtype=torch.int64)
        rows[self.trainer.global_rank] = values.float().view(torch.int32)
        self.add(rows, lambda bits: receive(bits.int().view(torch.float32).double().sum(0)), checksum=checksum)

    def run(self) -> None:
        for group, parts in self._parts.items():
            flat = torch.cat([integers.flatten() for integers, _ in parts])
            if spans_ranks(self.trainer):
                dist.all_reduce(flat, group=group)
            totals = flat.cpu().split([integers.numel() for integers, _ in parts])
            for total, (integers, receive) in zip(totals, parts, strict=True):
                receive(total.view(integers.shape))


def _once_each(shape: torch.Size, receive: Receiver, rows: Tensor) -> None:
    distinct = {int(row[0]): row[1:] for row in rows.flip(0)}
    receive(torch.stack(list(distinct.values())).sum(0).view(shape))


def checksum_of(trainer: Trainer, so_far: Checksum, batch: Any) -> Checksum:
    """``so_far``, with the integers among these tensors. It stays on the device, and is 0 without a tensor axis."""
    for tensor in tensors_in(batch) if _tensor_axis(trainer) is not None else ():
        if not tensor.is_floating_point():
            places = torch.arange(1, tensor.numel() + 1, device=tensor.device) * 2_654_435_761 % 2**31
            total = ((tensor.flatten().long() + 101) * places).sum()
            so_far = (so_far * 31 + total.to(trainer.strategy.root_device, non_blocking=True)) % 2**40
    return so_far


def _tensor_axis(trainer: Trainer) -> "DeviceMesh | None":
    strategy: Any = trainer.strategy
    axis = strategy.device_mesh["tensor_parallel"] if data_parallel_group(trainer) is not None else None
    return None if axis is None or axis.size() == 1 else axis


class SharesExchange:
    """For a callback with values to read on a logged step. All such callbacks together wait for the device once."""

    def join(self, exchange: Exchange) -> None:
        """Add this step's values. Its own ``on_train_batch_end`` has run."""
        raise NotImplementedError

    def publish(self, trainer: Trainer) -> None:
        """Call it last in ``on_train_batch_end``, at the end of a logged step. The last callback to call it reads."""
        sharing = [each for each in trainer.callbacks if isinstance(each, SharesExchange)]  # type: ignore[attr-defined]
        if self is sharing[-1]:
            exchange = Exchange(trainer)
            for callback in sharing:
                callback.join(exchange)
            exchange.run()


def data_parallel_group(trainer: Trainer) -> "ProcessGroup | None":
    """The ranks that load different batches. None for all ranks."""
    if isinstance(trainer.strategy, ModelParallelStrategy):
        return trainer.strategy.device_mesh["data_parallel"].get_group()
    return None


def is_logged(trainer: Trainer, batch_index: int, first_step: int | None) -> bool:
    """Whether this batch is in a step that the Trainer logs, in the run's first or last, or in an epoch's last."""
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    step, batches = steps_done(trainer), trainer.num_training_batches
    window = trainer.accumulate_grad_batches
    ends_epoch = math.isfinite(batches) and batch_index // window == (batches - 1) // window
    on_interval = interval > 0 and (step + 1) % interval == 0
    return on_interval or trainer.should_stop or ends_epoch or step in (first_step, trainer.max_steps - 1)


def log_step(module: LightningModule, key: str, value: Tensor, prog_bar: bool = False) -> None:
    """From ``on_train_batch_end``. The progress bar reads its values at once, so it should get none from a GPU."""
    module.log(key, value, prog_bar=prog_bar, on_step=True, on_epoch=False, batch_size=1, add_dataloader_idx=False)


def log_epoch(module: LightningModule, key: str, value: Tensor, prog_bar: bool = False) -> None:
    """Log a value that is the same on all ranks. ``sync_dist`` would cost a barrier and a collective for each key."""
    if is_distributed():
        warnings.filterwarnings("ignore", re.escape(f"It is recommended to use `self.log({key!r}, ..., sync_dist"))
    module.log(
        key, value, prog_bar=prog_bar, on_step=False, on_epoch=True, reduce_fx="max", batch_size=1,
        add_dataloader_idx=False,
    )  # fmt: skip


def without_module(callback: Callback) -> dict[str, Any]:
    """A callback's state for a pickle. The Trainer lends it the module's ``log``, which would bring the whole model."""
    return {name: value for name, value in vars(callback).items() if name not in ("log", "log_dict")}
