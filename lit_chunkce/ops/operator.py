"""The pass as a ``torch.library`` operator: one node for autograd, and one compiled graph for any mask."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from lit_chunkce.ops.engine import run as engine
from lit_chunkce.ops.engine.arguments import Inputs, Outputs, Settings

_SCHEMA_TYPES = {torch.dtype: "ScalarType", str: "str", int: "SymInt", bool: "bool", float: "float"}
_ARGUMENTS = ", ".join(
    [f"Tensor{'' if kind is Tensor else '?'} {name}" for name, kind in Inputs.__annotations__.items()]
    + [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Settings.__annotations__.items()]
)
_INPUT_COUNT = len(Inputs._fields)
_ARGUMENT_COUNT = _INPUT_COUNT + len(Settings._fields)
_SLICE_ELEMENTS = 2**16


def run_pass(inputs: Inputs, settings: Settings) -> Outputs:
    return Outputs(*_forward(*inputs, *settings))


def _split(arguments: tuple[Any, ...]) -> tuple[Inputs, Settings]:
    return Inputs(*arguments[:_INPUT_COUNT]), Settings(*arguments[_INPUT_COUNT:_ARGUMENT_COUNT])


def _no_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):  # type: ignore[attr-defined, unused-ignore]
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


@torch.library.custom_op(
    "lit_chunkce::forward",
    mutates_args=(),
    schema=f"({_ARGUMENTS}) -> ({', '.join(['Tensor'] * len(Outputs._fields))})",
)
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    with _no_autocast(arguments[0].device):
        return tuple(engine.run_forward(*_split(arguments)))


@torch.library.custom_op(
    "lit_chunkce::backward",
    mutates_args=(),
    schema=f"({_ARGUMENTS}, Tensor table, Tensor on_loss, Tensor? on_entropy) -> (Tensor, Tensor, Tensor)",
)
def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    with _no_autocast(arguments[0].device):
        return engine.run_backward(*_split(arguments), *arguments[_ARGUMENT_COUNT:])


@_forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(engine.output_shapes(*_split(arguments)))


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, settings = _split(arguments)
    table, hidden = arguments[_ARGUMENT_COUNT], inputs.hidden
    shapes = [hidden.new_empty((inputs.labels.numel(), hidden.shape[-1]) if settings.hidden_grad else 0)]
    for source, wanted in ((inputs.weight, settings.weight_grad), (inputs.bias, settings.bias_grad)):
        shapes.append(table.new_empty(0) if source is None else source.new_empty(source.shape if wanted else 0))
    return tuple(shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.settings = _split(inputs)
    outputs = Outputs(*output)
    ctx.mark_non_differentiable(*outputs[2 if ctx.settings.entropy_grad else 1 :])
    ctx.set_materialize_grads(False)
    ctx.recompute = outputs.table.ndim == 2
    ctx.loss_shape = outputs.loss.shape
    ctx.sources = [None if source is None else (source.shape, source.dtype) for source in tensors[:3]]
    ctx.save_for_backward(*((*tensors, outputs.table) if ctx.recompute else (*outputs[-3:], outputs.mask)))


def _differentiate(ctx: Any, loss_grad: Tensor | None, entropy_grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "The chunked loss has no double backward, so it cannot run under create_graph=True. "
            "Use plain logits for second derivatives."
        )
    settings, saved = ctx.settings, ctx.saved_tensors
    wanted = (settings.hidden_grad, settings.weight_grad, settings.bias_grad)
    if loss_grad is None:
        loss_grad = saved[-1 if ctx.recompute else 0].new_zeros(ctx.loss_shape)
    if ctx.recompute:
        grads = _backward(*saved[:-1], *settings, saved[-1], loss_grad, entropy_grad if settings.entropy_grad else None)
    else:
        factor = loss_grad
        if loss_grad.ndim:  # "none" with a frozen head. An ignored token's upstream value may be NaN.
            factor = loss_grad[:, None].where(saved[3][:, None], 0)
        grads = [
            _scaled(stored, factor, source[1]) if needed else None
            for stored, source, needed in zip(saved[:3], ctx.sources, wanted, strict=True)
        ]
    shaped = [
        grad.view(source[0]) if needed else None
        for grad, source, needed in zip(grads, ctx.sources, wanted, strict=True)
    ]
    return (*shaped, *[None] * (_ARGUMENT_COUNT - len(shaped)))


def _scaled(stored: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """stored · factor, rounded once, with no second float32 array of its size."""
    if type(stored) is not Tensor or type(factor) is not Tensor or torch.compiler.is_compiling():
        return (stored * factor).to(dtype)
    if stored.dtype == dtype and not torch._C._autograd._get_current_graph_task_keep_graph():
        # No later backward can read it. Only the CPU can look at the factor without waiting.
        return stored if stored.device.type == "cpu" and factor.ndim == 0 and factor == 1 else stored.mul_(factor)
    out = torch.empty_like(stored, dtype=dtype)
    if stored.dtype == dtype or stored.device.type != "cpu":
        return torch.mul(stored, factor, out=out)
    # The CPU makes a temporary for an operation that changes dtype.
    step = max(1, _SLICE_ELEMENTS // max(1, stored[:1].numel()))
    for start in range(0, stored.shape[0], step):
        rows = slice(start, start + step)
        out[rows] = stored[rows] * (factor[rows] if factor.ndim else factor)
    return out


_forward.register_autograd(_differentiate, setup_context=_save)
