"""A resumed run reaches the weights of the unbroken one. benchmarks/stop_sweep.py tries every hook."""

import random
import signal
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar
from lightning.pytorch.tuner import Tuner
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau, StepLR
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from benchmarks import stop_sweep as sweep
from lit_chunkce import ChunkedLMMixin, ChunkedLMModule
from tests.toys import Plain, loader, make_batch, trainer

pytestmark = pytest.mark.filterwarnings("error:This checkpoint will not resume exactly")
ROWS = [{"input_ids": (torch.arange(6) * (row + 1)) % 17} for row in range(8)]


@pytest.mark.parametrize(("setting", "first"), list(zip(sweep.SETTINGS, [0, 6, 13, 3], strict=True)))
def test_a_checkpoint_from_any_hook(tmp_path, setting, first):
    assert sweep.sweep_checkpoints(tmp_path, sweep.SETTINGS[setting], slice(first, None, 17)) >= 5


@pytest.mark.parametrize(
    ("setting", "hook", "batches", "number"),
    [
        ("by epoch, accumulating 4", "on_train_batch_start", 6, signal.SIGTERM),
        ("by epoch, accumulating 4", "on_after_backward", 2, signal.SIGTERM),  # in the first window
        ("by step", "on_before_backward", 8, signal.SIGTERM),  # an epoch's last batch
        ("by epoch", "on_train_epoch_start", 8, signal.SIGINT),
        ("by epoch", "on_before_optimizer_step", 8, signal.SIGINT),
        ("by step", "on_validation_batch_start", 4, signal.SIGINT),
        ("by step, accumulating 3", "on_validation_end", 4, signal.SIGTERM),
        ("by step, accumulating 3", "on_fit_end", 14, signal.SIGTERM),
    ],
)
def test_a_signal(tmp_path, setting, hook, batches, number):
    unbroken = sweep.fit(tmp_path, sweep.SETTINGS[setting])
    sweep.check_signal(tmp_path, sweep.SETTINGS[setting], unbroken, unbroken.probe.hooks.index((hook, batches)), number)


def save_at(*places):
    def save(trainer, probe):
        if probe.hooks[-1] in places:
            trainer.save_checkpoint(f"{places.index(probe.hooks[-1])}.ckpt", weights_only=False)

    return save


def check_places(folder, options, *places, **how):
    unbroken = sweep.fit(folder, options, save_at(*places), **how)
    for index in range(len(places)):
        resumed = sweep.fit(folder, options, checkpoint=f"{index}.ckpt", **how)
        repeated = len(unbroken.probe.validations) - len(resumed.probe.validations)
        sweep.check_same_end(resumed, unbroken, unbroken.probe.validations[:repeated])
    return unbroken


class Stream(IterableDataset):
    """It has no length, so Lightning reads one batch ahead."""

    def __init__(self, shuffle=True):
        self.shuffle = shuffle

    def __iter__(self):
        return iter(random.sample(ROWS, len(ROWS)) if self.shuffle else ROWS)


def noisy(rows):
    """A collator that draws from all three global generators."""
    shift = random.randrange(5) + np.random.randint(5) + int(torch.randint(5, ()))
    return {"input_ids": (torch.stack([row["input_ids"] for row in rows]) + shift) % 17}


LOADERS = {
    "shuffled": lambda: StatefulDataLoader(ROWS, 2, shuffle=True),
    "noisy": lambda: StatefulDataLoader(ROWS, 2, collate_fn=noisy),
    "distributed": lambda: StatefulDataLoader(ROWS, 2, sampler=StatefulDistributedSampler(ROWS, 1, 0)),
    "stream": lambda: StatefulDataLoader(Stream(shuffle=False), 2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_users_stateful_loader(tmp_path, kind):
    places = [("on_before_backward", 1), ("on_train_batch_end", 4), ("on_after_backward", 5), ("on_after_backward", 8)]
    options = {"max_epochs": 3, "accumulate_grad_batches": 2}
    check_places(tmp_path, options, *places, data=lambda _: (LOADERS[kind](), DataLoader(ROWS, 8)))


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3, "limit_train_batches": 1},
        {"max_epochs": 3, "limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
def test_short_epochs(tmp_path, options):
    check_places(tmp_path, options, ("on_train_epoch_end", 2), ("on_before_backward", 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(ROWS, 2, shuffle=True, collate_fn=noisy),
        lambda: DataLoader(ROWS, 3, shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: DataLoader(ROWS, 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: DataLoader(Stream(), 2),
    ],
    ids=["shuffled", "own generator, short last batch", "own generator", "stream"],
)
def test_a_plain_loader(tmp_path, make):
    places = [("on_before_backward", 1), ("on_train_batch_end", 3), ("on_after_backward", 6), ("on_after_backward", 8)]
    options = {"max_epochs": 3, "accumulate_grad_batches": 2}
    check_places(tmp_path, options, *places, data=lambda _: (make(), DataLoader(ROWS, 8)))


def test_a_run_that_max_steps_cut_short_goes_on_inside_its_epoch(tmp_path):
    def module():
        return ChunkedLMModule(sweep.Model(), schedule="constant", warmup_steps=0)

    sweep.fit(tmp_path, {"max_steps": 3, "max_epochs": 1}, save_at(("on_train_epoch_end", 3)), module=module)
    resumed = sweep.fit(tmp_path, {"max_epochs": 1}, checkpoint="0.ckpt", module=module)
    sweep.check_same_end(resumed, sweep.fit(tmp_path, {"max_epochs": 1}, module=module), [])


class Plateau(ChunkedLMModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.learning_rate)
        scheduler = ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0, threshold=10)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}

    def configure_callbacks(self):
        return EarlyStopping("val/loss", min_delta=100, patience=3)


def test_a_plateau_scheduler_and_early_stopping_miss_no_epoch(tmp_path):
    places = [("on_train_batch_end", 4), ("on_validation_end", 4), ("on_train_end", 8)]
    options = {"max_epochs": 9, "limit_train_batches": 2}
    unbroken = check_places(tmp_path, options, *places, module=lambda: Plateau(sweep.Model(), learning_rate=0.5))
    assert len(unbroken.probe.batches) == 8


class Manual(ChunkedLMMixin, lightning.LightningModule):
    """Steps in every second batch."""

    def __init__(self, save_in_step=False):
        super().__init__()
        self.model, self.automatic_optimization, self.save_in_step = sweep.Model(), False, save_in_step

    def training_step(self, batch, index):
        self.manual_backward(self.chunked_loss(batch).loss)
        if index % 2:
            self.optimizers().step()
            self.zero_grad()
            if self.save_in_step:
                self.trainer.save_checkpoint("torn.ckpt")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def test_the_mixin_under_manual_optimization(tmp_path):
    options = {"max_epochs": 1, "limit_val_batches": 0}
    check_places(tmp_path, options, ("on_train_batch_end", 3), ("on_train_batch_end", 4), module=lambda: Manual(True))
    with pytest.warns(UserWarning, match="in the middle of the optimizer's step"):
        sweep.fit(tmp_path, options, checkpoint="torn.ckpt", module=Manual)
    sweep.fit(tmp_path, options | {"limit_train_batches": 3}, save_at(("on_train_end", 3)), module=Manual)
    with pytest.warns(UserWarning, match="gradients were waiting"):
        sweep.fit(tmp_path, options, checkpoint="0.ckpt", module=Manual)


def fit(seed=0, checkpoint=None, dropout=0.5, callbacks=(), max_epochs=2, **options):
    """Returns the weights, and the optimizer's first group at each step."""
    lightning.seed_everything(seed, verbose=False) if seed is not None else torch.seed()
    model, groups = Plain(), []
    model.mix = torch.nn.Sequential(model.mix, torch.nn.Dropout(dropout))
    batches = StatefulDataLoader([make_batch(seed=index) for index in range(4)], batch_size=None)
    saver = ModelCheckpoint("resumed" if checkpoint else "first", "{step}", every_n_train_steps=2, save_top_k=-1)
    note = lightning.pytorch.callbacks.LambdaCallback(
        on_before_optimizer_step=lambda _, __, optimizer: groups.append(dict(optimizer.param_groups[0], params=None))
    )
    rate = None if "optimizer" in options else 0.05
    module = ChunkedLMModule(model, **{"learning_rate": rate, "warmup_steps": 3} | options)
    bar = any(isinstance(callback, RichProgressBar) for callback in callbacks)
    runner = trainer(
        max_epochs=max_epochs, enable_checkpointing=True, enable_progress_bar=bar, callbacks=[saver, note, *callbacks]
    )
    runner.fit(module, batches, ckpt_path=checkpoint, weights_only=True)
    return list(module.parameters()), groups


def test_another_seed_changes_dropout_and_nothing_else():
    for dropout in (0.0, 0.5):
        unbroken, _ = fit(dropout=dropout)
        Path("first").rename(f"dropout {dropout}")
        with pytest.warns(UserWarning, match="another seed"):
            resumed, _ = fit(seed=1, checkpoint=f"dropout {dropout}/step=2.ckpt", dropout=dropout)
        assert all(map(torch.equal, unbroken, resumed)) == (dropout == 0)


def test_a_run_without_a_seed_resumes_exactly_with_a_progress_bar():
    unbroken, _ = fit(seed=None)
    assert_close(fit(None, "first/step=2.ckpt", callbacks=[RichProgressBar()])[0], unbroken, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"learning_rate": 0.001}),
        ({}, {"max_epochs": 3, "warmup_steps": 0, "weight_decay": 0.5, "betas": (0.8, 0.9)}),
        ({}, {"lr_scheduler": lambda optimizer: StepLR(optimizer, 1, 0.5)}),
        ({"lr_scheduler": lambda optimizer: CosineAnnealingLR(optimizer, 8)}, {"learning_rate": 0.001}),
    ],
)
def test_the_settings_of_the_resumed_run_decide(before, after):
    fit(**before)
    assert fit(checkpoint="first/step=2.ckpt", **before | after)[1] == fit(**before | after)[1][2:]


def test_another_optimizer_starts_without_a_state():
    fit()
    other = {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1)}
    with pytest.warns(UserWarning, match="checkpoint's optimizer is AdamW"):
        assert fit(checkpoint="first/step=2.ckpt", **other)[1] == fit(**other)[1][2:]


class Counting(torch.optim.SGD):
    """Keeps a counter among its options, as Prodigy does."""

    def __init__(self, parameters, lr):
        super().__init__([{"params": parameters, "steps": 0}], lr)

    def step(self, closure):
        super().step(closure)
        self.param_groups[0]["steps"] += 1


def test_a_new_rate_leaves_what_the_optimizer_has_counted():
    fit(optimizer=lambda parameters: Counting(parameters, 0.1))
    slower = {"optimizer": lambda parameters: Counting(parameters, 0.01)}
    assert fit(checkpoint="first/step=2.ckpt", **slower)[1] == fit(**slower)[1][2:]


def test_other_rows_of_the_same_sizes_are_noticed(tmp_path):
    sweep.fit(tmp_path, sweep.BY_EPOCH, save_at(("on_train_batch_end", 3)))
    with pytest.warns(UserWarning, match="its epoch starts again"):
        sweep.fit(tmp_path, sweep.BY_EPOCH, checkpoint="0.ckpt", data=lambda _: sweep.letters(tmp_path, add_eos=False))


def test_a_new_patience_decides_and_a_lowered_rate_stays_lowered(tmp_path):
    options, rates = {"max_epochs": 5, "limit_train_batches": 1}, []
    sweep.fit(
        tmp_path, options, save_at(("on_train_batch_end", 3)), module=lambda: Plateau(sweep.Model(), learning_rate=0.5)
    )

    class Patient(Plateau):
        def configure_callbacks(self):
            return EarlyStopping("val/loss", min_delta=100, patience=9)

        def on_before_optimizer_step(self, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])

    sweep.fit(tmp_path, options, checkpoint="0.ckpt", module=lambda: Patient(sweep.Model(), learning_rate=0.1))
    assert rates == pytest.approx([0.1 / 4, 0.1 / 8])


def test_a_checkpoint_of_format_1_takes_a_new_rate_and_warns_inside_a_window(tmp_path):
    def as_format_1(path):
        checkpoint = torch.load(path, weights_only=True)
        torch.save({key: value for key, value in checkpoint.items() if not key.startswith("lit_chunkce")}, path)

    unbroken, _ = fit(dropout=0)
    for step in (2, 4):
        as_format_1(f"first/step={step}.ckpt")
        assert_close(fit(checkpoint=f"first/step={step}.ckpt", dropout=0)[0], unbroken, rtol=0, atol=0)
    assert fit(checkpoint="first/step=2.ckpt", learning_rate=0.001)[1] == fit(learning_rate=0.001)[1][2:]
    options = {"max_epochs": 1, "accumulate_grad_batches": 4}
    sweep.fit(tmp_path, options, save_at(("on_train_batch_end", 6)))
    as_format_1("0.ckpt")
    with pytest.warns(UserWarning, match="saved inside an optimizer step"):
        sweep.fit(tmp_path, options, checkpoint="0.ckpt")


def test_lightnings_tuner_leaves_the_run_as_it_would_be():
    def weights(tune):
        torch.manual_seed(0)
        module, runner = ChunkedLMModule(Plain(), learning_rate=0.05), trainer(max_epochs=2)
        batches = loader([make_batch(seed=index) for index in range(3)])
        if tune:
            Tuner(runner).lr_find(module, batches, num_training=4, update_attr=False)
        runner.fit(module, batches)
        return runner.global_step, list(module.parameters())

    assert_close(weights(tune=True), weights(tune=False), rtol=0, atol=0)


def test_a_load_without_the_model_says_so():
    fit()
    with pytest.raises(ValueError, match="model=model"):
        ChunkedLMModule.load_from_checkpoint("first/step=2.ckpt")
