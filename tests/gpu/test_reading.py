"""Reading a batch costs a loop one wait for the device, and a Trainer none."""

import pytest
import torch
from torch.testing import assert_close

import lit_chunkce as lc
from lit_chunkce.batch import read_batch
from tests import toys
from tests.gpu.waits import count_waits

pytestmark = pytest.mark.gpu

BATCH = {"input_ids": torch.arange(6)[None], "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3]])}


class ShiftsItself(toys.Plain):
    def forward(self, idx, targets):
        return toys.causal_loss(super().forward(idx), targets, ignore_index=-1)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("make", [toys.Plain, toys.tiny_llama, toys.Nano, ShiftsItself, toys.Subclassed])
def test_a_step_of_your_own_waits_once(make, weighted):
    module, batch = make(), toys.make_batch(13) | ({"token_weights": torch.rand(2, 10)} if weighted else {})
    if make is not toys.Subclassed:
        module = lc.ChunkedLMModule(module, label_argument="targets" if make in (toys.Nano, ShiftsItself) else None)
    expected, batch = module.training_step(batch), {name: tensor.cuda() for name, tensor in batch.items()}
    module.cuda().training_step(batch).backward()
    with count_waits() as waits:
        (loss := module.training_step(batch)).backward()
    assert len(waits) == 1, waits
    assert_close(loss.cpu(), expected)


class Reads(lc.ChunkedLMModule):
    def training_step(self, batch, index):
        with count_waits() as self.waits:
            self.lengths = read_batch(batch).documents.lengths
        return super().training_step(batch)


class ChangesLater(Reads):
    def on_train_batch_start(self, batch, index):
        batch["position_ids"].copy_(torch.arange(6) % 3)


class ChangesInPlace(Reads):
    def on_after_batch_transfer(self, batch, index):
        batch["position_ids"].copy_(torch.arange(6) % 3)
        return batch


class MovesItself(Reads):
    def transfer_batch_to_device(self, batch, device, index):
        return {"input_ids": batch["input_ids"].to(device), "position_ids": torch.arange(6, device=device)[None] % 3}


@pytest.mark.parametrize("kind", [Reads, ChangesLater, ChangesInPlace, MovesItself])
def test_the_host_copy_is_read_unless_the_batch_has_changed(kind):
    module = kind(lc.GPT(16, 8, layers=1, heads=1))
    toys.trainer(accelerator="cuda", devices=1).fit(module, toys.loader([BATCH]))
    assert (module.lengths, len(module.waits)) == (([2, 4], 0) if kind is Reads else ([3, 3], 1))
