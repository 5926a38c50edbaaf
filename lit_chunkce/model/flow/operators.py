"""Watch torch's operators: run each, apply its rule, and label its outputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_chunkce._compat.capture import has_values
from lit_chunkce._compat.dispatch import running_backward, signature_of, storage_of
from lit_chunkce.model.flow import rules
from lit_chunkce.model.flow.findings import Kind, is_called_from
from lit_chunkce.model.flow.labels import Owners, Record
from lit_chunkce.model.flow.operation import CHOICE, COUNT, Operation, hardened, is_integer, tensors_in
from lit_chunkce.model.flow.tracer import GRADIENTS, SHARDING, WEIGHTS, Tracer

# The torch functions whose numbers of tokens are bounds. The rule for views judges those.
_TAKE_BOUNDS = frozenset({"__getitem__", "__setitem__", "narrow", "select", "split", "split_with_sizes"})


def follow_operator(tracer: Tracer, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if tracer.is_paused:
        return func(*args, **kwargs)
    if running_backward() != tracer.backward:  # it would add to the weights' gradients
        raise RuntimeError("it runs a backward pass of its own")
    with tracer.paused():
        signature, labels = signature_of(func), tracer.labels
        named = signature.defaults | dict(zip(signature.defaults, args, strict=False)) | kwargs
        name = signature.name if signature.name.endswith("__") else signature.name.removesuffix("_")
        inputs = list(tensors_in([value for key, value in named.items() if key != "out"]))
        if name == "lift_fresh":  # made from Python's numbers
            labels.add(inputs[0], Record())
        inputs = inputs[1:] if name in rules.BLANKS or name in rules.OVERWRITES else inputs
        records = [tracer.record(tensor) for tensor in inputs]
        tracer.steps.append(_described(name, named, inputs, records))
        if name in rules.CHOOSERS and records[0].owners is not None and _may_be_scores(named):
            # Weights that start at zero would send every token to the same expert, in its first order.
            args = (torch.rand_like(args[0]), *args[1:])
        result = func(*args, **kwargs)
        written = list(tensors_in([named[key] for key in signature.written]))
        outputs = list(tensors_in(result)) or written
        findings = frozenset().union(*map(labels.findings, inputs))
        sources = frozenset().union(*(record.sources for record in records))
        op = Operation(name, named, inputs, outputs, findings, sources, tracer.lengths, labels, tracer.finding)
        if isinstance(result, (int, float, complex)) and "sym_" not in name:
            _follow_read(tracer, op)
        elif outputs and inputs and _is_view(func, op, records[0], bool(written)):
            _follow_view(tracer, op)
        elif outputs:
            _follow_result(tracer, func, op, written)
        return result


def _described(name: str, args: dict[str, Any], inputs: list[Tensor], records: list[Record]) -> str:
    """What has to be the same on both sides of a branch for them to compute the same."""
    plain = [value for value in args.values() if next(tensors_in(value), None) is None]
    if name == "lift_fresh" and has_values(inputs[0]):
        plain = inputs[0].tolist()
    origins = [
        record.step if record.is_new else id(storage_of(tensor)) if WEIGHTS in record.sources else record.sources
        for tensor, record in zip(inputs, records, strict=True)
    ]
    return f"{name} {plain} {origins}"


def _may_be_scores(args: dict[str, Any]) -> bool:
    scores = args["self"]
    return bool(scores.is_floating_point() and has_values(scores) and args.get("dim") is not None)


def _is_view(func: Any, op: Operation, first: Record, is_written: bool) -> bool:
    return torch.Tag.inplace_view in func.tags if is_written else op.labels.record(op.outputs[0]) is first


def _follow_read(tracer: Tracer, op: Operation) -> None:
    for tensor in op.inputs if tracer.function != "one_hot" else ():  # that only checks its range
        tracer.read("item", tensor, follows_counts=tracer.function in (*_TAKE_BOUNDS, "item", "__bool__"))
        if tracer.function in _TAKE_BOUNDS and tracer.is_count(tensor):
            tracer.lengths = tracer.lengths | {rules.FAR_START: "count"}


def _follow_view(tracer: Tracer, op: Operation) -> None:
    if op.lengths and tracer.function not in (*_TAKE_BOUNDS, "arange"):
        op.report("length")
    inherited = op.findings
    rules.view(op)
    if op.findings != inherited:
        op.findings = hardened(op.findings)
    if op.findings != tracer.record(op.inputs[0]).findings:
        op.labels.of_views |= {id(output): (output, op.findings) for output in op.outputs}


def _follow_result(tracer: Tracer, func: Any, op: Operation, written: list[Tensor]) -> None:
    labels, has_tokens = op.labels, any(map(op.labels.has_tokens, op.inputs))
    if not rules.keeps_bookkeeping(op):
        op.findings = hardened(op.findings)
    _judge_lengths(tracer, op)
    if has_tokens and any(tracer.record(x).is_unwritten for x in op.inputs if not any(x is y for y in written)):
        op.report("unknown")  # a kernel that torch does not see has filled it
    if not has_tokens and not rules.is_linear(op, lambda x: GRADIENTS in tracer.record(x).sources):
        tracer.report("result", tracer.finding("mixes", f"{op.name} of a weight's gradient"))
    owners = _apply_rule(tracer, func, op) if has_tokens or op.name == "nonzero" else None
    if torch.Tag.nondeterministic_seeded in func.tags and owners is None and op.outputs[0].numel() % tracer.tokens:
        op.report("random")
    # Routers also count in floats.
    stays_routing = op.name in ("histc", "_to_copy", "scatter")
    for index, output in enumerate(op.outputs):
        sources = op.sources if is_integer(output) or stays_routing else op.sources - {CHOICE, COUNT}
        are_sorted_values = op.name == "sort" and index == 0 and owners is not None  # each is its token's own
        findings = labels.findings(op.inputs[0]) if are_sorted_values else op.findings
        if any(output is tensor for tensor in written):
            record = tracer.record(output)
            record.findings, record.sources = labels.findings(output) | findings, record.sources | sources
            record.is_unwritten = False
            if not record.is_new and not is_called_from(SHARDING):
                tracer.report("state", tracer.finding("state", f"{op.name}_", sources), *findings)
        else:
            is_unwritten = "empty" in op.name and output.numel() > 0
            labels.add(output, Record(findings, sources, is_unwritten=is_unwritten, step=len(tracer.steps)))
        labels.set_owners(output, None if owners is None else rules.fitted(owners, output))


def _judge_lengths(tracer: Tracer, op: Operation) -> None:
    """TorchScript reads shapes without a call that could be seen, so a range as long as the row counts in any case."""
    output = op.outputs[0]
    if op.name in ("arange", "linspace", "eye") and (op.lengths or op.labels.has_tokens(output)):
        is_plain = op.name == "arange" and {*op.lengths.values()} == {"size"} and not op.args.get("start")
        kind: Kind = "place" if is_plain and output.numel() == op.labels.period else "length"
        op.report(kind, is_bookkeeping=is_plain and is_integer(output))
    elif op.lengths and tracer.function not in (*_TAKE_BOUNDS, "arange"):
        op.report("length")


def _apply_rule(tracer: Tracer, func: Any, op: Operation) -> Owners | None:
    try:
        owners = rules.rule_for(func, op.name)(op)
    except (ValueError, IndexError, RuntimeError):  # such as indices that have no values
        op.report("unknown")
        return None
    if owners is not None and rules.fitted(owners, op.outputs[0]) is None:
        op.report("unknown")
    is_masked = op.name == "index" and any(index.dtype == torch.bool for index in op.inputs[1:])
    if owners is not None and (is_masked or op.name == "nonzero"):
        finding = tracer.finding("unknown", "a mask that selects no tokens")
        tracer.selections[finding] = tracer.selections.get(finding, False) or len(np.unique(owners)) > 1
    return owners
