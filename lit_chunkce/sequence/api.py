"""Run a model on this rank's slice of a batch, and give every rank of the group the whole batch's result.

1. Every rank reads the whole batch, so it knows the documents, and shifts the labels before they are cut.
2. The model runs on the slice, with its positions. The cut travels with the documents to attention (``cut.py``).
3. The losses are added up by their weights, and the few numbers a token are gathered.

So to its caller a group is like one of tensor parallelism: all its ranks have the same batch and the same result.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from lit_chunkce._compat.transformers_attention import attention_implementation
from lit_chunkce._untraced import untraced, untraced_context
from lit_chunkce.batch import LABEL_KEYS, METRIC_KEYS, SHIFTED_TWICE, Batch
from lit_chunkce.documents import Documents, read_layout
from lit_chunkce.head.call import ModelTask
from lit_chunkce.head.forward import ChunkedForward
from lit_chunkce.head.labels import Alignment, carried
from lit_chunkce.head.output import NO_LOSS, ChunkedTuple, output_of
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.ops.checks import check_labels
from lit_chunkce.ops.request import Request, Result
from lit_chunkce.ops.sharding import note_repeated
from lit_chunkce.ops.stats import TokenStats, present_fields
from lit_chunkce.packing.api import whole_rows, with_restarts
from lit_chunkce.packing.calls import Packed, PackedHiddenStates, PackedModel
from lit_chunkce.packing.plan import Inputs, Plan, as_arguments, as_inputs, describes_packing
from lit_chunkce.packing.samples import Samples
from lit_chunkce.packing.slices import SlicedDocuments
from lit_chunkce.packing.split import is_per_row
from lit_chunkce.sequence.cut import Cut
from lit_chunkce.sequence.proof import Verdict, judge
from lit_chunkce.sequence.ranks import Ranks
from lit_chunkce.sequence.shard import expect_unused_weights

_WAYS_OUT = (
    "Its tokens may meet only in transformers' attention functions or in lit_chunkce.document_attention, and must take "
    "their positions from position_ids. Its losses must be means over the tokens. Otherwise use another strategy."
)
_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[object, Verdict]] = weakref.WeakKeyDictionary()


class _Slice(NamedTuple):
    plan: Plan
    documents: Documents  # of the whole rows
    inputs: Inputs
    batch: Batch  # only its labels and weights are the slice's
    task: ModelTask


@untraced_context
def sliced_call(
    model: nn.Module, chunked: ChunkedForward, batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any],
    task: ModelTask, ranks: Ranks, attend_across: bool,
) -> Iterator[tuple[ModelTask, tuple[Any, ...], dict[str, Any]]]:  # fmt: skip
    """Gives the task and the arguments for one call of ``model`` inside. Every rank must make that call."""
    call = PackedModel(model, chunked)
    given = {name: value for name, value in kwargs.items() if name not in (*LABEL_KEYS, batch.label_key)}
    plan, documents, inputs, batch, task = _slice_of(call, batch, as_inputs(args, given), task, ranks, attend_across)
    inputs |= as_inputs((), batch.label_arguments)
    with call.applying(plan, documents, inputs):
        yield task.with_batch(batch, chunked.info.last_pass is None), *as_arguments(inputs)


def sliced_hidden_states(
    owner: nn.Module, function: Callable[[Mapping[str, Any]], Any], batch: Batch, task: ModelTask, ranks: Ranks,
    attend_across: bool,
) -> tuple[Any, Batch, ModelTask]:  # fmt: skip
    """``function`` of the slice's fields, and the batch and the task with which its head is to be asked."""
    call = PackedHiddenStates(owner, function)
    part = _slice_of(call, batch, as_inputs((), batch.fields), task, ranks, attend_across)
    return call.run(part.plan, part.documents, part.inputs)[0], part.batch, part.task


@untraced
def _slice_of(call: Packed, batch: Batch, inputs: Inputs, task: ModelTask, ranks: Ranks, across: bool) -> _Slice:
    documents, problem = None, ""
    try:
        documents = _documents_of(call, batch, inputs, across)
    except ValueError as error:
        problem = _cannot_split(call, str(error).rstrip("."))
    known, key = _verdicts.setdefault(call.owner, {}), _situation(call, inputs)
    if ranks.verdicts is not None:
        known, key = ranks.verdicts, call.name
    is_new = ranks.settle(batch, problem, key not in known)
    assert documents is not None
    inputs = inputs if across else with_restarts(inputs, batch)
    if call.is_hidden_states:
        inputs = call.prepare(Plan(), documents, inputs)
    if is_new:
        known[key] = judge(Samples(call, inputs, documents, batch.fields.get("input_ids")))
        if known[key].routes:
            expect_unused_weights(call.model)
    verdict = known[key]
    is_training = any(part.training for part in call.model.modules())
    if reason := verdict.refusal or verdict.loss_refusals[is_training] * (task.request.mode not in NO_LOSS):
        raise UnsupportedModelError(f"{_cannot_split(call, reason)} {_WAYS_OUT}")

    plan, shape = replace(verdict.plan, ignores_documents=across), documents.shape
    inputs, cut = call.prepare(plan, documents, inputs), Cut(ranks, shape[1])
    if "position_ids" in call.parameters and inputs.get("position_ids") is None:
        inputs["position_ids"] = whole_rows(shape, documents.device).position_ids()
    kept = {name: value for name, value in inputs.items() if not describes_packing(name, value, shape)}
    inputs = {name: _part_of(name, value, cut, shape) for name, value in kept.items()}
    alignment = Alignment(_needs_shift(call, batch, task, verdict))
    batch, task = _cut_targets(batch, task, cut, alignment)
    task = task._replace(join=functools.partial(_join, cut, ranks, alignment, task.request))
    return _Slice(plan, SlicedDocuments(shape, documents.spans, documents.device, cut), inputs, batch, task)


def _cannot_split(call: Packed, reason: str) -> str:
    return f"Sequence parallelism cannot split the rows of {call.name.removeprefix('FSDP')}: {reason}."


def _documents_of(call: Packed, batch: Batch, inputs: Inputs, across: bool) -> Documents:
    """Raises ``ValueError`` for a batch that cannot be cut."""
    if getattr(getattr(call.base, "config", None), "is_encoder_decoder", False):
        raise ValueError("it has an encoder and a decoder")
    if batch.labels.ndim != 2:
        raise ValueError(f"its labels must be [batch, sequence], got {tuple(batch.labels.shape)}")
    shape, device, layout = (len(batch.labels), batch.labels.shape[1]), batch.labels.device, batch.layout
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.ndim}
    if not any(value.shape[:2] == shape for value in tensors.values()):
        raise ValueError(f"none of its inputs has the labels' shape {shape}")
    for name, value in tensors.items() if call.pretrained and not call.is_hidden_states else ():
        is_used_up = name in METRIC_KEYS or describes_packing(name, value, shape)
        if not (is_used_up or _token_axis(name, value, shape) or is_per_row(value, shape[0], True)):
            raise ValueError(f"{name!r} of shape {tuple(value.shape)} belongs to no token, so it cannot be cut")

    if layout is not None and layout.has_own_mask:
        raise ValueError("the attention_mask must be [batch, sequence]. Mark packed documents with position_ids")
    documents = batch.documents
    if layout is None or (across and (call.is_hidden_states or not call.takes_mask or layout.visible is None)):
        return whole_rows(shape, device)
    if across:  # only the padding is kept out
        visible = read_layout({"attention_mask": layout.visible}, layout.starts, has_values=True)
        documents = visible and visible.documents(None, device)
    elif documents is not None and batch.causal and not batch.needs_isolation:
        return whole_rows(shape, device)  # as in one process, padding at a row's end needs nothing
    if documents is None:
        raise ValueError("the attention_mask may be 0 only between documents, not inside one")
    return documents


def _situation(call: Packed, inputs: Inputs) -> object:
    """A model is judged again when its modules, its adapter, its attention or the kinds of its inputs change."""
    return (
        (
            call.is_hidden_states,
            str(vars(call.owner).get("active_adapter")),
            hash(tuple(map(id, call.owner.modules()))),
        ),
        frozenset((name, value if isinstance(value, bool) else type(value)) for name, value in inputs.items()),
        tuple(attention_implementation(part.config) for part in call.pretrained),
    )


def _token_axis(name: str | int, value: Any, shape: tuple[int, int]) -> int | None:
    if not isinstance(value, Tensor):
        return None
    if name == "position_ids" and value.shape[-1:] == shape[1:]:
        return -1
    return 1 if value.shape[:2] in (shape, (1, shape[1])) else None


def _part_of(name: str | int, value: Any, cut: Cut, shape: tuple[int, int]) -> Any:
    axis = _token_axis(name, value, shape)
    return value if axis is None else cut.part(value, axis)


def _needs_shift(call: Packed, batch: Batch, task: ModelTask, verdict: Verdict) -> bool:
    """Whether one process would score each position on the next label, by our shift or by the model's."""
    needs_shift, chunked = batch.needs_shift, call.chunked
    if chunked is not None and verdict.shifts is not None:
        # A first call would learn these from its labels and run again, on some ranks only.
        chunked.conventions.masks_checked = True
        if chunked.label_argument is not None:
            chunked.conventions.shifts = verdict.shifts
            needs_shift = needs_shift if batch.label_key in LABEL_KEYS else verdict.shifts
        elif needs_shift and not (verdict.shifts or task.force_shift):
            if task.must_shift:
                raise ValueError(
                    f"The labels are the inputs, and {call.name} does not shift them, so it would learn to copy. Give "
                    "label_argument='labels' to have them shifted."
                )
            needs_shift = False
    if needs_shift and batch.looks_shifted:
        raise ValueError(SHIFTED_TWICE)
    return needs_shift


def _cut_targets(batch: Batch, task: ModelTask, cut: Cut, alignment: Alignment) -> tuple[Batch, ModelTask]:
    """Each target goes to the position that predicts it, and so to that position's rank."""
    check_labels(batch.labels, batch.weights)

    def part(values: Tensor | None) -> Any:
        if values is None:
            return None
        return cut.part(carried(alignment.to_hidden, values.to(batch.labels.device), batch.labels.shape))

    labels, data = cut.part(alignment.to_hidden(batch.labels.long(), batch.ignore_index)), task.data
    known = batch.known and batch.known._replace(counted=min(batch.known.counted, labels.numel()))
    own = replace(
        batch, labels=labels, needs_shift=False, label_key="shift_labels", weights=part(batch.weights), known=known,
        looks_shifted=False,
    )  # fmt: skip
    per_token = tuple(map(part, data.per_token))
    data = data._replace(per_token=per_token, indices=part(data.indices), probabilities=part(data.probabilities))
    return own, task._replace(data=data, force_shift=False, must_shift=False)


@untraced
def _join(
    cut: Cut, ranks: Ranks, alignment: Alignment, request: Request, output: Any, extra: dict[str, Tensor]
) -> tuple[Any, dict[str, Tensor]]:
    """The whole batch's output and extra losses. The model's other outputs are only a slice's, and are left out."""
    stats = TokenStats(**{name: cut.whole(field) for name, field in present_fields(output.stats).items()})
    if request.mode in NO_LOSS:
        entropy, indices = (cut.whole(output[name]) if name in output else None for name in ("entropy", "indices"))
        result = Result(cut.whole(output["logprobs"]), stats.mask.sum(), stats, entropy=entropy, indices=indices)
        whole = output_of(result, alignment, request, None, None)
    else:
        loss, total = output.loss, cut.sum(output.total_weight)
        if request.options.reduction == "mean":
            loss = cut.sum(loss * (output.total_weight / total.masked_fill(total == 0, 1)).to(loss))
        else:
            loss = cut.sum(loss) if request.options.reduction == "sum" else alignment.to_labels(cut.whole(loss))
        parts = [loss if part is output.loss else None for part in output] if type(output) is ChunkedTuple else None
        whole = output_of(Result(loss, total, stats), alignment, request, parts, loss)
        extra = {name: cut.sum(mean * (cut.width / cut.length)) for name, mean in extra.items()}
    if ranks.across is not None:
        note_repeated(whole.stats.mask, ranks.across)
    return whole, extra
