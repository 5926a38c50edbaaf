"""What the analysis reports."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Literal

Kind = Literal["mixes", "place", "length", "value", "random", "state", "routes", "unknown", "fails"]
Target = Literal["result", "extras", "state", "python"]

_CLAUSES: dict[Kind, str] = {
    "mixes": "it mixes tokens",
    "place": "it depends on positions in the row",
    "length": "it depends on the number of tokens",
    "value": "it reads a tensor's value into Python",
    "random": "its tokens share random draws",
    "state": "it stores something besides its output",
    "routes": "it routes tokens",
    "unknown": "it runs an operation that cannot be followed",
    "fails": "it fails on a short row",
}
_MACHINERY = ("torch.", "lit_chunkce.model.", "lit_chunkce.packing.", "lit_chunkce._compat.", "contextlib")


@dataclass(frozen=True)
class Finding:
    """One way in which a token's result may depend on more than that token.

    Attributes:
        kind: "mixes" tokens; uses a token's "place", counted from the row's start; uses the row's "length"; reads a
            "value" into Python; makes a "random" draw that tokens share; keeps "state"; "routes" each token to experts
            of its own, which mixes nothing; runs an "unknown" operation; or "fails".
        what: The operation.
        code: The file's path, the line and the function that ran it.
        target: What it reaches: the "result" or its gradient, the "extras" that were returned beside it, "state" that
            outlives the call, or the course of the "python" code.
        module: The dotted name of the module that was running when it first happened.
        library: The Python module that holds ``code``.
        sources: The names of the inputs that the operation's arguments derive from, and "weights".
        is_bookkeeping: It only says where tokens are or how many, as a router's sorting does, so it does no harm as
            long as it only serves as an index.
    """

    kind: Kind
    what: str
    code: str
    target: Target = "result"
    module: str = field(default="", compare=False)
    library: str = field(default="", compare=False)
    sources: frozenset[str] = field(default=frozenset(), compare=False)
    is_bookkeeping: bool = False

    def __str__(self) -> str:
        return f"{_CLAUSES[self.kind]} ({self.what}{self.code and ' at '}{Path(self.code).name})"


def _frames() -> Iterator[tuple[FrameType, str]]:
    """The running frames, the innermost first, each with the name of its Python module and a dot."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame, f"{frame.f_globals.get('__name__')}."
        frame = frame.f_back


def model_frame() -> FrameType:
    """The innermost running frame that is the model's own."""
    return next(frame for frame, library in _frames() if not library.startswith(_MACHINERY))


def running_module(names: Mapping[int, str]) -> str:
    """The name of the innermost running module, among those whose ids are in ``names``."""
    # Reading a frame's locals keeps them alive, so only the frames that torch puts around a module's call are read.
    calls = (frame for frame, library in _frames() if library == "torch.nn.modules.module.")
    return next((names[key] for frame in calls if (key := id(frame.f_locals.get("self"))) in names), "")


def is_called_from(package: str) -> bool:
    """Whether this package makes the running call, rather than the model's own code."""
    libraries = (library for _, library in _frames())
    return next(x for x in libraries if x.startswith(package) or not x.startswith(_MACHINERY)).startswith(package)
