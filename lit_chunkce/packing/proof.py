"""Choose the fastest plan that is right for every length, in both modes, and for every value of the weights.

The reasons come from ``model.flow``, which follows the tokens through the operations that the model runs.

- The rows stay packed if tokens meet only in attention that we run, and take their positions from ``position_ids``.
- Otherwise each document gets a row. Rows are padded together if the rest is causal attention and positions counted
  from the row's start, or the recurrences of transformers' own causal models. They share a call at equal lengths if
  nothing crosses between rows. With no proof at all, each document gets a call of its own.
- A model that needs several calls is refused if it takes a loss that they would get wrong.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_chunkce._origin import package_of
from lit_chunkce._untraced import uncompiled
from lit_chunkce.model.flow import Finding, attention_stand_in, follow_tokens, not_followed, trace_width
from lit_chunkce.model.hub_kernels import drop_hub_kernels
from lit_chunkce.model.trial import trial
from lit_chunkce.packing.far_targets import SkipLosses
from lit_chunkce.packing.plan import EndOfCall, Inputs, Observer, Plan
from lit_chunkce.packing.rotary import rescaling_parts
from lit_chunkce.packing.samples import SHORT, Samples, Survey, logits_in
from lit_chunkce.packing.side_losses import SideLosses
from lit_chunkce.packing.split import is_sharded, most_on_any_rank

Value = TypeVar("Value")


@dataclass
class Outcome:
    """``reason`` says why each document needs a row. ``refusals`` say why it can have none, in eval and train mode."""

    plan: Plan
    reason: str = ""
    refusals: tuple[str, str] = ("", "")
    is_reported: bool = False
    prefix_verdicts: dict[object, Any] = field(default_factory=dict)  # what ``share.py`` has found since
    findings: list[Finding] = field(default_factory=list)  # if the rows stay packed: those that do no harm there


def choose_plan(samples: Samples, always_split: bool) -> Outcome:
    """It leaves the model as it was. On a sharded model, all ranks must call it together."""
    drop_hub_kernels(samples.call.model)  # they cannot be followed
    try:
        with torch.inference_mode(False), torch.enable_grad(), uncompiled:
            return _Proof(samples, always_split).outcome()
    finally:
        torch.clear_autocast_cache()  # its copies of the weights belong to the trials' graphs


def has_side_losses(samples: Samples, plan: Plan, training: bool) -> bool:
    """Whether what ``plan`` splits may take a loss over its own tokens."""
    return any(_Proof(samples, always_split=False).side_losses(plan, training))


class _Proof:
    def __init__(self, samples: Samples, always_split: bool) -> None:
        self.samples, self.call, self.always_split = samples, samples.call, always_split
        libraries = {package_of(type(part)) for part in self.call.base.modules()}
        self.is_stock = bool(self.call.bodies) and libraries <= {"transformers", "torch", "peft", "bitsandbytes"}

    def outcome(self) -> Outcome:
        plan, failure = self._survey()
        if failure:
            return Outcome(plan, refusals=(failure, failure))
        found, is_causal = self._follow(plan)
        findings = list(filter(_matters, found))
        reasons = [*map(str, findings), *["its attention does not know the documents"] * is_causal]
        reasons += ["it does not count positions from 0"] * (not plan.counts_from_zero)
        if not self._on_any_rank(self.always_split or reasons):
            self._attempt(Survey, self.samples, plan, True)  # a whole call, which empties a list of losses
            return Outcome(plan, findings=found)

        names = [name for name, part in self.call.model.named_modules() if part in self.call.bodies]
        outside = [f for f in findings if f.code and not any(f"{f.module}.".startswith(f"{name}.") for name in names)]
        plan = replace(plan, split="body" if names and not self._on_any_rank(outside) else "heads")
        reason = next(iter(reasons), "")
        if plan.split == "heads" and self.call.chunked is None and not self.call.is_hidden_states:
            failure = f"{reason or 'each is to get a row'}, which needs chunk_head(model) first"
            return Outcome(plan, refusals=(failure, failure))
        watched = [self.side_losses(plan, training) for training in (False, True)]
        sharing = self._sharing(plan, findings)
        merges = {mark for marks, _ in watched for mark in marks}
        if merges:  # padding must not count in a mean, and any other loss is taken for each document
            sharing = "equal" if merges == {"mean"} and sharing != "none" else "none"
        refusals = [f"{reason}{reason and ', and '}{problem}" if problem else "" for _, problem in watched]
        return Outcome(replace(plan, sharing=sharing), reason, (refusals[0], refusals[1]))

    def _survey(self) -> tuple[Plan, str]:
        """All of a plan that does not depend on where the tokens flow, or why there is none."""
        call, samples = self.call, self.samples
        plain = Plan(rescales_rope=bool(rescaling_parts(call.model)))
        # A transformers model may make its own masks, or need them as arrays.
        for plan in [replace(plain, masks=True)] * bool(call.pretrained) + [plain, replace(plain, named_only=True)]:
            evaluated, failure = self._attempt(Survey, samples, plan, False)
            if evaluated is not None:
                break
        else:
            return plan, f"it does not run on a short document ({failure})"
        trained = self._attempt(Survey, samples, plan, True)[0] or evaluated
        if evaluated.stacks_far_targets() or trained.stacks_far_targets():
            return plan, "one of its losses mixes targets at several distances; take one loss for each head"
        if evaluated.writes_out_far_loss or trained.writes_out_far_loss:
            return plan, "it scores targets beyond the next token in a way of its own; use F.cross_entropy for that"
        unplaced = None
        if "position_ids" in call.parameters and "position_ids" not in call.required:
            unplaced = self._attempt(Survey, samples, plan, False, with_positions=False)[0]
        calls = [len(survey.hidden) + len(survey.other_heads) for survey in (evaluated, trained)]
        return replace(
            plan,
            counts_from_zero=not self._on_any_rank(unplaced is not None and not evaluated.computes_as(unplaced)),
            head_calls=(calls[0], calls[1]),
            other_heads=tuple(dict.fromkeys(evaluated.other_heads + trained.other_heads)),
            looks_ahead=max(len(evaluated.targets), len(trained.targets)) > (0 if call.is_hidden_states else 1),
            reads_documents=evaluated.step.is_read or trained.step.is_read,
        ), ""

    def _follow(self, plan: Plan, by_rows: bool = False) -> tuple[list[Finding], bool]:
        """What may change a token's result, and whether the model also runs PyTorch's own causal attention."""
        call, plan = self.call, replace(plan, split=None, looks_ahead=False)
        width = SHORT if by_rows else trace_width(call.model)
        rows = [[width]] * 3 if by_rows else [[SHORT, 3, width - SHORT - 3], [4, SHORT]]
        documents, inputs = self.samples.of(plan, rows, width)
        if call.chunked is None:
            inputs.pop(call.label_name or "", None)
        attention = _CausalAttention(documents.shape)

        def run(given: Inputs) -> list[Tensor]:
            heads = _UntilLastHead(plan.head_calls[call.owner.training])
            with attention, SkipLosses() if heads.count > 1 else contextlib.nullcontext():
                call.attempt(plan, documents, given, heads)
            return heads.inputs

        findings = follow_tokens(
            call.model, run, inputs, documents.shape, gradients=not is_sharded(call.model), by_rows=by_rows
        )
        return findings, attention.is_used

    def _sharing(self, plan: Plan, findings: list[Finding]) -> Any:
        beyond_places = [finding for finding in findings if finding.kind != "place"]
        if not self._on_any_rank(beyond_places):
            return "padded"
        crossings = filter(_matters, self._follow(plan, by_rows=True)[0])
        if self._on_any_rank([f for f in crossings if f.kind == "mixes" or not self._is_transformers_own(f)]):
            return "none"
        # Such a model generates text token by token, so more tokens at a row's end change nothing before them.
        base: Any = self.call.base
        is_decoder = bool(self.call.bodies) and base.can_generate() and getattr(base.config, "is_decoder", True)
        is_causal = is_decoder and all(map(self._is_transformers_own, beyond_places))
        if self._on_any_rank(not is_causal or any(map(_chooses_by_length, beyond_places))):
            return "equal"
        # Values prove nothing, but they can show an exception: CPM-Ant reads its whole prompt both ways.
        extended, alone = (
            self._attempt(Survey, self.samples, replace(plan, sharing=way), False, lengths=[3 * SHORT, 4])[0]
            for way in ("extended", "equal")
        )
        return "equal" if self._on_any_rank(not (extended and alone and extended.computes_as(alone))) else "extended"

    def _is_transformers_own(self, finding: Finding) -> bool:
        """A stock model's kernels from other packages cannot be followed, and count as its own."""
        return finding.library.startswith("transformers.") or (self.is_stock and finding.kind in ("unknown", "fails"))

    def side_losses(self, plan: Plan, training: bool) -> tuple[set[str], str]:
        """The kinds of loss that the calls return for merging, and why the model cannot run in several."""
        documents, inputs = self.samples.of(plan, [[SHORT, 5]], SHORT + 5)
        watch = SideLosses(any(weight.requires_grad for weight in self.call.model.parameters()))

        def run() -> set[int]:
            with trial(self.call.model, training=training):
                with watch:
                    self.call.attempt(plan, documents, inputs, watch)
                return watch.kept()

        kept, failure = self._attempt(run)
        if kept is None:
            return set(), f"it fails if each has a row of its own ({failure})"
        problem = ""
        if watch.is_unmerged or 0 in kept:
            problem = "it takes a loss of its own over all tokens, such as a router's, which several calls would split"
        elif watch.merges - {"mean"} and not self.always_split:
            problem = (
                "it returns a loss that is no mean over the tokens. document_isolation='split' takes that loss for "
                "each document, and weights it by the tokens"
            )
        elif kept and not (self.always_split or self.is_stock):
            problem = (
                "it keeps a tensor with a gradient, which would cover only its last call. If no loss reads it, give "
                "document_isolation='split'"
            )
        return set(watch.merges), problem

    def _attempt(self, function: Callable[..., Value], *args: Any, **kwargs: Any) -> tuple[Value | None, str]:
        """The result, or the error. It fails on all ranks or on none."""
        result, failure = None, "on another rank"
        try:
            result = function(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        return (None, failure) if self._on_any_rank(result is None) else (result, "")

    def _on_any_rank(self, value: object) -> bool:
        return bool(most_on_any_rank(self.call.model, bool(value), self.samples.real.device))


def _chooses_by_length(finding: Finding) -> bool:
    """Sparse attention may pick other keys in a longer row. A scan compares only a remainder, to fill a block."""
    return finding.kind == "length" and finding.what in ("a comparison", "topk")


def _matters(finding: Finding) -> bool:
    """A draw that a row's tokens share, as stochastic depth makes, has the same distribution for each document."""
    reads_mask = finding.kind == "value" and finding.sources == {"attention_mask"}  # to skip a mask of ones
    return finding.target in ("result", "python") and finding.kind not in ("routes", "random") and not reads_mask


class _UntilLastHead(Observer):
    def __init__(self, count: int) -> None:
        self.count = count
        self.begins()

    def begins(self) -> None:
        self.inputs: list[Tensor] = []

    def reached_head(self, hidden: Tensor) -> None:
        self.inputs.append(hidden)
        if len(self.inputs) == self.count:
            raise EndOfCall

    def returned(self, output: Any) -> None:
        self.inputs = self.inputs or [logits_in(output)]


class _CausalAttention(TorchFunctionMode):
    """Leaves out ``scaled_dot_product_attention(is_causal=True)``, which padding at a row's end cannot change."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.shape, self.is_used = shape, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            tensors = [given[name] for name in names[:3]]
            with not_followed():
                is_whole = all(x.ndim == 4 and (x.shape[0], x.shape[2]) == self.shape for x in tensors)
            if is_whole and given.get("is_causal") and given.get("attn_mask") is None:
                self.is_used = True
                return attention_stand_in(*tensors)
        return func(*args, **kwargs or {})
