"""Load a Hugging Face model by name, and save it after training."""

import copy
import importlib
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lit_chunkce._validation import check_choice, check_integer
from lit_chunkce.heads.find import is_under_fsdp, unwrap
from lit_chunkce.ops.sharding import is_dtensor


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
) -> nn.Module:
    """A causal language model, in train mode.

    Args:
        name: A model on the Hugging Face hub, or a folder.
        dtype: Of the weights: "float32", "bfloat16", "float16", or "auto" for the stored one.
        lora_rank: Train LoRA adapters of this rank; 0 trains the whole model.
        lora_alpha: By default twice the rank.
        lora_dropout: Dropout before the adapters.
        lora_targets: The layers that get adapters, as PEFT names them.
        gradient_checkpointing: Recompute each block in backward.
        trust_remote_code: Run code that comes with the model.
    """
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16", "auto"))
    check_integer("lora_rank", lora_rank, low=0)
    transformers, peft = _extra("transformers"), _extra("peft") if lora_rank else None
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype if dtype == "auto" else getattr(torch, dtype), trust_remote_code=trust_remote_code
    )
    if gradient_checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if peft is not None:
        transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=lora_rank, lora_alpha=lora_alpha or 2 * lora_rank, lora_dropout=lora_dropout,
            target_modules=lora_targets, fan_in_fan_out=transposed,
        )  # fmt: skip
        model = peft.get_peft_model(model, config)
    return model.train()  # type: ignore[no-any-return]


class SavePretrained(Callback):
    """When training ends, writes a folder that ``from_pretrained`` opens, with the data module's tokenizer.

    Args:
        directory: By default ``pretrained`` in the run's log folder.
        merge_lora: Fold LoRA adapters into the saved weights. False saves the adapters alone.
    """

    def __init__(self, directory: str | Path | None = None, merge_lora: bool = True) -> None:
        self.directory, self.merge_lora = directory, merge_lora

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = getattr(pl_module, "model", None)
        if model is None or not hasattr(unwrap(model), "save_pretrained"):
            raise ValueError("SavePretrained needs a module whose .model is a Hugging Face model.")
        if is_under_fsdp(pl_module) or any(map(is_dtensor, model.parameters())):
            raise ValueError("SavePretrained cannot save a sharded model. Save a checkpoint, and convert that.")
        if self.directory is not None and Path(self.directory).is_file():
            raise ValueError(f"SavePretrained needs a folder, but directory={str(self.directory)!r} is a file.")

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        directory = Path(self.directory or Path(trainer.log_dir or ".") / "pretrained")
        if not trainer.is_global_zero:
            return
        model: Any = unwrap(pl_module.model)
        if self.merge_lora and hasattr(model, "merge_and_unload"):
            model = _merged_copy(model)
        model.save_pretrained(directory)
        tokenizer = getattr(getattr(trainer, "datamodule", None), "tokenizer", None)
        if tokenizer is not None and hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(directory)
        print(f"Model: {directory}")


def _merged_copy(model: Any) -> Any:
    """Merging destroys the adapters, and the trained module may still be used."""
    merged = copy.deepcopy(model)
    head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
    if hasattr(head, "base_layer") or hasattr(embedding, "base_layer"):  # or the merge would change a tied twin too
        layer = getattr(head, "base_layer", head)
        layer.weight = nn.Parameter(layer.weight.detach().clone())
        merged.config.tie_word_embeddings = False
    return merged.merge_and_unload()


def _extra(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"Pretrained models need {package}: pip install 'lit-chunkce[hf]'") from error
