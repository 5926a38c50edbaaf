"""The public losses on hidden states and heads, and on logits that exist already."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor

from lit_chunkce._validation import check_integer, check_number, check_positive
from lit_chunkce.ops.checks import check_label_values, check_labels
from lit_chunkce.ops.options import (
    CrossEntropyKeywords,
    DistillationKeywords,
    HeadKeywords,
    LogprobKeywords,
    LossKeywords,
    LossOptions,
    options_for,
)
from lit_chunkce.ops.request import Head, Request, Targets
from lit_chunkce.ops.score import score
from lit_chunkce.ops.stats import TokenStats, present_fields


# fmt: off
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, return_stats: Literal[False] = False,
    **options: Unpack[CrossEntropyKeywords],
) -> Tensor: ...
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, return_stats: Literal[True],
    **options: Unpack[CrossEntropyKeywords],
) -> tuple[Tensor, TokenStats]: ...
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, return_stats: bool, **options: Unpack[CrossEntropyKeywords]
) -> Tensor | tuple[Tensor, TokenStats]: ...
# fmt: on
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    token_weights: Tensor | None = None,
    class_weights: list[float] | Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    chunk_size: int | None = None,
    memory_budget: int | str | None = None,
    backend: str = "auto",
    static_shapes: bool = False,
    return_stats: bool = False,
    extra_stats: Sequence[str] = (),
    gradient_tolerance: float = 0.0,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor | tuple[Tensor, TokenStats]:
    """``F.cross_entropy(F.linear(hidden, weight, bias), labels)`` without the logits.

    ``LossOptions`` describes the arguments that are not listed here.

    Args:
        hidden: The final hidden states, [..., D].
        weight: The head's weight, [V, D].
        labels: Each position's vocabulary entry or ``ignore_index``, [...]. Nothing is shifted.
        bias: The head's bias, [V].
        token_weights: Multiplies each token's loss, [...]. A token of weight 0 is ignored.
        return_stats: Also return the ``TokenStats`` of the same pass.
        vocab_group: The ranks that share the vocabulary. ``weight`` and ``bias`` are this rank's rows, in rank order.

    Returns:
        The loss, in float32 or float64: a scalar, or [...] with ``reduction="none"``. With ``return_stats``,
        (loss, stats).

    Example:
        >>> hidden, weight = torch.ones(2, 5, 8), torch.zeros(100, 8)
        >>> linear_cross_entropy(hidden, weight, torch.randint(100, (2, 5)))  # log(100)
        tensor(4.6052)
    """
    options = LossOptions(
        ignore_index=ignore_index, reduction=reduction, class_weights=class_weights, label_smoothing=label_smoothing,
        z_loss=z_loss, logit_scale=logit_scale, softcap=softcap, vocab_size=vocab_size, chunk_size=chunk_size,
        memory_budget=memory_budget, backend=backend, static_shapes=static_shapes, extra_stats=extra_stats,
        gradient_tolerance=gradient_tolerance,
    )  # fmt: skip
    request = Request("loss", options, stats=bool(return_stats), vocab_group=vocab_group)
    result = score(linear_head("weight", hidden, weight, bias), Targets(labels, token_weights), request)
    return result.value if result.stats is None else (result.value, result.stats)


# fmt: off
@overload
def token_logprobs(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, return_entropy: Literal[False] = False,
    **options: Unpack[LogprobKeywords],
) -> Tensor: ...
@overload
def token_logprobs(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, return_entropy: Literal[True], **options: Unpack[LogprobKeywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def token_logprobs(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, return_entropy: bool, **options: Unpack[LogprobKeywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    return_entropy: bool = False,
    banned: Tensor | None = None,
    bias: Tensor | None = None,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    **options: Unpack[HeadKeywords],
) -> Tensor | tuple[Tensor, Tensor]:
    """Each label's log-probability, without the logits.

    Args:
        hidden: The final hidden states, [..., D].
        weight: The head's weight, [V, D].
        labels: Each position's vocabulary entry or ``ignore_index``, [...]. Nothing is shifted.
        temperature: Divides the final logits.
        return_entropy: Also return each position's entropy.
        banned: A bool mask of the entries that get probability 0, [V].
        bias: The head's bias, [V].
        vocab_group: As in ``linear_cross_entropy``.
        **options: The head and chunk options of ``LossOptions``.

    Returns:
        The log-probabilities, [...], or (log-probabilities, entropies). Both are differentiable, and 0 where ignored.

    Example:
        >>> token_logprobs(torch.ones(2, 8), torch.zeros(100, 8), torch.tensor([7, -100]))
        tensor([-4.6052,  0.0000])
    """
    request = Request(
        "logprobs", options_for("token_logprobs", HeadKeywords, options), stats=False, vocab_group=vocab_group,
        temperature=temperature, banned=banned, entropy=bool(return_entropy),
    )  # fmt: skip
    result = score(linear_head("weight", hidden, weight, bias), Targets(labels), request)
    return result.value if result.entropy is None else (result.value, result.entropy)


# fmt: off
@overload
def distillation_loss(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, labels: Tensor, *,
    return_stats: Literal[False] = False, **options: Unpack[DistillationKeywords],
) -> Tensor: ...
@overload
def distillation_loss(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, labels: Tensor, *,
    return_stats: Literal[True], **options: Unpack[DistillationKeywords],
) -> tuple[Tensor, TokenStats]: ...
@overload
def distillation_loss(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, labels: Tensor, *,
    return_stats: bool, **options: Unpack[DistillationKeywords],
) -> Tensor | tuple[Tensor, TokenStats]: ...
# fmt: on
def distillation_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    labels: Tensor,
    *,
    divergence: str = "forward_kl",
    temperature: float = 1.0,
    jsd_weight: float = 0.5,
    hard_label_weight: float = 0.0,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    teacher_vocab_size: int | None = None,
    banned: Tensor | None = None,
    token_weights: Tensor | None = None,
    return_stats: bool = False,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    **options: Unpack[LossKeywords],
) -> Tensor | tuple[Tensor, TokenStats]:
    """(1 - hard_label_weight) · divergence + hard_label_weight · cross-entropy, over the labelled tokens.

    p is the student's distribution and q the teacher's. The teacher gets no gradient. An argument that starts with
    ``teacher_`` is to the teacher what the one without is to the student. For those not listed here, see
    ``linear_cross_entropy``.

    Args:
        hidden: The student's final hidden states, [..., D].
        weight: The student's head, [V, D].
        teacher_hidden: [..., E], where E may differ from D.
        teacher_weight: [V, E].
        labels: [...]. Positions with ``ignore_index`` do not count.
        divergence: "forward_kl" (KL(q‖p)), "reverse_kl", "cross_entropy", or "jsd": β·KL(q‖m) + (1-β)·KL(p‖m), where
            m = β·q + (1-β)·p.
        temperature: Divides both sides' logits in the divergence, which is not multiplied by temperature².
        jsd_weight: β.
        hard_label_weight: The share of the labels' cross-entropy, at temperature 1.
        banned: A bool mask of the entries that get probability 0 on both sides, [V].
        **options: Those of ``LossOptions``. They describe the student.

    Returns:
        The loss: a scalar, or [...] with ``reduction="none"``. With ``return_stats``, (loss, stats).

    Example:
        >>> hidden, teacher = torch.ones(1, 1), torch.tensor([[0.0], [-100.0]])  # sure of entry 0
        >>> distillation_loss(hidden, torch.zeros(2, 1), hidden, teacher, torch.tensor([0]))  # log(2)
        tensor(0.6931)
    """
    own = options_for("distillation_loss", LossKeywords, options)
    check_number("teacher_logit_scale", teacher_logit_scale)
    if teacher_softcap is not None:
        check_positive("teacher_softcap", teacher_softcap)
    if teacher_vocab_size is not None:
        check_integer("teacher_vocab_size", teacher_vocab_size, low=1)
    teacher = linear_head("teacher_weight", teacher_hidden, teacher_weight, teacher_bias)._replace(
        logit_scale=teacher_logit_scale, softcap=teacher_softcap, vocab_size=teacher_vocab_size
    )
    request = Request(
        "distillation", own, stats=bool(return_stats), vocab_group=vocab_group, temperature=temperature, banned=banned,
        divergence=divergence, jsd_weight=jsd_weight, hard_label_weight=hard_label_weight,
    )  # fmt: skip
    result = score(linear_head("weight", hidden, weight, bias), Targets(labels, token_weights), request, teacher)
    return result.value if result.stats is None else (result.value, result.stats)


def chunked_cross_entropy(
    logits: Tensor | Sequence[Tensor],
    targets: Tensor,
    chunk_size: int = 128,
    ignore_index: int = -100,
    *,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """The mean cross-entropy of logits that exist already, saving no second array of their size.

    Args:
        logits: [..., T, V], or a list of its chunks along T.
        targets: [..., T].
        chunk_size: How many tokens are copied at a time, where a copy is needed. 0 is all.
        ignore_index: The target of tokens that do not count.
        vocab_group: The ranks that share the vocabulary. ``logits`` are this rank's columns, in rank order.

    Returns:
        A scalar, which is 0 if no token counts.

    Example:
        >>> chunked_cross_entropy(torch.zeros(2, 6, 100).split(3, dim=1), torch.randint(100, (2, 6)))
        tensor(4.6052)
    """
    check_integer("chunk_size", chunk_size, low=0)
    pairs = _pair(logits, targets)
    # Many chunks share one check of the targets, and so one wait for the device.
    static = len(pairs) > 1 and vocab_group is None and type(targets) is type(pairs[0][0]) is Tensor
    rows = chunk_size or max(1, targets.numel())
    options = LossOptions(ignore_index=ignore_index, reduction="sum", chunk_size=rows, static_shapes=static)
    if static:
        check_labels(targets, None)
        check_label_values(targets, pairs[0][0].shape[-1], ignore_index)
    request = Request("loss", options, stats=False, vocab_group=vocab_group)
    results = [score(Head(part), Targets(labels), request) for part, labels in pairs]
    count = torch.stack([result.total_weight for result in results]).sum()
    return torch.stack([result.value for result in results]).sum() / count.clamp(min=1)


def stats_from_logits(
    logits: Tensor | Sequence[Tensor], targets: Tensor, options: LossOptions, vocab_group: Any = None
) -> TokenStats:
    with torch.no_grad():
        request = Request("loss", options, vocab_group=vocab_group)
        parts = [score(Head(part), Targets(labels), request).stats for part, labels in _pair(logits, targets)]
    return join_stats([part for part in parts if part is not None]).map(lambda field: field.reshape(targets.shape))


def join_stats(parts: list[TokenStats]) -> TokenStats:
    """Concatenate along the last dimension."""
    if len(parts) == 1:
        return parts[0]
    fields = [present_fields(part) for part in parts]
    return TokenStats(**{name: torch.cat([part[name] for part in fields], -1) for name in fields[0]})


def _pair(logits: Tensor | Sequence[Tensor], targets: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each chunk of logits with its targets."""
    if isinstance(logits, Tensor):
        flattened = 1 in (targets.ndim, logits.ndim - 1) and logits.shape[:-1].numel() == targets.numel()
        return [(logits, targets.reshape(logits.shape[:-1]) if flattened else targets)]
    chunks = list(logits)
    if not chunks or not all(isinstance(chunk, Tensor) and chunk.ndim >= 2 for chunk in chunks):
        raise ValueError("logits must be a tensor, or a non-empty list of tensors of shape [..., tokens, vocabulary].")
    lengths = [chunk.shape[-2] for chunk in chunks]
    if targets.ndim == 0 or sum(lengths) != targets.shape[-1] or len({chunk.shape[-1] for chunk in chunks}) > 1:
        shapes = [tuple(chunk.shape) for chunk in chunks]
        raise ValueError(f"logits chunks of shapes {shapes} do not add up to targets of shape {tuple(targets.shape)}.")
    return list(zip(chunks, targets.split(lengths, -1), strict=True))


def linear_head(name: str, hidden: Tensor, weight: Tensor | None, bias: Tensor | None) -> Head:
    if weight is None:
        raise TypeError(f"{name} must be a tensor, got None.")
    return Head(hidden, weight, bias)
