"""Choose the schedule, and the chunk and tile sizes that keep the memory budget.

The logits are cut into chunks of ``rows`` tokens and tiles of ``tile`` vocabulary entries.

1. ``_candidates`` lists the schedules that can serve the call, from the fewest matmuls to the most.
2. ``_cost`` models each one's scratch memory as a function of rows and tile.
3. ``make_plan`` takes the first that fits the budget with enough rows to be fast.

A plan depends on shapes alone, never on the labels, so that a compiled graph fits any mask.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from lit_chunkce.ops.backends import BACKENDS, Backend
from lit_chunkce.ops.engine.arguments import Inputs, Settings
from lit_chunkce.ops.engine.device import DEVICES, Device

ALIGNMENT = 64  # tiles start at multiples of this many entries, which keeps matmuls and loads on their fast path
MAX_ELEMENTS = 2**31 - 1
SKETCH_WIDTH = 8  # columns of the small matmuls by which sampling estimates its error

Schedule = Literal["evaluate", "fused", "online", "two_pass"]


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    whole_rows: bool  # a chunk's logits are kept for the whole vocabulary
    dtype: torch.dtype  # of the matmuls and the logits
    wide: torch.dtype  # of the softmax and of every sum
    device: Device
    backend: Backend
    rows: int = 0  # tokens a chunk
    tile: int = 0  # vocabulary entries a tile
    sample_tile: int = 0  # sampled entries gathered at once; 0 where the gradients are exact
    keeps_exponentials: bool = False  # one sweep leaves exp(logits), which a factor a row makes the gradient
    joins_tiles: bool = False  # the gradient matmuls may take several tiles at once
    defers_weight_grad: bool = False  # there is one chunk, and its dW matmul waits for backward
    second_pass: bool = False  # the half of "two_pass" that runs in backward
    scratch_bytes: int = 0  # an upper bound

    @property
    def gradients_in_forward(self) -> bool:
        return self.schedule in ("fused", "online")


@dataclass
class _Cost:
    """Scratch bytes are fixed + per_row · rows + per_entry · tile + per_cell · rows · tile.

    ``per_row_over_tile`` / tile adds to per_row, for what is kept for each tile of a row.
    """

    fixed: int
    per_row: int
    per_entry: int
    per_cell: int
    per_row_over_tile: int = 0

    def bytes(self, rows: int, tile: int) -> int:
        return self.fixed + self.per_entry * tile + self._row(tile) * rows

    def rows_within(self, budget: int, tile: int) -> int:
        return (budget - self.fixed - self.per_entry * tile) // self._row(tile)

    def _row(self, tile: int) -> int:
        return self.per_row + self.per_cell * tile + self.per_row_over_tile // tile


def accumulate_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def spans(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def make_plan(inputs: Inputs, settings: Settings, *, second_pass: bool = False) -> Plan:
    """The plan of a forward call, or with ``second_pass`` that of the backward half of "two_pass"."""
    device, backend, wide = DEVICES[settings.device_kind], BACKENDS[settings.backend], accumulate_dtype(settings.dtype)
    blank = Plan("two_pass", False, _matmul_dtype(inputs, settings, device, backend), wide, device, backend)
    budget = settings.memory_budget or (2**62 if settings.chunk_size else device.budget)
    candidates = [replace(blank, second_pass=True)] if second_pass else _candidates(inputs, settings, blank)
    for candidate in candidates:
        if (plan := _fit(inputs, settings, candidate, budget)) is not None:
            return plan
    least = _cost(inputs, settings, candidates[-1]).bytes(1, ALIGNMENT)
    raise ValueError(f"memory_budget={budget} bytes is too small: this head needs at least {least} bytes.")


def needs_staging(weight: Tensor, plan: Plan) -> bool:
    """Whether the weight is copied a tile at a time before a matmul can take it."""
    if plan.device.accelerator and plan.dtype.itemsize < weight.dtype.itemsize:
        return False  # autocast: one copy of all of it serves every chunk
    return weight.dtype != plan.dtype or 1 not in weight.stride() or 0 in weight.stride()


def reads_in_place(logits: Tensor, inputs: Inputs, settings: Settings) -> bool:
    """Whether logits that exist already need no buffer."""
    by_index = settings.top_k or inputs.indices is not None  # torch operations pick entries from the tile
    return BACKENDS[settings.backend].reads_in_place and logits.stride(-1) == 1 and not by_index


def keeps_order(inputs: Inputs, settings: Settings) -> bool:
    """Whether a token's raw logits are in the order of its final ones."""
    return inputs.bias is None and inputs.banned is None and settings.logit_scale > 0


def _matmul_dtype(inputs: Inputs, settings: Settings, device: Device, backend: Backend) -> torch.dtype:
    dtype, wide = settings.dtype, accumulate_dtype(settings.dtype)
    if inputs.weight is None:  # then only a teacher has matmuls, and they must not be coarser than its weight
        same = inputs.teacher_weight is None or inputs.teacher_weight.dtype == dtype
        if not (same and reads_in_place(inputs.hidden, inputs, settings)):
            return wide
    return dtype if dtype in device.half_dtypes else wide


def _candidates(inputs: Inputs, settings: Settings, blank: Plan) -> list[Plan]:
    hidden_grad, weight_grad, bias_grad, _, adapter_grad = settings.needs_grad
    trained_head, linear = weight_grad or bias_grad or adapter_grad, inputs.weight is not None
    last: Schedule = "two_pass" if any(settings.needs_grad) else "evaluate"
    # Gradients are made in forward only if backward has nothing to add but a factor.
    more_outputs = settings.differentiable_entropy or settings.differentiable_logsumexp or settings.top_k
    known = not (more_outputs and not settings.has_objective) and not (settings.reduction == "none" and trained_head)

    plans = []
    if last == "two_pass" and linear and known:
        keeps = _can_keep_exponentials(settings, blank)
        fused = replace(blank, schedule="fused", whole_rows=True, keeps_exponentials=keeps)
        plain_head = inputs.adapter_weight is None and inputs.indices is None
        # With "none" the upstream gradient, and so the size of the error, is unknown in forward.
        if settings.gradient_tolerance and settings.reduction != "none" and plain_head and (hidden_grad or weight_grad):
            widest = min(blank.device.sample_tile, round_up(settings.largest_shard, ALIGNMENT))
            plans += [replace(fused, sample_tile=tile) for tile in _tile_choices(widest)]
        online = blank.backend.online and keeps and plain_head and not trained_head and not settings.divergence
        # A divergence still works on each tile, which is then in cache. A cast needs a buffer of the tile's size.
        weights = [weight for weight in (inputs.weight, inputs.adapter_weight) if weight is not None]
        casts = blank.dtype != blank.wide or any(needs_staging(weight, blank) for weight in weights)
        fused = replace(fused, joins_tiles=keeps and not (settings.divergence or casts))
        plans.append(replace(fused, schedule="online", whole_rows=False) if online else fused)
    if linear and (settings.with_rank or settings.divergence in ("reverse_kl", "jsd")):
        plans.append(replace(blank, schedule=last, whole_rows=True))  # these sweep the logits twice
    return [*plans, replace(blank, schedule=last)]


def _can_keep_exponentials(settings: Settings, plan: Plan) -> bool:
    """Whether the gradient is a multiple of exp(logits) but for a few entries, and the dtype has the range for that."""
    if settings.divergence:  # two sets of exponentials are subtracted, which half precision would not bear
        simple = settings.divergence in ("forward_kl", "cross_entropy") and not settings.hard_label_weight
        if not (simple and plan.backend.work_tiles and plan.dtype == plan.wide) or settings.softcap:
            return False
    needs_logits_again = settings.label_smoothing or settings.with_rank or settings.differentiable_entropy
    return plan.dtype != torch.float16 and not needs_logits_again


def _fit(inputs: Inputs, settings: Settings, plan: Plan, budget: int) -> Plan | None:
    """``plan`` with the widest tile that leaves enough rows, or None if there is none."""
    cost, tokens, device = _cost(inputs, settings, plan), inputs.labels.numel(), plan.device
    row_width = round_up(settings.largest_shard, ALIGNMENT)
    buffered = plan.whole_rows or cost.per_cell > 0
    wanted = max(1, min(settings.chunk_size or device.max_rows, tokens) if buffered else tokens)
    widest = device.tile if plan.backend.work_tiles else row_width
    if plan.whole_rows and not cost.per_cell:  # each tile costs some small operations, so fewer rows get wider tiles
        widest *= max(1, min(device.stretch, wanted * cost.per_row // budget))
    elif settings.top_k:  # the wider the tile, the smaller the share of it that is searched
        widest *= device.stretch
    elif not (plan.whole_rows or settings.chunk_size) and row_width > widest:
        wanted = max(1, min(tokens, device.max_rows * device.stretch))  # squarer tiles make faster matmuls
        widest = round_up(widest // -(-wanted // device.max_rows), ALIGNMENT)
    tiles = _tile_choices(min(widest, row_width))
    for tile in tiles:
        rows = min(wanted, cost.rows_within(budget, tile))
        if buffered:
            rows = min(rows, MAX_ELEMENTS // (row_width if plan.whole_rows else tile))
        if plan.whole_rows:  # here the budget is better spent on rows than on tiles
            balanced = (cost.per_entry + cost.per_cell * rows) * tile <= budget // 4
            enough = rows >= min(wanted, device.fast_rows) and (balanced or rows == wanted)
        else:
            enough = rows >= (1 if tile == tiles[-1] else min(wanted, tile, device.max_rows))
        if enough:
            defers = _may_defer(inputs, settings, plan) and tile == row_width and bool(rows >= tokens)
            if plan.schedule == "two_pass" and not plan.second_pass:
                # Forward leaves room for the gradients, so that a budget too small for them is refused early.
                cost = _cost(inputs, settings, replace(plan, schedule="evaluate"))
            return replace(plan, rows=rows, tile=tile, defers_weight_grad=defers, scratch_bytes=cost.bytes(rows, tile))
    return None


def _may_defer(inputs: Inputs, settings: Settings, plan: Plan) -> bool:
    """A bfloat16 dW from one matmul needs no float32 sum. float16 could not hold hidden states times a loss scale."""
    bfloat16 = inputs.weight is not None and inputs.weight.dtype == plan.dtype == torch.bfloat16
    exact = plan.schedule == "fused" and not plan.sample_tile
    return plan.device.accelerator and bfloat16 and exact and settings.needs_grad[1]


def _tile_choices(widest: int) -> list[int]:
    tiles = [widest]
    while tiles[-1] > ALIGNMENT:
        tiles.append(round_up(tiles[-1] // 2, ALIGNMENT))
    return tiles


def _cost(inputs: Inputs, settings: Settings, plan: Plan) -> _Cost:
    """An upper bound on the buffers of ``Scratch``, and on the temporaries that torch's operations make."""
    wide, narrow, vocab = plan.wide.itemsize, plan.dtype.itemsize, round_up(settings.largest_shard, ALIGNMENT)
    vectors = sum(v is not None for v in (inputs.bias, inputs.teacher_bias, inputs.class_weights, inputs.banned))
    cost = _Cost(
        fixed=1024 + 2 * wide * vocab * vectors,  # scalars; a padded copy of each vector, and its temporary
        per_row=256,  # the short-lived vectors of a chunk
        per_entry=2 * wide,  # those of a tile
        per_cell=0,
    )

    student = ((inputs.hidden, inputs.weight), (inputs.adapter_hidden, inputs.adapter_weight))
    teacher = (
        (inputs.teacher_hidden, inputs.teacher_weight),
        (inputs.teacher_adapter_hidden, inputs.teacher_adapter_weight),
    )
    for head in (student, teacher):
        source, weight = head[0]
        if source is None or (weight is None and reads_in_place(source, inputs, settings)):
            continue
        size = wide if weight is None else narrow
        cost.per_row += size * vocab * plan.whole_rows  # the logits of a chunk
        cost.per_cell += size * (not plan.whole_rows)  # or those of one tile
        cost.per_cell += source.dtype.itemsize * (weight is None)  # given logits, gathered before their cast
        for hidden, matrix in head:
            if hidden is not None and matrix is not None:
                width = hidden.shape[-1]
                cost.per_row += width * narrow  # a chunk's hidden states
                cost.per_row += width * hidden.dtype.itemsize * (hidden.dtype != plan.dtype)  # and before their cast
                cost.per_entry += width * narrow * needs_staging(matrix, plan)  # a cast tile of the weight

    if plan.backend.work_tiles:
        cost.per_row += ALIGNMENT * (8 + wide)  # the block that holds the prediction, and its indices
        cost.per_row += min(plan.device.tile, vocab) // ALIGNMENT * wide  # the maxima of the blocks
        cost.per_cell += wide * _work_tiles(settings, plan)
    if plan.keeps_exponentials and plan.whole_rows:
        cost.per_row_over_tile = 3 * wide * vocab  # each tile's shift and factor, and a stack of the factors
    if settings.top_k:
        cost.per_row += settings.top_k * 128  # the best so far, and the merge with a tile's
        cost.per_cell += 3  # the groups' maxima, and the candidates with their indices
        cost.per_cell += wide * (not keeps_order(inputs, settings))  # final logits beside the raw ones
    if inputs.indices is not None:
        cost.per_row += inputs.indices.shape[-1] * 96  # the targets' columns, logits and gradients

    for hidden, matrix in student if plan.schedule != "evaluate" else ():
        if hidden is not None and matrix is not None:
            _add_gradient_cost(cost, plan, hidden.shape[-1], matrix)
    if plan.sample_tile and inputs.weight is not None:
        _add_sampling_cost(cost, plan, vocab, inputs.weight)
    return cost


def _work_tiles(settings: Settings, plan: Plan) -> int:
    """The tiles that torch's operations need beside the logits."""
    # The logits can be overwritten if they are float32 and nothing reads them again.
    read_again = settings.divergence or settings.with_rank or (plan.whole_rows and not plan.keeps_exponentials)
    copy = bool(read_again) or plan.dtype != plan.wide
    hard = copy + bool(settings.softcap) + (settings.with_entropy or settings.with_rank)  # z, the slope, a spare
    if not settings.divergence:
        return hard
    if plan.keeps_exponentials:
        return hard  # the log-ratio goes where z was
    return hard + (4 if settings.divergence == "jsd" else 2 + bool(settings.softcap))  # log p, log q; q, a slope


def _add_gradient_cost(cost: _Cost, plan: Plan, width: int, weight: Tensor) -> None:
    wide, narrow = plan.wide.itemsize, plan.dtype.itemsize
    cost.per_row += width * 2 * wide  # a chunk's dH, and one tile's part of it or the labels' rows of the weight
    cost.per_row += width * narrow  # hidden states times the row factor
    if plan.schedule == "two_pass" and weight.dtype != plan.wide:
        cost.per_entry += width * wide  # one tile of dW in float32
    if narrow < wide and not plan.device.accelerator:
        cost.per_row += width * 2 * wide  # the CPU makes float32 temporaries for an operation between two dtypes
    if narrow < wide and not plan.device.float32_out:  # each product in half precision, and cast before it is added
        cost.per_row += width * (narrow + wide)
        cost.per_entry += width * (narrow + wide)


def _add_sampling_cost(cost: _Cost, plan: Plan, vocab: int, weight: Tensor) -> None:
    wide, narrow, width = plan.wide.itemsize, plan.dtype.itemsize, weight.shape[1]
    mixed = 2 * wide * (narrow < wide)  # the CPU's temporaries again
    cost.fixed += (88 + 2 * SKETCH_WIDTH * wide) * vocab  # each entry's norms, probability and sketch
    cost.fixed += plan.sample_tile * width * (weight.dtype.itemsize + narrow + wide + mixed)  # sampled rows of W and dW
    cost.fixed += 6 * SKETCH_WIDTH * width * wide  # the directions and the means
    cost.per_row += (plan.sample_tile + width) * (narrow + mixed)  # sampled columns, and centred hidden states
    cost.per_cell += mixed  # a tile times its row factor
