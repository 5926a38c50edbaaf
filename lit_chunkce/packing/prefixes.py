"""The common starts of a batch's documents, found on the host.

In sorted order, a document has no more in common with any earlier one than with the one just before it. So each keeps
only the tokens after that common start, its branch, and all branches lie in one row. A branch's queries attend to the
keys of its whole document, which are gathered from the branches that hold them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_chunkce.documents import Documents, Span


@dataclass(frozen=True, eq=False)
class Branches(Documents):
    """One row that holds each distinct token of a batch once. Its spans are the branches.

    Attributes:
        sources: [row's tokens]. Where each token lies in the flattened batch.
        places: [batch's tokens]. Where each token of the flattened batch lies in the row. Padding has the first place.
        keys: The places of the tokens of each branch's document, one document after another.
        key_lengths: The lengths of those documents.
    """

    sources: Tensor
    places: Tensor
    keys: Tensor
    key_lengths: list[int]

    @classmethod
    def of(cls, documents: Documents, features: Sequence[Tensor]) -> "Branches":
        """``features`` are [batch, sequence], on the host. Two tokens are alike if they agree in all of them."""
        table, width = torch.stack([x.double() for x in features], -1).numpy(), documents.shape[1]
        tokens = {span: table[span.row, span.start : span.start + span.length] for span in documents.real}
        places, previous, path = np.zeros(documents.shape, np.int64), table[0, :0], np.zeros(0, np.int64)
        spans: list[Span] = []
        sources, paths, total = [], [], 0
        for span, own in sorted(tokens.items(), key=lambda item: item[1].tobytes()):
            differs = (own[: len(previous)] != previous[: len(own)]).any(1)
            common = int(differs.argmax()) if differs.any() else len(differs)
            previous, path = own, np.concatenate([path[:common], total + np.arange(span.length - common)])
            places[span.row, span.start : span.start + span.length] = path
            if common < span.length:
                spans.append(Span(0, total, span.length - common))
                sources.append(span.row * width + span.start + np.arange(common, span.length))
                paths.append(path)
                total += span.length - common
        # These copies do not wait for the device.
        moved = [
            torch.from_numpy(np.concatenate(x)).to(documents.device, non_blocking=True)
            for x in (sources, places, paths)
        ]
        return cls((1, total), tuple(spans), documents.device, moved[0], moved[1], moved[2], list(map(len, paths)))


def keys_and_values(documents: Documents | None, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, list[int] | None]:
    """From [tokens, heads, dim], those that each span's queries attend to, and how many if not the span's own."""
    if not isinstance(documents, Branches):
        return key, value, None
    index = documents.keys.to(key.device)
    return key.index_select(0, index), value.index_select(0, index), documents.key_lengths
