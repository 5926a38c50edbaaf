"""Attention inside each document for transformers models, in place of their sequence × sequence masks.

1. During a packed call, the model gets a ``DocumentMask`` where it asks transformers for a mask. That holds the
   documents and the model's own rule (causal, a sliding window, ...), and no array.
2. The model hands it down as it would a mask. So it is also there when backward recomputes a block.
3. ``_attend`` then picks the cheapest way that keeps the model's meaning: flash attention with the documents' lengths,
   PyTorch's fused kernels, or the model's own attention function on a few queries of one document at a time. The last
   keeps whatever that function does, softcap and sinks included.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_chunkce._compat.capture import has_values
from lit_chunkce._compat.transformers_attention import masks_made_by, route_attention
from lit_chunkce._untraced import untraced
from lit_chunkce.documents import Documents, Span
from lit_chunkce.packing import attention
from lit_chunkce.packing.shared import Shared

LENGTH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@dataclass
class MaskRequest:
    """The ``documents`` of the call that is running, or None to leave masks to transformers."""

    documents: Documents | None
    is_trial: bool = False
    only_flex: bool = False  # for a trial's reference, which should not compile flex attention for tiny shapes
    masks_made: int = 0


_request: ContextVar[MaskRequest | None] = ContextVar("lit_chunkce_documents", default=None)


@contextlib.contextmanager
def document_masks(request: MaskRequest) -> Iterator[None]:
    """Inside, and in this thread only, transformers' masks are those of the request's documents."""
    route_attention(DocumentMask, _attend)
    token = _request.set(request)
    try:
        with _intercepting_masks():
            yield
    finally:
        _request.reset(token)


@untraced
def _make_mask(implementation: str, own: Callable[..., Any], **arguments: Any) -> Any:
    request = _request.get()
    if request is None or (documents := request.documents) is None:
        return own(**arguments)
    is_flex = implementation == "flex_attention"
    shape = (arguments["batch_size"], arguments["q_length"], arguments["kv_length"])
    is_text = hasattr(arguments.get("config"), "vocab_size")  # a vision tower makes masks too
    if shape != (*documents.shape, documents.shape[1]) or not is_text or (request.only_flex and not is_flex):
        return own(**arguments)
    request.masks_made += 1
    mask = DocumentMask(implementation, documents, request.is_trial, arguments)
    if is_flex and not request.is_trial:  # its block mask skips other documents by itself
        return own(**arguments | {"mask_function": mask.flex_rule(), "attention_mask": None})
    return mask


_intercepting_masks = Shared(lambda: masks_made_by(_make_mask))


class DocumentMask:
    """Which keys each query sees. ``arguments`` are those that transformers gives a mask function."""

    def __init__(self, implementation: str, documents: Documents, is_trial: bool, arguments: dict[str, Any]) -> None:
        self.implementation, self.documents, self.is_trial = implementation, documents, is_trial
        self.rule: Callable[..., Tensor] = arguments["mask_function"]
        self.window: int | None = arguments.get("local_size")
        self.dtype, self.use_vmap = arguments.get("dtype", torch.float32), arguments.get("use_vmap", False)
        self.tile = 4 if is_trial else 256 if documents.device.type == "cpu" else 1024
        # The rule takes places in the row. Chunked attention counts its chunks from the row's first token, so there
        # each document is moved to that place.
        chunk = getattr(arguments["config"], "attention_chunk_size", None)
        is_moved = chunk is not None and chunk == self.window and arguments.get("attention_mask") is not None
        firsts = {span.row: span.start for span in reversed(documents.real)} if is_moved else {}
        self.origins = {span: firsts.get(span.row, span.start) for span in documents.spans}

    @cached_property
    def pattern(self) -> str:
        """ "band" for causal attention within ``window``, "full" for bidirectional attention, or else "other"."""
        from transformers import masking_utils

        if self.rule is masking_utils.bidirectional_mask_function:
            return "full"
        if self.rule is masking_utils.causal_mask_function:
            return "band"
        is_band = torch.ones((), dtype=torch.bool, device=self.documents.device)
        for span in self.documents.real:
            reach = span.length if self.window is None else 2 * self.window
            for queries in self.tiles(span):
                keys = range(max(queries.start - reach, 0), min(queries.stop + reach, span.length))
                is_band = is_band & (self._by_rule(span, queries, keys) == self._band(queries, keys)).all()
        return "band" if not has_values(is_band) or is_band else "other"

    def tiles(self, span: Span) -> list[range]:
        return [range(start, min(start + self.tile, span.length)) for start in range(0, span.length, self.tile)]

    def keys_of(self, span: Span, queries: range) -> range:
        if self.pattern != "band":
            return range(span.length)
        return range(0 if self.window is None else max(queries.start - self.window + 1, 0), queries.stop)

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
        ones = torch.ones((1, 1, len(queries), len(keys)), dtype=torch.bool, device=self.documents.device)
        causal = ones.tril_(queries.start - keys.start)
        return causal if self.window is None else causal.triu_(queries.start - keys.start - self.window + 1)

    def _by_rule(self, span: Span, queries: range, keys: range) -> Tensor:
        from transformers.masking_utils import sdpa_mask

        origin = self.origins[span]
        mask: Tensor = sdpa_mask(
            batch_size=1, q_length=len(queries), kv_length=len(keys), q_offset=origin + queries.start,
            kv_offset=origin + keys.start, mask_function=lambda b, h, q, k: self.rule(b + span.row, h, q, k),
            allow_is_causal_skip=False, use_vmap=self.use_vmap, device=self.documents.device,
        )  # fmt: skip
        return mask


@untraced
def _attend(
    function: Callable[..., Any],
    eager: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: DocumentMask,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """As transformers' attention functions: from [batch, heads, sequence, dim] to [batch, sequence, heads, dim]."""
    mask, documents = attention_mask, attention_mask.documents
    if any((x.shape[0], x.shape[2]) != documents.shape for x in (query, key, value)):
        raise ValueError(f"Attention got queries {tuple(query.shape)} and keys {tuple(key.shape)} for packed rows.")
    if any(isinstance(given, Tensor) and given.ndim > 2 for given in kwargs.values()):
        raise ValueError("Attention got a bias or indices for the whole row, which cannot be cut into documents.")
    kwargs = {name: given for name, given in kwargs.items() if name not in (*LENGTH_ARGUMENTS, "position_ids")}
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))  # [tokens, heads, dim]

    def call(function: Callable[..., Any], *tensors: Tensor, mask: Tensor | None = None, **more: Any) -> Tensor:
        attended: Tensor = function(module, *(x[None].transpose(1, 2) for x in tensors), mask, **kwargs | more)[0]
        return attended[0]

    if "flash" not in mask.implementation:
        function = eager if mask.implementation == "flex_attention" else function
        output = _fused_or_in_tiles(mask, function, call, (q, k, v), kwargs)
    elif mask.is_trial:  # a kernel may multiply another document's NaN by zero, which would look like a leak
        pieces = zip(*(x.split(documents.lengths) for x in (q, k, v)), strict=True)
        output = torch.cat([call(function, *piece, **_flash_lengths([len(piece[0])], q)) for piece in pieces])
    else:
        output = call(function, q, k, v, **_flash_lengths(documents.lengths, q))
    return output.unflatten(0, documents.shape).contiguous(), None


def _flash_lengths(lengths: list[int], query: Tensor) -> dict[str, Any]:
    offsets = attention.cumulative_lengths(lengths, query.device)
    return dict(zip(LENGTH_ARGUMENTS, (offsets, offsets, max(lengths), max(lengths)), strict=True))


def _fused_or_in_tiles(
    mask: DocumentMask,
    function: Callable[..., Any],
    call: Callable[..., Tensor],
    tensors: tuple[Tensor, Tensor, Tensor],
    kwargs: dict[str, Any],
) -> Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    (query, _, value), lengths = tensors, mask.documents.lengths
    scale, dropout = kwargs.get("scaling"), kwargs.get("dropout") or 0.0
    # Where PyTorch has no fused kernel, it would keep a document's length × length scores.
    has_kernel = query.device.type in ("cuda", "xpu") or (
        query.device.type != "mps" and not dropout and query.shape[-1] == value.shape[-1]
    )
    is_fused = function is sdpa_attention_forward and has_kernel and mask.pattern != "other"
    fits = mask.window or max(lengths)  # the longest document that no window cuts

    def fused(q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Tensor:
        causal = mask.pattern == "band"
        return attention.attend_within_documents(q, k, v, lengths, causal=causal, scale=scale, dropout=dropout)

    def tile(span: Span, queries: range, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = mask.keys_of(span, queries)
        visible = mask.visible(span, queries, keys)
        if mask.implementation != "sdpa":  # eager attention adds its mask to the scores
            visible = torch.zeros_like(visible, dtype=mask.dtype).masked_fill_(~visible, torch.finfo(mask.dtype).min)
        with attention.without_cudnn(q.device):
            return call(function, q, k[keys.start : keys.stop], v[keys.start : keys.stop], mask=visible)

    if is_fused and max(lengths) <= fits:
        return fused(*tensors, lengths)
    if is_fused and not dropout and attention.has_varlen_kernel(query, value):
        return attention.variable_length_attention(*tensors, lengths, (fits - 1, 0), scale)
    outputs = []
    for span, q, k, v in zip(mask.documents.spans, *(x.split(lengths) for x in tensors), strict=True):
        if is_fused and span.length <= fits:
            outputs.append(fused(q, k, v, [span.length]))
            continue
        for queries, part in zip(mask.tiles(span), q.split(mask.tile), strict=True):
            if span.length > mask.tile and torch.is_grad_enabled():  # the tiles' scores would add up to a square
                outputs.append(checkpoint(tile, span, queries, part, k, v, use_reentrant=False))
            else:
                outputs.append(tile(span, queries, part, k, v))
    return attention.joined(outputs, 0)
