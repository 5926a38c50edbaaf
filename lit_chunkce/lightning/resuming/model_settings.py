"""The settings that decide which function a model's weights compute, and where ``load_pretrained`` read them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from lit_chunkce.model.wrappers import unwrap

ORIGIN = "loaded_from"  # the attribute in which load_pretrained notes its arguments, and a sample of the weights

# These keys of transformers' and PEFT's configs serve training, generation or bookkeeping, or show in the weights'
# names. Every other key counts, so that an architecture's own settings need no list.
_NOT_THE_FUNCTION = re.compile(
    r"_.*|output_.*|.*(drop|jitter|loss_coef).*|.*_(token_id|version|path)|architectures|auto_map(ping)?|(torch_)?dtype"
    r"|use_cache|return_dict|initializer_range|id2label|label2id|problem_type|chunk_size_feed_forward|revision"
    r"|quantization_config|task_specific_params|inference_mode|task_type|runtime_config|fan_in_fan_out|init_lora_weights"
    r"|target_modules|exclude_modules|modules_to_(save|tie)"
)


def model_settings(module: nn.Module) -> dict[str, Any]:
    """Of each child that is a transformers model, a PEFT model or the built-in GPT, by dotted name."""
    found: dict[str, Any] = {}
    for name, child in module.named_children():
        model: Any = unwrap(child)
        settings = dict(model.architecture()) if hasattr(type(model), "architecture") else {}
        if hasattr(getattr(model, "config", None), "get_text_config"):
            adapters = getattr(model, "peft_config", {})
            settings = config_settings(model.config) | {"adapters": sorted(adapters)}
            for adapter, config in adapters.items():
                settings |= _flatten(config.to_dict(), "" if adapter == "default" else f"{adapter}.")
        found |= {key if name == "model" else f"{name}.{key}": value for key, value in settings.items()}
    return found


def config_settings(config: Any) -> dict[str, Any]:
    """Of a transformers config."""
    settings = _flatten(config.to_dict())
    if all(value == "default" for key, value in settings.items() if key.endswith("rope_type")):
        # Only scaled RoPE reads this length. A table of positions shows it in its shape.
        return {key: value for key, value in settings.items() if not key.endswith("max_position_embeddings")}
    return settings


def differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """A setting that only one side has is no difference, since libraries add settings as they grow."""
    changed = [key for key in saved if key in own and saved[key] != own[key]]
    return [f"{key} was {saved[key]!r:.100} and is {own[key]!r:.100}" for key in changed]


def origin(module: nn.Module) -> dict[str, Any]:
    """What ``load_pretrained`` noted on ``module`` or on its ``model``, if that made it."""
    model = getattr(module, "model", None)
    parts = [module, *(model.modules() if isinstance(model, nn.Module) else ())]
    return next((vars(part)[ORIGIN] for part in parts if ORIGIN in vars(part)), {})


def plain(value: Any) -> Any:
    """In the types that ``weights_only=True`` loads."""
    return json.loads(json.dumps(value, default=lambda item: sorted(item) if isinstance(item, set) else str(item)))


def _flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in config.items():
        if _NOT_THE_FUNCTION.fullmatch(str(key)):
            continue
        if isinstance(value, Mapping) and ("model_type" in value or "rope_parameters" in f"{prefix}{key}"):
            found |= _flatten(value, f"{prefix}{key}.")
            if key == "rope_parameters":  # here a key that is added does change the function
                found[f"{prefix}{key}"] = plain(value)
        else:
            found[f"{prefix}{key}"] = plain(value)
    return found
