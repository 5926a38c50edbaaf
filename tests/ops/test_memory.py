"""The budget, measured by the profiler, which also sees the temporaries inside torch's kernels."""

import pytest
import torch

from benchmarks.measure import MIB, peak_bytes
from lit_chunkce import (
    LossOptions,
    chunked_cross_entropy,
    distillation_loss,
    linear_cross_entropy,
    soft_cross_entropy,
    token_logprobs,
    token_loss,
    top_logprobs,
)
from lit_chunkce.ops.request import Head, Request, Targets
from lit_chunkce.ops.score import score
from tests import reference as ref

WIDTH, VOCAB, BUDGET = 32, 3001, 2 * MIB
PER_TOKEN = 320  # bytes: the few numbers kept for each token


def distil(kind):
    return lambda h, w, y, **k: distillation_loss(
        h, w, h.detach(), w.detach(), y, divergence=kind, hard_label_weight=0.5, **k
    )


def with_adapter(hidden, weight, labels, **options):
    low, high = (torch.zeros(len(tensor), 2, requires_grad=True) for tensor in (hidden, weight))
    head = Head(hidden, weight, adapter_hidden=low, adapter_weight=high)
    return score(head, Targets(labels), Request("loss", LossOptions(**options))).value


LOSSES = {
    "mean": linear_cross_entropy,
    "none": lambda *a, **k: linear_cross_entropy(*a, reduction="none", **k).sum(),
    "options": lambda *a, **k: linear_cross_entropy(
        *a, softcap=5.0, label_smoothing=0.1, return_stats=True, extra_stats=("rank", "entropy"), **k
    )[0],
    "entropy": lambda *a, **k: sum(token_logprobs(*a, return_entropy=True, softcap=5.0, **k)).sum(),
    "jsd": distil("jsd"),
    "forward_kl": distil("forward_kl"),
    "kept_kl": lambda h, w, y, **k: distillation_loss(h, w, h.detach(), w.detach(), y, return_stats=True, **k)[0],
    "token_loss": lambda *a, **k: token_loss(*a, torch.mul, with_entropy=True, **k),
    "top": lambda h, w, y, **k: top_logprobs(h, w, 4, **k)[0].sum(),
    "soft": lambda h, w, y, **k: soft_cross_entropy(h, w, y[:, None].expand(-1, 4), torch.ones(len(y), 4), **k),
    "adapter": with_adapter,
    "sampled": lambda *a, **k: linear_cross_entropy(*a, gradient_tolerance=0.3, **k),
}


def scratch_of(name, dtype, trained, vocab, budget):
    hidden, weight, labels = ref.problem(400, WIDTH, vocab, dtype, ignored=0.1)
    weight.requires_grad_(trained)
    peak = peak_bytes(lambda: LOSSES[name](hidden, weight, labels, memory_budget=budget).backward())
    gradients = (hidden.numel() + weight.numel() * trained) * (4 if dtype == torch.float32 else 6)
    return peak - gradients - PER_TOKEN * 400


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trained", [True, False])
def test_the_budget_is_kept(name, dtype, trained, cpu_kind):
    assert scratch_of(name, dtype, trained, VOCAB, BUDGET) <= BUDGET


@pytest.mark.parametrize("name", ["mean", "soft", "adapter", "sampled"])
def test_the_budget_is_kept_with_this_cpus_own_bfloat16_matmuls(name):
    assert scratch_of(name, torch.bfloat16, True, 10 * VOCAB, 10 * BUDGET) <= 10 * BUDGET


def test_scratch_is_the_same_at_ten_times_the_tokens_even_for_a_slice():
    def scratch(tokens):
        hidden, weight, labels = ref.problem((2, tokens // 2 + 1), 256, 128, torch.float32, ignored=0)
        with torch.no_grad():
            return peak_bytes(lambda: linear_cross_entropy(hidden[:, :-1], weight, labels[:, 1:]))

    assert scratch(5120) - scratch(512) <= PER_TOKEN * 5120


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_allocates_neither_logits_nor_gradients(mode):
    hidden, weight, labels = ref.problem(64, 128, 40_000, torch.float32, ignored=0)
    with mode():
        assert (
            peak_bytes(lambda: linear_cross_entropy(hidden, weight, labels)) < 64 * 40_000 * 4 / 4
        )  # a quarter of the logits


def test_given_logits_are_not_copied():
    logits, targets = torch.randn(2, 513, VOCAB, requires_grad=True), torch.randint(VOCAB, (2, 512))
    assert peak_bytes(lambda: chunked_cross_entropy(logits[:, :-1], targets)) < logits.numel() * 4 / 3
