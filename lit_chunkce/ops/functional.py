"""The public functions on hidden states and heads."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from lit_chunkce._validation import check_integer, check_number, check_positive
from lit_chunkce.ops.options import LossOptions, check_option_names
from lit_chunkce.ops.request import Head, Request, Targets
from lit_chunkce.ops.score import score
from lit_chunkce.ops.stats import TokenStats, present_fields

_NOT_FOR_LOGPROBS = ("reduction", "class_weights", "label_smoothing", "z_loss", "extra_stats", "gradient_tolerance")


@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, return_stats: Literal[True], **options: Any
) -> tuple[Tensor, TokenStats]: ...
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, return_stats: Literal[False] = False, **options: Any
) -> Tensor: ...
def linear_cross_entropy(  # type: ignore[misc]
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    token_weights: Tensor | None = None,
    class_weights: Tensor | None = None,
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

    ``hidden`` is [..., D], ``weight`` [V, D] and ``labels`` [...]. Nothing is shifted. ``token_weights`` is shaped
    like the labels. With ``vocab_group``, ``weight`` and ``bias`` are this rank's rows, in rank order.
    ``LossOptions`` describes the other options. Returns the loss, or (loss, TokenStats) with ``return_stats``.
    """
    options = LossOptions(
        ignore_index=ignore_index, reduction=reduction, class_weights=class_weights, label_smoothing=label_smoothing,
        z_loss=z_loss, logit_scale=logit_scale, softcap=softcap, vocab_size=vocab_size, chunk_size=chunk_size,
        memory_budget=memory_budget, backend=backend, static_shapes=static_shapes, extra_stats=extra_stats,
        gradient_tolerance=gradient_tolerance,
    )  # fmt: skip
    head = _head("weight", hidden, weight, bias)
    request = Request("loss", options, stats=bool(return_stats), vocab_group=vocab_group)
    result = score(head, Targets(labels, token_weights), request)
    return result.value if result.stats is None else (result.value, result.stats)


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
    **options: Any,
) -> Any:
    """Each label's log-probability, or (log-probabilities, entropies). Both are differentiable, and 0 where ignored.

    The final logits are divided by ``temperature``. ``banned`` is a [V] bool mask of words that get probability 0.
    ``options`` are the head and chunk options of ``linear_cross_entropy``.
    """
    check_option_names("token_logprobs", options)
    for name in _NOT_FOR_LOGPROBS:
        if name in options:
            raise TypeError(f"token_logprobs takes no {name}: it returns plain log-probabilities.")
    request = Request(
        "logprobs", LossOptions(**options), stats=False, vocab_group=vocab_group, temperature=temperature,
        banned=banned, entropy=bool(return_entropy),
    )  # fmt: skip
    result = score(_head("weight", hidden, weight, bias), Targets(labels), request)
    return (result.value, result.entropy) if return_entropy else result.value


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
    **options: Any,
) -> Any:
    """(1 - hard_label_weight) · divergence + hard_label_weight · cross-entropy, over the labelled tokens.

    With p the student's and q the teacher's distribution at ``temperature``, ``divergence`` is "forward_kl"
    (KL(q‖p)), "reverse_kl", "cross_entropy", or "jsd": β·KL(q‖m) + (1-β)·KL(p‖m), where m = β·q + (1-β)·p and
    β is ``jsd_weight``. It is not multiplied by temperature². The teacher gets no gradient. ``options`` are those
    of ``linear_cross_entropy``, and describe the student. Returns the loss, or (loss, TokenStats).
    """
    check_option_names("distillation_loss", options)
    check_number("teacher_logit_scale", teacher_logit_scale)
    if teacher_softcap is not None:
        check_positive("teacher_softcap", teacher_softcap)
    if teacher_vocab_size is not None:
        check_integer("teacher_vocab_size", teacher_vocab_size, low=1)
    teacher = _head("teacher_weight", teacher_hidden, teacher_weight, teacher_bias)._replace(
        logit_scale=teacher_logit_scale, softcap=teacher_softcap, vocab_size=teacher_vocab_size
    )
    request = Request(
        "distillation", LossOptions(**options), stats=bool(return_stats), vocab_group=vocab_group,
        temperature=temperature, banned=banned, divergence=divergence, jsd_weight=jsd_weight,
        hard_label_weight=hard_label_weight,
    )  # fmt: skip
    result = score(_head("weight", hidden, weight, bias), Targets(labels, token_weights), request, teacher)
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

    ``logits`` is [..., T, V], or a list of its chunks along T. ``chunk_size`` tokens are read at a time; 0 is all.
    """
    check_integer("chunk_size", chunk_size, low=0)
    rows = chunk_size or max(1, targets.numel())
    options = LossOptions(ignore_index=ignore_index, reduction="sum", chunk_size=rows)
    request = Request("loss", options, stats=False, vocab_group=vocab_group)
    results = [score(Head(part), Targets(labels), request) for part, labels in _pair(logits, targets)]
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


def _head(name: str, hidden: Tensor, weight: Tensor | None, bias: Tensor | None) -> Head:
    if weight is None:
        raise TypeError(f"{name} must be a tensor, got None.")
    return Head(hidden, weight, bias)
