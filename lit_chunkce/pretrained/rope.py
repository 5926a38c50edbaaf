"""Changes to a config's RoPE settings: a longer context, and scaling as model cards give it.

The frequencies are computed by transformers. This file only chooses their parameters.
"""

import copy
from collections.abc import Mapping
from typing import Any

from lit_chunkce._validation import check_choice, check_integer, check_number
from lit_chunkce.model.context import context_of, rope_settings

Rope = str | Mapping[str, Any] | None

ROPE_OPTIONS = ("rope_scaling", "rope_parameters", "rope_theta")
_ORIGINAL = "original_max_position_embeddings"
# What each way of scaling reads. transformers passes over any other parameter.
_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor", _ORIGINAL, "beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate"),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", _ORIGINAL, "short_factor", "long_factor", "attention_factor"),
}
_SCALING = {"rope_type", "type", *(name for names in _PARAMETERS.values() for name in names)}
_BY_FACTOR = ("linear", "proportional", "yarn", "llama3")  # a larger factor stretches these further
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}  # as in Llama 3.1
_REPLACE = "To replace its scaling, give rope_scaling and max_position_embeddings in model_options instead."


def check_extension(context_length: int | None, rope: Rope, model_options: Mapping[str, Any]) -> None:
    """Refuse the arguments of ``load_pretrained`` that no model could obey."""
    if context_length is not None:
        check_integer("context_length", context_length, low=1)
    if not (rope is None or isinstance(rope, Mapping)):
        check_choice("rope", rope, ("yarn", "linear", "llama3", "none"))
        if context_length is None:
            raise ValueError(f"rope={rope!r} says how to reach a longer context. Give context_length too.")
    given = {*model_options, *model_options.get("text_config", ())}
    twice = given & {"max_position_embeddings", "config", *(() if rope == "none" else ROPE_OPTIONS)}
    if twice and (context_length or rope):
        raise ValueError(
            f"model_options has {min(twice)}, and context_length and rope set the same thing. Give only one of the "
            "two. `rope` takes a dict of RoPE parameters."
        )


def extended(config: Any, context_length: int | None, rope: Rope) -> dict[str, Any]:
    """The changes that give a text config this context. There are none if it has that much already."""
    own, settings = context_of(config), rope_settings(config)
    is_dict = isinstance(rope, Mapping) and bool(rope)
    if not is_dict and (context_length or 0) <= own:
        return {}
    if not (settings and own):
        raise ValueError(
            f"The context of this {config.model_type} model cannot be extended, as it has no RoPE that transformers "
            "can scale. A model with learned positions, such as GPT-2, has none beyond its table: choose one with "
            "RoPE. One with ALiBi or without positions needs no scaling: leave context_length and rope out."
        )
    length = max(context_length or 0, own)
    scaled = {
        kind: _stretched(settings[kind], given, own, length) for kind, given in _by_kind(config, settings, rope).items()
    }
    if context_length is None:  # a dict's factor says how far
        grown = [(one.get("factor") or 1) / (settings[kind].get("factor") or 1) for kind, one in scaled.items()]
        starts = [own if settings[kind].get("factor") else one.get(_ORIGINAL, own) for kind, one in scaled.items()]
        length = round(max([own, *(start * growth for start, growth in zip(starts, grown, strict=True))]))
    is_dynamic = any(one["rope_type"] == "dynamic" for one in scaled.values())  # it starts to scale at this length
    changes = {
        "rope_parameters": scaled[""] if "" in scaled else config.rope_parameters | scaled,
        "max_position_embeddings": config.max_position_embeddings if is_dynamic else length,
    }
    if vars(config).get("head_dim", 0) is None:  # as in Mixtral. YaRN, unlike the model, does not work it out.
        changes["head_dim"] = config.hidden_size // config.num_attention_heads
    _check_opens_again(config, changes)
    return changes


def _by_kind(config: Any, settings: Mapping[str, Any], rope: Rope) -> dict[str, Rope]:
    """What to do to each kind of layer. One that sees only a window meets no new distance, and stays as it is."""
    if isinstance(rope, Mapping) and rope and rope.keys() <= settings.keys():
        return dict(rope)
    whole = [kind for kind in settings if "sliding" not in kind and "chunked" not in kind]
    if not set(whole) <= {"", "full_attention", *(getattr(config, "layer_types", None) or ())}:
        raise ValueError(f"This model has RoPE settings for each of {list(settings)}. Give `rope` as a dict by those.")
    return dict.fromkeys(whole, rope)


def _stretched(old: dict[str, Any], rope: Rope, own: int, length: int) -> dict[str, Any]:
    """One set of RoPE parameters, which serves ``own`` tokens, for ``length``."""
    given: dict[str, Any] = dict(rope) if isinstance(rope, Mapping) else {"rope_type": rope} if rope else {}
    was, alias = old["rope_type"], given.pop("type", None)
    keeps_scaling = bool(given) and not given.keys() & _SCALING  # as with a new rope_theta alone
    kind = given.pop("rope_type", alias) or ("none" if keeps_scaling else "yarn" if was == "default" else was)
    check_choice("rope_type", kind, ("none", *_PARAMETERS))
    if kind in ("none", "default"):
        kind, new = was, {}
        if was in ("yarn", "longrope") and not old.get("factor"):  # it would otherwise follow the new length
            new = {"factor": own / old[_ORIGINAL]}
    elif was == "default":
        start = given.get(_ORIGINAL, own)
        new = {"factor": length / start, _ORIGINAL: start, **_LLAMA3}
        new = {name: value for name, value in new.items() if name in _PARAMETERS[kind]}
    elif was not in _BY_FACTOR:
        raise ValueError(f"This model's {was} RoPE cannot be stretched beyond its {own:,} tokens. {_REPLACE}")
    elif kind == was or (was, kind) == ("proportional", "linear"):
        kind, new = was, {"factor": (old.get("factor") or own / old.get(_ORIGINAL, own)) * length / own}
    else:
        raise ValueError(
            f"This model was trained with {was} scaling, and {kind} would start from other frequencies than its own. "
            f"Leave `rope` out, to stretch its own scaling further. {_REPLACE}"
        )
    known = {*_PARAMETERS.get(kind, ()), *old.keys() - _SCALING}
    if unknown := sorted(given.keys() - known):
        raise ValueError(f"rope has {unknown[0]!r}, which {kind} RoPE does not read. It takes {sorted(known)}.")
    if "factor" in (found := old | {"rope_type": kind} | new | given):
        check_number("The factor of rope", found["factor"], low=1)
    return {name: value for name, value in found.items() if name != "type"}


def _check_opens_again(config: Any, changes: dict[str, Any]) -> None:
    """Keywords of ``from_pretrained`` are not validated, but an export's config.json is. Phi-3 takes no YaRN."""
    try:
        read = type(config).from_dict(config.to_dict() | copy.deepcopy(changes)).rope_parameters
        if read != changes["rope_parameters"]:
            raise ValueError(f"it reads them as {read}")
    except Exception as error:  # the validators raise types of their own
        raise ValueError(
            f"transformers' {config.model_type} does not take the RoPE parameters {changes['rope_parameters']} "
            f'({error!s:.200}). Choose another `rope`, such as {{"rope_theta": ...}} with a larger base.'
        ) from None


def as_cards_give(config: Any, given: dict[str, Any]) -> dict[str, Any]:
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
        changes = {kind: changed(old[kind], one) | theta for kind, one in by_type.items() if old[kind] is not None}
        config.rope_parameters = old | changes
    config.standardize_rope_params()
    return dict(config.rope_parameters)
