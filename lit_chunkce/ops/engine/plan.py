"""Choose the schedule, and the chunk and tile sizes that keep the memory budget."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Inputs, Settings, accumulate_dtype, round_up
from lit_chunkce.ops.engine.device import DEVICES, Device

ALIGNMENT = 64  # tiles start at multiples of this many words, which keeps matmuls and loads on their fast path
MAX_ELEMENTS = 2**31 - 1
SKETCH_WIDTH = 8  # columns of the small matmuls by which sampling estimates its error

Schedule = Literal["evaluate", "fused", "online", "recompute"]


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    rows: int  # tokens a chunk
    tile: int  # words a tile
    whole_rows: bool  # a chunk's logits are kept for the whole vocabulary
    dtype: torch.dtype  # of the matmuls
    device: Device
    sample_tile: int = 0  # sampled words gathered at once; 0 where the gradients are exact

    @property
    def gradients_in_forward(self) -> bool:
        return self.schedule in ("fused", "online")


@dataclass(frozen=True)
class _Cost:
    """Scratch bytes are fixed + per_row·rows + per_word·tile + per_cell·rows·tile."""

    fixed: int
    per_row: int
    per_word: int
    per_cell: int

    def rows_within(self, budget: int, tile: int) -> int:
        return (budget - self.fixed - self.per_word * tile) // (self.per_row + self.per_cell * tile)


def make_plan(inputs: Inputs, settings: Settings) -> Plan:
    """The plan depends on shapes alone, never on the labels, so that a compiled graph fits any mask."""
    device = DEVICES[settings.device_kind]
    dtype = accumulate_dtype(settings.dtype) if inputs.weight is None else device.matmul_dtype(settings.dtype)
    budget = settings.memory_budget or (2**62 if settings.chunk_size else device.budget)
    wanted = max(1, min(settings.chunk_size or device.max_rows, inputs.labels.numel()))
    row_width = round_up(settings.widest_shard, ALIGNMENT)

    def fit(schedule: Schedule, whole_rows: bool, sample_tile: int = 0) -> Plan | None:
        cost = _cost(inputs, settings, device, dtype, whole_rows, schedule)
        if sample_tile:
            cost = _with_sampling(cost, inputs, settings, dtype, sample_tile)
        tiles = _tile_choices(row_width if settings.backend == "triton" and not settings.divergence else device.tile)
        for choice in tiles:
            tile = min(choice, row_width)
            rows = min(wanted, cost.rows_within(budget, tile), MAX_ELEMENTS // (row_width if whole_rows else tile))
            if whole_rows:  # here the budget is better spent on rows than on tiles
                balanced = (cost.per_word + cost.per_cell * rows) * tile <= budget // 4
                enough = rows >= min(wanted, device.fast_rows) and (balanced or rows == wanted)
            else:
                enough = rows >= (1 if choice == tiles[-1] else min(wanted, tile))
            if enough:
                return Plan(schedule, rows, tile, whole_rows, dtype, device, sample_tile)
        return None

    if _may_sample(inputs, settings):
        for sample_tile in _tile_choices(min(device.sample_tile, row_width)):
            if (plan := fit("fused", True, sample_tile)) is not None:
                return plan
    for schedule, whole_rows in _candidates(inputs, settings, dtype):
        plan = fit(schedule, whole_rows)
        if plan is not None:
            return plan
    cost = _cost(inputs, settings, device, dtype, False, schedule)
    least = cost.fixed + cost.per_row + (cost.per_word + cost.per_cell) * ALIGNMENT
    raise ValueError(f"memory_budget={budget} bytes is too small: this head needs at least {least} bytes.")


def keeps_exponentials(settings: Settings, dtype: torch.dtype) -> bool:
    """Whether the gradient is just a rescaled exp(logits), so that the first sweep can leave that in the buffer."""
    needs_logits_again = settings.label_smoothing or settings.rank or settings.divergence
    return settings.backend == "torch" and dtype.itemsize >= 4 and not needs_logits_again


def needs_staging(weight: Tensor, dtype: torch.dtype, device: Device) -> bool:
    """Whether the weight is copied a tile at a time before a matmul can take it."""
    if device.accelerator and dtype.itemsize < weight.dtype.itemsize:
        return False  # autocast: one copy of all of it serves every chunk
    return weight.dtype != dtype or 1 not in weight.stride() or 0 in weight.stride()


def _candidates(inputs: Inputs, settings: Settings, dtype: torch.dtype) -> list[tuple[Schedule, bool]]:
    """(schedule, whole rows), from the fewest matmuls to the most."""
    trained_head = settings.weight_grad or settings.bias_grad
    fallback: Schedule = "recompute" if trained_head or settings.hidden_grad else "evaluate"
    choices: list[tuple[Schedule, bool]] = []
    upstream_needed = settings.entropy_grad or (settings.reduction == "none" and trained_head)
    if fallback == "recompute" and inputs.weight is not None and not upstream_needed:
        online = not trained_head and keeps_exponentials(settings, dtype)
        choices.append(("online", False) if online else ("fused", True))
    if (settings.rank or settings.divergence in ("reverse_kl", "jsd")) and inputs.weight is not None:
        choices.append((fallback, True))  # these sweep the logits twice
    return [*choices, (fallback, False)]


def _may_sample(inputs: Inputs, settings: Settings) -> bool:
    # With "none" the upstream gradient, and so the size of the error, is unknown in forward.
    upstream_known = settings.reduction != "none" and not settings.entropy_grad
    has_matmuls = inputs.weight is not None and (settings.hidden_grad or settings.weight_grad)
    return settings.gradient_tolerance > 0 and upstream_known and has_matmuls


def _tile_choices(widest: int) -> list[int]:
    tiles = [widest]
    while tiles[-1] > ALIGNMENT:
        tiles.append(round_up(tiles[-1] // 2, ALIGNMENT))
    return tiles


def _cost(
    inputs: Inputs, settings: Settings, device: Device, dtype: torch.dtype, whole_rows: bool, schedule: Schedule
) -> _Cost:
    """An upper bound on the buffers of ``Scratch``, and on the temporaries that torch's operations make."""
    wide, narrow = accumulate_dtype(settings.dtype).itemsize, dtype.itemsize
    words = round_up(settings.widest_shard, ALIGNMENT)
    vectors = (inputs.bias, inputs.teacher_bias, inputs.class_weights, inputs.banned)
    fixed = 1024 + 2 * wide * words * sum(vector is not None for vector in vectors)
    per_row, per_word, per_cell = 256, 2 * wide, 0

    heads = [(inputs.hidden, inputs.weight)]
    if inputs.teacher_hidden is not None:
        heads.append((inputs.teacher_hidden, inputs.teacher_weight))
    for hidden, weight in heads:
        per_row += narrow * words if whole_rows else 0
        per_cell += 0 if whole_rows else narrow
        if weight is None:
            per_cell += hidden.dtype.itemsize
        else:
            per_row += hidden.shape[-1] * (hidden.dtype.itemsize + narrow)
            per_word += hidden.shape[-1] * narrow * needs_staging(weight, dtype, device)

    if settings.backend == "torch":
        per_row += ALIGNMENT * (8 + wide)
        kept = schedule in ("fused", "online") and keeps_exponentials(settings, dtype)
        in_place = kept or (narrow == wide and not (whole_rows or settings.rank))
        work_tiles = bool(settings.softcap) + (settings.entropy or settings.rank) + (not in_place)
        per_cell += 1 + wide * work_tiles
    if settings.divergence:
        per_cell += wide * (5 if settings.divergence == "jsd" else 3 + bool(settings.softcap))

    if schedule != "evaluate" and inputs.weight is not None:
        width = inputs.hidden.shape[-1]
        per_row += width * (2 * wide if schedule == "online" else wide)
        if schedule == "recompute" and inputs.weight.dtype.itemsize < wide:
            per_word += width * wide
        if narrow < wide and not device.float32_out:
            per_row += width * (narrow + wide)
            per_word += width * (narrow + wide)
            per_cell += wide
    return _Cost(fixed, per_row, per_word, per_cell)


def _with_sampling(cost: _Cost, inputs: Inputs, settings: Settings, dtype: torch.dtype, sample_tile: int) -> _Cost:
    assert inputs.weight is not None
    wide, narrow, width = accumulate_dtype(settings.dtype).itemsize, dtype.itemsize, inputs.hidden.shape[-1]
    probabilities = (88 + 2 * SKETCH_WIDTH * wide) * round_up(settings.widest_shard, ALIGNMENT)
    mixed = narrow < wide  # the CPU makes float32 temporaries for an operation between two dtypes
    gathered_rows = sample_tile * width * (inputs.weight.dtype.itemsize + narrow + wide + 2 * wide * mixed)
    per_row = (sample_tile + width) * (narrow + 2 * wide * mixed)
    return replace(
        cost,
        fixed=cost.fixed + probabilities + gathered_rows + 6 * SKETCH_WIDTH * width * wide,
        per_row=cost.per_row + per_row,
    )
