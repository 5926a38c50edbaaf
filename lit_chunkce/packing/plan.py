"""How a model's packed documents are kept from each other."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from lit_chunkce.documents import DOCUMENT_KEYS
from lit_chunkce.packing.prefixes import Branches

Inputs = dict[str | int, Any]  # a call's arguments: by name, or by place
Isolation = Literal["auto", "model", "split", "none"]  # "none" lets documents see each other
LENGTH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@dataclass(frozen=True)
class Plan:
    """With nothing set, the model gets the packed rows as they are.

    Attributes:
        masks: transformers' masks are replaced, so that attention runs inside each document.
        split: Each document becomes a row of its own, inside a transformers model's "body" or until the "heads".
        sharing: Which of those rows share a call: "padded" ones; ones "extended" by tokens that no mask hides, since a
            causal model may expect its padding on the left; only those of "equal" length; or "none".
        named_only: The forward takes any keyword, but fails on positions or a mask that it does not name.
        counts_from_zero: Given no ``position_ids``, the model uses 0, 1, 2, ... RoBERTa does not.
        head_calls: How often a forward calls a head, in eval mode and in train mode.
        other_heads: The names of linear layers that make logits beside the chunked heads.
        looks_ahead: A loss has targets beyond the next token, which may lie in the next document.
        rescales_rope: The rotary frequencies depend on the length, so each document gets its own.
        reads_documents: The model may call ``document_attention``.
        ignores_documents: That function is to attend across them.
        branches: With ``split``, the documents get this one row instead, in which their common starts lie once.
    """

    masks: bool = False
    split: Literal["body", "heads"] | None = None
    sharing: Literal["padded", "extended", "equal", "none"] = "none"
    named_only: bool = False
    counts_from_zero: bool = True
    head_calls: tuple[int, int] = (1, 1)
    other_heads: tuple[str, ...] = ()
    looks_ahead: bool = False
    rescales_rope: bool = False
    reads_documents: bool = False
    ignores_documents: bool = False
    branches: Branches | None = None


class Observer:
    """What a trial is told of a call. A real call has none."""

    def begins(self) -> None:
        """The model's forward starts, perhaps again with another guess at its head."""

    def group_starts(self, inputs: Inputs, tokens: tuple[int, int]) -> None:
        """These arguments, for rows of this shape, are about to run."""

    def merged(self, merged: Tensor, parts: list[Tensor]) -> Tensor:
        """One tensor was made of one from each group. The model goes on with the one that this returns."""
        return merged

    def reached_head(self, hidden: Tensor) -> None:
        """A head gets these hidden states."""

    def returned(self, output: Any) -> None:
        """The model's forward has ended."""


class EndOfCall(BaseException):
    """Ends a forward early. No ``except Exception`` in the model catches it."""


def describes_packing(name: str | int, value: Any, shape: tuple[int, int]) -> bool:
    """Whether this argument only fits the packed rows of this shape, as offsets over their tokens do."""
    is_per_token = name == "position_ids" or (name != "seq_idx" and getattr(value, "shape", None) == shape)
    return name in (*DOCUMENT_KEYS, *LENGTH_ARGUMENTS) and not is_per_token


def as_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Inputs:
    return dict(itertools.chain(enumerate(args), kwargs.items()))


def as_arguments(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    named = {name: value for name, value in inputs.items() if isinstance(name, str)}
    return tuple(value for name, value in inputs.items() if name not in named), named
