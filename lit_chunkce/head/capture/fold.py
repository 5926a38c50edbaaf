"""Recognise the expressions that the fast pass can compute: a matmul, a low-rank term, bias, scale and softcap."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_chunkce._compat.capture import has_values
from lit_chunkce.head.capture.expression import Expression, Product, Step, nodes
from lit_chunkce.ops.request import Head
from lit_chunkce.ops.sharding import is_dtensor


def fold(expression: Any) -> Head | None:
    """None if the expression is more than a ``Head`` can say."""
    if isinstance(expression, Product):
        return Head(expression.hidden, expression.weight, expression.bias)
    if not isinstance(expression, Step) or expression.kwargs:
        return None
    name, (first, *others) = expression.name, expression.args
    if name in ("add", "mul") and not isinstance(first, Expression):
        first, others = others[0], [first]
    if (head := fold(first)) is None or name == "cast":
        return head
    if name == "keep_vocab":
        return head._replace(vocab_size=min(others[0], head.vocab_size or others[0]))
    if name == "tanh":
        return None if head.softcap else head._replace(softcap=1.0)
    if name in ("mul", "div") and len(others) == 1:
        return _scaled(head, others[0], inverse=name == "div")
    if name in ("add", "sub") and len(others) == 1 and not head.softcap and not is_dtensor(head.weight):
        sign = 1 if name == "add" else -1
        if isinstance(others[0], Tensor):
            return _with_bias(head, _per_entry(head, others[0]) * (sign / head.logit_scale))
        return _with_adapter(head, fold(others[0]), sign)
    return None


def rescales(expression: Expression) -> bool:
    """Whether the model applies a scale or a softcap of its own."""
    return any(
        node.name == "tanh" or (node.name in ("mul", "div") and all(_number(arg) != 1 for arg in node.args))
        for node in nodes(expression)
        if isinstance(node, Step)
    )


def _scaled(head: Head, operand: Any, inverse: bool) -> Head | None:
    weight = head.weight
    assert weight is not None
    # Reading a number from a device waits for it, so only do that where no operand can take the factor.
    must_be_number = not isinstance(operand, Tensor) or head.softcap or is_dtensor(weight)
    if (must_be_number or operand.device.type == "cpu") and (number := _number(operand)):
        factor = 1 / number if inverse else number
        return head._replace(logit_scale=head.logit_scale * factor, softcap=head.softcap and head.softcap * abs(factor))
    if must_be_number:
        return None

    def times(tensor: Tensor | None, factors: Tensor) -> Any:
        return None if tensor is None else (tensor * factors.to(tensor.device)).to(tensor.dtype)

    factors = operand.reciprocal() if inverse else operand
    if factors.numel() == 1:  # such as a learned temperature
        hidden, bias, adapter = (times(part, factors) for part in (head.hidden, head.bias, head.adapter_hidden))
        return head._replace(hidden=hidden, bias=bias, adapter_hidden=adapter)
    factors = _per_entry(head, factors)
    weight, adapter = (times(part, factors[:, None]) for part in (weight, head.adapter_weight))
    return head._replace(weight=weight, bias=times(head.bias, factors), adapter_weight=adapter)


def _with_bias(head: Head, term: Tensor) -> Head:
    assert head.weight is not None
    return head._replace(bias=(term if head.bias is None else head.bias + term).to(head.weight))


def _with_adapter(head: Head, other: Head | None, sign: int) -> Head | None:
    """The narrower of two products becomes the low-rank term of the wider."""
    if other is None or other.softcap or other.vocab_size != head.vocab_size or is_dtensor(other.weight):
        return None
    other = other._replace(logit_scale=sign * other.logit_scale)
    head, other = (head, other) if head.hidden.shape[-1] > other.hidden.shape[-1] else (other, head)
    assert head.weight is not None
    assert other.weight is not None
    if head.hidden.shape[-1] == other.hidden.shape[-1] or head.weight.shape[0] != other.weight.shape[0]:
        return None
    ratio = other.logit_scale / head.logit_scale
    hidden = [head.adapter_hidden, *(None if x is None else x * ratio for x in (other.hidden, other.adapter_hidden))]
    head = head._replace(
        adapter_hidden=_side_by_side(hidden),
        adapter_weight=_side_by_side([head.adapter_weight, other.weight, other.adapter_weight]),
    )
    return head if other.bias is None else _with_bias(head, other.bias * ratio)


def _side_by_side(tensors: list[Tensor | None]) -> Tensor:
    present = [tensor for tensor in tensors if tensor is not None]
    return present[0] if len(present) == 1 else torch.cat(present, -1)


def _per_entry(head: Head, values: Tensor) -> Tensor:
    """One value for each row of the weight, padding included."""
    assert head.weight is not None
    rows = head.weight.shape[0]
    values = values.reshape(-1).expand(head.vocab_size or rows).to(head.weight.device)
    return F.pad(values, (0, rows - values.shape[0]))


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        return float(value) if value.numel() == 1 and not value.requires_grad and has_values(value) else None
    return float(value) if isinstance(value, (int, float)) else None
