import csv
import gc
import pickle
import sys

import lightning
import pytest
import torch
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch.profilers import PyTorchProfiler

from lit_chunkce import BackwardMemoryMonitor, ChunkedLMHook, ProgressLogger
from lit_chunkce.memory import recorder
from lit_chunkce.memory.probes import AllocatorProbe
from tests import toys
from tests.toys import loader, make_batch, trainer

MIB = 2**20


def hold(mib):
    return torch.ones(int(mib * MIB), dtype=torch.uint8)


class Planted(lightning.LightningModule):
    """A batch says how many MiB to allocate, briefly, in forward and in backward."""

    def __init__(self, manual=False):
        super().__init__()
        self.weight, self.automatic_optimization = torch.nn.Parameter(torch.ones(8 * MIB // 4)), not manual

    def training_step(self, batch):
        hold(batch[0].item())
        loss = self.weight[0] * 1
        loss.register_hook(lambda _: hold(batch[1].item()).sum(dtype=torch.uint8) * 0.0 + 1)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()

    def validation_step(self, batch):
        hold(batch[0].item())

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def planted(*sizes):
    return loader([torch.tensor(size) for size in sizes])


@pytest.mark.parametrize("manual", [False, True])
def test_planted_allocations(manual):
    monitor = BackwardMemoryMonitor(history_size=2)
    fitted = trainer(callbacks=[monitor], log_every_n_steps=1)
    fitted.fit(Planted(manual), planted(*[(20, 50)] * 3))
    logged = {key.removeprefix("memory/"): value.item() for key, value in fitted.callback_metrics.items()}
    baseline, stale = logged["baseline_mib"], 0 if manual else 8  # the Trainer drops the last gradient after forward
    assert baseline >= 8 + stale
    assert logged["forward_peak_mib"] - baseline == pytest.approx(20, abs=0.1)
    assert logged["backward_spike_mib"] == pytest.approx(50, abs=0.1)
    assert logged["backward_peak_mib"] - baseline == pytest.approx(50 - stale, abs=0.1)
    assert logged["optimizer_peak_mib"] - baseline == pytest.approx(8 - stale, abs=0.1)
    assert [record["step"] for record in monitor.history] == [1, 2]


def test_accumulation_gives_the_worst_and_unlogged_steps_are_skipped(tmp_path):
    monitor = BackwardMemoryMonitor(plot_path=tmp_path / "plots" / "memory.png")
    sizes = [(0, 30), (0, 20), (0, 99), (0, 99), (0, 20), (0, 40)]
    trainer(callbacks=[monitor], accumulate_grad_batches=2, log_every_n_steps=3).fit(Planted(), planted(*sizes))
    assert [(record["step"], round(record["backward_spike_mib"])) for record in monitor.history] == [(0, 30), (2, 40)]
    assert (tmp_path / "plots" / "memory.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("phase", "sizes"), [("Forward", (128, 10)), ("Backward", (0, 128))])
def test_an_unusual_spike_is_flagged(phase, sizes):
    with pytest.warns(UserWarning, match=rf"{phase} memory spike of 128 MiB at step 3.*\[\(2,\)\]"):
        trainer(callbacks=[BackwardMemoryMonitor(1)]).fit(Planted(), planted(*[(0, 10)] * 3, sizes))


@pytest.mark.parametrize(("phase", "sizes"), [("forward", (2**40, 0)), ("backward", (0, 2**40))])
def test_out_of_memory_names_the_phase(phase, sizes):
    with pytest.raises(RuntimeError, match="allocate memory") as caught:
        trainer(callbacks=[BackwardMemoryMonitor()]).fit(Planted(), planted(sizes))
    assert f"in the {phase} phase of step 0" in caught.value.__notes__[0]
    assert not torch.autograd._profiler_enabled()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_lightnings_profiler_keeps_its_events(tmp_path):
    profiler, monitor = PyTorchProfiler(dirpath=tmp_path, filename="profile", row_limit=-1), BackwardMemoryMonitor(1)
    trainer(callbacks=[monitor], profiler=profiler).fit(Planted(), planted(*[(0, 100)] * 6))
    assert "aten::ones" in (tmp_path / "fit-profile.txt").read_text()
    assert max(record["backward_spike_mib"] for record in monitor.history) == pytest.approx(100, abs=20)


def test_under_fabric(tmp_path):
    monitor, logger, batch = BackwardMemoryMonitor(), CSVLogger(tmp_path), make_batch()
    fabric, model = lightning.Fabric(accelerator="cpu", callbacks=[monitor], loggers=logger), toys.Plain()
    model.mix.register_forward_hook(lambda *_: hold(20).data_ptr() and None)
    ChunkedLMHook().attach(fabric)
    model, optimizer = fabric.setup(model, toys.sgd(model.parameters()))
    for _ in range(2):
        for size in (50, 10):  # two micro-batches
            loss = model(batch["input_ids"], labels=batch["labels"]).loss
            loss.register_hook(lambda _, size=size: hold(size).data_ptr() and None)
            fabric.backward(loss)
        optimizer.step()
    assert len(monitor.history) == 2
    record = monitor.history[-1]
    assert (record["step"], round(record["backward_spike_mib"])) == (1, 50)
    assert record["forward_peak_mib"] - record["baseline_mib"] == pytest.approx(20, abs=0.2)
    assert record["optimizer_peak_mib"] > 0
    assert not torch.autograd._profiler_enabled()
    logger.save()
    rows = csv.DictReader((tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines())
    spikes = {row["step"]: round(float(spike)) for row in rows if (spike := row["memory/backward_spike_mib"])}
    assert spikes == {"0": 50, "1": 50}


def test_the_allocator_branch_keeps_the_true_peak_of_unrecorded_steps(monkeypatch):
    class Allocator:
        peak = 100

        def memory_stats(self, device):
            sizes = {
                "allocated_bytes.all.peak": self.peak,
                "allocated_bytes.all.current": 100,
                "reserved_bytes.all.peak": 2 * self.peak,
            }
            return {name: size * MIB for name, size in sizes.items()} | {"num_alloc_retries": 3}

        def reset_peak_memory_stats(self, device):
            self.peak = 100

    class Module(Planted):
        def backward(self, loss):
            allocator.peak = (130, 900, 140)[self.global_step]

    allocator, monitor = Allocator(), BackwardMemoryMonitor(3)
    monkeypatch.setattr(torch, "get_device_module", lambda device: allocator)
    monkeypatch.setattr(recorder, "choose_probe", lambda device, _: AllocatorProbe(device))
    trainer(callbacks=[monitor]).fit(Module(), planted(*[(0, 0)] * 3))
    assert [record["backward_spike_mib"] for record in monitor.history] == [30, 40]
    last = monitor.history[-1]
    assert (last["reserved_peak_mib"], last["allocator_retries"], last["run_peak_mib"]) == (280, 3, 900)


def test_validation_and_test_are_watched():
    gc.collect()  # or an earlier test's tensors may go between two steps
    monitor, module = BackwardMemoryMonitor(), Planted()
    runner = trainer(callbacks=[monitor], num_sanity_val_steps=0)
    runner.fit(module, planted((0, 0)), planted((1, 0), (128, 0), (2, 0)))
    baseline = monitor.history[0]["baseline_mib"]
    assert runner.callback_metrics["memory/validation_peak_mib"] == pytest.approx(baseline + 128, abs=0.1)
    assert monitor.peak_mib == pytest.approx(baseline + 128, abs=0.1)
    runner.test(module, planted((64, 0)), verbose=False)
    assert runner.callback_metrics["memory/test_peak_mib"] == pytest.approx(baseline + 64, abs=0.1)
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("manual", [False, True])
def test_an_optimizer_that_takes_no_hooks(manual):
    class Wrapper(torch.optim.Optimizer):  # as DeepSpeed's ZeRO optimizers, it skips Optimizer.__init__
        def __init__(self, parameters):
            self.param_groups, self.defaults, self.state = [{"params": list(parameters)}], {}, {}

        def step(self, closure):
            closure()
            hold(40)

        def zero_grad(self):
            pass

    module, monitor = Planted(manual), BackwardMemoryMonitor()
    module.configure_optimizers = lambda: Wrapper(module.parameters())
    trainer(callbacks=[monitor]).fit(module, planted((0, 0)))
    record = monitor.history[0]
    assert record["optimizer_peak_mib"] - record["baseline_mib"] == pytest.approx(8 + 40, abs=0.1)


def test_freeing_older_tensors_prints_no_warning(capfd):
    module = Planted()
    module.older = [torch.ones(4) for _ in range(1001)] + [hold(16)]  # torch warns of every thousandth
    module.on_before_zero_grad = lambda _: module.older.clear()
    monitor = BackwardMemoryMonitor()
    trainer(callbacks=[monitor]).fit(module, planted((0, 30)))
    assert "unknown size" not in capfd.readouterr().err
    record = monitor.history[0]
    assert record["backward_peak_mib"] - record["baseline_mib"] == pytest.approx(30 - 16, abs=0.1)


def test_it_pickles_after_a_run_without_the_model():
    monitor, progress = BackwardMemoryMonitor(), ProgressLogger()
    trainer(callbacks=[monitor, progress]).fit(Planted(), planted((0, 1)))
    assert b"Planted" not in pickle.dumps([monitor, progress])
    assert pickle.loads(pickle.dumps(monitor)).history == monitor.history


def test_refusals(monkeypatch):
    for arguments in ({"every_n_steps": 0}, {"history_size": 0}, {"spike_factor": 0}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            BackwardMemoryMonitor(**arguments)
    with pytest.raises(ValueError, match="nothing to plot"):
        BackwardMemoryMonitor().plot("memory.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        BackwardMemoryMonitor(plot_path="memory.png")


@pytest.mark.parametrize("installed", [True, False])
def test_auto_plot_draws_a_whole_picture_if_it_can(tmp_path, monkeypatch, installed):
    from matplotlib.image import imread

    if not installed:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    gc.collect()  # or an earlier test's tensors may go between two steps
    monitor = BackwardMemoryMonitor(1, auto_plot=True)
    trainer(callbacks=[monitor], default_root_dir=tmp_path).fit(Planted(), planted((0, 5), (0, 9), (0, 1), (0, 2)))
    assert ["timeline" in record for record in monitor.history] == [False, True, False, True]  # highest, and last
    assert monitor.plotted == (tmp_path / "memory.png" if installed else None)
    if installed:
        pixels = imread(monitor.plotted)
        assert (pixels[:, [0, -1]] == 1).all()  # nothing runs over an edge
        assert (pixels[[0, -1]] == 1).all()
