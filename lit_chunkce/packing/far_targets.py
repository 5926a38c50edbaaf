"""Losses on tokens beyond the next one, as in multi-token prediction, must not reach into the next document.

A batch's labels are cut at each document's start, which is enough for the next token. A model that takes
``labels[:, 2:]`` for a second head gets that cut here, in its call of ``F.cross_entropy``. A loss that is written out
in another way cannot be cut, so the trial looks for one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_chunkce.documents import Documents
from lit_chunkce.model.flow import tensors_in
from lit_chunkce.packing.plan import Inputs

LOSSES = (F.cross_entropy, F.nll_loss)
_FURTHEST = 16  # tokens beyond the next


def next_tokens_in(inputs: Inputs, own_labels: str | None) -> tuple[Tensor | None, bool]:
    """Each position's next token, and whether the labels came shifted. Only then has a document's last token one."""
    for name in ("shift_labels", own_labels or "", "labels", "input_ids"):
        if isinstance(labels := inputs.get(name), Tensor):
            is_shifted = name not in ("labels", "input_ids")
            return labels if is_shifted else labels.roll(-1, -1), is_shifted
    return None, False


def scores_far_targets(func: Any, arguments: Any, next_tokens: list[int]) -> bool:
    """Whether an operation on one document, whose ``next_tokens`` all differ, picks logits by later ones than those."""
    tensors = list(tensors_in(arguments))
    if func is F.embedding or not (func is F.one_hot or any(x.is_floating_point() for x in tensors)):
        return False
    later = [next_tokens[ahead:] for ahead in range(1, len(next_tokens) - 2)]
    found = [x.flatten().tolist() for x in tensors if x.dtype is torch.long and x.numel() <= len(next_tokens) + 1]
    return any(indices[: len(targets)] == targets for indices in found for targets in later)


class CutFarTargets(TorchFunctionMode):
    """For a call with these ``inputs`` on packed rows. Nothing waits for the device."""

    def __init__(self, documents: Documents, inputs: Inputs, own_labels: str | None = None) -> None:
        super().__init__()
        self.documents = documents
        self.next_tokens, self.is_shifted = next_tokens_in(inputs, own_labels)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LOSSES and self.next_tokens is not None and self.next_tokens.shape == self.documents.shape:
            logits, target = args
            ignore_index = kwargs["ignore_index"]
            if (ahead := _distance_beyond_next(target, self.next_tokens, ignore_index)) is not None:
                documents = self.documents
                ends = documents.per_token([span.start + span.length for span in documents.spans])
                room = ends - torch.arange(documents.shape[1], device=ends.device)  # tokens to the document's end
                room = room[:, : target.numel() // len(room)].reshape(target.shape).to(target.device)
                is_outside = room <= (ahead if self.is_shifted else ahead + 1)
                args = logits, target.masked_fill(is_outside & (ahead > 0), ignore_index)
        return func(*args, **kwargs)


class SkipLosses(TorchFunctionMode):
    """For a call that only has to reach its last head: every cross-entropy is zero, whatever its arguments' shapes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LOSSES:
            return torch.zeros(args[1].shape if kwargs["reduction"] == "none" else (), device=args[1].device)
        return func(*args, **kwargs or {})


def _distance_beyond_next(target: Tensor, next_tokens: Tensor, ignore_index: int) -> Tensor | None:
    """By how many places ``target`` runs ahead of ``next_tokens``. None if it does not have a label for each token."""
    rows, width = next_tokens.shape
    length, rest = divmod(target.numel(), rows)
    if rest or target.is_floating_point() or not max(width - _FURTHEST - 1, 1) <= length <= width:
        return None
    target = target.reshape(rows, 1, length).to(next_tokens.device)
    shifted = F.pad(next_tokens.long(), (0, _FURTHEST), value=ignore_index).unfold(1, length, 1)[:, : _FURTHEST + 1]
    counted = (target != ignore_index) & (shifted >= 0)
    matches = ((shifted == target) & counted).sum((0, 2))
    return (matches * (2 * matches > counted.sum((0, 2)))).argmax()  # other targets, such as tags, match by chance
