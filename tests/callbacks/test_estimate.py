"""``estimate_memory`` against real steps. benchmarks/estimates.py has the whole sweep."""

import copy
import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning
import pytest
import torch
from lightning.fabric.utilities.throughput import measure_flops
from torch import nn

import lit_chunkce as lc
from benchmarks.estimates import FEATURES, MODELS, compare
from benchmarks.measure import peak_bytes
from lit_chunkce.estimate.api import estimate_memory
from lit_chunkce.memory.step import PARTS
from tests import toys

MIB = 2**20
NAMES = list(MODELS)


@pytest.mark.parametrize(("name", "feature"), [(NAMES[i % len(NAMES)], feature) for i, feature in enumerate(FEATURES)])
def test_within_a_tenth_of_the_measured_peak(name, feature):
    estimated, measured = compare(name, 640, **FEATURES[feature])
    assert estimated == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("length", [256, 640])  # one chunk, and two
def test_bfloat16_is_within_a_tenth_on_either_kind_of_cpu(length, cpu_kind):
    estimated, measured = compare("GPT", length, precision="bf16-mixed")
    assert estimated == pytest.approx(measured, rel=0.1)


def on_meta(**sizes):
    with torch.device("meta"):
        return lc.GPT(**sizes)


def test_nothing_is_allocated_and_nothing_changes():
    module = lc.ChunkedLMModule(lc.GPT(32768, 128, 1)).eval()  # 17 MiB of weights
    before, state, found = copy.deepcopy(module.state_dict()), torch.get_rng_state(), []
    used = peak_bytes(
        lambda: found.append(estimate_memory(module, seq_len=16384, chunk_head=False, chunk_backbone=True))
    )
    assert used < 4 * MIB
    assert found[0].peak_mib > 3 * 2048  # three arrays of logits
    torch.testing.assert_close(module.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state)
    assert not module.training
    assert all(parameter.grad is None for parameter in module.parameters())
    with pytest.raises(ValueError, match="not chunked"):
        lc.backbone_info(module)


def test_the_parts_and_the_precision():
    model = on_meta(vocab_size=1024, dim=512, layers=4)
    size = sum(parameter.numel() for parameter in model.parameters()) / MIB
    for precision, itemsize in (("32-true", 4), ("bf16-mixed", 4), ("bf16-true", 2), (64, 8)):
        estimate = estimate_memory(model, seq_len=8, precision=precision)
        parts = [getattr(estimate, name) for name in PARTS]
        state = 3 if precision == "bf16-true" else 2  # two moments, and a compensation for bfloat16
        # On CUDA, AdamW takes the square roots of all its second moments at once.
        assert parts == pytest.approx([itemsize * size * share for share in (1, 1, state, 0, 1)], abs=0.2)
        assert (estimate.peak_phase, estimate.peak_mib) == ("optimizer", pytest.approx(sum(parts)))
    assert "estimated" in str(estimate)
    assert "fragmentation" in str(estimate)
    with_sgd = estimate_memory(lc.ChunkedLMModule(model, optimizer=toys.sgd), seq_len=8)
    assert with_sgd.optimizer_state_mib == 0


def test_a_model_is_taken_as_it_is():
    model = on_meta()
    plain, chunked = (estimate_memory(model, seq_len=8192, device="cpu", chunk_head=on) for on in (False, True))
    assert estimate_memory(model, seq_len=8192, device="cpu") == plain
    assert estimate_memory(lc.chunk_head(model), seq_len=8192, device="cpu") == chunked
    assert estimate_memory(model, seq_len=8192, device="cpu", chunk_head=False) == plain
    assert (plain.peak_phase, chunked.peak_module) == ("backward", "lm_head")
    twice = estimate_memory(model, seq_len=4096, batch_size=2, device="cpu", chunk_head=False)
    assert twice.peak_mib == pytest.approx(plain.peak_mib, rel=0.01)


def test_offloading_moves_each_blocks_input_to_the_host():
    model, options = on_meta(vocab_size=512, dim=256, layers=16), {"seq_len": 65536, "chunk_head": True}
    kept, moved = (estimate_memory(model, chunk_backbone={"offload": on}, **options) for on in (False, True))
    assert (kept.host_mib, moved.host_mib) == (0, 16 * 64)
    assert kept.peak_mib - moved.peak_mib == pytest.approx(15 * 64, rel=0.1)


def test_cuda_attention_is_linear_where_the_cpus_dropout_is_not():
    model = toys.tiny_llama(attention_dropout=0.1)
    cpu, cuda = ([estimate_memory(model, seq_len=n, device=d).peak_mib for n in (4096, 8192)] for d in ("cpu", "cuda"))
    assert (cpu[1] / cpu[0], cuda[1] / cuda[0]) == pytest.approx((4, 2), rel=0.05)


def test_data_parallelism():
    model = on_meta(vocab_size=1024, dim=512, layers=8)
    alone, ddp, fsdp = (
        estimate_memory(model, seq_len=8, data_parallel=n, sharded=s) for n, s in ((1, False), (4, False), (4, True))
    )
    assert ddp.peak_mib - alone.peak_mib == pytest.approx(alone.gradients_mib, rel=0.01)
    assert fsdp.optimizer_state_mib == pytest.approx(alone.optimizer_state_mib / 4)
    assert alone.peak_mib / 4 < fsdp.peak_mib < alone.peak_mib / 3


class Foreign(lightning.LightningModule):
    """Knows nothing of this package, takes pairs, and asks its Trainer things."""

    def __init__(self, manual):
        super().__init__()
        self.net, self.automatic_optimization = lc.GPT(2048, 32, 1, 1), not manual

    def training_step(self, batch):
        inputs, targets = batch
        loss = nn.functional.cross_entropy(self.net(inputs).flatten(0, 1), targets.flatten())
        self.log("loss", loss)
        if self.automatic_optimization:
            return {"loss": loss}
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, self.trainer.estimated_stepping_batches)]


@pytest.mark.parametrize("manual", [False, True])
def test_any_lightning_module(manual):
    module, monitor, ids = Foreign(manual), lc.BackwardMemoryMonitor(1), torch.ones(2, 256, dtype=torch.long)
    estimate = estimate_memory(module, seq_len=256, batch_size=2, device="cpu")
    gc.collect()  # or an earlier test's tensors may go between two steps
    toys.trainer(callbacks=[monitor]).fit(module, toys.loader([(ids, ids)] * 2))
    first, second = monitor.history
    unrelated = first["baseline_mib"] - first["parameters_mib"]
    assert estimate.peak_mib == pytest.approx(second["peak_mib"] - unrelated, rel=0.02)
    assert estimate.optimizer_state_mib == pytest.approx(second["optimizer_state_mib"])

    def make_batch(rows, length):
        return [torch.zeros(rows, length, dtype=torch.long)] * 2

    given = estimate_memory(module, seq_len=256, batch_size=2, device="cpu", make_batch=make_batch)
    assert given.peak_mib == pytest.approx(estimate.peak_mib, rel=0.01)


def test_a_subclass_with_hidden_states():
    module = toys.Subclassed()
    plain, chunked = (estimate_memory(module, seq_len=2**16, device="cpu", chunk_head=on) for on in (False, None))
    assert plain.peak_mib - chunked.peak_mib > 2**16 * 37 * 4 / MIB


@pytest.mark.parametrize("read", [lambda x: x[x > 0], lambda x: x.sum().item(), lambda x: bool((x > 0).any())])
def test_a_model_that_needs_values_is_refused(read):
    class Reads(nn.Linear):
        def forward(self, x):
            read(x)
            return super().forward(x)

    model = toys.Plain()
    model.mix = Reads(8, 8)
    with pytest.raises(
        lc.UnsupportedModelError, match=r"Plain cannot run on fake tensors.* In mix: .*needs the values"
    ):
        estimate_memory(model, seq_len=16)


def test_integers_written_from_weights_are_not_read_as_real():
    class Counts(toys.Plain):
        def hidden(self, idx):
            hidden, counts = super().hidden(idx), torch.zeros(1, dtype=torch.long)
            counts[:1] += hidden.argmax()
            return hidden.repeat(1, 1, 1 + int(counts))

    with pytest.raises(lc.UnsupportedModelError, match="needs the values"):
        estimate_memory(Counts(), seq_len=16)


@pytest.mark.parametrize(
    "options",
    [{"seq_len": 0}, {"batch_size": 0}, {"device": "mps"}, {"precision": "fp8"}, {"data_parallel": 0},
     {"documents": 0}, {"accumulate_grad_batches": 0}, {"chunk_head": True}],
)  # fmt: skip
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        estimate_memory(Foreign(False), **{"seq_len": 8} | options)


def test_estimates_in_a_pools_threads_leave_training_there_unchanged():
    """The estimate that starts first also ends first, so one that puts back what it found would leave it changed."""
    module = lc.ChunkedLMModule(lc.GPT(50, 16, 1, 1), chunk_backbone={"chunk_size": 4})
    batch, (first_runs, second_runs) = torch.randint(50, (2, 16)), (threading.Event(), threading.Event())

    def step():
        return toys.gradients(module, module.chunked_loss(batch).loss)

    def estimate(length, runs, wait):
        def make_batch(*shape):
            runs.set()
            wait()
            return torch.ones(shape, dtype=torch.long)

        return estimate_memory(lc.GPT(50, 16, 1, 1), seq_len=length, device="cuda", make_batch=make_batch)

    expected, filters = step(), list(warnings.filters)
    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(1) as other:
        short = pool.submit(estimate, 64, first_runs, lambda: second_runs.wait(1))  # it need not be let in
        assert first_runs.wait(60)
        long = other.submit(estimate, 128, second_runs, short.result)
        assert short.result().peak_mib < long.result().peak_mib
        torch.testing.assert_close(pool.submit(step).result(), expected, rtol=0, atol=0)
    assert warnings.filters == filters


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="Module, got str"):
        estimate_memory("gpt2", seq_len=8)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_lightning_counts_the_heads_flops(device):
    with torch.device(device):
        model, ids = lc.GPT(4096, 16, 1, 1), torch.ones(1, 65, dtype=torch.long)
    plain = measure_flops(model, lambda: model(ids), lambda logits: toys.causal_loss(logits, ids))
    module = lc.ChunkedLMModule(model)
    assert measure_flops(module, lambda: module.training_step(ids), lambda loss: loss) == pytest.approx(plain, rel=0.02)
