"""Run one pass over an expression for the logits.

1. If the expression holds a call of a head module, that module is called now, once. Its forward is the pass, and its
   output the loss. So sharding hooks gather its weight and reduce its gradient as they do in any other call.
2. Inside, the call is opened: replaced by the matmuls that the head's own forward would do.
3. If the whole folds into a ``Head``, the fast pass takes it. Anything else is recomputed a chunk at a time.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import (
    FORWARD_HOOKS,
    forward_hooks,
    has_values,
    is_checkpoint_wrapper,
    is_fsdp_unit,
    version_of,
)
from lit_chunkce._untraced import untraced
from lit_chunkce.head.capture.expression import (
    Expression,
    HeadCall,
    Opaque,
    Product,
    check_unchanged,
    grid,
    sources,
    substitute,
    with_options,
)
from lit_chunkce.head.capture.fold import fold, rescales
from lit_chunkce.head.capture.products import is_plain_weight
from lit_chunkce.head.errors import unsupported
from lit_chunkce.head.probe import probe, record
from lit_chunkce.head.recompute import score_by_recomputing
from lit_chunkce.model.copy import copy_module
from lit_chunkce.model.override import overriding, plain_type
from lit_chunkce.model.random_state import (
    capture_random_state,
    drawing_device,
    keeping_random_state,
    restore_random_state,
)
from lit_chunkce.model.wrappers import unwrap
from lit_chunkce.ops.request import Request, Result, Targets
from lit_chunkce.ops.score import score
from lit_chunkce.ops.sharding import is_dtensor

_DIFFERENTIABLE = ("value", "entropy", "logsumexp")


class HeadRun(NamedTuple):
    result: Result
    kind: str  # "fast" or "recomputed"
    captured: Expression | None = None  # in the mode "capture": the final logits, with no call left in them


def run_head(
    name: str,
    logits: Expression,
    targets: Targets,
    request: Request,
    teacher: Expression | None = None,
    copy: bool = False,
) -> HeadRun:
    """``targets`` line up with the logits' tokens. With ``copy``, a capture keeps weights that FSDP will free."""
    check_unchanged(logits)
    if rescales(logits) and (request.options.softcap is not None or request.options.logit_scale != 1):
        raise unsupported(name, "it scales or caps its logits itself, so give neither logit_scale nor softcap.")
    if teacher is not None and grid(teacher) != grid(logits):
        raise ValueError(
            f"{name} has hidden states for {tuple(grid(logits))} tokens, and its teacher for {tuple(grid(teacher))}."
        )
    call = next((source for source in sources(logits) if isinstance(source, HeadCall)), None)
    if call is None:
        return _score(name, logits, targets, request, teacher, copy)

    head, core = call.module, unwrap(call.module)
    if call.state.has_changed():
        raise unsupported(name, "it changes its head between calling it and taking the loss. Take the loss first.")
    if any(map(is_checkpoint_wrapper, head.modules())):
        raise unsupported(name, "its head is wrapped for activation checkpointing, which chunking replaces. Unwrap it.")
    own_forward, runs = core.forward, []

    def forward(hidden: Tensor) -> Tensor:
        opened = _open(name, core, own_forward, hidden, call)
        whole = substitute(logits, lambda source: opened if source is call else source)
        run = _score(name, whole, targets, request, teacher, copy)
        runs.append((run, is_dtensor(hidden)))
        packed = _pack(run.result)
        return _replicate(packed, hidden) if is_dtensor(hidden) else packed

    with (
        call.autocast(),
        overriding(head, **{FORWARD_HOOKS: _only_looking(name, head)}),
        overriding(
            core,
            forward=functools.partial(_call_untraced, forward),
            **{FORWARD_HOOKS: None if head is core else _only_looking(name, core)},
        ),
    ):
        output = plain_type(head).__call__(head, call.hidden)
    call.state.accept()
    if len(runs) != 1:
        raise unsupported(name, "calling its head does not run the head's forward once. Name a later layer with head=.")
    run, replicated = runs[0]
    return run._replace(result=_unpack(_first_copy(output) if replicated else output, run.result))


@untraced
def _call_untraced(function: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """A head that was compiled on its own turns the compiler on again."""
    return function(hidden)


def _open(name: str, core: Any, forward: Callable[..., Any], hidden: Tensor, call: HeadCall) -> Expression:
    if getattr(forward, "__func__", None) is nn.Linear.forward:
        weight = core.weight  # read once: a parametrization computes it at each read
        if weight.ndim != 2 or is_plain_weight(weight):
            return Product(hidden, call.vocab, call.autocast_dtype, weight, core.bias)
    if is_dtensor(hidden) or any(map(is_dtensor, core.parameters())):
        if (recorded := record(name, forward, hidden, call.vocab)) is None:
            raise unsupported(name, "a head that is sharded during its forward must be a plain linear layer.")
        return recorded
    if any(is_fsdp_unit(part) for part in core.modules() if part is not core):
        raise unsupported(name, "parts of its head are FSDP units, which would gather once a chunk. Wrap it whole.")
    if any(
        _comes_from("deepspeed", hook)
        for part in core.modules()
        if part is not core
        for hook in forward_hooks(part).values()
    ):
        raise unsupported(
            name,
            "ZeRO-3 gathers the parts of its head one by one. Before deepspeed.initialize, call "
            "deepspeed.utils.set_z3_leaf_modules(model, [type(head)]), so that it is gathered whole.",
        )
    verdict = probe(name, core, hidden, call.vocab)
    if verdict.recordable:
        # Logits that are read twice must have the same dropout both times.
        device = drawing_device(hidden)
        with keeping_random_state(device) if call.rewind else contextlib.nullcontext():
            if call.rewind:
                restore_random_state(call.rewind[0], device)
            else:
                call.rewind.append(capture_random_state(device))
            recorded = record(name, forward, hidden, call.vocab)
        if recorded is not None:
            return recorded
    if verdict.changes_itself:
        raise unsupported(
            name, "its head updates its buffers at each call, and would for each chunk. Put it in eval mode."
        )
    # Backward runs the head again, and must find it as it is now.
    return Opaque(hidden, call.vocab, call.autocast_dtype, copy_module(core), hidden.ndim, verdict.row_multiple)


def _score(
    name: str, logits: Expression, targets: Targets, request: Request, teacher: Expression | None, copy: bool
) -> HeadRun:
    parts = sources(logits)
    products = [part for part in parts if isinstance(part, Product)]
    if any(part.weight.ndim != 2 or (is_dtensor(part.weight) and not is_dtensor(part.hidden)) for part in products):
        raise unsupported(
            name,
            "its weight is still sharded when the loss is computed. With FSDP, make the head a unit of its own, "
            "group it with a tied embedding, or leave it in the unit whose forward computes the loss.",
        )
    device = parts[0].hidden.device
    if request.mode == "capture":
        if copy and len(products) < len(parts):
            raise unsupported(name, "under FSDP a teacher's head must be a linear layer, with or without LoRA.")
        nothing = torch.zeros((), device=device)
        logits = substitute(logits, _with_own_weights) if copy else logits
        return HeadRun(Result(nothing, nothing), "fast", with_options(logits, request.options))

    # The head may be on another device than the batch, and options do not move with a model.
    targets = Targets(*(_to(device, field) for field in targets))
    if isinstance(weights := request.options.class_weights, Tensor) and weights.device != device:
        request = replace(request, options=replace(request.options, class_weights=_to(device, weights)))
    head, taught = fold(logits), None if teacher is None else fold(teacher)
    if head is not None and (teacher is None or taught is not None):
        with max(parts, key=lambda part: part.hidden.shape[-1]).autocast():
            return HeadRun(score(head, targets, request, taught), "fast")
    if any(is_dtensor(part.hidden) for part in (*parts, *(sources(teacher) if teacher else ()))):
        raise unsupported(name, "with a sharded vocabulary, a head and its teacher's must be plain linear layers.")
    return HeadRun(score_by_recomputing(logits, targets._replace(known=None), request, teacher), "recomputed")


def _to(device: torch.device, value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_to(device, item) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def _with_own_weights(source: Product) -> Product:
    bias = None if source.bias is None else source.bias.detach().clone()
    return replace(source, weight=source.weight.detach().clone(), bias=bias)


def _only_looking(name: str, module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The module's forward hooks. One that means to change the logits would change the loss instead, and is refused."""

    def guarded(hook: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            output = arguments[-1]
            version, returned = version_of(output), hook(*arguments)
            if version != version_of(output) or not (returned is None or _is_alias(returned, output)):
                raise unsupported(name, "a hook on its head changes the head's output. Do that in the model's forward.")
            return returned

        return call

    # PyTorch's sharding may cast and redistribute the output.
    return OrderedDict(
        (key, hook if _comes_from("torch.distributed", hook) else guarded(hook))
        for key, hook in forward_hooks(module).items()
    )


def _comes_from(package: str, hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(package)


def _is_alias(returned: Any, output: Tensor) -> bool:
    """DeepSpeed's hooks return the same values through a node of their own, to learn when backward gets there."""
    if returned is output:
        return True
    comparable = type(returned) is type(output) is Tensor and has_values(output)
    return comparable and returned.is_set_to(output) and returned.requires_grad == output.requires_grad


def _pack(result: Result) -> Tensor:
    """All that has a gradient, as the one tensor that hooks expect from a head."""
    parts = [part for name in _DIFFERENTIABLE if (part := getattr(result, name)) is not None]
    packed: Tensor = parts[0] if len(parts) == 1 else torch.cat([part.flatten() for part in parts])
    if packed.is_inference():  # it has no version that would show a hook's change
        with torch.inference_mode(False):
            return packed.clone()
    return packed


def _unpack(packed: Tensor, like: Result) -> Result:
    parts = {name: part for name in _DIFFERENTIABLE if (part := getattr(like, name)) is not None}
    if len(parts) == 1:
        return like._replace(value=packed)
    pieces = zip(parts.items(), packed.split([part.numel() for part in parts.values()]), strict=True)
    return like._replace(**{name: piece.view(part.shape).clone() for (name, part), piece in pieces})


# A column-parallel head has an output hook that shards or gathers the last dimension. The loss gets through it as one
# copy for each rank. Every copy carries the whole gradient, so the copies' gradients are not added.


def _replicate(values: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    mesh = like.device_mesh
    copies = _Copies.apply(values, mesh.size())  # type: ignore[no-untyped-call]
    return DTensor.from_local(copies, mesh, [Replicate()], run_check=False)


def _first_copy(output: Any) -> Any:
    return _First.apply(output.to_local() if is_dtensor(output) else output)  # type: ignore[no-untyped-call]


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, count: int) -> Tensor:
        return values[..., None].expand(*values.shape, count).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override, unused-ignore]
        return gradient[..., 0], None


class _First(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor) -> Tensor:
        ctx.shape = copies.shape
        return copies[..., 0].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return gradient[..., None].expand(ctx.shape).contiguous()
