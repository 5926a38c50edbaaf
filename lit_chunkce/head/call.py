"""One forward of a model with labels.

1. The model runs with lazy logits. Whatever it reads from them, ``ModelCall`` computes in a pass over the head.
2. ``finish`` gets the model's output. If the model took no loss, the logits that it returned are scored now.
3. The statistics are moved from the hidden states' positions to the caller's labels.

The request applies to the model's first loss. Any later one, as in multi-token prediction, is a plain cross-entropy.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_chunkce._compat.capture import checkpoint_in_progress, has_values, inside_autograd_function
from lit_chunkce.head.capture.expression import Expression, grid, sources, without_casts
from lit_chunkce.head.capture.view import View
from lit_chunkce.head.conventions import Handover, Repeat
from lit_chunkce.head.errors import unsupported
from lit_chunkce.head.labels import Alignment, RowAlignment, carried, shift_left
from lit_chunkce.head.losses import Loss, main_loss, returned_logits, returned_loss
from lit_chunkce.head.output import ChunkedOutput, build_output, own_loss
from lit_chunkce.head.run import HeadRun, run_head
from lit_chunkce.ops.checks import check_labels
from lit_chunkce.ops.functional import join_stats
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.request import Request, Result, Targets

NO_LOSS = ("logprobs", "top_logprobs", "capture")  # modes in which the model's loss is dropped


class Teacher:
    """A teacher's final logits, not yet computed. It is opaque, so that wrappers cast nothing inside it."""

    def __init__(self, logits: Expression) -> None:
        self.logits = logits


class TokenData(NamedTuple):
    """``Targets`` without the labels, which go through the model. All of it lines up with the caller's labels."""

    token_weights: Tensor | None = None
    per_token: tuple[Tensor, ...] = ()
    indices: Tensor | None = None
    probabilities: Tensor | None = None


class ModelRequest(NamedTuple):
    """A ``Request``, and what only a model needs besides."""

    request: Request
    data: TokenData = TokenData()
    teacher: Teacher | None = None
    force_shift: bool = False  # shift the labels even if the model's own loss does not
    copy_weights: bool = False  # for "capture": FSDP frees them when the forward ends


class ModelCall:
    def __init__(self, name: str, asked: ModelRequest, handover: Handover) -> None:
        check_labels(handover.given, asked.data.token_weights)
        self.name, self.asked, self.handover = name, asked, handover
        self.options, self.conventions = asked.request.options, handover.conventions
        self.differentiates, self.in_function = torch.is_grad_enabled(), inside_autograd_function()
        self.losses: list[Loss] = []
        self.kind = "fast"
        self.alignment: Alignment | None = None  # of the main loss, after ``finish``
        self._checkpoint = checkpoint_in_progress()
        self._reads: dict[tuple[Any, ...], Tensor] = {}
        self._gathers: list[tuple[View, Tensor, Tensor]] = []

    def cross_entropy(
        self,
        view: View,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """Stands in for ``F.cross_entropy``."""
        options = self.options
        if (weight is not None and options.class_weights is not None) or (label_smoothing and options.label_smoothing):
            raise unsupported(self.name, "it applies class weights or label smoothing itself, so do not give them too.")
        if weight is not None or label_smoothing:
            options = replace(
                options,
                class_weights=options.class_weights if weight is None else weight,
                label_smoothing=label_smoothing or options.label_smoothing,
            )
        return self._loss(view, target, options, reduction, ignore_index)

    def label_logprobs(self, view: View, labels: Tensor) -> Tensor:
        options = self.options
        changes_loss = options.z_loss or options.label_smoothing or options.class_weights is not None
        if self.asked.request.mode not in NO_LOSS and (changes_loss or self.asked.request.mode != "loss"):
            raise unsupported(
                self.name, "it gathers its labels' logits, which no option can change. Use F.cross_entropy."
            )
        for earlier, earlier_labels, logprobs in self._gathers:  # a written-out loss may read its labels twice
            same = earlier.rows is view.rows and (earlier.parts, earlier.detached) == (view.parts, view.detached)
            if same and (not has_values(labels) or torch.equal(earlier_labels, labels)):
                return logprobs
        self._gathers.append((view, labels, 0 - self._loss(view, labels, options, "none", None)))
        return self._gathers[-1][2]

    def logsumexp(self, view: View) -> Tensor:
        return self._read(view, "logsumexp")

    def argmax(self, view: View) -> Tensor:
        return self._read(replace(view, detached=True), "argmax")

    def finish(self, output: Any) -> Any:
        """The output for the caller."""
        mode = self.asked.request.mode
        losses = sorted(self.losses, key=lambda loss: loss.aside)
        if losses and not (losses[0].aside and own_loss(output) is None):
            main = main_loss(self.name, losses, self.handover, mode)
            run, alignment = main.run, main.alignment
            loss = None if mode in NO_LOSS else returned_loss(self.name, output, losses[0], self.conventions, mode)
        else:
            view = returned_logits(self.name, output, self.handover)
            alignment = RowAlignment(self.handover.needs_shift, view.rows, view.grid)
            self.handover.adopt(self.options.ignore_index, view.rows.device)
            labels = alignment.to_hidden(self.handover.given, self.options.ignore_index)
            run = self._pass(view, self._targets(labels, alignment), self.asked.request, self.asked.teacher)
            loss = run.result.value.to(view.device)
            loss = alignment.to_labels(loss) if loss.ndim and mode not in NO_LOSS else loss
        self.alignment = alignment
        if run.captured is not None:
            return ChunkedOutput(teacher=Teacher(run.captured))
        return output_of(run.result, alignment, self.asked.request, output, loss)

    def _loss(self, view: View, target: Tensor, options: LossOptions, reduction: str, own_ignore: int | None) -> Tensor:
        handover, ours = self.handover, options.ignore_index
        aside = view.detached and self.differentiates  # the model only logs this one
        first = not aside and all(loss.aside for loss in self.losses)
        if options.reduction not in ("mean", reduction) and (reduction != "mean" or not first):
            raise unsupported(
                self.name, f"it reduces the loss itself, so reduction={options.reduction!r} cannot apply."
            )
        extras = self.asked.data
        if reduction == "none" and extras.token_weights is not None:
            raise unsupported(self.name, "it reduces the loss itself, so it takes no token weights.")
        view = view.pruned()
        target = target.to(view.rows.device).long()
        target = target if own_ignore in (None, ours) else target.masked_fill(target == own_ignore, ours)
        seen = target.new_full((view.grid.numel(),), ours).index_copy_(0, view.rows.flatten(), target.flatten())
        labels = seen = seen.view(view.grid)
        handover.adopt(ours if own_ignore is None else own_ignore, seen.device)

        holds = None
        alignment = handover.placement(seen.shape) if handover.source == "caller" and first else None
        if alignment is None:
            may_wait = not first or self._must_read_alignment(seen)
            alignment, holds = handover.alignment_of(seen, may_wait, gathered=own_ignore is None)
            self.conventions.lines_up |= first and may_wait and alignment is not None
            if (
                handover.source == "causal"
                and first
                and alignment is not None
                and not self.conventions.needs_own_labels
            ):
                assert holds is not None
                labels = torch.where(holds & ~torch.as_tensor(alignment.shifted), shift_left(seen, ours), seen)
                alignment.shifted = holds
        elif not handover.uses_own_labels(reduction):
            labels = alignment.to_hidden(handover.given, ours)

        request = self.asked.request
        # Without gradients, a loss that is only logged looks like the real one. So both get the request.
        asked = first or (request.mode != "loss" and not aside and self._repeats_first_loss(view, seen))
        if not asked:
            request = Request("loss", options)
        reduced = options.reduction if reduction == "mean" else reduction
        # A mean or a sum keeps a gradient of the weight's size until backward, which many small losses cannot afford.
        by_hand = not first and view.rows.numel() < sources(view.parts[0])[0].hidden.shape[-1]
        options = replace(options, reduction="none" if by_hand else reduced)
        wants_logsumexp = self.conventions.takes_logsumexp and request.mode == "loss"
        request = replace(request, options=options, logsumexp=wants_logsumexp)
        targets = self._targets(labels, alignment, holds)
        run = self._pass(view, targets, request, self.asked.teacher if asked else None)
        self.losses.append(loss := Loss(view, seen, run, alignment, reduction, own_ignore, aside))

        value = run.result.value
        if request.mode in NO_LOSS:  # the model's loss code gets zeros, and its result is dropped
            return torch.zeros(target.shape if reduction == "none" else (), device=view.device)
        if reduction == "none":
            loss.returned = value.flatten()[view.rows].to(view.device)
            return loss.returned
        if by_hand:
            value = _reduced(value, run.result.total_weight, reduced)
        loss.returned = (alignment.to_labels(value) if value.ndim and alignment else value).to(view.device)
        return loss.returned

    def _repeats_first_loss(self, view: View, labels: Tensor) -> bool:
        first = next(loss for loss in self.losses if not loss.aside)
        same = [without_casts(part) for part in view.parts] == [without_casts(part) for part in first.view.parts]
        return same and has_values(labels) and torch.equal(labels, first.labels)

    def _must_read_alignment(self, seen: Tensor) -> bool:
        """Labels of the same shape need no reading: if they do not correspond, the statistics just stay in place."""
        extras = self.asked.data
        if extras.per_token or extras.indices is not None:
            return True
        unweighted = extras.token_weights is None
        same_shape = seen.shape == self.handover.given.shape
        return not self.conventions.lines_up and not (same_shape and (unweighted or self.options.static_shapes))

    def _targets(self, labels: Tensor, alignment: Alignment | None, holds: Tensor | None = None) -> Targets:
        extras = self.asked.data
        if extras.token_weights is None and not extras.per_token and extras.indices is None:
            return Targets(labels)
        if alignment is None:
            if not self.losses and self.handover.learn(labels, None, uses_own_labels=False):
                raise Repeat
            raise unsupported(self.name, "it rearranges its labels, so token_weights and the like cannot follow them.")

        def moved(values: Tensor | None) -> Any:
            shape = self.handover.given.shape
            return None if values is None else carried(alignment.to_hidden, values.to(labels.device), shape)

        weights = extras.token_weights
        weights = None if weights is None else alignment.to_hidden(weights.to(labels.device), 0)
        if weights is not None and holds is not None:  # not read from the device, so a misfit has to show in this way
            weights = weights.where(holds, torch.nan)
        if (indices := moved(extras.indices)) is not None and indices.ndim > labels.ndim:
            ignored = self.options.ignore_index  # as in the function, a position with no target does not count
            labels = labels.masked_fill((indices.long() == ignored).flatten(labels.ndim).all(-1), ignored)
        return Targets(labels, weights, tuple(map(moved, extras.per_token)), indices, moved(extras.probabilities))

    def _pass(self, view: View, targets: Targets, request: Request, teacher: Teacher | None = None) -> HeadRun:
        if checkpoint_in_progress() is not self._checkpoint and torch.is_grad_enabled():
            raise unsupported(
                self.name,
                "it takes its loss inside a checkpoint, whose backward would build the logits. Take the head and its "
                "loss out of it: chunking saves their memory already.",
            )
        with torch.set_grad_enabled(torch.is_grad_enabled() and not view.detached):
            if len(view.parts) > 1:
                return self._pass_over_heads(view, targets, request)
            logits = None if teacher is None else teacher.logits
            run = run_head(self.name, view.parts[0], targets, request, logits, self.asked.copy_weights)
        self.kind = run.kind if run.kind != "fast" else self.kind
        return run

    def _pass_over_heads(self, view: View, targets: Targets, request: Request) -> HeadRun:
        """For stacked logits of several heads, whose tokens lie one head after another."""
        if request.mode not in ("loss", "logprobs"):
            raise unsupported(self.name, f"it stacks several heads' logits, and {request.mode} takes one head's.")
        reduction = "none" if request.mode == "logprobs" else request.options.reduction
        each = replace(request, options=replace(request.options, reduction="none" if reduction == "none" else "sum"))
        fields = [field.split(view.sizes) for field in targets[:2] if isinstance(field, Tensor)]
        results = [
            self._pass(replace(view, parts=(part,)), Targets(*(field.view(grid(part)) for field in own)), each).result
            for part, *own in zip(view.parts, *fields, strict=True)
        ]

        def whole(name: str) -> Any:
            parts = [getattr(result, name) for result in results]
            return None if parts[0] is None else torch.cat([part.flatten() for part in parts])

        total = whole("total_weight").sum()
        stats = join_stats([result.stats.map(torch.flatten) for result in results if result.stats is not None])
        return HeadRun(
            Result(_reduced(whole("value"), total, reduction), total, stats, whole("entropy"), whole("logsumexp")),
            self.kind,
        )

    def _read(self, view: View, name: str) -> Tensor:
        """Each token's logsumexp or argmax. A loss on the same logits has them already, but for the ignored tokens."""
        view = view.pruned()
        logits = tuple(map(without_casts, view.parts))
        differentiable = torch.is_grad_enabled() and not view.detached
        if (key := (name, differentiable, *logits)) not in self._reads:
            known, values = torch.zeros(view.grid, dtype=torch.bool, device=view.rows.device), None
            for loss in self.losses:
                result = loss.run.result
                if tuple(map(without_casts, loss.view.parts)) == logits and self.asked.request.mode == "loss":
                    self.conventions.takes_logsumexp |= name == "logsumexp"
                    assert result.stats is not None
                    found = result.logsumexp if name == "logsumexp" else result.stats.predictions
                    if found is not None and not (differentiable and loss.view.detached):
                        known, values = result.stats.mask, found if differentiable else found.detach()
            options = replace(self.options, ignore_index=-1, extra_stats=())
            rest = self._pass(
                view, Targets(-known.long()), Request("logprobs", options, logsumexp=name == "logsumexp")
            ).result
            assert rest.stats is not None
            others = rest.stats.predictions if rest.logsumexp is None else rest.logsumexp
            self._reads[key] = others if values is None else values.where(known, others)
        return self._reads[key].flatten()[view.rows].to(view.device)


def output_of(result: Result, alignment: Alignment | None, request: Request, output: Any, loss: Any) -> Any:
    """A pass's result at the caller's labels, beside the model's other outputs."""
    assert result.stats is not None
    ignored, shape = request.options.ignore_index, result.stats.mask.shape
    stats = result.stats if alignment is None else alignment.stats_to_labels(result.stats, ignored)
    if request.mode not in NO_LOSS:
        return build_output(output, loss, stats, result.total_weight)
    fields = {
        "logprobs": (result.value, -torch.inf if result.indices is not None else 0),
        "entropy": (result.entropy, 0),
        "indices": (result.indices, ignored),
    }
    return ChunkedOutput(
        stats=stats,
        **{
            name: values if alignment is None else carried(alignment.to_labels, values, shape, fill)
            for name, (values, fill) in fields.items()
            if values is not None
        },
    )


def _reduced(losses: Tensor, total_weight: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() * (total_weight.reciprocal().masked_fill(total_weight == 0, 0) if reduction == "mean" else 1)
