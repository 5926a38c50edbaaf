"""Assemble one pass from its plan, tokens, operands and objective, and run it forward or backward."""

from dataclasses import replace

import torch
from torch import Tensor

from lit_chunkce.ops.backends.torch_backend import TorchCrossEntropy
from lit_chunkce.ops.engine import schedules
from lit_chunkce.ops.engine.arguments import Inputs, Outputs, Settings, accumulate_dtype, round_up, spans
from lit_chunkce.ops.engine.gradients import Gradients, HeadGradients, LogitGradients
from lit_chunkce.ops.engine.operands import GivenLogits, LinearHead, Operand
from lit_chunkce.ops.engine.plan import Plan, make_plan
from lit_chunkce.ops.engine.scratch import Scratch
from lit_chunkce.ops.engine.tokens import Tokens, select_tokens
from lit_chunkce.ops.objectives import cross_entropy, divergence
from lit_chunkce.ops.objectives.base import Objective
from lit_chunkce.ops.sampled.gradients import SampledGradients

# float16 logit gradients are scaled so that their bound is this: small probabilities stay normal numbers,
# and there is room above for a bound that was too low.
_FLOAT16_TARGET = 2.0**12


def table_height(settings: Settings) -> int:
    return cross_entropy.SUMS + (divergence.SUMS if settings.divergence else 0)


def run_forward(inputs: Inputs, settings: Settings) -> Outputs:
    plan, tokens = make_plan(inputs, settings), select_tokens(inputs, settings)
    table = tokens.weights.new_empty(table_height(settings), len(tokens))
    work = _Pass(inputs, settings, plan, tokens, table)
    work.hard.start()
    if work.soft is not None:
        work.soft.start()

    gradients = Gradients()
    if plan.gradients_in_forward:
        gradients = work.prepare_gradients(None, None)
        (schedules.fused if plan.schedule == "fused" else schedules.online)(work.grid, work.objective, gradients)
        gradients.finish()
    else:
        schedules.evaluate(work.grid, work.objective)

    losses = tokens.spread(work.objective.losses() * tokens.weights)
    if settings.reduction != "none":
        losses = losses.sum() * work.normaliser
    nll = work.hard.nll().masked_fill_(tokens.weights.isnan(), torch.nan)

    def per_token(wanted: bool, values: Tensor, fill: int = 0) -> Tensor:
        return tokens.spread(values, fill) if wanted else values.new_empty(0)

    return Outputs(
        losses,
        per_token(settings.entropy, work.hard.entropy()),
        work.total_weight,
        tokens.mask,
        per_token(settings.stats, nll),
        per_token(settings.stats, work.hard.predictions, -1),
        per_token(settings.rank, work.hard.rank, -1),
        table.new_empty(0) if work.soft is None else tokens.spread(work.soft.divergences()),
        _pad_table(table, tokens) if plan.schedule == "recompute" else table.new_empty(0),
        *_or_empty(gradients, table),
    )


def run_backward(
    inputs: Inputs, settings: Settings, table: Tensor, loss_grad: Tensor, entropy_grad: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The second half of the "recompute" schedule."""
    plan = replace(make_plan(inputs, settings), whole_rows=False)
    tokens = select_tokens(inputs, settings, check=False)
    work = _Pass(inputs, settings, plan, tokens, table[:, : len(tokens)].contiguous())
    gradients = work.prepare_gradients(loss_grad, entropy_grad)
    schedules.recompute(work.grid, work.objective, gradients)
    gradients.finish()
    results = zip(_or_empty(gradients, table), (inputs.hidden, inputs.weight, inputs.bias), strict=True)
    hidden, weight, bias = (grad if source is None else grad.to(source.dtype) for grad, source in results)
    return hidden, weight, bias


class _Pass:
    def __init__(self, inputs: Inputs, settings: Settings, plan: Plan, tokens: Tokens, table: Tensor) -> None:
        self.inputs, self.settings, self.plan, self.tokens = inputs, settings, plan, tokens
        rows = _even_chunk_rows(len(tokens), plan.rows) if not settings.chunk_size else min(plan.rows, len(tokens))
        # On the CPU, W @ h.T can be twice as fast as h @ W.T. Kernels want each token's logits in one run.
        word_major = settings.backend == "torch" and not plan.device.accelerator and inputs.weight is not None
        self.scratch = Scratch(plan, rows, inputs.hidden.device, word_major)

        operands = [self._operand("student", inputs.hidden, inputs.weight)]
        if inputs.teacher_hidden is not None:
            operands.append(self._operand("teacher", inputs.teacher_hidden, inputs.teacher_weight))
        chunks, tiles = spans(len(tokens), max(rows, 1)), spans(settings.shard_width, plan.tile)
        self.grid = schedules.Grid(operands, chunks, tiles, plan.whole_rows)

        hard_table, soft_table = table[: cross_entropy.SUMS], table[cross_entropy.SUMS :]
        self.hard = _backend(settings.backend)(inputs, settings, tokens, self.scratch, hard_table)
        self.soft = divergence.Distillation(inputs, self.hard, soft_table) if settings.divergence else None
        self.objective: Objective = self.soft or self.hard

        self.total_weight = (tokens.weights * self.hard.label_weights).sum()
        self.normaliser: Tensor | float = 1.0
        if settings.reduction == "mean":
            self.normaliser = self.total_weight.reciprocal().masked_fill_(self.total_weight == 0, 0)

    def prepare_gradients(self, loss_grad: Tensor | None, entropy_grad: Tensor | None) -> Gradients:
        """Hand the upstream gradients to the objective. A missing ``loss_grad`` is 1."""
        upstream = self.tokens.weights * self.normaliser
        if loss_grad is not None:
            upstream = upstream * (self._visited(loss_grad) if loss_grad.ndim else loss_grad)
        entropy = None if entropy_grad is None else self._visited(entropy_grad)
        self.objective.set_upstream(upstream, entropy)

        unscale = None
        if self.plan.dtype == torch.float16 and len(self.tokens):
            unscale = (self.objective.gradient_bound().amax() / _FLOAT16_TARGET).clamp_(min=1e-30)
            self.objective.set_upstream(upstream / unscale, None if entropy is None else entropy / unscale)

        student = self.grid.operands[0]
        if not isinstance(student, LinearHead):
            return LogitGradients(self.inputs.hidden, self.tokens, self.scratch)
        if self.plan.sample_tile and self.grid.tiles and self.grid.chunks:
            return SampledGradients(student, self.inputs, self.settings, unscale, self.grid)
        return HeadGradients(student, self.inputs, self.settings, unscale)

    def _visited(self, per_token: Tensor) -> Tensor:
        ignored = self.tokens.ignored
        return per_token[self.tokens.index] if ignored is None else per_token.masked_fill(ignored, 0)

    def _operand(self, name: str, hidden: Tensor, weight: Tensor | None) -> Operand:
        if weight is None:
            return GivenLogits(name, hidden, self.tokens, self.settings.shard_width, self.scratch)
        return LinearHead(name, hidden, weight, self.tokens, self.settings.shard_width, self.scratch)


def _backend(name: str) -> type[cross_entropy.CrossEntropy]:
    if name == "torch":
        return TorchCrossEntropy
    from lit_chunkce.ops.backends.triton_backend import TritonCrossEntropy

    return TritonCrossEntropy


def _even_chunk_rows(tokens: int, most: int) -> int:
    """Chunks of about equal size, because a short last one runs slowly."""
    chunks = max(1, -(-tokens // most))
    return min(most, tokens, round_up(-(-tokens // chunks), 16))


def _pad_table(table: Tensor, tokens: Tokens) -> Tensor:
    """An operator's output shapes may not depend on the mask."""
    padded = table.new_zeros(table.shape[0], tokens.mask.shape[0])
    padded[:, : len(tokens)] = table
    return padded


def _or_empty(gradients: Gradients, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    found = (gradients.hidden, gradients.weight, gradients.bias)
    hidden, weight, bias = (like.new_empty(0) if grad is None else grad for grad in found)
    return hidden, weight, bias


def output_shapes(inputs: Inputs, settings: Settings) -> Outputs:
    """Empty tensors like those of ``run_forward``, for the compiler."""
    plan, tokens = make_plan(inputs, settings), inputs.labels.numel()
    made = plan.gradients_in_forward

    def empty(wanted: object, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return inputs.hidden.new_empty(shape if wanted else (0,), dtype=dtype or accumulate_dtype(settings.dtype))

    head_shape = (0, 0) if inputs.weight is None else inputs.weight.shape
    return Outputs(
        empty(True, tokens) if settings.reduction == "none" else empty(True),
        empty(settings.entropy, tokens),
        empty(True),
        empty(True, tokens, dtype=torch.bool),
        empty(settings.stats, tokens),
        empty(settings.stats, tokens, dtype=torch.int64),
        empty(settings.rank, tokens, dtype=torch.int64),
        empty(settings.divergence, tokens),
        empty(plan.schedule == "recompute", table_height(settings), tokens),
        empty(made and settings.hidden_grad, tokens, head_shape[1]),
        empty(made and settings.weight_grad, *head_shape),
        empty(made and settings.bias_grad, head_shape[0]),
    )
