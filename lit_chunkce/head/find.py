"""Find a model's head.

A head is named by a dotted path, in which wrappers do not count. The path leads to a module, or to a weight that the
model multiplies by itself.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from lit_chunkce._compat.capture import own_parameter, slots
from lit_chunkce.head.errors import unsupported
from lit_chunkce.model.wrappers import unwrap
from lit_chunkce.ops.sharding import is_dtensor

HeadLike = str | nn.Module | nn.Parameter | Sequence[str | nn.Module | nn.Parameter]
Paths = tuple[str, ...]
Ties = list[tuple[str, str]]

_USUAL_NAMES = ("lm_head", "head", "output", "output_layer", "embed_out", "unembed", "to_logits")


def part_at(model: nn.Module, path: str) -> nn.Module | Tensor:
    part: Any = model
    for name in path.split("."):
        owner = unwrap(part) if isinstance(part, nn.Module) else nn.Module()
        part = slots(owner).get(name)
        part = getattr(owner, name, None) if part is None else part
        if not isinstance(part, (nn.Module, Tensor)):
            raise ValueError(
                f"head={path!r} names no submodule or weight of {type(unwrap(model)).__name__}: "
                f"there is no {name!r} among {list(slots(owner))}."
            )
    return part  # type: ignore[no-any-return]


def head_at(model: nn.Module, path: str) -> nn.Module:
    """The module at ``path``. For a weight, the module that holds it."""
    part = part_at(model, path)
    if isinstance(part, nn.Module):
        return part
    return head_at(model, path.rpartition(".")[0]) if "." in path else model


def head_paths(model: nn.Module, head: HeadLike | None) -> Paths:
    """The path of each head. Without ``head``, those of the likeliest guess."""
    return head_candidates(model, head)[0]


def head_candidates(model: nn.Module, head: HeadLike | None) -> list[Paths]:
    """What may be the heads, the likeliest first. Only a forward can show which is right."""
    modules = list(walk(model))
    if head is None:
        return _guesses(unwrap(model), modules)
    heads = list(head) if isinstance(head, (list, tuple)) else [head]
    if not heads:
        raise ValueError("head is an empty list. Leave it out to have the head found.")
    return [tuple(path for one in heads for path in _paths_of(model, one, modules))]


def is_surely_head(paths: Paths) -> bool:
    """By its name. If such a layer is refused, no other guess can do better."""
    return paths[0].rstrip("0123456789.").rpartition(".")[2] in (*_USUAL_NAMES, "lm_heads")


def output_width(head: nn.Module | Tensor) -> int | None:
    """The size of the head's last dimension, found without calling it."""
    if isinstance(head, Tensor):
        return len(head)
    core: Any = unwrap(head)
    if isinstance(width := getattr(core, "out_features", None), int):
        return width
    widths = [module.out_features for module in core.modules() if isinstance(module, nn.Linear)]
    if widths:
        return widths[-1] if isinstance(core, nn.Sequential) else max(widths)
    shapes = [parameter.shape for parameter in core.parameters() if parameter.ndim == 2]
    return max(max(shape) for shape in shapes) if shapes else None


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in slots(unwrap(module)).items():
        yield prefix + name, unwrap(child)
        yield from walk(child, f"{prefix}{name}.")


def _paths_of(model: nn.Module, head: Any, modules: list[tuple[str, nn.Module]]) -> Paths:
    if isinstance(head, str):
        prefix = "base_model.model."  # PEFT puts it on every path
        inside_peft = any(path == prefix + head.partition(".")[0] for path, _ in modules)
        head = part_at(model, prefix + head if inside_peft else head)
    if isinstance(head, Tensor):
        owners = [("", unwrap(model)), *((path + ".", module) for path, module in modules)]
        paths = [
            path + name
            for path, owner in owners
            for name, found in owner.named_parameters(recurse=False)
            if found is head
        ]
        if paths and head.ndim != 2:
            raise ValueError(f"head names a parameter of shape {tuple(head.shape)}, not [vocabulary, width].")
    elif isinstance(head, (nn.ModuleList, nn.ModuleDict)):
        return tuple(path for child in head.children() for path in _paths_of(model, child, modules))
    elif isinstance(head, nn.Module):
        # An embedding makes no logits itself. The model multiplies by its weight.
        suffix = (
            ".weight"
            if isinstance(unwrap(head), nn.Embedding) and type(unwrap(head)).forward is nn.Embedding.forward
            else ""
        )
        paths = [path + suffix for path, module in modules if module is unwrap(head)]
    else:
        raise TypeError(
            f"head must be a submodule, a weight, a dotted name or a list of them, got {type(head).__name__}."
        )
    if not paths:
        raise ValueError(
            f"head is a {type(head).__name__} that is no submodule or weight of {type(unwrap(model)).__name__}."
        )
    return (paths[0],)


def _guesses(model: Any, modules: list[tuple[str, nn.Module]]) -> list[Paths]:
    embeddings = {path: module for path, module in modules if isinstance(module, nn.Embedding)}
    weights = tuple(f"{path}.weight" for path in embeddings)
    declared = model.get_output_embeddings() if callable(getattr(model, "get_output_embeddings", None)) else None
    if isinstance(declared, nn.Module) and not isinstance(declared, nn.Embedding):
        layers = _paths_of(model, declared, modules)
    else:
        layers = _likeliest_layers(type(model).__name__, modules, {part.num_embeddings for part in embeddings.values()})
    # A model may skip its head's forward and use the weight alone, or have no head but its embedding.
    sure = layers if layers and (isinstance(declared, nn.Linear) or is_surely_head(layers)) else ()
    own = tuple(f"{path}.weight" for path, module in modules if path in sure and isinstance(module, nn.Linear))
    guesses = [paths for paths in (layers, (*weights, *own)) if paths]
    if not guesses:
        raise unsupported(type(model).__name__, "it has no linear layer that could be the head. Name it with head=.")
    return guesses


def _likeliest_layers(name: str, modules: list[tuple[str, nn.Module]], embedding_sizes: set[int]) -> Paths:
    linear: dict[str, nn.Module] = {}
    for path, module in modules:  # the outermost only: an adapter's parts are linear too
        is_linear = isinstance(getattr(module, "out_features", None), int) or path == "lm_head"
        if is_linear and not any(path.startswith(outer + ".") for outer in linear):
            linear[path] = module
    widths = {path: output_width(module) or 0 for path, module in linear.items()}
    sized = [path for path in linear if widths[path] in embedding_sizes]
    named = [path for path in linear if path.rpartition(".")[2] in _USUAL_NAMES]
    widest = [path for path in linear if widths[path] == max(widths.values())]
    for paths in (
        [path for path in named if path.endswith("lm_head")],
        [path for path in named if path in sized],
        sized,
        named,
        widest,
    ):
        found = {id(linear[path]): path for path in reversed(paths)}
        if len(found) == 1:
            return tuple(found.values())
        # One layer in each block is no head. The model may well use its embedding instead.
        in_blocks = all(any(part.isdigit() for part in path.split(".")[:-1]) for path in paths)
        if found and not (embedding_sizes and (in_blocks or paths is widest)):
            raise unsupported(name, f"any of {paths} could be the head. Name it with head=, or all of them in a list.")
    return ()


def other_heads(model: nn.Module, paths: Paths, vocab: int) -> list[str]:
    """Layers besides those at ``paths`` that give one value for each entry of a vocabulary large enough to matter."""
    ours = {id(part) for path in paths for part in head_at(model, path).modules()}
    wide = [(path, part) for path, part in walk(model) if isinstance(part, nn.Linear) and part.out_features == vocab]
    return [path for path, part in wide if id(part) not in ours and vocab >= 8 * part.in_features]


def find_ties(model: nn.Module) -> Ties:
    """The paths of each linear layer and embedding that share a weight."""
    weights = [(path, module, own_parameter(module, "weight")) for path, module in walk(model)]
    embeddings = {id(weight): path for path, module, weight in weights if isinstance(module, nn.Embedding)}
    return [
        (path, embeddings[id(weight)])
        for path, module, weight in weights
        if isinstance(module, nn.Linear) and weight is not None and id(weight) in embeddings
    ]


def check_ties(model: nn.Module, ties: Ties) -> None:
    """Notice when sharding has untied a head from its embedding, which PyTorch does silently."""
    for paths in ties:
        try:
            head, embedding = (own_parameter(unwrap(head_at(model, path)), "weight") for path in paths)
        except ValueError:  # the user has replaced a part of the model
            continue
        if (
            head is not None
            and embedding is not None
            and head is not embedding
            and (is_dtensor(head) or is_dtensor(embedding))
        ):
            raise unsupported(
                type(unwrap(model)).__name__,
                f"{paths[0]!r} was tied to {paths[1]!r}, and sharding has untied them. Split both by vocabulary and "
                "tie them again; with FSDP, put both in one unit.",
            )
