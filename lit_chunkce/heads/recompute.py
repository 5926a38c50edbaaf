"""The pass for any other head: its own forward, a chunk at a time, run again in backward."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_chunkce.heads.overrides import evaluating
from lit_chunkce.heads.task import OpenHead, Task, as_request, as_teacher
from lit_chunkce.ops import checks
from lit_chunkce.ops.engine.device import DEVICES
from lit_chunkce.ops.functional import join_stats
from lit_chunkce.ops.options import LossOptions, budget_bytes
from lit_chunkce.ops.request import Head, Result, Targets
from lit_chunkce.ops.score import score
from lit_chunkce.ops.stats import TokenStats, masked_value, present_fields

_COPIES = 6  # chunks of logits alive at once in a head like LoRA's, and in its backward
_tokenwise_heads: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def score_by_recomputing(module: nn.Module, head: OpenHead, labels: Tensor, options: LossOptions, task: Task) -> Result:
    checks.check_labels(labels, task.token_weights)
    flat_labels = labels.reshape(-1).long()
    weights = None if task.token_weights is None else task.token_weights.reshape(-1)
    counts = (flat_labels != options.ignore_index) & (True if weights is None else weights != 0)
    if options.static_shapes:
        index = torch.arange(counts.shape[0], device=counts.device)
    else:
        index = counts.nonzero()[:, 0]
        if options.reduction == "mean" and weights is not None and (weights[index] < 0).any():
            raise ValueError(f"Negative token_weights need reduction='sum' or 'none', got {float(weights.min())}.")
        if index.shape[0] == 0:  # run one ignored token, so that the head's parameters still get gradients
            index = counts.new_zeros(min(1, counts.shape[0]), dtype=torch.int64)

    def visited(hidden: Tensor) -> Tensor:
        return hidden.reshape(-1, hidden.shape[-1])[index].masked_fill(~counts[index, None], 0)

    def logits_of(source: OpenHead, hidden: Tensor) -> Tensor:
        return source.project(hidden[(None,) * (source.hidden.ndim - 2)]).reshape(hidden.shape[0], -1)

    sums = _float32_sums(module)
    per_chunk = replace(options, reduction="none")

    def score_chunk(hidden: Tensor, teacher_hidden: Tensor | None, rows: Tensor) -> Result:
        teacher = None
        with _uncached_autocast(hidden.device.type):
            if task.teacher is not None and teacher_hidden is not None:
                with torch.no_grad():
                    linear = task.teacher.linear
                    taught = Head(logits_of(task.teacher, teacher_hidden)) if linear is None else linear
                teacher = as_teacher(task.teacher, taught._replace(hidden=teacher_hidden) if linear else taught, task)
            with _summing_into(sums):
                logits = logits_of(head, hidden)
        if logits.shape[-1] != head.words:
            raise ValueError(f"The head gave {logits.shape[-1]} words, not {head.words}. Set its out_features.")
        return score(
            Head(logits), Targets(flat_labels[rows], None if weights is None else weights[rows]),
            as_request(task, per_chunk), teacher,
        )  # fmt: skip

    size = _chunk_size(options, head)
    teacher_parts = (
        [None] * len(index.split(size)) if task.teacher is None else visited(task.teacher.hidden).split(size)
    )
    results = [
        checkpoint(score_chunk, *chunk, use_reentrant=False) if torch.is_grad_enabled() else score_chunk(*chunk)
        for chunk in zip(visited(head.hidden).split(size), teacher_parts, index.split(size), strict=True)
    ]
    return _join(results, index, labels, options, task.entropy)


def is_tokenwise(module: nn.Module, head: OpenHead) -> bool:
    """Whether a token's logits ignore the other tokens, as chunking needs. Each head is tried once."""
    if module in _tokenwise_heads:
        return True
    hidden = head.hidden
    shape = (*[2] * (hidden.ndim - 1), hidden.shape[-1])
    first, second = (torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(hidden) for seed in (0, 1))
    token = (-1,) * (hidden.ndim - 1)
    second[token] = first[token]
    if any(isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training for part in module.modules()):
        return False
    with torch.no_grad(), evaluating(module), _uncached_autocast(hidden.device.type):
        one, other = head.project(first)[token].float(), head.project(second)[token].float()
    one, other = (logits.where(logits.abs() < 1e30, 0) for logits in (one, other))
    if (one - other).norm() > 1e-3 * one.norm():
        return False
    _tokenwise_heads.add(module)
    return True


def _chunk_size(options: LossOptions, head: OpenHead) -> int:
    if options.chunk_size and not options.memory_budget:
        return options.chunk_size
    device = DEVICES["cpu" if head.hidden.device.type == "cpu" else "accelerator"]
    budget = budget_bytes(options.memory_budget) or 2 * device.budget
    per_token = _COPIES * head.words * max(4, head.hidden.dtype.itemsize)
    if budget < per_token:
        raise ValueError(f"memory_budget={budget} bytes is too small: this head needs at least {per_token} bytes.")
    return min(budget // per_token, options.chunk_size or device.max_rows)


def _join(results: list[Result], index: Tensor, labels: Tensor, options: LossOptions, entropy: bool) -> Result:
    def spread(values: Tensor, fill: int = 0) -> Tensor:
        return values.new_full((labels.numel(),), fill).index_copy(0, index, values).view(labels.shape)

    losses = torch.cat([result.value for result in results])
    total = torch.stack([result.total_weight for result in results]).sum()
    loss = spread(losses) if options.reduction == "none" else losses.sum()
    if options.reduction == "mean":
        loss = loss * total.reciprocal().masked_fill(total == 0, 0)
    fields = present_fields(join_stats([result.stats for result in results if result.stats is not None]))
    stats = TokenStats(
        **{name: spread(value, masked_value(name, options.ignore_index)) for name, value in fields.items()}
    )
    stats.labels = labels.long()
    entropies = [result.entropy for result in results if result.entropy is not None]
    return Result(loss, total, stats, spread(torch.cat(entropies)) if entropy else None)


def _uncached_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    """With autocast's cache, the chunks would share one cast of each weight, and sum its gradient in bfloat16."""
    if not torch.is_autocast_enabled(device):
        return contextlib.nullcontext()
    return torch.autocast(device, torch.get_autocast_dtype(device), cache_enabled=False)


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


def _float32_sums(module: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """For each half-precision parameter, an empty float32 stand-in where autograd adds up the chunks' gradients."""
    return {
        (owner, name): _reroute(parameter.new_zeros((), dtype=torch.float32).expand(parameter.shape), parameter)
        for owner in module.modules()
        for name, parameter in owner._parameters.items()
        if parameter is not None and parameter.requires_grad and parameter.dtype.itemsize < 4
    }


@contextlib.contextmanager
def _summing_into(sums: dict[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    originals: dict[tuple[Any, str], Any] = {(owner, name): owner._parameters[name] for owner, name in sums}
    try:
        for (owner, name), parameter in originals.items():
            owner._parameters[name] = _reroute(parameter.detach(), sums[owner, name])
        yield
    finally:
        for (owner, name), parameter in originals.items():
            owner._parameters[name] = parameter
