"""Find losses that a model takes beside its head, which would be wrong if its documents ran in several calls.

A trial runs two documents in two calls. Whatever derives from one call's inputs is marked, until it is merged with the
other's. A marked loss that the model returns or keeps would then cover only the last call's tokens.
"""

import gc
from typing import Any, Literal

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lit_chunkce.model.flow.operation import tensors_in
from lit_chunkce.packing.plan import Inputs, Observer
from lit_chunkce.packing.running import graph_nodes

# A "mean" over one call's tokens can be weighted into that over all. No "other" function of several tokens can.
Mark = Literal["tokens", "mean", "other"]
_READ_ONLY_FIRST = ("to", "type_as", "view_as", "reshape_as", "expand_as")
_SUMS = (
    "add",
    "add_",
    "__radd__",
    "__iadd__",
    "sub",
    "__rsub__",
    "stack",
    "sum",
    "mean",
    "neg",
    "float",
    "to",
    "clone",
)
_SCALINGS = ("mul", "mul_", "__rmul__", "__imul__", "div", "div_", "__itruediv__")


class SideLosses(TorchFunctionMode, Observer):
    """Watches one trial. Without ``trains``, no tensor has a gradient that would tell a loss from a statistic.

    Attributes:
        merges: The marks of the scalars that were merged from one of each call.
        is_unmerged: Whether a loss of one call alone reached the output or the gradients.
    """

    def __init__(self, trains: bool) -> None:
        super().__init__()
        self.trains, self.is_unmerged, self.tokens = trains, False, 1
        self.merges: set[Mark] = set()
        self._marks: Any = WeakIdKeyDictionary()

    def group_starts(self, inputs: Inputs, tokens: tuple[int, int]) -> None:
        self.tokens = tokens[0] * tokens[1]
        self._marks.update({value: "tokens" for value in tensors_in(inputs) if value.ndim})

    def merged(self, merged: Tensor, parts: list[Tensor]) -> Tensor:
        self.merges |= {self._marks[part] for part in parts if self._is_loss(part)}
        # Some routers hand their loss to a function whose backward gives it a gradient.
        functions = [node for node in graph_nodes([merged]) if isinstance(node, BackwardCFunction)]
        edges = [earlier for node in functions for earlier, _ in node.next_functions if earlier is not None]
        self.is_unmerged |= any(SideLosses in node.metadata for node in edges)
        self._marks.pop(fresh := merged.detach(), None)
        return fresh.requires_grad_().clone() if merged.requires_grad else fresh

    def returned(self, output: Any) -> None:
        self.is_unmerged |= any(map(self._is_loss, tensors_in([output, getattr(output, "__dict__", None)])))

    def kept(self) -> set[int]:
        """After the trial: the numbers of dimensions of the marked tensors that still exist, and have a gradient."""
        if any(tensor.requires_grad for tensor in self._marks):
            gc.collect()
        return {tensor.ndim for tensor in self._marks if tensor.requires_grad}

    def _is_loss(self, tensor: Tensor) -> bool:
        is_scalar = tensor in self._marks and tensor.numel() == 1 and tensor.is_floating_point()
        return is_scalar and (tensor.requires_grad or not self.trains)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        read = args[:1] if name in _READ_ONLY_FIRST else [args, kwargs]
        marks = [self._marks[tensor] for tensor in tensors_in(read) if tensor in self._marks]
        if marks and not (name.startswith("new_") or name.endswith("_like")):
            for tensor in tensors_in(args[0] if name == "__setitem__" else result):
                self._marks[tensor] = self._mark_of(name, args, marks, tensor)
                if tensor.numel() == 1 and tensor.grad_fn is not None:
                    tensor.grad_fn.metadata[SideLosses] = True  # type: ignore[index]
        return result

    def _mark_of(self, name: str, args: Any, marks: list[Mark], result: Tensor) -> Mark:
        if set(marks) == {"mean"}:
            is_scaled = name in _SCALINGS and len(marks) == 1 and ("mul" in name or args[0] in self._marks)
            return "mean" if name in _SUMS or is_scaled else "other"
        if set(marks) != {"tokens"}:
            return "other"
        if name in ("mean", "mse_loss") and result.ndim == 0:
            return "mean"
        return "tokens" if result.numel() % self.tokens == 0 else "other"
