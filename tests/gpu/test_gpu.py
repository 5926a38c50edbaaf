"""The losses on the device. A row of more than 2^31 logits is a section of ``benchmarks.gpu_check``."""

import functools

import pytest
import torch
from torch.testing import assert_close

import lit_chunkce as lc
from benchmarks.measure import MIB, peak_bytes
from lit_chunkce import linear_cross_entropy, token_logprobs
from tests import reference as ref

pytestmark = pytest.mark.gpu


def assert_no_worse_than_twice_plain(found, plain, exact):
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert ref.relative_error(ours, truth) <= 2 * ref.relative_error(theirs, truth) + 1e-6


@pytest.mark.parametrize("backend_name", ["triton", "torch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "options", [{"reduction": "sum"}, {"reduction": "none", "softcap": 5.0, "label_smoothing": 0.1, "z_loss": 0.01}]
)
@pytest.mark.real_gpu
def test_no_worse_than_twice_plain(backend_name, dtype, options):
    hidden, weight, labels = ref.problem(700, 256, 50257, dtype, device="cuda")
    loss = linear_cross_entropy(hidden, weight, labels, backend=backend_name, chunk_size=256, **options)
    found = ref.with_gradients(loss.sum(), hidden, weight)
    plain = ref.with_gradients(ref.plain_loss(hidden, weight, labels, **options).sum(), hidden, weight)
    wide = ref.in_float64(hidden, weight)
    exact = ref.with_gradients(ref.plain_loss(*wide, labels, **options).sum(), *wide)
    assert_no_worse_than_twice_plain(found, plain, exact)


@pytest.mark.real_gpu
def test_stats_and_entropy_gradients():
    hidden, weight, labels = ref.problem(64, 32, 9001, torch.float64, device="cuda")
    z, mask = ref.plain_logits(hidden, weight), labels >= 0
    _, stats = linear_cross_entropy(hidden, weight, labels, backend="triton", return_stats=True, extra_stats=["rank"])
    assert torch.equal(stats.predictions[mask], z.argmax(1)[mask])
    assert torch.equal(stats.rank[mask], ref.plain_rank(z, labels)[mask])
    _, entropy = token_logprobs(hidden, weight, labels, return_entropy=True, backend="triton")
    expected = (ref.plain_entropy(z) * mask).sum()
    assert_close(ref.with_gradients(entropy.sum(), hidden, weight), ref.with_gradients(expected, hidden, weight))


@pytest.mark.real_gpu
def test_float16_with_a_grad_scaler():
    weight = torch.zeros(32768, 8, device="cuda", requires_grad=True)
    hidden, labels = torch.ones(8192, 8, device="cuda"), torch.zeros(8192, dtype=torch.int64, device="cuda")
    with torch.autocast("cuda", torch.float16):
        loss = linear_cross_entropy(hidden, weight, labels, backend="triton")
    torch.amp.GradScaler("cuda", init_scale=65536).scale(loss).backward()
    assert_close(weight.grad[1:], torch.full_like(weight.grad[1:], 2.0), rtol=1e-3, atol=0)


@pytest.mark.real_gpu
def test_scratch_stays_within_a_gibibyte():
    hidden, weight, labels = ref.problem(16_384, 1024, 151_936, torch.bfloat16, ignored=0, device="cuda")
    peak = peak_bytes(lambda: linear_cross_entropy(hidden, weight, labels), "cuda")
    assert peak - 4 * (hidden.numel() + weight.numel()) <= 1024 * MIB + 64 * MIB  # and cuBLAS's first workspace


def test_static_shapes_never_wait():
    hidden, weight, labels = ref.problem(300, 64, 5000, torch.bfloat16, device="cuda")
    expected = linear_cross_entropy(hidden, weight, labels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = linear_cross_entropy(hidden, weight, labels, static_shapes=True)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(loss, expected, rtol=1e-3, atol=0)


@pytest.mark.real_gpu
def test_sampled_gradients():
    hidden, weight, labels = ref.problem(512, 64, 50257, torch.float32, device="cuda")
    losses = (
        linear_cross_entropy(hidden, weight, labels, gradient_tolerance=0.02),
        ref.plain_loss(hidden, weight, labels),
    )
    found, exact = (ref.with_gradients(loss, hidden, weight) for loss in losses)
    assert all(ref.relative_error(ours, truth.double()) < 0.03 for ours, truth in zip(found, exact, strict=True))


def test_tensors_on_another_device(two_gpus):
    hidden, weight, labels = ref.problem(dtype=torch.float32, device="cuda:1")
    assert_close(linear_cross_entropy(hidden, weight, labels, backend="triton"), ref.plain_loss(hidden, weight, labels))


@pytest.mark.parametrize("stairs", [0, 40])  # with stairs, every block of the kernel raises the shift
@pytest.mark.real_gpu
def test_one_chunk_in_bfloat16(stairs):
    hidden, weight, labels = ref.problem(300, 64, 20_001, torch.bfloat16, device="cuda")
    bias = (torch.arange(20_001, device="cuda") // 4096 * stairs).bfloat16()
    wide = ref.in_float64(hidden, weight)
    assert_no_worse_than_twice_plain(
        ref.with_gradients(3 * linear_cross_entropy(hidden, weight, labels, bias=bias), hidden, weight),
        ref.with_gradients(3 * ref.plain_loss(hidden, weight, labels, bias=bias), hidden, weight),
        ref.with_gradients(3 * ref.plain_loss(*wide, labels, bias=bias.double()), *wide),
    )


@pytest.mark.real_gpu
def test_llama_3_8b_at_2048_tokens_peaks_under_1650_mib():
    hidden, weight, labels = ref.problem(2048, 4096, 128_256, torch.bfloat16, ignored=0, device="cuda")
    linear_cross_entropy(hidden[:64], weight, labels[:64])  # cuBLAS takes its workspace
    assert peak_bytes(lambda: linear_cross_entropy(hidden, weight, labels).backward(), "cuda") < 1650 * MIB


@pytest.mark.parametrize("name", ["forward_kl", "reverse_kl", "jsd", "given", "token_loss", "top", "soft"])
def test_the_other_objectives(name):
    hidden, weight, labels = ref.problem(200, 64, 9001, torch.bfloat16, ignored=0, device="cuda")
    teacher, indices = (hidden.detach().flip(0), weight.detach()), torch.randint(9001, (200, 8), device="cuda")
    q = torch.rand(200, 8, device="cuda") / 8

    def plain(hidden, weight):
        z = ref.plain_logits(hidden, weight)
        if name in ("given", "token_loss"):
            return ref.plain_logprobs(z, labels).pow(1 + (name == "token_loss")).abs().mean()
        if name == "top":
            return z.log_softmax(1).gather(1, found_indices).mean()
        if name == "soft":
            return -(z.log_softmax(1).gather(1, indices) * q).sum(1).mean()
        return ref.plain_divergence(z, ref.plain_logits(*(part.to(hidden.dtype) for part in teacher)), name).mean()

    if name == "given":
        loss = lc.chunked_cross_entropy(hidden @ weight.T, labels)
    elif name == "token_loss":
        loss = lc.token_loss(hidden, weight, labels, torch.square, chunk_size=128)
    elif name == "top":
        logprobs, found_indices = lc.top_logprobs(hidden, weight, 8)
        loss = logprobs.mean()
        assert_close(logprobs, ref.plain_logits(hidden, weight).log_softmax(1).topk(8).values, atol=0.1, rtol=0)
    elif name == "soft":
        loss = lc.soft_cross_entropy(hidden, weight, indices, q, chunk_size=128)
    else:
        loss = lc.distillation_loss(hidden, weight, *teacher, labels, divergence=name, chunk_size=128)
    wide = ref.in_float64(hidden, weight)
    found, theirs = (ref.with_gradients(value, hidden, weight)[1:] for value in (loss, plain(hidden, weight)))
    assert_no_worse_than_twice_plain(found, theirs, ref.with_gradients(plain(*wide), *wide)[1:])


@pytest.mark.parametrize("static_shapes", [False, True])
@pytest.mark.real_gpu
def test_reduce_overhead_follows_each_batchs_mask(static_shapes):
    loss = functools.partial(linear_cross_entropy, static_shapes=static_shapes)
    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    for ignored in (0.1, 0.5, 0.9, 0.3):
        torch.compiler.cudagraph_mark_step_begin()
        hidden, weight, labels = ref.problem(128, 64, 5000, torch.bfloat16, ignored, device="cuda")
        assert_close(*(ref.with_gradients(run(hidden, weight, labels), hidden, weight) for run in (compiled, loss)))
