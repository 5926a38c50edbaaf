"""The one reader of a batch: its labels, their shift and weights, its documents and padding, and its token count.

Values are read on the host, from the copies that a Trainer's transfer left, or else in one wait for the device. Where
there are no values, as in a compiled graph, the same code runs on the batch's own tensors.
"""

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_chunkce._compat.assertions import assert_on_device
from lit_chunkce._compat.capture import has_values
from lit_chunkce._untraced import untraced
from lit_chunkce.documents import DOCUMENT_KEYS, Documents, Layout, read_layout
from lit_chunkce.host_copies import on_host
from lit_chunkce.ops.request import KnownLabels

METRIC_KEYS = ("type_ids", "num_bytes", "num_chars", "num_words")
LABEL_KEYS = ("labels", "shift_labels", "token_weights")
# The first kind lines up with the labels as they are given. The second marks input tokens.
_LABEL_MASKS = ("loss_mask", "loss_masks", "label_mask", "labels_mask", "target_mask")
_TOKEN_MASKS = ("completion_mask", "assistant_mask", "assistant_masks", "response_mask", "answer_mask")
LOSS_MASKS = (*_LABEL_MASKS, *_TOKEN_MASKS)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # how token files are stored; few operations take them
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, *WIDE_UNSIGNED)
_TOKEN_IDS = ("input_ids", "decoder_input_ids", "labels", "shift_labels")
_READ = ("input_ids", "attention_mask", "segment_ids", *LABEL_KEYS, *LOSS_MASKS, *DOCUMENT_KEYS)
_LIKE_TARGETS = re.compile(r"(\w+_)?(labels?|targets?|tgts?)(_ids|_tokens)?|ys?")
_BY_CHANCE = 1e-4  # labels are refused as off by one if a match as good is less likely than this
SHIFTED_TWICE = (
    "The 'labels' are the inputs shifted by one already, and a causal model shifts them again, so it would be scored "
    "on the token after next. Give them as 'shift_labels'."
)
_COPIES = (
    "Each position's target is its own input, so a causal model would learn to copy. 'labels' line up with the "
    "inputs; 'shift_labels', and the second of a pair, are the tokens after them. If you mean it, give causal=False."
)
_MASK_AS_TARGETS = (
    "The second of the batch's tensors looks like an attention_mask, and would be taken for the targets. Give a "
    "mapping, with 'attention_mask' or with 'shift_labels'."
)


@dataclass
class Batch:
    """A batch as every entry point takes it."""

    fields: Mapping[str, Any]  # as given, with token ids in a dtype that an embedding takes
    labels: Tensor  # shaped as given; the ignore index stands wherever a token does not count
    needs_shift: bool  # whether each position predicts the next label
    label_key: str  # the keyword under which a chunked model takes ``labels``
    weights: Tensor | None  # line up with the labels
    ignore_index: int
    causal: bool
    layout: Layout | None  # on the host, if ``values`` is there
    values: Mapping[str, Any] | None  # the fields on the host. None if they were not read.
    known: KnownLabels | None  # lets the head go on without a wait for the device
    looks_shifted: bool  # ``labels`` are the tokens after the inputs, which only a model that does not shift can take
    branches: Documents | None = None  # the row that the model got, if it shared prefixes

    @property
    def label_arguments(self) -> dict[str, Tensor]:
        return {self.label_key: self.labels}

    @property
    def marks_documents(self) -> bool:
        """Whether the keys alone say that rows may be packed. All ranks agree on that."""
        return self.layout is not None and any(self.fields.get(name) is not None for name in DOCUMENT_KEYS)

    @functools.cached_property
    def documents(self) -> Documents | None:
        """None if the batch says nothing about them, or if only the model's own mask can describe its rows."""
        if self.layout is None:
            return None
        shape, device = self.layout.starts.shape, self.labels.device
        if self.values is None:  # an estimate on fake tensors
            is_known = self.marks_documents and len(shape) == 2
            return Documents.of_lengths([[shape[1]]] * shape[0], shape[1], device) if is_known else None
        given = [self.values.get(name) for name in ("shift_labels", "labels", self.label_key)]
        labels = next((one for one in given if one is not None and one.shape == shape), None)
        return self.layout.documents(None if labels is None else labels != self.ignore_index, device)

    @property
    @untraced
    def needs_isolation(self) -> bool:
        """Whether a token may have others before it in its row that it must not see."""
        if (documents := self.documents) is None:
            return False
        return self.marks_documents or documents.shares_rows or documents.has_left_padding

    @property
    @untraced
    def hides_tokens(self) -> bool:
        """Whether only a model that takes the ``attention_mask`` can obey it."""
        if self.layout is None or self.values is None or self.documents is not None:
            return False
        visible = self.layout.visible
        return bool(self.layout.starts[..., 1:].any() or (visible is not None and visible.long().diff().gt(0).any()))

    @property
    def follows_inputs(self) -> bool:
        """Whether the labels were seen to be the inputs, less those that do not count."""
        if self.values is None or (labels := self.values.get("labels")) is None:
            return self.fields.get("labels") is None
        return _are_inputs(labels, self.values.get("input_ids"))

    def total_weight(self, class_weights: Tensor | None = None) -> Tensor:
        """What the mean over this batch's tokens divides by."""
        counted = self.labels != self.ignore_index
        weights = counted.float() if self.weights is None else self.weights.float().where(counted, 0)
        if class_weights is not None:
            weights = weights * class_weights.to(weights)[self.labels.long().masked_fill(~counted, 0)]
        return (weights[..., 1:] if self.needs_shift else weights).sum()


def read_batch(
    batch: Any,
    *,
    causal: bool = True,
    ignore_index: int = -100,
    attend_across_documents: bool = False,
    encoder_decoder: bool = False,
    label_argument: str | None = None,
    own_keys: Collection[str] = (),
    check_shift: bool = True,
    reads_padding: bool = True,
    needs_documents: bool = True,
    may_wait: bool = True,
) -> Batch:
    """Read a batch, and refuse what it cannot mean.

    Args:
        batch: As for ``as_fields``.
        causal: Whether ``labels`` are to be shifted.
        ignore_index: The label of tokens that do not count.
        attend_across_documents: Whether given labels may cross from one document to the next.
        encoder_decoder: The masks and positions describe an encoder's inputs, and not the labels.
        label_argument: The key under which the batch may hold targets in the model's own form.
        own_keys: Keys that the model names, and so gives a meaning of its own.
        check_shift: False if only the model's loss can show how it shifts ``labels``.
        reads_padding: If False, a batch that is padded and not packed keeps its labels, and has no layout.
        needs_documents: Whether a batch with a mask or with documents must be read, whatever ``may_wait`` says.
        may_wait: If False, a batch that has no host copies is not read, and so not checked.
    """
    fields = as_fields(batch)
    key = next((name for name in (label_argument, "shift_labels") if name and fields.get(name) is not None), "labels")
    if label_argument == "labels" and fields.get("shift_labels") is not None:
        key = "shift_labels"
    has_labels = fields.get(key) is not None
    if not has_labels:
        _check_unlabelled(fields, own_keys)
    labels = fields[key if has_labels else "input_ids"]
    if not isinstance(labels, Tensor):
        raise TypeError(f"{key if has_labels else 'input_ids'} must be a tensor, got {type(labels).__name__}.")
    encoder_decoder |= fields.get("decoder_input_ids") is not None

    may_wait |= needs_documents and any(fields.get(name) is not None for name in ("attention_mask", *DOCUMENT_KEYS))
    values = _values(fields, key, labels, may_wait)
    source = fields if values is None else values
    given, inputs = source[key if has_labels else "input_ids"], source.get("input_ids")
    layout = read_layout(source, _tokens(source, given), values is not None)
    if not reads_padding and has_labels and layout is not None and layout.visible is not None:
        layout = layout if values is None or (layout.starts.sum(-1) > 1).any() else None
    is_aligned = causal and not encoder_decoder and isinstance(inputs, Tensor) and inputs.shape == given.shape
    needs_shift = causal and key == "labels"
    is_unshifted, looks_shifted = needs_shift, False
    if key not in LABEL_KEYS:  # the model's own form, which only the values can show
        is_unshifted = is_aligned and values is not None and _are_inputs(given, inputs)
    elif is_aligned and has_labels and (values is not None or torch.compiler.is_compiling()):
        faults = _target_faults(inputs, given, needs_shift, ignore_index, values is not None)
        if not isinstance(batch, Mapping):
            faults[_MASK_AS_TARGETS] = _looks_like_mask(inputs, given)
        if needs_shift and not check_shift:
            looks_shifted, faults = bool(faults[SHIFTED_TWICE]), {}
            is_unshifted = not looks_shifted
        for message, fault in faults.items():
            refuse_if(fault, message)
    if values is not None and causal and not attend_across_documents and "segment_ids" not in own_keys:
        _check_segments(values, layout)

    dropped = _outside_loss_masks(source, given, causal and not is_unshifted, values is not None)
    if layout is not None and not encoder_decoder:
        cuts_starts = is_unshifted and not (has_labels and attend_across_documents)
        dropped += _outside_documents(layout, given, inputs, key if has_labels else None, cuts_starts, ignore_index)
    if dropped:
        skipped = functools.reduce(torch.logical_or, dropped)
        given = given.long().masked_fill(skipped, ignore_index)
        labels = labels.long().masked_fill(skipped.to(labels.device, non_blocking=True), ignore_index)

    known = None
    if values is not None and not labels.is_cpu:
        known = _known(given, values.get("token_weights"), ignore_index)
    weights = fields.get("token_weights")
    return Batch(fields, labels, needs_shift, key, weights, ignore_index, causal, layout, values, known, looks_shifted)


def as_fields(batch: Any, per_token_types: bool = False) -> Mapping[str, Any]:
    """A mapping, from a mapping, the inputs alone, (inputs, targets) or (inputs, targets, type_ids)."""
    if isinstance(batch, Mapping):
        narrow = [name for name in _TOKEN_IDS if getattr(batch.get(name), "dtype", None) in _NARROW_INTEGERS]
        return {**batch, **{name: batch[name].long() for name in narrow}} if narrow else batch
    parts = [batch] if isinstance(batch, Tensor) else batch
    if isinstance(parts, (tuple, list)) and 1 <= len(parts) <= 3 and all(isinstance(part, Tensor) for part in parts):
        if len(parts) == 3 and parts[2].numel() > parts[1][..., 0].numel() and not per_token_types:
            raise ValueError(
                "The third of the batch's tensors has a value for each token, so it may be a mask, labels or type_ids. "
                "Give a mapping that names them."
            )
        return as_fields(dict(zip(("input_ids", "shift_labels", "type_ids"), parts, strict=False)))
    found = [type(part).__name__ for part in batch[:8]] if isinstance(batch, (tuple, list)) else type(batch).__name__
    raise TypeError(f"A batch must be a mapping with 'input_ids', or a pair of tensors (inputs, targets), not {found}.")


def metric_fields(batch: Batch | Mapping[str, Any], mask: Tensor) -> dict[str, Any]:
    """The keywords of a metric's ``update``, for statistics shaped like ``mask``. It never waits for the device."""
    fields = batch.fields if isinstance(batch, Batch) else batch
    found = {name: fields[name] for name in (*METRIC_KEYS, "position_ids") if fields.get(name) is not None}
    layout = batch.layout if isinstance(batch, Batch) else read_layout(fields, mask, has_values=False)
    if layout is not None and layout.starts.shape == mask.shape:
        found["position_ids"] = layout.positions().to(mask.device, non_blocking=True)
    return found


def is_like_targets(name: object) -> bool:
    return isinstance(name, str) and _LIKE_TARGETS.fullmatch(name) is not None


def refuse_if(fault: Tensor, message: str) -> None:
    """A compiled graph cannot raise, so there the device does."""
    if torch.compiler.is_compiling():
        assert_on_device(~fault, message)
    elif fault:
        raise ValueError(message)


def _values(fields: Mapping[str, Any], key: str, labels: Tensor, may_wait: bool) -> Mapping[str, Any] | None:
    if torch.compiler.is_compiling() or not has_values(labels):
        return None
    tensors = {name: fields[name] for name in (*_READ, key) if isinstance(fields.get(name), Tensor)}
    found = on_host(tensors, may_wait) if all(map(has_values, tensors.values())) else None
    return None if found is None else {**fields, **found}


def _tokens(fields: Mapping[str, Any], labels: Tensor) -> Tensor:
    """A tensor with one element a token, on the labels' device."""
    inputs = next((fields[name] for name in ("input_ids", "inputs_embeds") if fields.get(name) is not None), labels)
    shape = inputs.shape if isinstance(inputs, Tensor) else labels.shape
    shapes = [getattr(fields.get(name), "shape", None) for name in ("attention_mask", "position_ids")]
    if len(shape) > 2 and shape not in shapes:  # embeddings, or several codebooks a token
        shape = next((one for one in shapes if one == (shape[0], shape[-1])), shape[:2])
    return labels.new_empty(()).expand(shape)


def _check_unlabelled(fields: Mapping[str, Any], own_keys: Collection[str]) -> None:
    if fields.get("input_ids") is None:
        raise ValueError(f"A batch needs 'input_ids', 'labels' or 'shift_labels'; this one has {list(fields)}.")
    for name, value in fields.items():
        is_tokens = isinstance(value, Tensor) and value.ndim == getattr(fields["input_ids"], "ndim", None)
        if is_tokens and value.shape[-1:] != (1,) and name not in own_keys and is_like_targets(name):
            raise ValueError(
                f"The batch has {name!r} and no labels, and the name does not say whether they are shifted. Call them "
                "'labels' if they line up with the inputs, or 'shift_labels' if each is the token after its input. "
                f"If the model takes its own loss on them, give label_argument={name!r}."
            )


def _are_inputs(labels: Tensor, inputs: Any) -> bool:
    is_aligned = isinstance(inputs, Tensor) and inputs.shape == labels.shape
    return is_aligned and bool(((labels == inputs) | (labels < 0)).all())


def _target_faults(
    inputs: Any, labels: Tensor, needs_shift: bool, ignore_index: int, has_values: bool
) -> dict[str, Tensor]:
    """For each way in which targets can be off by one, its message and whether they are."""
    inputs, labels = torch.atleast_1d(inputs).long(), torch.atleast_1d(labels).long()
    targets = labels[..., 1:] if needs_shift else labels[..., :-1]
    counted = (targets >= 0) & (targets != ignore_index)
    faults = {_COPIES: _matches(targets, counted, inputs[..., :-1], inputs[..., 1:], has_values)}
    if needs_shift:
        own = labels[..., :-1]
        counted = (own >= 0) & (own != ignore_index)
        faults[SHIFTED_TWICE] = _matches(own, counted, inputs[..., 1:], inputs[..., :-1], has_values)
    return faults


def _looks_like_mask(inputs: Any, targets: Tensor) -> Tensor:
    """Whether the targets are long runs that count up from 0 or 1, and are not the next inputs."""
    later, earlier = targets[..., 1:].long(), targets[..., :-1].long()
    counts_up = ((later == earlier) | (later == earlier + 1) | (later == 0)).all() & (targets[..., 0] <= 1).all()
    has_runs = (2 * (later == earlier).sum() > later.numel()) & (targets >= 0).all() & (targets == 1).any()
    return counts_up & has_runs & (earlier != inputs[..., 1:]).any() & (inputs > 1).any()  # type: ignore[no-any-return]


def _matches(targets: Tensor, counted: Tensor, wrong: Tensor, right: Tensor, has_values: bool) -> Tensor:
    """Whether the targets are the ``wrong`` tokens too often for chance, where those differ from the ``right`` ones."""
    telling = counted & (wrong != right)
    total, hits = telling.sum(), (telling & (targets == wrong)).sum()
    mostly = 4 * hits > 3 * total  # a few differ where documents meet
    if has_values and not mostly:
        return mostly
    distinct = wrong.flatten().sort().values.diff().count_nonzero() + 1
    ways = torch.lgamma(total + 1.0) - torch.lgamma(hits + 1.0) - torch.lgamma(total - hits + 1.0)
    return mostly & ((ways - hits * distinct.log()).exp() < _BY_CHANCE)


def _check_segments(values: Mapping[str, Any], layout: Layout | None) -> None:
    segments = values.get("segment_ids")
    if not isinstance(segments, Tensor) or not segments.ndim or (layout is not None and layout.starts[..., 1:].any()):
        return
    if not any(values.get(name) is not None for name in DOCUMENT_KEYS) and (segments != segments[..., :1]).any():
        raise ValueError(
            "'segment_ids' may number the documents of a packed row, or the kinds of tokens in one. Call them "
            "'seq_idx' for documents, or 'token_type_ids' for kinds."
        )


def _outside_loss_masks(fields: Mapping[str, Any], labels: Tensor, is_shifted: bool, has_values: bool) -> list[Tensor]:
    found = []
    for name in LOSS_MASKS:
        if (mask := fields.get(name)) is None:
            continue
        if not isinstance(mask, Tensor) or mask.shape != labels.shape:
            given = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise ValueError(
                f"{name} must be a tensor of the labels' shape {tuple(labels.shape)}, got {given}. If it is not meant "
                "for the loss, leave it out of the batch."
            )
        if has_values and ((mask != 0) & (mask != 1)).any():
            raise ValueError(f"{name} must hold only 0 and 1. Give weights as 'token_weights'.")
        if is_shifted and name in _TOKEN_MASKS:  # the last target is no input, and goes with the token before it
            mask = torch.cat([mask[..., 1:], mask[..., -1:]], -1)
        found.append(mask == 0)
    return found


def _outside_documents(
    layout: Layout, labels: Tensor, inputs: Any, key: str | None, cuts_starts: bool, ignore_index: int
) -> list[Tensor]:
    """The labels in the padding, and those that another document would predict. Without ``key`` they are the inputs."""
    starts, visible = layout.starts.clone(), layout.visible
    starts[..., 0] &= starts[..., 1:].any()  # a prompt that the model adds may predict an unpacked row's first label
    if labels.shape != starts.shape:
        if labels.ndim != starts.ndim + 1 or not cuts_starts:
            return []
        by_codebook = starts.unsqueeze(-1) if labels.shape[:-1] == starts.shape else starts.unsqueeze(-2)
        return [by_codebook] if all(a in (1, b) for a, b in zip(by_codebook.shape, labels.shape, strict=True)) else []
    if visible is None:
        if key is None and layout.has_own_mask:
            raise ValueError("This attention_mask does not show the padding. Give 'labels'.")
        return [starts] if cuts_starts else []
    padding, follows_padding = ~visible, torch.cat([torch.zeros_like(visible[..., :1]), ~visible[..., :-1]], -1)
    if key is None:
        starts = starts | follows_padding
    elif key != "shift_labels":
        # A mask made by comparing with the padding token also hides an end token of the same id, which is a target.
        is_masked_by_hand = (padding & (labels == ignore_index)).any()
        # Labels that differ from the inputs may be a decoder's, of which the mask says nothing.
        is_input = isinstance(inputs, Tensor) and inputs.shape == labels.shape and labels == inputs
        padding = padding & (follows_padding | ~is_masked_by_hand) & is_input
    return [padding, starts] if cuts_starts else [padding]


def _known(labels: Tensor, weights: Tensor | None, ignore_index: int) -> KnownLabels | None:
    """None if something is wrong with the values. The head then waits, and names the fault."""
    counted = labels != ignore_index
    if weights is not None:
        if weights.shape != labels.shape or not (weights.isfinite() & (weights >= 0)).all():
            return None
        counted &= weights != 0
    chosen = labels[counted]
    return None if not len(chosen) or chosen.min() < 0 else KnownLabels(len(chosen), int(chosen.max()))
