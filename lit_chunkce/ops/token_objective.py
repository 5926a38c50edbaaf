"""The mode "token_loss": the caller's own function of each token's log-probability.

1. The pass makes the log-probabilities. It also applies the function's derivative to each chunk, and stores the
   head's gradients, as for the usual loss. An operator cannot take a Python function, so this runs beside it.
2. The loss is then computed in plain torch from those log-probabilities, as constants. Per-token tensors get their
   gradients there. The pass adds a zero to it that carries the stored gradients.
3. That is right only for a function that treats each token alone, so this is tested on the tokens at hand.

Where gradients cannot be made in forward, and under a compiler, the log-probabilities are differentiable instead. That
costs a fourth matmul.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from lit_chunkce._compat.operators import is_fake
from lit_chunkce.ops import operator
from lit_chunkce.ops.engine.arguments import Inputs, Outputs, Settings
from lit_chunkce.ops.engine.plan import make_plan
from lit_chunkce.ops.engine.run import run_forward
from lit_chunkce.ops.objectives.per_token import TokenFunction

_PASSED: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the code of objectives that were seen to treat each token alone


class _PassWithFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: TokenFunction, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, settings = Inputs(*arguments[: len(Inputs._fields)]), Settings(*arguments[len(Inputs._fields) :])
        with operator.no_autocast(inputs.hidden.device):
            outputs = tuple(run_forward(inputs, settings, function))
        operator.save_for_backward(ctx, arguments, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return None, *operator.differentiate(ctx, *grads)


def run_token_loss(inputs: Inputs, settings: Settings, function: TokenFunction) -> Outputs:
    """The pass's outputs, with the function's loss as ``loss``."""
    transformed = not torch.compiler.is_compiling() and any(
        tensor is not None and torch.func.debug_unwrap(tensor) is not tensor
        for tensor in (*inputs, *function.per_token)
    )
    has_values = not (torch.compiler.is_compiling() or inputs.hidden.is_meta or is_fake(inputs.hidden) or transformed)
    if has_values and make_plan(inputs, settings).gradients_in_forward:
        out = Outputs(*_PassWithFunction.apply(function, *inputs, *settings))  # type: ignore[no-untyped-call]
        logprobs, carrier = -out.nll, out.loss
    else:
        counted = weights = inputs.token_weights
        if weights is not None:  # they choose the tokens here, and are applied below. A wrong one stays wrong.
            wrong = ~weights.isfinite() | (weights < 0) if settings.reduction == "mean" else ~weights.isfinite()
            counted = (weights != 0).float().masked_fill(wrong, torch.nan)
        plain = settings._replace(has_objective=False, reduction="none")
        out = Outputs(*operator.FORWARD[settings.static_shapes](*inputs._replace(token_weights=counted), *plain))
        logprobs, carrier = -out.loss, None

    of_head = [logprobs, out.entropy] if settings.differentiable_entropy else [logprobs]
    # What ignored tokens hold must reach neither the loss nor a gradient.
    per_token = [t.where(out.mask.view(-1, *[1] * (t.ndim - 1)), t.new_zeros(())) for t in function.per_token]
    mixes = _check(function, of_head, per_token, out.mask, settings.static_shapes) if has_values else None
    losses = function([tensor.clone() for tensor in of_head], per_token).to(logprobs.dtype)
    if settings.static_shapes:  # NaN marks a bad label, and the objective may hide it
        losses = losses.masked_fill(logprobs.isnan(), torch.nan)
    if function.z_loss:
        losses = losses + function.z_loss * out.logsumexp.square()
    loss, total_weight = reduce_losses(losses, out.mask, inputs.token_weights, settings.reduction)
    if carrier is not None:
        loss = loss + carrier
    if mixes is not None:  # an error would have to wait for the device
        loss = loss * torch.where(mixes, torch.nan, 1.0)
    return out._replace(loss=loss, total_weight=total_weight)


def reduce_losses(losses: Tensor, mask: Tensor, token_weights: Tensor | None, reduction: str) -> tuple[Tensor, Tensor]:
    """Flat per-token losses, weighted and reduced as the pass would; and what a mean divides by."""
    weights = mask.to(losses.dtype)
    if token_weights is not None:
        weights = token_weights.reshape(-1).to(losses.dtype).where(mask, 0)
    losses, total = losses.where(mask, 0) * weights, weights.sum()
    if reduction == "mean":
        return losses.sum() * total.reciprocal().masked_fill(total == 0, 0), total
    return losses.sum() if reduction == "sum" else losses, total


def _check(
    function: TokenFunction, of_head: list[Tensor], per_token: list[Tensor], mask: Tensor, static_shapes: bool
) -> Tensor | None:
    """Refuse a function that mixes tokens or hides a gradient. If that may not wait, return whether it mixes."""
    of_head, per_token = [t.detach() for t in of_head], [t.detach() for t in per_token]
    if function([t.clone() for t in of_head], [t.clone() for t in per_token]).requires_grad:
        raise ValueError(
            "objective uses a tensor that needs a gradient and is not among its arguments. Pass it as a per-token "
            "tensor, expanded to the labels' shape, or detach it."
        )
    tokens = mask.shape[0]
    if tokens < 2:
        return None

    # Whatever a function takes from other tokens, in its value or its derivative, changes with their company.
    upstream = torch.linspace(1, 2, tokens, dtype=of_head[0].dtype, device=mask.device)
    together, differences = function.derivatives(of_head, per_token, upstream), []
    counted = mask.view(torch.uint8)
    first, last = counted.argmax(0, keepdim=True), tokens - 1 - counted.flip(0).argmax(0, keepdim=True)
    for part in (first, last, slice(1, None, 2)):
        apart = function.derivatives([t[part] for t in of_head], [t[part] for t in per_token], upstream[part])
        differences += [_differ(one[part], other, mask[part]) for one, other in zip(together, apart, strict=True)]
    # Those are samples. This is the proof: the pass's gradient must be that of the loss which is returned.
    if function.applied is not None:
        shares, *slopes = function.applied
        _, *wanted = function.derivatives(of_head, per_token, shares)
        unit = shares.abs().amax().clamp(min=1e-30)
        differences += [_differ(one / unit, other / unit, mask) for one, other in zip(wanted, slopes, strict=True)]
    mixes = torch.stack(differences).any()

    code = getattr(function.objective, "__code__", None) or type(function.objective)
    if not _may_wait(mask.device, static_shapes, code):
        return mixes
    if mixes:
        raise ValueError(
            "objective mixes tokens, or is random: a token's loss changed with the tokens beside it. It must work "
            "element by element. Compute means and sums over tokens beforehand and pass them as per-token tensors, or "
            "use token_logprobs."
        )
    _PASSED.add(code)
    return None


def _may_wait(device: torch.device, static_shapes: bool, code: object) -> bool:
    """An accelerator is waited for at an objective's first call only."""
    return device.type == "cpu" or not (static_shapes or code in _PASSED)


def _differ(one: Tensor, other: Tensor, mask: Tensor) -> Tensor:
    """Whether they differ by more than rounding, at a token that counts."""
    tolerance = max(1e-4, 4 * torch.finfo(one.dtype).eps)
    size = one.abs().nan_to_num(0, 0).where(mask, 0)
    allowed = tolerance * (size + size.sum() / mask.sum().clamp(min=1)) + 1e-6
    same = ((one - other).abs() <= allowed) | (one == other) | (one.isnan() & other.isnan())
    return (mask & ~same).any()
