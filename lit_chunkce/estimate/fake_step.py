"""One training step of a copy of a module, on fake tensors, in the order of a Trainer's second step.

By then the optimizer has its state, and the last step's gradients may stay until forward has ended.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from lit_chunkce.batch import read_batch
from lit_chunkce.estimate.ledger import Kind, Ledger
from lit_chunkce.estimate.simulation import Simulation
from lit_chunkce.head.labels import shift_left
from lit_chunkce.memory.places import PlaceTracker
from lit_chunkce.model.wrappers import base_model
from lit_chunkce.ops.sharding import is_dtensor

ZeroGrad = Literal["before forward", "before backward", "never"]
# What steps and configure_optimizers commonly ask their Trainer. A real one would look at the machine and the cluster.
_TRAINER = {
    "estimated_stepping_batches": 1000, "max_steps": 1000, "max_epochs": 1, "global_step": 1, "current_epoch": 0,
    "world_size": 1, "global_rank": 0, "local_rank": 0, "is_global_zero": True, "accumulate_grad_batches": 1,
    "training": True, "datamodule": None, "logger": None, "loggers": (),
}  # fmt: skip


def fake_copy(module: nn.Module, simulation: Simulation, dtype: torch.dtype | None) -> nn.Module:
    """A deep copy with fake weights, which are cast to ``dtype`` if there is one."""
    if isinstance(module, LightningModule) and next(module.parameters(), None) is None:
        module = copy.deepcopy(module)
        with torch.device("meta"):
            module.configure_model()
    replaced: dict[int, Any] = {}
    for tensor in (*module.parameters(), *module.buffers()):
        if is_dtensor(tensor):
            raise ValueError("estimate_memory takes the model before it is sharded. Give data_parallel and sharded.")
        cast = dtype is not None and tensor.is_floating_point()
        fake = simulation.stand_in(torch.empty_like(tensor, dtype=dtype, device="meta") if cast else tensor)
        replaced[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    return copy.deepcopy(module, replaced).train()


def attach_trainer(module: LightningModule) -> None:
    module.trainer = SimpleNamespace(**_TRAINER, callbacks=[])  # type: ignore[assignment]


def plain_loss(module: LightningModule, batch: Any) -> Tensor:
    """The loss as it is taken without this package: the model's own, or cross-entropy on its logits."""
    read, model = read_batch(batch, causal=getattr(module, "causal", True)), dict(module.named_children()).get("model")
    batch, labels, needs_shift = read.fields, read.labels, read.needs_shift
    if model is None:
        output = module(batch)
    else:
        takes = inspect.signature(type(base_model(model)).forward).parameters
        arguments = {name: value for name, value in batch.items() if name in takes and name != "input_ids"}
        arguments |= {name: labels for name in ("labels", "targets") if name in takes}
        if hasattr(getattr(model, "config", None), "use_cache"):
            arguments["use_cache"] = False
        output = model(batch["input_ids"], **arguments)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    found: Tensor = min((part for part in parts if isinstance(part, Tensor)), key=lambda part: part.ndim > 0)
    if found.ndim == 0:
        return found
    return F.cross_entropy(found.flatten(0, -2), (shift_left(labels, -100) if needs_shift else labels).flatten())


class FakeStep:
    """Stands in for the Trainer. Make it and run it inside the simulation's mode."""

    def __init__(self, module: LightningModule, ledger: Ledger, blocks: list[nn.Module], on_cuda: bool) -> None:
        self.module, self.ledger = module, ledger
        self.parameters = list(module.parameters())
        self.in_blocks = {id(parameter) for block in blocks for parameter in block.parameters()}
        self.tracker: PlaceTracker | None = None
        self.optimizers = _optimizers(module.configure_optimizers())
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            if "foreach" in group and group["foreach"] is None and not group.get("fused"):
                group["foreach"] = on_cuda  # torch's default, which decides the step's temporaries
        vars(module).update(
            dict.fromkeys(("log", "log_dict", "clip_gradients"), _nothing),
            manual_backward=self._backward,
            optimizers=lambda *_, **__: self._for_manual_use(),
            lr_schedulers=lambda: SimpleNamespace(step=_nothing),
        )
        for parameter in self.parameters:
            parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
        for optimizer in self.optimizers:
            optimizer.step()
            ledger.label(
                (value for state in optimizer.state.values() for value in state.values()), Kind.OPTIMIZER_STATE
            )
        ledger.label((*self.parameters, *module.buffers()), Kind.PARAMETER)
        ledger.label((parameter.grad for parameter in self.parameters), Kind.GRADIENT)

    def training_step(self, batch: Any) -> Callable[[], Any]:
        takes_index = len(inspect.signature(self.module.training_step).parameters) > 1
        return lambda: self.module.training_step(batch, *[0] * takes_index)

    def run(
        self, step: Callable[[], Any], autocast: torch.dtype | None, zero_grad: ZeroGrad, named: nn.Module | None
    ) -> None:
        """The ledger learns which submodule of ``named`` made each allocation."""
        self.tracker = None if named is None else PlaceTracker([named], self.ledger.move)
        try:
            if zero_grad == "before forward":
                self.module.zero_grad()
            self.ledger.phase = "forward"
            with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
                loss = step()
            if self.module.automatic_optimization:
                loss = loss["loss"] if isinstance(loss, Mapping) else loss
                if zero_grad == "before backward":
                    self.module.zero_grad()
                self._backward(loss)
                self._step(self.optimizers[0])
        finally:
            if self.tracker is not None:
                self.tracker.stop()

    def _backward(self, loss: Tensor, *_: Any, retain_graph: bool = False) -> None:
        if self.tracker is not None:
            self.tracker.before_backward(loss)
        self.ledger.phase = "backward"
        old = {id(parameter.grad) for parameter in self.parameters}
        # Given a tensor, backward would leave the mode of the CUDA kernels, which recomputed blocks need too.
        torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)], retain_graph=retain_graph)
        for parameter in self.parameters:
            is_outer = id(parameter) not in self.in_blocks and id(parameter.grad) not in old
            self.ledger.label([parameter.grad], Kind.OUTER_GRADIENT if is_outer else Kind.GRADIENT)
        self.ledger.phase = "forward"

    def _step(self, optimizer: Optimizer) -> None:
        self.ledger.phase = "optimizer"
        optimizer.step()
        self.ledger.phase = "forward"

    def _for_manual_use(self) -> Any:
        wrapped = [
            SimpleNamespace(
                step=lambda own=own: self._step(own), zero_grad=own.zero_grad, param_groups=own.param_groups
            )
            for own in self.optimizers
        ]
        return wrapped[0] if len(wrapped) == 1 else wrapped


def _optimizers(configured: Any) -> list[Optimizer]:
    """From any of the forms that ``configure_optimizers`` may return."""
    if isinstance(configured, Mapping):
        return _optimizers(configured.get("optimizer"))
    if isinstance(configured, (list, tuple)):
        return [optimizer for part in configured for optimizer in _optimizers(part)]
    return [configured] if isinstance(configured, Optimizer) else []


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
