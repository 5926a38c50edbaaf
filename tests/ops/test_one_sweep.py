"""The sweep that keeps exponentials: at extreme logits, across tiles and blocks, and on the GPU's host code."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from lit_chunkce import (
    distillation_loss,
    linear_cross_entropy,
    soft_cross_entropy,
    token_logprobs,
    token_loss,
    top_logprobs,
)
from lit_chunkce.ops.engine.device import DEVICES
from tests import reference as ref

VOCAB = 300


@pytest.fixture(params=["one tile", "five tiles"])
def small_tiles(request, monkeypatch, backend):
    """Five tiles of torch's, or five blocks of the kernels', in a row."""
    if request.param == "five tiles":
        for kind in ("cpu", "cpu_bf16"):
            monkeypatch.setitem(DEVICES, kind, dataclasses.replace(DEVICES[kind], tile=64, stretch=1))
        if backend == "triton":
            monkeypatch.setattr("lit_chunkce.ops.backends.triton_backend.BLOCK", 64)


def extreme(case, dtype):
    """The last hidden unit is 1, so the weight's last column is an offset for each entry. Token 0 has none."""
    hidden, weight, labels = ref.problem(6, 16, VOCAB, torch.float32, ignored=0)
    hidden, weight, offset = hidden.detach(), weight.detach(), torch.zeros(VOCAB)
    if case == "label far below":
        offset[labels] = -200
    elif case == "all near -100":
        offset -= 100
    elif case == "maximum last":
        offset[-1], labels[1], labels[2] = 200, 3, VOCAB - 1
    elif case == "maximum first":
        offset[0], labels[1] = 200, VOCAB - 1
    elif case == "stairs":
        offset = torch.arange(VOCAB) // 64 * 24.0
    hidden[:, -1], weight[:, -1] = (torch.arange(6) > 0) | (case == "all near -100"), offset
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), labels


CASES = ["label far below", "all near -100", "maximum last", "maximum first", "stairs"]


def assert_error_rule(found, plain, exact):
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert ref.relative_error(ours, truth) <= 2 * ref.relative_error(theirs, truth) + 2e-7


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("trained", "stats"), [(True, False), (True, True), (False, False)])
def test_extreme_logits(backend, small_tiles, case, trained, stats):
    for dtype in (torch.float32, torch.float64):
        hidden, weight, labels = extreme(case, dtype)
        weight.requires_grad_(trained)
        result = linear_cross_entropy(hidden, weight, labels, chunk_size=4, return_stats=stats, backend=backend)
        found = ref.with_gradients(result[0] if stats else result, hidden, weight)
        wide = ref.in_float64(hidden, weight)
        exact = ref.with_gradients(ref.plain_loss(*wide, labels), *wide)
        if stats:
            assert torch.equal(result[1].predictions, ref.plain_logits(*wide).argmax(1))
        if dtype == torch.float64:
            assert_close(found, exact, rtol=1e-9, atol=1e-12)
        else:
            assert_error_rule(found, ref.with_gradients(ref.plain_loss(hidden, weight, labels), hidden, weight), exact)


@pytest.mark.parametrize("case", CASES)
def test_tiny_token_weights_at_extreme_logits(backend, small_tiles, case):
    (hidden, weight, labels), scale = extreme(case, torch.float32), 2.0**-47  # under 1e-14, and exact to divide by
    weights = torch.full(labels.shape, scale)
    loss = linear_cross_entropy(hidden, weight, labels, token_weights=weights, reduction="sum", backend=backend)
    found = [value / scale for value in ref.with_gradients(loss, hidden, weight)]
    plain, exact = (
        ref.with_gradients(ref.plain_loss(*pair, labels, reduction="sum"), *pair)
        for pair in ((hidden, weight), ref.in_float64(hidden, weight))
    )
    assert_error_rule(found, plain, exact)


@pytest.mark.parametrize("case", CASES)
def test_the_other_objectives_at_extreme_logits(backend, small_tiles, case):
    (hidden, weight, labels), teacher = extreme(case, torch.float64), extreme(CASES[2], torch.float64)[:2]
    z = ref.plain_logits(hidden, weight)
    indices, q = torch.stack([labels, labels.flip(0), labels * 0], 1), torch.rand(6, 3, dtype=torch.float64)
    pairs = [
        (
            soft_cross_entropy(hidden, weight, indices, q, backend=backend),
            -(z.log_softmax(1).gather(1, indices) * q).sum() / 6,
        ),
        (top_logprobs(hidden, weight, 2, backend=backend)[0].sum(), z.log_softmax(1).topk(2).values.sum()),
    ]
    for other in (teacher, (hidden.roll(1, 0), weight)):
        expected = ref.plain_divergence(z, ref.plain_logits(*other).detach(), "forward_kl").mean()
        pairs.append((distillation_loss(hidden, weight, *other, labels, chunk_size=4, backend=backend), expected))
    for found, expected in pairs:
        exact = torch.autograd.grad(expected, (hidden, weight), retain_graph=True)
        assert_close(ref.with_gradients(found, hidden, weight), [expected.detach(), *exact], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("stats", [False, True])
def test_a_small_loss_keeps_its_precision(backend, small_tiles, stats):
    hidden, weight, labels = ref.problem(32, 32, VOCAB, torch.float32, ignored=0)
    weight = weight.detach()
    hidden = (weight[labels] * 24 / weight[labels].square().sum(1, keepdim=True)).requires_grad_()
    losses = linear_cross_entropy(hidden, weight, labels, reduction="none", return_stats=stats, backend=backend)

    def results(losses, hidden):
        return ref.with_gradients(losses, hidden, upstream=torch.ones_like(losses))

    plain, exact = (
        results(ref.plain_loss(h, w, labels, reduction="none"), h)
        for h, w in ((hidden, weight), ref.in_float64(hidden, weight))
    )
    assert exact[0].median() < 0.01
    assert_error_rule(results(losses[0] if stats else losses, hidden), plain, exact)


def test_a_z_loss_that_cancels_the_softmax_leaves_the_label(backend):
    hidden = torch.ones(1, 1, dtype=torch.float64, requires_grad=True)
    weight = torch.tensor([[-5.0], [-800.0]], dtype=torch.float64, requires_grad=True)  # 1 + 2 · z_loss · logsumexp = 0
    labels = torch.tensor([1])
    losses = linear_cross_entropy(hidden, weight, labels, z_loss=0.1, backend=backend)
    expected = ref.plain_loss(hidden, weight, labels, z_loss=0.1)
    assert_close(*(ref.with_gradients(loss, hidden, weight) for loss in (losses, expected)))


@pytest.mark.parametrize("case", ["ordinary", *CASES])
@pytest.mark.parametrize("chunk_size", [None, 4])  # one chunk, whose dW waits for backward, and two
def test_bfloat16_on_the_gpus_host_code(backend, like_a_gpu, case, chunk_size):
    hidden, weight, labels = extreme(case, torch.bfloat16)
    labels[3], bias = -100, torch.randn(VOCAB).bfloat16().requires_grad_()
    options = {"bias": bias, "vocab_size": VOCAB - (case == "ordinary")}
    labels.clamp_(max=options["vocab_size"] - 1)
    loss = linear_cross_entropy(hidden, weight, labels, chunk_size=chunk_size, backend=backend, **options)
    torch.autograd.grad(5 * loss, weight, retain_graph=True)
    plain, wide = ref.plain_loss(hidden, weight, labels, **options), ref.in_float64(hidden, weight, bias)
    exact = ref.plain_loss(*wide[:2], labels, **options | {"bias": wide[2]})
    found, plain = (ref.with_gradients(3 * value, hidden, weight, bias)[1:] for value in (loss, plain))
    assert_error_rule(found, plain, ref.with_gradients(3 * exact, *wide)[1:])


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_counted_token_on_the_gpus_host_code(backend, like_a_gpu, tokens):
    hidden, weight, labels = ref.problem(tokens, dtype=torch.bfloat16, ignored=1)
    for loss in (linear_cross_entropy, token_logprobs):
        found = ref.with_gradients(loss(hidden, weight, labels, backend=backend).sum(), hidden, weight)
        assert not any(value.any() for value in found)


def test_one_compiled_graph_with_a_waiting_weight_gradient(like_a_gpu):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True)
    for ignored in (0, 0.5):
        hidden, weight, labels = ref.problem(dtype=torch.bfloat16, ignored=ignored)
        runs = (compiled, linear_cross_entropy)
        assert_close(*(ref.with_gradients(3 * run(hidden, weight, labels), hidden, weight) for run in runs))


@pytest.mark.parametrize("objective", ["loss", "token_loss"])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_in_bfloat16_the_kernel_reads_each_logit_once_and_writes_it_once(backend, like_a_gpu, monkeypatch, objective):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    hidden, weight, labels = ref.problem(3, 16, 9000, torch.bfloat16, ignored=0)
    options = {"backend": backend, "softcap": 30.0, "z_loss": 0.1, "return_stats": True, "extra_stats": ["entropy"]}
    linear_cross_entropy(hidden, weight, labels, **options)  # the first use checks the kernel
    moved, builder = {}, interpreter.InterpreterBuilder

    def count(name, mask_at):
        real, moved[name] = getattr(builder, name), 0

        def counted(self, pointers, *rest, **more):
            moved[name] += int(rest[mask_at].data.sum()) * pointers.get_element_ty().is_bf16()
            return real(self, pointers, *rest, **more)

        monkeypatch.setattr(builder, name, counted)

    count("create_masked_load", 0)
    count("create_masked_store", 1)
    if objective == "loss":
        linear_cross_entropy(hidden, weight, labels, **options)[0].backward()
    else:
        token_loss(hidden, weight, labels, torch.exp, **options)[0].backward()
    assert list(moved.values()) == [3 * 9024, 3 * (9024 + 1)]  # rows are padded, and the label is written again


@pytest.mark.parametrize("kind", ["forward_kl", "cross_entropy"])
def test_first_tiles_that_the_least_float_masks(backend, small_tiles, kind):
    hidden, teacher, weight = torch.randn(5, 4), torch.randn(5, 4), torch.randn(4500, 4)
    bias = torch.zeros(4500).index_fill(0, torch.arange(4300), torch.finfo().min)
    log_p, log_q = ((side.double() @ weight[4300:].double().T).log_softmax(-1) for side in (hidden, teacher))
    expected = (log_q.exp() * (log_q * (kind == "forward_kl") - log_p)).sum(-1).mean()
    options = {"bias": bias, "teacher_bias": bias, "divergence": kind, "backend": backend}
    loss = distillation_loss(hidden.requires_grad_(), weight, teacher, weight, torch.full((5,), 4400), **options)
    assert_close(loss, expected.float())
