"""When a model's forward has ended: which of its losses the statistics describe, or which logits are left to score."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lit_chunkce._compat.capture import has_values
from lit_chunkce.head.capture.expression import joined, sources
from lit_chunkce.head.capture.view import View, join_views
from lit_chunkce.head.conventions import CallLabels, Conventions, Repeat
from lit_chunkce.head.errors import unsupported
from lit_chunkce.head.labels import Alignment
from lit_chunkce.head.output import is_real, lazy_logits_in, named_parts, own_loss
from lit_chunkce.head.run import HeadRun
from lit_chunkce.model.flow import tensors_in
from lit_chunkce.ops.functional import join_stats
from lit_chunkce.ops.stats import TokenStats, masked_value, present_fields

_LIKE_LOSS = re.compile(r"loss|aux|penalt|regulari")


class FromLoss(Tensor):
    """Marks what a model computes from its cross-entropy, in a call without the gradients that would show it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_detached = func in (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return result.as_subclass(Tensor) if is_detached else result


@dataclass(eq=False)
class Loss:
    """One loss that the model took. Its tensors are shaped like the head's tokens."""

    view: View
    labels: Tensor  # as the model gave them
    run: HeadRun
    alignment: Alignment | None
    reduction: str  # the model's
    own_ignore_index: int | None  # None for a gather, which ignores nothing
    only_logged: bool  # taken without gradients in a call that has them
    returned: Tensor | None = None  # what the model got

    def with_stats(self, stats: TokenStats, total_weight: Tensor, labels: Tensor) -> "Loss":
        result = self.run.result._replace(stats=stats, total_weight=total_weight)
        return replace(self, run=self.run._replace(result=result), labels=labels)


def main_loss(name: str, losses: list[Loss], call_labels: CallLabels, mode: str) -> Loss:
    """Raises ``Repeat`` if the losses show that the model was handed its labels in the wrong form."""
    first, several = losses[0], len(losses) > 1
    main = _main_among(losses, call_labels) if several else first
    if (main is not first or first.only_logged) and mode != "loss":
        raise unsupported(name, f"{mode} needs its first loss to cover all of its labels. Take that one in one piece.")
    replaced = call_labels.source != "model" and not call_labels.uses_own_labels(first.reduction)
    call_labels.conventions.needs_own_labels |= several
    own = call_labels.uses_own_labels(first.reduction)
    own_ignore_index = first.own_ignore_index if several or first.reduction != "mean" else None
    if call_labels.learn(main.labels, own_ignore_index, own) or (several and replaced):
        raise Repeat

    if main.own_ignore_index is None:
        main = _without_ignored(main, call_labels)
    source, given = call_labels.source, call_labels.given
    if (source == "caller" and (own or main.alignment is None)) or (source == "causal" and several):
        place = call_labels.placement(main.labels.shape)
        if place is None or (has_values(given) and not place.fits(given, main.labels, call_labels.ignore_index)):
            raise unsupported(
                name,
                f"the labels of its own loss, {tuple(main.labels.shape)}, do not line up with those given, "
                f"{tuple(given.shape)}, which cannot take their place. Give 'labels' in the form that it expects, and "
                "name its parameter for them with label_argument=.",
            )
    return main


def _main_among(losses: list[Loss], call_labels: CallLabels) -> Loss:
    """The first loss over all of the caller's labels. Failing that, the first head's losses as pieces of one."""
    given, first = call_labels.given, losses[0]

    def aligned(loss: Loss) -> Loss:
        loss.alignment = call_labels.alignment_of(loss.labels, True, gathered=loss.own_ignore_index is None)[0]
        return loss

    whole = [loss for loss in losses if loss.view.rows.numel() >= given.numel() - given[..., :1].numel()]
    for loss in whole:
        if aligned(loss).alignment is not None:
            return loss
    pieces = [loss for loss in losses if joined([first.view.parts[0], loss.view.parts[0]], lambda hidden: hidden[0])]
    if first in whole or len(pieces) == 1 or first.run.result.stats is None:
        return first
    parts = [loss.run.result.stats for loss in pieces if loss.run.result.stats is not None]
    if all(sources(loss.view.parts[0]) == sources(first.view.parts[0]) for loss in pieces):
        stats = functools.reduce(_overlaid, parts)
    elif len({part.mask.shape[:-1] for part in parts}) == 1:
        stats = join_stats(parts)
    else:
        stats = join_stats([part.map(torch.flatten) for part in parts])
    total = torch.stack([loss.run.result.total_weight for loss in pieces]).sum()
    return aligned(first.with_stats(stats, total, stats.labels))


def _overlaid(under: TokenStats, over: TokenStats) -> TokenStats:
    fields = present_fields(under).items()
    return TokenStats(**{name: value.where(under.mask, getattr(over, name)) for name, value in fields})


def _without_ignored(loss: Loss, call_labels: CallLabels) -> Loss:
    """A gather scores the ignored positions too. The model masks them afterwards, and so do the statistics."""
    stats, ignored = loss.run.result.stats, call_labels.ignore_index
    if stats is None or loss.alignment is None or not call_labels.reach_model:
        return loss
    counted = stats.mask & (loss.alignment.to_hidden(call_labels.given, ignored) != ignored)
    fields = present_fields(stats).items()
    stats = TokenStats(**{name: value.masked_fill(~counted, masked_value(name, ignored)) for name, value in fields})
    return loss.with_stats(stats, counted.sum().to(stats.nll.dtype), stats.labels)


def returned_loss(name: str, output: Any, first: Loss, conventions: Conventions, mode: str) -> Tensor:
    """The loss among the outputs of a model that took a cross-entropy."""
    loss, ours = own_loss(output), first.returned
    assert ours is not None
    if isinstance(output, (tuple, list)) and named_parts(output) is None:
        loss = _loss_in_tuple(name, output, ours, conventions)
    if loss is None:
        raise unsupported(name, "it computes a cross-entropy, but returns no 'loss'.")
    if mode != "loss" and ours.grad_fn is not None and not _depends_on(loss, ours):
        raise unsupported(
            name, f"{mode} replaces its first cross-entropy, which is no part of the loss that it returns."
        )
    return loss  # type: ignore[no-any-return]


def _loss_in_tuple(name: str, output: Any, ours: Tensor, conventions: Conventions) -> Tensor | None:
    """A tuple does not name its loss. It is the one part that was computed from ``ours``, the cross-entropy."""
    floats = {place: part for place, part in enumerate(output) if is_real(part) and part.is_floating_point()}
    parts = {place: part for place, part in floats.items() if part.numel() == 1}
    parts = parts or {place: part for place, part in floats.items() if part.numel() == ours.numel()}
    if len(parts) > 1 and (ours.grad_fn is not None or isinstance(ours, FromLoss)):
        is_marked, conventions.marks_loss = isinstance(ours, FromLoss), False
        places = [
            i for i, part in parts.items() if (isinstance(part, FromLoss) if is_marked else _depends_on(part, ours))
        ]
        if len(places) != 1:
            raise unsupported(name, "it is unclear which of its outputs is the loss. Return a dict with 'loss'.")
        conventions.loss_position = places[0]
        if is_marked:  # the caller must get plain tensors
            raise Repeat
    if conventions.loss_position in parts:
        return parts[conventions.loss_position]  # type: ignore[no-any-return]
    loss = next((part for part in parts.values() if part is ours or len(parts) == 1), None)
    if loss is None and parts:
        conventions.marks_loss = True
        raise Repeat
    return loss


def _depends_on(result: Tensor, source: Tensor) -> bool:
    pending: list[Any] = [result.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) is source.grad_fn:
            return True
        if node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False


def returned_logits(name: str, output: Any, call_labels: CallLabels) -> View:
    """For a model that took no loss: its logits, with one position for each label."""
    shape = call_labels.given.shape
    views = [logits.view_ for logits in {id(logits): logits for logits in lazy_logits_in(output)}.values()]
    if len(views) > 1 and sum(view.rows.numel() for view in views) == shape.numel():  # chunks along the sequence
        whole = (
            join_views(views, torch.cat, views[0].rows.ndim - 1)
            if len({v.rows.shape[:-1] for v in views}) == 1
            else None
        )
        views = views if whole is None else [whole]
    if len(views) != 1:
        raise unsupported(
            name,
            f"it takes no cross-entropy of its head, and returns {len(views)} sets of logits. Return the logits to "
            "score, stacked if there are several, or take their losses in its forward.",
        )
    if call_labels.source != "caller" and own_loss(output) is not None:
        raise unsupported(name, "its loss does not come from this head. Name the right one with head=.")
    view = views[0].pruned()
    if view.rows.ndim == 1 and view.rows.numel() == shape.numel():  # flattened, ready for a loss
        view = replace(view, rows=view.rows.view(shape))
    if view.rows.shape != shape or view.log_sign < 0:
        raise ValueError(
            f"{name} returns logits of shape {tuple(view.shape)} for labels of {tuple(shape)}. "
            "If it computes its own loss, name the parameter for its targets with label_argument=."
        )
    return view


def extra_losses(name: str, output: Any) -> tuple[Any, dict[str, Tensor]]:
    """For a model that took no cross-entropy: its output without the losses that it returns, and those by name."""
    named = named_parts(output)
    parts = named if named is not None else dict(enumerate(output)) if isinstance(output, (tuple, list)) else {}
    losses: dict[str, Tensor] = {}
    kept: dict[Any, Any] = dict(parts)
    for key, part in parts.items():
        scalars = _scalars(str(key), part)
        if isinstance(key, str) and key.endswith(("loss", "losses")):
            shapes = [tuple(x.shape) for x in tensors_in(part) if is_real(x) and x.requires_grad and x.numel() > 1]
            if shapes:
                raise unsupported(
                    name,
                    f"its output {key!r} has shape {shapes[0]}, so it is unclear how it adds to the loss. Reduce it to "
                    "a scalar, or detach it if it is only logged.",
                )
        if scalars and isinstance(key, str) and _LIKE_LOSS.search(key):
            losses |= scalars
            del kept[key]
        elif any(scalar.requires_grad for scalar in scalars.values()):
            raise unsupported(
                name,
                f"its output {key!r} is a scalar with a gradient, which no loss would train. Return a dict with "
                "'logits' and 'aux_loss' to have it added, or detach it if it is only logged.",
            )
    return (kept if losses else output), losses


def _scalars(name: str, value: Any) -> dict[str, Tensor]:
    if isinstance(value, (Mapping, list, tuple)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {path: scalar for key, item in items for path, scalar in _scalars(f"{name}/{key}", item).items()}
    return {name: value} if is_real(value) and value.is_floating_point() and value.shape in ((), (1,)) else {}
