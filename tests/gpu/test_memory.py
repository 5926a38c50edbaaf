"""The monitor and ``estimate_memory`` against the CUDA allocator."""

import importlib.util
import itertools
import pickle

import pytest
import torch

from benchmarks.estimates import FEATURES, compare
from lit_chunkce import GPT, BackwardMemoryMonitor, ChunkedLMModule
from tests.standin_cuda import machine
from tests.toys import loader, trainer

pytestmark = pytest.mark.gpu
MIB = 2**20


def fit(module, monitor):
    trainer(accelerator="cuda", devices=1, callbacks=[monitor]).fit(module, loader([torch.randint(512, (2, 64))] * 2))


def live_blocks(path):
    segments = pickle.loads(path.read_bytes())["segments"]
    return [
        block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "active_allocated"
    ]


def test_the_monitor_agrees_with_the_allocator(tmp_path):
    def spike(gradient):
        starts.append(torch.cuda.memory_allocated() / MIB)
        torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")

    starts, model, monitor = [], GPT(512), BackwardMemoryMonitor(every_n_steps=1)
    model.blocks[0].up.register_forward_hook(
        lambda _, inputs, output: output.grad_fn.register_hook(lambda *g: spike(g)) and None
    )
    fit(ChunkedLMModule(model), monitor)
    record = monitor.history[-1]
    assert record["backward_peak_mib"] == pytest.approx(starts[-1] + 512, abs=0.1)
    assert record["reserved_peak_mib"] >= record["backward_peak_mib"]
    assert record["peak_module"] == "model.blocks.0.up"
    held = torch.empty(6 * MIB, dtype=torch.uint8, device="cuda")
    monitor.save_snapshot(tmp_path / "snapshot.pickle")
    assert any(held.nbytes <= size <= 7 * MIB for size in live_blocks(tmp_path / "snapshot.pickle"))


def test_the_out_of_memory_snapshot_holds_the_failed_steps_tensors(tmp_path):
    def too_much(module, inputs):
        # The first tensor has no name, so it is freed as soon as the error is raised.
        torch.cat([torch.empty(100 * MIB, dtype=torch.uint8, device="cuda"), torch.empty(2**45, device="cuda")])

    model = GPT(512)
    model.blocks[1].up.register_forward_pre_hook(too_much)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        fit(ChunkedLMModule(model), BackwardMemoryMonitor(snapshot_dir=tmp_path))
    torch.cuda.memory._record_memory_history(None)
    assert "in model.blocks.1" in caught.value.__notes__[0]
    assert str(tmp_path / "out_of_memory_rank0.pickle") in caught.value.__notes__[0]
    assert 100 * MIB in live_blocks(tmp_path / "out_of_memory_rank0.pickle")


@pytest.mark.standin
@pytest.mark.parametrize("asked", [True, False])
def test_an_allocator_without_history_is_a_warning(monkeypatch, recwarn, tmp_path, asked):
    monkeypatch.setattr(machine, "allocator_backend", "cudaMallocAsync")
    model = GPT(512)
    model.blocks[0].register_forward_pre_hook(lambda *_: torch.empty(2**45, device="cuda"))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        fit(ChunkedLMModule(model), BackwardMemoryMonitor(snapshot_dir=tmp_path if asked else None))
    assert any("cudaMallocAsync keeps no history" in str(warning.message) for warning in recwarn) == asked
    assert "cudaMallocAsync keeps no history" in caught.value.__notes__[0]


@pytest.mark.standin
def test_a_snapshot_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(machine, "device_count", 0)
    with pytest.raises(RuntimeError, match="needs CUDA"):
        BackwardMemoryMonitor().save_snapshot("snapshot.pickle")


@pytest.mark.parametrize(
    ("feature", "name"),
    list(zip([name for name in FEATURES if name != "LoRA"], itertools.cycle(["GPT", "Llama", "GPT-2"]))),
)
@pytest.mark.real_gpu
def test_the_estimate_is_within_a_tenth(name, feature):
    if name != "GPT" and not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    compare(name, 64, "cuda", **FEATURES[feature])  # cuBLAS makes its workspaces at their first use
    estimated, measured = compare(name, 4096, "cuda", **FEATURES[feature])
    assert estimated == pytest.approx(measured, rel=0.1)
