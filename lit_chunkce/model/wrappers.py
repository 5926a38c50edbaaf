"""See through the wrappers that strategies, compilers and PEFT put around modules."""

from typing import Any

from torch import nn

from lit_chunkce._compat.capture import is_fsdp_managed, wrapped_module


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of Fabric, DDP, FSDP1, ``torch.compile`` and activation checkpointing."""
    inner = wrapped_module(module)
    return module if inner is None else unwrap(inner)


def base_model(module: nn.Module) -> nn.Module:
    """As ``unwrap``, and inside PEFT's wrapper too."""
    core: Any = unwrap(module)
    base: nn.Module = core.get_base_model() if hasattr(type(core), "get_base_model") else core
    return base


def is_under_fsdp(model: nn.Module) -> bool:
    return any(map(is_fsdp_managed, model.modules()))
