"""What a batch's small tensors held before they went to the device, where reading them would be a wait."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_chunkce._compat.capture import version_of

_copies: Any = WeakIdKeyDictionary()  # by the tensor on the device: its version then, and its values


def move_with_host_copies(batch: Any, move: Callable[[Any], Any]) -> Any:
    """``move(batch)``, which must move the tensors and not change them."""
    sources = list(_small_tensors(batch))  # first, since a tokenizer's output moves in place
    moved = move(batch)
    for source, tensor in zip(sources, _small_tensors(moved), strict=True):
        if source.is_cpu and not tensor.is_cpu and (version := version_of(tensor)) is not None:
            _copies[tensor] = version, source.clone()  # a loader may fill its buffer again
    return moved


def on_host(tensors: Mapping[str, Tensor], may_wait: bool) -> dict[str, Tensor] | None:
    """The tensors' values. Those with no unchanged host copy cost one wait together, or else the result is None."""
    found, missing = {}, {}
    for name, tensor in tensors.items():
        version, copy = (None, tensor) if tensor.is_cpu else _copies.get(tensor, (None, None))
        if copy is not None and (copy is tensor or version == version_of(tensor)):
            found[name] = copy
        else:
            missing[name] = tensor
    if not missing or not may_wait:
        return None if missing else found
    device = next(iter(missing.values())).device
    contiguous = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in missing.values()]
    raw = [tensor.view(-1).view(torch.uint8).to(device) for tensor in contiguous]
    for (name, tensor), part in zip(missing.items(), torch.cat(raw).cpu().split(list(map(len, raw))), strict=True):
        found[name] = part.clone().view(tensor.dtype).view(tensor.shape)
    return found


def _small_tensors(value: Any, name: object = None) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.ndim <= 2 or name == "position_ids":
            yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _small_tensors(item, key)
