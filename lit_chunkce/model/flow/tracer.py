"""Watch one call: torch's operators for the flow of tokens, and its Python functions for what leaves the tensors."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.capture import has_values
from lit_chunkce._compat.dispatch import custom_function, dispatch_mode, running_backward, signature_of
from lit_chunkce.model.flow import rules
from lit_chunkce.model.flow.findings import Finding, Kind, Target, is_called_from, running_code, running_module
from lit_chunkce.model.flow.labels import Labels, Owners, Record
from lit_chunkce.model.flow.lengths import Length, Role, is_length, without_lengths
from lit_chunkce.model.flow.operation import CHOICE, COUNT, Operation, hardened, is_integer, tensors_in

WEIGHTS = "weights"
_NO_SOURCES: frozenset[str] = frozenset()
_NO_FINDINGS: frozenset[Finding] = frozenset()
# They make or reshape a token axis that is the same all along, whatever its length.
_TAKE_A_SHAPE = frozenset({
    "view", "reshape", "unflatten", "expand", "broadcast_to", "repeat", "tile", "zeros", "ones", "empty", "full",
    "new_zeros", "new_ones", "new_empty", "new_full", "rand", "randn", "randint",
})  # fmt: skip
_TAKE_BOUNDS = frozenset({"__getitem__", "__setitem__", "narrow", "select", "split", "split_with_sizes"})
_EXPOSE_VALUES = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})
_BYPASS_OPERATORS = frozenset({"data_ptr", "register_hook"})  # a kernel of one's own, and a change of the gradient
# Its experts sum their outputs in pieces when there are very many tokens, which gives the same sums.
_EQUAL_BRANCHES = "transformers.integrations.moe."
_SHARDING = "torch.distributed."  # its hooks and gathers do not change what is computed


class _Running(threading.local):
    tracer: "Tracer | None" = None


_running = _Running()


def is_following() -> bool:
    """Whether this thread is inside ``follow_tokens``."""
    return _running.tracer is not None


@contextlib.contextmanager
def not_followed() -> Iterator[None]:
    """For the caller's own bookkeeping. Nothing is reported, and the tensors that are made count as unknown tables."""
    with contextlib.nullcontext() if _running.tracer is None else _running.tracer.paused():
        yield


class Tracer(TorchFunctionMode):
    """Comparisons of a length at the code ``flipped`` get the other outcome, which shows what lies behind them.

    Attributes:
        found: The findings that need no tensor to carry them to the result.
        steps: The operators that ran on tokens, with their plain arguments.
        branches: For each line that compares a length, its finding, and the number of steps before it.
        selections: For each line that selects tokens by a mask, whether it ever got enough of them to be followed.
    """

    def __init__(self, labels: Labels, names: Mapping[int, str], tokens: int, shortest: int, flipped: str) -> None:
        super().__init__()
        self.labels, self.names, self.tokens, self.shortest, self.flipped = labels, names, tokens, shortest, flipped
        self.found: dict[Finding, None] = {}
        self.order: dict[tuple[str, str, str], int] = {}
        self.steps: list[str] = []
        self.branches: dict[str, tuple[Finding, int]] = {}
        self.selections: dict[Finding, bool] = {}
        self.is_token_size, self._is_paused, self._backward = labels.is_token_size, True, running_backward()
        self._function = ""
        self._lengths: dict[int, Role] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        before, _running.tracer, self._is_paused = _running.tracer, self, False
        try:
            with self, dispatch_mode(self._dispatch):
                yield
        finally:
            _running.tracer, self._is_paused = before, True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def finding(self, kind: Kind, what: str, sources: frozenset[str] = _NO_SOURCES) -> Finding:
        (code, library), module = running_code(), running_module(self.names)
        self.order.setdefault((kind, what, code), len(self.order))
        return Finding(kind, what, code, module=module, library=library, sources=sources - {CHOICE, COUNT})

    def report(self, target: Target, *findings: Finding) -> None:
        self.found |= {replace(finding, target=target, is_bookkeeping=False): None for finding in findings}

    def length_is_used(self, how: str) -> None:
        if not self._is_paused:
            self.report("python", self.finding("length", how))

    def branch(self, outcome: bool) -> bool:
        if self._is_paused or is_called_from(_EQUAL_BRANCHES):
            return outcome
        finding = self.finding("length", "a comparison")
        self.branches.setdefault(finding.code, (finding, len(self.steps)))
        return outcome != (finding.code == self.flipped)

    def note_graph(self, tensor: Tensor) -> None:
        """A gradient may flow through what the values never do, so the graph's nodes carry findings too."""
        if self.labels.record(tensor) and (node := tensor.grad_fn) is not None:
            notes: Any = node.metadata
            if findings := self.labels.findings(tensor):
                notes[Finding] = findings | notes.get(Finding, frozenset())
            if custom_function(node) and (owners := self.labels.owners(tensor)) is not None:
                notes[Labels, tensor.output_nr] = owners.copy(), tensor.device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lengths: list[Length] = []
        given, args = args, without_lengths(args, lengths)
        fill = (kwargs or {}).get("fill_value", given[-1] if given else None)
        kwargs = {name: without_lengths(value, lengths) for name, value in (kwargs or {}).items()}
        if self._is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self._measured(func.__self__.__name__, args, {}, func(*args))
        if name in ("size", "numel", "nelement", "__len__"):
            return self._measured(name, args, kwargs, func(*args, **kwargs))
        roles = {length.value: length.role for length in lengths}
        if name in _TAKE_A_SHAPE and "other" not in roles.values() and not (name.endswith("full") and is_length(fill)):
            roles = {}
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], _spelled_out(args[1], given[1]), *args[2:])
        for tensor in tensors_in(args):
            self.note_graph(tensor)
        before = self._function, self._lengths
        self._function, self._lengths = name, roles
        try:
            result = func(*args, **kwargs)
        finally:
            self._function, self._lengths = before
        for tensor in tensors_in(result):
            self.note_graph(tensor)
        if name in _BYPASS_OPERATORS and self.labels.has_tokens(args[0]) and not is_called_from(_SHARDING):
            self.report("result", self.finding("unknown", name))
        if name in _EXPOSE_VALUES:
            self._read(name, [args[0]], is_followed=name == "tolist")
        is_count = name in ("item", "tolist") and self._is_routing(args[0]) and COUNT in self._record(args[0]).sources
        return _as_counts(result, self) if is_count else result

    def _measured(self, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        """A tensor's shape or size, with a ``Length`` wherever it counts tokens."""
        if name not in ("shape", "size", "numel", "nelement", "__len__") or not self.labels.has_tokens(args[0]):
            return result
        tensor = args[0]
        dim = 0 if name == "__len__" else args[1] if len(args) > 1 else kwargs.get("dim")
        dims = range(tensor.ndim) if dim is None else [dim]
        counts = [self.labels.is_token_axis(tensor, each) for each in dims]
        if not any(counts):
            return result
        if name == "__len__":  # Python makes a plain int of it
            self.length_is_used("len")
            return result
        if isinstance(result, int):
            return Length(result, "size", self)
        return torch.Size([Length(n, "size", self) if is_so else n for n, is_so in zip(result, counts, strict=True)])

    def _record(self, tensor: Tensor) -> Record:
        """A tensor that the call did not make is a weight, or else a table that was made for a row of this length."""
        if (record := self.labels.record(tensor)) is None:
            record = self.labels.add(tensor, Record(sources=frozenset({WEIGHTS}), is_new=False))
            if self.labels.has_tokens(tensor):
                record.findings = frozenset({self.finding("place", "a table as long as the row")})
        return record

    def _is_routing(self, tensor: Tensor) -> bool:
        is_bookkeeping = any(finding.is_bookkeeping for finding in self.labels.findings(tensor))
        return is_bookkeeping and CHOICE in self._record(tensor).sources

    def _read(self, name: str, tensors: list[Tensor], is_followed: bool) -> None:
        """Python may learn which experts got tokens, and how many as long as that number is followed."""
        for tensor in tensors:
            sources, findings = self._record(tensor).sources, self.labels.findings(tensor)
            is_count = COUNT in sources and tensor.dtype != torch.bool
            if self._is_routing(tensor) and self.labels.owners(tensor) is None and (is_followed or not is_count):
                self.report("python", self.finding("routes", name))
                if is_count and self._function in _TAKE_BOUNDS:
                    self._lengths = self._lengths | {rules.FAR_START: "count"}
            elif sources or findings:
                kinds = {finding.kind for finding in findings}
                is_draw = not sources and kinds == {"random"}
                self.report("python", self.finding("random" if is_draw else "value", name, sources))

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return func(*args, **kwargs)
        if running_backward() != self._backward:  # it would add to the weights' gradients
            raise RuntimeError("it runs a backward pass of its own")
        with self.paused():
            signature = signature_of(func)
            named = signature.defaults | dict(zip(signature.defaults, args, strict=False)) | kwargs
            name = signature.name if signature.name.endswith("__") else signature.name.removesuffix("_")
            inputs = list(tensors_in([value for key, value in named.items() if key != "out"]))
            if name == "lift_fresh":  # made from Python's numbers
                self.labels.add(inputs[0], Record())
            inputs = inputs[1:] if name in rules.BLANKS or name in rules.OVERWRITES else inputs
            records = [self._record(tensor) for tensor in inputs]
            if name in rules.CHOOSERS and records[0].owners is not None and _may_be_scores(named):
                # Weights that start at zero would send every token to the same expert, in its first order.
                args = (torch.rand_like(args[0]), *args[1:])
            result = func(*args, **kwargs)
            written = list(tensors_in([named[key] for key in signature.written]))
            op = Operation(
                name,
                named,
                inputs,
                list(tensors_in(result)) or written,
                _NO_FINDINGS.union(*map(self.labels.findings, inputs)),
                _NO_SOURCES.union(*(record.sources for record in records)),
                self._lengths,
                self.labels,
                self.finding,
            )
            if isinstance(result, (bool, int, float, complex)) and func.namespace == "aten" and "sym_" not in name:
                if self._function != "one_hot":  # it only checks its range
                    self._read("item", inputs, is_followed=self._function in (*_TAKE_BOUNDS, "item", "__bool__"))
            elif op.outputs and inputs and _is_view(func, op, records[0], bool(written)):
                self._follow_view(op)
            elif op.outputs:
                self._follow(func, op, written)
            return result

    def _follow_view(self, op: Operation) -> None:
        is_cut = self._function in _TAKE_BOUNDS
        if self._lengths and not is_cut and self._function != "arange":
            op.report("length")
        inherited = op.findings
        rules.view(op)
        if op.findings != inherited:
            op.findings = hardened(op.findings)
        if op.findings != self._record(op.inputs[0]).findings:
            self.labels.of_views |= {id(output): (output, op.findings) for output in op.outputs}

    def _follow(self, func: Any, op: Operation, written: list[Tensor]) -> None:
        has_tokens = any(map(self.labels.has_tokens, op.inputs))
        if not rules.keeps_bookkeeping(op):
            op.findings = hardened(op.findings)
        if self._function == "arange" and self._lengths:
            is_plain = {*self._lengths.values()} == {"size"} and not op.args.get("start")
            kind: Kind = "place" if is_plain and op.outputs[0].numel() == self.labels.period else "length"
            op.report(kind, is_bookkeeping=is_plain and is_integer(op.outputs[0]))
        elif self._lengths and self._function not in _TAKE_BOUNDS:
            op.report("length")
        if has_tokens and any(self._record(x).is_unwritten for x in op.inputs if not any(x is y for y in written)):
            op.report("unknown")  # a kernel that torch does not see has filled it
        owners = self._apply_rule(func, op) if has_tokens or op.name == "nonzero" else None
        if torch.Tag.nondeterministic_seeded in func.tags and owners is None and op.outputs[0].numel() % self.tokens:
            op.report("random")
        for index, output in enumerate(op.outputs):
            findings, sources = op.findings, op.sources if is_integer(output) else op.sources - {CHOICE, COUNT}
            if op.name == "sort" and index == 0:  # the sorted values are their tokens' own
                findings = self.labels.findings(op.inputs[0]) if owners is not None else findings
            if op.name in ("histc", "_to_copy", "scatter"):  # routers also count in floats
                sources = op.sources
            self._store(op, output, owners, Record(findings, sources), any(output is x for x in written))
        if has_tokens and op.name not in ("clone", "_to_copy"):
            self.steps.append(f"{op.name} {[x for x in op.args.values() if isinstance(x, (int, float, str))]}")

    def _apply_rule(self, func: Any, op: Operation) -> Owners | None:
        try:
            owners = rules.rule_for(func, op.name)(op)
        except (ValueError, IndexError, RuntimeError, NotImplementedError):  # such as indices that have no values
            op.report("unknown")
            return None
        if owners is not None and rules.fitted(owners, op.outputs[0]) is None:
            op.report("unknown")
        is_selection = op.name == "nonzero" or (
            op.name == "index" and any(x.dtype == torch.bool for x in op.inputs[1:])
        )
        if owners is not None and is_selection:
            finding = self.finding("unknown", "a mask that selects no tokens")
            self.selections[finding] = self.selections.get(finding, False) or len(np.unique(owners)) > 1
        return owners

    def _store(self, op: Operation, output: Tensor, owners: Owners | None, new: Record, is_written: bool) -> None:
        if is_written:
            record = self._record(output)
            record.findings = self.labels.findings(output) | new.findings
            record.sources |= new.sources
            record.is_unwritten = False
            if not record.is_new and not is_called_from(_SHARDING):
                self.report("state", self.finding("state", f"{op.name}_", op.sources), *new.findings)
        else:
            new.is_unwritten = "empty" in op.name and output.numel() > 0
            self.labels.add(output, new)
        self.labels.set_owners(output, None if owners is None else rules.fitted(owners, output))


def _is_view(func: Any, op: Operation, first: Record, is_written: bool) -> bool:
    return torch.Tag.inplace_view in func.tags if is_written else op.labels.record(op.outputs[0]) is first


def _may_be_scores(args: dict[str, Any]) -> bool:
    scores = args["self"]
    return bool(scores.is_floating_point() and has_values(scores) and args.get("dim") is not None)


def _spelled_out(key: Any, given: Any) -> Any:
    """torch skips a slice such as ``[:512]`` of a shorter axis. With a start from the far end, it runs."""
    if type(key) is tuple:
        return tuple(map(_spelled_out, key, given))
    is_skipped = (
        type(key) is slice
        and type(given.stop) is int
        and (key.start is None or (type(key.start) is int and key.start == 0))
    )
    return slice(rules.FAR_START, key.stop, key.step) if is_skipped else key


def _as_counts(value: Any, tracer: Tracer) -> Any:
    if type(value) is list:
        return [_as_counts(item, tracer) for item in value]
    return Length(value, "count", tracer) if type(value) is int else value
