"""Find out what a head computes, by trying a copy of it. The head itself is never changed.

A head that ends in a matmul, or in a sum of matmuls as LoRA does, can be recorded: its forward runs once on all tokens,
and leaves a formula. Any other head is opaque, and can only be called a chunk at a time. Either kind has to treat each
token alone, since packing relies on that too. Its operations show whether it does, whatever its weights are.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lit_chunkce._compat.capture import has_values, held_tensors, inside_autograd_function
from lit_chunkce.head.capture.expression import Expression, substitute
from lit_chunkce.head.capture.heads import head_settings
from lit_chunkce.head.capture.logits import LazyLogits
from lit_chunkce.head.capture.products import InsideHead
from lit_chunkce.head.errors import unsupported
from lit_chunkce.model.copy import copy_module
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.model.flow import Finding, follow_tokens, trace_width
from lit_chunkce.model.trial import trial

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
    """Raises if a token's logits may depend on other tokens. A head is tried once for each mode and setting."""
    modes = (
        hidden.ndim,
        hidden.dtype,
        has_values(hidden),
        torch.is_inference_mode_enabled(),
        inside_autograd_function(),
    )
    # A number may change at every step, as a temperature does. Only whether it is zero is taken to switch anything.
    numbers = tuple(bool(value) for part in head.modules() for value in vars(part).values() if type(value) is float)
    key, known = (head_settings(head, (bool, str)), numbers, modes), _verdicts.setdefault(head, {})
    if (verdict := known.get(key)) is None:
        with torch.no_grad(), torch.autocast(*_autocast_state(hidden), cache_enabled=False):
            verdict = _try(name, copy_module(head), hidden, vocab)
        if len(known) >= _KEPT_VERDICTS:
            known.clear()
        known[key] = verdict
    return verdict


def _try(name: str, head: nn.Module, hidden: Tensor, vocab: int) -> Verdict:
    def states(*shape: int) -> Tensor:
        """[rows, length] tokens, with as many dimensions as the model gives its head."""
        generator, size = torch.Generator("cpu").manual_seed(0), (*[1] * (hidden.ndim - 3), *shape, hidden.shape[-1])
        with torch.inference_mode(False):
            drawn = torch.randn(size, generator=generator, device="cpu").to(hidden.device, hidden.dtype)
            return drawn.flatten(0, 1) if hidden.ndim < 3 else drawn

    with trial(head):
        recordable = record(name, head.forward, states(2, _TOKENS), vocab) is not None
    if not has_values(hidden):
        return Verdict(recordable)
    try:
        with trial(head):
            head.forward(states(1, _TOKENS - 1))
        row_multiple = 1
    except Exception:  # a kernel refuses a row count in its own way
        row_multiple = _TOKENS

    modes, shape = [(part, part.training) for part in head.modules()], (max(2, row_multiple), trace_width(head))

    def in_own_mode(inputs: dict[str, Tensor]) -> Any:  # another mode gets a trial of its own
        for part, training in modes:
            part.training = training
        return head.forward(inputs["hidden"])

    given = states(*shape)
    with saved_tensors_hooks(Tensor.detach, lambda saved: saved):  # a checkpoint around the model must not save these
        findings = follow_tokens(head, in_own_mode, {"hidden": given}, shape, by_rows=shape[0] * shape[1] > 255)
    kernels = _linear_kernels(head, findings, row_multiple)
    for finding in findings:
        is_in_kernel = finding.module in kernels and finding.kind in ("unknown", "fails", "value", "length")
        is_harmless = finding.kind == "routes" or (recordable and finding.kind == "random") or is_in_kernel
        if finding.target != "state" and (not is_harmless or (is_in_kernel and _mixes_in_values(head, given))):
            raise unsupported(
                name,
                f"its head mixes tokens, or may: {finding}. Chunks would change the result. Name a later layer with "
                "head=.",
            )
    if any(finding.target == "state" and "hidden" in finding.sources for finding in findings):
        raise unsupported(
            name,
            "its head keeps something that it computes from its input, and a chunked head runs too late for the model "
            "to read that. Name its last linear layer with head=.",
        )
    return Verdict(recordable, row_multiple, any(finding.target == "state" for finding in findings))


def _linear_kernels(head: nn.Module, findings: list[Finding], row_multiple: int) -> set[str]:
    """The layers that say by their sizes that they are linear, and run a kernel that cannot be followed."""
    unfollowed = {finding.module for finding in findings if finding.kind in ("unknown", "fails")}
    return {
        path
        for path, layer in head.named_modules()
        if all(isinstance(getattr(layer, size, None), int) for size in ("in_features", "out_features"))
        and (path in unfollowed or row_multiple > 1 or any(x.element_size() == 1 for x in held_tensors(layer)))
    }


def _mixes_in_values(head: nn.Module, states: Tensor) -> bool:
    """Whether the last token's logits change with the other tokens. This can refute a kernel, but not prove one."""
    last, others, logits = (-1,) * (states.ndim - 1), states.flip(-1) / 2, []
    others[last] = states[last]
    for given in (states, others):
        with trial(head):
            for part in head.modules():
                part.training &= not isinstance(part, nn.Dropout)
            logits.append(head.forward(given)[last].float().nan_to_num().clamp(-1e9, 1e9))
    return bool((logits[0] - logits[1]).norm() > 1e-3 * logits[0].where(logits[0].abs() < 1e9, 0).norm())


def _autocast_state(like: Tensor) -> tuple[str, torch.dtype, bool]:
    device = "cpu" if like.is_meta else like.device.type
    return device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
