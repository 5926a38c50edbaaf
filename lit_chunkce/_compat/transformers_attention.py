"""Get between a transformers model and its attention without changing the model or its config.

``AttentionInterface.register`` adds an implementation under a new name, which the model's config must then carry,
also while backward recomputes a block. So the two lookups themselves are wrapped instead.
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


@functools.cache
def route_attention(mask_type: type, attend: Callable[..., Any]) -> None:
    """From now on, attention that gets a ``mask_type`` goes to ``attend(function, eager_function, *arguments)``.

    With any other mask, the model's function is called as before. This is never undone, because a checkpointed
    block looks its attention up again during backward.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    look_up = private(ALL_ATTENTION_FUNCTIONS, "get_interface", _FEATURE)

    def get_interface(attn_implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        function = look_up(attn_implementation, default)

        def attention(*args: Any, **kwargs: Any) -> Any:
            if isinstance(args[4] if len(args) > 4 else kwargs.get("attention_mask"), mask_type):
                return attend(function, default, *args, **kwargs)
            return function(*args, **kwargs)

        return attention

    ALL_ATTENTION_FUNCTIONS.get_interface = get_interface


@contextlib.contextmanager
def masks_made_by(make: Callable[..., Any]) -> Iterator[None]:
    """Inside, transformers asks ``make(implementation, its own function, **arguments)`` for each mask."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as functions

    overrides = private(functions, "_local_mapping", _FEATURE)
    before = dict(overrides)
    for name in [name for name in functions if name in ("sdpa", "eager", "flex_attention") or "flash" in name]:
        functions[name] = functools.partial(make, name, functions[name])
    try:
        yield
    finally:
        overrides.clear()
        overrides.update(before)
