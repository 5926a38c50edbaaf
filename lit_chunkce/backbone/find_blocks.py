"""Find a model's repeated blocks, and the parts of a block that might be token-wise, from its structure alone."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from lit_chunkce.model.wrappers import unwrap

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_HEADS = ("lm_head", "head")


def find_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that sit in a list, and are made of several layers or of one compound layer."""
    children = _children(module)
    is_stack = isinstance(module, _CONTAINERS)
    if isinstance(module, nn.ModuleDict):  # torchtitan numbers its blocks; lit-gpt names unlike things
        is_stack = all(name.isdigit() for name, _ in children)
    if isinstance(module, nn.Sequential) and not prefix:  # the last layer makes the logits
        children = children[:-1]
    for name, child in children:
        if name in _HEADS or _is_one_layer(child):
            continue
        inner = list(find_blocks(child, f"{prefix}{name}."))
        # In a Sequential, the only one of its kind may hold the blocks, as torch's TransformerEncoder does.
        is_single = isinstance(module, nn.Sequential) and sum(type(other) is type(child) for _, other in children) == 1
        holds_blocks = inner and (is_single or isinstance(child, nn.Sequential))
        is_list = isinstance(child, (nn.ModuleList, nn.ModuleDict)) or holds_blocks
        if is_stack and not is_list and _children(child):
            yield prefix + name, child
        else:
            yield from inner


def find_parts(name: str, block: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """(dotted name, module, method) for whatever in a block takes just a tensor or two."""
    for base in type(block).__mro__:  # such as BERT's feed_forward_chunk, or the _ff_block of torch's own layers
        for method, function in vars(base).items():
            is_own = inspect.isfunction(function) and not hasattr(nn.Module, method)
            if is_own and not base.__module__.startswith("torch.distributed") and _arity(function)[0] in (1, 2):
                yield f"{name}.{method}", block, method
    if _arity(type(block).forward) == (1, 1):  # the whole block may be a feed-forward layer
        yield name, block, "forward"
    yield from _submodules(name, block)


def _submodules(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for name, child in _children(module):
        if _is_one_layer(child):  # a projection saves only its input, so chunks would gain nothing
            continue
        is_list = isinstance(child, (nn.ModuleList, nn.ModuleDict))
        required, total = _arity(type(child).forward)
        if not is_list and required in (1, 2):
            yield f"{prefix}.{name}", child, "forward"
        if is_list or total > 2:  # attention, which may have norms inside
            yield from _submodules(f"{prefix}.{name}", child)


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children that have parameters, without their wrappers."""
    named = ((name, unwrap(child)) for name, child in module.named_children())
    return [(name, child) for name, child in named if next(child.parameters(), None) is not None]


def _is_one_layer(module: nn.Module) -> bool:
    """A projection, a convolution or an embedding, with or without an adapter."""
    weight = getattr(module, "weight", None)
    return hasattr(module, "in_features") or getattr(weight, "ndim", 0) > 1


def _arity(method: Callable[..., Any]) -> tuple[int, float]:
    """How many arguments a method requires, and how many it can take."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return sum(p.default is p.empty for p in named), len(named) if len(named) == len(parameters) else float("inf")
