"""``train/mfu`` against PyTorch's FLOP counter on the plain model, and attention's pairs counted one by one."""

import copy
import time

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.utilities import throughput
from torch.utils.flop_counter import FlopCounterMode

import lit_chunkce as lc
from tests.backbone.models import ROWS, VOCAB, LitGPT, logits_of, packed, tiny
from tests.packing.test_shared_prefixes import Own
from tests.toys import loader, trainer

LENGTHS = [length for row in ROWS for length in row]


@pytest.fixture
def counted(monkeypatch):
    """The FLOPs behind the logged MFU, on a clock by which each step takes two seconds."""

    def run(module, batch, callback=None, **options):
        now = [0.0]
        monkeypatch.setattr(time, "perf_counter", lambda: now[0])
        clock = lightning.pytorch.callbacks.LambdaCallback(on_before_backward=lambda *_: now.__setitem__(0, now[0] + 2))
        fitted = trainer(callbacks=[callback or lc.ProgressLogger(peak_flops=1e6), clock], **options)
        fitted.fit(module, loader([batch] * 4))
        return 2e6 * float(fitted.callback_metrics.get("train/mfu", torch.nan))

    return run


def matmuls(model, tokens):
    """The counter has no formula for the CPU's attention."""
    with FlopCounterMode(display=False) as counter:
        logits_of(copy.deepcopy(model), torch.ones(1, tokens, dtype=torch.long)).sum().backward()
    counts = counter.get_flop_counts()["Global"]
    return sum(flops for operator, flops in counts.items() if operator in (torch.ops.aten.mm, torch.ops.aten.addmm))


def pairs(lengths, window=99):
    return sum(0 <= query - key < window for n in lengths for query in range(n) for key in range(n))


@pytest.mark.parametrize(
    ("make", "width", "windows"),
    [
        (lambda: lc.GPT(VOCAB, dim=16), 16, [99, 99]),
        (lambda: tiny("mistral"), 16, [4, 4]),
        (lambda: tiny("gemma2"), 16, [4, 99]),
        (lambda: tiny("mixtral", sliding_window=None), 16, [99, 99]),
        (Own, 8, [5]),
    ],
    ids=["gpt", "mistral", "gemma2", "mixtral", "subclass"],
)
def test_attention_counts_by_document_and_recomputation_does_not(counted, make, width, windows):
    model = make()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")
    if isinstance(model, Own):
        module, expected = model.configure_chunked_loss(share_prefixes=False), 6 * 8 * (24 + VOCAB) * sum(LENGTHS)
    else:
        expected, module = matmuls(model, sum(LENGTHS)), lc.ChunkedLMModule(model, chunk_backbone=True)
    expected += sum(12 * width * pairs(LENGTHS, window) for window in windows)
    assert counted(module, packed(), accumulate_grad_batches=2) == pytest.approx(expected, rel=1e-5)


def test_frozen_weights_take_no_gradient(counted):
    model = tiny("llama").requires_grad_(False)
    model.model.layers[1].requires_grad_(True)
    expected = matmuls(model, sum(LENGTHS)) + (4 + 12) * 16 * pairs(LENGTHS)
    assert counted(lc.ChunkedLMModule(model), packed()) == pytest.approx(expected, rel=0.02)


def test_a_shared_start_counts_once_and_a_pass_without_gradients_has_no_backward(counted):
    class Preference(lc.ChunkedLMModule):
        def training_step(self, batch):
            with torch.no_grad():
                before = self.token_logprobs(batch)
            return (self.token_logprobs(batch) - before).sum()

    ids = torch.tensor([[5, 6, 7, 8, 9, 10], [5, 6, 7, 8, 11, 12]])
    forward = 8 * 2 * 12 * 16**2 + 10 * 2 * 16 * VOCAB + 4 * 16 * (pairs([6]) + 5 + 6)
    module = Preference(lc.GPT(VOCAB, dim=16, layers=1), share_prefixes=True)
    assert counted(module, {"input_ids": ids}) == pytest.approx(4 * forward)


class Unrelated(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = LitGPT()

    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[1].flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_any_module_lightnings_peak_and_the_modules_own_count(counted, monkeypatch):
    module, batch = Unrelated(), list(torch.randint(VOCAB, (2, 3, 10)))
    assert counted(module, batch, lc.ProgressLogger()) == pytest.approx(torch.nan, nan_ok=True)
    monkeypatch.setattr(throughput, "get_available_flops", lambda device, dtype: {torch.float32: 1e6}[dtype])
    expected = matmuls(module.model, 30) + 2 * 12 * 8 * pairs([10] * 3)
    assert counted(module, batch, lc.ProgressLogger()) == pytest.approx(expected)
    module.flops_per_batch = 123
    assert counted(module, batch) == pytest.approx(123)


def test_a_model_that_cannot_be_counted_trains_on(counted):
    module = Unrelated()
    module.model.forward = lambda ids, own=module.model.forward: own(ids % (int(ids.max()) + 1))
    with pytest.warns(UserWarning, match="flops_per_batch"):
        assert counted(module, list(torch.randint(VOCAB, (2, 3, 10)))) == pytest.approx(torch.nan, nan_ok=True)
