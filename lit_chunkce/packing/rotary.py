"""LongRoPE and dynamic scaling choose their frequencies by a call's longest row. Here each document has its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._untraced import untraced
from lit_chunkce.model.flow import is_following, not_followed
from lit_chunkce.model.override import overriding
from lit_chunkce.packing.running import Step
from lit_chunkce.packing.slices import cut_of, held_shape


def rescaling_parts(model: nn.Module) -> list[nn.Module]:
    """transformers' rotary embeddings that depend on the length. ``rope_type`` may name one for each type of layer."""
    kinds = [(part, str(vars(part).get("rope_type", ""))) for part in model.modules()]
    return [part for part, kind in kinds if "dynamic" in kind or "longrope" in kind]


@contextlib.contextmanager
def frequencies_by_document(model: nn.Module, step: Step) -> Iterator[None]:
    """Inside, those embeddings run once for each document of ``step``."""
    with contextlib.ExitStack() as stack:
        for part in rescaling_parts(model):
            stack.enter_context(overriding(part, forward=functools.partial(_by_document, part.forward, step)))
        yield


@untraced
def _by_document(
    forward: Callable[..., Any], step: Step, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    documents, cut = step.documents, cut_of(step.documents)
    with not_followed():
        if position_ids.shape[-1] != held_shape(documents)[1]:
            return forward(x, position_ids, *args, **kwargs)
        position_ids = position_ids if cut is None else cut.whole(position_ids, -1)
        positions = position_ids.expand(*position_ids.shape[:-2], *documents.shape)
        pieces = []
        for span in documents.spans:
            own = positions[..., span.row : span.row + 1, span.start : span.start + span.length]
            tables = forward(x, torch.zeros_like(own) if span.is_padding else own, *args, **kwargs)
            pieces.append([tables] if isinstance(tables, Tensor) else tables)
    if is_following():  # each token's angles come from its own position
        places = position_ids[..., None]
        joined = [(t[..., :1, :] * (places if t.ndim == places.ndim else places[0])).to(t.dtype) for t in pieces[0]]
    else:
        joined = [torch.cat(row, -2).squeeze(-3).unflatten(-2, documents.shape) for row in zip(*pieces, strict=True)]
        joined = joined if cut is None else [cut.part(table, -2) for table in joined]
    return joined[0] if isinstance(tables, Tensor) else tuple(joined)
