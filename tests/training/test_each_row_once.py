"""A resumed epoch has each row once, whatever the loader and the batch size."""

import random

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_chunkce import ChunkedLMModule
from tests.toys import Plain, trainer
from tests.training.test_stopping import in_own_group

pytestmark = pytest.mark.filterwarnings("error:This checkpoint will not resume exactly")
ROWS = [{"input_ids": torch.tensor([row, 1, 2])} for row in range(18)]


class Stream(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = ROWS if worker is None else ROWS[worker.id :: worker.num_workers]
        return iter(random.sample(own, len(own)))


class SizedStream(Stream):
    def __len__(self):
        return len(ROWS)


class Unrepeatable(list):
    """Gives another order each time, which no saved random state can bring back."""

    passes = 0

    def __iter__(self):
        Unrepeatable.passes += 1
        return iter(random.Random(self.passes).sample(self[:], len(self)))


def fit(batches, checkpoint=None, save=None, steps=-1, module=None, **options):
    """Returns the rows that it trained on, and the validations' places among them."""
    lightning.seed_everything(0, verbose=False)
    seen, validations = [], []
    note = LambdaCallback(
        on_train_batch_start=lambda _, __, batch, ___: seen.extend(batch["input_ids"][:, 0].tolist()),
        on_validation_end=lambda *_: validations.append(len(seen)),
    )
    runner = trainer(callbacks=[note], max_steps=steps, num_sanity_val_steps=0, **options)
    runner.fit(
        module or ChunkedLMModule(Plain()), batches, DataLoader(ROWS, 18), ckpt_path=checkpoint, weights_only=True
    )
    if save:
        runner.save_checkpoint(save, weights_only=False)  # after the run
    return seen, validations


LOADERS = {
    "in order": lambda size: DataLoader(ROWS, size),
    "shuffled": lambda size: DataLoader(ROWS, size, shuffle=True),
    "workers": lambda size: DataLoader(ROWS, size, shuffle=True, num_workers=1, persistent_workers=True),
    "unrepeatable sampler": lambda size: DataLoader(ROWS, size, sampler=Unrepeatable(range(18))),
    "batch sampler": lambda size: DataLoader(ROWS, batch_sampler=torch.randperm(18, generator=None).split(size)),
    "stateful": lambda size: StatefulDataLoader(ROWS, size, shuffle=True),
    "stream": lambda size: DataLoader(Stream(), size),
    "stream with workers": lambda size: DataLoader(Stream(), size, num_workers=2),
    "sized stream": lambda size: DataLoader(SizedStream(), size),
    "stateful loader of a stream": lambda size: StatefulDataLoader(Stream(), size),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_batch_size_is_doubled_and_then_cut(kind):
    first, _ = fit(LOADERS[kind](2), save="a.ckpt", steps=3)
    second, _ = fit(LOADERS[kind](4), "a.ckpt", save="b.ckpt", steps=4)
    third, validations = fit(LOADERS[kind](1), "b.ckpt", max_epochs=2, accumulate_grad_batches=4)
    rest = len(third) - 18
    assert len(first) == 6
    assert sorted(first + second + third[:rest]) == sorted(third[rest:]) == list(range(18))
    assert validations[-2:] == [rest, rest + 18]


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (lambda: DataLoader(ROWS[:10], 2), lambda: DataLoader(ROWS, 2), "had 10 rows, and now has 18"),
        (*[lambda: Unrepeatable(DataLoader(ROWS, 2))] * 2, "other ones when they are read again"),
    ],
)
def test_data_that_cannot_be_found_again_gets_a_whole_pass(before, after, reason):
    fit(before(), save="a.ckpt", steps=3)
    with pytest.warns(UserWarning, match=f"whole new pass, since .*{reason}"):
        assert sorted(fit(after(), "a.ckpt")[0]) == list(range(18))


def test_an_iterator_loses_no_row(monkeypatch):
    def batches(size):
        yield from DataLoader(ROWS, size)

    first, _ = fit(batches(2), save="a.ckpt", steps=3)
    assert first + fit(batches(2), "a.ckpt")[0] == list(range(18))
    with pytest.warns(UserWarning, match="whole new pass"):
        assert fit(batches(3), "a.ckpt")[0] == list(range(18))
    monkeypatch.setattr("lit_chunkce.lightning.resuming.trackers._MOST_PUT_BACK", 2)
    with pytest.raises(ValueError, match="cannot start again"):
        fit(batches(3), "a.ckpt")


def test_several_loaders_go_on_where_they_were():
    class Both(ChunkedLMModule):
        def on_before_batch_transfer(self, batch, _):
            return {"input_ids": torch.cat([one["input_ids"] for one in batch])} if self.training else batch

    def run(*args, **options):
        loaders = [DataLoader(ROWS, 3, shuffle=True), DataLoader(ROWS[:4], 2, shuffle=True)]
        return fit(loaders, *args, module=Both(Plain()), **options)[0]

    assert run(save="a.ckpt", steps=3) + run("a.ckpt") == run()


def test_another_number_of_ranks(tmp_path):
    def two_ranks(checkpoint, save, steps):
        options = {"devices": 2, "strategy": "ddp"}
        seen, _ = fit(DataLoader(ROWS, 2, shuffle=True), checkpoint, save, steps, **options)
        torch.save(seen, f"{save}.{torch.distributed.get_rank()}")

    first, _ = fit(DataLoader(ROWS, 4, shuffle=True), save="a.ckpt", steps=1)
    with pytest.warns(UserWarning, match="saved by 2 ranks"):  # noqa: PT031
        in_own_group(two_ranks, "a.ckpt", "b.ckpt", 3, ranks=2)
        last, _ = fit(DataLoader(ROWS, 2, shuffle=True), "b.ckpt")
    assert sorted(first + torch.load("b.ckpt.0") + torch.load("b.ckpt.1") + last) == list(range(18))


class Averaging(Plain):
    """Its large buffer starts to change in forward number ``start``."""

    def __init__(self, start, through_data):
        super().__init__()
        self.start, self.through_data = start, through_data
        for name in ("average", "table"):
            self.register_buffer(name, torch.ones(70_000))
        self.norm = nn.BatchNorm1d(8)

    def hidden(self, idx):
        if self.training and idx[0, 0] >= self.start:
            (self.average.data if self.through_data else self.average).mul_(0.9).add_(idx[0, 0])
        return self.norm(super().hidden(idx).mT).mT * self.average[:8]


@pytest.mark.parametrize(("start", "through_data", "saved_at"), [(0, True, 1), (0, True, 4), (4, False, 4)])
def test_a_large_buffer_inside_an_accumulation_window(start, through_data, saved_at):
    def run(checkpoint=None):
        def save(runner, _, __, ___, index):
            if index == saved_at and not checkpoint:
                runner.save_checkpoint("a.ckpt", weights_only=False)

        torch.manual_seed(0)
        module = ChunkedLMModule(Averaging(start, through_data), learning_rate=0.05)
        runner = trainer(callbacks=[LambdaCallback(on_train_batch_end=save)], accumulate_grad_batches=3)
        runner.fit(module, DataLoader(ROWS[:9]), ckpt_path=checkpoint, weights_only=True)
        return module.state_dict()

    torch.testing.assert_close(run(), run("a.ckpt"), rtol=0, atol=0)
    assert "model.table" not in torch.load("a.ckpt", weights_only=True)["lit_chunkce_resume"]["ranks"][0]["buffers"]
