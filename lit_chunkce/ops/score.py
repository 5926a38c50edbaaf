"""From a caller's tensors and options to one call of the operator, and back to the caller's shapes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lit_chunkce.ops import checks
from lit_chunkce.ops.backends.choose import choose_backend
from lit_chunkce.ops.engine.arguments import Inputs, Settings, accumulate_dtype
from lit_chunkce.ops.operator import run_pass
from lit_chunkce.ops.options import LossOptions, budget_bytes
from lit_chunkce.ops.request import Head, Request, Result, Targets
from lit_chunkce.ops.sharding import VocabShard, is_dtensor, split_vocabulary, whole
from lit_chunkce.ops.stats import TokenStats


def score(head: Head, targets: Targets, request: Request, teacher: Head | None = None) -> Result:
    """Check the arguments and run the pass. Every public function and every chunked head ends here."""
    options, labels, token_weights = _effective_options(head, request), targets.labels, targets.token_weights
    banned, stats, entropy, vocab_group = request.banned, request.stats, request.entropy, request.vocab_group
    class_weights = options.class_weights
    if isinstance(class_weights, (list, tuple)):
        class_weights = torch.tensor(class_weights, dtype=accumulate_dtype(head.hidden.dtype))
        class_weights = class_weights.to(head.hidden.device, non_blocking=True)
    checks.check_tensors(
        head.hidden, hidden=head.hidden, weight=head.weight, bias=head.bias, labels=labels,
        token_weights=token_weights, class_weights=class_weights, banned=banned,
    )  # fmt: skip
    labels, token_weights = whole(labels, "labels"), whole(token_weights, "token_weights")
    checks.check_labels(labels, token_weights)
    head, shard, dtype = _localise("", head, labels, vocab_group, options)
    vocab_size = checks.effective_vocabulary("vocab_size", options.vocab_size, shard.total)
    checks.check_word_vector("class_weights", class_weights, vocab_size, shard.total)
    checks.check_word_vector("banned", banned, vocab_size, shard.total)
    if banned is not None and banned.dtype != torch.bool:
        raise ValueError(f"banned must be a bool mask over the vocabulary, got dtype {banned.dtype}.")

    local_words = head.hidden.shape[-1] if head.weight is None else head.weight.shape[0]
    width = max(0, min(local_words, vocab_size - shard.start))
    taught: tuple[Tensor | None, ...] = ()
    if teacher is not None:
        taught = _teacher_tensors(teacher, head, labels, vocab_group, options, shard, vocab_size)
    constants = (_detached(token_weights), _detached(class_weights), banned)
    inputs = Inputs(head.hidden, head.weight, head.bias, labels.long(), *constants, *taught)

    grad = torch.is_grad_enabled()
    backend, device_kind = choose_backend(options.backend, head.hidden.device, dtype)
    settings = Settings(
        dtype=dtype,
        device_kind=device_kind,
        backend=backend,
        vocab_size=vocab_size,
        shard_start=shard.start,
        shard_width=width,
        widest_shard=min(shard.widest, vocab_size),
        group=shard.group,
        hidden_grad=grad and head.hidden.requires_grad,
        weight_grad=grad and head.weight is not None and head.weight.requires_grad,
        bias_grad=grad and head.bias is not None and head.bias.requires_grad,
        reduction=options.reduction,
        ignore_index=int(options.ignore_index),
        label_smoothing=float(options.label_smoothing),
        z_loss=float(options.z_loss),
        logit_scale=float(options.logit_scale),
        softcap=float(options.softcap or 0),
        chunk_size=int(options.chunk_size or 0),
        memory_budget=budget_bytes(options.memory_budget),
        static_shapes=bool(options.static_shapes),
        gradient_tolerance=float(options.gradient_tolerance),
        stats=stats,
        rank=stats and "rank" in options.extra_stats,
        entropy=entropy or (stats and "entropy" in options.extra_stats),
        entropy_grad=entropy,
        divergence=request.divergence if teacher else "",
        temperature=float(request.temperature) if teacher else 1.0,
        jsd_weight=float(request.jsd_weight) if teacher else 0.0,
        hard_label_weight=float(request.hard_label_weight) if teacher else 0.0,
        teacher_logit_scale=float(teacher.logit_scale) if teacher else 1.0,
        teacher_softcap=float(teacher.softcap or 0) if teacher else 0.0,
    )
    out, shape = run_pass(inputs, settings), labels.shape
    token_stats = None
    if stats:
        token_stats = TokenStats(
            inputs.labels, out.mask.view(shape), out.nll.view(shape), out.predictions.view(shape),
            rank=out.rank.view(shape) if settings.rank else None,
            entropy=out.entropy.detach().view(shape) if settings.entropy else None,
            divergence=out.divergence.view(shape) if teacher else None,
        )  # fmt: skip
    loss = out.loss.view(shape) if options.reduction == "none" else out.loss
    value = 0 - loss if request.mode == "logprobs" else loss  # 0 - x gives no negative zeros
    return Result(value, out.total_weight, token_stats, out.entropy.view(shape) if entropy else None)


def _effective_options(head: Head, request: Request) -> LossOptions:
    """The options with the head's own transform. For "logprobs", those whose loss is minus the log-probability."""
    options = request.options
    scale, softcap = head.logit_scale * options.logit_scale, head.softcap or options.softcap
    vocab_size = min(head.vocab_size, options.vocab_size or head.vocab_size) if head.vocab_size else options.vocab_size
    if request.mode == "logprobs":
        return replace(
            options, reduction="none", class_weights=None, label_smoothing=0.0, z_loss=0.0, gradient_tolerance=0.0,
            logit_scale=scale / request.temperature, softcap=softcap and softcap / request.temperature,
            vocab_size=vocab_size,
        )  # fmt: skip
    if (scale, softcap, vocab_size) == (options.logit_scale, options.softcap, options.vocab_size):
        return options
    return replace(options, logit_scale=scale, softcap=softcap, vocab_size=vocab_size)


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def _localise(
    prefix: str, head: Head, labels: Tensor, vocab_group: Any, options: LossOptions
) -> tuple[Head, VocabShard, torch.dtype]:
    hidden, weight, bias = head[:3]
    checks.check_head(prefix, hidden, weight, bias, labels)
    dtype = checks.compute_dtype(prefix, hidden, weight, bias)
    if weight is None:
        hidden, shard = split_vocabulary(hidden, -1, prefix + "logits", vocab_group, options.static_shapes)
        return Head(hidden), shard, dtype
    if bias is not None and is_dtensor(bias) != is_dtensor(weight):
        raise ValueError(f"{prefix}bias and {prefix}weight must both be DTensors, or neither.")
    if is_dtensor(hidden) and not is_dtensor(weight) and vocab_group is None and weight.requires_grad:
        raise ValueError(f"{prefix}hidden is a DTensor but {prefix}weight is not. Pass the local hidden states.")
    weight, shard = split_vocabulary(weight, 0, prefix + "weight", vocab_group, options.static_shapes)
    if is_dtensor(bias):
        bias, bias_shard = split_vocabulary(bias, 0, prefix + "bias", None, False)
        if bias_shard != shard:
            raise ValueError(f"{prefix}bias must be sharded as {prefix}weight is.")
    return Head(whole(hidden, prefix + "hidden"), weight, bias), shard, dtype


def _teacher_tensors(
    teacher: Head, student: Head, labels: Tensor, group: Any, options: LossOptions, shard: VocabShard, words: int
) -> tuple[Tensor | None, ...]:
    hidden, weight, bias = teacher[:3]
    checks.check_tensors(
        student.hidden, hidden=student.hidden, teacher_hidden=hidden, teacher_weight=weight, teacher_bias=bias
    )
    head, own, _ = _localise("teacher_", teacher, labels, group, options)
    own_words = checks.effective_vocabulary("teacher_vocab_size", teacher.vocab_size or options.vocab_size, own.total)
    if own_words != words:
        raise ValueError(
            f"The student has {words} words and the teacher {own_words}. They must share a vocabulary; "
            "if the difference is padding, give vocab_size."
        )
    if shard.group and not own.group and head.weight is not None:  # a whole teacher beside a sharded student
        head = Head(head.hidden, head.weight[shard.start :], None if head.bias is None else head.bias[shard.start :])
    elif (own.group, own.widest if own.group else 0) != (shard.group, shard.widest if shard.group else 0) or (
        own.start != shard.start
    ):
        raise ValueError(
            "teacher_weight must be whole, or be split between the same ranks at the same words as weight."
        )
    return tuple(_detached(tensor) for tensor in head[:3])
