"""Run by ``python -m benchmarks.gpu_check``. They import nothing beyond torch, triton, lightning and pytest."""

import lightning
import pytest
import torch
from torch.testing import assert_close

from benchmarks.measure import MIB, peak_bytes
from lit_chunkce import GPT, BackwardMemoryMonitor, ChunkedLMModule, linear_cross_entropy, token_logprobs
from tests import reference as ref

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend_name", ["triton", "torch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "options", [{"reduction": "sum"}, {"reduction": "none", "softcap": 5.0, "label_smoothing": 0.1, "z_loss": 0.01}]
)
def test_no_worse_than_twice_plain(backend_name, dtype, options):
    hidden, weight, labels = ref.problem(700, 256, 50257, dtype, device="cuda")
    loss = linear_cross_entropy(hidden, weight, labels, backend=backend_name, chunk_size=256, **options)
    found = ref.with_gradients(loss.sum(), hidden, weight)
    plain = ref.with_gradients(ref.plain_loss(hidden, weight, labels, **options).sum(), hidden, weight)
    wide = ref.in_float64(hidden, weight)
    exact = ref.with_gradients(ref.plain_loss(*wide, labels, **options).sum(), *wide)
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert ref.relative_error(ours, truth) <= 2 * ref.relative_error(theirs, truth) + 1e-6


def test_stats_and_entropy_gradients():
    hidden, weight, labels = ref.problem(64, 32, 9001, torch.float64, device="cuda")
    z, mask = ref.plain_logits(hidden, weight), labels >= 0
    _, stats = linear_cross_entropy(hidden, weight, labels, backend="triton", return_stats=True, extra_stats=["rank"])
    assert torch.equal(stats.predictions[mask], z.argmax(1)[mask])
    assert torch.equal(stats.rank[mask], ref.plain_rank(z, labels)[mask])
    _, entropy = token_logprobs(hidden, weight, labels, return_entropy=True, backend="triton")
    expected = (ref.plain_entropy(z) * mask).sum()
    assert_close(ref.with_gradients(entropy.sum(), hidden, weight), ref.with_gradients(expected, hidden, weight))


@pytest.mark.parametrize("chunk_size", [None, 16_800])
def test_more_than_two_to_the_31_logits(chunk_size):
    hidden, weight, labels = ref.problem(16_800, 64, 128_256, torch.bfloat16, ignored=0, device="cuda")
    loss, stats = linear_cross_entropy(
        hidden, weight, labels, reduction="sum", chunk_size=chunk_size, return_stats=True
    )
    found = torch.autograd.grad(loss, hidden)[0][-8:]
    last, wide = ref.in_float64(hidden[-8:], weight)
    nll = ref.plain_loss(last, wide, labels[-8:], reduction="none")
    assert ref.relative_error(stats.nll[-8:], nll.detach()) < 0.01
    assert ref.relative_error(found, torch.autograd.grad(nll.sum(), last)[0]) < 0.02


def test_float16_with_a_grad_scaler():
    weight = torch.zeros(32768, 8, device="cuda", requires_grad=True)
    hidden, labels = torch.ones(8192, 8, device="cuda"), torch.zeros(8192, dtype=torch.int64, device="cuda")
    with torch.autocast("cuda", torch.float16):
        loss = linear_cross_entropy(hidden, weight, labels, backend="triton")
    torch.amp.GradScaler("cuda", init_scale=65536).scale(loss).backward()
    assert_close(weight.grad[1:], torch.full_like(weight.grad[1:], 2.0), rtol=1e-3, atol=0)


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


def test_sampled_gradients():
    hidden, weight, labels = ref.problem(512, 64, 50257, torch.float32, device="cuda")
    losses = (
        linear_cross_entropy(hidden, weight, labels, gradient_tolerance=0.02),
        ref.plain_loss(hidden, weight, labels),
    )
    found, exact = (ref.with_gradients(loss, hidden, weight) for loss in losses)
    assert all(ref.relative_error(ours, truth.double()) < 0.03 for ours, truth in zip(found, exact, strict=True))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device():
    hidden, weight, labels = ref.problem(dtype=torch.float32, device="cuda:1")
    assert_close(linear_cross_entropy(hidden, weight, labels, backend="triton"), ref.plain_loss(hidden, weight, labels))


def test_the_monitor_agrees_with_the_allocator():
    seen = {}

    class Module(ChunkedLMModule):
        def backward(self, loss):
            start = torch.cuda.memory_allocated()
            torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
            loss.backward()
            seen.update(peak=torch.cuda.max_memory_allocated() / MIB, start=start / MIB)

    monitor = BackwardMemoryMonitor(every_n_steps=1)
    trainer = lightning.Trainer(
        accelerator="cuda", devices=1, max_steps=2, logger=False, enable_checkpointing=False, callbacks=[monitor]
    )
    trainer.fit(Module(GPT(512)), torch.utils.data.DataLoader(torch.randint(512, (4, 64)), batch_size=2))
    record = monitor.history[-1]
    assert record["backward_peak_mib"] == pytest.approx(seen["peak"], abs=0.1)
    assert record["backward_spike_mib"] == pytest.approx(seen["peak"] - seen["start"], abs=0.1)
    assert record["reserved_peak_mib"] >= record["backward_peak_mib"] >= 512
    monitor.save_snapshot("snapshot.pickle")
