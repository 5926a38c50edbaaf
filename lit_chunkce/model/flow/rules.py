"""How each of torch's operators passes the tokens on.

No rule looks at how far an operator reaches. Whatever reads along the token axis counts as mixing, so a convolution
whose dilation is longer than the row that is followed is found too.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_chunkce.model.flow import indexing
from lit_chunkce.model.flow.labels import Owners
from lit_chunkce.model.flow.operation import CHOICE, Operation, is_integer

Rule = Callable[[Operation], Owners | None]
FAR_START = -(2**40)  # stands for a slice's start of 0
WITHOUT_LAST = "[:-1]"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Those that torch does not tag as pointwise.
_POINTWISE = _names("""
    _to_copy clone native_dropout bernoulli normal uniform exponential where masked_fill floor_divide polar complex
    _prelu_kernel log_sigmoid_forward rrelu_with_noise hardswish gelu rsub _conj_physical __and__ __or__ __xor__
    __lshift__ __rshift__ __iand__ __ior__ __ixor__ mse_loss leaky_relu_backward softplus_backward all_reduce
    wait_tensor _wrap_tensor_autograd fake_quantize_per_tensor_affine_cachemask
    fake_quantize_per_channel_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
""")
_ALONG_DIM = _names("""
    mean nansum prod all amax amin aminmax min var std var_mean std_mean logsumexp linalg_vector_norm norm median
    kthvalue argmin count_nonzero cumsum cumprod cummax cummin logcumsumexp _softmax _safe_softmax _log_softmax glu flip
    roll _fft_r2c _fft_c2r _fft_c2c _softmax_backward_data _log_softmax_backward_data
""")
_MATMULS = {
    "mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2"),
    "_int_mm": ("self", "mat2"), "_scaled_mm": ("self", "mat2"), "_addmm_activation": ("mat1", "mat2"),
}  # fmt: skip
# They multiply each row by a weight: that of its expert, or a quantised one.
_BY_ROW = _names("""
    _grouped_mm grouped_mm_fallback mv _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu gemm_4bit
""")
_CUTS = _names("slice select split split_with_sizes unbind unsafe_split unsafe_split_with_sizes unfold diagonal")
CHOOSERS = _names("topk sort argmax max")
# They take only the shape or the dtype of their first argument.
BLANKS = _names("""
    zeros_like ones_like full_like empty_like rand_like randn_like randint_like new_zeros new_ones new_full new_empty
    new_empty_strided
""")
OVERWRITES = _names("copy fill zero")
# What a router does with its indices and counts. Anything else makes a finding of them.
_KEEPS_BOOKKEEPING = _names("_to_copy clone copy repeat cat stack floor_divide div") | _BY_ROW
_KEEPS_COUNTS = _names("sort nonzero cumsum constant_pad_nd remainder add sub eq ne sum any")
_SUMS = _names("_to_copy clone copy add sub neg sum mean cat stack where masked_fill all_reduce wait_tensor")
_SCALES = _names("mul div mm bmm addmm")


def keeps_bookkeeping(op: Operation) -> bool:
    if op.name in _KEEPS_BOOKKEEPING or op.name in (*indexing.GATHERS, *indexing.SCATTERS):
        return True
    is_above_zero = op.name == "gt" and isinstance(other := op.args["other"], int) and other == 0
    is_from_range = any(finding.is_bookkeeping and finding.what == "arange" for finding in op.findings)
    return (op.name in _KEEPS_COUNTS or is_above_zero) and not is_from_range


def is_linear(op: Operation, is_gradient: Callable[[Tensor], bool]) -> bool:
    """A weight's gradient is a sum over tokens. It may be taken in pieces only if what follows it is linear."""
    gradients = [tensor for tensor in op.inputs if is_gradient(tensor)]
    is_scaled = (
        op.name in _SCALES and len(gradients) == 1 and not (op.name == "div" and gradients[0] is not op.inputs[0])
    )
    return not gradients or is_scaled or op.name in _SUMS


def view(op: Operation) -> None:
    """A view shares its base's labels. Cutting the token axis picks tokens by their place, also where it keeps all."""
    base, labels = op.inputs[0], op.labels
    if op.name == "as_strided" and labels.has_tokens(base):
        op.report("unknown")
    if op.name not in _CUTS or not base.ndim or {*op.lengths.values()} == {"count"}:
        return
    dims = [op.args[name] for name in ("dim", "dimension", "dim1", "dim2") if name in op.args]
    bounds = {abs(op.args.get(name) or 0) for name in ("start", "end", "index", "split_size")}
    is_by_length, is_prefix = any(abs(length) in bounds for length in op.lengths), False
    if op.name == "slice":
        size, start, end = op.outputs[0].shape[dims[0]], op.args["start"] or 0, op.args["end"]
        is_open = not start and end in (None, sys.maxsize)
        if size == base.shape[dims[0]] and start >= -size and (is_open or is_by_length):
            return
        is_by_length |= labels.is_token_size(size)
        is_prefix = start >= 0 and size == labels.period and start not in op.lengths
        if start in (0, FAR_START) and end == -1 and op.args["step"] == 1:
            op.name = WITHOUT_LAST
    if any(labels.is_token_axis(base, dim) for dim in dims):
        op.report("mixes")
    elif is_by_length:
        op.report("place" if is_prefix else "length")


def _triangle(op: Operation) -> Owners | None:
    """A causal mask that is made from ones depends on the places alone."""
    return op.across(op.inputs[0], (-2, -1), "place" if op.labels.owners(op.inputs[0]) is None else "mixes")


def _pointwise(op: Operation) -> Owners | None:
    return op.join(*map(op.labels.owners, op.inputs))


def _along(op: Operation, dims: Sequence[int]) -> Owners | None:
    """Each line along these axes gives a line of the outputs, or one element."""
    first = op.inputs[0]
    lines = [tensor for tensor in op.inputs if tensor.ndim == first.ndim and op.labels.has_tokens(tensor)]
    if sum(map(op.labels.has_tokens, op.inputs)) > len(lines):
        op.report("unknown")
    owners = op.join(*(op.across(tensor, dims) for tensor in lines))
    if owners is not None and op.outputs[0].ndim < first.ndim:
        return owners.squeeze(tuple({dim % first.ndim for dim in dims}))
    return owners


def _dims(op: Operation) -> Sequence[int]:
    dims = op.args.get("dim", op.args.get("dims"))
    return [dims] if isinstance(dims, int) else dims or range(op.inputs[0].ndim)


def _along_dim(op: Operation) -> Owners | None:
    return _along(op, _dims(op))


def _crosses(op: Operation) -> bool:
    return any(op.labels.is_token_axis(op.inputs[0], dim) for dim in _dims(op))


def _sum(op: Operation) -> Owners | None:
    if is_integer(op.inputs[0]) and _crosses(op):
        indexing.count(op)
        return None
    return _along_dim(op)


def _choose(op: Operation) -> Owners | None:
    """A router's choice for each token, or the sort that groups the tokens by it."""
    if not _crosses(op):
        op.sources |= {CHOICE}
        if op.name != "max":
            op.report("routes")
    elif op.name == "sort" and is_integer(op.inputs[0]):
        op.sources |= {CHOICE}
        op.report("mixes", is_bookkeeping=True)
        if (owners := op.labels.owners(op.inputs[0])) is not None:
            return np.take_along_axis(owners, indexing.values_of(op.outputs[1]), op.args["dim"])
    return _along_dim(op)


def _matmul(op: Operation) -> Owners | None:
    left, right = (op.args[name] for name in _MATMULS[op.name])
    others = [op.labels.owners(tensor) for tensor in op.inputs if tensor is not left and tensor is not right]
    return op.join(op.across(left, [-1]), op.across(right, [-2]), *others)


def _by_row(op: Operation) -> Owners | None:
    if any(map(op.labels.has_tokens, op.inputs[1:])):
        op.report("mixes")
    if (offsets := op.args.get("offs")) is not None:
        if op.is_bookkeeping(offsets):
            op.served_as_index()
        else:
            op.report("place")
    owners = op.across(op.inputs[0], [-1])
    return owners[..., 0] if owners is not None and op.name == "mv" else owners


def _concatenate(op: Operation) -> Owners | None:
    """It moves tokens by their place, but to use that takes a cut, or shows as two tokens that meet."""
    pieces = [(x, op.labels.owners(x)) for x in op.args["tensors"] if op.name == "stack" or x.shape != (0,)]
    arrays = [np.zeros(x.shape, np.uint8) if owners is None else owners for x, owners in pieces]
    if all(owners is None for _, owners in pieces):
        return None
    return (np.stack if op.name == "stack" else np.concatenate)(arrays, op.args["dim"])


def _repeat(op: Operation) -> Owners | None:
    owners = op.labels.owners(op.inputs[0])
    return None if owners is None else np.tile(owners, op.args["repeats"])


def _pad(op: Operation) -> Owners | None:
    pads: Any = op.args.get("pad", op.args.get("padding"))
    return _along(op, [-1 - index // 2 for index, pad in enumerate(pads) if pad])


def _convolution(op: Operation) -> Owners | None:
    """A kernel of size 1 is a projection."""
    kernel = op.args["weight"].shape[2:]
    is_plain = set(op.args["stride"]) == {1} and not any(op.args["padding"])
    if op.labels.has_tokens(op.args["weight"]):
        op.report("mixes")
        return None
    return _along(op, [1, *(2 + index for index, size in enumerate(kernel) if size > 1 or not is_plain)])


def _batch_norm(op: Operation) -> Owners | None:
    return _along(op, [dim for dim in range(op.inputs[0].ndim) if dim != 1 and op.args.get("training", True)])


def _first_argument(op: Operation) -> Owners | None:
    """Looks each element up in a table."""
    if any(map(op.labels.has_tokens, op.inputs[1:])):
        op.report("mixes")
    return op.labels.owners(op.inputs[0])


def _last_axes(count: Callable[[Operation], int]) -> Rule:
    return lambda op: _along(op, range(-count(op), 0))


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_POINTWISE | OVERWRITES, _pointwise),
    **dict.fromkeys(_ALONG_DIM, _along_dim),
    **dict.fromkeys(CHOOSERS, _choose),
    **dict.fromkeys(_MATMULS, _matmul),
    **dict.fromkeys(_BY_ROW, _by_row),
    **dict.fromkeys(indexing.GATHERS, indexing.gather),
    **dict.fromkeys(indexing.SCATTERS, indexing.scatter),
    **dict.fromkeys(("bincount", "histc"), indexing.count),
    **dict.fromkeys(("sum", "any"), _sum),
    **dict.fromkeys(("cat", "stack"), _concatenate),
    **dict.fromkeys(("isin", "bucketize"), _first_argument),
    **dict.fromkeys(("constant_pad_nd", "reflection_pad1d", "replication_pad1d"), _pad),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit"), _batch_norm),
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm"), _last_axes(lambda op: len(op.args["normalized_shape"]))),
    **dict.fromkeys(("tril", "triu"), _triangle),
    "linalg_solve_triangular": _last_axes(lambda _: 2),
    "native_group_norm": _last_axes(lambda op: op.inputs[0].ndim - 1),
    "nonzero": indexing.nonzero,
    "repeat": _repeat,
    "convolution": _convolution,
}


@functools.cache
def rule_for(operator: Any, name: str) -> Rule:
    if name in _RULES:
        return _RULES[name]
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        return _last_axes(lambda _: 2)
    # Not every variant that works in place has the tag.
    packet = getattr(torch.ops.aten, name, None) if operator.namespace == "aten" else None
    variants = [operator, *(getattr(packet, overload) for overload in (packet.overloads() if packet else ()))]
    is_pointwise = any(torch.Tag.pointwise in variant.tags for variant in variants)
    return _pointwise if is_pointwise else lambda op: op.report("unknown")


def fitted(owners: Owners, output: Tensor) -> Owners | None:
    """For a further output, such as a norm's statistics, which lacks the last axes. Any other is no token's."""
    while owners.ndim > output.ndim and owners.shape[-1] == 1:
        owners = owners[..., 0]
    sizes = zip(reversed(owners.shape), reversed(output.shape), strict=False)
    return owners if owners.ndim <= output.ndim and all(ours in (1, its) for ours, its in sizes) else None
