"""What a batch's small integer tensors held before they went to the device, where reading them would be a wait."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_chunkce._compat.capture import version_of

_NAMES = ("position_ids", "attention_mask", "shift_labels", "labels")
_copies: Any = WeakIdKeyDictionary()  # by the tensor on the device: its version then, and its values


def keep_host_copies(before: Any, after: Any) -> None:
    """``after`` must be the batch ``before``, moved and not otherwise changed."""
    if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
        return
    for name in _NAMES:
        source, moved = before.get(name), after.get(name)
        if not (isinstance(source, Tensor) and isinstance(moved, Tensor)) or moved is source:
            continue
        if source.is_cpu and source.ndim <= 3 and (version := version_of(moved)) is not None:
            _copies[moved] = version, source.clone()  # a loader may fill its buffer again


def on_host(*tensors: Any) -> tuple[Any, ...]:
    """The tensors' host copies if each has one and is unchanged, or else the tensors. Other values pass."""
    found = []
    for tensor in tensors:
        version, copy = _copies.get(tensor, (None, None)) if isinstance(tensor, Tensor) else (None, tensor)
        if isinstance(tensor, Tensor) and (copy is None or version != version_of(tensor)):
            return tensors
        found.append(copy)
    return tuple(found)
