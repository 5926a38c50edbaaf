"""The keywords for ``from_pretrained``, completed so that they do what a model's card says and fetch no code."""

from typing import Any

from lit_chunkce.pretrained.base import require

_WHERE_FILES_ARE = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
_BUILT_IN_KERNELS = (None, "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")
_ROPE_OPTIONS = ("rope_scaling", "rope_parameters", "rope_theta")
# The parameters of one way of scaling, which another way must not inherit.
_SCALING = (
    "rope_type", "type", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor",
    "beta_fast", "beta_slow", "attention_factor", "short_factor", "long_factor", "mscale", "mscale_all_dim", "truncate",
)  # fmt: skip


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that say where a model's files are."""
    return {key: options[key] for key in _WHERE_FILES_ARE if options.get(key) is not None}


def complete_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    transformers, where = require("transformers"), hub_options(options)
    stored, _ = transformers.PreTrainedConfig.get_config_dict(name, **where)
    options = {"use_kernels": "kernel_config" in options} | options
    for key in ("attn_implementation", "experts_implementation"):  # a model's config may name a hub repository here
        if stored.get(key) not in _BUILT_IN_KERNELS:
            options.setdefault(key, None)
    if "text_config" not in stored and not options.keys() & _ROPE_OPTIONS:
        return options
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=options["trust_remote_code"], **where)
    text = config.get_text_config()
    if options.keys() & _ROPE_OPTIONS and getattr(text, "rope_parameters", None):
        options["rope_parameters"] = _rope(text, {key: options.pop(key) for key in _ROPE_OPTIONS if key in options})
    if text is not config:  # the language model reads its own part of the config only
        own = {
            key: options.pop(key) for key in text.to_dict().keys() & options.keys() - vars(config).keys() - {"dtype"}
        }
        options |= {"text_config": own | options.get("text_config", {})} if own else {}
    return options


def _rope(config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The config's ``rope_parameters`` with these changes. Cards give the scaling alone, without the model's theta."""

    def changed(old: dict[str, Any], new: dict[str, Any] | None) -> dict[str, Any]:
        if new is None or new.keys() & {"rope_type", "type"}:
            old = {key: value for key, value in old.items() if key not in _SCALING}
        return old | (new or {})

    old, new = config.rope_parameters, given.get("rope_scaling", given.get("rope_parameters", {}))
    theta = {"rope_theta": given["rope_theta"]} if "rope_theta" in given else {}
    if "rope_type" in old:
        config.rope_parameters = changed(old, new) | theta
    else:  # there is a set for each type of layer, and scaling is for those that see the whole context
        by_type = new if new and new.keys() <= old.keys() else {"full_attention": new}
        if not by_type.keys() <= old.keys():
            raise ValueError(f"This model has RoPE settings for each of {list(old)}. Give rope_parameters by those.")
        config.rope_parameters = old | {kind: changed(old[kind], one) | theta for kind, one in by_type.items()}
    config.standardize_rope_params()
    return dict(config.rope_parameters)
