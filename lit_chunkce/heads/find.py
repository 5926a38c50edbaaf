"""Find a model's head, and see through the wrappers that strategies put around modules."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from lit_chunkce.heads.errors import unsupported

_WRAPPED = ("_forward_module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_USUAL_NAMES = ("lm_head", "head", "output", "output_layer", "embed_out", "unembed", "to_logits")


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of Fabric, DDP, FSDP1, ``torch.compile`` and activation checkpointing."""
    names = ("module",) if isinstance(module, nn.parallel.DistributedDataParallel) else _WRAPPED
    for name in names:
        if (inner := module._modules.get(name)) is not None:
            return unwrap(inner)
    return module


def base_model(module: nn.Module) -> nn.Module:
    """As ``unwrap``, and inside PEFT's wrapper too."""
    core: Any = unwrap(module)
    base: nn.Module = core.get_base_model() if hasattr(type(core), "get_base_model") else core
    return base


def is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state") or "_fsdp_wrapped_module" in module._modules


def is_under_fsdp(model: nn.Module) -> bool:
    marks = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")
    return any(is_fsdp_unit(part) or any(mark in part.__dict__ for mark in marks) for part in model.modules())


def locate(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The parent of the submodule at ``path``, and its name there. Wrappers do not count in paths."""
    parent, parts = unwrap(model), path.split(".")
    for depth, part in enumerate(parts):
        child = parent._modules.get(part)
        if child is None:
            raise ValueError(
                f"head={path!r} names no submodule of {type(unwrap(model)).__name__}: "
                f"there is no {part!r} among {list(parent._modules)}."
            )
        if depth < len(parts) - 1:
            parent = unwrap(child)
    return parent, parts[-1]


def head_at(model: nn.Module, path: str) -> nn.Module:
    parent, name = locate(model, path)
    head = parent._modules[name]
    assert head is not None
    return head


def head_paths(model: nn.Module, head: str | nn.Module | None) -> tuple[str, ...]:
    """Every path under which the model holds its head."""
    modules = list(walk(model))
    if isinstance(head, str):
        # PEFT puts a prefix on every path.
        prefixed = [path for path, _ in modules if path == f"base_model.model.{head}"]
        head = head_at(model, prefixed[0] if prefixed else head)
    elif head is None:
        head = _guess(unwrap(model), modules)
    elif not isinstance(head, nn.Module):
        raise TypeError(f"head must be a submodule or its dotted name, got {type(head).__name__}.")
    paths = tuple(path for path, module in modules if module is unwrap(head))
    if not paths:
        raise ValueError(f"head is a {type(head).__name__} that is no submodule of {type(unwrap(model)).__name__}.")
    return paths


def output_width(head: nn.Module) -> int | None:
    """The size of the head's last dimension, found without calling it."""
    core: Any = unwrap(head)
    if isinstance(width := getattr(core, "out_features", None), int):
        return width
    widths = [module.out_features for module in core.modules() if isinstance(module, nn.Linear)]
    if widths:
        return widths[-1] if isinstance(core, nn.Sequential) else max(widths)
    shapes = [parameter.shape for parameter in core.parameters() if parameter.ndim == 2]
    return max(max(shape) for shape in shapes) if shapes else None


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in unwrap(module)._modules.items():
        if child is not None:
            yield prefix + name, unwrap(child)
            yield from walk(child, f"{prefix}{name}.")


def _guess(model: Any, modules: list[tuple[str, nn.Module]]) -> nn.Module:
    if callable(getattr(model, "get_output_embeddings", None)):
        declared = model.get_output_embeddings()
        if isinstance(declared, nn.Module) and not isinstance(declared, nn.Embedding):
            return declared

    linear: dict[str, nn.Module] = {}
    for path, module in modules:  # the outermost only: an adapter's parts are linear too
        is_linear = isinstance(getattr(module, "out_features", None), int) or path == "lm_head"
        if is_linear and not any(path.startswith(outer + ".") for outer in linear):
            linear[path] = module
    widths = {path: output_width(module) or 0 for path, module in linear.items()}
    vocabularies = {module.num_embeddings for _, module in modules if isinstance(module, nn.Embedding)}
    sized = [path for path in linear if widths[path] in vocabularies]
    named = [path for path in linear if path.rpartition(".")[2] in _USUAL_NAMES]
    for paths in (
        [path for path in named if path.endswith("lm_head")],
        [path for path in named if path in sized],
        sized,
        named,
        [path for path in linear if widths[path] == max(widths.values())],
    ):
        found = {id(linear[path]): linear[path] for path in paths}
        if len(found) == 1:
            return next(iter(found.values()))
        if found:
            raise unsupported(type(model).__name__, f"any of {paths} could be the head. Name it with head=.")
    raise unsupported(type(model).__name__, "it has no linear layer that could be the head. Name it with head=.")
