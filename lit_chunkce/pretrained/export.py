"""From a model or a checkpoint to a folder that ``from_pretrained`` opens."""

import copy
import importlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce.head.find import unwrap
from lit_chunkce.lightning.resuming.frozen_base import restore_frozen_base
from lit_chunkce.lightning.resuming.storage import check_checkpoint, flush_to_disk, last_whole, staging
from lit_chunkce.pretrained.gpt import GPT

_STARCODER2_NAMES = {
    "embedding": "model.embed_tokens", "blocks": "model.layers", "norm": "model.norm",
    "attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm", "query": "self_attn.q_proj",
    "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.o_proj", "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}  # fmt: skip


def require(package: str) -> Any:
    """Import a package that the base install lacks."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"This needs {package}: pip install {package}") from error


def read_checkpoint(path: str | Path, weights_only: bool = True) -> dict[str, Any]:
    """A checkpoint file, or a sharded one's folder with its weights made whole and without its optimizer."""
    path = Path(last_whole(path))
    if not path.exists():
        others = ", ".join(sorted(other.name for other in path.parent.glob("*.ckpt"))[:10])
        raise FileNotFoundError(f"{path} does not exist." + (f" That folder has {others}." if others else ""))
    if not (path.is_file() or (path / "meta.pt").is_file()):
        raise FileNotFoundError(f"{path} is neither a checkpoint file nor the folder of a sharded checkpoint.")
    check_checkpoint(path)
    file = path if path.is_file() else path / "meta.pt"
    checkpoint: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=weights_only, mmap=True)
    if path.is_dir():
        checkpoint["state_dict"] = _read_shards(path)
    if "state_dict" not in checkpoint:
        raise ValueError(f"{path} is not a Lightning checkpoint: it has no state_dict.")
    return checkpoint


def model_weights(module: nn.Module, checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """The checkpoint's weights for ``module.model``, without the prefixes of the module and of torch.compile."""
    restore_frozen_base(module, checkpoint)
    weights = {key.replace("_orig_mod.", ""): tensor for key, tensor in checkpoint["state_dict"].items()}
    return {key.removeprefix("model."): tensor for key, tensor in weights.items() if key.startswith("model.")}


def check_export(module: nn.Module, directory: str | Path | None, merge_lora: bool, who: str) -> None:
    """Refuse what ``write_pretrained`` could not write, or what would spoil a folder. ``who`` opens the messages."""
    model: Any = getattr(module, "model", None)
    model = None if model is None else unwrap(model)
    if not (hasattr(model, "save_pretrained") or isinstance(model, GPT)):
        raise ValueError(f"{who} needs a module whose .model is a Hugging Face model, or the built-in GPT.")
    require("transformers")
    if directory is None:
        return
    folder, has_adapters = Path(directory), hasattr(model, "merge_and_unload")
    if folder.is_file():
        raise ValueError(f"{who} needs a folder, but directory={str(directory)!r} is a file.")
    if has_adapters and folder.resolve() == Path(model.get_base_model().name_or_path).resolve():
        raise ValueError(f"{who} will not write into {folder}: it holds the base, which the checkpoints need as it is.")
    other, its_file = (
        ("a whole model", "config.json") if has_adapters and not merge_lora else ("an adapter", "adapter_config.json")
    )
    if (folder / its_file).exists():
        raise ValueError(
            f"{who} will not write into {folder}: it holds {other}, and from_pretrained would then put the adapter "
            "on top of the whole model. Choose another folder."
        )


def write_pretrained(
    model: Any, directory: Path, tokenizer: Any, stop_token_ids: Sequence[int], merge_lora: bool, in_place: bool
) -> None:
    """Each file appears whole or not at all. With ``in_place``, merging may destroy ``model``'s adapters."""
    if isinstance(model, GPT):
        model = _as_starcoder2(model)
    elif merge_lora and hasattr(model, "merge_and_unload"):
        model = _merged(model if in_place else copy.deepcopy(model))
    is_new = not directory.exists()
    with staging(directory if is_new else directory / "model") as staged:
        model.save_pretrained(staged)
        _save_stop_tokens(model, stop_token_ids, staged)
        if tokenizer is not None:
            _save_tokenizer(tokenizer, stop_token_ids, staged)
        files = [file for file in staged.rglob("*") if file.is_file()]
        for file in files:
            flush_to_disk(file)
        if is_new:
            staged.rename(directory)
            return
        for file in files:  # the folder may hold other files of the user's
            target = directory / file.relative_to(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


def _read_shards(folder: Path) -> dict[str, Tensor]:
    sharded = importlib.import_module("torch.distributed.checkpoint")  # slow to import, and seldom needed
    parts: dict[str, Any] = sharded.FileSystemReader(folder).read_metadata().state_dict_metadata
    weights = {
        key: torch.empty(part.size, dtype=part.properties.dtype)
        for key, part in parts.items()
        if key.startswith(("state_dict.", "model.")) and hasattr(part, "size")  # the second is FSDP1's name
    }
    sharded.load(weights, checkpoint_id=folder, no_dist=True)
    return {key.partition(".")[2]: tensor for key, tensor in weights.items()}


def _merged(model: Any) -> Any:
    if getattr(model, "is_quantized", False):  # merging into 4 bits would round most of the adapters away
        with tempfile.TemporaryDirectory() as adapters:
            model.save_pretrained(adapters)
            model = require("peft").PeftModel.from_pretrained(model.unload().dequantize(), adapters)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if any(hasattr(layer, name) for layer in (head, embedding) for name in ("base_layer", "modules_to_save")):
        # One of the two was trained apart from its tied twin.
        if hasattr(head, "base_layer") or not hasattr(head, "modules_to_save"):
            layer = getattr(head, "base_layer", head)
            layer.weight = nn.Parameter(layer.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return model.merge_and_unload()


def _as_starcoder2(model: GPT) -> Any:
    """The same function in an architecture that transformers has, so that the folder needs no code of ours."""
    transformers, (vocab_size, dim) = require("transformers"), model.embedding.weight.shape
    heads, pairs = dim // model.head_dim, model.head_dim // 2
    # The GPT's slowest rotation has the rate 1/10,000. In transformers that would be the one after the slowest.
    rotary = {"rope_type": "default", "rope_theta": 10_000 ** (pairs / max(pairs - 1, 1))}
    config = transformers.Starcoder2Config(
        vocab_size=vocab_size, hidden_size=dim, intermediate_size=4 * dim, num_hidden_layers=len(model.blocks),
        num_attention_heads=heads, num_key_value_heads=heads, hidden_act="gelu", use_bias=False, rope_parameters=rotary,
        max_position_embeddings=2**20, tie_word_embeddings=model.lm_head.weight is model.embedding.weight,
        bos_token_id=None, eos_token_id=None,
    )  # fmt: skip
    with torch.random.fork_rng(devices=[]):
        converted = transformers.Starcoder2ForCausalLM(config)
    converted.load_state_dict(
        {
            ".".join(_STARCODER2_NAMES.get(part, part) for part in key.split(".")): tensor
            for key, tensor in model.state_dict().items()
        }
    )
    return converted


def _save_stop_tokens(model: Any, stop_token_ids: Sequence[int], folder: Path) -> None:
    """Make ``generate`` stop at the tokens that ended the training data's turns and documents too."""
    config = copy.deepcopy(getattr(model, "generation_config", None))
    if config is None:
        return
    own = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
    if not set(stop_token_ids) <= set(own):
        config.eos_token_id = list(dict.fromkeys([*stop_token_ids, *own]))
    # Its save_pretrained would refuse flags that some published models have, and so lose the adapters.
    config.to_json_file(folder / "generation_config.json")


def _save_tokenizer(tokenizer: Any, stop_token_ids: Sequence[int], folder: Path) -> None:
    if isinstance(tokenizer, require("tokenizers").Tokenizer):
        end = tokenizer.id_to_token(stop_token_ids[0]) if stop_token_ids else None
        tokenizer = require("transformers").PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end)
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
