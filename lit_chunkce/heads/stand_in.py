"""Swap a model's head for a stand-in, for the length of one forward."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce.heads.eager import eager
from lit_chunkce.heads.errors import unsupported
from lit_chunkce.heads.find import head_at, locate, output_width, unwrap
from lit_chunkce.heads.placeholder import Placeholder, Recording


class StandIn(nn.Module):
    """Returns a placeholder instead of logits. Its attributes are the real head's."""

    def __init__(self, head: nn.Module, model_name: str, on_loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self._real_head, self._model_name, self._on_loss = head, model_name, on_loss
        self._called = False

    def __getattr__(self, name: str) -> Any:
        head = self.__dict__["_modules"].get("_real_head")
        return head if name == "_real_head" else getattr(head, name)

    @eager
    def forward(self, *args: Any, **kwargs: Any) -> Placeholder:
        hidden, *extra = *args, *kwargs.values()
        if extra or not isinstance(hidden, Tensor):
            raise unsupported(self._model_name, "its head takes more than one tensor of hidden states.")
        words = output_width(self._real_head)
        if words is None:
            raise unsupported(self._model_name, "its head does not say how many words it has. Set its out_features.")
        self._called = True
        device, leading = hidden.device, hidden.shape[:-1]
        rows = torch.arange(leading.numel(), device=device).view(leading)
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        dtype = autocast or hidden.dtype
        return Placeholder(
            Recording(self._model_name, self._on_loss, hidden, rows, words, rows.ndim, dtype, device, autocast)
        )


@contextlib.contextmanager
def standing_in(model: nn.Module, paths: tuple[str, ...], on_loss: Callable[..., Tensor]) -> Iterator[None]:
    name, head = type(unwrap(model)).__name__, head_at(model, paths[0])
    if isinstance(head, StandIn):
        raise unsupported(name, "a model around it is chunked too. Call chunk_head on one of the two.")
    stand_in = StandIn(head, name, on_loss)
    places = [locate(model, path) for path in paths]
    originals = [parent._modules[child] for parent, child in places]
    try:
        for parent, child in places:
            parent._modules[child] = stand_in
        yield
    finally:
        for (parent, child), original in zip(places, originals, strict=True):
            parent._modules[child] = original
    if not stand_in._called:
        raise unsupported(
            name, f"its forward never calls {paths[0]!r}. If another layer is the head, name it with head=."
        )
