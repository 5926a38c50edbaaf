"""Load a Hugging Face model by name, and save it after training."""

import copy
import os
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lit_chunkce._validation import check_choice, check_integer
from lit_chunkce.head.find import is_under_fsdp, unwrap
from lit_chunkce.lightning.callbacks.summary import print_text
from lit_chunkce.lightning.resuming.frozen_base import base_fingerprints, note_base
from lit_chunkce.lightning.resuming.stopping import best_checkpoint, monitoring_saver
from lit_chunkce.ops.sharding import is_dtensor
from lit_chunkce.pretrained.export import check_export, model_weights, read_checkpoint, require, write_pretrained

_WHERE_FILES_ARE = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


def load_pretrained(
    name: str,
    *,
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
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16", "auto"))
    check_integer("lora_rank", lora_rank, low=0)
    name = os.fspath(name)
    given = {"revision": revision, "attn_implementation": attn_implementation}
    options = {"dtype": dtype if dtype == "auto" else getattr(torch, dtype), "trust_remote_code": trust_remote_code}
    options |= {key: value for key, value in given.items() if value is not None} | (model_options or {})
    where = {key: options[key] for key in _WHERE_FILES_ARE if key in options}
    adapter = _adapter_config(name, where, lora_rank)
    if (modules_to_save or lora_options) and not lora_rank:
        raise ValueError("modules_to_save and lora_options belong to new adapters. Give lora_rank too.")
    peft = require("peft") if lora_rank or adapter else None
    if load_in_4bit:
        options = _four_bit_options(options["dtype"]) | options

    base_name = name if adapter is None else adapter.base_model_name_or_path
    if adapter is not None:  # those two say where the adapter is, not its base
        options = {key: value for key, value in options.items() if key != "subfolder"} | {"revision": adapter.revision}
    model, not_read = _load_base(base_name, options)
    if load_in_4bit and "quantization_config" not in (model_options or {}):
        for layer in model.modules():
            if hasattr(layer, "compute_dtype"):
                layer.register_forward_pre_hook(compute_in_autocast_dtype)
    if gradient_checkpointing:
        model.activation_checkpointing_enable()
    if peft is not None:
        fingerprints = base_fingerprints(model, not_read)
        if adapter is None:
            config = {
                "task_type": "CAUSAL_LM", "r": lora_rank, "lora_alpha": lora_alpha or 2 * lora_rank,
                "lora_dropout": lora_dropout, "target_modules": lora_targets, "modules_to_save": modules_to_save,
                "fan_in_fan_out": any(type(module).__name__ == "Conv1D" for module in model.modules()),
            }  # fmt: skip
            model = peft.get_peft_model(model, peft.LoraConfig(**config | (lora_options or {})), revision=revision)
            if os.path.isdir(name):  # so that the saved adapter opens from any working folder
                model.active_peft_config.base_model_name_or_path = os.path.abspath(name)
        else:
            model, where = _with_saved_adapter(model, name, adapter, where, options)
        note_base(model, base_name, fingerprints)
    model.tokenizer_options = where  # the data module loads the tokenizer by the model's name
    return model.train()  # type: ignore[no-any-return]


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


def _without_hub_kernels(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """``options``, so that transformers fetches no kernel that they do not ask for."""
    where = {key: options[key] for key in _WHERE_FILES_ARE if key in options}
    stored, _ = require("transformers").PreTrainedConfig.get_config_dict(name, **where)
    defaults: dict[str, Any] = {"use_kernels": "kernel_config" in options}
    for key in ("attn_implementation", "experts_implementation"):  # a model's config may name a hub repository here
        if stored.get(key) not in (None, "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm"):
            defaults[key] = None
    return defaults | options


def _load_base(name: str, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files did not give."""
    transformers, options = require("transformers"), _without_hub_kernels(name, options)
    if torch.get_default_device().type == "meta":
        for key in ("quantization_config", "device_map", "use_kernels"):
            options.pop(key, None)
        dtype, remote = options.pop("dtype"), options["trust_remote_code"]
        config = transformers.AutoConfig.from_pretrained(name, **options)
        dtype = config.dtype if dtype == "auto" else dtype
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=remote), []
    model, report = transformers.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **options)
    return model, [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]


def _with_saved_adapter(
    base: Any, name: str, config: Any, where: dict[str, Any], base_options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The model, and where its tokenizer is: with the adapter if one was saved there, or else with the base."""
    peft, transformers = require("peft"), require("transformers")
    if base.device.type == "meta":
        config.inference_mode = False
        model = peft.get_peft_model(base, config)
    else:
        model = peft.PeftModel.from_pretrained(base, name, config=config, is_trainable=True, **where)
    folder = Path(name, where.get("subfolder", ""))
    if (folder / "generation_config.json").is_file():
        base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if not (folder / "tokenizer_config.json").is_file():
        return model, {key: base_options[key] for key in _WHERE_FILES_ARE if base_options.get(key) is not None}
    model.name_or_path = name
    return model, where


class SavePretrained(Callback):
    """When training ends, writes a folder that ``from_pretrained`` opens, with the data module's tokenizer.

    Args:
        directory: By default ``pretrained`` in the run's log folder.
        merge_lora: Fold LoRA adapters into the saved weights. False saves the adapters alone.
        weights: "last", or "best" for the checkpoint that a ModelCheckpoint with a monitor has picked.

    Example:
        >>> from lightning.pytorch.callbacks import ModelCheckpoint
        >>> callbacks = [ModelCheckpoint(monitor="val/loss"), SavePretrained("tuned", weights="best")]
    """

    weights = "last"

    def __init__(
        self, directory: str | Path | None = None, merge_lora: bool = True, weights: Literal["last", "best"] = "last"
    ) -> None:
        check_choice("weights", weights, ("last", "best"))
        self.directory, self.merge_lora, self.weights = directory, merge_lora, weights

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_export(pl_module, self._directory(trainer), self.merge_lora, "SavePretrained")
        if is_under_fsdp(pl_module) or any(map(is_dtensor, pl_module.parameters())):
            raise ValueError("SavePretrained cannot save a sharded model. Run `lightning export` on a checkpoint.")
        if self.weights == "best" and monitoring_saver(trainer) is None:
            raise ValueError('SavePretrained(weights="best") needs a ModelCheckpoint with a monitor, such as val/loss.')

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        directory = self._directory(trainer)
        if not trainer.is_global_zero:
            return
        model, best = unwrap(pl_module.get_submodule("model")), best_checkpoint(trainer)
        which = f"the last weights, of step {trainer.global_step}"
        if use_best := self.weights == "best" and best is not None:
            assert best is not None
            checkpoint, model = read_checkpoint(best.path), copy.deepcopy(model)  # the module keeps its own weights
            model.load_state_dict(model_weights(pl_module, checkpoint))
            which = f"the best weights, of step {checkpoint['global_step']} ({best.monitor} {best.score:.4g})"
        elif self.weights == "best":
            which += ", since no checkpoint has a score"
        elif best is not None:
            which += '. SavePretrained(weights="best") or `lightning export` gives those of the best checkpoint'
        data = getattr(trainer, "datamodule", None)
        tokenizer, stop_token_ids = getattr(data, "tokenizer", None), getattr(data, "stop_token_ids", [])
        write_pretrained(model, directory, tokenizer, stop_token_ids, self.merge_lora, in_place=use_best)
        print_text(f"Model: {directory}\n  It holds {which}.")

    def _directory(self, trainer: Trainer) -> Path:
        return Path(self.directory or Path(trainer.log_dir or ".") / "pretrained")
