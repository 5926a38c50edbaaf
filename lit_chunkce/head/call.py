"""One forward of a model with labels.

1. The model runs with lazy logits. Whatever it reads from them, ``ModelCall`` computes in a pass over the head.
2. ``finish`` gets the model's output. If the model took no loss, the logits that it returned are scored now.
3. The statistics are moved from the hidden states' positions to the caller's labels.

The request applies to the model's first loss. Any later one, as in multi-token prediction, is a plain cross-entropy.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_chunkce._compat.capture import checkpoint_in_progress, has_values, inside_autograd_function
from lit_chunkce.batch import Batch
from lit_chunkce.head.capture.expression import Expression, grid, sources, without_casts
from lit_chunkce.head.capture.view import View
from lit_chunkce.head.conventions import CallLabels, Repeat
from lit_chunkce.head.errors import unsupported
from lit_chunkce.head.labels import Alignment, RowAlignment, TokenData, shift_left
from lit_chunkce.head.losses import FromLoss, Loss, extra_losses, main_loss, returned_logits, returned_loss
from lit_chunkce.head.output import NO_LOSS, ChunkedOutput, add_extra_losses, output_of, own_loss
from lit_chunkce.head.run import HeadRun, run_head
from lit_chunkce.ops.checks import check_labels
from lit_chunkce.ops.functional import join_stats
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.request import Request, Result, Targets


class Teacher:
    """A teacher's final logits, not yet computed. It is opaque, so that wrappers cast nothing inside it."""

    def __init__(self, logits: Expression) -> None:
        self.logits = logits


class ModelTask(NamedTuple):
    """A ``Request``, and what only a model needs besides."""

    request: Request
    data: TokenData = TokenData()
    teacher: Teacher | None = None
    force_shift: bool = False  # shift the labels even if the model's own loss does not
    must_shift: bool = False  # refuse if it does not
    looks_shifted: bool = False  # refuse if it does
    is_direct: bool = False  # the caller called the model itself, and expects a bare loss where it returns one
    copy_weights: bool = False  # for "capture": FSDP frees them when the forward ends
    # Under sequence parallelism: from a slice's output and extra losses to those of the whole batch.
    join: Callable[[Any, dict[str, Tensor]], tuple[Any, dict[str, Tensor]]] | None = None

    def with_batch(self, batch: Batch, is_first: bool) -> "ModelTask":
        """With what the reader has found besides the labels. A first call waits, so that the head can name faults."""
        # A caller who wants log-probabilities weights them afterwards.
        weights = None if self.request.mode in NO_LOSS else batch.weights
        is_known = not is_first and weights is batch.weights and self.data.indices is None
        data = self.data._replace(token_weights=weights, known=batch.known if is_known else None)
        return self._replace(data=data, looks_shifted=batch.looks_shifted)


class ModelCall:
    def __init__(self, name: str, task: ModelTask, call_labels: CallLabels) -> None:
        check_labels(call_labels.given, task.data.token_weights)
        self.name, self.task, self.call_labels = name, task, call_labels
        self.options, self.conventions = task.request.options, call_labels.conventions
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
        if self.task.request.mode not in NO_LOSS and (changes_loss or self.task.request.mode != "loss"):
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
        mode, extra = self.task.request.mode, dict[str, Tensor]()
        losses = sorted(self.losses, key=lambda loss: loss.only_logged)
        if losses and not (losses[0].only_logged and own_loss(output) is None):
            main = main_loss(self.name, losses, self.call_labels, mode)
            run, alignment = main.run, main.alignment
            loss = None if mode in NO_LOSS else returned_loss(self.name, output, losses[0], self.conventions, mode)
        else:
            view = returned_logits(self.name, output, self.call_labels)
            alignment = RowAlignment(self.call_labels.needs_shift, view.rows, view.grid)
            self.call_labels.adopt(self.options.ignore_index, view.rows.device)
            labels = alignment.to_hidden(self.call_labels.given, self.options.ignore_index)
            targets = self._targets(labels, alignment)._replace(known=self.task.data.known)
            run = self._pass(view, targets, self.task.request, self.task.teacher)
            if mode not in NO_LOSS:
                output, extra = extra_losses(self.name, output)
            loss = run.result.value.to(view.device)
            loss = alignment.to_labels(loss) if loss.ndim and mode not in NO_LOSS else loss
        self.alignment = alignment
        if run.captured is not None:
            return ChunkedOutput(teacher=Teacher(run.captured))
        result = output_of(run.result, alignment, self.task.request, output, loss)
        if self.task.join is not None:
            result, extra = self.task.join(result, extra)
        add_extra_losses(result, extra, self.task.request)
        return result

    def _loss(self, view: View, target: Tensor, options: LossOptions, reduction: str, own_ignore: int | None) -> Tensor:
        call_labels, ours = self.call_labels, options.ignore_index
        only_logged = view.detached and self.differentiates  # the model only logs this one
        first = not only_logged and all(loss.only_logged for loss in self.losses)
        if options.reduction not in ("mean", reduction) and (reduction != "mean" or not first):
            raise unsupported(
                self.name, f"it reduces the loss itself, so reduction={options.reduction!r} cannot apply."
            )
        extras = self.task.data
        if reduction == "none" and extras.token_weights is not None:
            raise unsupported(self.name, "it reduces the loss itself, so it takes no token weights.")
        view = view.pruned()
        target = target.to(view.rows.device).long()
        target = target if own_ignore in (None, ours) else target.masked_fill(target == own_ignore, ours)
        seen = target.new_full((view.grid.numel(),), ours).index_copy_(0, view.rows.flatten(), target.flatten())
        labels = seen = seen.view(view.grid)
        call_labels.adopt(ours if own_ignore is None else own_ignore, seen.device)

        holds = None
        alignment = call_labels.placement(seen.shape) if call_labels.source == "caller" and first else None
        if alignment is None:
            may_wait = not first or self._must_read_alignment(seen)
            alignment, holds = call_labels.alignment_of(seen, may_wait, gathered=own_ignore is None)
            self.conventions.lines_up |= first and may_wait and alignment is not None
            if (
                call_labels.source == "causal"
                and first
                and alignment is not None
                and not self.conventions.needs_own_labels
            ):
                assert holds is not None
                labels = torch.where(holds & ~torch.as_tensor(alignment.shifted), shift_left(seen, ours), seen)
                alignment.shifted = holds
        elif not call_labels.uses_own_labels(reduction):
            labels = alignment.to_hidden(call_labels.given, ours)

        request = self.task.request
        # Without gradients, a loss that is only logged looks like the real one. So both get the request.
        is_served = first or (request.mode != "loss" and not only_logged and self._repeats_first_loss(view, seen))
        if not is_served:
            request = Request("loss", options)
        reduced = options.reduction if reduction == "mean" else reduction
        # A mean or a sum keeps a gradient of the weight's size until backward, which many small losses cannot afford.
        by_hand = not first and view.rows.numel() < sources(view.parts[0])[0].hidden.shape[-1]
        options = replace(options, reduction="none" if by_hand else reduced)
        wants_logsumexp = self.conventions.takes_logsumexp and request.mode == "loss"
        request = replace(request, options=options, logsumexp=wants_logsumexp)
        targets = self._targets(labels, alignment, holds)
        if first and own_ignore is not None:
            # A call without known labels waits anyway, so reading this there spares the next call a wait.
            may_read = extras.known is not None or not (options.static_shapes or seen.is_cpu)
            if holds is not None and self.conventions.keeps_labels is None and may_read and has_values(holds):
                self.conventions.keeps_labels = bool(holds)
            if (labels is not seen and holds is None) or (holds is not None and self.conventions.keeps_labels):
                targets = targets._replace(known=extras.known)
        run = self._pass(view, targets, request, self.task.teacher if is_served else None)
        self.losses.append(loss := Loss(view, seen, run, alignment, reduction, own_ignore, only_logged))

        value = run.result.value
        if request.mode in NO_LOSS:  # the model's loss code gets zeros, and its result is dropped
            return torch.zeros(target.shape if reduction == "none" else (), device=view.device)
        if first and self.conventions.marks_loss:
            value = value.as_subclass(FromLoss)
        if reduction == "none":
            loss.returned = value.flatten()[view.rows].to(view.device)
            return loss.returned
        if by_hand:
            value = _reduced(value, run.result.total_weight, reduced)
        loss.returned = (alignment.to_labels(value) if value.ndim and alignment else value).to(view.device)
        return loss.returned

    def _repeats_first_loss(self, view: View, labels: Tensor) -> bool:
        first = next(loss for loss in self.losses if not loss.only_logged)
        same = [without_casts(part) for part in view.parts] == [without_casts(part) for part in first.view.parts]
        return same and has_values(labels) and torch.equal(labels, first.labels)

    def _must_read_alignment(self, seen: Tensor) -> bool:
        """Labels of the same shape need no reading: if they do not correspond, the statistics just stay in place."""
        extras = self.task.data
        if extras.per_token or extras.indices is not None:
            return True
        unweighted = extras.token_weights is None
        same_shape = seen.shape == self.call_labels.given.shape
        return not self.conventions.lines_up and not (same_shape and (unweighted or self.options.static_shapes))

    def _targets(self, labels: Tensor, alignment: Alignment | None, holds: Tensor | None = None) -> Targets:
        extras = self.task.data
        if extras.token_weights is None and not extras.per_token and extras.indices is None:
            return Targets(labels)
        if alignment is None:
            if not self.losses and self.call_labels.learn(labels, None, uses_own_labels=False):
                raise Repeat
            raise unsupported(self.name, "it rearranges its labels, so token_weights and the like cannot follow them.")
        targets = extras.targets(labels, alignment, self.call_labels.given.shape, self.options.ignore_index)
        if targets.token_weights is None or holds is None:
            return targets
        # Whether the labels line up was not read from the device, so a misfit has to show as NaN.
        return targets._replace(token_weights=targets.token_weights.where(holds, torch.nan))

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
            run = run_head(self.name, view.parts[0], targets, request, logits, self.task.copy_weights)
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
                if tuple(map(without_casts, loss.view.parts)) == logits and self.task.request.mode == "loss":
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


def _reduced(losses: Tensor, total_weight: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() * (total_weight.reciprocal().masked_fill(total_weight == 0, 0) if reduction == "mean" else 1)
