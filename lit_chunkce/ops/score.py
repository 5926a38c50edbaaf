"""From a caller's tensors and options to one call of the operator, and back to the caller's shapes.

1. Shapes, dtypes and devices are checked, and sharded tensors give way to this rank's part.
2. The head, the targets and the request are flattened to ``Inputs`` and ``Settings``.
3. The operator runs, and its flat outputs become a ``Result``.

Nothing here reads a tensor's values, so a compiler can trace all of it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lit_chunkce._compat.operators import is_fake
from lit_chunkce.ops import checks, operator
from lit_chunkce.ops.backends.choose import choose_backend
from lit_chunkce.ops.engine.arguments import Inputs, Outputs, Settings
from lit_chunkce.ops.engine.plan import accumulate_dtype
from lit_chunkce.ops.objectives.per_token import TokenFunction
from lit_chunkce.ops.options import LossOptions, budget_bytes
from lit_chunkce.ops.request import Head, Request, Result, Targets
from lit_chunkce.ops.sharding import VocabShard, is_dtensor, split_vocabulary, whole
from lit_chunkce.ops.stats import TokenStats
from lit_chunkce.ops.token_objective import reduce_losses, run_token_loss


def score(head: Head, targets: Targets, request: Request, teacher: Head | None = None) -> Result:
    """Check the arguments and run the pass. Every public function and every chunked head ends here."""
    options = _effective_options(head, request)
    targets = _checked_targets(head, targets, request)
    inputs, settings = _flatten(head, targets, request, options, teacher)
    if not torch.compiler.is_compiling():
        operator.refuse_transforms(inputs)
    if request.mode == "token_loss" and request.objective is not None:
        tokens, leading = targets.labels.numel(), targets.labels.ndim
        per_token = [tensor.reshape(tokens, *tensor.shape[leading:]) for tensor in targets.per_token]
        out = run_token_loss(inputs, settings, TokenFunction(request.objective, per_token, float(options.z_loss)))
    else:
        out = Outputs(*operator.FORWARD[settings.static_shapes](*inputs, *settings))
    return _result(out, inputs, targets, request, options)


def _effective_options(head: Head, request: Request) -> LossOptions:
    """The options with the head's own transform, and without those that the mode has no use for."""
    options, mode = request.options, request.mode
    scale, softcap = head.logit_scale * options.logit_scale, head.softcap or options.softcap
    vocab_size = min(head.vocab_size, options.vocab_size or head.vocab_size) if head.vocab_size else options.vocab_size
    if mode in ("loss", "distillation"):
        if (scale, softcap, vocab_size) == (options.logit_scale, options.softcap, options.vocab_size):
            return options
        return replace(options, logit_scale=scale, softcap=softcap, vocab_size=vocab_size)
    is_loss = mode in ("token_loss", "soft_cross_entropy")
    return replace(
        options, reduction=options.reduction if is_loss else "none", z_loss=options.z_loss if is_loss else 0.0,
        class_weights=None, label_smoothing=0.0, gradient_tolerance=0.0, logit_scale=scale / request.temperature,
        softcap=softcap and softcap / request.temperature, vocab_size=vocab_size,
    )  # fmt: skip


def _checked_targets(head: Head, targets: Targets, request: Request) -> Targets:
    """Those of the targets that the mode reads, as plain tensors."""
    sparse = request.mode == "soft_cross_entropy"
    extra = targets.per_token if request.mode == "token_loss" else ()
    checks.check_tensors(
        head.hidden, hidden=head.hidden, labels=targets.labels,
        token_weights=targets.token_weights, indices=targets.indices, probabilities=targets.probabilities,
    )  # fmt: skip
    for number, tensor in enumerate(extra):
        checks.check_per_token(f"per_token[{number}]", tensor, targets.labels)
    targets = Targets(
        whole(targets.labels, "labels"),
        None if request.mode == "top_logprobs" else whole(targets.token_weights, "token_weights"),
        tuple(whole(tensor, "per_token") for tensor in extra),
        whole(targets.indices, "indices") if sparse else None,
        whole(targets.probabilities, "probabilities") if sparse else None,
        targets.known,
    )
    checks.check_labels(targets.labels, targets.token_weights)
    if sparse:
        checks.check_sparse_targets(targets.indices, targets.probabilities, targets.labels.shape)
    return targets


def _flatten(
    head: Head, targets: Targets, request: Request, options: LossOptions, teacher: Head | None
) -> tuple[Inputs, Settings]:
    labels, banned, mode, class_weights = targets.labels, request.banned, request.mode, options.class_weights
    if isinstance(class_weights, (list, tuple)):
        class_weights = torch.tensor(class_weights, dtype=accumulate_dtype(head.hidden.dtype), device="cpu")
        class_weights = class_weights.to(head.hidden.device, non_blocking=True)
    checks.check_tensors(head.hidden, hidden=head.hidden, class_weights=class_weights, banned=banned)
    head, shard, dtype = _localise("", head, head.hidden, labels, request.vocab_group, options)
    vocab_size = checks.effective_vocabulary("vocab_size", options.vocab_size, shard.total)
    checks.check_vocab_vector("class_weights", class_weights, vocab_size, shard.total)
    checks.check_vocab_vector("banned", banned, vocab_size, shard.total)
    if banned is not None and banned.dtype != torch.bool:
        raise ValueError(f"banned must be a bool mask over the vocabulary, got dtype {banned.dtype}.")
    if mode == "top_logprobs" and request.k > vocab_size:
        raise ValueError(f"k={request.k} is more than the vocabulary's {vocab_size} entries.")

    constants = [targets.token_weights, class_weights, banned, targets.indices, targets.probabilities]
    if teacher is not None:
        constants += _tensors(_local_teacher(teacher, head, labels, request.vocab_group, options, shard, vocab_size))
    inputs = Inputs(*_tensors(head), labels.long(), *[None if t is None else t.detach() for t in constants])
    if inputs.indices is not None:
        inputs = inputs._replace(indices=inputs.indices.long())
    if targets.known is not None and mode != "token_loss":  # an objective could hide the NaN that marks a bad label
        inputs = inputs._replace(known_labels=torch.tensor(targets.known, device="cpu"))

    has_values = torch.compiler.is_compiling() or not (head.hidden.is_meta or is_fake(head.hidden))
    backend, device_kind = choose_backend(options.backend, head.hidden.device, dtype, has_values)
    local_size = head.hidden.shape[-1] if head.weight is None else head.weight.shape[0]
    extra_stats, is_function = options.extra_stats if request.stats else (), mode == "token_loss"
    entropy = request.entropy and mode in ("loss", "logprobs", "token_loss")
    logsumexp = (request.logsumexp and mode in ("loss", "logprobs")) or (is_function and options.z_loss > 0)
    settings = Settings(
        dtype=dtype,
        device_kind=device_kind,
        backend=backend,
        vocab_size=vocab_size,
        shard_start=shard.start,
        shard_size=max(0, min(local_size, vocab_size - shard.start)),
        largest_shard=min(shard.largest, vocab_size),
        needs_grad=operator.needs_grad(inputs),
        group_name=shard.group_name,
        reduction=options.reduction,
        ignore_index=int(options.ignore_index),
        label_smoothing=float(options.label_smoothing),
        z_loss=0.0 if is_function else float(options.z_loss),
        logit_scale=float(options.logit_scale),
        softcap=float(options.softcap or 0),
        chunk_size=int(options.chunk_size or 0),
        memory_budget=0 if options.memory_budget is None else budget_bytes(options.memory_budget),
        static_shapes=bool(options.static_shapes),
        gradient_tolerance=float(options.gradient_tolerance),
        with_predictions=request.stats,
        with_rank="rank" in extra_stats,
        with_entropy=entropy or "entropy" in extra_stats,
        with_logsumexp=logsumexp or "logsumexp" in extra_stats,
        differentiable_entropy=entropy,
        differentiable_logsumexp=logsumexp,
        has_objective=is_function,
        top_k=int(request.k) if mode == "top_logprobs" else 0,
        divergence=request.divergence if teacher else "",
        temperature=float(request.temperature) if teacher else 1.0,
        jsd_weight=float(request.jsd_weight) if teacher else 0.0,
        hard_label_weight=float(request.hard_label_weight) if teacher else 0.0,
        teacher_logit_scale=float(teacher.logit_scale) if teacher else 1.0,
        teacher_softcap=float(teacher.softcap or 0) if teacher else 0.0,
    )
    return inputs, settings


def _result(out: Outputs, inputs: Inputs, targets: Targets, request: Request, options: LossOptions) -> Result:
    shape, mode, stats, value = targets.labels.shape, request.mode, None, out.loss
    if request.stats:
        extra = {name: getattr(out, name).detach().view(shape) for name in options.extra_stats}
        divergence = None if inputs.teacher_hidden is None else out.divergence.view(shape)
        mask, nll, predictions = out.mask.view(shape), out.nll.view(shape), out.predictions.view(shape)
        stats = TokenStats(inputs.labels, mask, nll, predictions, divergence=divergence, **extra)
    if mode == "top_logprobs":
        logprobs, indices = out.entry_logprobs.view(*shape, request.k), out.top_indices.view(*shape, request.k)
        return Result(logprobs, out.total_weight, stats, indices=indices)
    if targets.probabilities is not None and targets.probabilities.requires_grad:
        # A zero whose gradient is theirs: minus the log-probabilities.
        q, logprobs = targets.probabilities.reshape(out.entry_logprobs.shape), out.entry_logprobs
        zeros = ((q.detach() - q).nan_to_num(0) * logprobs.nan_to_num(neginf=0)).sum(1)
        value = value + reduce_losses(zeros, out.mask, inputs.token_weights, options.reduction)[0]
    if options.reduction == "none":
        value = 0 - value.view(shape) if mode == "logprobs" else value.view(shape)  # 0 - x gives no negative zeros
    more = mode in ("loss", "logprobs")
    entropy = out.entropy.view(shape) if more and request.entropy else None
    logsumexp = out.logsumexp.view(shape) if more and request.logsumexp else None
    return Result(value, out.total_weight, stats, entropy, logsumexp)


def _tensors(head: Head) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    return head.hidden, head.weight, head.bias, head.adapter_hidden, head.adapter_weight


def _localise(
    prefix: str, head: Head, reference: Tensor, labels: Tensor, group: Any, options: LossOptions
) -> tuple[Head, VocabShard, torch.dtype]:
    """The head as plain tensors with this rank's part of the vocabulary, where that part lies, and the dtype."""
    checks.check_head(prefix, head, reference, labels)
    dtype, weight = checks.compute_dtype(prefix, head.hidden, head.weight, head.bias), head.weight
    if weight is None:
        logits, shard = split_vocabulary(head.hidden, -1, prefix + "logits", group, options.static_shapes)
        return Head(logits), shard, dtype
    if is_dtensor(head.hidden) and not is_dtensor(weight) and group is None and weight.requires_grad:
        raise ValueError(f"{prefix}hidden is a DTensor but {prefix}weight is not. Pass the local hidden states.")
    local_weight, shard = split_vocabulary(weight, 0, prefix + "weight", group, options.static_shapes)

    def like_weight(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is not None and is_dtensor(tensor) != is_dtensor(weight):
            raise ValueError(f"{prefix}{name} and {prefix}weight must both be DTensors, or neither.")
        if tensor is None or not is_dtensor(tensor):
            return tensor
        local, own_shard = split_vocabulary(tensor, 0, prefix + name, None, False)
        if own_shard != shard:
            raise ValueError(f"{prefix}{name} must be sharded as {prefix}weight is.")
        return local

    local_head = Head(
        whole(head.hidden, prefix + "hidden"), local_weight, like_weight("bias", head.bias),
        adapter_hidden=whole(head.adapter_hidden, prefix + "adapter_hidden"),
        adapter_weight=like_weight("adapter_weight", head.adapter_weight),
    )  # fmt: skip
    return local_head, shard, dtype


def _local_teacher(
    teacher: Head, student: Head, labels: Tensor, group: Any, options: LossOptions, shard: VocabShard, vocab_size: int
) -> Head:
    head, own, _ = _localise("teacher_", teacher, student.hidden, labels, group, options)
    own_size = checks.effective_vocabulary("teacher_vocab_size", teacher.vocab_size or options.vocab_size, own.total)
    if own_size != vocab_size:
        raise ValueError(
            f"The student has {vocab_size} vocabulary entries and the teacher {own_size}. They must share a "
            "vocabulary; if the difference is padding, give vocab_size."
        )
    if shard.group_name and not own.group_name and head.weight is not None:  # a whole teacher, and a sharded student
        bias, adapter = (None if part is None else part[shard.start :] for part in (head.bias, head.adapter_weight))
        return head._replace(weight=head.weight[shard.start :], bias=bias, adapter_weight=adapter)
    same_ranks = own.group_name == shard.group_name and (not own.group_name or own.largest == shard.largest)
    if not same_ranks or own.start != shard.start:
        raise ValueError(
            "teacher_weight must be whole, or be split between the same ranks at the same entries as weight."
        )
    return head
