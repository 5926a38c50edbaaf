"""The row kernel of the cross-entropy. One program takes one token's logits.

1. SUMS reads the row once, for the five sums and the prediction. With ``shifts`` it also overwrites each block with
   exp(z - shift). The shift is the first block's maximum, and is raised only if a later block exceeds it by far.
2. GRADIENT then has only the label's entry to write, and the row's factor.
3. Without ``shifts`` (float16, smoothing, the rank, the entropy's gradient, a second pass), RANK and GRADIENT read the
   row again, and GRADIENT writes it.

A pointer that is None switches its feature off at compile time.
"""

import triton
import triton.language as tl

# How far a logit may lie above the shift. exp(30) leaves bfloat16 and float32 room for every sum and product.
SLACK = tl.constexpr(30.0)


@triton.jit
def _tanh(x):
    # Built from exp, which every target and the interpreter have. Near 0 that form cancels, so use the series.
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    square = x * x
    near = x * (1 - square * (945 - square * (378 - square * (153 - square * 62))) / 2835)
    return tl.where(tl.abs(x) < 0.0625, near, tl.where(x < 0, -far, far))


@triton.jit
def row_start(tile, stride, index, program):
    if index is not None:
        program = tl.load(index + program)
    return tile + program * stride


@triton.jit
def load_block(row, width, columns, entries, padded, token, ignored, bias, banned, scale, softcap, dtype: tl.constexpr):
    """A block of final logits, -inf where there is no entry, and the softcap's derivative, 0 there."""
    # A buffer's width is a multiple of 16, unlike the vocabulary's, so the loads stay 16 bytes wide.
    live = columns < entries
    z = tl.where(live, tl.load(row + columns, mask=columns < width, other=0).to(dtype), 0)
    if ignored is not None:  # such a row may hold NaN
        z = tl.where(tl.load(ignored + token) != 0, 0, z)
    if bias is not None:
        z += tl.load(bias + columns, mask=columns < padded, other=0)
    if banned is not None:
        live &= tl.load(banned + columns, mask=columns < padded, other=0) == 0
    if scale is not None:
        z *= tl.load(scale)
    slope = live.to(dtype)
    if softcap is not None:
        z = _tanh(z / tl.load(softcap))
        slope *= 1 - z * z
        z *= tl.load(softcap)
    return tl.where(live, z, float("-inf")), slope


@triton.jit
def softmax_coefficient(program, maximum, total, on_softmax, on_logsumexp):
    coefficient = tl.load(on_softmax + program)
    if on_logsumexp is not None:
        coefficient += tl.load(on_logsumexp + program) * (maximum + tl.log(total))
    return coefficient


@triton.jit
def target_part(program, columns, padded, label, class_weights, on_label, on_smoothing):
    """What the label and the smoothing take from the gradient."""
    part = tl.where(columns == label, tl.load(on_label + program), 0)
    if on_smoothing is not None:
        if class_weights is not None:
            part += tl.load(on_smoothing + program) * tl.load(class_weights + columns, mask=columns < padded, other=0)
        else:
            part += tl.load(on_smoothing + program)
    return part


PER_TOKEN = [
    "first_token", "tokens", "first_entry", "entries", "row_index", "out_index", "labels", "ignored", "on_softmax",
    "on_label", "on_logsumexp", "on_entropy", "on_smoothing",
]  # fmt: skip


@triton.jit(do_not_specialize=PER_TOKEN)
def row_kernel(
    logits, row_stride, row_index, row_width, out, out_stride, out_index, out_width,
    first_token, tokens, first_entry, entries, padded, labels, ignored, bias, banned, class_weights, scale, softcap,
    sums, on_softmax, on_label, on_logsumexp, on_entropy, on_smoothing, predictions, ranks, shifts,
    SUMS: tl.constexpr, GRADIENT: tl.constexpr, ENTROPY: tl.constexpr, SMOOTHING: tl.constexpr,
    LEAST_FACTOR: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """``sums`` is [5, tokens], in the order that ``CrossEntropy`` gives. The ``on_`` vectors are its coefficients.

    SUMS adds this tile to the sums. The rank and the gradient need finished sums: from earlier launches, or from this
    one if the tile is the whole row.
    """
    dtype: tl.constexpr = sums.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    row, out_row = row_start(logits, row_stride, row_index, program), row_start(out, out_stride, out_index, program)
    token = first_token + program
    stride = tokens.to(tl.int64)
    label = (tl.load(labels + token) - first_entry).to(tl.int32)
    maximum = tl.load(sums + token)
    total = tl.load(sums + stride + token)
    moment = tl.load(sums + 2 * stride + token)
    label_logit = tl.load(sums + 3 * stride + token)
    shift = maximum

    # The loops are "while" because the interpreter of Triton 3.6 cannot take a range with a run-time bound.
    if SUMS:
        weighted = tl.load(sums + 4 * stride + token)
        if predictions is not None:
            best = tl.load(predictions + token)
        start = 0
        while start < entries:
            columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            z, slope = load_block(
                row, row_width, columns, entries, padded, token, ignored, bias, banned, scale, softcap, dtype
            )
            block_maximum = tl.max(z, 0)
            if predictions is not None:  # noqa: SIM102 (the outer test is decided at compile time)
                if block_maximum > maximum:
                    best = first_entry + tl.min(tl.where(z == block_maximum, columns, entries), 0).to(tl.int64)
            if (label >= start) & (label < tl.minimum(start + BLOCK, entries)):
                label_logit = tl.sum(tl.where(columns == label, z, 0), 0)
            if SMOOTHING:
                terms = tl.where(columns < entries, z, 0)
                if class_weights is not None:
                    terms *= tl.load(class_weights + columns, mask=columns < padded, other=0)
                weighted += tl.sum(terms, 0)
            raised = tl.maximum(maximum, block_maximum)
            drop = tl.maximum(maximum - raised, -1e4)
            exponentials = tl.exp(z - raised)
            if ENTROPY:
                moment = (moment + drop * total) * tl.exp(drop)
                moment += tl.sum(exponentials * tl.maximum(z - raised, -1e4), 0)
            total = total * tl.exp(drop) + tl.sum(exponentials, 0)
            maximum = raised
            if shifts is not None:
                if maximum - shift > SLACK:
                    _rescale(out_row, start, tl.exp(shift - maximum), BLOCK)
                    shift = maximum
                kept = exponentials * slope * tl.exp(maximum - shift)
                tl.store(out_row + columns, kept.to(out.dtype.element_ty), mask=columns < out_width)
            start += BLOCK
        tl.debug_barrier()  # every thread has read the sums and written the row, before one writes either
        tl.store(sums + token, maximum)
        tl.store(sums + stride + token, total)
        tl.store(sums + 2 * stride + token, moment)
        tl.store(sums + 3 * stride + token, label_logit)
        tl.store(sums + 4 * stride + token, weighted)
        if predictions is not None:
            tl.store(predictions + token, best)

    if GRADIENT:
        on_p = softmax_coefficient(program, maximum, total, on_softmax, on_logsumexp) / total

    if shifts is not None:
        if GRADIENT:
            if not SUMS:
                shift = tl.load(shifts + program)
                tl.debug_barrier()
            factor = on_p * tl.exp(shift - maximum)
            least = tl.abs(tl.load(on_softmax + program)) + tl.abs(tl.load(on_label + program))
            least *= tl.full((), LEAST_FACTOR, dtype)
            factor = tl.where(tl.abs(factor) < least, tl.where(factor < 0, -least, least), factor)
            at_label = on_p * tl.exp(label_logit - maximum) - tl.load(on_label + program)
            if softcap is not None:
                at_label *= tl.maximum(1 - (label_logit / tl.load(softcap)) * (label_logit / tl.load(softcap)), 0)
            at_label /= tl.where(factor == 0, 1, factor)
            tl.store(out_row + label, at_label.to(out.dtype.element_ty), mask=(label >= 0) & (label < entries))
            tl.store(shifts + program, factor)
        else:
            tl.store(shifts + program, shift)
    elif GRADIENT or ranks is not None:
        if ranks is not None:
            rank = tl.load(ranks + token)
        start = 0
        while start < entries:
            columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            z, slope = load_block(
                row, row_width, columns, entries, padded, token, ignored, bias, banned, scale, softcap, dtype
            )
            if ranks is not None:
                ahead = ((z > label_logit) | ((z == label_logit) & (columns < label))) & (columns != label)
                rank += tl.sum((ahead & (columns < entries)).to(tl.int32), 0)
            if GRADIENT:
                multiple = on_p
                if on_entropy is not None:
                    centred = tl.maximum(z - maximum, -1e4) - moment / total
                    multiple = on_p - tl.load(on_entropy + program) / total * centred
                gradient = tl.exp(z - maximum) * multiple
                gradient -= target_part(program, columns, padded, label, class_weights, on_label, on_smoothing)
                tl.store(out_row + columns, (gradient * slope).to(out.dtype.element_ty), mask=columns < out_width)
            start += BLOCK
        if ranks is not None:
            tl.debug_barrier()
            tl.store(ranks + token, rank)


@triton.jit
def _rescale(row, stop, factor, BLOCK: tl.constexpr):
    """Multiply the whole blocks before ``stop``."""
    tl.debug_barrier()
    start = 0
    while start < stop:
        place = row + tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        tl.store(place, (tl.load(place).to(factor.dtype) * factor).to(row.dtype.element_ty))
        start += BLOCK
