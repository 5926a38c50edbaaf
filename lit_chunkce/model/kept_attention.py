"""Keep what the fused attention kernels of a checkpointed call return, so that its replay need not run them.

This works on torch's operators, below autograd. So it finds a kernel whoever calls it, compiled code included, and the
replay still saves the queries, keys and values for the kernel's own backward.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lit_chunkce._compat.attention_kernels import is_fused_attention
from lit_chunkce._compat.dispatch import dispatch_mode, signature_of, without_mode
from lit_chunkce.model.random_state import RandomState, capture_random_state, drawing_device, restore_random_state

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")


class _Copy:
    """A copy is kept and a copy is handed out, since compiled code reuses memory, and a model may write to it."""

    def __init__(self, tensor: Tensor, storage: saved_tensors_hooks) -> None:
        self.packed, self.unpack = storage.pack_hook(tensor), storage.unpack_hook
        self.shape, self.strides = tensor.shape, tensor.stride()

    def tensor(self) -> Tensor:
        values = self.unpack(self.packed)
        return values.new_empty_strided(self.shape, self.strides).copy_(values)


class _Call(NamedTuple):
    kernel: tuple[Any, ...]  # the operator, and the shapes of its tensors
    results: list[Any]
    random_state: RandomState | None  # after a call with dropout


class KeptAttention:
    """The kernels' results in one checkpointed call. ``storage`` may move them off the device."""

    def __init__(self, storage: saved_tensors_hooks | None = None) -> None:
        self.storage = storage or saved_tensors_hooks(Tensor.clone, lambda tensor: tensor)
        self.calls: list[_Call] = []

    @contextlib.contextmanager
    def running(self, *, is_replay: bool, start: int = 0) -> Iterator[None]:
        """The first pass keeps each kernel's results. A replay gets them in the same order, from call ``start`` on."""
        current = _Pass(self, is_replay, start)
        mode = dispatch_mode(current.handle, compiles=True)
        with _marked((current, mode)), mode:
            yield


@dataclass
class _Pass:
    kept: KeptAttention
    is_replay: bool
    place: int

    def handle(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_fused_attention(operator) or _running.get()[0] is not self:
            return operator(*args, **kwargs)
        calls, device = self.kept.calls, drawing_device(args[0])
        kernel = operator, *(x.shape for x in args[:3])
        self.place += 1
        if not self.is_replay:
            results = operator(*args, **kwargs)
            has_dropout = (dict(zip(signature_of(operator).defaults, args, strict=False)) | kwargs).get("dropout_p")
            copies = [_Copy(x, self.kept.storage) if isinstance(x, Tensor) else x for x in results]
            calls.append(_Call(kernel, copies, capture_random_state(device) if has_dropout else None))
            return results
        if self.place > len(calls) or (call := calls[self.place - 1]).kernel != kernel:
            raise RuntimeError(
                "A block called attention differently when backward ran it again, so keep_attention cannot serve it. "
                "Keep the choice of attention kernel the same until backward ends, or set keep_attention=False."
            )
        if call.random_state is not None:  # the next dropout has to draw what it drew in forward
            restore_random_state(call.random_state, device)
        return tuple(x.tensor() if isinstance(x, _Copy) else x for x in call.results)


# The pass and its dispatch mode. The pass does not hold the mode, as that cycle would keep the results alive.
_running: ContextVar[tuple[_Pass | None, Any]] = ContextVar("kept_attention", default=(None, None))


@contextlib.contextmanager
def _marked(running: tuple[_Pass | None, Any]) -> Iterator[None]:
    token = _running.set(running)
    try:
        yield
    finally:
        _running.reset(token)


@contextlib.contextmanager
def attention_not_kept() -> Iterator[None]:
    """For calls that a replay does not repeat in the same way."""
    mode = _running.get()[1]
    with _marked((None, None)), contextlib.nullcontext() if mode is None else without_mode(mode):
        yield


def sharing_kept_attention(function: Callable[Parameters, Value]) -> Callable[Parameters, Value]:
    """For one checkpoint inside the running call. Backward recomputes it by itself, and it then finds its results."""
    if (outer := _running.get()[0]) is None:
        return function
    start = outer.place

    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
        is_inside = _running.get()[0] is outer
        with contextlib.nullcontext() if is_inside else outer.kept.running(is_replay=True, start=start):
            return function(*args, **kwargs)

    return run
