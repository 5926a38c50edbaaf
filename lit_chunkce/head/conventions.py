"""Hand labels to a model in the form that its own loss expects, and read from that loss what it made of them.

Models differ in their ignore index, and in whether they shift their labels. Neither shows before a forward. So the
first call assumes the usual. If the model's loss says otherwise, ``Conventions`` notes that, and the call is repeated.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lit_chunkce._compat.capture import has_values
from lit_chunkce.head.labels import Alignment, align, shift_left, shift_right
from lit_chunkce.ops.checks import check_labels

# How labels get to the model: not at all, as its ``labels``, as the parameter that ``label_argument`` names, or as that
# parameter and in the model's own form already, because the caller gave them by that name.
Route = Literal["none", "labels", "argument", "verbatim"]


class Repeat(Exception):
    """The call rested on a wrong guess, such as the form of the labels. The conventions now say what is right."""


@dataclass
class Conventions:
    """What earlier calls have shown about a model's own loss."""

    ignore_index: int
    shifts: bool | None = None  # whether it shifts the labels that it is handed
    needs_own_labels: bool = False  # it takes several losses, or ignores labels of its own accord
    masks_checked: bool = False
    loss_position: int | None = None  # in a tuple of outputs
    marks_loss: bool = False  # for one call without gradients, to find that position
    lines_up: bool = False  # its labels were found to be the caller's, so that need not be read from the device again
    takes_logsumexp: bool = False
    keeps_labels: bool | None = None  # its first loss counts no token that the caller's labels do not
    shift_checked: bool = False


class CallLabels:
    """One call's labels. ``given`` are the caller's, and ``handed`` what the model gets.

    ``source`` says whose labels the first loss uses: "model" (whatever its code makes of them), "causal" (the same, but
    shifted if the model did not), or "caller".
    """

    def __init__(
        self,
        given: Tensor,
        needs_shift: bool,
        route: Route,
        conventions: Conventions,
        ignore_index: int,
        force_shift: bool = False,
    ) -> None:
        check_labels(given, None)
        self.given, self.needs_shift, self.route = given.long(), needs_shift, route
        self.conventions, self.ignore_index = conventions, ignore_index
        self.reach_model = route != "none"  # or they are its inputs, which the caller may note
        self.handed, self.source = self.given, "model"
        self.shifted_back = route in ("labels", "argument") and bool(conventions.shifts) and not needs_shift
        if self.shifted_back:  # the last target has no place among unshifted labels
            self.handed, self.source = shift_right(self.given, ignore_index), "caller"
        elif route == "none" or (route == "labels" and not needs_shift):
            self.source = "caller"
        elif route == "argument" and needs_shift and not conventions.shifts:
            self.handed = shift_left(self.given, ignore_index)
        elif force_shift and needs_shift:
            self.source = "causal"

    def for_the_model(self) -> Tensor:
        own = self.conventions.ignore_index
        return (
            self.handed if own == self.ignore_index else self.handed.masked_fill(self.handed == self.ignore_index, own)
        )

    def adopt(self, own_ignore_index: int, device: torch.device) -> None:
        """Labels that the model ignores do not count for the caller either."""
        self.given, self.handed = self.given.to(device), self.handed.to(device)
        if own_ignore_index != self.ignore_index:
            self.given, self.handed = (
                x.masked_fill(x == own_ignore_index, self.ignore_index) for x in (self.given, self.handed)
            )

    def uses_own_labels(self, reduction: str) -> bool:
        """Whether the model's code depends on its labels beyond one loss, so that the caller's cannot replace them."""
        counts_itself = reduction == "none" or (reduction == "sum" and self.shifted_back)
        return counts_itself or self.conventions.needs_own_labels

    def placement(self, shape: torch.Size) -> Alignment | None:
        """Where the caller's labels belong on hidden states of this shape."""
        return align(self.given.shape, shape, self.needs_shift)

    def alignment_of(
        self, seen: Tensor, may_wait: bool, gathered: bool = False
    ) -> tuple[Alignment | None, Tensor | None]:
        """How the model's own labels lie against the caller's, and on the device, whether they do at all.

        With ``may_wait`` that is read, and the alignment is None if they do not.
        """
        alignment = align(self.given.shape, seen.shape, shifted=True)
        if alignment is None:
            return None, None

        def fits() -> Tensor:
            if not gathered:
                return alignment.fits(self.given, seen, self.ignore_index)
            # A gather cannot skip a position, so the model has put some label at the ignored ones.
            placed = alignment.to_hidden(self.given, self.ignore_index)
            return alignment.fits(
                self.given, seen.masked_fill(placed == self.ignore_index, self.ignore_index), self.ignore_index
            )

        alignment.shifted = fits()
        holds = fits()
        return (None, None) if may_wait and has_values(holds) and not holds else (alignment, holds)

    def learn(self, seen: Tensor, own_ignore_index: int | None, uses_own_labels: bool) -> bool:
        """Note what the loss has shown. True if the model was handed the wrong labels, and must be called again."""
        conventions = self.conventions
        if self.route in ("argument", "verbatim") and own_ignore_index not in (None, conventions.ignore_index):
            conventions.ignore_index = own_ignore_index
            return True
        if self.route == "labels" and self.source == "caller" and not conventions.masks_checked and has_values(seen):
            conventions.masks_checked = True
            if not uses_own_labels and self._was_masked(seen):
                conventions.needs_own_labels, conventions.shifts = True, self._was_shifted(seen)
                return True
        matters = self.route == "argument" or (self.route == "labels" and not self.needs_shift and uses_own_labels)
        if conventions.shifts is None and matters and has_values(seen):
            conventions.shifts = self._was_shifted(seen)
            return bool(conventions.shifts)
        return False

    def _was_masked(self, seen: Tensor) -> bool:
        """Whether the model's loss has the labels that it was handed, less some."""
        handed, ignored = self.handed, self.ignore_index
        alignments = [found for shifted in (False, True) if (found := align(handed.shape, seen.shape, shifted))]
        fitting = [alignment for alignment in alignments if alignment.fits(handed, seen, ignored)]
        return bool(fitting) and not any(torch.equal(one.to_hidden(handed, ignored), seen) for one in fitting)

    def _was_shifted(self, seen: Tensor) -> bool | None:
        """None if these labels cannot show it, as when all are ignored."""
        handed, ignored = self.handed, self.ignore_index
        wrong, agreeing = [], []
        for shifted in (False, True):
            alignment = align(handed.shape, seen.shape, shifted)
            placed = torch.full_like(seen, ignored) if alignment is None else alignment.to_hidden(handed, ignored)
            wrong.append(((seen != placed) & (seen != ignored) & (placed != ignored)).sum())
            agreeing.append((seen == placed).sum())
        *_, plain, moved = counts = torch.stack(wrong + agreeing).tolist()
        if counts[1] or moved < plain:
            return False
        return True if moved > plain and bool((seen != ignored).any()) else None
