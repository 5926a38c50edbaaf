"""From a model to a folder that ``from_pretrained`` opens."""

import copy
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lit_chunkce._files import flush_to_disk, scratch_beside
from lit_chunkce._stored.formats import EXPORT_VERSION, check_version
from lit_chunkce._validation import require
from lit_chunkce.lightning.resuming.identity import logit_options
from lit_chunkce.lightning.resuming.model_settings import plain
from lit_chunkce.lightning.resuming.tokenizer_files import pack_tokenizer, unpack_tokenizer
from lit_chunkce.model.wrappers import base_model, unwrap
from lit_chunkce.pretrained.adapters import LINKED_BASE, merged, point_at_changed_base, save_adapters
from lit_chunkce.pretrained.base import Base
from lit_chunkce.pretrained.gpt import GPT

NOTE = "lit_chunkce.json"  # in an export: the run that wrote it, and the base and model_options that its adapters need

_WEIGHTS = r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_MODEL_FILES = re.compile(rf"(adapter_)?config\.json|{_WEIGHTS}")
# Beside a new model, these files of an earlier one would still be read.
_READ_BESIDE = re.compile(
    r"(generation|tokenizer|(video_)?(pre)?processor)_config\.json|tokenizer\.(json|model)|chat_template\.(jinja|json)"
    r"|(vocab|added_tokens|special_tokens_map)\.json|merges\.txt|additional_chat_templates/.*\.jinja"
)
_STARCODER2_NAMES = {
    "embedding": "model.embed_tokens", "blocks": "model.layers", "norm": "model.norm",
    "attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm", "query": "self_attn.q_proj",
    "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.o_proj", "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}  # fmt: skip


def read_note(file: Path) -> dict[str, Any]:
    note: dict[str, Any] = json.loads(file.read_bytes())
    check_version(f"The format of {file}", note.get("version"), EXPORT_VERSION)
    return note


def holds_another_model(folder: Path, run: str) -> bool:
    """Whether ``folder`` has a model that the run with this id did not write."""
    if not (folder.is_dir() and any(_MODEL_FILES.fullmatch(file.name) for file in folder.iterdir())):
        return False
    return not (folder / NOTE).is_file() or read_note(folder / NOTE).get("run") != run


def check_export(module: nn.Module, folder: Path, merge_lora: bool, run: str, overwrite: bool, who: str) -> None:
    """Refuse what ``write_pretrained`` could not write, or what would spoil a folder. ``who`` opens the messages."""
    model: Any = getattr(module, "model", None)
    model = None if model is None else unwrap(model)
    if not (hasattr(model, "save_pretrained") or isinstance(model, GPT)):
        raise ValueError(f"{who} needs a module whose .model is a Hugging Face model, or the built-in GPT.")
    require("transformers")
    # With hidden_states, these options stand in for the model's own last step, which an export does have.
    is_changed = (logits := logit_options(module)) != logit_options(nn.Module())
    if is_changed and module._language_model() is not None:  # type: ignore[operator]
        raise ValueError(
            f"{who} cannot write {logits} into the model, which would give other logits than in training. To have it "
            "anyway, run `lightning export` with the run's config and --model.logit_scale 1 --model.softcap null."
        )
    has_adapters = hasattr(model, "merge_and_unload")
    if folder.is_file():
        raise ValueError(f"{who} needs a folder, but directory={str(folder)!r} is a file.")
    if has_adapters and (base := model.get_base_model().name_or_path) and folder.resolve() == Path(base).resolve():
        raise ValueError(f"{who} will not write into {folder}: it holds the base, which the checkpoints need as it is.")
    alone = has_adapters and not merge_lora
    if alone and getattr(model.active_peft_config, "init_lora_weights", None) == "loftq":
        raise ValueError(
            f"{who} cannot write LoftQ's adapters alone, as they need a changed base. Give merge_lora=true."
        )
    other, its_file = ("a whole model", "config.json") if alone else ("an adapter", "adapter_config.json")
    if (folder / its_file).exists():
        raise ValueError(
            f"{who} will not write into {folder}: it holds {other}, and from_pretrained would then put the adapter "
            "on top of the whole model. Choose another folder."
        )
    if not overwrite and holds_another_model(folder, run):
        raise ValueError(
            f"{who} will not write into {folder}: it holds another model. Choose another folder, or give "
            "overwrite=true to replace that model."
        )


def write_pretrained(model: Any, folder: Path, training: dict[str, Any], merge_lora: bool, in_place: bool) -> str:
    """Write the model with what ``training_record`` says of it, and return a line for the user if one is needed.

    Nothing in ``folder`` changes until all files are whole. With ``in_place``, merging may destroy the adapters.
    """
    if isinstance(model, GPT):
        model = _as_starcoder2(model)
    elif merge_lora and hasattr(model, "merge_and_unload"):
        model = merged(model if in_place else copy.deepcopy(model))
    _check_finite(model)
    base, options = Base(base_model(model)), {}
    with scratch_beside(folder / "model" if folder.exists() else folder) as staged:
        staged.mkdir()
        unpack_tokenizer(training.get("tokenizer_files") or pack_tokenizer(base.tokenizer(), {}), staged)
        if (context := base.extended_context()) and (file := staged / "tokenizer_config.json").is_file():
            file.write_text(json.dumps(json.loads(file.read_bytes()) | {"model_max_length": context}, indent=2))
        base.copy_processor(staged)
        if base.model is model:
            published = base.around_model()
            unread = base.unread_weights(published)
            published.save_pretrained(staged, **{"state_dict": published.state_dict() | unread} if unread else {})
        else:
            save_adapters(model, base, staged)
            options = {name: value for name, value in base.changed_settings().items() if name != "vocab_size"}
        _save_stop_tokens(model, training.get("stop_token_ids", ()), staged)
        note = {"version": EXPORT_VERSION, "run": training["id"], "model_options": plain(options)}
        if options and base.config is not None:
            note |= point_at_changed_base(base, options, staged, folder)
        (staged / NOTE).write_text(json.dumps(note, indent=2))
        _move_in(staged, folder)
    needed = f"\n  The adapters need their base with other {', '.join(options)}. "
    return f"{needed}If you move them, open them with load_pretrained." if options else ""


def _check_finite(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.element_size() > 1 and not weight.isfinite().all():
            raise ValueError(f"{name} is not finite, so nothing is exported. Export a checkpoint from before that.")


def _move_in(staged: Path, folder: Path) -> None:
    names = {file.relative_to(staged).as_posix() for file in staged.rglob("*") if file.is_file()}
    for name in names:
        if not (staged / name).is_symlink():
            flush_to_disk(staged / name)
    if not folder.exists():
        os.replace(staged, folder)
        return
    # The folder may hold other files of the user's, so it is not replaced whole.
    present = {file.relative_to(folder).as_posix() for pattern in ("*", "*/*") for file in folder.glob(pattern)}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staged / name, folder / name)
    for name in present - names if any(map(_MODEL_FILES.fullmatch, present)) else ():
        is_old_link = name.startswith(f"{LINKED_BASE}/")
        if is_old_link or _MODEL_FILES.fullmatch(name) or _READ_BESIDE.fullmatch(name):
            (folder / name).unlink()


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
