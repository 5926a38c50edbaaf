"""What every metric shares: a ratio of two sums over tokens, kept exactly in integers."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_chunkce.heads.labels import BATCH_ONLY
from lit_chunkce.ops.functional import stats_from_logits
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.stats import TokenStats

BATCH_FIELDS = (*BATCH_ONLY, "position_ids")

# The numerator is a fixed-point number in two integers. Unlike a float it never stalls, survives a cast of the
# module to bfloat16, needs no float64 on the device, and gives the same sum in any order.
WHOLE, FRACTION, NAN, INFINITE, DENOMINATOR, FAULTS = range(6)
COLUMNS = 6
_FRACTION_BITS = 36


class TokenMetric(Metric):
    """``finish(Σ numerator, Σ denominator)`` over the counted tokens. A subclass supplies ``terms``.

    Args:
        ignore_index: The target of tokens that do not count, where ``update`` is given logits.
        vocab_group: The process group, where logits are plain shards of the vocabulary.
        kwargs: As for any ``torchmetrics.Metric``.
    """

    is_differentiable = False
    full_state_update = False
    log_name = ""  # its key when it comes in a list
    extra_stats: tuple[str, ...] = ()
    _fault = ""  # why ``terms`` marks a token with a negative denominator
    sums: Tensor

    def __init__(self, *, ignore_index: int = -100, vocab_group: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_index, self.vocab_group = ignore_index, vocab_group
        self.add_state("sums", torch.zeros(COLUMNS, dtype=torch.int64), dist_reduce_fx="sum")
        # MetricCollection merges metrics whose states are equal after one batch, as top-1 and top-5 can be.
        self.add_state("identity", torch.tensor(list(os.urandom(8))), dist_reduce_fx="max")

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Each token's numerator, and its integer denominator. Tokens outside ``stats.mask`` are dropped later."""
        raise NotImplementedError

    def finish(self, numerator: Tensor, denominator: Tensor) -> Tensor:
        return numerator / denominator

    def update(
        self,
        preds: Tensor | Sequence[Tensor] | TokenStats,
        target: Tensor | None = None,
        *,
        type_ids: Tensor | None = None,
        num_bytes: Tensor | None = None,
        num_chars: Tensor | None = None,
        num_words: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> None:
        """Add ``TokenStats``, or logits (whole or in chunks along the sequence) with aligned targets."""
        stats = self._as_stats(preds, target)
        if stats.mask.ndim == 0:
            stats = stats.map(lambda field: field[None])
        given = zip(BATCH_FIELDS, (type_ids, num_bytes, num_chars, num_words, position_ids), strict=True)
        fields = {name: _as_tensor(name, value, stats) for name, value in given if value is not None}
        sums = self.sums + self._batch_sums(stats, fields).to(self.sums.device)
        sums[..., WHOLE] += sums[..., FRACTION] >> _FRACTION_BITS
        sums[..., FRACTION] &= 2**_FRACTION_BITS - 1
        self.sums = sums

    def compute(self) -> Any:
        """NaN if no token counted."""
        return self._value_of(self.sums)

    def clone(self) -> Self:
        """A copy that shares the process groups, which cannot be copied."""
        groups = [getattr(part, name, None) for part in self.modules() for name in ("process_group", "vocab_group")]
        return copy.deepcopy(self, {id(group): group for group in groups if group is not None})

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        return self._plot(val, ax)

    def _counted_values(self, sums: Tensor) -> dict[str, Tensor]:
        """What to log, by type or under "". It has no entry where nothing counted, and keeps a true NaN."""
        value = self._value_of(sums)
        return {"": value} if sums[DENOMINATOR] > 0 or value == 0 else {}

    def _value_of(self, sums: Tensor) -> Tensor:
        if self._fault and sums[..., FAULTS].any():
            raise ValueError(f"{type(self).__name__}: {self._fault}")
        wide = sums.to(torch.float32 if sums.device.type == "mps" else torch.float64)
        numerator = wide[..., WHOLE] + wide[..., FRACTION] / 2**_FRACTION_BITS
        numerator = numerator.masked_fill(sums[..., INFINITE] > 0, torch.inf).masked_fill(sums[..., NAN] > 0, torch.nan)
        return self.finish(numerator, wide[..., DENOMINATOR])

    def _token_rows(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> Tensor:
        """[tokens, COLUMNS]: what each token adds to the sums."""
        numerator, denominator = (term.expand_as(stats.mask).where(stats.mask, 0) for term in self.terms(stats, fields))
        zeros = torch.zeros_like(stats.mask, dtype=torch.int64)
        columns = [numerator, zeros, zeros, zeros]
        if numerator.is_floating_point():
            numerator = numerator.to(torch.promote_types(numerator.dtype, torch.float32))
            infinite = numerator > 2.0**40  # a banned label costs the largest float, or more
            finite = numerator.nan_to_num(0, 0, 0).masked_fill(infinite, 0)
            whole = finite.trunc()
            columns = [whole, ((finite - whole) * 2**_FRACTION_BITS).round(), numerator.isnan(), infinite]
        columns += [denominator.long().clamp(min=0), denominator.long() < 0]
        return torch.stack([column.long().reshape(-1) for column in columns], 1)

    def _batch_sums(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> Tensor:
        return self._token_rows(stats, fields).sum(0)

    def _as_stats(self, preds: Any, target: Tensor | None) -> TokenStats:
        name = type(self).__name__
        if isinstance(preds, TokenStats):
            for needed in self.extra_stats:
                if getattr(preds, needed) is None:
                    raise ValueError(
                        f"{name} needs stats.{needed}. Ask the loss for it with extra_stats=({needed!r},)."
                    )
            return preds
        if not isinstance(preds, (Tensor, list, tuple)):
            raise TypeError(f"{name} takes logits, a list of logit chunks or TokenStats, got {type(preds).__name__}.")
        if target is None:
            raise ValueError(f"{name} needs target beside logits.")
        options = LossOptions(ignore_index=self.ignore_index, extra_stats=self.extra_stats)
        return stats_from_logits(preds, target, options, self.vocab_group)


def _as_tensor(name: str, values: Any, stats: TokenStats) -> Tensor:
    try:
        return torch.as_tensor(values, device=stats.mask.device)
    except (TypeError, ValueError) as error:
        hint = " A type's id is its index in types." if name == "type_ids" else ""
        raise TypeError(f"{name} must hold integers, got {values!r:.60}.{hint}") from error


def integer_field(name: str, fields: Mapping[str, Tensor], stats: TokenStats, metric: Metric) -> tuple[Tensor, bool]:
    """A batch field, broadcastable to the tokens, and whether it was given per row."""
    if name not in fields:
        raise ValueError(f"{type(metric).__name__} needs {name}, per row or per token, in update() or in the batch.")
    values, shape = fields[name], stats.mask.shape
    if values.is_floating_point() or values.dtype == torch.bool:
        raise ValueError(f"{name} must have an integer dtype, got {values.dtype}. Mixed precision rounds floats.")
    if values.shape == shape:
        return values.long(), False
    if values.shape in (shape[:-1], (*shape[:-1], 1)):
        return values.long().reshape(*shape[:-1], 1), True
    raise ValueError(
        f"{name} must have shape {tuple(shape[:-1])} (per row) or {tuple(shape)} (per token), "
        f"got {tuple(values.shape)}."
    )


def count_field(name: str, fields: Mapping[str, Tensor], stats: TokenStats, metric: Metric) -> Tensor:
    """A count per token. A row's count goes to its first counted token, or is a fault if its types differ."""
    values, per_row = integer_field(name, fields, stats, metric)
    if not per_row:
        return values
    first = stats.mask & (stats.mask.cumsum(-1) == 1)
    counts = values * first
    if "split_by" in fields:
        types = fields["split_by"]
        counts = counts.masked_fill(types != (types * first).sum(-1, keepdim=True), -1)
    return counts
