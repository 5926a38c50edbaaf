"""Keep torch's random state in checkpoints, so that dropout goes on after a resume as it would have."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_chunkce.callbacks.position import spans_ranks

_KEY = "lit_chunkce_random_states"


class RandomState(Callback):
    """A run with another seed or number of ranks keeps its own state. So a new seed still gives new dropout."""

    def __init__(self) -> None:
        self._loaded: list[dict[str, Any]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = []

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        device = trainer.strategy.root_device
        # Bytes would need a pickle opcode that weights_only refuses, and a load may move tensors to another device.
        state = {"seed": str(torch.initial_seed()), "cpu": torch.get_rng_state().numpy().tobytes().hex()}
        if device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(device).numpy().tobytes().hex()
        checkpoint[_KEY] = [state]
        if spans_ranks(trainer):  # Lightning has every rank make the checkpoint
            checkpoint[_KEY] *= trainer.world_size
            dist.all_gather_object(checkpoint[_KEY], state)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(_KEY, [])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        states, device, self._loaded = self._loaded, trainer.strategy.root_device, []
        if len(states) != trainer.world_size or states[trainer.global_rank]["seed"] != str(torch.initial_seed()):
            return
        state = states[trainer.global_rank]
        torch.set_rng_state(_as_tensor(state["cpu"]))
        if device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(_as_tensor(state["cuda"]), device)


def _as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
