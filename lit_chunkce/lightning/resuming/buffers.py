"""Copies of a module's buffers, as they were before the batches that a resumed run will repeat."""

import torch
from torch import Tensor, nn

from lit_chunkce._compat.fit_loop import is_persistent, write_count

_SMALL = 2**16  # elements


class BufferCopies:
    """Copies each saved buffer after each optimizer step.

    Most large buffers are masks, tables or quantized weights, which never change. So a large one is copied once, to the
    host, and joins the others only when it is seen to change.
    """

    def __init__(self, module: nn.Module) -> None:
        self._places = {
            f"{path}.{name}": (part, name)
            for path, part in module.named_modules()
            for name, buffer in part.named_buffers(recurse=False)
            if type(buffer) is Tensor and not buffer.is_meta and not buffer.is_sparse and is_persistent(part, name)
        }
        large = {name: buffer for name, buffer in self._buffers().items() if buffer.numel() > _SMALL}
        self._constant = {name: buffer.detach().to("cpu", copy=True) for name, buffer in large.items()}
        self._stamps = {name: _stamp(buffer) for name, buffer in large.items()}
        self._has_compared = False

    def copy(self, has_stepped: bool) -> dict[str, Tensor]:
        """Only the first step, which is logged anyway, waits for the device."""
        buffers = self._buffers()
        for name in self._constant.keys() & buffers.keys():
            was_written = self._was_written(name, buffers[name])
            if has_stepped and not self._has_compared:
                if not _same(self._constant[name], buffers[name]):
                    del self._constant[name]
                elif was_written:  # with the same values, as DDP does before each forward
                    del self._stamps[name]
            elif was_written:
                del self._constant[name]
        self._has_compared |= has_stepped
        return {
            name: self._constant[name] if name in self._constant else buffer.detach().clone()
            for name, buffer in buffers.items()
        }

    def to_save(self, copies: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
        """The copies that differ from their buffers, and the buffers that changed at an unknown time."""
        buffers = self._buffers()
        changed = {name: copy for name, copy in copies.items() if name in buffers and not _same(copy, buffers[name])}
        unknown = [
            name
            for name, copy in changed.items()
            if copy is self._constant.get(name) and self._has_compared and not self._was_written(name, buffers[name])
        ]
        for name in unknown:  # a write through ``.data`` leaves no trace
            del changed[name], copies[name], self._constant[name]
        return changed, unknown

    def restore(self, copies: dict[str, Tensor]) -> None:
        for name, buffer in self._buffers().items():
            if name in copies:
                buffer.data = copies[name].to(buffer, copy=True)
                self._constant.pop(name, None)

    def _buffers(self) -> dict[str, Tensor]:
        found = {name: getattr(*place, None) for name, place in self._places.items()}
        return {name: buffer for name, buffer in found.items() if isinstance(buffer, Tensor)}

    def _was_written(self, name: str, buffer: Tensor) -> bool:
        return name in self._stamps and self._stamps[name] != _stamp(buffer)


def _stamp(buffer: Tensor) -> tuple[int, int]:
    return buffer.data_ptr(), write_count(buffer)


def _same(copy: Tensor, buffer: Tensor) -> bool:
    return torch.equal(copy.cpu(), buffer.cpu())
