"""The monitor names the module at the peak, and splits the peak into parts."""

import copy
import pickle

import lightning
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

from lit_chunkce import GPT, BackwardMemoryMonitor, ChunkedLMHook, ChunkedLMModule
from lit_chunkce.memory.probes import ProfilerProbe
from lit_chunkce.memory.step import PARTS
from tests import toys
from tests.toys import loader, trainer

MIB = 2**20


class Allocate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward_mib = backward
        torch.empty(forward * MIB, dtype=torch.uint8)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        torch.empty(ctx.backward_mib * MIB, dtype=torch.uint8)
        return gradient, None, None


class Hog(nn.Module):
    sizes = (0, 0)

    def forward(self, x):
        return x.sin() if self.sizes == (0, 0) else Allocate.apply(x, *self.sizes).sin()


class OwnCall(nn.Linear):
    def __call__(self, x):
        return super().__call__(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.hog, self.after = nn.Linear(4, 4), Hog(), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.after(self.hog(x=self.before(x)))


class Net(lightning.LightningModule):
    """``plan`` gives the middle block's (forward, backward) MiB for each step."""

    def __init__(self, plan, reentrant=None):
        super().__init__()
        self.blocks, self.plan, self.reentrant = nn.Sequential(Block(), Block(), Block()), plan, reentrant

    def forward(self, x):
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x.requires_grad_(), use_reentrant=self.reentrant)
        return x.sum()

    def on_train_batch_start(self, batch, index):
        self.blocks[1].hog.sizes = self.plan[index]

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(module, *callbacks, **options):
    monitor = BackwardMemoryMonitor(1)
    trainer(callbacks=[monitor, *callbacks], **options).fit(module, loader([torch.ones(2, 4)] * len(module.plan)))
    return monitor.history


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("phase", "sizes"), [("forward", (30, 0)), ("backward", (0, 30))])
def test_the_innermost_module(monkeypatch, reentrant, phase, sizes):
    monkeypatch.setattr(ProfilerProbe, "mark_seconds", 0.0)  # so that every step is traced, however fast it is
    module = Net([sizes] * 2, reentrant)
    for record in fit(module):
        assert (record["peak_module"], record["traced_step"]) == ("blocks.1.hog", record["step"])
        assert record["peak_phase"] == phase or reentrant is not None  # a recomputed forward peaks in backward too
        assert max(record["timeline"], key=lambda point: point[1])[3] == "in blocks.1.hog"
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


@pytest.mark.parametrize("sizes", [(60, 1), (1, 60)])
def test_a_spike_warning_names_the_module(sizes):
    with pytest.warns(UserWarning, match=r"spike of 60 MiB at step 3 .* It peaked in blocks.1.hog\."):
        fit(Net([(1, 1)] * 3 + [sizes]))


def test_costly_tracing_is_for_the_first_step_and_after_a_spike(monkeypatch):
    monkeypatch.setattr(ProfilerProbe, "mark_seconds", 1.0)
    with pytest.warns(UserWarning, match="at step 3 .* At step 0, backward peaked in blocks.1.hog"):
        history = fit(Net([(0, 5)] * 3 + [(0, 60), (0, 5), (0, 5)]))
    assert [record["traced_step"] for record in history] == [0, 0, 0, 0, 4, 4]
    assert {record["peak_module"] for record in history} == {"blocks.1.hog"}


@pytest.mark.parametrize(("phase", "sizes"), [("forward", (2**40, 0)), ("backward", (0, 2**40))])
def test_the_out_of_memory_note_names_the_module(phase, sizes):
    module = Net([sizes])
    with pytest.raises(RuntimeError, match="allocate memory") as caught:
        fit(module)
    assert f"{phase} phase of step 0, on rank 0. It happened in blocks.1.hog." in caught.value.__notes__[0]
    assert not module.blocks[1]._forward_hooks


def test_a_forward_that_is_not_recorded_is_named_by_its_traceback():
    with pytest.raises(RuntimeError, match="allocate memory") as caught:
        trainer(callbacks=[BackwardMemoryMonitor(9)]).fit(Net([(0, 0), (2**40, 0)]), loader([torch.ones(2, 4)] * 2))
    assert "step 1, on rank 0. It happened in blocks.1.hog." in caught.value.__notes__[0]


@pytest.mark.parametrize("way", ["wrapper", "in place", "function", "whole", "own hook", "own call"])
def test_compiled_code_is_not_compiled_again(monkeypatch, way):
    def frames(monitored):
        torch.compiler.reset()
        counter, module = CompileCounter(), Net([(0, 30)] * 4)
        if way == "own hook":
            module.blocks[0].before.register_forward_hook(lambda *_: None)
        if way == "own call":  # as transformers' layers have
            module.blocks[0].before = OwnCall(4, 4)
        if way == "wrapper":
            module.blocks[0] = torch.compile(module.blocks[0], backend=counter, fullgraph=True)
        elif way == "in place":
            module.blocks[0].compile(backend=counter, fullgraph=True)
        elif way == "whole":
            module = torch.compile(module, backend=counter)
        else:
            module.blocks[0].forward = torch.compile(module.blocks[0].forward, backend=counter, fullgraph=True)
        runner = trainer(callbacks=[monitor] * monitored)
        runner.fit(module, loader([torch.ones(2, 4)] * 4))
        return counter.frame_count, counter.op_count

    monitor = BackwardMemoryMonitor(2)  # so the hooks come and go
    monkeypatch.setattr(ProfilerProbe, "mark_seconds", 0.0)
    assert frames(True) == frames(False)
    assert [record["traced_step"] for record in monitor.history] == [0, 1, 3]
    assert all("blocks.1.hog".startswith(record["peak_module"]) for record in monitor.history)
    assert way == "whole" or {record["peak_module"] for record in monitor.history} == {"blocks.1.hog"}


def test_under_fabric():
    monitor, model = BackwardMemoryMonitor(), Net(None)
    model.blocks[1].hog.sizes = (0, 30)
    fabric = lightning.Fabric(accelerator="cpu", callbacks=[monitor])
    ChunkedLMHook().skip(model).attach(fabric)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    for _ in range(2):
        fabric.backward(model(torch.ones(2, 4)))
        optimizer.step()
    record = monitor.history[1]
    assert (record["peak_module"], record["peak_phase"]) == ("blocks.1.hog", "backward")
    assert record["optimizer_state_mib"] > 2 * record["parameters_mib"] > 0
    assert {point[2] for point in record["timeline"]} == {"forward", "backward", "optimizer"}


def test_a_copy_made_in_a_traced_step_is_whole():
    class Copy(lightning.Callback):
        def on_before_backward(self, trainer, module, loss):
            copies.extend([copy.deepcopy(module.blocks), pickle.loads(pickle.dumps(module.blocks))])
            expected.append(loss.item())

    copies, expected = [], []
    fit(Net([(0, 0)]), Copy())
    assert [blocks(torch.ones(2, 4)).sum().item() for blocks in copies] == expected * 2


def test_the_parts_of_the_peak():
    class Wide(Net):
        """Two weights of 4 MiB. The peak is between their gradients, while 2 MiB of input is still needed."""

        def __init__(self):
            super().__init__([None] * 2)
            self.blocks = nn.Sequential(nn.Linear(1024, 1024, bias=False), Hog(), nn.Linear(1024, 1024, bias=False))
            self.blocks[1].sizes = (0, 50)

        def on_train_batch_start(self, batch, index):
            pass

        def training_step(self, batch):
            return self.blocks(torch.ones(512, 1024)).sum()

    first, record = fit(Wide())
    found = [record[name] for name in PARTS]
    assert found[:3] == pytest.approx([8, 4, 16], abs=0.01)
    assert 2 + 2 <= found[3] <= 2 + 3 * 2 + 0.01  # the input, and a gradient in flight; at most the sine's arrays too
    assert found[4] - (record["baseline_mib"] - 32) == pytest.approx(50, abs=4.01)
    assert sum(found) == pytest.approx(record["peak_mib"]) == record["backward_peak_mib"]
    assert first["optimizer_state_mib"] == 0


@pytest.mark.parametrize("chunked", [True, False])
def test_the_head_is_named_for_the_loss(chunked):
    class Plain(ChunkedLMModule):
        def training_step(self, batch):
            return toys.causal_loss(self.model(batch), batch)

    monitor, module = BackwardMemoryMonitor(), (ChunkedLMModule if chunked else Plain)(GPT(4096, 8, 1, 1))
    trainer(callbacks=[monitor]).fit(module, loader([torch.randint(4096, (1, 256))]))
    record = monitor.history[0]
    assert (record["peak_module"], record["peak_after"]) == (
        ("model.lm_head", "") if chunked else ("", "model.lm_head")
    )
