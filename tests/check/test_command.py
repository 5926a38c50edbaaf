"""``lightning check`` and its exit status."""

import json
import sys
from pathlib import Path

import pytest
import torch
from lightning import LightningDataModule

from lit_chunkce import cli
from tests import toys, zoo


class Data(LightningDataModule):
    """Only its third batch is packed."""

    def train_dataloader(self):
        ids = torch.arange(40)[None]
        return toys.loader([{"input_ids": ids, "position_ids": ids % length} for length in (40, 40, 17)])


def model(name: str) -> torch.nn.Module:
    return zoo.Model(name)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(command, name, *flags):
        given = {"model": {"class_path": f"{__name__}.model", "init_args": {"name": name}}}
        arguments = ["--model", json.dumps(given), "--data", f"{__name__}.Data", "--trainer.accelerator=cpu", *flags]
        monkeypatch.setattr(sys, "argv", ["lightning", command, *arguments])
        monkeypatch.setattr(sys, "excepthook", lambda *_: None)
        try:
            cli.main()
        except SystemExit as end:
            return end.code, "".join(capsys.readouterr())
        return 0, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("name", "flag", "status", "text"),
    [
        ("nothing", "--trainer.precision=bf16-mixed", 0, "bfloat16 autocast"),
        ("gated_running_sum", "--model.document_isolation=model", 1, "3 documents of up to 17 tokens"),
        ("nothing", "--model.gradient_tolerance=0.1", 2, "Not compared: gradient_tolerance"),
        ("nothing", "--max_tokens=0", 2, "error: max_tokens"),
    ],
)
def test_the_status_says_what_was_found_and_nothing_is_written(run, name, flag, status, text):
    found, output = run("check", name, flag)
    assert (found, text in output) == (status, True), output
    assert not list(Path().iterdir())


def test_a_finished_runs_checkpoint(run):
    assert run("fit", "nothing", "--trainer.max_epochs=2", "--model.learning_rate=0.1")[0] == 0
    files = sorted(Path().rglob("*"))
    status, output = run(
        "check", "nothing", "--model.learning_rate=0.1", "--ckpt_path", str(next(Path().rglob("*.ckpt")))
    )
    assert (status, "PASSED" in output) == (0, True), output
    assert sorted(Path().rglob("*")) == files
