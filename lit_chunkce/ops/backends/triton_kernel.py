"""The row kernel. One program reads one token's logits, and overwrites them with their gradient."""

import triton
import triton.language as tl


@triton.jit
def _tanh(x):
    # Built from exp, which every target and the interpreter have. Near 0 that form cancels, so use the series.
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    square = x * x
    near = x * (1 - square * (945 - square * (378 - square * (153 - square * 62))) / 2835)
    return tl.where(tl.abs(x) < 0.0625, near, tl.where(x < 0, -far, far))


@triton.jit
def _load_block(row, bias, banned, columns, words, padded_words, scale, softcap, SOFTCAP: tl.constexpr):
    """A block of final logits, -inf where there is no word, and the softcap's derivative, 0 there."""
    # The mask is a multiple of 16 wide, unlike the vocabulary, so the loads stay 16 bytes wide.
    in_buffer = columns < padded_words
    live = columns < words
    z = tl.where(live, tl.load(row + columns, mask=in_buffer, other=0).to(scale.dtype), 0)
    if bias is not None:
        z += tl.load(bias + columns, mask=in_buffer, other=0)
    if banned is not None:
        live &= tl.load(banned + columns, mask=in_buffer, other=0) == 0
    z *= scale
    slope = live.to(scale.dtype)
    if SOFTCAP:
        z = _tanh(z / softcap)
        slope *= 1 - z * z
        z *= softcap
    return tl.where(live, z, float("-inf")), slope


@triton.jit(do_not_specialize=["first_token", "tokens", "first_word", "words"])
def row_kernel(
    logits, row_stride, first_token, tokens, first_word, words, padded_words,
    labels, bias, banned, class_weights, constants, table, coefficients, predictions, ranks,
    SUMS: tl.constexpr, RANK: tl.constexpr, GRADIENT: tl.constexpr, PREDICT: tl.constexpr, ENTROPY: tl.constexpr,
    SMOOTHING: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """``table`` and ``coefficients`` are [5, tokens], in the order that ``CrossEntropy`` gives.

    SUMS adds this tile to the table. RANK and GRADIENT need the finished table: from earlier launches, or from
    this one if the tile is the whole row.
    """
    program = tl.program_id(0).to(tl.int64)
    row = logits + program * row_stride
    token = first_token + program
    stride = tokens.to(tl.int64)
    label = (tl.load(labels + token) - first_word).to(tl.int32)
    scale, softcap = tl.load(constants), tl.load(constants + 1)
    maximum = tl.load(table + token)
    total = tl.load(table + stride + token)
    moment = tl.load(table + 2 * stride + token)
    label_logit = tl.load(table + 3 * stride + token)

    # The loops are "while" because the interpreter of Triton 3.6 cannot take a range with a run-time bound.
    if SUMS:
        weighted = tl.load(table + 4 * stride + token)
        best = tl.load(predictions + token)
        start = 0
        while start < words:
            columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            z, _ = _load_block(row, bias, banned, columns, words, padded_words, scale, softcap, SOFTCAP)
            block_maximum = tl.max(z, 0)
            if PREDICT:  # noqa: SIM102 (the outer test is decided at compile time)
                if block_maximum > maximum:
                    best = first_word + tl.min(tl.where(z == block_maximum, columns, words), 0).to(tl.int64)
            if (label >= start) & (label < tl.minimum(start + BLOCK, words)):
                label_logit = tl.sum(tl.where(columns == label, z, 0), 0)
            if SMOOTHING:
                terms = tl.where(columns < words, z, 0)
                if class_weights is not None:
                    terms *= tl.load(class_weights + columns, mask=columns < padded_words, other=0)
                weighted += tl.sum(terms, 0)
            raised = tl.maximum(maximum, block_maximum)
            shift = tl.maximum(maximum - raised, -1e4)
            exponentials = tl.exp(z - raised)
            if ENTROPY:
                moment = (moment + shift * total) * tl.exp(shift)
                moment += tl.sum(exponentials * tl.maximum(z - raised, -1e4), 0)
            total = total * tl.exp(shift) + tl.sum(exponentials, 0)
            maximum = raised
            start += BLOCK
        tl.debug_barrier()  # every thread has read the table before one writes it
        tl.store(table + token, maximum)
        tl.store(table + stride + token, total)
        tl.store(table + 2 * stride + token, moment)
        tl.store(table + 3 * stride + token, label_logit)
        tl.store(table + 4 * stride + token, weighted)
        tl.store(predictions + token, best)

    if RANK or GRADIENT:
        on_lse = tl.load(coefficients + stride + token)
        on_softmax = (tl.load(coefficients + token) + on_lse * (maximum + tl.log(total))) / total
        on_entropy = tl.load(coefficients + 2 * stride + token) / total
        on_label = tl.load(coefficients + 3 * stride + token)
        on_smoothing = tl.load(coefficients + 4 * stride + token)
        rank = tl.load(ranks + token)
        start = 0
        while start < words:
            columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            z, slope = _load_block(row, bias, banned, columns, words, padded_words, scale, softcap, SOFTCAP)
            if RANK:
                ahead = ((z > label_logit) | ((z == label_logit) & (columns < label))) & (columns != label)
                rank += tl.sum((ahead & (columns < words)).to(tl.int32), 0)
            if GRADIENT:
                factor = on_softmax
                if ENTROPY:
                    factor = on_softmax - on_entropy * (tl.maximum(z - maximum, -1e4) - moment / total)
                gradient = tl.exp(z - maximum) * factor - tl.where(columns == label, on_label, 0)
                if class_weights is not None:
                    gradient -= on_smoothing * tl.load(class_weights + columns, mask=columns < padded_words, other=0)
                elif SMOOTHING:
                    gradient -= on_smoothing
                tl.store(row + columns, (gradient * slope).to(logits.dtype.element_ty), mask=columns < padded_words)
            start += BLOCK
        if RANK:
            tl.debug_barrier()
            tl.store(ranks + token, rank)
