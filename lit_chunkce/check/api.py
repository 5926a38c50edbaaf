"""``check_module``: choose what to compare, and name the feature behind a difference."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_values
from lit_chunkce._untraced import uncompiled
from lit_chunkce._validation import check_integer
from lit_chunkce.backbone.api import unchunk_backbone
from lit_chunkce.backbone.parts import ChunkedPart
from lit_chunkce.check.compare import CannotCompare, Sides
from lit_chunkce.check.conditions import is_half_precision, working_copy
from lit_chunkce.check.objective import Objective, step_objective
from lit_chunkce.check.report import CheckReport, Comparison
from lit_chunkce.check.rows import Rows, as_dict
from lit_chunkce.head.api import find_chunked
from lit_chunkce.lightning.mixin import ChunkedLMMixin
from lit_chunkce.lightning.module import ChunkedLMModule
from lit_chunkce.model.patch import patches_in
from lit_chunkce.model.trial import trial
from lit_chunkce.model.wrappers import base_model, is_under_fsdp, unwrap
from lit_chunkce.ops.sharding import is_dtensor
from lit_chunkce.scoring.api import packing_of

_HOST_BYTES = 4 * 2**30  # for one document's activations, or for float32 copies of the weights
_MOST_TOKENS = 8192  # plain attention may need their square


def check_module(module: nn.Module, batch: Any, *, max_tokens: int | None = None) -> CheckReport:
    """Compare a training step's loss and every gradient with those of plain PyTorch on each document alone.

    Both sides run in train mode, with dropout off, and with weights at zero moved off it, on a copy that shares the
    weights' memory. The module's weights, gradients, buffers and modes, and the random state, stay as they are.
    The precision is that of the weights, and of the autocast around the call or of the module's Trainer.

    Args:
        module: A ``ChunkedLMModule``, a module with the mixin, or a model that ``chunk_head`` takes. Not yet sharded.
        batch: A real training batch.
        max_tokens: The most tokens in one call of the plain model; a longer document is cut. By default what is
            estimated to fit, and at most 8,192.

    Returns:
        A ``CheckReport``, with ``passed``, ``loss_error``, ``gradient_error`` and ``worst_parameter``.

    Raises:
        UnsupportedModelError: Training would refuse this model too.

    Example:
        >>> from lit_chunkce import GPT
        >>> check_module(ChunkedLMModule(GPT(vocab_size=100)), torch.randint(100, (2, 16))).passed
        True
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}.")
    if max_tokens is not None:
        check_integer("max_tokens", max_tokens, low=2)
    module, weights = unwrap(module), list(module.parameters())
    if is_under_fsdp(module) or any(is_dtensor(p) or hasattr(p, "ds_id") or not has_values(p) for p in weights):
        raise ValueError("check_module needs the whole weights. Call it before the model is sharded, and not on meta.")
    if not any(weight.requires_grad for weight in weights):
        raise ValueError(f"{type(module).__name__} has no trainable parameter, so it has no gradient to compare.")
    autocast = _autocast_dtype(module, weights[0].device)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(weights[0].device.type, enabled=False),  # each forward turns it on; backward must not have it
        uncompiled,
        trial(module),
        _keeping_gradients(weights),
    ):
        report = _check(module, move_data_to_device(batch, weights[0].device), autocast, max_tokens)
        if any(weight.grad is not None for weight in weights):
            reason = "weights that the model reaches through a closure, which a copy of it cannot follow."
            return replace(report, unchecked=(*report.unchecked, reason))
    return report


def _check(module: nn.Module, batch: Any, autocast: torch.dtype | None, max_tokens: int | None) -> CheckReport:
    copy, moved = _training_copy(module, upcast=False)
    objective, batch = step_objective(copy, batch)
    sides = _sides(copy, objective, autocast)
    limit = max_tokens or _tokens_that_fit(module, sides.device)
    given = _rows(copy, objective, batch)
    rows, notes = _cut(given, limit, sides), [_description(given)]
    if rows is not given:
        notes.append(f"The batch was cut for the plain model (max_tokens={limit}) to: {_description(rows)}")
    if moved:
        notes.append(f"{moved} parameters at or near zero were moved off it, on a copy, so that they hide nothing.")
    unchecked = list(objective.unchecked)
    if not rows.can_split and "position_ids" in rows.batch and not copy.attend_across_documents:
        unchecked.append("the documents alone, since the batch has fields that cannot be split among them.")
    name = str(sides.dtype).removeprefix("torch.") + " autocast" * sides.autocast
    try:
        comparisons = [_compare(sides, name, rows)]
    except CannotCompare as error:
        return CheckReport((), None, (*unchecked, f"anything, since {error}."), tuple(notes))

    if sides.dtype.itemsize == 2:  # its rounding can hide a small fault
        try:
            precise, precise_rows, comparison = _in_float32(module, objective, rows, limit)
        except Exception as error:  # such as flash attention's, which takes half precision only
            notes.append(f"There is no comparison in float32, which would show smaller faults: {error}")
        else:
            comparisons.insert(int(comparison.passed), comparison)
            sides, rows = (sides, rows) if comparison.passed else (precise, precise_rows)
    feature = None
    if not comparisons[0].passed:
        feature, evidence, advice = _find_cause(sides, rows)
        comparisons, notes = comparisons + evidence, [advice, *notes]
    return CheckReport(tuple(comparisons), feature, tuple(unchecked), tuple(notes))


def _training_copy(module: nn.Module, upcast: bool) -> tuple[Any, int]:
    copy, moved = working_copy(module, upcast)
    if not isinstance(copy, ChunkedLMMixin):
        chunked = find_chunked(copy)
        causal, packing = chunked is None or chunked.causal, packing_of(chunked)
        copy = ChunkedLMModule(
            copy, causal=causal, document_isolation=packing.isolation, attend_across_documents=packing.attend_across,
            share_prefixes=packing.share_prefixes,
        )  # fmt: skip
    model = copy._language_model()
    if not (copy.training and (model is None or model.training)):  # otherwise a frozen part keeps its eval mode
        for part in copy.modules():
            part.training = True
    copy._prepare_model()
    return copy, moved


def _sides(copy: Any, objective: Objective, autocast: torch.dtype | None) -> Sides:
    weights = [weight for weight in copy.parameters() if weight.is_floating_point() and weight.element_size() > 1]
    dtypes = {weight.dtype for weight in weights} | ({autocast} if autocast else set())
    dtype = autocast or max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return Sides(copy, objective.configured, objective.plain, weights[0].device, dtype, autocast is not None)


def _rows(copy: Any, objective: Objective, batch: Any) -> Rows:
    fields = {name: x.detach() if isinstance(x, Tensor) else x for name, x in as_dict(batch).items()}
    if objective.method == "token_logprobs":
        fields.pop("token_weights", None)
    model = copy._language_model()
    is_seq2seq = model is not None and getattr(getattr(base_model(model), "config", None), "is_encoder_decoder", False)
    rows = Rows(
        fields, causal=copy.causal and not is_seq2seq, ignore_index=objective.options.ignore_index,
        label_argument=objective.label_argument, whole=copy.attend_across_documents or is_seq2seq,
    )  # fmt: skip
    if not rows.weights.any():
        raise ValueError("The batch has no target, so it has no gradient to compare. Give another batch.")
    return rows


def _cut(rows: Rows, limit: int, sides: Sides) -> Rows:
    """As little as can be, since a model may mix only tokens that lie far apart."""
    if rows.targets.numel() > limit:
        if not rows.documents or sides.has_extra_loss(rows):  # the plain model gets all tokens at once
            rows = rows.window(max(1, limit // rows.shape[-1]), limit)
        else:
            rows = rows.with_documents_up_to(limit) if rows.is_packed else rows.window(rows.shape[0], limit)
    is_claimed = sides.module.document_isolation == "model"
    if is_claimed and rows.documents and not rows.is_packed and "position_ids" in rows.batch:  # later rows may be
        return rows.with_documents_up_to((max(document.length for document in rows.documents) + 1) // 2)
    return rows


def _compare(sides: Sides, name: str, rows: Rows) -> Comparison:
    # A batch that fits into one chunk would leave the chunks untried.
    tokens = rows.targets.numel()
    size = max(max((document.length for document in rows.documents), default=tokens) // 2, tokens // 32, 1)
    for part in patches_in(sides.module, ChunkedPart):
        if tokens <= (part.chunk_size or _MOST_TOKENS):
            part.chunk_size = size
    return sides.compare(name, rows)


def _in_float32(module: nn.Module, objective: Objective, rows: Rows, limit: int) -> tuple[Sides, Rows, Comparison]:
    if 4 * sum(weight.numel() for weight in module.parameters() if is_half_precision(weight)) > _HOST_BYTES:
        raise CannotCompare("float32 copies of the weights would take more than 4 GiB.")
    sides = _sides(_training_copy(module, upcast=True)[0], objective, None)
    rows = Rows({name: x.float() if is_half_precision(x) else x for name, x in rows.batch.items()}, **rows.settings)
    with contextlib.suppress(torch.OutOfMemoryError):
        return sides, rows, _compare(sides, "float32", rows)
    sides.module.zero_grad()
    rows = rows.window(1, limit)
    return sides, rows, _compare(sides, "float32, one short row", rows)


def _find_cause(sides: Sides, rows: Rows) -> tuple[str, list[Comparison], str]:
    """Turn the features off, one after another, until the difference is gone."""
    evidence: list[Comparison] = []

    def agrees(name: str, rows: Rows, if_unknown: bool = False) -> bool:
        with contextlib.suppress(Exception):
            evidence.append(sides.compare(name, rows))
            return evidence[-1].passed
        return if_unknown

    if patches_in(sides.module, ChunkedPart):
        unchunk_backbone(sides.module)
        if agrees("without chunk_backbone", rows):
            return "chunk_backbone", evidence, "The difference goes away without chunk_backbone. Train without it."
    if isinstance(sides.module, ChunkedLMMixin) and sides.module.share_prefixes:
        sides.module.configure_chunked_loss(share_prefixes=False)
        if agrees("without share_prefixes", rows):
            return "share_prefixes", evidence, "The difference goes away without share_prefixes. Train without it."
    if rows.documents and rows.documents[0].length < rows.targets.numel():
        longest = max(rows.scored(), key=lambda document: document.length)
        # A model that takes only some lengths may fail on one document. Its packing is the likelier cause.
        if agrees("one document alone", rows.only(longest), if_unknown=rows.is_packed):
            how = "packing" if rows.is_packed else "padding and batching"
            remedy = 'Use document_isolation="split", or one document a row (packing=False).'
            remedy = remedy if rows.is_packed else "Pad on the right, or use one row a batch."
            return "document_isolation", evidence, f"With {how}, a document's result depends on the others. {remedy}"
    return "chunk_head", evidence, "The difference stays on one document, so it is in the chunked head and its loss."


def _description(rows: Rows) -> str:
    targets, shape = int(rows.weights.count_nonzero()), " x ".join(f"{size:,}" for size in rows.shape)
    if not rows.documents:
        return f"{shape} tokens with {targets:,} targets, in one call of the plain model."
    longest = max(document.length for document in rows.documents)
    text = f"{shape} tokens with {targets:,} targets; {len(rows.documents):,} documents of up to {longest:,} tokens."
    return text if rows.is_packed else f"{text} No row is packed."


def _tokens_that_fit(module: nn.Module, device: torch.device) -> int:
    """An estimate: each matrix keeps its input and output twice in float32, and the logits thrice in float64."""
    shapes = [weight.shape for weight in module.parameters() if weight.ndim > 1] or [torch.Size([1, 1])]
    per_token = sum(8 * sum(shape[-2:]) for shape in shapes) + 24 * max(map(max, shapes))
    room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _HOST_BYTES
    return min(max(room // per_token // 64 * 64, 64), _MOST_TOKENS)


def _autocast_dtype(module: nn.Module, device: torch.device) -> torch.dtype | None:
    plugin = getattr(getattr(module, "_trainer", None), "precision_plugin", None)
    with contextlib.nullcontext() if plugin is None else plugin.forward_context():
        return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextlib.contextmanager
def _keeping_gradients(weights: list[nn.Parameter]) -> Iterator[None]:
    gradients = [weight.grad for weight in weights]
    try:
        for weight in weights:
            weight.grad = None
        yield
    finally:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
