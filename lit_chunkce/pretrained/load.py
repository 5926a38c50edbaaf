"""Load a Hugging Face model by name."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._validation import check_choice, check_integer, require
from lit_chunkce.lightning.resuming.frozen_base import base_fingerprints, note_base
from lit_chunkce.lightning.resuming.model_settings import ORIGIN, plain
from lit_chunkce.lightning.resuming.saved_classes import without_privileges
from lit_chunkce.model.context import rope_context
from lit_chunkce.model.hub_kernels import keep_hub_kernels
from lit_chunkce.pretrained.base import Base
from lit_chunkce.pretrained.export import NOTE, read_note
from lit_chunkce.pretrained.options import complete_options, hub_options
from lit_chunkce.pretrained.rope import check_extension


def load_pretrained(
    name: str,
    *,
    context_length: int | None = None,
    rope: str | dict[str, Any] | None = None,
    dtype: str = "float32",
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: str | list[str] = "all-linear",
    gradient_checkpointing: bool = False,
    trust_remote_code: bool = False,
    revision: str | None = None,
    attn_implementation: str | None = None,
    load_in_4bit: bool = False,
    modules_to_save: list[str] | None = None,
    model_options: dict[str, Any] | None = None,
    lora_options: dict[str, Any] | None = None,
) -> nn.Module:
    """A causal language model, in train mode.

    Args:
        name: A model on the Hugging Face hub, or a folder. An adapter is put on its base and trained further,
            with its own LoRA options.
        context_length: Extend the model's context to this many tokens, by scaling its RoPE. Checkpoints and exports
            keep the scaling. A model that has this context already stays as it is.
        rope: How to scale: "yarn", "linear", "llama3", "none", or a dict of transformers' RoPE parameters. By default
            YaRN, or the model's own way if it is scaled already.
        dtype: Of the weights: "float32", "bfloat16", "float16", or "auto" for the stored one.
        lora_rank: Train LoRA adapters of this rank; 0 trains the whole model.
        lora_alpha: By default twice the rank.
        lora_dropout: Dropout before the adapters.
        lora_targets: The layers that get adapters, as PEFT names them.
        gradient_checkpointing: Recompute each block in backward.
        trust_remote_code: Run code that comes with the model.
        revision: A branch, tag or commit on the hub.
        attn_implementation: Such as "sdpa", "eager" or "flash_attention_2".
        load_in_4bit: Quantize the base to NF4, for QLoRA. It needs bitsandbytes, and computes in the run's precision.
        modules_to_save: Layers to train in full beside the adapters, such as lm_head.
        model_options: More keywords for transformers' from_pretrained. Kernels come from the hub only with
            use_kernels=True, or an attn_implementation that is not installed.
        lora_options: More keywords for PEFT's LoraConfig.

    Returns:
        A transformers model, inside a ``PeftModel`` if it has adapters. Under ``torch.device("meta")`` it is built
        from its config alone.
    """
    arguments = without_privileges(locals() | {"name": _absolute(name)})
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16", "auto"))
    check_integer("lora_rank", lora_rank, low=0)
    check_extension(context_length, rope, model_options or {})
    name = os.fspath(name)
    given = {"revision": revision, "attn_implementation": attn_implementation}
    options = {"dtype": dtype if dtype == "auto" else getattr(torch, dtype), "trust_remote_code": trust_remote_code}
    options |= {key: value for key, value in given.items() if value is not None} | (model_options or {})
    where = hub_options(options)
    adapter = _adapter_config(name, where, lora_rank)
    if (modules_to_save or lora_options) and not lora_rank:
        raise ValueError("modules_to_save and lora_options belong to new adapters. Give lora_rank too.")
    peft = require("peft") if lora_rank or adapter else None
    if load_in_4bit:
        options = _four_bit_options(options["dtype"]) | options

    base_name = name if adapter is None else adapter.base_model_name_or_path
    if adapter is not None:  # those two say where the adapter is, not its base
        options = {key: value for key, value in options.items() if key != "subfolder"} | {"revision": adapter.revision}
        with suppress(OSError):  # only our exports have this file
            note = read_note(Path(require("transformers").utils.cached_file(name, NOTE, **where)))
            options = without_privileges(note["model_options"]) | options
            base_name = adapter.base_model_name_or_path = note.get("base", base_name)
    model, missing, unread = _load_base(base_name, complete_options(base_name, options, context_length, rope))
    is_scaled = rope != "none" and (context_length or rope) and rope_context(model)
    if is_scaled and not any("rope_type" in vars(part) for part in model.modules()):
        raise ValueError(
            f"{base_name} has no layer with transformers' RoPE, so the scaling would have no effect. If it needs no "
            'scaling for longer documents, give rope="none".'
        )
    noted = {"arguments": arguments, "base": _absolute(base_name), "sample": _sample(model, missing), "unread": unread}
    vars(model).update({ORIGIN: plain(noted), "hub_options": hub_options(options)})
    if load_in_4bit and "quantization_config" not in (model_options or {}):
        for layer in model.modules():
            if hasattr(layer, "compute_dtype"):
                layer.register_forward_pre_hook(compute_in_autocast_dtype)
    if options.get("use_kernels"):
        keep_hub_kernels(model)
    if gradient_checkpointing:
        model.activation_checkpointing_enable()
    if peft is not None:
        fingerprints = base_fingerprints(model, missing)
        if adapter is None:
            config = {
                "task_type": "CAUSAL_LM", "r": lora_rank, "lora_alpha": lora_alpha or 2 * lora_rank,
                "lora_dropout": lora_dropout, "target_modules": lora_targets, "modules_to_save": modules_to_save,
                "fan_in_fan_out": any(type(module).__name__ == "Conv1D" for module in model.modules()),
            }  # fmt: skip
            model = peft.get_peft_model(model, peft.LoraConfig(**config | (lora_options or {})), revision=revision)
            model.active_peft_config.base_model_name_or_path = _absolute(name)  # the adapter opens from any folder
        else:
            model, where = _with_saved_adapter(model, name, adapter, where)
        _refuse_frozen_noise(model.get_base_model(), missing, base_name)
        note_base(model, base_name, fingerprints)
    model.tokenizer_options = where  # the data module loads the tokenizer by the model's name
    return model.train()  # type: ignore[no-any-return]


def _absolute(name: str) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else os.fspath(name)


def _adapter_config(name: str, where: dict[str, Any], lora_rank: int) -> Any:
    """PEFT's config, if ``name`` holds an adapter and no whole model."""
    if require("transformers").utils.find_adapter_config_file(name, **where) is None:
        return None
    if os.path.isfile(os.path.join(name, where.get("subfolder", ""), "config.json")):
        return None
    config = require("peft").PeftConfig.from_pretrained(name, **where)
    if lora_rank not in (0, getattr(config, "r", None)):
        raise ValueError(
            f"{name} holds an adapter of rank {getattr(config, 'r', None)}, which lora_rank={lora_rank} cannot change. "
            "Leave lora_rank out to train it further, or start from the merged model."
        )
    return config


def _four_bit_options(dtype: Any) -> dict[str, Any]:
    require("bitsandbytes")
    config = require("transformers").BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16 if dtype == "auto" else dtype,
    )  # fmt: skip
    # Weights are quantized as they reach a device. Among several cards we cannot know the run's, so unless the caller
    # has made it the default device, they are quantized on the CPU and the Trainer moves them.
    device = torch.get_default_device()
    if device.type == "cpu" and torch.cuda.device_count() == 1:
        device = torch.device("cuda", 0)
    return {"quantization_config": config, "device_map": {"": device.index if device.type == "cuda" else device.type}}


def compute_in_autocast_dtype(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    """A forward pre-hook for a 4-bit layer, whose own dtype was fixed before the run's precision was known."""
    device = inputs[0].device.type
    layer.compute_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs[0].dtype


def _load_base(name: str, options: dict[str, Any]) -> tuple[Any, list[str], list[str]]:
    """The model, the names of the weights that its files did not give, and of those in them that it did not take."""
    transformers = require("transformers")
    if torch.get_default_device().type == "meta":
        for key in ("quantization_config", "device_map", "use_kernels"):
            options.pop(key, None)
        dtype, remote = options.pop("dtype"), options["trust_remote_code"]
        config = transformers.AutoConfig.from_pretrained(name, **options)
        dtype = config.dtype if dtype == "auto" else dtype
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=remote), [], []
    model, report = transformers.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **options)
    missing = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
    return model, missing, sorted(report["unexpected_keys"])


def _sample(model: nn.Module, missing: list[str]) -> str:
    """A hash of the start of each weight that was read. It tells one base from another, and reads little."""
    weights = [weight for name, weight in model.named_parameters() if name not in missing and not weight.is_meta]
    starts = (weight.data.flatten()[:64].float().cpu().numpy().tobytes() for weight in weights)
    return hashlib.sha256(b"".join(starts)).hexdigest()


def _refuse_frozen_noise(base: nn.Module, missing: list[str], name: str) -> None:
    """A weight that the files lack is random, and adapters beside it would leave it so."""
    trained = {
        re.sub(r"\.(base_layer|modules_to_save\.[^.]+)", "", key)
        for key, weight in base.named_parameters(remove_duplicate=False)
        if weight.requires_grad
    }
    buffers = {key for key, _ in base.named_buffers()}
    if frozen := sorted(set(missing) - trained - buffers):
        raise ValueError(
            f"{name} lacks {', '.join(frozen[:5])}, which would stay random and frozen beside LoRA adapters. Use a "
            f"base that has it, or train it too with modules_to_save={[frozen[0].rpartition('.')[0]]}."
        )


def _with_saved_adapter(base: Any, name: str, config: Any, where: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model, and where its tokenizer is: with the adapter if one was saved there, or else with the base."""
    peft, transformers = require("peft"), require("transformers")
    if base.device.type == "meta":
        config.inference_mode = False
        model = peft.get_peft_model(base, config)
    else:
        own, published = Base(base).prefixes()
        renamed = {"key_mapping": {f"^{re.escape(published)}": own}} if own != published else {}
        model = peft.PeftModel.from_pretrained(base, name, config=config, is_trainable=True, **renamed, **where)
    folder = Path(name, where.get("subfolder", ""))
    if (folder / "generation_config.json").is_file():
        base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if not (folder / "tokenizer_config.json").is_file():
        return model, base.hub_options
    model.name_or_path = name
    return model, where
