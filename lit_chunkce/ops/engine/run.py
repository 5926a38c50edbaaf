"""Assemble one pass, and run it forward or backward.

1. The plan fixes the schedule and the sizes, and the tokens that count are selected.
2. A grid of tiles, an objective on the chosen back end, and a place for the gradients are made.
3. A loop in ``schedules`` visits the tiles.
4. The per-token results are spread back to all tokens.
"""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from lit_chunkce.ops.engine import schedules
from lit_chunkce.ops.engine.arguments import DIFFERENTIABLE, Inputs, Outputs, Settings, Upstream
from lit_chunkce.ops.engine.gradients import Gradients, HeadGradients, LogitGradients
from lit_chunkce.ops.engine.operands import Grid
from lit_chunkce.ops.engine.plan import ALIGNMENT, make_plan, round_up
from lit_chunkce.ops.engine.tokens import select_tokens
from lit_chunkce.ops.objectives import cross_entropy, divergence
from lit_chunkce.ops.objectives.base import Objective
from lit_chunkce.ops.objectives.per_token import TokenFunction, TokenLoss
from lit_chunkce.ops.objectives.sparse import SparseTargets, TopEntries
from lit_chunkce.ops.sampled.gradients import SampledGradients

# float16 logit gradients are scaled so that their bound is this: small probabilities stay normal numbers,
# and there is room above for a bound that was too low.
_FLOAT16_TARGET = 2.0**12
_EVERY_ROW = slice(0, None)


def sums_per_token(settings: Settings) -> int:
    return cross_entropy.SUMS + (divergence.SUMS if settings.divergence else 0)


def run_forward(inputs: Inputs, settings: Settings, function: TokenFunction | None = None) -> Outputs:
    """Autocast must be off. ``function`` is given if and only if ``settings.has_objective``."""
    plan, tokens = make_plan(inputs, settings), select_tokens(inputs, settings)
    grid = Grid(inputs, settings, plan, tokens)
    row_sums = tokens.weights.new_zeros(sums_per_token(settings), len(tokens))
    work = _Pass(grid, row_sums, plan.gradients_in_forward)
    hard, objective, gradients = work.hard, work.objective, work.gradients
    objective.start()

    if function is not None:
        objective = TokenLoss(hard, function, work.token_shares(), work.set_upstream)
    elif gradients is not None:
        work.set_upstream(_EVERY_ROW, Upstream(work.token_shares()))
    if plan.schedule == "online" and isinstance(gradients, HeadGradients):
        schedules.online(grid, objective, hard, gradients)
    else:
        schedules.one_pass(grid, objective, gradients)
    if gradients is not None:
        gradients.finish()
    return _outputs(work, objective, row_sums)


def run_backward(inputs: Inputs, settings: Settings, count: int, row_sums: Tensor, upstream: Upstream) -> list[Tensor]:
    """The second half of the "two_pass" schedule. Returns a gradient for each differentiable input."""
    tokens = select_tokens(inputs, settings, count)
    grid = Grid(inputs, settings, make_plan(inputs, settings, second_pass=True), tokens)
    work = _Pass(grid, row_sums[:, : len(tokens)].contiguous(), with_gradients=True)
    assert work.gradients is not None
    loss = work.token_shares() * (tokens.visited(upstream.loss) if upstream.loss.ndim else upstream.loss)
    work.set_upstream(_EVERY_ROW, Upstream(loss, *(g if g is None else tokens.visited(g) for g in upstream[1:])))
    schedules.second_pass(grid, work.objective, work.gradients)
    work.gradients.finish()
    results = zip(work.gradients.results, inputs[:DIFFERENTIABLE], strict=True)
    return [row_sums.new_empty(0) if grad is None or like is None else grad.to(like.dtype) for grad, like in results]


class _Pass:
    """The objective and the gradients of one pass, and what joins them: the mean's divisor and float16's scale."""

    def __init__(self, grid: Grid, row_sums: Tensor, with_gradients: bool) -> None:
        inputs, settings, plan, tokens = grid.inputs, grid.settings, grid.plan, grid.tokens
        self.grid, backend = grid, importlib.import_module(plan.backend.module)
        self.gradients: Gradients | None = None
        if with_gradients and inputs.weight is None:
            self.gradients = LogitGradients(grid)
        elif with_gradients:
            sampled = plan.sample_tile and grid.tiles and grid.chunks
            self.gradients = SampledGradients(grid) if sampled else HeadGradients(grid)

        self.hard: cross_entropy.CrossEntropy = backend.CrossEntropyTiles(grid, row_sums[: cross_entropy.SUMS])
        self.hard.logit_grad = self.gradients.matrix if isinstance(self.gradients, LogitGradients) else None
        self.objective: Objective = self.hard
        if settings.divergence:
            self.objective = backend.DistillationTiles(self.hard, row_sums[cross_entropy.SUMS :])
        elif settings.top_k:
            self.objective = TopEntries(self.hard)
        elif inputs.indices is not None:
            self.objective = SparseTargets(self.hard)

        weights = tokens.weights if self.hard.label_weights is None else tokens.weights * self.hard.label_weights
        self.total_weight = weights.sum()
        self.normaliser: Tensor | float = 1.0
        if settings.reduction == "mean":
            if inputs.token_weights is None and inputs.class_weights is None and tokens.ignored is None:
                self.normaliser = 1 / max(1, len(tokens))
            else:
                self.normaliser = self.total_weight.reciprocal().masked_fill_(self.total_weight == 0, 0)

    def token_shares(self) -> Tensor:
        """The gradient of the reduced loss with respect to each visited token's loss."""
        return self.grid.tokens.weights * self.normaliser

    def set_upstream(self, rows: slice, upstream: Upstream) -> None:
        self.objective.set_upstream(rows, upstream)
        gradients = self.gradients
        if self.grid.plan.dtype == torch.float16 and isinstance(gradients, HeadGradients) and self.grid.chunks:
            unit = (self.objective.gradient_bound().amax() / _FLOAT16_TARGET).clamp_(min=1e-30)
            unit = unit if gradients.unit is None else unit.maximum(gradients.unit)
            gradients.change_unit(unit)
            scaled = (None if part is None else part / unit for part in upstream[1:])
            self.objective.set_upstream(rows, Upstream(upstream.loss / unit, *scaled))


def _outputs(work: _Pass, objective: Objective, row_sums: Tensor) -> Outputs:
    grid, hard, gradients = work.grid, work.hard, work.gradients
    settings, plan, tokens = grid.settings, grid.plan, grid.tokens

    def per_token(wanted: object, values: Callable[[], Tensor], fill: int = 0) -> Tensor:
        return tokens.spread(values(), fill) if wanted else row_sums.new_empty(0)

    def nll() -> Tensor:  # a pass that does not wait marks a bad label with a NaN weight
        return hard.nll() if tokens.ignored is None else hard.nll().masked_fill_(tokens.weights.isnan(), torch.nan)

    losses = tokens.spread(objective.losses() * tokens.weights)
    entry_logprobs, top_indices, divergences, logit_grad, scaled_hidden = (row_sums.new_empty(0) for _ in range(5))
    if isinstance(objective, TopEntries):
        entry_logprobs = tokens.spread(objective.logprobs(), -torch.inf)
        top_indices = tokens.spread(objective.indices, settings.ignore_index)
    elif isinstance(objective, SparseTargets):
        entry_logprobs = tokens.spread(objective.logprobs())
    elif isinstance(objective, divergence.Distillation):
        divergences = tokens.spread(objective.divergences())

    # An operator's output shapes may not depend on the mask, so what backward reads has a row for every token.
    kept_sums = row_sums.new_empty(0)
    if plan.schedule == "two_pass":
        kept_sums = torch.nn.functional.pad(row_sums, (0, tokens.mask.shape[0] - len(tokens)))
        if tokens.ignored is not None:  # so that backward need not look for bad labels again
            kept_sums[:, : len(tokens)].masked_fill_(tokens.weights.isnan(), torch.nan)
    if isinstance(gradients, HeadGradients) and (kept := gradients.terms[0].scaled_hidden) is not None:
        shape = (kept.shape[0], round_up(settings.shard_size, ALIGNMENT))
        logit_grad, scaled_hidden = grid.scratch.flat("student", shape[0] * shape[1], plan.dtype).view(shape), kept
    results = [None] * DIFFERENTIABLE if gradients is None else gradients.results
    return Outputs(
        losses if settings.reduction == "none" else losses.sum() * work.normaliser,
        per_token(settings.with_entropy, hard.entropy),
        per_token(settings.with_logsumexp, hard.logsumexp),
        entry_logprobs,
        top_indices,
        work.total_weight,
        tokens.mask,
        per_token(settings.with_predictions or settings.has_objective, nll),
        per_token(settings.with_predictions, lambda: hard.predictions, -1),
        per_token(settings.with_rank, lambda: hard.rank, -1),
        divergences,
        row_sums.new_empty(0) if settings.static_shapes else torch.tensor(len(tokens), device="cpu"),
        kept_sums,
        logit_grad,
        scaled_hidden,
        *(row_sums.new_empty(0) if grad is None else grad for grad in results),
    )
