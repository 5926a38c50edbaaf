"""The pass as ``torch.library`` operators: one node for autograd, and one compiled graph for any mask.

``forward`` runs the pass. What backward does follows from the plan:

- it scales the gradients that forward stored;
- or it does that, and ``weight_grad`` runs the one matmul that waited;
- or ``backward`` makes the second pass.

Each operator has a twin for static shapes. Only the twins never wait for the device, and may enter a CUDA graph.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from lit_chunkce._compat.operators import graph_is_kept, is_fake
from lit_chunkce.ops.engine import estimate
from lit_chunkce.ops.engine import run as engine
from lit_chunkce.ops.engine.arguments import DIFFERENTIABLE, Inputs, Outputs, Settings, Upstream
from lit_chunkce.ops.engine.gradients import deferred_weight_grad

_SCHEMA_TYPES = {torch.dtype: "ScalarType", str: "str", int: "SymInt", bool: "bool", float: "float"}
_ARGUMENTS = ", ".join(
    [f"Tensor{'' if kind is Tensor else '?'} {name}" for name, kind in Inputs.__annotations__.items()]
    + [f"{_SCHEMA_TYPES.get(kind, 'bool[]')} {name}" for name, kind in Settings.__annotations__.items()]
)
_INPUT_COUNT = len(Inputs._fields)
_ARGUMENT_COUNT = _INPUT_COUNT + len(Settings._fields)
_FOR_BACKWARD = Outputs._fields.index("visited")
_SLICE_ELEMENTS = 2**16


def _split(arguments: tuple[Any, ...]) -> tuple[Inputs, Settings]:
    return Inputs(*arguments[:_INPUT_COUNT]), Settings(*arguments[_INPUT_COUNT:_ARGUMENT_COUNT])


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    available = torch.amp.is_autocast_available(device.type)  # type: ignore[attr-defined, unused-ignore]
    if available and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _count(visited: Tensor, tokens: int) -> int:
    """How many tokens the pass visited, or may have."""
    return tokens if visited.ndim or visited.is_meta or is_fake(visited) else int(visited)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    with no_autocast(arguments[0].device):
        return tuple(engine.run_forward(*_split(arguments)))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    (inputs, settings), (visited, row_sums, *upstream) = _split(arguments), arguments[_ARGUMENT_COUNT:]
    with no_autocast(row_sums.device):
        count = _count(visited, inputs.labels.numel())
        return tuple(engine.run_backward(inputs, settings, count, row_sums, Upstream(*upstream)))


def _weight_grad(visited: Tensor, logit_grad: Tensor, hidden: Tensor, upstream: Tensor, rows: int, size: int) -> Tensor:
    count = _count(visited, hidden.shape[0])
    with no_autocast(hidden.device):
        return deferred_weight_grad(logit_grad[:count], hidden[:count], upstream, rows, size)


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    outputs = estimate.output_shapes(*_split(arguments))
    if arguments[0].is_meta:  # a tensor on the CPU would be read
        outputs = outputs._replace(visited=outputs.visited.to("meta"))
    return tuple(outputs)


def _forward_flops(*arguments: Any, out_val: tuple[Tensor, ...]) -> int:
    inputs, settings = _split(arguments)
    tokens = _count(out_val[_FOR_BACKWARD], inputs.labels.numel())
    return estimate.matmul_flops(inputs, settings, tokens, second_pass=False)


def _backward_flops(*arguments: Any, out_val: object) -> int:
    inputs, settings = _split(arguments)
    tokens = _count(arguments[_ARGUMENT_COUNT], inputs.labels.numel())
    return estimate.matmul_flops(inputs, settings, tokens, second_pass=True)


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], flops: Any) -> dict[bool, Any]:
    """The operator and its twin, by ``static_shapes``."""
    operators = {}
    for static, own_name in ((False, name), (True, f"{name}_static")):
        tags = () if static else (torch.Tag.cudagraph_unsafe,)
        operator = torch.library.custom_op(f"lit_chunkce::{own_name}", run, mutates_args=(), schema=schema, tags=tags)
        operator.register_fake(fake)
        register_flop_formula(getattr(torch.ops.lit_chunkce, own_name), get_raw=True)(flops)
        operators[static] = operator
    return operators


FORWARD = _define(
    "forward", f"({_ARGUMENTS}) -> ({', '.join(['Tensor'] * len(Outputs._fields))})", _forward, _forward_shapes,
    _forward_flops,
)  # fmt: skip
_BACKWARD = _define(
    "backward",
    f"({_ARGUMENTS}, Tensor visited, Tensor row_sums, Tensor loss_grad, Tensor? entropy_grad, Tensor? logsumexp_grad)"
    f" -> ({', '.join(['Tensor'] * DIFFERENTIABLE)})",
    _backward,
    lambda *arguments: tuple(estimate.backward_shapes(*_split(arguments), arguments[_ARGUMENT_COUNT + 1])),
    _backward_flops,
)
_WEIGHT_GRAD = _define(
    "weight_grad",
    "(Tensor visited, Tensor logit_grad, Tensor hidden, Tensor upstream, SymInt rows, SymInt size) -> Tensor",
    _weight_grad,
    lambda visited, logit_grad, hidden, upstream, rows, size: logit_grad.new_empty(rows, hidden.shape[1]),
    lambda visited, _, hidden, upstream, rows, size, out_val: 2 * _count(visited, len(hidden)) * size * hidden.shape[1],
)


def scratch_bytes(operator: Any, arguments: tuple[Any, ...]) -> int:
    """The bytes that one call of a ``torch.ops.lit_chunkce`` overload holds beside its arguments and its results."""
    name = operator.name().removeprefix("lit_chunkce::")
    if name.startswith("weight_grad"):
        return int(arguments[2].numel() * arguments[1].dtype.itemsize)
    return estimate.working_bytes(*_split(arguments), second_pass=name.startswith("backward"))


def refuse_transforms(inputs: Inputs) -> None:
    """The operator has only a backward formula. Under forward-mode AD its derivative would silently be 0."""
    for tensor in inputs[:DIFFERENTIABLE]:
        if tensor is None:
            continue
        transformed = torch.func.debug_unwrap(tensor, recurse=False) is not tensor
        if (transformed and tensor.requires_grad) or _has_tangent(tensor):
            raise RuntimeError(
                "The chunked loss has no forward-mode derivative, and cannot run under torch.func's grad, vjp, jvp, "
                "jacrev or jacfwd. Use loss.backward() or torch.autograd.grad, or use plain logits."
            )


def _has_tangent(tensor: Tensor) -> bool:
    try:
        return forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:  # a tensor of vmap cannot be asked. Its rule asks about each slice.
        return False


def _vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
    """One call for each slice. A tensor of vmap hides whether it needs a gradient, so that is asked again here."""
    results, settings = [], _split(arguments)[1]
    for index in range(info.batch_size):
        tensors = zip(arguments[:_INPUT_COUNT], in_dims, strict=False)
        inputs = Inputs(*(tensor if dim is None else tensor.select(dim, index) for tensor, dim in tensors))
        refuse_transforms(inputs)
        results.append(FORWARD[settings.static_shapes](*inputs, *settings._replace(needs_grad=needs_grad(inputs))))
    stacked = [torch.stack(parts) for parts in zip(*(result[:_FOR_BACKWARD] for result in results), strict=True)]
    unused = [stacked[0].new_empty(0) for _ in Outputs._fields[_FOR_BACKWARD:]]
    return (*stacked, *unused), (*[0] * len(stacked), *[None] * len(unused))


def needs_grad(inputs: Inputs) -> list[bool]:
    enabled = torch.is_grad_enabled()
    return [enabled and tensor is not None and tensor.requires_grad for tensor in inputs[:DIFFERENTIABLE]]


def save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (tensors, settings), outputs = _split(inputs), Outputs(*output)
    ctx.settings, ctx.second_pass, ctx.loss_shape = settings, outputs.row_sums.ndim == 2, outputs.loss.shape
    ctx.sources = [None if source is None else (source.shape, source.dtype) for source in tensors[:DIFFERENTIABLE]]
    wanted = (settings.differentiable_entropy, settings.differentiable_logsumexp, settings.top_k > 0)
    constant = [out for out, needed in zip(outputs[1:4], wanted, strict=True) if not (needed and ctx.second_pass)]
    ctx.mark_non_differentiable(*constant, *outputs[4:])
    ctx.set_materialize_grads(False)
    if ctx.second_pass:
        ctx.save_for_backward(outputs.visited, outputs.row_sums, outputs.top_indices, *tensors)
    else:
        ctx.save_for_backward(outputs.visited, outputs.mask, *outputs[-DIFFERENTIABLE - 2 :])


def differentiate(ctx: Any, loss_grad: Tensor | None, *other_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "The chunked loss has no double backward, so it cannot run under create_graph=True. "
            "Use plain logits for second derivatives."
        )
    grads = (_second_pass if ctx.second_pass else _from_stored)(ctx, loss_grad, other_grads)
    shaped = [
        grad.view(source[0]) if needed and grad is not None else None
        for grad, source, needed in zip(grads, ctx.sources, ctx.settings.needs_grad, strict=True)
    ]
    return (*shaped, *[None] * (_ARGUMENT_COUNT - DIFFERENTIABLE))


def _second_pass(ctx: Any, loss_grad: Tensor | None, other_grads: tuple[Tensor | None, ...]) -> Any:
    visited, row_sums, top_indices, *tensors = ctx.saved_tensors
    inputs, settings, (entropy_grad, logsumexp_grad, top_grad) = Inputs(*tensors), ctx.settings, other_grads[:3]
    if settings.top_k and top_grad is not None:  # that of sparse targets, with minus the upstream gradient for q
        inputs, loss_grad = inputs._replace(indices=top_indices, probabilities=-top_grad), row_sums.new_ones(())
    if loss_grad is None:
        loss_grad = row_sums.new_zeros(ctx.loss_shape)
    return _BACKWARD[settings.static_shapes](
        *inputs, *settings._replace(top_k=0), visited, row_sums, loss_grad,
        entropy_grad if settings.differentiable_entropy else None,
        logsumexp_grad if settings.differentiable_logsumexp else None,
    )  # fmt: skip


def _from_stored(ctx: Any, loss_grad: Tensor | None, _: object) -> Any:
    if loss_grad is None:
        return [None] * DIFFERENTIABLE
    (visited, mask, logit_grad, scaled_hidden, *stored), settings, factor = ctx.saved_tensors, ctx.settings, loss_grad
    if loss_grad.ndim:  # "none" with a frozen head. An ignored token's upstream value may be NaN.
        factor = loss_grad[:, None].where(mask[:, None], 0)
    grads = [
        _scaled(grad, factor, source[1]) if needed else None
        for grad, source, needed in zip(stored, ctx.sources, settings.needs_grad, strict=True)
    ]
    if logit_grad.ndim == 2:
        sizes = ctx.sources[1][0][0], settings.shard_size
        grads[1] = _WEIGHT_GRAD[settings.static_shapes](visited, logit_grad, scaled_hidden, factor, *sizes)
    return grads


def _scaled(stored: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """stored · factor, rounded once, with no second float32 array of its size."""
    fake = is_fake(stored)
    if torch.compiler.is_compiling() or not (fake or type(stored) is type(factor) is Tensor):
        return (stored * factor).to(dtype)
    on_cpu = stored.device.type == "cpu" and not fake
    if stored.dtype == dtype and not graph_is_kept():
        # No later backward can read it. Only the CPU can look at the factor without waiting.
        return stored if on_cpu and factor.ndim == 0 and factor == 1 else stored.mul_(factor)
    out = torch.empty_like(stored, dtype=dtype)
    if stored.dtype == dtype or not on_cpu:
        return torch.mul(stored, factor, out=out)
    # The CPU makes a temporary for an operation that changes dtype.
    step = max(1, _SLICE_ELEMENTS // max(1, stored[:1].numel()))
    for start in range(0, stored.shape[0], step):
        rows = slice(start, start + step)
        out[rows] = stored[rows] * (factor[rows] if factor.ndim else factor)
    return out


for _operator in FORWARD.values():
    _operator.register_autograd(differentiate, setup_context=save_for_backward)
    _operator.register_vmap(_vmap)
