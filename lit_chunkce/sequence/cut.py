"""Where a batch's rows are cut, and the collectives across the cuts.

Around attention, an all-to-all trades a slice of the tokens with all heads for all tokens with some of the heads
(the Ulysses method). Each collective's backward is its exact adjoint. So FSDP's mean of the ranks' gradients is the
gradient of the mean of their losses, and every rank of a group has the loss of the whole batch.
"""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.packing.attention import kernel_dtype
from lit_chunkce.sequence.ranks import Ranks

_SHORTEST = 2  # tokens in a slice. Models take other branches for one, as they do when they generate.


class Cut:
    """Slices that differ by at most one token, so there is no padding. Rows too short for that stay whole."""

    def __init__(self, ranks: Ranks, length: int) -> None:
        self.size, self.length = ranks.size, length
        count, index, self.group = ranks.size, ranks.index, ranks.group
        if length < _SHORTEST * count:
            count, index, self.group = 1, 0, None
        self.widths = [(length + count - 1 - rank) // count for rank in range(count)]
        self.start, self.width = sum(self.widths[:index]), self.widths[index]
        self.index = index

    def part(self, whole: Tensor, dim: int = 1) -> Tensor:
        """This rank's slice. It is a copy, so that it keeps no whole row alive."""
        return whole.narrow(dim, self.start, self.width).clone(memory_format=torch.contiguous_format)

    def whole(self, part: Tensor, dim: int = 1) -> Tensor:
        """All ranks' slices, for the few numbers a token that leave the head."""
        padding = [0, 0] * (part.ndim - 1 - dim % part.ndim) + [self.start, self.length - self.start - self.width]
        if part.dtype == torch.bool:
            return self.sum(F.pad(part.to(torch.uint8), padding)).bool()
        return self.sum(F.pad(part, padding))

    def sum(self, values: Tensor) -> Tensor:
        """Over the group's ranks."""
        return _Collective.apply(values, self._sum, self._sum)  # type: ignore[no-any-return, no-untyped-call]

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From [batch, heads, slice, dim] to [batch, this rank's heads, sequence, dim]."""
        heads, count = query.shape[1], len(self.widths)
        if heads % self.size:
            allowed = [size for size in range(1, heads + 1) if heads % size == 0]
            raise UnsupportedModelError(
                f"Sequence parallelism of size {self.size} cannot share out {heads} attention heads evenly. "
                f"Choose a size among {allowed}."
            )

        def traded(x: Tensor) -> Tensor:
            x = x.transpose(1, 2).to(kernel_dtype(x))  # attention would cast them after the trip
            if (copies := count // math.gcd(x.shape[2], count)) > 1:  # several ranks need each key-value head
                x = x.repeat_interleave(copies, 2)
            return _Collective.apply(x, self._to_heads, self._to_tokens).transpose(1, 2)  # type: ignore[no-any-return, no-untyped-call]

        return traded(query), traded(key), traded(value)

    def to_tokens(self, attended: Tensor) -> Tensor:
        """From [batch, sequence, this rank's heads, dim] to [batch, slice, heads, dim]."""
        return _Collective.apply(attended, self._to_tokens, self._to_heads)  # type: ignore[no-any-return, no-untyped-call]

    def for_own_heads(self, module: nn.Module, kwargs: dict[str, Any], query: Tensor, key: Tensor) -> tuple[Any, Any]:
        """What a transformers attention function reads besides its tensors, for the heads that ``to_heads`` gave."""
        heads = query.shape[1]

        def own(name: str, value: Any) -> Any:
            if name == "num_key_value_groups":
                return heads // key.shape[1]
            if not isinstance(value, Tensor) or value.numel() == 1:
                return value
            if len(value) != heads * len(self.widths):
                raise UnsupportedModelError(f"Sequence parallelism cannot share out attention's {name!r} by head.")
            return value.narrow(0, self.index * heads, heads)

        sinks = {"s_aux": own("s_aux", kwargs["s_aux"])} if "s_aux" in kwargs else {}
        return _View(module, own), kwargs | sinks

    def check_mask(self, implementation: str, rule: Callable[..., Tensor]) -> None:
        """transformers made ``rule`` for a slice, and it has to hold for the whole row."""
        if implementation == "flex_attention":
            raise UnsupportedModelError("Sequence parallelism cannot run flex_attention. Use sdpa or flash attention.")
        if _holds_tensors(rule):
            raise UnsupportedModelError(
                "Sequence parallelism cannot apply this model's attention mask, which depends on the batch, as chunked "
                "attention and the masks for images do."
            )

    def _sum(self, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        if self.group is not None:
            dist.all_reduce(total, group=self.group)
        return total

    # The tokens are the outermost axis of what is sent, so each rank's slice arrives in its place in the row.

    def _to_heads(self, x: Tensor) -> Tensor:
        sent = x.unflatten(2, (len(self.widths), -1)).permute(2, 1, 0, 3, 4).contiguous().flatten(0, 1)
        return self._all_to_all(sent, [self.width] * len(self.widths), self.widths).transpose(0, 1)

    def _to_tokens(self, x: Tensor) -> Tensor:
        received = self._all_to_all(x.transpose(0, 1).contiguous(), self.widths, [self.width] * len(self.widths))
        return torch.unflatten(received, 0, (-1, self.width)).permute(2, 1, 0, 3, 4).contiguous().flatten(2, 3)

    def _all_to_all(self, sent: Tensor, sent_sizes: list[int], sizes: list[int]) -> Tensor:
        if self.group is None:  # the row stays whole, or its memory is being estimated
            return sent.clone() if len(sizes) == 1 else sent.new_empty(sum(sizes), *sent.shape[1:])
        received = sent.new_empty(sum(sizes), *sent.shape[1:])
        # gloo's thread lets go of its tensors some time after the call, which would free them late. It gets aliases.
        lent: list[Any] = [x.new_empty(0).set_(x) if x.is_cpu else x for x in (received, sent)]  # type: ignore[call-overload]
        dist.all_to_all_single(lent[0], lent[1], sizes, sent_sizes, self.group)
        for alias in lent if sent.is_cpu else ():
            alias.set_()
        return received


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Any:
        ctx.adjoint = adjoint
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override, unused-ignore]
        return ctx.adjoint(gradient), None, None


class _View:
    """A module whose attributes are read through ``change``."""

    def __init__(self, module: nn.Module, change: Callable[[str, Any], Any]) -> None:
        self._read: Callable[[str], Any] = lambda name: change(name, getattr(module, name))

    def __getattr__(self, name: str) -> Any:
        return self._read(name)


def _holds_tensors(value: Any) -> bool:
    """transformers' mask rules are nested closures."""
    if isinstance(value, FunctionType):
        return any(_holds_tensors(cell.cell_contents) for cell in value.__closure__ or ())
    if isinstance(value, (tuple, list)):
        return any(map(_holds_tensors, value))
    return isinstance(value, Tensor) or callable(value)
