"""How many positions a model was made for, and the warning for a document that has more."""

import warnings
from contextlib import suppress
from typing import Any

from torch import nn


def rope_settings(config: Any) -> dict[str, dict[str, Any]]:
    """A text config's ``rope_parameters`` by kind of layer. The kind "" is every layer. Empty without RoPE."""
    given = {} if getattr(config, "alibi", False) else getattr(config, "rope_parameters", None) or {}
    by_kind = {"": given} if "rope_type" in given else given
    return {kind: one for kind, one in by_kind.items() if isinstance(one, dict) and one.get("rope_theta")}


def context_of(config: Any) -> int:
    """The context that a text config states, or 0. Cards add YaRN or dynamic scaling without raising the length."""
    length = getattr(config, "max_position_embeddings", None) or 0
    scaled = [
        one.get("original_max_position_embeddings", length) * (one.get("factor") or 1)
        for one in rope_settings(config).values()
        if one["rope_type"] in ("yarn", "dynamic")
    ]
    return round(max([length, *scaled]))


def rope_context(model: nn.Module) -> int:
    """The context of a transformers model with RoPE. It runs on longer documents too, but badly. 0 for all others."""
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else None
    return context_of(text) if rope_settings(text) else 0


def warn_beyond_context(context: int, longest: int) -> None:
    """The text holds no count, so that Python shows it once."""
    if 0 < context < longest:
        warnings.warn(
            f"Some documents are longer than the {context:,} tokens that the model was made for, and its loss is "
            "usually far worse beyond that. Extend the model with load_pretrained(name, context_length=...), or "
            f"--model.model.context_length. Or keep rows to {context:,} tokens.",
            stacklevel=1,
        )


def position_limit(model: nn.Module) -> int:
    """The number of positions that a model has learned embeddings for, or 0 if it has no such hard limit."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    tokens = token_embedding(model)
    others = [part for part in model.modules() if isinstance(part, nn.Embedding) and part is not tokens]
    learned = any(0 <= other.num_embeddings - positions <= 2 for other in others)  # some have two rows to spare
    return positions if learned else 0


def token_embedding(model: Any) -> nn.Embedding | None:
    tokens = getattr(model, "embedding", None)
    with suppress(AttributeError, NotImplementedError):
        tokens = model.get_input_embeddings()
    return tokens if isinstance(tokens, nn.Embedding) else None
