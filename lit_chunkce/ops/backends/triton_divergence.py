"""The row kernel of the divergences. One program takes one token's logits from the student and from the teacher.

1. NORMALISERS reads both rows for their maxima and totals, and for an expectation under the teacher.
2. DIVERGENCE reads them again for the reverse KL or the JSD, which need normalised probabilities.
3. With ``upstream``, a last sweep writes the student's gradient, with the hard labels' part if there is one.
"""

import triton
import triton.language as tl

from lit_chunkce.ops.backends.triton_kernel import PER_TOKEN, load_block, row_start, softmax_coefficient, target_part

FORWARD_KL, CROSS_ENTROPY, REVERSE_KL, JSD = (tl.constexpr(number) for number in range(4))
KINDS = {"forward_kl": 0, "cross_entropy": 1, "reverse_kl": 2, "jsd": 3}


@triton.jit
def _cooled(z, coldness):
    if coldness is not None:
        z *= tl.load(coldness)
    return z


@triton.jit
def _finite_ratio(first, second):
    """first - second, or 0 where either rules the entry out; and whether only the second does."""
    possible, covered = first > float("-inf"), second > float("-inf")
    both = possible & covered
    return tl.where(both, first, 0) - tl.where(both, second, 0), possible & ~covered


@triton.jit
def _log_mixture(log_p, log_q, jsd_weight):
    beta = tl.load(jsd_weight)
    return tl.log(tl.maximum((1 - beta) * tl.exp(log_p) + beta * tl.exp(log_q), 1e-37))


@triton.jit(do_not_specialize=[*PER_TOKEN, "teacher_index"])
def divergence_kernel(
    logits, row_stride, row_index, row_width, teacher, teacher_stride, teacher_index, teacher_width,
    out, out_stride, out_index, out_width,
    first_token, tokens, first_entry, entries, padded, labels, ignored, bias, banned, class_weights, scale, softcap,
    hard_sums, on_softmax, on_label, on_logsumexp, on_entropy, on_smoothing,
    teacher_bias, teacher_scale, teacher_softcap, coldness, jsd_weight, sums, upstream,
    KIND: tl.constexpr, NORMALISERS: tl.constexpr, DIVERGENCE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """``sums`` is [7, tokens], in the order that ``Distillation`` gives. ``coldness`` is 1 / temperature."""
    dtype: tl.constexpr = sums.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    row = row_start(logits, row_stride, row_index, program)
    teacher_row = row_start(teacher, teacher_stride, teacher_index, program)
    token = first_token + program
    stride = tokens.to(tl.int64)
    p_maximum, q_maximum = tl.load(sums + token), tl.load(sums + stride + token)
    p_total, q_total = tl.load(sums + 2 * stride + token), tl.load(sums + 3 * stride + token)
    value, centre = tl.load(sums + 4 * stride + token), tl.load(sums + 5 * stride + token)
    infinite = 0

    if NORMALISERS:
        start = 0
        while start < entries:
            columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            z, _ = load_block(
                row, row_width, columns, entries, padded, token, ignored, bias, banned, scale, softcap, dtype
            )
            y, _ = load_block(
                teacher_row, teacher_width, columns, entries, padded, token, ignored, teacher_bias, banned,
                teacher_scale, teacher_softcap, dtype,
            )  # fmt: skip
            z, y = _cooled(z, coldness), _cooled(y, coldness)
            p_raised, q_raised = tl.maximum(p_maximum, tl.max(z, 0)), tl.maximum(q_maximum, tl.max(y, 0))
            p_drop, q_drop = p_maximum - p_raised, tl.maximum(q_maximum - q_raised, -1e4)
            z, y = z - p_raised, y - q_raised
            q = tl.exp(y)
            if KIND <= CROSS_ENTROPY:  # under the teacher: the terms so far move to the new maxima
                terms, uncovered = _finite_ratio(y, z)
                infinite |= tl.max(uncovered.to(tl.int32), 0)
                decay = tl.exp(q_drop)  # it goes on the total first, since a masked block's drop may be -3e38
                if KIND == FORWARD_KL:
                    value = value * decay + (q_drop - p_drop) * (q_total * decay)
                else:
                    value = value * decay - p_drop * (q_total * decay)
                    terms -= tl.maximum(y, -1e4)
                value += tl.sum(q * terms, 0)
            p_total = p_total * tl.exp(p_drop) + tl.sum(tl.exp(z), 0)
            q_total = q_total * tl.exp(q_drop) + tl.sum(q, 0)
            p_maximum, q_maximum = p_raised, q_raised
            start += BLOCK

    if DIVERGENCE:
        start = 0
        while start < entries:
            columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            z, _ = load_block(
                row, row_width, columns, entries, padded, token, ignored, bias, banned, scale, softcap, dtype
            )
            y, _ = load_block(
                teacher_row, teacher_width, columns, entries, padded, token, ignored, teacher_bias, banned,
                teacher_scale, teacher_softcap, dtype,
            )  # fmt: skip
            log_p = _cooled(z, coldness) - p_maximum - tl.log(p_total)
            log_q = _cooled(y, coldness) - q_maximum - tl.log(q_total)
            if KIND == REVERSE_KL:
                terms, uncovered = _finite_ratio(log_p, log_q)
                infinite |= tl.max(uncovered.to(tl.int32), 0)
                student_kl = tl.sum(tl.exp(log_p) * terms, 0)
                value += student_kl
            else:
                log_m = _log_mixture(log_p, log_q, jsd_weight)
                student_kl = tl.sum(tl.exp(log_p) * (tl.maximum(log_p, -1e4) - log_m), 0)
                teacher_kl = tl.sum(tl.exp(log_q) * (tl.maximum(log_q, -1e4) - log_m), 0)
                value += student_kl + tl.load(jsd_weight) * (teacher_kl - student_kl)
            centre += student_kl
            start += BLOCK

    if NORMALISERS or DIVERGENCE:
        tl.debug_barrier()  # every thread has read the sums before one writes them
        tl.store(sums + token, p_maximum)
        tl.store(sums + stride + token, q_maximum)
        tl.store(sums + 2 * stride + token, p_total)
        tl.store(sums + 3 * stride + token, q_total)
        tl.store(sums + 4 * stride + token, value)
        tl.store(sums + 5 * stride + token, centre)
        tl.store(sums + 6 * stride + token, float("inf"), mask=infinite > 0)

    if upstream is not None:
        out_row = row_start(out, out_stride, out_index, program)
        on_divergence = tl.where((p_total > 0) & (q_total > 0), tl.load(upstream + token), float("nan"))
        if on_softmax is not None:
            label = (tl.load(labels + token) - first_entry).to(tl.int32)
            maximum, total = tl.load(hard_sums + token), tl.load(hard_sums + stride + token)
            on_p = softmax_coefficient(program, maximum, total, on_softmax, on_logsumexp) / total
        start = 0
        while start < entries:
            columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            z, slope = load_block(
                row, row_width, columns, entries, padded, token, ignored, bias, banned, scale, softcap, dtype
            )
            y, _ = load_block(
                teacher_row, teacher_width, columns, entries, padded, token, ignored, teacher_bias, banned,
                teacher_scale, teacher_softcap, dtype,
            )  # fmt: skip
            log_p = _cooled(z, coldness) - p_maximum - tl.log(p_total)
            log_q = _cooled(y, coldness) - q_maximum - tl.log(q_total)
            if KIND == REVERSE_KL:
                terms, _uncovered = _finite_ratio(log_p, log_q)
                gradient = tl.exp(log_p) * (terms - centre)
            elif KIND == JSD:
                terms = tl.maximum(log_p, -1e4) - _log_mixture(log_p, log_q, jsd_weight)
                gradient = tl.exp(log_p) * (terms - centre) * (1 - tl.load(jsd_weight))
            else:
                gradient = tl.exp(log_p) - tl.exp(log_q)
            gradient *= on_divergence
            if on_softmax is not None:
                gradient += tl.exp(z - maximum) * on_p
                gradient -= target_part(program, columns, padded, label, class_weights, on_label, on_smoothing)
            tl.store(out_row + columns, (gradient * slope).to(out.dtype.element_ty), mask=columns < out_width)
            start += BLOCK
