"""Attention inside each document for transformers models, in place of their sequence × sequence masks.

1. During a packed call, the model gets a ``DocumentMask`` where it asks transformers for a mask. That holds the
   documents and the model's own rule (causal, a sliding window, ...), and no array.
2. The model hands it down as it would a mask. So it is also there when backward recomputes a block, and transformers'
   attention functions are wrapped for as long as such a mask exists.
3. ``_attend`` then picks the cheapest way that keeps the model's meaning: flash attention with the documents' lengths,
   PyTorch's fused kernels, or the model's own attention function on a few queries of one document at a time. The last
   keeps whatever that function does, softcap and sinks included.
"""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_values
from lit_chunkce._compat.transformers_attention import attention_routed, masks_made_by
from lit_chunkce._shared import Shared
from lit_chunkce._untraced import untraced
from lit_chunkce.documents import Documents, Span
from lit_chunkce.model.flow import attention_stand_in, not_followed
from lit_chunkce.model.flow.lengths import without_lengths
from lit_chunkce.packing import attention
from lit_chunkce.packing.plan import LENGTH_ARGUMENTS
from lit_chunkce.packing.prefixes import Branches, keys_and_values
from lit_chunkce.packing.running import running_step
from lit_chunkce.packing.slices import cut_of, held_shape

# Inside, a thread whose running step replaces masks gets those of its documents.
document_masks = Shared(lambda: masks_made_by(_make_mask))
_routing = Shared(lambda: attention_routed(DocumentMask, _attend))


@untraced
def _make_mask(implementation: str, own: Callable[..., Any], **arguments: Any) -> Any:
    step = running_step()
    if step is None or not step.plan.masks:
        return own(**arguments)
    shape = without_lengths(tuple(arguments[name] for name in ("batch_size", "q_length", "kv_length")), [])
    is_text = hasattr(arguments.get("config"), "vocab_size")  # a vision tower makes masks too
    rows, width = held_shape(step.documents)
    if shape != (rows, width, width) or not is_text:
        return own(**arguments)
    if (cut := cut_of(step.documents)) is not None:
        cut.check_mask(implementation, arguments["mask_function"])
    step.masks_made += 1
    mask = DocumentMask(implementation, step.documents, step.is_trial, arguments)
    if implementation == "flex_attention" and not step.is_trial:  # its block mask skips other documents by itself
        return own(**arguments | {"mask_function": mask.flex_rule(), "attention_mask": None})
    return mask


class DocumentMask:
    """Which keys each query sees. ``arguments`` are those that transformers gives a mask function."""

    def __init__(self, implementation: str, documents: Documents, is_trial: bool, arguments: dict[str, Any]) -> None:
        self.implementation, self.documents, self.is_trial = implementation, documents, is_trial
        self.rule: Callable[..., Tensor] = arguments["mask_function"]
        self.window: int | None = arguments.get("local_size")
        self.dtype, self.use_vmap = arguments.get("dtype", torch.float32), arguments.get("use_vmap", False)
        # The rule takes places in the row. Chunked attention counts its chunks from the row's first token, so there
        # each document is moved to that place.
        chunk = getattr(arguments["config"], "attention_chunk_size", None)
        is_moved = chunk is not None and chunk == self.window and arguments.get("attention_mask") is not None
        firsts = {span.row: span.start for span in reversed(documents.real)} if is_moved else {}
        self.origins = {span: firsts.get(span.row, span.start) for span in documents.spans}
        _routing.__enter__()
        weakref.finalize(self, _routing.__exit__)

    @functools.cached_property
    def pattern(self) -> str:
        """ "band" for causal attention within ``window``, "full" for bidirectional attention, or else "other"."""
        from transformers import masking_utils

        if self.rule is masking_utils.bidirectional_mask_function:
            return "full"
        causal, sliding = masking_utils.causal_mask_function, masking_utils.sliding_window_causal_mask_function
        if _is_same(self.rule, causal if self.window is None else sliding(self.window)):
            return "band"
        if isinstance(self.documents, Branches):  # the rule takes places in the row, and a branch's keys have several
            return "other"
        is_band = torch.ones((), dtype=torch.bool, device=self.documents.device)  # reading it waits for the device
        for span in self.documents.real:
            reach = span.length if self.window is None else 2 * self.window
            for queries in attention.tiles_of(span.length, self.documents.device):
                keys = range(max(queries.start - reach, 0), min(queries.stop + reach, span.length))
                is_band = is_band & (self._by_rule(span, queries, keys) == self._band(queries, keys)).all()
        return "band" if not has_values(is_band) or is_band else "other"

    def keys_of(self, span: Span, queries: range) -> range:
        return attention.keys_in_band(queries, self.window) if self.pattern == "band" else range(span.length)

    def visible(self, span: Span, queries: range, keys: range) -> Tensor:
        """[1, 1, queries, keys], for places in one document."""
        is_band = self.pattern == "band" or span.is_padding
        return self._band(queries, keys) if is_band else self._by_rule(span, queries, keys)

    def flex_rule(self) -> Callable[..., Tensor]:
        documents, rule = self.documents, self.rule
        numbers = documents.per_token(range(len(documents.spans)))
        places = documents.position_ids() + documents.per_token(list(self.origins.values()))
        return lambda b, h, q, k: (numbers[b, q] == numbers[b, k]) & rule(b, h, places[b, q], places[b, k])

    def _band(self, queries: range, keys: range) -> Tensor:
        return attention.band(queries, keys, self.window, self.documents.device)

    def _by_rule(self, span: Span, queries: range, keys: range) -> Tensor:
        from transformers.masking_utils import sdpa_mask

        origin = self.origins[span]
        mask: Tensor = sdpa_mask(
            batch_size=1, q_length=len(queries), kv_length=len(keys), q_offset=origin + queries.start,
            kv_offset=origin + keys.start, mask_function=lambda b, h, q, k: self.rule(b + span.row, h, q, k),
            allow_is_causal_skip=False, use_vmap=self.use_vmap, device=self.documents.device,
        )  # fmt: skip
        return mask


def _is_same(left: Any, right: Any) -> bool:
    """Whether two of transformers' rules, which are nested closures, have the same code and the same numbers."""
    if isinstance(left, FunctionType) and isinstance(right, FunctionType):
        cells = [tuple(cell.cell_contents for cell in rule.__closure__ or ()) for rule in (left, right)]
        return left.__code__ is right.__code__ and _is_same(*cells)
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(_is_same, left, right))
    return type(left) is type(right) is int and left == right


@untraced
def _attend(
    function: Callable[..., Any], module: nn.Module, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: DocumentMask, **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """As transformers' attention functions: from [batch, heads, sequence, dim] to [batch, sequence, heads, dim]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    mask, documents = attention_mask, attention_mask.documents
    with not_followed():
        if any((x.shape[0], x.shape[2]) != held_shape(documents) for x in (query, key, value)):
            raise ValueError(f"Attention got queries {tuple(query.shape)} and keys {tuple(key.shape)} for packed rows.")
        if any(isinstance(given, Tensor) and given.ndim > 2 for given in kwargs.values()):
            raise ValueError("Attention got a bias or indices for the whole row, which cannot be cut into documents.")
    if mask.is_trial:
        return attention_stand_in(query, key, value).transpose(1, 2).to(value.dtype).contiguous(), None
    kwargs = {name: given for name, given in kwargs.items() if name not in (*LENGTH_ARGUMENTS, "position_ids")}
    if isinstance(documents, Branches) and mask.pattern != "band":
        raise ValueError("Attention has another rule than a causal one, with or without a sliding window.")
    if (cut := cut_of(documents)) is not None:
        query, key, value = cut.to_heads(query, key, value)
        module, kwargs = cut.for_own_heads(module, kwargs, query, key)
    lengths = documents.lengths

    def attend_tile(span: Span, queries: range, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = mask.keys_of(span, queries)
        visible = mask.visible(span, queries, keys)
        if mask.implementation != "sdpa":  # eager attention adds its mask to the scores
            visible = torch.zeros_like(visible, dtype=mask.dtype).masked_fill_(~visible, torch.finfo(mask.dtype).min)
        k, v = (x[:, :, keys.start : keys.stop] for x in (k, v))
        with attention.without_cudnn(q.device):
            attended: Tensor = function(module, q, k, v, visible, **kwargs)[0]
        return attended.transpose(1, 2)

    flat = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]  # [tokens, heads, dim]
    flat[1], flat[2], longer = keys_and_values(documents, flat[1], flat[2])
    key_lengths = longer or lengths
    if "flash" in mask.implementation:
        offsets = attention.cumulative_lengths(lengths, query.device)
        key_offsets = attention.cumulative_lengths(longer, query.device) if longer else offsets
        kwargs |= dict(zip(LENGTH_ARGUMENTS, (offsets, key_offsets, max(lengths), max(key_lengths)), strict=True))
        output = function(module, *map(_as_row, flat), None, **kwargs)[0][0]
    elif function is sdpa_attention_forward and mask.pattern != "other":
        output = attention.attend_within_documents(
            flat[0], flat[1], flat[2], lengths, causal=mask.pattern == "band", window=mask.window,
            scale=kwargs.get("scaling"), dropout=kwargs.get("dropout") or 0.0, key_lengths=key_lengths,
        )  # fmt: skip
    else:
        parts = (x.split(sizes) for x, sizes in zip(flat, (lengths, key_lengths, key_lengths), strict=True))
        pieces = zip(documents.spans, *(map(_as_row, part) for part in parts), strict=True)
        rows = [attention.in_tiles(functools.partial(attend_tile, span), q, k, v) for span, q, k, v in pieces]
        output = attention.joined([row[0].transpose(0, 1) for row in rows], 0)
    output = output.unflatten(0, documents.shape)
    return output.contiguous() if cut is None else cut.to_tokens(output), None


def _as_row(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)
