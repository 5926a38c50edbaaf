"""Known values, and faults that other implementations have had."""

import functools
import math

import pytest
import torch
import torch._dynamo.testing
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lit_chunkce import LossOptions, chunked_cross_entropy, distillation_loss, linear_cross_entropy, token_logprobs
from lit_chunkce.ops.request import Head, Request, Targets
from lit_chunkce.ops.score import score
from tests import reference as ref


@pytest.mark.parametrize("chunk_size", [1, 3, 64])
def test_the_mean_is_over_counted_tokens(backend, chunk_size):
    labels = torch.tensor([1, -100, 2, 3, -100, -100, 4, 5, 6, 7])
    loss = linear_cross_entropy(torch.randn(10, 4), torch.zeros(16, 4), labels, chunk_size=chunk_size, backend=backend)
    assert loss.item() == pytest.approx(math.log(16))


@pytest.mark.parametrize("static_shapes", [False, True])
def test_a_fully_masked_batch_gives_zero(backend, static_shapes):
    hidden, weight, labels = ref.problem(ignored=1)
    loss = linear_cross_entropy(hidden, weight, labels, static_shapes=static_shapes, backend=backend)
    assert not any(value.any() for value in ref.with_gradients(loss, hidden, weight))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [False, True])
def test_a_retained_graph_gives_the_same_gradients_again(backend, reduction, trained):
    hidden, weight, labels = ref.problem()
    weight.requires_grad_(trained)
    expected = ref.with_gradients(ref.plain_loss(hidden, weight, labels, reduction=reduction).sum(), hidden, weight)
    loss = linear_cross_entropy(hidden, weight, labels, reduction=reduction, backend=backend).sum()
    (2 * loss).backward(retain_graph=True)
    (3 * loss).backward()
    assert_close([leaf.grad for leaf in (hidden, weight) if leaf.requires_grad], [5 * g for g in expected[1:]])


def test_float16_gradients_wait_for_the_loss_scale(backend, half_matmuls):
    tokens, vocab = 8, 32768  # each token's share, scale / (tokens · vocab), is below float16's smallest number
    hidden = torch.ones(tokens, 1, dtype=torch.float16)
    weight = torch.zeros(vocab, 1, dtype=torch.float16, requires_grad=True)
    labels = torch.zeros(tokens, dtype=torch.int64)
    (linear_cross_entropy(hidden, weight, labels, logit_scale=2**-10, backend=backend) * 2**26).backward()
    assert (weight.grad[1:] == 2.0).all()
    assert weight.grad[0].isinf().all()  # a true overflow, for the scaler to see


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_weight_gradient_is_summed_in_float32(backend, half_matmuls, reduction):
    weight = torch.zeros(16, 2, dtype=torch.bfloat16, requires_grad=True)
    hidden, labels = torch.ones(33, 2, dtype=torch.bfloat16), torch.zeros(33, dtype=torch.int64)
    hidden[0] = 256
    linear_cross_entropy(hidden, weight, labels, chunk_size=1, reduction=reduction, backend=backend).sum().backward()
    assert (weight.grad[1:] == 18).all()  # the first token gives 16, where a bfloat16 sum of sixteenths stalls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("confident", [False, True])
@pytest.mark.parametrize("schedule", ["fused", "frozen", "two_pass"])
def test_half_precision_is_no_worse_than_twice_plain(backend, half_matmuls, dtype, confident, schedule):
    hidden, weight, labels = ref.problem(12, 32, 100, dtype, ignored=0)
    if confident:  # the labels' p is near 0.999, where rounding p before subtracting 1 loses everything
        rows = weight.detach()[labels].float()
        hidden = (rows * 11.5 / rows.square().sum(1, keepdim=True)).to(dtype).requires_grad_()
    weight.requires_grad_(schedule != "frozen")
    reduction = "none" if schedule == "two_pass" else "sum"
    loss = linear_cross_entropy(hidden, weight, labels, reduction=reduction, chunk_size=5, backend=backend).sum()
    found = ref.with_gradients(loss, hidden, weight)
    plain = ref.with_gradients(ref.plain_loss(hidden, weight, labels, reduction="sum"), hidden, weight)
    wide = ref.in_float64(hidden, weight)
    exact = ref.with_gradients(ref.plain_loss(*wide, labels, reduction="sum"), *wide)
    assert [value.dtype for value in found] == [torch.float32, *[dtype] * (len(found) - 1)]
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert ref.relative_error(ours, truth) <= 2 * ref.relative_error(theirs, truth)


@pytest.mark.parametrize("with_bias", [False, True])
def test_autocast_gives_float32_gradients(backend, half_matmuls, with_bias):
    hidden, weight, labels = ref.problem(dtype=torch.float32)
    bias = torch.randn(len(weight), requires_grad=True) if with_bias else None
    with torch.autocast("cpu", torch.bfloat16):
        ours = linear_cross_entropy(hidden, weight, labels, bias=bias, backend=backend)
        theirs = ref.plain_loss(hidden, weight, labels, bias=bias)
    wide = ref.in_float64(hidden, weight, bias)
    exact = ref.with_gradients(ref.plain_loss(*wide[:2], labels, bias=wide[2]), *wide)
    found, plain = (ref.with_gradients(loss, hidden, weight, bias) for loss in (ours, theirs))
    for mine, other, truth in zip(found[1:], plain[1:], exact[1:], strict=True):
        assert mine.dtype == torch.float32
        assert ref.relative_error(mine, truth) <= 2 * ref.relative_error(other, truth)


def test_a_very_unlikely_label_costs_what_it_should(backend):
    loss = linear_cross_entropy(torch.ones(1, 1), torch.tensor([[200.0], [0.0]]), torch.tensor([1]), backend=backend)
    assert loss.item() == 200


def test_impossible_entries_leave_entropy_and_gradients_finite(backend):
    hidden, weight = torch.ones(1, 2, requires_grad=True), torch.zeros(3, 2, requires_grad=True)
    bias = torch.tensor([0, 0, -math.inf])
    logprobs, entropy = token_logprobs(
        hidden, weight, torch.tensor([0]), bias=bias, return_entropy=True, backend=backend
    )
    assert entropy.item() == pytest.approx(math.log(2))
    assert all(value.isfinite().all() for value in ref.with_gradients((logprobs + entropy).sum(), hidden, weight))


@pytest.mark.parametrize(
    ("kind", "student_bans", "infinite"),
    [("forward_kl", True, True), ("forward_kl", False, False), ("reverse_kl", False, True), ("reverse_kl", True, False),
     ("cross_entropy", True, True), ("jsd", True, False), ("jsd", False, False)],
)  # fmt: skip
def test_a_divergence_is_infinite_only_if_it_truly_is(backend, kind, student_bans, infinite):
    hidden, weight, labels = ref.problem(vocab=4, ignored=0)
    ban = torch.tensor([0, 0, 0, -math.inf], dtype=torch.float64)
    biases = {"bias": ban} if student_bans else {"teacher_bias": ban}
    loss = distillation_loss(hidden, weight, hidden * 2, weight, labels, divergence=kind, backend=backend, **biases)
    value, *gradients = ref.with_gradients(loss, hidden, weight)
    assert value == math.inf if infinite else value.isfinite()
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_nan_at_ignored_positions_does_no_harm(backend, static_shapes):
    hidden, weight, labels = ref.problem()
    expected = ref.with_gradients(ref.plain_loss(hidden, weight, labels), hidden, weight)
    dirty = hidden.detach().masked_fill(labels[:, None] < 0, math.nan).requires_grad_()
    loss = linear_cross_entropy(dirty, weight, labels, static_shapes=static_shapes, backend=backend)
    assert_close(ref.with_gradients(loss, dirty, weight), expected)


def test_nan_at_counted_positions_shows(backend):
    hidden, weight, labels = ref.problem(ignored=0)
    dirty = hidden.detach().index_fill(0, torch.tensor([2]), math.nan)
    assert linear_cross_entropy(dirty, weight, labels, backend=backend).isnan()
    assert distillation_loss(hidden, weight, dirty, weight, labels, divergence="reverse_kl", backend=backend).isnan()


@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd", "cross_entropy"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_nan_teacher_gives_nan_gradients_so_that_a_scaler_skips_the_step(backend, kind, reduction):
    hidden, weight, labels = ref.problem(ignored=0)
    dirty = hidden.detach().index_fill(0, torch.tensor([2]), math.nan)
    loss = distillation_loss(
        hidden, weight, dirty, weight, labels, divergence=kind, reduction=reduction, backend=backend
    )
    _, of_hidden, of_weight = ref.with_gradients(loss.sum(), hidden, weight)
    assert of_hidden.isnan().any(1).tolist() == [token == 2 for token in range(11)]
    assert of_weight.isnan().all()


def test_an_adapter_may_have_its_own_dtype(backend, half_matmuls):
    hidden, weight, labels = ref.problem(12, 32, 100, torch.bfloat16)
    adapter, weight = ref.problem(12, 4, 100, torch.float32)[:2], weight.detach()
    head = Head(hidden, weight, adapter_hidden=adapter[0], adapter_weight=adapter[1])
    loss = score(head, Targets(labels), Request("loss", LossOptions(backend=backend))).value
    plain, wide = ref.plain_loss(hidden, weight, labels, adapter=adapter), ref.in_float64(hidden, *adapter)
    exact = ref.with_gradients(ref.plain_loss(wide[0], weight.double(), labels, adapter=wide[1:]), *wide)[1:]
    found, plain = (ref.with_gradients(value, hidden, *adapter)[1:] for value in (loss, plain))
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert ref.relative_error(ours, truth) <= 2 * ref.relative_error(theirs, truth)


@pytest.mark.parametrize("budget", [None, 40_000])
def test_the_lowest_index_wins_a_tie(backend, budget):
    weight = torch.zeros(9000 if budget is None else 700, 2)
    weight[[70, 130, -1]] = 1
    labels = torch.tensor([70, 130, len(weight) - 1, 0])
    _, stats = linear_cross_entropy(
        torch.ones(4, 2), weight, labels, return_stats=True, extra_stats=["rank"], memory_budget=budget, backend=backend
    )
    assert stats.predictions.tolist() == [70] * 4
    assert stats.rank.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :-1], lambda x: x.transpose(0, 1), lambda x: x[..., ::2], lambda x: x[:1].expand(3, -1, -1)]
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_any_strides(backend, view, reduction):
    source = torch.randn(3, 4, 6, dtype=torch.float64, requires_grad=True)
    table = torch.randn(view(source).shape[-1], 40, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(20, view(source).shape[:-1][::-1], dtype=torch.uint8).T
    losses = [
        loss(view(source), table.T[::2], labels, reduction=reduction, **options).sum()
        for loss, options in ((linear_cross_entropy, {"backend": backend}), (ref.plain_loss, {}))
    ]
    assert_close(*(ref.with_gradients(loss, source, table) for loss in losses))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck(backend, reduction):
    hidden, weight, labels = ref.problem(4, 3, 6)
    options = {"reduction": reduction, "softcap": 2.0, "z_loss": 0.1, "label_smoothing": 0.1, "backend": backend}
    bias = torch.randn(6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda h, w, b: linear_cross_entropy(h, w, labels, bias=b, **options), (hidden, weight, bias)
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    hidden, weight, labels = ref.problem()
    (
        3
        * checkpoint(
            functools.partial(linear_cross_entropy, backend=backend), hidden, weight, labels, use_reentrant=reentrant
        )
    ).backward()
    assert_close(
        [hidden.grad, weight.grad], ref.with_gradients(3 * ref.plain_loss(hidden, weight, labels), hidden, weight)[1:]
    )


@pytest.mark.parametrize(
    ("reduction", "trained", "compiler"),
    [("mean", True, "inductor"), ("none", True, "aot_eager"), ("none", False, "aot_eager")],
)
def test_one_compiled_graph_fits_every_mask(backend, reduction, trained, compiler):
    def step(hidden, weight, labels):
        loss, stats = linear_cross_entropy(
            hidden, weight, labels, reduction=reduction, memory_budget="1MiB", backend=backend, return_stats=True
        )
        return loss.sum(), stats.mask.sum()

    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend(compiler)
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    for tokens in [11] * 20 + [12, 13, 14]:
        hidden, weight, labels = ref.problem(tokens, ignored=torch.rand(()).item())
        weight.requires_grad_(trained)
        loss, count = compiled(hidden, weight, labels)
        expected = ref.plain_loss(hidden, weight, labels, reduction=reduction).sum()
        assert_close(ref.with_gradients(loss, hidden, weight), ref.with_gradients(expected, hidden, weight))
        assert count == (labels >= 0).sum()
        assert counter.frame_count == (1 if tokens == 11 else 2)  # one more for any length


@pytest.mark.parametrize("chunk_size", [0, 1, 128])
@pytest.mark.parametrize("as_list", [False, True])
def test_logits_that_exist(chunk_size, as_list):
    logits = torch.randn(2, 8, 70, dtype=torch.float64, requires_grad=True)
    targets = torch.randint(-1, 5, (2, 7))
    given = logits[:, :-1]
    loss = chunked_cross_entropy(list(given.split(3, 1)) if as_list else given, targets, chunk_size, ignore_index=-1)
    expected = F.cross_entropy(given.transpose(1, 2), targets, ignore_index=-1)
    assert_close(ref.with_gradients(loss, logits), ref.with_gradients(expected, logits))
    assert chunked_cross_entropy(given, torch.full((2, 7), -100)) == 0


@pytest.mark.parametrize("static_shapes", [False, True])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :-1], lambda x: x[..., :69], lambda x: x[..., ::2]])
def test_logits_that_exist_on_either_back_end(backend, view, static_shapes):
    logits = torch.randn(2, 4, 70, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(-1, 3, view(logits).shape[:-1])
    options = LossOptions(ignore_index=-1, vocab_size=33, static_shapes=static_shapes, backend=backend)
    loss = score(Head(view(logits)), Targets(labels), Request("loss", options)).value
    expected = F.cross_entropy(view(logits)[..., :33].transpose(1, 2), labels, ignore_index=-1)
    assert_close(ref.with_gradients(loss, logits), ref.with_gradients(expected, logits))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd", "entropy"])
def test_the_other_losses_in_half_precision(backend, half_matmuls, dtype, kind):
    hidden, weight, labels = ref.problem(12, 32, 100, dtype, ignored=0)
    teacher = [tensor.detach() for tensor in ref.problem(12, 16, 100, dtype)[:2]]

    def plain(hidden, weight, *teacher):
        z = ref.plain_logits(hidden, weight)
        values = (
            ref.plain_entropy(z) if kind == "entropy" else ref.plain_divergence(z, ref.plain_logits(*teacher), kind)
        )
        return ref.with_gradients(values.mean(), hidden, weight)[1:]

    if kind == "entropy":
        loss = token_logprobs(hidden, weight, labels, return_entropy=True, backend=backend)[1].mean()
    else:
        loss = distillation_loss(hidden, weight, *teacher, labels, divergence=kind, backend=backend)
    found, exact = ref.with_gradients(loss, hidden, weight)[1:], plain(*ref.in_float64(hidden, weight, *teacher))
    for ours, theirs, truth in zip(found, plain(hidden, weight, *teacher), exact, strict=True):
        assert ref.relative_error(ours, truth) <= 2 * ref.relative_error(theirs, truth)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_class_weights_mean_what_they_do_in_torch(backend, smoothing):
    hidden, weight, labels = ref.problem(6)
    classes = torch.rand(len(weight), dtype=weight.dtype) * 3
    ours = linear_cross_entropy(
        hidden, weight, labels, class_weights=classes, label_smoothing=smoothing, backend=backend
    )
    theirs = torch.nn.functional.cross_entropy(hidden @ weight.T, labels, classes, label_smoothing=smoothing)
    assert_close(ref.with_gradients(ours, hidden, weight), ref.with_gradients(theirs, hidden, weight))
