"""What a call will return and cost, from its plan alone: for the compiler, FLOP counters and memory estimates."""

import torch
from torch import Tensor

from lit_chunkce.ops.engine.arguments import DIFFERENTIABLE, Inputs, Outputs, Settings
from lit_chunkce.ops.engine.plan import ALIGNMENT, make_plan, needs_staging, round_up
from lit_chunkce.ops.engine.run import sums_per_token


def output_shapes(inputs: Inputs, settings: Settings) -> Outputs:
    """Empty tensors like those of ``run_forward``."""
    plan, tokens = make_plan(inputs, settings), inputs.labels.numel()

    def empty(wanted: object, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return inputs.hidden.new_empty(shape if wanted else (0,), dtype=dtype if dtype and wanted else plan.wide)

    made = [plan.gradients_in_forward and needed for needed in settings.needs_grad]
    made[1] &= not plan.defers_weight_grad
    k = settings.top_k if inputs.indices is None else inputs.indices.shape[-1]
    return Outputs(
        empty(True, tokens) if settings.reduction == "none" else empty(True),
        empty(settings.with_entropy, tokens),
        empty(settings.with_logsumexp, tokens),
        empty(k, tokens, k),
        empty(settings.top_k, tokens, k, dtype=torch.int64),
        empty(True),
        empty(True, tokens, dtype=torch.bool),
        empty(settings.with_predictions or settings.has_objective, tokens),
        empty(settings.with_predictions, tokens, dtype=torch.int64),
        empty(settings.with_rank, tokens, dtype=torch.int64),
        empty(settings.divergence, tokens),
        empty(False) if settings.static_shapes else torch.empty((), dtype=torch.int64, device="cpu"),
        empty(plan.schedule == "two_pass", sums_per_token(settings), tokens),
        empty(plan.defers_weight_grad, tokens, round_up(settings.shard_size, ALIGNMENT), dtype=plan.dtype),
        empty(plan.defers_weight_grad, tokens, inputs.hidden.shape[-1]),
        *(empty(wanted, *shape) for wanted, shape in zip(made, _gradient_shapes(inputs), strict=True)),
    )


def backward_shapes(inputs: Inputs, settings: Settings, row_sums: Tensor) -> list[Tensor]:
    """Empty tensors like those of ``run_backward``."""
    sources = zip(inputs[:DIFFERENTIABLE], _gradient_shapes(inputs), settings.needs_grad, strict=True)
    return [
        source.new_empty(shape) if source is not None and needed else row_sums.new_empty(0)
        for source, shape, needed in sources
    ]


def _gradient_shapes(inputs: Inputs) -> list[tuple[int, ...]]:
    """Those of hidden states are flat."""
    shapes = [() if source is None else tuple(source.shape) for source in inputs[:DIFFERENTIABLE]]
    for place in (0, 3):
        shapes[place] = (inputs.labels.numel(), *shapes[place][-1:])
    return shapes


def matmul_flops(inputs: Inputs, settings: Settings, tokens: int, *, second_pass: bool) -> int:
    """The operations of the exact matmuls, for ``tokens`` visited tokens."""
    plan = make_plan(inputs, settings, second_pass=second_pass)
    weights = (inputs.weight, inputs.adapter_weight, inputs.teacher_weight, inputs.teacher_adapter_weight)
    base, adapter, *teacher = (0 if weight is None else weight.shape[1] for weight in weights)
    width = base + adapter + sum(teacher)
    if (settings.with_rank or settings.divergence in ("reverse_kl", "jsd")) and not (plan.whole_rows or second_pass):
        width *= 2  # the second sweep has no kept logits to read
    if plan.gradients_in_forward or second_pass:
        hidden_grad, weight_grad, _, *adapter_grads = settings.needs_grad
        width += base * (hidden_grad + (weight_grad and not plan.defers_weight_grad)) + adapter * sum(adapter_grads)
    return 2 * tokens * settings.shard_size * width


def working_bytes(inputs: Inputs, settings: Settings, *, second_pass: bool) -> int:
    """The bytes that a call holds at its peak beside its inputs and its outputs, if every token counts."""
    plan, tokens = make_plan(inputs, settings, second_pass=second_pass), inputs.labels.numel()
    chunks = max(1, -(-tokens // plan.rows))
    rows = plan.rows if settings.chunk_size else min(plan.rows, round_up(-(-tokens // chunks), 16))
    total = plan.scratch_bytes * rows // plan.rows
    if plan.defers_weight_grad:  # these buffers are outputs
        total -= tokens * (round_up(settings.shard_size, ALIGNMENT) * plan.dtype.itemsize)
    casts_products = plan.dtype != plan.wide and not plan.device.float32_out and inputs.weight is not None
    if casts_products and (plan.gradients_in_forward or second_pass) and (chunks == 1 or not settings.needs_grad[1]):
        total -= plan.tile * inputs.hidden.shape[-1] * plan.wide.itemsize  # no tile is cast to be added to dW
    for weight in (inputs.weight, inputs.teacher_weight):
        if weight is not None and weight.dtype != plan.dtype and not needs_staging(weight, plan):
            total += weight.numel() * plan.dtype.itemsize  # autocast's copy
    if second_pass and settings.needs_grad[0] and inputs.weight is not None and inputs.hidden.dtype != plan.wide:
        total += inputs.hidden.numel() * plan.wide.itemsize  # dH before it is rounded
    return max(0, total)
