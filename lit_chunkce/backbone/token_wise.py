"""Find out, by running it on a few tokens, whether a part of a block may be run in chunks.

The trial runs on a scratch copy, so the model's hooks do not fire and its state stays as it is. A part passes if

1. it calls nothing that attends, scans or routes, and returns one tensor with a row for each token;
2. it leaves nothing behind, such as a loss on an attribute, and reaches no trainable tensor but its own;
3. a NaN in one token stays in that token, which shows mixing even behind weights that are still zero;
4. it gives the same result in pieces as whole.

Meta and fake tensors have no values, so 3 and 4 are skipped for them.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.capture import has_values
from lit_chunkce._compat.modules import may_be_state
from lit_chunkce.backbone.chunks import as_one_row, token_shape, trainable_tensors

ROUTING = frozenset({"topk", "sort", "argsort", "argmax", "one_hot", "bincount", "gumbel_softmax"})
_MIXING = frozenset({"softmax", "scaled_dot_product_attention", "multi_head_attention_forward", "cumsum"})
_RANDOM = frozenset({"bernoulli", "bernoulli_", "rand", "rand_like", "randn", "randn_like", "uniform_", "normal_"})
_ROWS, _LENGTH = 2, 7


@dataclass(frozen=True)
class Verdict:
    """What a trial found.

    Attributes:
        reason: Why the part is left whole, or None.
        growth: What the part saves for backward, in multiples of its input.
        is_for_now: The reason is how its parameters are held at the moment, and not what it computes.
    """

    reason: str | None
    growth: float = 0.0
    is_for_now: bool = False


class Watcher(TorchFunctionMode):
    """Notes the torch functions that are called, the sizes of random draws, and the results that have a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.draws: list[int] = []
        self.results: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.names.add(name)
        if isinstance(result, Tensor):
            if name in _RANDOM:
                self.draws.append(result.numel())
            if result.grad_fn is not None and not any(result is argument for argument in args):
                self.results.append(weakref.ref(result))
        return result


def try_part(twin: nn.Module, function: Callable[..., Any], like: Sequence[Tensor]) -> Verdict:
    """Judge ``function``, a method of the scratch copy ``twin``, for inputs with the widths and dtypes of ``like``."""
    device = like[0].device
    devices = [device] if device.type != "cpu" and has_values(like[0]) else []
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
        leading = (_ROWS, _LENGTH) if like[0].ndim > 2 else (_ROWS * _LENGTH,)
        inputs = [hidden.new_empty((*leading, *hidden.shape[len(leading) :])).normal_() for hidden in like]
        try:
            verdict = _try_structure(_in_mode(twin, training=True), function, inputs)
            if verdict.reason is None and has_values(inputs[0]):
                with torch.no_grad():
                    return Verdict(_try_values(twin, function, inputs), verdict.growth)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Verdict(f"it fails on {_ROWS * _LENGTH} tokens ({type(error).__name__})")
    return verdict


def _in_mode(twin: nn.Module, training: bool) -> nn.Module:
    """By the flags alone: some adapters merge into their weights in ``train(False)``, and the weights are shared."""
    for part in twin.modules():
        part.training = training
    return twin


def _try_structure(twin: nn.Module, function: Callable[..., Any], inputs: list[Tensor]) -> Verdict:
    leading = token_shape(inputs[0])
    buffers = {name: buffer.clone() for name, buffer in twin.named_buffers() if may_be_state(buffer)}
    saved: dict[int, Tensor] = {}  # by storage; holding them keeps each key unique

    def note(tensor: Tensor) -> None:
        if tensor.numel() % leading.numel() == 0 and leading.numel() in (*tensor.shape, tensor.shape[:2].numel()):
            saved[id(tensor.untyped_storage())] = tensor.detach()

    # Leaves, so that a part that writes to its input fails here.
    leaves = [hidden.clone().requires_grad_() for hidden in inputs]
    with torch.enable_grad(), saved_tensors_hooks(note, lambda packed: packed), Watcher() as watcher:
        output = function(*leaves)
    if watcher.names & ROUTING:
        return Verdict("it routes tokens")
    if watcher.names & _MIXING:
        return Verdict("it mixes or routes tokens")
    if not isinstance(output, Tensor) or output.ndim < 2 or token_shape(output) != leading:
        return Verdict("it does not return one tensor with a row for each token")
    if any(size % leading.numel() for size in watcher.draws):
        return Verdict("its tokens share random draws")
    if _reaches_others(output, [*leaves, *trainable_tensors(twin)]):
        return Verdict("it uses trainable tensors that are not its parameters")
    del output
    now = dict(twin.named_buffers())
    changed = any(has_values(old) and not torch.equal(old, now[name]) for name, old in buffers.items())
    if changed or any(result() is not None for result in watcher.results):
        return Verdict("it stores something besides its output, such as a loss")
    return Verdict(None, sum(tensor.nbytes for tensor in saved.values()) / inputs[0].nbytes)


def _reaches_others(output: Tensor, known: list[Tensor]) -> bool:
    """Whether backward from ``output`` would give a gradient to anything but the ``known`` tensors."""
    seen, waiting = {get_gradient_edge(tensor).node for tensor in known}, [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if not node.next_functions:
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _try_values(twin: nn.Module, function: Callable[..., Tensor], inputs: list[Tensor]) -> str | None:
    dim, middle = len(token_shape(inputs[0])) - 1, _LENGTH // 2
    poisoned = [hidden.clone() for hidden in inputs]
    for hidden in poisoned:
        as_one_row(hidden).select(dim, middle).fill_(torch.nan)
    is_nan = function(*poisoned).isnan().reshape(_ROWS * _LENGTH, -1).any(1)
    if is_nan[:middle].any() or is_nan[middle + 1 :].any():
        return "it mixes tokens"
    _in_mode(twin, training=False)
    whole = as_one_row(function(*inputs))
    pieces = zip(*(as_one_row(hidden).tensor_split([middle], dim) for hidden in inputs), strict=True)
    joined = torch.cat([function(*piece) for piece in pieces], dim)
    error, size = (joined.float() - whole.float()).norm(), whole.float().norm()
    return None if error <= rounding_allowance(whole) * size else "its result depends on other tokens or on positions"


def rounding_allowance(result: Tensor) -> float:
    """The relative difference that other kernels for other shapes may cause."""
    if result.element_size() < 4 or torch.is_autocast_enabled(result.device.type):
        return 5e-2
    return 1e-4 if result.device.type == "cpu" and torch.get_float32_matmul_precision() == "highest" else 1e-2
