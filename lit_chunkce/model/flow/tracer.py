"""What has been learned while one call is followed. ``functions`` and ``operators`` feed it."""

import contextlib
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lit_chunkce._compat.dispatch import custom_function, running_backward
from lit_chunkce.model.flow.findings import Finding, Kind, Target, is_called_from, model_frame, running_module
from lit_chunkce.model.flow.labels import Labels, Record
from lit_chunkce.model.flow.lengths import Role
from lit_chunkce.model.flow.operation import CHOICE, COUNT

WEIGHTS, GRADIENTS = "weights", "gradients"  # sources
SHARDING = "torch.distributed."  # its hooks and gathers do not change what is computed
# Its experts sum their outputs in pieces when there are very many tokens, which gives the same sums.
_EQUAL_BRANCHES = "transformers.integrations.moe."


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


class Tracer:
    """The comparisons of a length that are in ``flipped`` get the other outcome, which shows what lies behind them.

    Attributes:
        found: The findings so far, as an ordered set.
        steps: The operators that ran, with their arguments.
        branches: For each comparison of a length, its finding, and the number of steps before it.
        selections: For each line that selects tokens by a mask, whether it ever got enough of them to be followed.
        function: The name of the torch function that the model has called.
        lengths: The numbers of tokens among that function's arguments.
    """

    def __init__(
        self, labels: Labels, names: Mapping[int, str], tokens: int, shortest: int, flipped: Collection[Hashable]
    ) -> None:
        self.labels, self.names, self.tokens, self.shortest, self.flipped = labels, names, tokens, shortest, flipped
        self.is_token_size, self.is_paused, self.backward = labels.is_token_size, True, running_backward()
        self.found: dict[Finding, None] = {}
        self.steps: list[str] = []
        self.branches: dict[Hashable, tuple[Finding, int]] = {}
        self.selections: dict[Finding, bool] = {}
        self.function = ""
        self.lengths: dict[int, Role] = {}
        self._order: dict[tuple[str, str, str], int] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before, _running.tracer, self.is_paused = _running.tracer, self, False
        try:
            yield
        finally:
            _running.tracer, self.is_paused = before, True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def finding(self, kind: Kind, what: str, sources: frozenset[str] = frozenset()) -> Finding:
        """One for the line of the model that is running."""
        frame, module = model_frame(), running_module(self.names)
        code = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        self._order.setdefault((kind, what, code), len(self._order))
        library = frame.f_globals.get("__name__", "")
        return Finding(kind, what, code, module=module, library=library, sources=sources - {CHOICE, COUNT})

    def report(self, target: Target, *findings: Finding) -> None:
        self.found |= {replace(finding, target=target, is_bookkeeping=False): None for finding in findings}

    def in_order(self) -> list[Finding]:
        return sorted(self.found, key=lambda f: self._order.get((f.kind, f.what, f.code), len(self._order)))

    def length_is_used(self, how: str) -> None:
        if not self.is_paused:
            self.report("python", self.finding("length", how))

    def branch(self, outcome: bool, what: str) -> bool:
        if self.is_paused or is_called_from(_EQUAL_BRANCHES):
            return outcome
        comparison = model_frame().f_code, model_frame().f_lasti
        self.branches.setdefault(comparison, (self.finding("length", what), len(self.steps)))
        return outcome != (comparison in self.flipped)

    def record(self, tensor: Tensor) -> Record:
        """A tensor that the call did not make is a weight, or else a table that was made for a row of this length."""
        if (record := self.labels.record(tensor)) is None:
            record = self.labels.add(tensor, Record(sources=frozenset({WEIGHTS}), is_new=False))
            if self.labels.has_tokens(tensor):
                record.findings = frozenset({self.finding("place", "a table as long as the row")})
        return record

    def is_routing(self, tensor: Tensor) -> bool:
        """Whether it says which experts got tokens, or how many."""
        is_bookkeeping = any(finding.is_bookkeeping for finding in self.labels.findings(tensor))
        return is_bookkeeping and CHOICE in self.record(tensor).sources and self.labels.owners(tensor) is None

    def is_count(self, tensor: Tensor) -> bool:
        return self.is_routing(tensor) and COUNT in self.record(tensor).sources and tensor.dtype != torch.bool

    def read(self, how: str, tensor: Tensor, follows_counts: bool) -> None:
        """Python may learn which experts got tokens, and how many as long as that number is followed."""
        sources, findings = self.record(tensor).sources, self.labels.findings(tensor)
        if self.is_routing(tensor) and (follows_counts or not self.is_count(tensor)):
            self.report("python", self.finding("routes", how))
        elif sources or findings:
            is_draw = not sources and {finding.kind for finding in findings} == {"random"}
            self.report("python", self.finding("random" if is_draw else "value", how, sources))

    def note_graph(self, tensor: Tensor) -> None:
        """A gradient may flow through what the values never do, so the graph's nodes carry findings too."""
        if self.labels.record(tensor) and (node := tensor.grad_fn) is not None:
            notes: Any = node.metadata
            if findings := self.labels.findings(tensor):
                notes[Finding] = findings | notes.get(Finding, frozenset())
            if custom_function(node) and (owners := self.labels.owners(tensor)) is not None:
                notes[Labels, tensor.output_nr] = owners.copy(), tensor.device
