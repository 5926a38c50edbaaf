"""Decide whether a part of a block may run in chunks.

It may if ``follow_tokens`` finds nothing in it, it returns one tensor with a row for each token, and its gradient
reaches only its inputs and its own parameters. A copy without hooks is followed, so the model's hooks do not fire.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from lit_chunkce.backbone.chunks import token_shape, trainable_tensors
from lit_chunkce.model.flow import Finding, follow_tokens, not_followed, trace_width
from lit_chunkce.model.override import plain_type
from lit_chunkce.model.patch import INSTALLED, Patch, patch_behind

_ROWS = 2
_LONGEST_AXIS = 64  # of those between the tokens and the features
_OF_EVERY_MODULE = frozenset({*vars(nn.Module()), INSTALLED})


@dataclass(frozen=True)
class Verdict:
    """Whether a part runs in chunks.

    Attributes:
        reason: Why the part is left whole, or None.
        growth: What the part saves for backward, in multiples of its input.
        is_for_now: The reason is how the part is held or hooked at the moment, and not what it computes.
    """

    reason: str | None
    growth: float = 0.0
    is_for_now: bool = False


def settings_of(parts: Sequence[nn.Module]) -> Hashable:
    """What may change the operations that these modules run: their kinds, their weights and their plain attributes."""
    return tuple(
        (
            plain_type(part),
            tuple((name, weight.shape, weight.requires_grad) for name, weight in part.named_parameters(recurse=False)),
            tuple((name, _setting(value)) for name, value in vars(part).items() if name not in _OF_EVERY_MODULE),
        )
        for part in parts
    )


def _setting(value: Any) -> Any:
    while isinstance(value := patch_behind(value), Patch):
        value = value.previous
    if isinstance(value, (int, float, str)):
        return value
    if type(value) is list:  # such as PEFT's active adapters
        return tuple(item for item in value if isinstance(item, str))
    return getattr(value, "__code__", None) or type(value)


def judge(copy: nn.Module, function: Callable[..., Any], like: Sequence[Tensor]) -> Verdict:
    """Judge ``function``, a method of the module ``copy``, for inputs with the widths and dtypes of ``like``."""
    sizes = {size for weight in copy.parameters() for size in weight.shape}
    features = [
        (*(n if n in sizes else min(n, _LONGEST_AXIS) for n in hidden.shape[2:-1]), hidden.shape[-1]) for hidden in like
    ]
    width = trace_width(copy, *(size for shape in features for size in shape))
    leading = (_ROWS, width) if like[0].ndim > 2 else (_ROWS * width,)
    inputs = [x.new_ones((*leading, *shape)).requires_grad_() for x, shape in zip(like, features, strict=True)]
    faults: list[str] = []
    saved: list[dict[int, int]] = []  # for each call, the bytes of each storage of activations that backward needs

    def save(tensor: Tensor) -> Tensor:
        with not_followed():
            if any(size % width == 0 for size in tensor.shape):
                saved[-1][id(tensor.untyped_storage())] = tensor.nbytes
        return tensor.detach()

    def call(given: dict[int, Tensor]) -> tuple[list[Tensor], Any]:
        saved.append({})
        output = function(*given.values())
        with not_followed():
            if not isinstance(output, Tensor) or output.ndim < 2 or token_shape(output) != leading:
                faults.append("it does not return one tensor with a row for each token")
                return [], output
            if _reaches_others(output, [*inputs, *trainable_tensors(copy)]):
                faults.append("it uses trainable tensors that are not its parameters")
        return [output], None

    # These hooks also keep the call out of the checkpoint of a block that is running.
    with saved_tensors_hooks(save, lambda tensor: tensor):
        findings = follow_tokens(copy, call, dict(enumerate(inputs)), (_ROWS, width), shortest=1)
    if findings or faults:
        return Verdict(_reason(findings, faults))
    return Verdict(None, sum(saved[0].values()) / inputs[0].nbytes)


def _reason(findings: list[Finding], faults: list[str]) -> str:
    """The first finding of each kind. Whatever else a router does, its choices are what a loss may need whole."""
    firsts = {finding.kind: finding for finding in reversed(findings)}
    return "it routes tokens" if "routes" in firsts else "; ".join(map(str, (*reversed(firsts.values()), *faults[:1])))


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
