"""A Trainer's step finds its documents without reading the device. A copy stands in for the transfer to one."""

import pytest
import torch
from lightning.pytorch.core import hooks

import lit_chunkce as lc
from lit_chunkce.documents import find_documents
from tests import toys

BATCH = {
    "input_ids": torch.arange(6)[None],
    "shift_labels": torch.arange(6)[None],
    "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3]]),
}


class Finds(lc.ChunkedLMModule):
    def training_step(self, batch, index):
        self.lengths = find_documents(batch, -100).lengths
        return super().training_step(batch)


class HidesTheDevice(Finds):
    def on_train_batch_start(self, batch, index):
        batch["position_ids"].numpy()[:] = 0  # torch does not see this change


class ChangesLater(Finds):
    def on_train_batch_start(self, batch, index):
        batch["position_ids"].copy_(torch.arange(6) % 3)


class ChangesInPlace(Finds):
    def on_after_batch_transfer(self, batch, index):
        batch["position_ids"].copy_(torch.arange(6) % 3)
        return batch


class MovesItself(Finds):
    def transfer_batch_to_device(self, batch, device, index):
        return {name: tensor.clone() for name, tensor in batch.items()} | {"position_ids": torch.arange(6)[None] % 3}


@pytest.mark.parametrize(
    ("kind", "lengths"),
    [(HidesTheDevice, [2, 4]), (ChangesLater, [3, 3]), (ChangesInPlace, [3, 3]), (MovesItself, [3, 3])],
)
def test_the_host_copy_is_read_unless_the_batch_has_changed(kind, lengths, monkeypatch):
    monkeypatch.setattr(hooks, "move_data_to_device", lambda batch, _: {key: t.clone() for key, t in batch.items()})
    module, trainer = kind(lc.GPT(16, 8, layers=1, heads=1)), toys.trainer()
    trainer.fit(module, toys.loader([BATCH]))
    assert module.lengths == lengths
    assert "batch_to_device" not in vars(trainer.strategy)
