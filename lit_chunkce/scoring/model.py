"""One request to a whole model. The module, the mixin, the Fabric hook and the ``model_*`` functions all end here."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lit_chunkce._untraced import untraced_frame
from lit_chunkce.head.api import find_chunked, send_request
from lit_chunkce.head.call import ModelTask, Teacher
from lit_chunkce.head.find import head_candidates
from lit_chunkce.head.forward import ChunkedForward, is_routed
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.model.trial import without_dropout
from lit_chunkce.model.wrappers import is_under_fsdp, unwrap
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.request import Request
from lit_chunkce.packing.api import is_mask_costly, packed_call
from lit_chunkce.packing.share import shared_call
from lit_chunkce.scoring.calls import Call, Packing, across_documents
from lit_chunkce.sequence.api import sliced_call


@untraced_frame
def score_model(model: nn.Module, chunked: ChunkedForward, call: Call, task: ModelTask, packing: Packing) -> Any:
    """Call the model through its wrappers, with its documents apart, and have its head answer the request."""
    batch = call.batch
    if packing.ranks is not None:
        with on_slice(model, chunked, call, task, packing) as (task, args, kwargs):
            return send_request(model, chunked, task, args, kwargs)
    with isolating(model, chunked, call._replace(kwargs=call.kwargs | batch.label_arguments), packing) as kwargs:
        return send_request(model, chunked, task.with_batch(batch, chunked.info.last_pass is None), call.args, kwargs)


@untraced_frame
def on_slice(
    model: nn.Module, chunked: ChunkedForward, call: Call, task: ModelTask, packing: Packing
) -> contextlib.AbstractContextManager[tuple[ModelTask, tuple[Any, ...], dict[str, Any]]]:
    """Gives the task and the arguments for one call of the model inside, on this rank's slice of the rows."""
    assert packing.ranks is not None
    kwargs = across_documents(model, call.batch, call.kwargs) if packing.attend_across else call.kwargs
    return sliced_call(model, chunked, call.batch, call.args, kwargs, task, packing.ranks, packing.attend_across)


@untraced_frame
def isolating(
    model: nn.Module, chunked: ChunkedForward | None, call: Call, packing: Packing
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Gives the keyword arguments for one call of the model inside, in which each document is as if alone."""
    batch, args, kwargs = call
    if chunked is not None and is_routed(chunked.module):  # inside ``separate_documents``
        return contextlib.nullcontext(kwargs)
    if packing.attend_across:
        kwargs = across_documents(model, batch, kwargs)
    elif packing.isolation != "model" and batch.hides_tokens and "attention_mask" not in kwargs:
        raise UnsupportedModelError(
            f"The batch's attention_mask hides tokens from later ones, and {type(unwrap(model)).__name__}.forward "
            "takes no attention_mask. Give it one, or mark packed documents with position_ids."
        )
    if packing.share_prefixes and chunked is not None:
        shared = shared_call(model, batch, args, kwargs, chunked=chunked, isolation=packing.way)
        if shared is not None:
            return shared
    if batch.needs_isolation or (packing.way == "auto" and is_mask_costly(batch.labels)):
        return packed_call(model, batch, args, kwargs, chunked=chunked, isolation=packing.way)
    return contextlib.nullcontext(kwargs)


@untraced_frame
def capture_teacher(teacher: nn.Module, student: ChunkedForward | None, call: Call, packing: Packing) -> Teacher:
    """Run a teacher up to its logits."""
    chunked = _teacher_forward(teacher, student)
    task = ModelTask(Request("capture", chunked.options), copy_weights=is_under_fsdp(teacher))
    if packing.isolation == "model":  # that was said of the student
        packing = replace(packing, isolation="auto" if student is None or not _is_twin(teacher, student) else "model")
    with torch.no_grad(), without_dropout(teacher):
        captured: Teacher = score_model(teacher, chunked, call, task, packing).teacher
    return captured


def _is_twin(teacher: nn.Module, student: ChunkedForward) -> bool:
    return type(student.module) is type(unwrap(teacher))


def _teacher_forward(teacher: nn.Module, student: ChunkedForward | None) -> ChunkedForward:
    if (chunked := find_chunked(teacher)) is not None:
        return chunked
    core = unwrap(teacher)
    if student is None or not _is_twin(teacher, student):
        return ChunkedForward(core, head_candidates(core, None), LossOptions(), None, causal=True)
    # A teacher of the student's class has its head in the same place, and takes its labels in the same way.
    chunked = ChunkedForward(
        core, [student.paths, *student.other_guesses], LossOptions(), student.label_argument, causal=True
    )
    chunked.conventions, chunked.warned = student.conventions, student.warned
    return chunked
