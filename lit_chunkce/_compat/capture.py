"""What capturing a model's logits needs of torch: tensors without data, autograd's state and a module's insides."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lit_chunkce._compat import private

Subclass = TypeVar("Subclass", bound=Tensor)

FORWARD_HOOKS = "_forward_hooks"
_WRAPPED = ("_forward_module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_FSDP_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")


def tensor_without_data(kind: type[Subclass], shape: torch.Size, dtype: torch.dtype) -> Subclass:
    """An instance of a Tensor subclass that has a shape and no storage."""
    make = private(Tensor, "_make_wrapper_subclass", "Chunking a model's head")
    return make(kind, shape, dtype=dtype, device="meta")  # type: ignore[no-any-return]


def has_values(tensor: Tensor) -> bool:
    """False for meta and fake tensors, on which memory and FLOPs are estimated."""
    return not tensor.is_meta and not hasattr(type(tensor), "fake_mode") and not hasattr(tensor, "fake_mode")


def version_of(tensor: Tensor) -> int | None:
    """A count that grows with each change in place. Inference tensors have none."""
    return None if tensor.is_inference() else int(private(tensor, "_version", "Chunking a model's head"))


def inside_autograd_function() -> bool:
    """Whether the forward of a ``torch.autograd.Function`` is running, as it is in a reentrant checkpoint."""
    forward_mode = private(torch, "_C._is_fwd_grad_enabled", "Chunking a model's head")
    return not forward_mode() and not torch.is_inference_mode_enabled()


def checkpoint_in_progress() -> object:
    """Stands for the innermost non-reentrant checkpoint that is running, or is None."""
    hooks = private(torch, "_C._autograd._top_saved_tensors_default_hooks", "Chunking a model's head")(False)
    return hooks[0] if hooks and "checkpoint" in str(getattr(hooks[0], "__module__", "")) else None


def register_container(kind: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """Let DDP, FSDP and ``torch.compile`` find the tensors in an output of this type."""
    private(torch.utils, "_pytree.register_pytree_node", "A chunked model's output")(kind, flatten, unflatten)


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    """Without the effects of reading the attribute, by which DeepSpeed gathers a weight."""
    return dict.get(module._parameters, name) if isinstance(module._parameters, dict) else None


def slots(module: nn.Module) -> dict[str, Any]:
    """The children by name. Unlike ``named_children``, this lists a child under each name that it has."""
    return {name: child for name, child in module._modules.items() if child is not None}


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What a wrapper of Fabric, DDP, FSDP1, ``torch.compile`` or activation checkpointing holds."""
    names = ("module",) if isinstance(module, nn.parallel.DistributedDataParallel) else _WRAPPED
    return next((module._modules[name] for name in names if name in module._modules), None)


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    return "_checkpoint_wrapped_module" in module._modules


def is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state") or "_fsdp_wrapped_module" in module._modules


def is_fsdp_managed(module: nn.Module) -> bool:
    return is_fsdp_unit(module) or any(mark in module.__dict__ for mark in _FSDP_MARKS)


def is_idle_fsdp2_unit(module: Any) -> bool:
    """Whether FSDP2 shards this very module, and its forward is not running."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return False
    return bool(private(module._get_fsdp_state(), "_training_state.name", "A LightningModule under FSDP2") != "FORWARD")


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_hooks


def remove_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """By value, since a handle does not follow a module into its copies."""
    for key in [key for key, found in module._forward_pre_hooks.items() if found == hook]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def held_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Parameters, buffers, and plain attributes such as the weights that FSDP1 leaves in a module."""
    for part in module.modules():
        values = (*part._parameters.values(), *part._buffers.values(), *part.__dict__.values())
        yield from (value for value in values if isinstance(value, Tensor))
