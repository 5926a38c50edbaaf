"""The module changes its Trainer only while it is the one that runs."""

import copy
import logging
import pickle
import signal
from contextlib import nullcontext

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.trainer.connectors import data_connector
from torch.optim.lr_scheduler import ConstantLR
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_chunkce import ByPosition, ChunkedLMMixin, ChunkedLMModule, MeanLoss, PerType, RunSummary, TokenAccuracy
from tests.toys import Plain, causal_loss, loader, make_batch, sgd, trainer


def patches(runner):
    owners = [runner, runner.fit_loop, runner.fit_loop.epoch_loop, runner.precision_plugin, runner.strategy]
    owners += [runner.strategy.checkpoint_io, runner._signal_connector]
    return sorted(name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None)))


def footprint(runner):
    return list(runner.callbacks), patches(runner), runner.strategy.checkpoint_io, signal.getsignal(signal.SIGINT)


class Inspect(lightning.Callback):
    def __init__(self, error=None):
        self.error = error

    def on_train_batch_start(self, trainer, *_):
        self.seen = footprint(trainer)
        if self.error:
            raise self.error


class Own(lightning.LightningModule):
    def __init__(self, teacher=None):
        super().__init__()
        self.model, self.teacher = Plain(), teacher

    def training_step(self, batch):
        taught = 0 if self.teacher is None else self.teacher.chunked_loss(batch).loss
        return causal_loss(self.model(batch["input_ids"]), batch["labels"]) + taught

    def configure_optimizers(self):
        return sgd(self.model.parameters())


class Mixed(ChunkedLMMixin, Own):
    def training_step(self, batch):
        return self.chunked_loss(batch).loss


def test_a_teacher_inside_another_module_leaves_the_trainer_alone():
    runner = trainer(callbacks=[inspect := Inspect()])
    before = footprint(runner)
    runner.fit(Own(ChunkedLMModule(Plain()).requires_grad_(False)), loader([make_batch()]))
    assert inspect.seen == before


@pytest.mark.parametrize("error", [None, ZeroDivisionError])
def test_nothing_is_left_behind_and_the_next_module_meets_a_new_trainer(error):
    runner, batches = trainer(callbacks=[inspect := Inspect(error)]), loader([make_batch()])
    before, terminate = footprint(runner), signal.getsignal(signal.SIGTERM)
    with pytest.raises(error) if error else nullcontext():
        runner.fit(ChunkedLMModule(Plain()), batches)
    assert inspect.seen != before
    assert footprint(runner) == before
    assert signal.getsignal(signal.SIGTERM) == terminate
    assert runner.fit_loop._combined_loader.flattened == [batches]
    inspect.error, runner.fit_loop.max_epochs = None, 2
    runner.fit(Own(), batches)
    assert inspect.seen == before


def test_an_error_before_setup_leaves_nothing_behind():
    runner = trainer()
    before = footprint(runner)
    with pytest.raises(ValueError, match="best"):
        runner.fit(ChunkedLMModule(Plain()), loader([make_batch()]), ckpt_path="best")
    assert footprint(runner) == before


class Pickle(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        assert type(trainer.train_dataloader) is torch.utils.data.DataLoader
        pickle.loads(pickle.dumps(trainer))  # as for a worker whose collate_fn is a method of the data module


def test_the_trainer_stays_picklable_and_a_copy_of_the_module_has_no_callbacks():
    module = ChunkedLMModule(Plain(), optimizer=sgd, lr_scheduler=ConstantLR)
    trainer(callbacks=[Pickle()]).fit(module, loader([make_batch()]))
    assert b"ExactResume" not in pickle.dumps(module)
    trainer().fit(copy.deepcopy(module), loader([make_batch()]))


class Counted(StatefulDataLoader):
    calls = 0

    def state_dict(self):
        self.calls += 1
        return super().state_dict()


@pytest.mark.parametrize(
    "make",
    [lambda: ChunkedLMModule(Plain(), exact_resume=False), lambda: Mixed().configure_chunked_loss(exact_resume=False)],
)
def test_one_option_leaves_stopping_and_resuming_to_lightning(make):
    runner, batches = trainer(callbacks=[inspect := Inspect()]), Counted([make_batch()] * 2, batch_size=None)
    before = footprint(runner)
    runner.fit(make(), batches)
    assert set(inspect.seen[1]) <= {"on_exception", "batch_to_device"}
    assert inspect.seen[2:] == before[2:]
    assert batches.calls == 0


def test_a_change_of_mode_is_announced_and_can_be_taken_back(caplog):
    modes, module = [], Mixed()
    module.model.eval()
    note = LambdaCallback(on_train_batch_start=lambda _, module, *__: modes.append(module.model.training))
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        trainer(callbacks=[note]).fit(module, loader([make_batch()]))
    assert "Plain was in eval mode, and is now in train mode" in caplog.text
    module.on_train_start = module.model.eval
    trainer(callbacks=[note]).fit(module, loader([make_batch()]))
    assert modes == [True, False]


def test_the_summary_names_early_stopping_and_shows_positions(capsys, caplog):
    metrics = [ByPosition(TokenAccuracy(), [4]), ByPosition(PerType(MeanLoss(), ["a", "b"]), [4])]
    stopper = EarlyStopping("val/loss", min_delta=100, patience=1)
    runner = trainer(callbacks=[stopper, RunSummary()], val_check_interval=2)
    with caplog.at_level(logging.INFO):
        runner.fit(ChunkedLMModule(Plain(), metrics=metrics), loader([make_batch()] * 5), loader([make_batch()]))
    lines = capsys.readouterr().out.splitlines()
    assert any(
        line.startswith("Early stopping ended the run at step 4. Monitored metric val/loss") for line in lines
    ), lines
    assert "max_epochs" not in caplog.text
    start = next(index for index, line in enumerate(lines) if line.startswith("positions"))
    header, *rows = (line.split() for line in lines[start : start + 3])
    assert sorted(header) == ["accuracy", "loss/a", "loss/b", "positions"]
    for row, part in zip(rows, ["0-3", "4+"], strict=True):
        cells = dict(zip(header, row, strict=True))
        assert cells["positions"] == part
        assert cells["accuracy"] == f"{runner.callback_metrics[f'val/accuracy_by_position/{part}']:.3f}"


@pytest.mark.filterwarnings("error:You have overridden")
def test_a_data_module_brings_no_warning_about_the_modules_transfer():
    data_connector.warning_cache.clear()
    data = lightning.LightningDataModule.from_datasets(
        val_dataset=torch.utils.data.TensorDataset(torch.arange(8)[None])
    )
    assert trainer().validate(ChunkedLMModule(Plain()), datamodule=data, verbose=False)[0]["val/loss"] > 0
