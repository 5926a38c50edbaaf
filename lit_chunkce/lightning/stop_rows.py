"""Let a LoRA learn to stop at a token that its base never stopped at.

Such a token's row in the head is often untrained, and equal to those of other unused tokens. No hidden state can then
make it likely. So the head gets an adapter too, whose frozen B selects the stop tokens' rows: only those rows train.
It is an ordinary LoRA layer, which the chunked head, merging and PEFT's files already know.
"""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lit_chunkce.model.wrappers import unwrap

_ROWS = "stop_rows"  # on the head's LoRA layer


def stop_rows(module: nn.Module) -> list[int]:
    """The rows that ``set_stop_rows`` has made trainable."""
    return next((vars(part)[_ROWS] for part in module.modules() if _ROWS in vars(part)), [])


class TrainNewStops(Callback):
    """Trains the rows of the data's stop tokens that are not among the model's own, if the head is frozen."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        model: Any = _lora_model(pl_module) if stage == "fit" else None
        head = None if model is None else model.get_output_embeddings()
        if type(head) is not nn.Linear or head.weight.requires_grad:
            return
        known: set[int | None] = set()
        for config in (getattr(model, "generation_config", None), model.config.get_text_config()):
            ids = getattr(config, "eos_token_id", None)
            known.update(ids if isinstance(ids, list) else [ids])
        stops = getattr(getattr(trainer, "datamodule", None), "stop_token_ids", ())
        set_stop_rows(pl_module, [int(token) for token in stops if token not in known and token < head.out_features])


def set_stop_rows(module: nn.Module, rows: Sequence[int]) -> None:
    """Add or remove the head's adapter, so that exactly these rows train."""
    model = _lora_model(module)
    if model is None or stop_rows(module) == list(rows):
        return
    import peft

    base, config, adapter = model.get_base_model(), model.active_peft_config, model.active_adapter
    head = base.get_output_embeddings()
    path = next(name for name, part in base.named_modules() if part is head)
    if stop_rows(module):
        head, config.target_modules = head.get_base_layer(), vars(head)["targets_before"]
    elif hasattr(head, "base_layer"):  # an exported adapter has this layer among its targets
        return
    if rows:
        kept = {name: getattr(config, name) for name in ("r", "lora_alpha", "use_rslora", "use_dora", "lora_bias")}
        holder: Any = nn.ModuleDict({"head": head})
        with torch.random.fork_rng(devices=[]):
            peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["head"], **kept), holder, adapter)
        head = holder["head"]
        head.train(base.training)
        # As PEFT's other adapters, it is float32 beside half-precision weights.
        down, up = (part[adapter].float().weight for part in (head.lora_A, head.lora_B))
        nn.init.zeros_(down)
        up.requires_grad_(False)[list(rows), [column % config.r for column in range(len(rows))]] = 1
        targets = config.target_modules
        vars(head).update({_ROWS: list(rows), "targets_before": targets})
        config.target_modules = f"(?:{targets})|{path}" if isinstance(targets, str) else {*(targets or ()), path}
    base.set_submodule(path, head)


def _lora_model(module: nn.Module) -> Any:
    model: Any = getattr(module, "model", None)
    model = unwrap(model) if isinstance(model, nn.Module) else None
    config = model.active_peft_config if hasattr(type(model), "active_peft_config") else None
    return model if getattr(config, "peft_type", None) == "LORA" and hasattr(model, "get_output_embeddings") else None
