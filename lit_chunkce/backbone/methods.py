"""What ``chunk_backbone`` puts in place of a block's forward, and of a part's.

Both are objects on the module's instance, so the class and the state_dict stay as they are, and a copy or a pickle
points at itself. They sit inside the module's hooks, so FSDP gathers and reduces as often as it did before.
"""

import contextlib
import inspect
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from lit_chunkce._compat.capture import has_values
from lit_chunkce._compat.modules import has_gradient_hooks, scratch_copy
from lit_chunkce._untraced import untraced
from lit_chunkce.backbone.chunks import TokenWise, in_chunks, token_shape, trainable_tensors
from lit_chunkce.backbone.token_wise import Verdict, try_part
from lit_chunkce.head.errors import UnsupportedModelError
from lit_chunkce.head.find import is_fsdp_unit, is_under_fsdp
from lit_chunkce.ops.sharding import is_dtensor

_running = threading.local()


@contextlib.contextmanager
def _inside(what: str) -> Iterator[None]:
    """Notes that this thread is inside a "checkpoint" or a "chunk"."""
    before = getattr(_running, "inside", None)
    _running.inside = what
    try:
        yield
    finally:
        _running.inside = before


def smallest_chunk(device: torch.device) -> int:
    """Fewer tokens than this would leave the device's matmuls short of work."""
    return 128 if device.type == "cpu" else 2048


def offloading(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keeps what autograd saves in pinned host memory."""
    if device.type in ("cpu", "meta"):
        return contextlib.nullcontext()
    return save_on_cpu(pin_memory=True, device_type=device.type)


class Replacement:
    """Stands in for ``module.<method>``. ``name`` is its dotted name in the model."""

    def __init__(self, name: str, module: nn.Module, method: str) -> None:
        self.name, self.module, self.method = name, module, method
        self.previous: Callable[..., Any] | None = vars(module).get(method)
        vars(module)[method] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What it replaced. ``inspect.signature`` follows this."""
        return self.previous or getattr(type(self.module), self.method).__get__(self.module)

    def remove(self) -> None:
        del vars(self.module)[self.method]
        if self.previous is not None:
            vars(self.module)[self.method] = self.previous


def replacements(module: nn.Module) -> Iterator[Replacement]:
    """Those in ``module`` and below it. Of two on one method, the outer comes first."""
    for part in module.modules():
        for method, value in list(vars(part).items()):
            while isinstance(value, Replacement) and value.method == method:
                yield value
                value = value.previous


def plain_copy(module: nn.Module) -> nn.Module:
    """A scratch copy of ``module`` as it was before ``chunk_backbone``."""
    twin = scratch_copy(module)
    for part in twin.modules():
        for method, value in list(vars(part).items()):
            if isinstance(value, Replacement):
                while isinstance(value, Replacement):
                    value = value.previous
                del vars(part)[method]
                if value is not None:  # another library's patch
                    vars(part)[method] = value.__func__.__get__(part) if inspect.ismethod(value) else value
    return twin


class CheckpointedBlock(Replacement):
    """Saves only the block's input, and runs the block again in backward."""

    def __init__(self, name: str, module: nn.Module, offload: bool) -> None:
        super().__init__(name, module, "forward")
        self.offload = offload

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return self._checkpointed(args, kwargs)

    @untraced
    def _checkpointed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, values = self.__wrapped__, [*args, *kwargs.values()]
        place = next((index for index, value in enumerate(values) if isinstance(value, Tensor)), None)
        if place is None or _has_borrowed_weights(self.module):
            return forward(*args, **kwargs)
        if any(hasattr(value, "get_seq_length") for value in values):  # a second run would extend the cache again
            warnings.warn(
                "chunk_backbone cannot checkpoint a call that fills a key-value cache. Pass use_cache=False to train, "
                "or use torch.no_grad() to generate.",
                stacklevel=1,
            )
            return forward(*args, **kwargs)
        # Only the hidden states go through checkpoint's arguments: the masks and rotary tables are shared between
        # blocks, and offloading would copy them for each.
        hidden, values[place] = values[place], None
        count, names = len(args), list(kwargs)

        def run(hidden: Tensor) -> Any:
            given = [*values[:place], hidden, *values[place + 1 :]]
            with _inside("checkpoint"):
                return forward(*given[:count], **dict(zip(names, given[count:], strict=True)))

        with offloading(hidden.device) if self.offload else contextlib.nullcontext():
            return checkpoint(run, hidden, use_reentrant=False)


class ChunkedPart(Replacement):
    """Runs a part in chunks if a trial shows that it is token-wise, and whole otherwise."""

    def __init__(
        self, name: str, module: nn.Module, method: str, chunk_size: int | None, verdicts: dict[str, Verdict | None]
    ) -> None:
        super().__init__(name, module, method)
        self.chunk_size, self.verdicts = chunk_size, verdicts  # of all the model's parts
        self.judged: object = None  # what the part was made of at its trial
        verdicts[name] = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return self._chunked(args, kwargs)

    @untraced
    def _chunked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, inside = self.__wrapped__, getattr(_running, "inside", None)
        if inside == "chunk":  # a part of a part
            return forward(*args, **kwargs)
        verdict = self.judge(args, kwargs)
        if verdict.reason is not None:
            if all(other is not None and other.reason is not None for other in self.verdicts.values()):
                if not any(other and other.is_for_now for other in self.verdicts.values()):
                    raise nothing_to_chunk(self.verdicts)
                warnings.warn(
                    "chunk_backbone runs every part whole in this call. backbone_info says why.", stacklevel=1
                )
            return forward(*args, **kwargs)
        inputs = _tensors(args, kwargs)
        tokens = token_shape(inputs[0]).numel()
        # With 32 chunks, a feed-forward layer's activations take about as much room as its input. A chunk with fewer
        # tokens than the width would spend its time on reading the weights.
        width = inputs[0].shape[-1]
        size = self.chunk_size or max(min(math.ceil(tokens / 32), 8192), width, smallest_chunk(inputs[0].device))
        if tokens <= size:
            return forward(*args, **kwargs)
        call = _on_tensors(forward, args, kwargs)

        def function(*chunk: Tensor) -> Tensor:
            with _inside("chunk"):
                return call(*chunk)

        # The step's peak is in a feed-forward layer's backward. For a norm, the copy would cost what it saves.
        copy = verdict.growth > 4
        return in_chunks(
            TokenWise(self.name, function, self.module, copy, copy and inside == "checkpoint"), inputs, size
        )

    def judge(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """The verdict for this call. The trial is repeated if the part has changed, as it does with new adapters."""
        inputs, parts = _tensors(args, kwargs), list(self.module.modules())
        arguments = _unfit_arguments(args, kwargs)
        if (reason := arguments or _unfit_parameters(self.module, parts)) is not None:
            unfit = Verdict(reason, is_for_now=arguments is None)
            self.verdicts[self.name], self.judged = unfit, None
            return unfit
        state = (
            [type(part).__name__ for part in parts],
            [tuple(tensor.shape) for tensor in trainable_tensors(self.module)],
            [(hidden.ndim, hidden.device.type, has_values(hidden)) for hidden in inputs],
        )
        verdict = self.verdicts[self.name]
        if verdict is None or self.judged != state:
            twin = plain_copy(self.module)
            verdict = try_part(twin, _on_tensors(getattr(twin, self.method), args, kwargs), inputs)
            self.verdicts[self.name], self.judged = verdict, state
        return verdict


def nothing_to_chunk(verdicts: dict[str, Verdict | None]) -> UnsupportedModelError:
    reasons = "".join([f" {name}: {verdict.reason}." for name, verdict in verdicts.items() if verdict][:4])
    return UnsupportedModelError(
        f"chunk_backbone found nothing to chunk: no block has a token-wise submodule or method.{reasons}"
    )


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]


def _on_tensors(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Tensor]:
    """This call as a function of its tensors. It holds none of them."""
    blank, count, names = object(), len(args), list(kwargs)
    template = [blank if isinstance(value, Tensor) else value for value in (*args, *kwargs.values())]

    def call(*tensors: Tensor) -> Any:
        given = iter(tensors)
        values = [next(given) if value is blank else value for value in template]
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return call


def _unfit_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    inputs = _tensors(args, kwargs)
    fits = all(isinstance(value, (Tensor, bool, type(None))) for value in (*args, *kwargs.values())) and all(
        hidden.is_floating_point() and hidden.ndim > 1 and token_shape(hidden) == token_shape(inputs[0])
        for hidden in inputs
    )
    if not (inputs and fits):
        return "it takes more than hidden states"
    return "it is sharded inside, so each chunk would communicate" if any(map(is_dtensor, inputs)) else None


def _has_borrowed_weights(module: nn.Module) -> bool:
    """``functional_call`` takes its weights back before backward could use them again. FSDP1 brings its own back."""
    return not all(isinstance(parameter, nn.Parameter) for parameter in module.parameters()) and not is_under_fsdp(
        module
    )


def _unfit_parameters(module: nn.Module, parts: list[nn.Module]) -> str | None:
    parameters = list(module.parameters())
    if any(map(is_fsdp_unit, parts[1:])) or any(is_dtensor(p) or hasattr(p, "ds_id") for p in parameters):
        return "it is sharded inside, so each chunk would communicate"
    if _has_borrowed_weights(module):
        return "its parameters are swapped in for the call"
    if any(map(has_gradient_hooks, parameters)):
        return "a hook on a parameter would see each chunk's gradient"
    return None
