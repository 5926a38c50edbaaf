"""The documents of the forward that is running in this thread, or that backward is running again."""

import contextlib
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lit_chunkce._compat.capture import checkpoint_in_progress, inside_autograd_function
from lit_chunkce.documents import Documents
from lit_chunkce.packing.plan import Plan


@dataclass(eq=False)
class Step:
    """One call of a model on packed rows.

    Attributes:
        plan: How the documents are kept apart.
        documents: How the running rows are laid out.
        position_ids: The tensor that the model was given, if any.
        is_trial: Only the model's own operations matter, so attention is left out.
        masks_made: How many masks the model has asked transformers for.
        is_read: Whether ``document_attention`` has used ``documents``.
        is_recomputed: Whether it did so inside a checkpoint.
        attention_calls: If there is a list, that function only notes its query, value and window in it.
    """

    plan: Plan
    documents: Documents
    position_ids: Tensor | None
    is_trial: bool
    masks_made: int = 0
    is_read: bool = False
    is_recomputed: bool = False
    attention_calls: list[tuple[Tensor, Tensor, int | None]] | None = None

    def read(self) -> Documents:
        self.is_read = True
        self.is_recomputed |= checkpoint_in_progress() is not None or inside_autograd_function()
        return self.documents


# By thread. Unlike a context variable, an empty dict costs a compiled model no graph break. The references are weak, so
# that a backward which ends in an error leaves nothing behind once its graph is gone.
steps: dict[int, list[weakref.ref[Step]]] = {}


def running_step() -> Step | None:
    stack = steps.get(threading.get_ident())
    return stack[-1]() if stack else None


@contextlib.contextmanager
def running(step: Step) -> Iterator[Step]:
    _enter(step)
    try:
        yield step
    finally:
        _leave()


def carry_into_backward(step: Step, outputs: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
    """Make ``step`` the running one while backward is in any node between ``inputs`` and ``outputs``.

    Whichever kind of checkpoint the model uses, one of those nodes starts the recomputation.
    """
    for node in graph_nodes(outputs, until={tensor.grad_fn for tensor in inputs}):
        # A node with no edges accumulates a weight's gradient, and may outlive the step.
        if node.next_functions and node.metadata.setdefault(__name__, step) is step:
            node.register_prehook(lambda _: _enter(step))
            node.register_hook(lambda *_: _leave())


def graph_nodes(tensors: Iterable[Tensor], until: Collection[Any] = ()) -> set[Any]:
    """The autograd nodes that these tensors come from, less those in ``until`` and before them."""
    found: set[Any] = set()
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node not in until:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def _enter(step: Step) -> None:
    steps.setdefault(threading.get_ident(), []).append(weakref.ref(step))


def _leave() -> None:
    thread = threading.get_ident()
    steps[thread] = [reference for reference in steps[thread][:-1] if reference() is not None]
    if not steps[thread]:
        del steps[thread]
