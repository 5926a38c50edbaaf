"""Get between a transformers model and its attention without changing the model or its config.

``AttentionInterface.register`` adds an implementation under a new name, which the model's config must then carry,
also while backward recomputes a block. So the entries under the usual names are wrapped instead, and put back.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from lit_chunkce._compat import private

_FEATURE = "Attention inside packed documents"


def pretrained_modules(model: nn.Module) -> list[nn.Module]:
    """The transformers models in ``model``, outermost first. It does not import transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    return [] if library is None else [part for part in model.modules() if isinstance(part, library.PreTrainedModel)]


def inner_models(model: nn.Module) -> list[nn.Module]:
    """The transformers models inside a transformers ``model`` that give hidden states, and no logits."""
    found: list[Any] = pretrained_modules(model)
    return [part for part in found[1:] if part.get_output_embeddings() is None] if model in found[:1] else []


def attention_implementation(config: Any) -> str | None:
    name: str | None = private(config, "_attn_implementation", _FEATURE)
    return name


@contextlib.contextmanager
def attention_routed(mask_type: type, attend: Callable[..., Any]) -> Iterator[None]:
    """Inside, attention that gets a ``mask_type`` goes to ``attend(its own function, *arguments)``.

    With any other mask, the model's own function is called as before.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    with contextlib.ExitStack() as stack:
        stack.enter_context(_registered(functions, lambda _, own: _routed(own, mask_type, attend)))
        # The registry has no entry for eager attention: each model passes its own function to the lookup.
        look_up, own = private(functions, "get_interface", _FEATURE), vars(functions).get("get_interface")
        functions.get_interface = _routing_eager(look_up, mask_type, attend)
        if own is None:
            stack.callback(delattr, functions, "get_interface")
        else:
            stack.callback(setattr, functions, "get_interface", own)
        yield


@contextlib.contextmanager
def masks_made_by(make: Callable[..., Any]) -> Iterator[None]:
    """Inside, transformers asks ``make(implementation, its own function, **arguments)`` for each mask."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as functions

    with _registered(functions, lambda name, own: functools.partial(make, name, own)):
        yield


@contextlib.contextmanager
def _registered(registry: Any, wrap: Callable[[str, Any], Any]) -> Iterator[None]:
    """An entry that is set on a registry hides the one that transformers registered, until it is deleted."""
    names = [name for name in registry if name in ("sdpa", "eager", "flex_attention") or "flash" in name]
    before = {name: registry[name] for name in names}
    registry.update({name: wrap(name, own) for name, own in before.items()})
    try:
        yield
    finally:
        for name, own in before.items():
            del registry[name]
            if registry.get(name) is not own:  # the user had set one too
                registry[name] = own


# Both are cached, because torch.compile would take a new function for a new model.
@functools.cache
def _routed(own: Callable[..., Any], mask_type: type, attend: Callable[..., Any]) -> Callable[..., Any]:
    def attention(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[4] if len(args) > 4 else kwargs.get("attention_mask"), mask_type):
            return attend(own, *args, **kwargs)
        return own(*args, **kwargs)

    return attention


@functools.lru_cache(maxsize=1)
def _routing_eager(look_up: Callable[..., Any], mask_type: type, attend: Callable[..., Any]) -> Callable[..., Any]:
    def get_interface(attn_implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        own = look_up(attn_implementation, default)
        return _routed.__wrapped__(own, mask_type, attend) if own is default else own

    return get_interface
