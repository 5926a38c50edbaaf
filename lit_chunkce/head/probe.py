"""Find out what a head computes, by trying a copy of it on a few tokens. The head itself is never changed.

A head that ends in a matmul, or in a sum of matmuls as LoRA does, can be recorded: its forward runs once on all tokens,
and leaves a formula. Any other head is opaque, and can only be called a chunk at a time.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_values, held_tensors, inside_autograd_function, shallow_copy, version_of
from lit_chunkce.head.capture.expression import Expression, substitute
from lit_chunkce.head.capture.heads import head_settings
from lit_chunkce.head.capture.logits import LazyLogits
from lit_chunkce.head.capture.products import InsideHead
from lit_chunkce.head.capture.routing import plain_type
from lit_chunkce.head.errors import UnsupportedModelError, unsupported
from lit_chunkce.head.rewind import LARGEST_STATE, leaving_random_state

_TOKENS = 8  # float8 kernels take only multiples of this
_KEPT_VERDICTS = 16


@dataclass(frozen=True)
class Verdict:
    recordable: bool
    row_multiple: int = 1
    changes_itself: bool = False


_verdicts: "weakref.WeakKeyDictionary[nn.Module, dict[Any, Verdict]]" = weakref.WeakKeyDictionary()


class _NoReads:
    """The reader for logits inside a head, where nothing may be read from them."""

    def __init__(self, name: str) -> None:
        self.name, self.differentiates, self.in_function = name, torch.is_grad_enabled(), inside_autograd_function()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported(self.name, "its head reads its own logits.")

    cross_entropy = label_logprobs = logsumexp = argmax = _refuse


def record(name: str, forward: Callable[[Tensor], Any], hidden: Tensor, vocab: int) -> Expression | None:
    """The formula of ``forward(hidden)``, or None if the head is opaque."""
    tokens = hidden.shape[:-1]
    try:
        with InsideHead(_NoReads(name), tokens.numel(), vocab):
            logits = forward(hidden)
    except UnsupportedModelError:
        return None
    if not isinstance(logits, LazyLogits):
        return None
    view = logits.view_
    if view.shape != (*tokens, vocab) or not view.in_order or view.log_sign or view.detached or view.is_adjusted:
        return None
    return substitute(
        view.parts[0], lambda source: replace(source, hidden=source.hidden.reshape(*tokens, source.hidden.shape[-1]))
    )


def probe(name: str, head: nn.Module, hidden: Tensor, vocab: int) -> Verdict:
    """Raises if a token's logits depend on other tokens. A head is tried once for each mode and setting."""
    modes = (
        hidden.ndim,
        hidden.dtype,
        has_values(hidden),
        torch.is_inference_mode_enabled(),
        inside_autograd_function(),
    )
    key, known = (head_settings(head), modes), _verdicts.setdefault(head, {})
    if (verdict := known.get(key)) is None:
        with torch.no_grad():
            verdict = _try(name, head, hidden, vocab)
        if len(known) >= _KEPT_VERDICTS:
            known.clear()
        known[key] = verdict
    return verdict


def _try(name: str, head: nn.Module, hidden: Tensor, vocab: int) -> Verdict:
    shape = (*[2] * (hidden.ndim - 2), _TOKENS, hidden.shape[-1])
    generator = torch.Generator("cpu").manual_seed(0)
    first, second = torch.randn(2, *shape, generator=generator, device="cpu").to(hidden.device, hidden.dtype)
    token = (-1,) * (len(shape) - 1)
    second[token] = first[token]
    kept: list[list[Tensor]] = []  # what each run has left in its copy of the head
    buffers: list[tuple[Tensor, int | None]] = []

    def copied(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) or tensor.numel() > LARGEST_STATE:
            return tensor
        with torch.inference_mode(False), torch.no_grad():
            buffer = tensor.clone()
        buffers.append((buffer, version_of(buffer)))
        return buffer

    def forward(states: Tensor) -> Any:
        copy = shallow_copy(head, plain_type, copied)
        for part in copy.modules():
            part.training &= not isinstance(part, nn.Dropout)
        with leaving_random_state(states), torch.autocast(*_autocast_state(states), cache_enabled=False):
            logits = copy.forward(states)
        kept.append([tensor for tensor in held_tensors(copy) if type(tensor) is Tensor])
        return logits

    recordable = record(name, forward, first, vocab) is not None
    if not has_values(hidden):
        return Verdict(recordable)
    one, other = (
        logits.where(logits.abs() < 1e30, 0) for logits in (forward(x)[token].float() for x in (first, second))
    )
    if has_values(one) and (one - other).norm() > 1e-3 * one.norm():
        raise unsupported(
            name, "its head mixes tokens, so chunks would change the result. Name a later layer with head=."
        )
    if has_values(one) and any(a is not b and not torch.equal(a, b) for a, b in zip(*kept[-2:], strict=False)):
        raise unsupported(
            name,
            "its head keeps something that it computes from its input, and a chunked head runs too late for the model "
            "to read that. Name its last linear layer with head=.",
        )
    changes_itself = any(version_of(buffer) != version for buffer, version in buffers)
    try:
        forward(first[(slice(1),) * (len(shape) - 2)][..., : _TOKENS - 1, :])
    except Exception:  # a kernel refuses a row count in its own way
        return Verdict(recordable, _TOKENS, changes_itself)
    return Verdict(recordable, 1, changes_itself)


def _autocast_state(like: Tensor) -> tuple[str, torch.dtype, bool]:
    device = "cpu" if like.is_meta else like.device.type
    return device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
