"""Which logits a lazy tensor stands for, and how they are laid out.

Slices, reshapes and transposes never touch the logits' formula. They act on ``rows``, a small tensor that says for each
position which token it shows, and on the place of the vocabulary among the dimensions.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lit_chunkce.head.capture.expression import Expression, Source, Step, at_rows, grid, joined


@dataclass(frozen=True)
class View:
    parts: tuple[Expression, ...]  # several where the logits of different heads were stacked
    rows: Tensor  # each position's place among the flattened tokens of the parts, one part after another
    vocab: int
    axis: int  # the vocabulary's place among the dimensions
    dtype: torch.dtype
    device: torch.device
    in_order: bool = True  # ``rows`` counts up through all tokens
    log_sign: int = 0  # 1 after log_softmax, and -1 if that was negated
    detached: bool = False
    # These two differ from token to token, so no step can hold them. Only a logsumexp may follow.
    offset: Tensor | None = None  # [..., 1], added to each position's logits
    excluded: Tensor | None = None  # [..., V] bool: these logits were set to -inf

    @classmethod
    def of(cls, source: Source) -> "View":
        hidden, shape = source.hidden, source.hidden.shape[:-1]
        rows = torch.arange(shape.numel(), device=hidden.device).view(shape)
        return cls((source,), rows, source.vocab, rows.ndim, source.autocast_dtype or hidden.dtype, hidden.device)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.rows.shape[: self.axis], self.vocab, *self.rows.shape[self.axis :]])

    @property
    def is_adjusted(self) -> bool:
        return self.offset is not None or self.excluded is not None

    @property
    def grid(self) -> torch.Size:
        """The shape of the tokens that ``rows`` points into."""
        return grid(self.parts[0]) if len(self.parts) == 1 else torch.Size([sum(self.sizes)])

    @property
    def sizes(self) -> list[int]:
        return [grid(part).numel() for part in self.parts]

    def then(self, name: str, function: Callable[..., Tensor], *args: Any, **changes: Any) -> "View":
        return replace(self, parts=tuple(Step(name, function, (part, *args), {}) for part in self.parts), **changes)

    def reshaped(self, shape: torch.Size) -> "View | None":
        """None if the new shape mixes the vocabulary with the positions."""
        before = self.shape[: self.axis].numel()
        for axis in reversed(range(len(shape))):
            if shape[axis] == self.vocab and shape[:axis].numel() == before:
                return replace(self, rows=self.rows.reshape(shape[:axis] + shape[axis + 1 :]), axis=axis)
        return None

    def permuted(self, order: list[int]) -> "View":
        leading = [dim - (dim > self.axis) for dim in order if dim != self.axis]
        in_order = self.in_order and leading == sorted(leading)
        return replace(self, rows=self.rows.permute(leading), axis=order.index(self.axis), in_order=in_order)

    def selected(self, rows: Tensor, axis: int | None = None) -> "View":
        """``rows`` is some of this view's, each at most once."""
        return replace(self, rows=rows, axis=rows.ndim if axis is None else axis, in_order=False)

    def pruned(self) -> "View":
        """Without the parts that no position shows. With several parts this waits for the device."""
        if len(self.parts) == 1 or not self.rows.numel():
            return self
        ends = list(itertools.accumulate(self.sizes))
        part = torch.bucketize(self.rows.contiguous(), self.rows.new_tensor(ends), right=True)
        used = part.unique().tolist()
        dropped = itertools.accumulate(0 if index in used else size for index, size in enumerate(self.sizes))
        rows = self.rows - self.rows.new_tensor(list(dropped))[part]
        return replace(self, parts=tuple(self.parts[index] for index in used), rows=rows)

    def compacted(self) -> "View | None":
        """With one row of hidden states for each position, so positions may repeat. None for several heads."""
        view = self.pruned()
        if len(view.parts) > 1:
            return None
        rows = torch.arange(view.rows.numel(), device=view.rows.device).view(view.rows.shape)
        return replace(view, parts=(at_rows(view.parts[0], view.rows),), rows=rows, in_order=True)


def join_views(views: list[View], join: Callable[[list[Tensor], int], Tensor], dim: int) -> View | None:
    """``torch.cat`` or ``torch.stack`` along a dimension of the positions. None if the views do not fit together."""
    first = views[0]
    traits = {(view.vocab, view.axis - view.rows.ndim, view.log_sign, view.detached) for view in views}
    if traits != {(first.vocab, 0, first.log_sign, first.detached)}:
        return None
    offsets = itertools.accumulate((sum(view.sizes) for view in views), initial=0)
    rows = join([view.rows + offset for view, offset in zip(views, offsets, strict=False)], dim)
    parts = tuple(part for view in views for part in view.parts)
    # Calls of one head become one call. Otherwise each would make a gradient of the weight's size.
    if len(parts) == len(views) and joined(list(parts), lambda hidden: hidden[0]) is not None:
        whole = joined([at_rows(view.parts[0], view.rows) for view in views], lambda hidden: join(hidden, dim))
        assert whole is not None
        rows = torch.arange(rows.numel(), device=rows.device).view(rows.shape)
        return replace(first, parts=(whole,), rows=rows, axis=rows.ndim, in_order=True)
    return replace(first, parts=parts, rows=rows, axis=rows.ndim, in_order=False)
