"""Losses on tokens beyond the next one, as in multi-token prediction, must not reach into the next document.

A batch's labels are cut at each document's start, which is enough for the next token. A model that takes
``labels[:, 2:]`` for a second head gets that cut here, in its call of ``F.cross_entropy``.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_chunkce.documents import Documents

LOSSES = (F.cross_entropy, F.nll_loss)
_FURTHEST = 16  # tokens beyond the next


class CutFarTargets(TorchFunctionMode):
    """``next_tokens`` are the shifted labels of the packed rows, [batch, sequence]. Nothing waits for the device."""

    def __init__(self, documents: Documents, next_tokens: Tensor) -> None:
        super().__init__()
        self.documents, self.next_tokens = documents, next_tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LOSSES:
            logits, target = args
            ignore_index = kwargs["ignore_index"]
            if (ahead := _distance_beyond_next(target, self.next_tokens, ignore_index)) is not None:
                documents = self.documents
                ends = documents.per_token([span.start + span.length for span in documents.spans])
                room = ends - torch.arange(documents.shape[1], device=ends.device)  # tokens to the document's end
                room = room[:, : target.numel() // len(room)].reshape(target.shape).to(target.device)
                args = logits, target.masked_fill((room <= ahead) & (ahead > 0), ignore_index)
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
    return ((shifted == target) & (target != ignore_index)).sum((0, 2)).argmax()
