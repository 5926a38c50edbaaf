"""A run that is resumed in mid-epoch, on the user's own data."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_chunkce import ChunkedLMModule
from tests.toys import Plain, make_batch, trainer


def fit(seed=0, checkpoint=None):
    lightning.seed_everything(seed, verbose=False)
    model = Plain()
    model.mix = torch.nn.Sequential(model.mix, torch.nn.Dropout(0.5))
    batches = [make_batch(seed=index) for index in range(4)]
    loader = StatefulDataLoader(batches, batch_size=None, generator=torch.Generator())
    saver = ModelCheckpoint("resumed" if checkpoint else "first", "{step}", every_n_train_steps=2, save_top_k=-1)
    module = ChunkedLMModule(model, learning_rate=0.05, warmup_steps=3)
    runner = trainer(max_epochs=2, enable_checkpointing=True, callbacks=[saver])
    runner.fit(module, loader, ckpt_path=checkpoint, weights_only=True)
    return list(module.parameters())


@pytest.mark.parametrize("step", [2, 6])
def test_batches_learning_rates_and_dropout_go_on(step):
    assert_close(fit(), fit(checkpoint=f"first/step={step}.ckpt"), rtol=0, atol=0)


def test_another_seed_gives_other_dropout():
    assert not torch.equal(fit()[0], fit(seed=1, checkpoint="first/step=2.ckpt")[0])


def test_a_load_without_the_model_says_so():
    fit()
    with pytest.raises(ValueError, match="model=model"):
        ChunkedLMModule.load_from_checkpoint("first/step=2.ckpt")
