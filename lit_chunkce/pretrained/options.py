"""The keywords for ``from_pretrained``, completed so that they do what a model's card says and fetch no code."""

from typing import Any

from lit_chunkce._validation import require
from lit_chunkce.pretrained.rope import ROPE_OPTIONS, Rope, as_cards_give, extended

_WHERE_FILES_ARE = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
_BUILT_IN_KERNELS = (None, "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that say where a model's files are."""
    return {key: options[key] for key in _WHERE_FILES_ARE if options.get(key) is not None}


def complete_options(name: str, options: dict[str, Any], context_length: int | None, rope: Rope) -> dict[str, Any]:
    transformers, where = require("transformers"), hub_options(options)
    stored, _ = transformers.PreTrainedConfig.get_config_dict(name, **where)
    options = {"use_kernels": "kernel_config" in options} | options
    for key in ("attn_implementation", "experts_implementation"):  # a model's config may name a hub repository here
        if stored.get(key) not in _BUILT_IN_KERNELS:
            options.setdefault(key, None)
    if "text_config" not in stored and not (options.keys() & ROPE_OPTIONS or context_length or rope):
        return options
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=options["trust_remote_code"], **where)
    text = config.get_text_config()
    if "max_position_embeddings" in options and (context_length or rope):  # an adapter was trained with it
        text.max_position_embeddings = options["max_position_embeddings"]
    if options.keys() & ROPE_OPTIONS and getattr(text, "rope_parameters", None):
        given = {key: options.pop(key) for key in ROPE_OPTIONS if key in options}
        options["rope_parameters"] = as_cards_give(text, given)
    options |= extended(text, context_length, rope)
    if text is not config:  # the language model reads its own part of the config only
        shared = vars(config).keys() - {"rope_parameters", "max_position_embeddings"} | {"dtype"}
        own = {key: options.pop(key) for key in text.to_dict().keys() & options.keys() - shared}
        options |= {"text_config": own | options.get("text_config", {})} if own else {}
    return options
