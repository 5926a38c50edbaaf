"""Run a token-wise function a chunk of tokens at a time, in forward and again in backward.

1. ``_Keep`` saves the inputs, and nothing else is saved. It does so before any work, because a checkpoint around the
   block stops its recomputation at the last saved tensor: the block's last part is then not run a third time.
2. ``_Chunks.forward`` writes each chunk's result into one output.
3. ``_Chunks.backward`` replays each chunk, and sums the parameters' gradients in float32.
   Each parameter gets one gradient, so DDP and FSDP reduce it once. It needs a chunk's graph but not its result, so
   the matmul that makes the result is left out.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from lit_chunkce._compat.capture import version_of
from lit_chunkce.backbone.last_layer import LastLayer
from lit_chunkce.model.random_state import capture_random_state
from lit_chunkce.model.replay import Replay
from lit_chunkce.model.wrappers import is_under_fsdp
from lit_chunkce.ops.device_profile import assumed_profile


@dataclass
class TokenWise:
    """A ``function`` of tensors that treats each token alone, with the parameters of ``owner``.

    With ``copy``, backward gets copies of the inputs. With ``overwrite`` too, it writes their gradients over them.
    That needs a checkpoint around the call, which makes the copies anew for each backward. A checkpoint does not notice
    a write to what it recomputes, hence ``checks_inputs``. ``last`` is the layer that may make the output.
    """

    name: str
    function: Callable[..., Tensor]
    owner: nn.Module
    copy: bool = False
    overwrite: bool = False
    checks_inputs: bool = False
    last: nn.Linear | None = None
    is_compiled: bool = False


def trainable_tensors(module: nn.Module) -> list[Tensor]:
    """Its trainable parameters, or the views of a flat parameter that FSDP1 sets in their place."""
    found: dict[int, Tensor] = {}
    for part in module.modules():
        held: dict[str, Tensor] = dict(part.named_parameters(recurse=False))
        if is_under_fsdp(part):
            held |= {name: x for name, x in vars(part).items() if isinstance(x, Tensor) and x.grad_fn is not None}
        found |= {id(held[name]): held[name] for name in sorted(held) if held[name].requires_grad}
    return list(found.values())


def token_shape(hidden: Tensor) -> torch.Size:
    """The leading dimensions that count tokens: [batch, sequence], or the rows of a matrix."""
    return hidden.shape[: min(hidden.ndim - 1, 2)]


def as_one_row(hidden: Tensor) -> Tensor:
    """[batch, sequence, ...] as [1, batch × sequence, ...]. A matrix stays as it is."""
    return hidden if hidden.ndim == 2 else hidden.flatten(0, 1)[None]


def in_chunks(part: TokenWise, inputs: Sequence[Tensor], chunk_size: int) -> Tensor:
    """``part.function(*inputs)``, with the activations of ``chunk_size`` tokens alive at a time."""
    tensors = (*map(as_one_row, inputs), *trainable_tensors(part.owner))
    count = len(inputs)
    saved = (*(x.clone() if part.copy else x for x in tensors[:count]), *tensors[count:])
    kept = _Keep.apply(*saved)  # type: ignore[no-untyped-call]
    del saved
    output: Tensor = _Chunks.apply(part, chunk_size, inputs[0].shape, count, kept, *tensors)  # type: ignore[no-untyped-call]
    return output


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, part: TokenWise, size: int, shape: torch.Size, count: int, kept: Tensor, *tensors: Tensor
    ) -> Tensor:
        inputs, leading = tensors[:count], shape[: min(len(shape) - 1, 2)]
        ctx.part, ctx.size, ctx.count, ctx.parameters = part, size, count, _identities(tensors[count:])
        ctx.kept, ctx.replay, ctx.used = kept.grad_fn, Replay(part.owner, inputs[0]), lambda: None
        ctx.versions = _versions(inputs)

        def refuse(_: object) -> NoReturn:
            raise RuntimeError(
                f"The loss uses a value from inside {part.name}, which a hook or an attribute kept. chunk_backbone "
                "runs that part in chunks, so the value covers one chunk. Take it from the part's input or output."
            )

        output, dim, ctx.last = None, len(leading) - 1, LastLayer(part.last)
        # With gradients on, a value that escapes from a chunk fails in backward instead of counting as a constant.
        with ctx.replay.first_pass(), ctx.last.watched():
            for start, length in chunk_ranges(leading.numel(), size):
                with torch.enable_grad(), saved_tensors_hooks(lambda _: None, refuse):
                    result = part.function(*_chunk(inputs, dim, start, length, ctx.needs_input_grad[5:]))
                ctx.last.note(result)
                if output is None:
                    output = result.new_empty((*leading, *result.shape[dim + 1 :]))
                as_one_row(output).narrow(dim, start, length).copy_(result)
        assert output is not None
        ctx.draws = _torch_streams(ctx.replay.device) if part.is_compiled else None
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        part, inputs = ctx.part, ctx.kept.saved_tensors[: ctx.count]
        needed = ctx.needs_input_grad[5:]
        if part.checks_inputs and any(map(operator.gt, _versions(inputs), ctx.versions)):
            raise RuntimeError(
                f"The input of {part.name} was modified by an inplace operation, and chunk_backbone has to run that "
                "part again. Write x = x + y in place of x += y."
            )
        if part.overwrite:
            if ctx.used() is inputs[0].untyped_storage():
                raise RuntimeError(f"{part.name} cannot run backward twice under saved-tensor hooks inside its block.")
            ctx.used = weakref.ref(inputs[0].untyped_storage())
        else:  # the gradient goes over a copy, and under a checkpoint that frees the input
            inputs = [x.clone() if is_needed else x for x, is_needed in zip(inputs, needed, strict=False)]
        outside = _autocast_now(inputs[0])
        with ctx.replay.again(), ctx.last.left_out():
            parameters = trainable_tensors(part.owner)
            if _identities(parameters) != ctx.parameters:
                raise RuntimeError(
                    f"The trainable parameters of {part.name} changed between forward and backward, and "
                    "chunk_backbone has to run it again. Swap weights after backward."
                )
            totals = _gradients(part, ctx.size, inputs, parameters, needed, as_one_row(gradient), outside)
            has_gradients = any(total is not None for total in totals)
            if has_gradients and ctx.draws is not None and ctx.draws != _torch_streams(ctx.replay.device):
                raise RuntimeError(
                    f"{part.name} drew other random numbers in backward, as it does when only one of its passes is "
                    "compiled. Raise torch._dynamo.config.recompile_limit, or do not compile this model."
                )
        return (None,) * 5 + tuple(totals)  # autograd rounds each to its parameter's dtype


def _gradients(
    part: TokenWise,
    size: int,
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor],
    needed: Sequence[bool],
    gradient: Tensor,
    outside: torch.autocast,
) -> list[Tensor | None]:
    """Those of the inputs, written over them, then those of the parameters.

    Derivatives run under the autocast ``outside`` the replay.
    """
    count, dim = len(inputs), min(gradient.ndim, 3) - 2
    wanted = [index for index, is_needed in enumerate(needed) if is_needed]
    totals: list[Tensor | None] = [None] * len(needed)
    for start, length in chunk_ranges(gradient.shape[dim], size):
        with torch.enable_grad():
            sources = (*_chunk(inputs, dim, start, length, needed), *parameters)
            result = part.function(*sources[:count])
        if not result.requires_grad:  # frozen, behind an adapter that is switched off
            break
        with outside:
            found = torch.autograd.grad(
                result, [sources[index] for index in wanted], gradient.narrow(dim, start, length), allow_unused=True
            )
        for index, piece in zip(wanted, found, strict=True):
            if piece is None:
                continue
            total = totals[index]
            if index < count:
                if total is None:
                    total = inputs[index].detach()
                total.narrow(dim, start, length).copy_(piece)
            elif total is None:
                total = piece.to(torch.promote_types(piece.dtype, torch.float32), copy=True)
            else:
                total.add_(piece)
            totals[index] = total
        del result, found, piece
    return totals


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [version_of(tensor) or 0 for tensor in tensors]


def _torch_streams(device: torch.device) -> list[bytes]:
    return [state.numpy().tobytes() for state in capture_random_state(device).values() if isinstance(state, Tensor)]


def _autocast_now(like: Tensor) -> torch.autocast:
    kind = like.device.type if torch.amp.is_autocast_available(like.device.type) else "cpu"
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))


def _identities(parameters: Sequence[Tensor]) -> list[int | None]:
    return [id(tensor) if tensor.grad_fn is None else None for tensor in parameters]  # FSDP1 makes its views anew


def chunk_ranges(tokens: int, size: int) -> Iterator[tuple[int, int]]:
    """(start, length) of each chunk."""
    ranges = ((start, min(size, tokens - start)) for start in range(0, tokens, size))
    return itertools.islice(ranges, profile.most_chunks) if (profile := assumed_profile()) else ranges


def _chunk(inputs: Sequence[Tensor], dim: int, start: int, length: int, needed: Sequence[bool]) -> list[Tensor]:
    pieces = (whole.detach().narrow(dim, start, length) for whole in inputs)
    # A view of the leaf, since the hooks of torch's ModuleTracker cannot take a leaf under autograd.grad.
    return [piece.requires_grad_(need).view_as(piece) for piece, need in zip(pieces, needed, strict=False)]
