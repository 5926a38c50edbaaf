"""Call the real head exactly once, with the pass as its forward and the loss as its output.

Sharding hooks on the head then gather its weight and reduce its gradient, as they do in any other call.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce.heads.column_parallel import first_copy, replicate
from lit_chunkce.heads.eager import eager
from lit_chunkce.heads.errors import unsupported
from lit_chunkce.heads.find import is_fsdp_unit, output_width, unwrap
from lit_chunkce.heads.overrides import forward_replaced, hooks_only_looking
from lit_chunkce.heads.recompute import is_tokenwise, score_by_recomputing
from lit_chunkce.heads.steps import Folded, Step, fold, replay, rescales
from lit_chunkce.heads.task import OpenHead, Task, as_request, as_teacher
from lit_chunkce.ops.request import Head, Result, Targets
from lit_chunkce.ops.score import score
from lit_chunkce.ops.sharding import is_dtensor


@dataclass
class HeadRun:
    result: Result | None = None
    captured: OpenHead | None = None
    kind: str = "fast"


@eager
def run_head(
    model_name: str, head: nn.Module, hidden: Tensor, steps: tuple[Step, ...], labels: Tensor, task: Task
) -> HeadRun:
    """``labels`` and the task's token weights line up with ``hidden``. ``steps`` follow the head in the model."""
    core, run = unwrap(head), HeadRun()
    own_forward = core.forward
    is_linear = getattr(own_forward, "__func__", None) is nn.Linear.forward
    if rescales(steps) and (task.options.softcap is not None or task.options.logit_scale != 1):
        raise unsupported(model_name, "it scales or caps its logits itself, so give neither logit_scale nor softcap.")
    if "_checkpoint_wrapped_module" in {name for wrapper in head.modules() for name in wrapper._modules}:
        raise unsupported(model_name, "its head is wrapped for activation checkpointing, which chunking replaces.")
    replicated: list[bool] = []

    def forward(hidden: Tensor) -> Any:
        opened = _open(model_name, core, own_forward, is_linear, hidden, steps)
        run.kind = "fast" if opened.linear and (task.teacher is None or task.teacher.linear) else "recomputed"
        if task.capture:
            run.captured = _capture(model_name, opened, task)
            values = torch.zeros((), device=hidden.device)
        else:
            run.result = result = _score(model_name, core, opened, labels, task)
            values = result.value if result.entropy is None else torch.stack([result.value, result.entropy])
        replicated.append(is_dtensor(hidden))
        return replicate(values, hidden) if is_dtensor(hidden) else values

    with forward_replaced(core, forward), hooks_only_looking(model_name, {head, core}):
        output = head(hidden)

    if not replicated:
        raise unsupported(model_name, "calling its head does not run the head's forward.")
    if replicated[0]:
        output = first_copy(output)
    if run.result is not None:
        loss, entropy = (output, None) if run.result.entropy is None else output
        run.result = run.result._replace(value=loss, entropy=entropy)
    return run


def _open(
    model_name: str, core: Any, forward: Callable[..., Any], is_linear: bool, hidden: Tensor, steps: tuple[Step, ...]
) -> OpenHead:
    def project(states: Tensor) -> Tensor:
        return replay(steps, forward(states))

    words = output_width(core) or 0
    kept = min([words, *(step.args[1] for step in steps if step.name == "keep_words")])
    weight = core.weight if is_linear else None
    if weight is not None and (weight.ndim != 2 or (is_dtensor(weight) and not is_dtensor(hidden))):
        raise unsupported(
            model_name,
            "its weight is still sharded when the loss is computed. With FSDP, make the head a unit of its own, "
            "group it with a tied embedding, or leave it in the unit whose forward computes the loss.",
        )
    folded = fold(steps, words)
    plain_weight = type(weight) in (Tensor, nn.Parameter) or is_dtensor(weight)
    if (
        weight is not None
        and plain_weight
        and folded is not None
        and not (is_dtensor(weight) and folded.bias is not None)
    ):
        bias = core.bias
        if folded.bias is not None:
            bias = (folded.bias if bias is None else folded.bias + bias).to(weight)
        return OpenHead(hidden, kept, project, Head(hidden, weight, bias), folded)

    if is_dtensor(hidden) or any(is_dtensor(parameter) for parameter in core.parameters()):
        raise unsupported(model_name, "a head that is sharded during its forward must be a plain linear layer.")
    if any(is_fsdp_unit(part) for part in core.modules() if part is not core):
        raise unsupported(
            model_name, "parts of its head are FSDP units, which would gather once a chunk. Wrap it whole."
        )
    opened = OpenHead(hidden, kept, project, None, Folded())
    if not is_tokenwise(core, opened):
        raise unsupported(model_name, "its head mixes tokens, so chunks would change the result. Name a later layer.")
    return opened


def _score(model_name: str, core: nn.Module, head: OpenHead, labels: Tensor, task: Task) -> Result:
    teacher, options = task.teacher, task.options
    if head.hidden.shape[:-1] != labels.shape or (teacher and teacher.hidden.shape[:-1] != labels.shape):
        shapes = [tuple(source.hidden.shape) for source in (head, teacher) if source]
        raise ValueError(f"{model_name}: hidden states of shape {shapes} do not match labels of {tuple(labels.shape)}.")
    if isinstance(options.class_weights, Tensor):  # options are no part of the model, so they did not move with it
        options = replace(options, class_weights=options.class_weights.to(labels.device, non_blocking=True))
    linear = head.linear if teacher is None or teacher.linear else None
    if linear is not None:
        folded = _with_options(head.folded, task)
        options = replace(options, logit_scale=folded.scale, softcap=folded.softcap, vocab_size=folded.vocab_size)
    elif is_dtensor(head.hidden):
        raise unsupported(model_name, "with a sharded vocabulary, the teacher's head must be a plain linear layer.")
    if task.temperature is not None:
        options = replace(options, reduction="none")
    if linear is None:
        return score_by_recomputing(core, head, labels, options, task)
    return score(
        linear, Targets(labels, task.token_weights), as_request(task, options),
        teacher=as_teacher(teacher, teacher.linear, task) if teacher and teacher.linear else None,
    )  # fmt: skip


def _with_options(folded: Folded, task: Task) -> Folded:
    """At most one of the two has a scale or softcap."""
    options = task.options
    sizes = [size for size in (folded.vocab_size, options.vocab_size) if size]
    return Folded(folded.scale * options.logit_scale, folded.softcap or options.softcap, None, min(sizes, default=None))


def _capture(model_name: str, head: OpenHead, task: Task) -> OpenHead:
    head.folded = _with_options(head.folded, task)
    if task.capture_copies and head.linear is None:
        raise unsupported(model_name, "under FSDP a teacher's head must be a plain linear layer.")
    if task.capture_copies and head.linear is not None:
        hidden, weight, bias = head.linear[:3]
        weight, bias = (None if part is None else part.detach().clone() for part in (weight, bias))
        head.linear = Head(hidden, weight, bias)
    return head
