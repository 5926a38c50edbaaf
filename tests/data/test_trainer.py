import json
import os
import subprocess
import sys
from itertools import islice
from string import ascii_lowercase
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_chunkce.data import TextDataModule

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
LETTERS = "abcdefg"


class Recorder(LightningModule):
    """Notes each row's first target, which names its one-letter document."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seen = {"train": [], "val": [], "test": []}

    def training_step(self, batch):
        self.seen["train"].append(batch["shift_labels"][:, 0].tolist())
        return self.weight.sum()

    def validation_step(self, batch):
        self.seen["val"].append(batch["shift_labels"][:, 0].tolist())

    def test_step(self, batch):
        self.seen["test"].append(batch["num_bytes"].tolist())

    def predict_step(self, batch):
        return batch["input_ids"]

    def configure_model(self):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def letters(tokenizer, **options):
    sources = {"letters": [{"text": letter} for letter in LETTERS]}
    options = {"val_sources": sources, "batch_size": 2, "allow_overlap": True, **options}
    return TextDataModule(sources, tokenizer=tokenizer, packing=False, **options)


def fit(data, checkpoint=None, callback=None, **options):
    model = Recorder()
    trainer = Trainer(
        **QUIET, callbacks=callback, enable_checkpointing=bool(callback), num_sanity_val_steps=0, **options
    )
    trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
    return model.seen


def keep_all(folder, **when):
    return ModelCheckpoint(folder, filename="{step}", save_top_k=-1, **when)


@pytest.mark.parametrize(
    "when",
    [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}],
    ids=["after a batch", "after an epoch", "after validation"],
)
@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3},
        {"max_steps": 12},
        {"max_epochs": 3, "limit_train_batches": 3},
        {"max_steps": 12, "val_check_interval": 2},
        {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
def test_a_resumed_run_sees_the_unbroken_runs_batches(when, options, tmp_path, byte_tokenizer):
    unbroken = fit(letters(byte_tokenizer), callback=keep_all(tmp_path, **when), **options)["train"]
    assert unbroken[:3] != unbroken[len(unbroken) // 3 :][:3]
    checkpoints = list(tmp_path.glob("*.ckpt"))
    assert checkpoints
    for path in checkpoints:
        step = int(path.stem.removeprefix("step="))
        if step <= 8:
            assert fit(letters(byte_tokenizer), path, **options)["train"] == unbroken[step:], step


def test_resume_without_a_trainer_and_with_other_workers(byte_tokenizer):
    def loader(**options):
        data = letters(byte_tokenizer, **options)
        data.setup("fit")
        return data.train_dataloader()

    def read(batches):
        return [batch["input_ids"].tolist() for batch in batches]

    first, second = loader(num_workers=1), loader()
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    second.load_state_dict(state)
    assert read(second) + read(second) == read(batches) + read(first)


def letters_loader(tokenizer, text=LETTERS, ranks=1, rank=0, **options):
    data = TextDataModule(
        {"a": [{"text": c} for c in text]}, tokenizer=tokenizer, packing=False, val_fraction=0, **options
    )
    data.distributed_sampler_kwargs = {"num_replicas": ranks, "rank": rank}
    data.setup("fit")
    return data.train_dataloader()


def first_targets(batches):
    return [target for batch in batches for target in batch["shift_labels"][:, 0].tolist() if target != -100]


@pytest.mark.parametrize("before", [(1, 1), (4, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("after", [(1, 1), (8, 1), (3, 2)], ids=str)
@pytest.mark.parametrize("skip", [0, 1])
def test_a_resumed_epoch_has_each_row_once_with_any_batch_size_and_ranks(before, after, skip, byte_tokenizer):
    def loaders(batch_size, ranks):
        return [
            letters_loader(byte_tokenizer, ascii_lowercase, ranks, at, batch_size=batch_size) for at in range(ranks)
        ]

    seen = []
    for loader in loaders(*before):
        batches = iter(loader)
        seen += first_targets(islice(batches, 2))
        state = loader.state_dict()
        seen += first_targets(islice(batches, skip))
    everything, next_epoch = sorted(byte_tokenizer.encode(ascii_lowercase).ids), []
    for loader in loaders(*after):
        done, rest = loader.resume(state, skip), list(loader)
        assert len(rest) == len(loader) - done
        seen += first_targets(rest)
        next_epoch += first_targets(loader)
    assert sorted(seen) == sorted(next_epoch) == everything


def test_other_data_get_a_whole_pass(byte_tokenizer):
    first, other = letters_loader(byte_tokenizer), letters_loader(byte_tokenizer, "hijklmn")
    list(islice(first, 3))
    other.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="its epoch starts again"):
        assert sorted(first_targets(other)) == byte_tokenizer.encode("hijklmn").ids


def test_lightnings_own_count_of_batches_is_not_trusted_with_another_batch_size(tmp_path, byte_tokenizer):
    fit(letters(byte_tokenizer), callback=keep_all(tmp_path, every_n_train_steps=2), max_epochs=1)
    with pytest.raises(ValueError, match="would skip or repeat rows"):
        fit(letters(byte_tokenizer, batch_size=4), tmp_path / "step=2.ckpt", max_epochs=1)
    seen = fit(letters(byte_tokenizer, batch_size=4), tmp_path / "step=4.ckpt", max_epochs=2)["train"]
    assert sorted(seen[0] + seen[1]) == byte_tokenizer.encode(LETTERS).ids


def test_tokenizer_comes_from_the_model_and_other_trainer_modes_run(tmp_path, hf_tokenizer):
    hf_tokenizer.save_pretrained(tmp_path / "model")
    model, data = Recorder(), letters(None, val_sources=None, val_fraction=0)
    model.model = SimpleNamespace(name_or_path=str(tmp_path / "model"))
    trainer = Trainer(**QUIET, enable_checkpointing=False, max_epochs=2, overfit_batches=1)
    trainer.fit(model, data)
    assert model.seen["train"][0] == model.seen["train"][1]
    assert sum(map(len, trainer.predict(model, data))) == len(LETTERS)
    assert data.tokenizer.eos_token == "<|endoftext|>"


def test_two_ranks(tmp_path, byte_tokenizer):
    from lightning.fabric.plugins.environments.lightning import find_free_network_port

    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__], cwd=tmp_path, env={**os.environ, **shared, "LOCAL_RANK": str(rank)}
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=120) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    def joined(run, split, batches):
        return sorted(value for result in results for batch in result[run][split][batches] for value in batch)

    once_each = sorted([-100, *byte_tokenizer.encode(LETTERS).ids])
    assert joined("ddp", "train", slice(2)) == joined("ddp", "train", slice(2, 4)) == once_each
    assert joined("ddp", "val", slice(2)) == once_each
    assert joined("test", "test", slice(None)) == [0] + [1] * len(LETTERS)
    for result in results:
        assert result["resumed"]["train"] == result["ddp"]["train"][3:]
        assert len(result["tensor parallel"]["train"]) == 4
    assert results[0]["tensor parallel"] == results[1]["tensor parallel"]


def run_one_rank():
    ddp = {"devices": 2, "strategy": "ddp", "max_epochs": 3}
    result = {"ddp": fit(letters("tokenizer.json"), callback=keep_all("saved", every_n_train_steps=1), **ddp)}
    result["resumed"] = fit(letters("tokenizer.json"), "saved/step=3.ckpt", **ddp)
    model = Recorder()
    Trainer(**QUIET, **ddp).test(model, letters("tokenizer.json"), verbose=False)
    result["test"] = model.seen
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    result["tensor parallel"] = fit(letters("tokenizer.json"), devices=2, strategy=strategy, max_epochs=1)
    with open(f"{os.environ['LOCAL_RANK']}.json", "w") as file:
        json.dump(result, file)


if __name__ == "__main__":
    run_one_rank()
