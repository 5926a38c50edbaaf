"""Muon, MFU and the watch for spikes leave a step's waits for the device as they were."""

import pytest
from lightning.pytorch.callbacks import LambdaCallback

import lit_chunkce as lc
from tests import toys
from tests.backbone.models import VOCAB, packed
from tests.gpu.waits import count_waits

pytestmark = pytest.mark.gpu


def test_only_a_logged_step_waits_and_only_once():
    module, totals = lc.ChunkedLMModule(lc.GPT(VOCAB, dim=16).bfloat16(), optimizer="muon"), []
    with count_waits() as waits:
        note = LambdaCallback(on_train_batch_start=lambda *_: totals.append(len(waits)))
        callbacks = [note, lc.ProgressLogger(peak_flops=1e12)]
        trainer = toys.trainer(accelerator="cuda", devices=1, log_every_n_steps=4, callbacks=callbacks)
        trainer.fit(module, toys.loader([packed()] * 6))
    assert [total - totals[1] for total in totals[2:]] == [0, 0, 1, 1], waits[totals[1] :]
    assert 0 < trainer.callback_metrics["train/mfu"] < 1
