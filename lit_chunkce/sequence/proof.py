"""Whether a model gives the same results on slices of its rows as on the rows.

Packing's proof says whether tokens meet only in attention that we run, and take their positions from ``position_ids``.
Here come the model's losses. Its own must be one mean cross-entropy on the labels that it was given, and any other a
mean of something that each token has alone. The slices' losses then add up to the whole batch's, each by its weight.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_chunkce._untraced import uncompiled
from lit_chunkce.head.capture.logits import LazyLogits
from lit_chunkce.head.forward import routed_to
from lit_chunkce.head.losses import extra_losses
from lit_chunkce.head.output import is_real, named_parts
from lit_chunkce.model.flow import Finding, follow_tokens, not_followed, tensors_in, trace_width
from lit_chunkce.model.trial import trial
from lit_chunkce.packing.calls import Packed, PackedModel
from lit_chunkce.packing.far_targets import LOSSES
from lit_chunkce.packing.plan import Inputs, Observer, Plan
from lit_chunkce.packing.proof import choose_plan
from lit_chunkce.packing.samples import Samples
from lit_chunkce.packing.side_losses import SideLosses

_CASTS = ("to", "type_as", "float", "long", "clone", "contiguous", "view", "reshape", "flatten", "squeeze")
_MOVES = (*_CASTS, "__getitem__", "narrow", "pad", "cat")
_MEANS = ("mean", "mse_loss")
_NO_MEAN = "it takes a loss beside its head that is no plain mean over the tokens, as a router's balancing loss is"


@dataclass(frozen=True)
class Verdict:
    """Empty strings mean that nothing stands in the way.

    Attributes:
        plan: How attention is intercepted.
        refusal: Why the model cannot run on slices.
        loss_refusals: Why its loss cannot be put together from theirs, in eval mode and in train mode.
        shifts: Whether its own loss shifts the labels. None if it takes none.
        routes: Whether tokens choose experts, so that a slice may leave some weights without a gradient.
    """

    plan: Plan
    refusal: str = ""
    loss_refusals: tuple[str, str] = ("", "")
    shifts: bool | None = None
    routes: bool = False


def judge(samples: Samples) -> Verdict:
    """It leaves the model as it was. On a sharded model, all ranks must call it together."""
    outcome = choose_plan(samples, always_split=False)
    plan, call = outcome.plan, samples.call
    if plan.split or any(outcome.refusals):
        return Verdict(plan, outcome.reason or max(outcome.refusals))
    if plan.head_calls != (1, 1) or plan.looks_ahead or plan.other_heads:
        return Verdict(plan, "it has several heads or losses, whose targets may lie in another slice")
    if finding := next((found for found in outcome.findings if _differs_by_slice(call, found)), None):
        return Verdict(
            plan, f"it keeps a sum over its tokens ({finding.what})" if finding.kind == "mixes" else str(finding)
        )
    try:
        with torch.inference_mode(False), torch.enable_grad(), uncompiled:
            evaluated, trained = (_Losses(samples, plan, training) for training in (False, True))
            refusals = [watch.refusal for watch in (evaluated, trained)]
            if any(watch.needs_following and not watch.refusal for watch in (evaluated, trained)):
                problem = _follow_losses(samples, plan, outcome.findings)
                refusals = [watch.refusal or problem * watch.needs_following for watch in (evaluated, trained)]
    finally:
        torch.clear_autocast_cache()  # its copies of the weights belong to the trials' graphs
    routes = any(found.kind == "routes" for found in outcome.findings)
    # ``document_attention`` needs the running step for the cut, whichever positions it is given.
    plan = replace(plan, reads_documents=True)
    return Verdict(plan, evaluated.label_refusal, (refusals[0], refusals[1]), evaluated.shifts, routes)


def _differs_by_slice(call: Packed, finding: Finding) -> bool:
    """What packed documents may share, and ranks cannot."""
    if finding.kind == "random" and finding.target == "python" and finding.library.startswith("transformers."):
        return any(getattr(part, "layerdrop", 0) for part in call.model.modules())  # they draw even if it is 0
    return finding.kind == "random" or (finding.kind, finding.target) == ("mixes", "state")


class _Losses(SideLosses):
    """One trial. Beside that class's marks, it has "labels" for those as given, and "loss" for their cross-entropy.

    Attributes:
        refusal: Why the model's loss cannot be put together from its slices'.
        label_refusal: Why its labels cannot be shifted and cut beforehand.
        shifts: As in ``Verdict``.
        needs_following: Whether it returns losses beside its logits or hidden states.
    """

    def __init__(self, samples: Samples, plan: Plan, training: bool) -> None:
        call, width = samples.call, trace_width(samples.call.model)
        super().__init__(any(weight.requires_grad for weight in call.model.parameters()))
        documents, inputs = samples.of(plan, [[width], [width - 3]], width)
        self.call, self.labels = call, torch.arange(2 * width, device=documents.device).view(documents.shape)
        self.begins()
        self.group_starts(inputs, documents.shape)
        if call.label_name in inputs:
            inputs[call.label_name] = self.labels
            self._marks[self.labels] = "labels"
        with trial(call.model, training=training):
            with self:
                call.attempt(plan, documents, inputs, self)
            if self.kept() or self.is_unmerged:
                self.refusal = "it keeps a loss, or a tensor with a gradient, which would cover only one rank's slice"

    def begins(self) -> None:
        self.refusal = self.label_refusal = ""
        self.shifts: bool | None = None
        self.needs_following = False

    def reached_head(self, hidden: Tensor) -> None:
        self.merged(hidden, [])  # it looks for a loss that a function's backward would train
        if hidden.shape[:-1].numel() != self.tokens:
            self.label_refusal = "its head does not get every token's hidden state"

    def returned(self, output: Any) -> None:
        has_own = self.shifts is not None
        losses = _losses_in(self.call, output, has_own)
        self.needs_following = bool(losses) and not has_own
        marks = {self._marks.get(loss, "mean") for loss in losses}  # one on the weights alone is its own mean
        if not has_own and marks - {"mean"}:
            self.refusal = _NO_MEAN
        elif has_own and ("loss" not in marks or "changed" in marks):
            self.refusal = "its own loss is more than a mean cross-entropy, as it is with a router's balancing loss"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func in LOSSES:
            self._note_cross_entropy(args[1], result, kwargs["reduction"])
        elif LazyLogits in types:  # such as a z-loss
            self._marks.update({tensor: "other" for tensor in tensors_in(result) if is_real(tensor)})
        return result

    def _note_cross_entropy(self, target: Tensor, result: Tensor, reduction: str) -> None:
        self._marks[result] = "loss" if reduction == "mean" else "changed"
        seen, length = target.flatten(), self.labels.shape[1] - 1
        shift = next((by for by in (0, 1) if seen[:length].tolist() == list(range(by, length + by))), None)
        if shift is None or self._marks.get(target) != "labels":
            self.label_refusal = "it masks or rearranges its labels itself"
        self.shifts = bool(shift)

    def _mark_of(self, name: str, args: Any, marks: list[Any], result: Tensor) -> Any:
        if "loss" in marks or "changed" in marks:
            return "loss" if marks == ["loss"] and name in _CASTS else "changed"
        if set(marks) == {"labels"} and name in _MOVES:
            return "labels"
        if set(marks) == {"tokens"}:  # ``_follow_losses`` sees to it that what is averaged is each token's own
            is_mean = name in _MEANS and result.ndim == 0 and args[0].numel() % self.tokens == 0
            return "mean" if is_mean else "other" if result.numel() == 1 else "tokens"
        return super()._mark_of(name, args, marks, result)


def _losses_in(call: Packed, output: Any, has_own: bool) -> list[Tensor]:
    """The scalars in a model's output that may be trained."""
    if call.is_hidden_states:
        output = output[1:] if isinstance(output, tuple) else ()
    elif (named := named_parts(output)) is not None:
        output = named.get("loss") if has_own else extra_losses(call.name, named)[1]
    return [part for part in tensors_in(output) if is_real(part) and part.numel() == 1 and part.is_floating_point()]


def _follow_losses(samples: Samples, plan: Plan, known: list[Finding]) -> str:
    """Each mean has to be of values that are a token's own, and no loss may depend on the row's length."""
    call, width = samples.call, trace_width(samples.call.model)
    documents, inputs = samples.of(plan, [[width], [width - 3]], width)

    def run(given: Inputs) -> tuple[list[Tensor], list[Tensor]]:
        with _Means(call, 2 * width) as means:
            if call.chunked is None:
                call.attempt(plan, documents, given, means)
            else:  # lazy logits cannot be followed, so these few are built
                with routed_to(call.chunked.module, lambda own, args, kwargs: own(*args, **kwargs)):
                    PackedModel(call.model, None).attempt(plan, documents, given, means)
        return means.averaged, means.losses

    findings = follow_tokens(call.model, run, inputs, documents.shape, gradients=False)
    harmless = {("mixes", "extras"), ("routes", "extras"), ("routes", "result")}
    new = (f for f in findings if f not in known and f.target != "state" and (f.kind, f.target) not in harmless)
    return next((f"{_NO_MEAN}: {finding}" for finding in new), "")


class _Means(TorchFunctionMode, Observer):
    """Collects what is averaged over all tokens, and the losses that are returned."""

    def __init__(self, call: Packed, tokens: int) -> None:
        super().__init__()
        self.call, self.tokens = call, tokens
        self.begins()

    def begins(self) -> None:
        self.averaged: list[Tensor] = []
        self.losses: list[Tensor] = []

    def returned(self, output: Any) -> None:
        with not_followed():
            self.losses = _losses_in(self.call, output, has_own=False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in _MEANS and result.ndim == 0:
            with not_followed():
                self.averaged += [x for x in tensors_in([args, kwargs]) if x.numel() % self.tokens == 0]
        return result
