"""The pass for logits that the fast pass cannot fold: computed a chunk at a time, and again in backward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_chunkce._compat.capture import has_values, version_of
from lit_chunkce.head.capture.expression import Expression, Opaque, Source, compute, constants, flat, sources
from lit_chunkce.ops import checks
from lit_chunkce.ops.engine.device import DEVICES
from lit_chunkce.ops.functional import join_stats
from lit_chunkce.ops.options import LossOptions, budget_bytes
from lit_chunkce.ops.request import Head, Request, Result, Targets
from lit_chunkce.ops.score import score
from lit_chunkce.ops.stats import TokenStats, masked_value, present_fields

_COPIES = 6  # chunks of logits alive at once in a head like DoRA's, and in its backward


def score_by_recomputing(logits: Expression, targets: Targets, request: Request, teacher: Expression | None) -> Result:
    checks.check_labels(targets.labels, targets.token_weights)
    options, shape = request.options, targets.labels.shape
    students, teachers = sources(logits), [] if teacher is None else sources(teacher)
    index, counts = _visited_tokens(targets, options, students[0].vocab)
    size = _chunk_size(options, students[0])

    def in_chunks(values: Tensor | None) -> Any:
        if values is None:
            return [None] * len(index.split(size))
        return values.reshape(shape.numel(), *values.shape[len(shape) :])[index].split(size)

    def hidden_chunks(source: Source) -> tuple[Tensor, ...]:  # an ignored token may hold NaN
        return flat(source.hidden)[index].masked_fill(~counts[index, None], 0).split(size)  # type: ignore[no-any-return]

    tensors = [tensor for expression in (logits, teacher) if expression is not None for tensor in constants(expression)]
    versions, sums = [version_of(tensor) for tensor in tensors], _float32_sums(constants(logits))
    # The labels are checked already, so no chunk has to wait for the device.
    exact = replace(options, reduction="none", static_shapes=True, gradient_tolerance=0.0)
    per_chunk = replace(request, options=exact)

    def summed_in_float32(tensor: Tensor) -> Tensor:
        return _reroute(tensor.detach(), sums[id(tensor)]) if id(tensor) in sums else tensor

    def score_chunk(chunk: Targets, *hidden: Tensor) -> Result:
        if versions != [version_of(tensor) for tensor in tensors]:
            raise RuntimeError(
                "A tensor of the head that is needed for gradient computation has been modified by an inplace "
                "operation since the forward."
            )
        taught = None
        if teacher is not None:
            with torch.no_grad():
                taught = Head(compute(teacher, dict(zip(teachers, hidden[len(students) :], strict=True))))
        own = compute(logits, dict(zip(students, hidden, strict=False)), summed_in_float32)
        return score(Head(own), chunk, per_chunk, taught)

    per_token = [in_chunks(values) for values in targets.per_token]
    fields = zip(
        *map(in_chunks, (targets.labels, targets.token_weights, targets.indices, targets.probabilities)), strict=True
    )
    chunks = [
        Targets(labels, weights, tuple(values[place] for values in per_token), indices, probabilities)
        for place, (labels, weights, indices, probabilities) in enumerate(fields)
    ]
    results = [
        checkpoint(score_chunk, *arguments, use_reentrant=False) if torch.is_grad_enabled() else score_chunk(*arguments)
        for arguments in zip(chunks, *map(hidden_chunks, students + teachers), strict=True)
    ]
    return _join(results, index, targets.labels, request)


def _visited_tokens(targets: Targets, options: LossOptions, vocab: int) -> tuple[Tensor, Tensor]:
    """The places of the tokens to score, and which tokens count. This is the pass's one wait for the device."""
    labels = targets.labels.reshape(-1).long()
    weights = torch.ones_like(labels) if targets.token_weights is None else targets.token_weights.reshape(-1)
    counts = (labels != options.ignore_index) & (weights != 0)
    if options.static_shapes or not has_values(labels):
        return torch.arange(len(labels), device=labels.device), counts
    vocab = min(vocab, options.vocab_size or vocab)
    odd = (counts & ((labels < 0) | (labels >= vocab) | ~(weights.isfinite() & (weights > 0)))).sum()
    if options.class_weights is not None:
        by_class = torch.as_tensor(options.class_weights, device=labels.device)
        odd = odd + (~(by_class.isfinite() & (by_class >= 0))).sum()
    count, odd = torch.stack([counts.sum(), odd]).tolist()
    if odd:  # the usual pass says what is wrong, if anything is
        zeros = torch.zeros((), device=labels.device).expand(*targets.labels.shape, vocab)
        score(Head(zeros), Targets(*targets[:2]), Request("loss", options, stats=False))
    # With no token that counts, run an ignored one, so that the head's parameters still get gradients.
    return torch.argsort((~counts).to(torch.uint8), stable=True)[: max(count, 1)], counts


def _chunk_size(options: LossOptions, source: Source) -> int:
    if options.chunk_size and not options.memory_budget:
        return options.chunk_size
    device = DEVICES["cpu" if source.hidden.device.type == "cpu" else "accelerator"]
    budget = budget_bytes(options.memory_budget) or 2 * device.budget
    multiple = source.row_multiple if isinstance(source, Opaque) else 1
    least = multiple * _COPIES * source.vocab * max(4, source.hidden.dtype.itemsize)
    if budget < least:
        raise ValueError(f"memory_budget={budget} bytes is too small: this head needs at least {least} bytes.")
    return min(budget // least * multiple, options.chunk_size or device.max_rows)


def _join(results: list[Result], index: Tensor, labels: Tensor, request: Request) -> Result:
    options = request.options

    def spread(values: Tensor, fill: float = 0) -> Tensor:
        whole = values.new_full((labels.numel(), *values.shape[1:]), fill).index_copy(0, index, values)
        return whole.view((*labels.shape, *values.shape[1:]))

    def field(name: str, fill: float = 0) -> Any:
        parts = [getattr(result, name) for result in results]
        return None if parts[0] is None else spread(torch.cat(parts), fill)

    total = torch.stack([result.total_weight for result in results]).sum()
    value = field("value", -torch.inf if request.mode == "top_logprobs" else 0)
    if request.mode not in ("logprobs", "top_logprobs") and options.reduction != "none":
        value = value.sum() * (total.reciprocal().masked_fill(total == 0, 0) if options.reduction == "mean" else 1)
    stats = None
    if request.stats:
        found = present_fields(join_stats([result.stats for result in results if result.stats is not None]))
        stats = TokenStats(
            **{name: spread(part, masked_value(name, options.ignore_index)) for name, part in found.items()}
        )
        stats.labels = labels.long()
    return Result(value, total, stats, field("entropy"), field("logsumexp"), field("indices", options.ignore_index))


class _Reroute(torch.autograd.Function):
    """Has the value of ``value``, and sends its gradient to ``target``, in the dtype of ``target``."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, target: Tensor) -> Tensor:
        ctx.dtype = target.dtype
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:  # type: ignore[override, unused-ignore]
        return None, gradient.to(ctx.dtype)


_reroute: Callable[[Tensor, Tensor], Tensor] = _Reroute.apply


def _float32_sums(tensors: list[Tensor]) -> dict[int, Tensor]:
    """For each trained half-precision tensor, a float32 stand-in, where autograd adds up the chunks' gradients."""
    return {
        id(tensor): _reroute(tensor.new_zeros((), dtype=torch.float32).expand(tensor.shape), tensor)
        for tensor in tensors
        if tensor.requires_grad and tensor.dtype.itemsize < 4
    }
