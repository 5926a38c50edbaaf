"""LoRA adapters in an export: folded into their base, or alone."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._validation import require
from lit_chunkce.lightning.stop_rows import stop_rows
from lit_chunkce.pretrained.base import Base

LINKED_BASE = "linked_base"  # a folder beside the adapters
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "lora_ga", "loftq")  # values of init_lora_weights


def merged(model: Any) -> Any:
    """The base with the adapters folded into it. This destroys ``model``."""
    if getattr(model, "is_quantized", False):  # merging into 4 bits would round most of the adapters away
        with tempfile.TemporaryDirectory() as adapters:
            model.save_pretrained(adapters, save_embedding_layers=False)
            model = require("peft").PeftModel.from_pretrained(model.unload().dequantize(), adapters)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if any(hasattr(layer, name) for layer in (head, embedding) for name in ("base_layer", "modules_to_save")):
        # One of the two was trained apart from its tied twin.
        if hasattr(head, "base_layer") or not hasattr(head, "modules_to_save"):
            layer = getattr(head, "base_layer", head)
            layer.weight = nn.Parameter(layer.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def changes_its_base(model: Any) -> bool:
    """Whether the adapters were initialized with a part that was taken out of the base's weights."""
    return str(getattr(model.active_peft_config, "init_lora_weights", "")).lower().startswith(_CHANGE_THE_BASE)


def save_adapters(model: Any, base: Base, folder: Path) -> None:
    """Write them for the base as it is published: its class, and its unchanged weights."""
    files = require("safetensors.torch")
    # PEFT would store the whole head beside the adapter of its stop rows.
    is_resized = base.config is not None and "vocab_size" in base.changed_settings()
    model.save_pretrained(folder, save_embedding_layers=False if stop_rows(model) and not is_resized else "auto")
    own, published = base.prefixes()
    if own == published and not changes_its_base(model):
        return
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = files.load_file(folder / "adapter_model.safetensors")
    if changes_its_base(model):
        _undo_change_of_base(model, base, config, tensors)
    if isinstance(config["target_modules"], list):  # what is left of each name is found in both classes
        config["target_modules"] = [name.removeprefix(own) for name in config["target_modules"]]
    root = "base_model.model."
    tensors = {key.replace(root + own, root + published, 1): one for key, one in tensors.items()}
    files.save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def point_at_changed_base(base: Base, options: dict[str, Any], staged: Path, folder: Path) -> dict[str, Any]:
    """PEFT's format cannot hold a changed config, and its loaders would put the adapters on the base without it.

    So the adapters name a folder that has the config. Returns what they named before, which is right on any machine.
    """
    config = json.loads((file := staged / "adapter_config.json").read_bytes())
    base.link_with(options, staged / LINKED_BASE)
    file.write_text(json.dumps(config | {"base_model_name_or_path": str(folder.absolute() / LINKED_BASE)}, indent=2))
    return {"base": config["base_model_name_or_path"]}


@torch.no_grad()
def _undo_change_of_base(model: Any, base: Base, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Make an ordinary LoRA of twice the rank, whose second half is the change that the initialization made.

    PEFT would otherwise initialize again on loading, and get another base if that is random, as fast PiSSA is.
    """
    trained, adapter = model.get_base_model(), model.active_adapter
    original = base.load(type(trained), config=trained.config)
    for name, layer in trained.named_modules():
        if not hasattr(layer, "lora_A") or adapter not in layer.scaling:
            continue
        change = layer.weight.cpu().float() - original.get_submodule(name).weight.float()
        change, rank = change.T if getattr(layer, "fan_in_fan_out", False) else change, layer.r[adapter]
        with torch.random.fork_rng(devices=[]):
            left, values, right = (part[..., :rank] for part in torch.svd_lowrank(change, q=rank + 8))
        down, up = (f"base_model.model.{name}.lora_{part}.weight" for part in "AB")
        # Rounding the changed weight leaves an error that no adapter can hold.
        rounding = 4 * torch.finfo(layer.weight.dtype).eps * layer.weight.float().norm().item()
        if down not in tensors or (change - left * values @ right.T).norm() > rounding + 1e-4 * change.norm():
            raise ValueError(
                f"{name} cannot be written as an adapter on the unchanged base. Merge it: merge_lora=true."
            )
        tensors[down] = torch.cat([tensors[down], right.T.to(tensors[down])])
        tensors[up] = torch.cat([tensors[up], (left * values / layer.scaling[adapter]).to(tensors[up])], 1)
    growth = 2**0.5 if config["use_rslora"] else 2  # keeps the scaling as it is
    config.update(init_lora_weights=True, r=2 * config["r"], lora_alpha=growth * config["lora_alpha"])
    config["rank_pattern"] = {name: 2 * rank for name, rank in config["rank_pattern"].items()}
    config["alpha_pattern"] = {name: growth * alpha for name, alpha in config["alpha_pattern"].items()}
