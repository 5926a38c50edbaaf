"""One forward with labels: catch the model's own cross-entropy, or finish off a model that has none."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce.heads.eager import eager
from lit_chunkce.heads.errors import unsupported
from lit_chunkce.heads.labels import Alignment, align, infer_alignment, shift_left
from lit_chunkce.heads.output import named_parts, own_loss, placeholders_in
from lit_chunkce.heads.placeholder import Placeholder
from lit_chunkce.heads.run import HeadRun, run_head
from lit_chunkce.heads.task import Task
from lit_chunkce.ops.checks import check_labels


class OtherIgnoreIndex(Exception):
    """The model counts tokens itself, by an ignore index that the labels it was given did not use."""


class Session:
    """``labels`` are the caller's, and ``needs_shift`` says whether they line up with the inputs.

    ``source`` says whose labels the loss uses: "model" (whatever its code makes of them), "causal" (the same,
    but shifted if the model did not), or "caller".
    """

    def __init__(self, name: str, head: nn.Module, task: Task, labels: Tensor, needs_shift: bool, source: str) -> None:
        check_labels(labels, task.token_weights)
        self.name, self.head, self.task, self.source = name, head, task, source
        self.labels, self.needs_shift = labels.long(), needs_shift
        self.expected_ignore_index: int | None = None  # set where we made the labels that the model got
        self.run: HeadRun | None = None
        self.alignment: Alignment | None = None
        self.loss: Tensor | None = None

    @eager
    def cross_entropy(
        self,
        logits: Placeholder,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: Any = None,
        ignore_index: int = -100,
        reduce: Any = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """Stands in for ``F.cross_entropy``."""
        recording, options = logits.recording, self.task.options
        if self.run is not None:
            raise unsupported(self.name, "it takes more than one cross-entropy of its head's logits.")
        if target.is_floating_point() or size_average is not None or reduce is not None:
            raise unsupported(self.name, "its cross-entropy has soft targets, size_average or reduce.")
        if recording.word_axis != min(1, recording.rows.ndim) or recording.rows.shape != target.shape:
            raise ValueError(
                f"{self.name} compares logits of {tuple(logits.shape)} with labels of {tuple(target.shape)}."
            )
        if self.expected_ignore_index not in (None, ignore_index) and reduction != "mean":
            raise OtherIgnoreIndex(ignore_index)
        if (weight is not None and options.class_weights is not None) or (label_smoothing and options.label_smoothing):
            raise unsupported(self.name, "it applies class weights or label smoothing itself, so do not give them too.")
        if reduction != "mean" and options.reduction not in ("mean", reduction):
            raise unsupported(
                self.name, f"it reduces the loss itself, so reduction={options.reduction!r} cannot apply."
            )
        if reduction == "none" and (self.source == "caller" or self.task.token_weights is not None):
            raise unsupported(self.name, "it reduces the loss itself, so it takes only 'labels', and no token weights.")

        hidden, ours = recording.hidden, options.ignore_index
        target = target.to(hidden.device).long().masked_fill(target.to(hidden.device) == ignore_index, ours)
        seen = target.new_full((hidden.shape[:-1].numel(),), ours).index_copy_(
            0, recording.rows.flatten(), target.flatten()
        )
        seen = seen.view(hidden.shape[:-1])
        given = self.labels.to(hidden.device)
        self.labels = given = given.masked_fill(given == ignore_index, ours)
        if self.source == "caller":
            seen = self._place_labels(hidden)
        else:
            self.alignment = infer_alignment(given, seen, ours, may_wait=not options.static_shapes)
            if self.source == "causal" and self.alignment is not None:
                seen = torch.where(torch.as_tensor(self.alignment.shifted), seen, shift_left(seen, ours))
                self.alignment.shifted = True

        options = replace(
            options,
            reduction=options.reduction if reduction == "mean" else reduction,
            class_weights=options.class_weights if weight is None else weight,
            label_smoothing=label_smoothing or options.label_smoothing,
        )
        loss = self._run(logits, seen, replace(self.task, options=options))
        if loss is None:  # log-probabilities or a capture: the model's loss code gets a zero, and its result is dropped
            return torch.zeros(target.shape if reduction == "none" else (), device=recording.device)
        if reduction == "none":
            return loss.flatten()[recording.rows].to(recording.device)
        self.loss = (self.to_labels(loss) if loss.ndim else loss).to(recording.device)
        return self.loss

    @eager
    def finish(self, output: Any) -> Tensor | None:
        """The model's loss. If it computed none, the head runs now."""
        if self.run is not None:
            loss = own_loss(output)
            if isinstance(output, (tuple, list)) and named_parts(output) is None and self.loss is not None:
                loss = self._loss_in_tuple(output, self.loss)
            if loss is None and self.task.temperature is None and not self.task.capture:
                raise unsupported(self.name, "it computes a cross-entropy, but returns no 'loss'.")
            return loss  # type: ignore[no-any-return]

        found = placeholders_in(output)
        if len(found) != 1:
            raise unsupported(
                self.name, f"it takes no cross-entropy of its head, and returns {len(found)} sets of logits."
            )
        if self.source != "caller" and own_loss(output) is not None:
            raise unsupported(self.name, "its loss does not come from this head. Name the right one with head=.")
        logits = found[0]
        recording = logits.recording
        rows, hidden, ignore_index = recording.rows, recording.hidden, self.task.options.ignore_index
        if rows.shape != self.labels.shape:
            raise ValueError(
                f"{self.name} returns logits of shape {tuple(logits.shape)} for labels of {tuple(self.labels.shape)}. "
                "If it computes its own loss, name the parameter for its targets with label_argument=."
            )
        self.alignment = _Gathered(self.needs_shift, rows, hidden.shape[:-1])
        loss = self._run(logits, self.alignment.to_hidden(self.labels.to(hidden.device), ignore_index), self.task)
        return self.to_labels(loss) if loss is not None and loss.ndim else loss

    def to_labels(self, per_hidden: Tensor) -> Tensor:
        return per_hidden if self.alignment is None else self.alignment.to_labels(per_hidden)

    def _loss_in_tuple(self, output: Any, ours: Tensor) -> Any:
        """A tuple does not name its loss. It is the one part that was computed from the cross-entropy."""
        parts = [part for part in output if isinstance(part, Tensor) and part.numel() == ours.numel()]
        if len(parts) > 1 and ours.grad_fn is not None:
            parts = [part for part in parts if _depends_on(part, ours)]
            if len(parts) != 1:
                raise unsupported(
                    self.name, "it is unclear which of its outputs is the loss. Return a dict with 'loss'."
                )
        return next((part for part in parts if part is ours), parts[0] if parts else None)

    def _place_labels(self, hidden: Tensor) -> Tensor:
        self.alignment = align(self.labels.shape, hidden.shape[:-1], self.needs_shift)
        if self.alignment is None:
            raise ValueError(
                f"{self.name} gives its head hidden states of shape {tuple(hidden.shape)}, which do not line up with "
                f"shift_labels of {tuple(self.labels.shape)}. Give 'labels' instead."
            )
        return self.alignment.to_hidden(self.labels, self.task.options.ignore_index)

    def _run(self, logits: Placeholder, labels: Tensor, task: Task) -> Tensor | None:
        recording = logits.recording
        if task.token_weights is not None:
            if self.alignment is None:
                raise unsupported(self.name, "it rearranges its labels, so token_weights cannot follow them.")
            task = replace(task, token_weights=self.alignment.to_hidden(task.token_weights.to(labels.device), 0))
        with recording.autocast():
            self.run = run_head(self.name, self.head, recording.hidden, recording.steps, labels, task)
        return None if self.run.result is None or task.temperature is not None else self.run.result.value


def _depends_on(result: Tensor, source: Tensor) -> bool:
    pending, seen = [result.grad_fn], {None}
    while pending:
        if (node := pending.pop()) is source.grad_fn:
            return True
        if node is not None and node not in seen:
            seen.add(node)  # type: ignore[arg-type]
            pending += [parent for parent, _ in node.next_functions]
    return False


class _Gathered(Alignment):
    """For returned logits, whose positions are ``rows`` of the hidden states."""

    def __init__(self, shifted: bool, rows: Tensor, hidden_shape: torch.Size) -> None:
        super().__init__(shifted)
        self.rows, self.grid = rows, hidden_shape

    def to_hidden(self, per_label: Tensor, fill: int) -> Tensor:
        values = super().to_hidden(per_label, fill).flatten()
        return values.new_full((self.grid.numel(),), fill).index_copy_(0, self.rows.flatten(), values).view(self.grid)

    def to_labels(self, per_hidden: Tensor, fill: int = 0) -> Tensor:
        return super().to_labels(per_hidden.flatten()[self.rows], fill)
