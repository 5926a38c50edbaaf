"""``document_attention``: how a model of your own keeps packed documents apart."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_chunkce._compat.capture import has_values, version_of
from lit_chunkce._untraced import untraced
from lit_chunkce._validation import check_integer
from lit_chunkce.documents import Documents, read_layout
from lit_chunkce.model.flow import attention_stand_in, is_following, not_followed
from lit_chunkce.packing import running
from lit_chunkce.packing.attention import attend_within_documents, band, takes_grouped_queries
from lit_chunkce.packing.prefixes import Branches, keys_and_values
from lit_chunkce.packing.slices import cut_of, held_shape

_read_positions: Any = WeakIdKeyDictionary()  # so that a model waits for the device once, not once a layer


def document_attention(
    query: Tensor, key: Tensor, value: Tensor, position_ids: Tensor | None = None, *,
    window: int | None = None, scale: float | None = None, dropout_p: float = 0.0,
    is_causal: bool = True, enable_gqa: bool = True,
) -> Tensor:  # fmt: skip
    """Causal attention that stays inside each document of a packed row, in memory that is linear in the tokens.

    It takes the place of ``scaled_dot_product_attention(query, key, value, is_causal=True)``, and is that function
    where no batch is packed. A model that mixes its tokens in no other way runs on packed rows as they are.

    Args:
        query: [batch, heads, sequence, head_dim].
        key: [batch, key-value heads, sequence, head_dim]. Their number must divide that of the heads. With a
            key-value cache it may be longer than ``query``, whose tokens are then the last ones.
        value: As ``key``; its head_dim may differ.
        position_ids: [batch, sequence] or [sequence]. A document starts where they start again. Without them, the
            documents are those of the step that is running, also when backward runs a checkpointed block again.
            Outside a step and ``separate_documents``, each row is then one document.
        window: How many tokens each one sees, itself included. By default its whole document so far.
        scale: Of the scores. By default 1 / sqrt(head_dim).
        dropout_p: On the attention weights. Pass 0 in eval mode.
        is_causal: Must be True. It is accepted so that a call of PyTorch's function needs only a new name.
        enable_gqa: Accepted for the same reason. Grouped heads always work.

    Returns:
        [batch, heads, sequence, the head_dim of ``value``].

    Example:
        >>> import torch
        >>> q = k = v = torch.arange(4.0).view(1, 1, 4, 1)
        >>> document_attention(0 * q, k, v, torch.tensor([[0, 1, 0, 1]])).flatten()
        tensor([0.0000, 0.5000, 2.0000, 2.5000])
    """
    if not is_causal:
        raise ValueError("document_attention is causal. Use scaled_dot_product_attention for other attention.")
    if position_ids is None and not running.steps and window is None and query.shape[2:] == key.shape[2:]:
        _check(query, key, value, window)
        return _attend_whole_rows(query, key, value, None, scale, dropout_p)  # this much can be compiled
    return _attend(query, key, value, position_ids, window, scale, dropout_p)


@untraced
def _attend(
    query: Tensor, key: Tensor, value: Tensor, position_ids: Tensor | None, window: int | None, scale: float | None,
    dropout: float,
) -> Tensor:  # fmt: skip
    if (step := running.running_step()) is not None and step.attention_calls is not None:
        step.attention_calls.append((query, value, window))
        return attention_stand_in(query, key, value)
    with not_followed():
        _check(query, key, value, window)
    cut = None if step is None else cut_of(step.documents)
    if step is None or cut is None or (query.shape[0], query.shape[2]) != held_shape(step.documents):
        return _attend_here(query, key, value, position_ids, window, scale, dropout)
    step.read()
    is_own = position_ids is None or _is_same_tensor(position_ids, step.position_ids)
    positions = None if position_ids is None or is_own else cut.whole(position_ids, -1)
    attended = _attend_here(*cut.to_heads(query, key, value), positions, window, scale, dropout)
    return cut.to_tokens(attended.transpose(1, 2)).transpose(1, 2)


def _attend_here(
    query: Tensor, key: Tensor, value: Tensor, position_ids: Tensor | None, window: int | None, scale: float | None,
    dropout: float,
) -> Tensor:  # fmt: skip
    with not_followed():
        rows, _, length, _ = query.shape
        documents, step = _documents_of(position_ids, query), running.running_step()
        is_proved = is_following() and key.shape[2] == length and step is not None and _agree(documents, step.documents)
    if is_proved:
        return attention_stand_in(query, key, value)
    if documents is None and window is None and key.shape[2] == length:
        return _attend_whole_rows(query, key, value, None, scale, dropout)
    if key.shape[2] != length:
        if documents is not None and documents.shares_rows:
            raise ValueError(f"Packed rows need as many keys as queries, got {key.shape[2]} and {length}.")
        mask = band(range(key.shape[2] - length, key.shape[2]), range(key.shape[2]), window, query.device)
        return _attend_whole_rows(query, key, value, mask, scale, dropout)
    lengths = [length] * rows if documents is None else documents.lengths
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    k, v, keys = keys_and_values(documents, k, v)
    attended: Tensor = attend_within_documents(
        q, k, v, lengths, window=window, scale=scale, dropout=dropout, key_lengths=keys
    )
    return torch.unflatten(attended, 0, (rows, length)).transpose(1, 2)


def _attend_whole_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, dropout: float
) -> Tensor:
    if query.shape[1] != key.shape[1] and (torch.compiler.is_compiling() or not takes_grouped_queries(query.device)):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )


def _documents_of(position_ids: Tensor | None, query: Tensor) -> Documents | None:
    """None if each row is one document."""
    step, shape = running.running_step(), (query.shape[0], query.shape[2])
    if step is not None and step.plan.ignores_documents:
        step.read()
        return None
    is_own = position_ids is None or (step is not None and _is_same_tensor(position_ids, step.position_ids))
    has_branches = step is not None and isinstance(step.documents, Branches)
    if has_branches and not is_own:
        raise ValueError("document_attention needs the batch's own position_ids, or none, where rows share a start.")
    if step is not None and (has_branches or not step.plan.split) and is_own:
        if step.documents.shape != shape:
            raise ValueError(
                f"The running step has rows of shape {step.documents.shape}, but document_attention got a query of "
                f"shape {tuple(query.shape)}. Give it position_ids for these tokens."
            )
        return step.read()
    if position_ids is None or not has_values(position_ids):
        return None
    if position_ids.shape not in (shape, shape[1:], (1, shape[1])):
        raise ValueError(
            f"position_ids must have shape {shape} or {shape[1:]} for this query, got {tuple(position_ids.shape)}."
        )
    state = version_of(position_ids), shape
    if state[0] is None or _read_positions.get(position_ids, (None,))[0] != state:
        positions = position_ids.cpu().expand(shape)
        layout = read_layout({"position_ids": positions}, positions, True)
        _read_positions[position_ids] = state, layout and layout.documents(None, query.device)
    documents: Documents | None = _read_positions[position_ids][1]
    return documents


def _agree(found: Documents | None, documents: Documents) -> bool:
    return found is not None and set(documents.real) <= set(found.spans)


def _is_same_tensor(given: Tensor, own: Tensor | None) -> bool:
    """A reentrant checkpoint hands its function a detached tensor, which shares the memory."""
    if own is None or given is own:
        return given is own
    same_layout = (given.shape, given.stride(), given.storage_offset()) == (
        own.shape,
        own.stride(),
        own.storage_offset(),
    )
    return same_layout and given.untyped_storage() is own.untyped_storage()


def _check(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> None:
    if window is not None:
        check_integer("window", window, low=1)
    fits = query.ndim == key.ndim == value.ndim == 4 and key.shape[:3] == value.shape[:3]
    if not (fits and query.shape[0] == key.shape[0] and query.shape[1] % key.shape[1] == 0):
        raise ValueError(
            "query, key and value must be [batch, heads, sequence, head_dim], and the key-value heads must divide the "
            f"heads. Got {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}."
        )
    if key.shape[2] < query.shape[2]:
        raise ValueError(f"There are fewer keys than queries: {key.shape[2]} and {query.shape[2]}.")
