"""The private names behind the monitor and the logger exist. Without one, only its feature is lost."""

import inspect

import pytest
import torch
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop

from lit_chunkce import BackwardMemoryMonitor
from lit_chunkce._compat.compile_events import around_each_compile, without_guarded_hooks
from lit_chunkce._compat.fake_tensors import Fakes, base_of, writes_to_arguments
from lit_chunkce._compat.lightning_logs import withdraw_step_keys
from lit_chunkce._compat.profiler import AllocationProfiler, profiler_is_running
from lit_chunkce.estimate.api import estimate_memory
from tests import toys


def test_the_profiler_gives_allocations_in_order():
    profiler = AllocationProfiler()
    profiler.start()
    assert profiler_is_running()
    address = torch.empty(100, dtype=torch.uint8).data_ptr()
    profiler.stop()
    assert [event[1:] for event in profiler.events()] == [(address, 100), (address, -100)]
    assert not profiler_is_running()


def test_compiles_are_announced():
    seen, free, hooked = [], torch.nn.ReLU(), torch.nn.ReLU()
    hooked.register_forward_hook(lambda *_: None)
    with around_each_compile(lambda _: seen.append("before"), lambda _: seen.append("after")):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert seen == ["before", "after"]
    assert without_guarded_hooks([free, hooked]) == [free]


def test_the_names_of_cuda_snapshots():
    assert callable(torch.cuda.memory._snapshot)
    assert "max_entries" in inspect.getsource(torch.cuda.memory._record_memory_history)
    assert hasattr(torch._C, "_cuda_attach_out_of_memory_observer") == torch.backends.cuda.is_built()


def test_the_names_of_lightning():
    assert list(inspect.signature(_EvaluationLoop._print_results).parameters) == ["results", "stage"]
    assert isinstance(type(toys.trainer())._results, property)


@pytest.mark.parametrize(
    ("owner", "name", "records"), [(torch.autograd, "_prepare_profiler", 0), (torch._dynamo, "callback_handler", 1)]
)
def test_training_goes_on_without_one(monkeypatch, owner, name, records):
    monkeypatch.delattr(owner, name)
    monitor = BackwardMemoryMonitor()
    trainer = toys.trainer(callbacks=[monitor])
    with pytest.warns(UserWarning, match=f"{name}, a private name"):
        trainer.fit(toys.Subclassed(), toys.loader([toys.make_batch()]))
    assert (trainer.global_step, len(monitor.history)) == (1, records)


def test_training_goes_on_without_lightnings_results():
    with pytest.warns(UserWarning, match="_results, a private name"):
        withdraw_step_keys(object(), ["train/loss"])


def test_a_quickly_made_fake_is_what_the_constructor_makes():
    fakes = Fakes()
    meta = torch.empty(2, 3, dtype=torch.bfloat16, device="meta").t()
    ours, theirs = fakes.wrap(meta), fakes.tensor_type(fakes.mode, meta, torch.device("cpu"))
    assert (type(ours), vars(ours), repr(ours), ours.stride()) == (type(theirs), vars(theirs), repr(theirs), (1, 3))
    assert (ours @ theirs.t()).shape == (3, 3)
    assert base_of(ours.t()) is ours
    assert [writes_to_arguments(op) for op in (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)] == [False, True]


def test_only_estimating_needs_fake_tensors(monkeypatch):
    monkeypatch.delattr(torch._subclasses.fake_tensor, "FakeTensorMode")
    with pytest.raises(RuntimeError, match=r"Estimating memory needs .*FakeTensorMode"):
        estimate_memory(toys.Plain(), seq_len=8)
