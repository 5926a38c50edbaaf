"""The patches that checkpoint a block, and that keep a model from filling a cache meanwhile."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from lit_chunkce._compat.compiler import Compiler, call_compiled, only_inlined, with_compiler
from lit_chunkce.backbone.parts import ChunkedPart
from lit_chunkce.backbone.patches import BackbonePatch, has_borrowed_weights, now_inside
from lit_chunkce.model.kept_attention import KeptAttention
from lit_chunkce.model.override import plain_type
from lit_chunkce.model.patch import renew_patches
from lit_chunkce.model.replay import checkpoint
from lit_chunkce.ops.device_profile import assumed_profile


def offloading(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keeps what autograd saves in pinned host memory."""
    if (profile := assumed_profile()) is not None:
        return profile.offloading()
    if device.type in ("cpu", "meta", "mps"):  # Apple's GPUs share the host's memory
        return contextlib.nullcontext()
    return save_on_cpu(pin_memory=True, device_type=device.type)


class WithoutCache(BackbonePatch):
    """transformers fills a key-value cache by default, which would hold every block's keys and values."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, module)
        self.place = list(inspect.signature(plain_type(module).forward).parameters).index("use_cache") - 1

    @only_inlined
    def with_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_labels = kwargs.get("labels") is not None or kwargs.get("shift_labels") is not None
        is_chosen = kwargs.get("use_cache") is not None or len(args) > self.place or _has_cache(args, kwargs)
        if (self.module.training or has_labels) and not is_chosen:
            kwargs = {**kwargs, "use_cache": False}
        return self.call_wrapped(args, kwargs)


class CheckpointedBlock(BackbonePatch):
    """Saves only the block's input, and replays the block in backward.

    Attributes:
        with_attention: The blocks that have kept a kernel's results, which all the model's blocks share. None
            without ``keep_attention``.
    """

    with_attention: set[str] | None = None

    def __init__(self, name: str, module: nn.Module, offload: bool, with_attention: set[str] | None = None) -> None:
        super().__init__(name, module)
        self.offload, self.with_attention = offload, with_attention

    @with_compiler
    def with_gradients(self, compiler: Compiler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        renew_patches(self.module, ChunkedPart)
        forward, values = self.__wrapped__, [*args, *kwargs.values()]
        place = next((index for index, value in enumerate(values) if isinstance(value, Tensor)), None)
        if place is None or has_borrowed_weights(self.module):
            return forward(*args, **kwargs)
        if _has_cache(args, kwargs):  # a second run would extend the cache again
            warnings.warn(
                "chunk_backbone cannot checkpoint a call that fills a key-value cache. Pass use_cache=False to train, "
                "or use torch.no_grad() to generate.",
                stacklevel=1,
            )
            return forward(*args, **kwargs)
        # Only the hidden states go through checkpoint's arguments: the masks and rotary tables are shared between
        # blocks, and offloading would copy them for each.
        hidden, values[place] = values[place], None
        count, names = len(args), list(kwargs)
        storage = offloading(hidden.device) if self.offload else contextlib.nullcontext()
        kept, has_run = None, False
        if self.with_attention is not None:
            kept = KeptAttention(storage if isinstance(storage, saved_tensors_hooks) else None)

        def run(hidden: Tensor) -> Any:
            nonlocal has_run
            given, is_replay, has_run = [*values[:place], hidden, *values[place + 1 :]], has_run, True
            keeping = contextlib.nullcontext() if kept is None else self._keeping(kept, is_replay)
            with now_inside("checkpoint", hidden), keeping:
                return call_compiled(compiler, forward, *given[:count], **dict(zip(names, given[count:], strict=True)))

        with storage:
            return checkpoint(self.module, run, hidden, values)

    @contextlib.contextmanager
    def _keeping(self, kept: KeptAttention, is_replay: bool) -> Iterator[None]:
        assert self.with_attention is not None
        if is_replay and not self.with_attention:  # by now every block has run
            warnings.warn(
                "keep_attention found no fused attention kernel in the model's blocks, so backward runs attention "
                'again. Use attn_implementation="sdpa" or scaled_dot_product_attention, and on the CPU no attention '
                "dropout.",
                stacklevel=1,
            )
        with kept.running(is_replay=is_replay):
            yield
        if kept.calls:
            self.with_attention.add(self.name)


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))
