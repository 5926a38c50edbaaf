"""Watch torch's Python functions, for what no operator shows: shapes, and values or memory that leave the tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_chunkce.model.flow.findings import is_called_from
from lit_chunkce.model.flow.lengths import Length, is_length, without_lengths
from lit_chunkce.model.flow.operation import tensors_in
from lit_chunkce.model.flow.rules import FAR_START
from lit_chunkce.model.flow.tracer import SHARDING, Tracer

_MEASURES = frozenset({"shape", "size", "numel", "nelement", "nbytes", "__len__"})
# They make or reshape a token axis that is the same all along, whatever its length.
_TAKE_A_SHAPE = frozenset({
    "view", "reshape", "unflatten", "expand", "broadcast_to", "repeat", "tile", "zeros", "ones", "empty", "full",
    "new_zeros", "new_ones", "new_empty", "new_full", "rand", "randn", "randint",
})  # fmt: skip
_EXPOSE_VALUES = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})
_BYPASS_OPERATORS = frozenset({"data_ptr", "register_hook"})  # a kernel of one's own, and a change of the gradient


class FunctionWatcher(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lengths: list[Length] = []
        tracer, given, args = self.tracer, args, without_lengths(args, lengths)
        fill = (kwargs or {}).get("fill_value", given[-1] if given else None)
        kwargs = {name: without_lengths(value, lengths) for name, value in (kwargs or {}).items()}
        if tracer.is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__" or name in _MEASURES:
            name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
            dim = 0 if name == "__len__" else args[1] if len(args) > 1 else kwargs.get("dim")
            result = func(*args, **kwargs)
            return self._measured(name, args[0], dim, result) if name in _MEASURES else result
        roles = {length.value: length.role for length in lengths}
        if name in _TAKE_A_SHAPE and "other" not in roles.values() and not (name.endswith("full") and is_length(fill)):
            roles = {}
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], _spelled_out(args[1], given[1]), *args[2:])
        for tensor in tensors_in(args):
            tracer.note_graph(tensor)
        before = tracer.function, tracer.lengths
        tracer.function, tracer.lengths = name, roles
        try:
            result = func(*args, **kwargs)
        finally:
            tracer.function, tracer.lengths = before
        for tensor in tensors_in(result):
            tracer.note_graph(tensor)
        if name in _BYPASS_OPERATORS and tracer.labels.has_tokens(args[0]) and not is_called_from(SHARDING):
            tracer.report("result", tracer.finding("unknown", name))
        if name in _EXPOSE_VALUES:
            tracer.read(name, args[0], follows_counts=name == "tolist")
        return self._as_counts(result) if name in ("item", "tolist") and tracer.is_count(args[0]) else result

    def _measured(self, name: str, tensor: Tensor, dim: int | None, result: Any) -> Any:
        """A tensor's shape or size, with a ``Length`` wherever it counts tokens."""
        tracer, dims = self.tracer, range(tensor.ndim) if dim is None else [dim]
        counts = [tracer.labels.is_token_axis(tensor, each) for each in dims]
        if not any(counts):
            return result
        if name == "__len__":  # Python makes a plain int of it
            tracer.length_is_used("len")
            return result
        if isinstance(result, int):
            return Length(result, "size", tracer)
        sizes: list[Any] = [Length(n, "size", tracer) if is_so else n for n, is_so in zip(result, counts, strict=True)]
        return torch.Size(sizes)

    def _as_counts(self, value: Any) -> Any:
        if type(value) is list:
            return list(map(self._as_counts, value))
        return Length(value, "count", self.tracer) if type(value) is int else value


def _spelled_out(key: Any, given: Any) -> Any:
    """torch skips a slice such as ``[:512]`` of a shorter axis. With a start from the far end, it runs."""
    if type(key) is tuple:
        return tuple(map(_spelled_out, key, given))
    if type(key) is not slice or type(given.stop) is not int:
        return key
    is_from_the_start = key.start is None or (type(key.start) is int and key.start == 0)
    return slice(FAR_START, key.stop, key.step) if is_from_the_start else key
