"""What every metric shares: a ratio of two sums over tokens, kept exactly in integers.

1. ``terms`` gives each token a numerator and a denominator.
2. ``_token_rows`` turns them into one row of integers a token, and ``update`` adds the rows to ``sums``.
3. ``_value_of`` turns the sums back into floats, and ``finish`` makes the result.
"""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NotRequired, Self, TypedDict, Unpack

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_chunkce._validation import check_integer
from lit_chunkce.batch import METRIC_KEYS, as_fields, metric_fields
from lit_chunkce.ops.functional import stats_from_logits
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.sharding import distinct_ranks
from lit_chunkce.ops.stats import TokenStats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from torch.distributed import ProcessGroup

BATCH_FIELDS = (*METRIC_KEYS, "position_ids")

# The numerator is a fixed-point number in two integers. Unlike a float it never stalls, survives a cast of the
# module to bfloat16, needs no float64 on the device, and gives the same sum in any order.
WHOLE, FRACTION, NAN, INFINITE, DENOMINATOR, FAULTS = range(6)
COLUMNS = 6
_FRACTION_BITS = 36
_LARGEST_TERM = 2.0**40  # a term beyond this is infinite; a banned label costs the largest float, or more
_MINUS_INFINITY = 2**32  # the column INFINITE counts +inf in its low half, and -inf in its high half
_NO_LABEL = -(2**31)  # stands in for ignore_index=None


# jsonargparse 4.41 ignores total=False, and would require each key in a config.
class TorchMetricsOptions(TypedDict):
    """The keywords that every ``torchmetrics.Metric`` takes."""

    compute_on_cpu: NotRequired[bool]
    compute_with_cache: NotRequired[bool]
    dist_sync_fn: NotRequired[Callable[..., list[Tensor]] | None]
    dist_sync_on_step: NotRequired[bool]
    distributed_available_fn: NotRequired[Callable[[], bool] | None]
    process_group: NotRequired["ProcessGroup | None"]
    sync_on_compute: NotRequired[bool]


class MetricOptions(TorchMetricsOptions):
    """The keywords of ``TokenMetric``."""

    ignore_index: NotRequired[int | None]
    vocab_group: NotRequired["ProcessGroup | None"]


class TokenMetric(Metric):
    """``finish(Σ numerator, Σ denominator)`` over the counted tokens. A subclass supplies ``terms``.

    Args:
        ignore_index: The target of tokens that do not count, where ``update`` is given logits. With None, all
            count.
        vocab_group: The process group, where logits are plain shards of the vocabulary.
        kwargs: As for any ``torchmetrics.Metric``.

    Example:
        >>> class Confident(TokenMetric):
        ...     def terms(self, stats, fields):
        ...         return (stats.nll < 0.5).long(), stats.mask.long()
        >>> Confident()(torch.tensor([[9.0, 0.0], [0.0, 0.0]]), torch.tensor([0, 0])).item()
        0.5
    """

    is_differentiable = False
    full_state_update = False
    log_name = ""  # its key when it comes in a list
    extra_stats: tuple[str, ...] = ()
    _fault = ""  # why ``terms`` marks a token with a negative denominator
    _result_dtype: torch.dtype | None = None
    sums: Tensor
    # TorchScript has no type for these.
    __jit_ignored_attributes__: ClassVar[list[str]] = ["device", "extra_stats", "_result_dtype"]

    def __init__(
        self,
        *,
        ignore_index: int | None = -100,
        vocab_group: "ProcessGroup | None" = None,
        **kwargs: Unpack[TorchMetricsOptions],
    ) -> None:
        super().__init__(**kwargs)
        if ignore_index is not None:
            check_integer("ignore_index", ignore_index)
        self.ignore_index, self.vocab_group = ignore_index, vocab_group
        self.add_state("sums", torch.zeros(COLUMNS, dtype=torch.int64), dist_reduce_fx="sum")
        # MetricCollection merges metrics whose states are equal after one batch, as top-1 and top-5 can be.
        self.add_state("identity", torch.tensor(list(os.urandom(8))), dist_reduce_fx="max")

    def terms(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """What each token adds. Tokens outside ``stats.mask`` are dropped afterwards.

        Args:
            stats: The batch's statistics, [..., sequence].
            fields: The keywords that ``update`` was given.

        Returns:
            Each token's numerator and its integer denominator, both broadcastable to [..., sequence].
        """
        raise NotImplementedError

    def finish(self, numerator: Tensor, denominator: Tensor) -> Tensor:
        """Turn the sums into the result, element by element.

        Args:
            numerator: The sum of the numerators; a split metric has one for each part.
            denominator: The sum of the denominators, as a float of the same shape.

        Returns:
            The metric's value, of that shape. By default their ratio.
        """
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
        attention_mask: Tensor | None = None,
        batch: Any = None,
    ) -> None:
        """Add a batch. The keywords are integers, per row [...] or per token [..., sequence].

        Args:
            preds: ``TokenStats``; or logits [..., sequence, vocab], whole or as a list of chunks along the sequence.
            target: Beside logits, the label at each of their positions, [..., sequence]. It is not shifted.
            type_ids: The index of the dataset type, for ``PerType``.
            num_bytes: UTF-8 bytes, for ``BitsPerByte``.
            num_chars: Characters, for ``CharacterPerplexity``.
            num_words: Words, for ``WordPerplexity``.
            position_ids: Each token's position in its document, for ``ByPosition`` and ``SequenceAccuracy``.
            attention_mask: In their place: 0 in the padding, and elsewhere 1 or the document's number.
            batch: The whole batch, for whichever of these it holds, and for any other way to mark documents.
        """
        stats = self._as_stats(preds, target)
        if self.process_group is None and (group := distinct_ranks(stats.mask)) is not None:
            self.process_group = group  # under sequence parallelism, a group's ranks have the same statistics
        if stats.mask.ndim == 0:
            stats = stats.map(lambda field: field[None])
        given = zip(BATCH_FIELDS, (type_ids, num_bytes, num_chars, num_words, position_ids), strict=True)
        found = {name: value for name, value in (*given, ("attention_mask", attention_mask)) if value is not None}
        if batch is not None or attention_mask is not None:
            whole = {} if batch is None else as_fields(batch, per_token_types=True)
            found = metric_fields({**whole, **found}, stats.mask)
        fields = {name: _as_tensor(name, found[name], stats) for name in BATCH_FIELDS if name in found}
        sums = self.sums + self._batch_sums(stats, fields).to(self.sums.device)
        sums[..., WHOLE] += sums[..., FRACTION] >> _FRACTION_BITS
        sums[..., FRACTION] &= 2**_FRACTION_BITS - 1
        plus, minus = sums[..., INFINITE] % _MINUS_INFINITY > 0, sums[..., INFINITE] >= _MINUS_INFINITY
        sums[..., INFINITE] = plus + minus * _MINUS_INFINITY  # flags, so that one half never runs into the other
        self.sums = sums

    def compute(self) -> Tensor:
        """Returns the value over all updates, as a scalar. It is NaN if no token counted."""
        return self._as_result(self._value_of(self.sums))

    def set_dtype(self, dst_type: str | torch.dtype) -> Self:
        """Choose the dtype of the results. The sums stay exact integers.

        Args:
            dst_type: A dtype, or a name such as "torch.FloatTensor".

        Returns:
            The metric itself.
        """
        self._result_dtype = self._dtype = torch.empty(0).type(dst_type).dtype
        self._computed = None
        return self

    def clone(self) -> Self:
        """Returns a copy that shares the process groups, which cannot be copied."""
        groups = [getattr(part, name, None) for part in self.modules() for name in ("process_group", "vocab_group")]
        return copy.deepcopy(self, {id(group): group for group in groups if group is not None})

    def plot(self, val: Any = None, ax: "Axes | None" = None) -> "tuple[Figure, Axes]":
        """Draw results, as any torchmetrics metric does. Needs matplotlib.

        Args:
            val: A result or a list of them. By default that of ``compute``.
            ax: The axes to draw on. By default new ones.

        Returns:
            The figure and the axes.
        """
        return self._plot(val, ax)  # type: ignore[return-value]

    def _as_result(self, value: Tensor) -> Tensor:
        return value if self._result_dtype is None else value.to(self._result_dtype)

    def _counted_values(self, sums: Tensor) -> dict[str, Tensor]:
        """What to log, by part or under "". It has no entry where nothing counted, and keeps a true NaN."""
        value = self._value_of(sums)
        return {"": value} if sums[DENOMINATOR] > 0 or value == 0 else {}

    def _value_of(self, sums: Tensor) -> Tensor:
        if self._fault and sums[..., FAULTS].any():
            raise ValueError(f"{type(self).__name__}: {self._fault}")
        wide = sums.to(torch.float32 if sums.device.type == "mps" else torch.float64)
        numerator = wide[..., WHOLE] + wide[..., FRACTION] / 2**_FRACTION_BITS
        numerator = numerator.where(sums[..., INFINITE] % _MINUS_INFINITY == 0, torch.inf)
        numerator = numerator.where(sums[..., INFINITE] < _MINUS_INFINITY, numerator - torch.inf)
        return self.finish(numerator.masked_fill(sums[..., NAN] > 0, torch.nan), wide[..., DENOMINATOR])

    def _token_rows(self, stats: TokenStats, fields: Mapping[str, Tensor]) -> Tensor:
        """[tokens, COLUMNS]: what each token adds to the sums."""
        numerator, denominator = (term.expand_as(stats.mask).where(stats.mask, 0) for term in self.terms(stats, fields))
        zeros = torch.zeros_like(stats.mask, dtype=torch.int64)
        columns = [numerator, zeros, zeros, zeros]
        if numerator.is_floating_point():
            numerator = numerator.to(torch.promote_types(numerator.dtype, torch.float32))
            infinite = (numerator > _LARGEST_TERM) + (numerator < -_LARGEST_TERM) * _MINUS_INFINITY
            finite = numerator.where(numerator.abs() <= _LARGEST_TERM, 0)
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
        options = LossOptions(ignore_index=ignored_label(self), extra_stats=self.extra_stats)
        return stats_from_logits(preds, target, options, self.vocab_group)


def ignored_label(metric: TokenMetric) -> int:
    """The metric's ``ignore_index`` as the loss takes it, which is always an integer."""
    return _NO_LABEL if metric.ignore_index is None else metric.ignore_index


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
    """A count per token. A row's count goes to its first counted token, or is a fault if the row is split."""
    values, per_row = integer_field(name, fields, stats, metric)
    if not per_row:
        return values
    first = stats.mask & (stats.mask.cumsum(-1) == 1)
    counts = values * first
    if "split_by" in fields:
        parts = fields["split_by"]
        counts = counts.masked_fill(parts != (parts * first).sum(-1, keepdim=True), -1)
    return counts
