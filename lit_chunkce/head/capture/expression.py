"""Logits as a formula: where they come from, and what the model has done to them since.

An expression is a tree. Its leaves are sources, which turn hidden states into one value per vocabulary entry. Its other
nodes are steps, which treat every token alike. So any few tokens' logits can be computed alone, by ``compute``.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_chunkce._compat.capture import held_tensors, version_of
from lit_chunkce.model.copy import copy_module
from lit_chunkce.model.random_state import RandomState
from lit_chunkce.ops.options import LossOptions

Swap = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Source:
    hidden: Tensor  # [..., D]
    vocab: int
    autocast_dtype: torch.dtype | None  # where the model made the logits, which may be a block that turns it off
    versions: list[int | None] = field(init=False)

    def __post_init__(self) -> None:
        if self.hidden.is_inference():  # it has no version that would show a later change
            self.hidden = self.hidden.clone()
        self.versions = _versions(self)

    def autocast(self, cache: bool = True) -> torch.autocast:
        device = "cpu" if self.hidden.is_meta else self.hidden.device.type
        enabled = self.autocast_dtype is not None
        return torch.autocast(device, self.autocast_dtype, enabled=enabled, cache_enabled=cache)


@dataclass(eq=False)
class HeadCall(Source):
    """A call of a head module that has not run yet."""

    module: nn.Module
    state: Any  # the module's ``HeadState`` at the call
    rewind: list[RandomState] = field(default_factory=list)  # the random state of its first run


@dataclass(eq=False)
class Product(Source):
    """hidden · weightᵀ + bias."""

    weight: Tensor
    bias: Tensor | None


@dataclass(eq=False)
class Opaque(Source):
    """A head that can only be called, such as a quantised one. ``module`` is a copy from the time of the forward."""

    module: nn.Module
    ndim: int  # of the input that the model gives it
    row_multiple: int  # it takes only multiples of this many tokens


@dataclass(eq=False)
class Step:
    name: str
    function: Callable[..., Tensor]
    args: tuple[Any, ...]  # expressions, numbers, and tensors with one value or one per vocabulary entry
    kwargs: dict[str, Any]
    versions: list[int | None] = field(init=False)

    def __post_init__(self) -> None:
        self.versions = _versions(self)


Expression = Source | Step


def autocast_dtype(hidden: Tensor) -> torch.dtype | None:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def nodes(expression: Expression) -> Iterator[Expression]:
    yield expression
    for arg in expression.args if isinstance(expression, Step) else ():
        if isinstance(arg, Expression):
            yield from nodes(arg)


def sources(expression: Expression) -> list[Source]:
    return list(dict.fromkeys(node for node in nodes(expression) if isinstance(node, Source)))


def grid(expression: Expression) -> torch.Size:
    """The shape of the tokens."""
    return sources(expression)[0].hidden.shape[:-1]


def constants(expression: Expression) -> list[Tensor]:
    """Every tensor but the hidden states."""
    found: list[Any] = []
    for node in nodes(expression):
        if isinstance(node, Step):
            found += [*node.args, *node.kwargs.values()]
        elif isinstance(node, Product):
            found += [node.weight, node.bias]
        elif isinstance(node, Opaque):
            found += held_tensors(node.module)
    return list({id(value): value for value in found if isinstance(value, Tensor)}.values())


def substitute(expression: Expression, change: Callable[[Any], Expression]) -> Expression:
    """The expression with ``change`` of each source."""
    return _rebuilt(expression, {source: change(source) for source in sources(expression)})  # type: ignore[no-any-return]


def at_rows(expression: Expression, rows: Tensor) -> Expression:
    """The logits of these rows of the flattened tokens, in the shape of ``rows``."""
    check_unchanged(expression)
    return substitute(expression, lambda source: replace(source, hidden=flat(source.hidden)[rows]))


def joined(expressions: list[Expression], join: Callable[[list[Tensor]], Tensor]) -> Expression | None:
    """One expression over ``join`` of all hidden states, or None if they differ in more than those."""
    first = expressions[0]
    if not all(_alike(first, other) for other in expressions[1:]):
        return None
    if any(len(sources(other)) != len(sources(first)) for other in expressions):
        return None
    peers = dict(zip(sources(first), zip(*map(sources, expressions), strict=True), strict=True))
    return substitute(first, lambda source: replace(source, hidden=join([peer.hidden for peer in peers[source]])))


def compute(expression: Any, hidden: Mapping[Source, Tensor], swap: Swap = lambda tensor: tensor) -> Any:
    """The logits, [tokens, vocab], from each source's [tokens, D] hidden states and ``swap`` of each constant."""
    # With autocast's cache, the chunks would share one cast of each weight, and sum its gradient in bfloat16.
    values: dict[Source, Tensor] = {}
    for source, states in hidden.items():
        with source.autocast(cache=False):
            if isinstance(source, Product):
                values[source] = F.linear(
                    states, swap(source.weight), None if source.bias is None else swap(source.bias)
                )
            elif isinstance(source, Opaque):
                values[source] = _call_opaque(source, states, swap)
            elif isinstance(source, HeadCall):
                values[source] = source.module(states)
    return _value(expression, values, swap)


def without_casts(expression: Expression) -> Expression:
    while isinstance(expression, Step) and expression.name == "cast":
        expression = expression.args[0]
    return expression


def keep_vocab(logits: Tensor, vocab: int) -> Tensor:
    return logits[..., :vocab]


def with_options(expression: Expression, options: LossOptions) -> Expression:
    """The logits as the loss sees them."""
    if options.vocab_size:
        expression = Step("keep_vocab", keep_vocab, (expression, options.vocab_size), {})
    if options.logit_scale != 1:
        expression = Step("mul", torch.mul, (expression, options.logit_scale), {})
    if options.softcap:
        squashed = Step("tanh", torch.tanh, (Step("div", torch.div, (expression, options.softcap), {}),), {})
        expression = Step("mul", torch.mul, (squashed, options.softcap), {})
    return expression


def apply_options(logits: Tensor, options: LossOptions) -> Tensor:
    """As ``with_options``, for logits that exist."""
    source = Source(logits, logits.shape[-1], None)
    return _value(with_options(source, options), {source: logits}, lambda tensor: tensor)  # type: ignore[no-any-return]


def flat(hidden: Tensor) -> Tensor:
    return hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])


def check_unchanged(expression: Expression) -> None:
    if any(node.versions != _versions(node) for node in nodes(expression)):
        raise RuntimeError(
            "The hidden states, or another tensor that the logits come from, have been modified by an inplace "
            "operation between the head's call and the loss, which is when a chunked head reads them. Change a copy."
        )


def _call_opaque(source: Opaque, hidden: Tensor, swap: Swap) -> Tensor:
    missing = -len(hidden) % source.row_multiple
    padded = F.pad(hidden, (0, 0, 0, missing)) if missing else hidden
    logits: Tensor = copy_module(source.module, swap).forward(padded[(None,) * (source.ndim - 2)])
    if logits.shape[-1] != source.vocab:
        raise ValueError(f"The head gave {logits.shape[-1]} logits a token, not {source.vocab}. Set its out_features.")
    return flat(logits)[: len(hidden)] if missing else flat(logits)


def _rebuilt(node: Any, changed: dict[Source, Expression]) -> Any:
    if isinstance(node, Step):
        return replace(node, args=tuple(_rebuilt(arg, changed) for arg in node.args))
    return changed[node] if isinstance(node, Source) else node


def _versions(node: Expression) -> list[int | None]:
    values = (*node.args, *node.kwargs.values()) if isinstance(node, Step) else vars(node).values()
    return [version_of(value) for value in values if isinstance(value, Tensor)]


def _value(node: Any, values: dict[Source, Tensor], swap: Swap) -> Any:
    if isinstance(node, Step):
        kwargs = {name: _value(value, values, swap) for name, value in node.kwargs.items()}
        return node.function(*(_value(arg, values, swap) for arg in node.args), **kwargs)
    if isinstance(node, Source):
        return values[node]
    return swap(node) if isinstance(node, Tensor) else node


def _alike(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Expression):
        return all(_alike(value, vars(other)[name]) for name, value in vars(one).items() if name not in _PER_CALL)
    if isinstance(one, (tuple, list)):
        return len(one) == len(other) and all(map(_alike, one, other))
    if isinstance(one, dict):
        return _alike(list(one.items()), list(other.items()))
    return one is other if isinstance(one, Tensor) else bool(one == other)


_PER_CALL = ("hidden", "versions", "rewind")
