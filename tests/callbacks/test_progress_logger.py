import csv
import time

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lit_chunkce import ProgressLogger
from tests import toys
from tests.callbacks.test_metrics_logger import Unrelated
from tests.toys import causal_loss, loader, make_batch, trainer


def column(folder, key):
    rows = csv.DictReader((folder / "lightning_logs/version_0/metrics.csv").read_text().splitlines())
    return {int(row["step"]): float(row[key]) for row in rows if row[key]}


def test_the_rate_the_norm_before_clipping_and_the_tokens(tmp_path):
    module, plain, batches = toys.Subclassed(**toys.SGD), toys.Plain(), [make_batch(3), make_batch(11)] * 4
    plain.load_state_dict(module.state_dict())
    toys.train_plainly(plain, [batches[:2]], clip=0.01)
    whole = toys.joined(batches[:2])
    gradients = torch.autograd.grad(causal_loss(plain(whole["input_ids"]), whole["labels"]), plain.parameters())
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01, "log_every_n_steps": 2}
    trainer(callbacks=[ProgressLogger()], logger=CSVLogger(tmp_path), **options).fit(module, loader(batches))
    assert column(tmp_path, "lr-SGD") == {1: 0.5, 3: 0.5}
    assert column(tmp_path, "train/tokens_seen") == {1: 80, 3: 160}
    expected = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    assert column(tmp_path, "train/grad_norm")[1] == pytest.approx(expected, rel=1e-5)


def test_any_module_without_a_logger_and_the_speed_without_validation(monkeypatch):
    class Clock(lightning.Callback):
        now = 0.0

        def on_before_backward(self, *_):
            Clock.now += 2

        def on_validation_batch_end(self, *_):
            Clock.now += 1000

    monkeypatch.setattr(time, "perf_counter", lambda: Clock.now)
    batches = loader([make_batch() | {"attention_mask": (torch.arange(10) < 8).expand(2, 10)}] * 3)
    fitted = trainer(callbacks=[ProgressLogger(), Clock()], val_check_interval=1)
    fitted.fit(Unrelated(), batches, batches)
    assert fitted.callback_metrics["train/tokens_seen"] == 48
    assert fitted.callback_metrics["train/tokens_per_second"] == 8


def test_the_count_goes_on_after_a_resume(tmp_path):
    batches, first = loader([make_batch()] * 3), trainer(callbacks=[ProgressLogger()])
    first.fit(toys.Subclassed(), batches)
    first.save_checkpoint(tmp_path / "first.ckpt")
    second = trainer(callbacks=[ProgressLogger()], max_epochs=2)
    second.fit(toys.Subclassed(), batches, ckpt_path=tmp_path / "first.ckpt")
    assert second.callback_metrics["train/tokens_seen"] == 120


def test_an_unfinished_step_is_not_saved():
    class Watch(lightning.Callback):
        def on_train_batch_end(self, *_):
            saved.append(logger.state_dict()["tokens_seen"])

    saved, logger = [], ProgressLogger()
    trainer(callbacks=[logger, Watch()], accumulate_grad_batches=2).fit(toys.Subclassed(), loader([make_batch()] * 6))
    assert saved == [0, 40, 40, 80, 80, 120]


def test_the_norm_covers_every_optimizer():
    class TwoOptimizers(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.weights = False, torch.nn.ParameterList([torch.ones(()), torch.ones(())])

        def training_step(self, batch):
            for optimizer, weight, slope in zip(self.optimizers(), self.weights, (3, 4), strict=True):
                self.manual_backward(slope * weight)
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [toys.sgd([weight]) for weight in self.weights]

    fitted = trainer(callbacks=[ProgressLogger()])
    fitted.fit(TwoOptimizers(), loader([make_batch()] * 2))
    assert fitted.callback_metrics["train/grad_norm"] == 5
