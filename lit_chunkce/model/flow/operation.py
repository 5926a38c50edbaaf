"""One call of an operator, as the rules see it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from lit_chunkce.model.flow.findings import Finding, Kind
from lit_chunkce.model.flow.labels import Labels, Owners, clash
from lit_chunkce.model.flow.lengths import Role

# Two sources besides the inputs' names. Integers carry them, and lose them when they become weights or activations.
CHOICE = "<choice>"  # derives from what a router chose
COUNT = "<count>"  # is a number of tokens


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


@dataclass
class Operation:
    """A rule returns the outputs' owners, and adds to ``findings`` and ``sources``, which the outputs get too.

    Attributes:
        name: Without the underscore of an operator that works in place.
        args: By name.
        lengths: The numbers of tokens that the model passed to the function which runs this operator.
    """

    name: str
    args: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    findings: frozenset[Finding]
    sources: frozenset[str]
    lengths: dict[int, Role]
    labels: Labels
    finding: Callable[[Kind, str, frozenset[str]], Finding]

    def report(self, kind: Kind, *, is_bookkeeping: bool = False) -> None:
        self.findings |= {replace(self.finding(kind, self.name, self.sources), is_bookkeeping=is_bookkeeping)}

    def join(self, *parts: Owners | None) -> Owners | None:
        """The owners of a result that these go into, element by element."""
        joined = None
        for owners in parts:
            if joined is not None and owners is not None and clash(joined, owners):
                self.report("mixes")
                return None
            if owners is not None:
                joined = owners if joined is None else np.maximum(joined, owners)
        return joined

    def across(self, tensor: Tensor, dims: Iterable[int], kind: Kind = "mixes") -> Owners | None:
        """The owners of a result that reads along these axes, which are kept with a size of 1."""
        axes = tuple({dim % tensor.ndim for dim in dims}) if tensor.ndim else ()
        if any(self.labels.is_token_axis(tensor, dim) for dim in axes):
            self.report(kind)
            return None
        return collapsed(self.labels.owners(tensor), axes)

    def is_bookkeeping(self, tensor: Tensor) -> bool:
        return any(finding.is_bookkeeping for finding in self.labels.findings(tensor))

    def served_as_index(self) -> None:
        """The bookkeeping has moved tokens, and their owners now show whether each comes back to its place."""
        self.findings = frozenset(finding for finding in self.findings if not finding.is_bookkeeping)
        self.report("routes")


def collapsed(owners: Owners | None, axes: tuple[int, ...]) -> Owners | None:
    return owners if owners is None or not axes else owners.max(axes, keepdims=True, initial=0)


def hardened(findings: frozenset[Finding]) -> frozenset[Finding]:
    """Bookkeeping that was computed with may be anything, such as a capacity or a shift."""
    if not any(finding.is_bookkeeping for finding in findings):
        return findings
    return frozenset(replace(finding, is_bookkeeping=False) for finding in findings)
