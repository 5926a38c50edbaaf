"""What each format version wrote must still open. A folder in stored/ holds one tiny run, and never changes."""

import csv
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from lit_chunkce import ChunkedLMModule, TextDataModule, cli

VERSIONS = sorted(Path(__file__).with_name("stored").glob("v*"))
# A LoRA without its base, saved by a validation inside an accumulation window. Its log starts after the checkpoint.
RUNS = [*VERSIONS, Path(__file__).with_name("stored") / "checkpoint-v2"]


@pytest.fixture(params=RUNS, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return request.param


def logged_after_step_2(path):
    rows = [row for row in csv.DictReader(Path(path).read_text().splitlines()) if int(row["step"]) >= 2]
    cells = [(row["step"], key, value) for row in rows for key, value in row.items()]
    return {(step, key): float(value) for step, key, value in cells if value and key.startswith(("train/", "val/"))}


@pytest.mark.filterwarnings("error:This checkpoint will not resume exactly")
def test_the_saved_config_resumes_the_checkpoint_as_the_run_went_on(stored, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lightning", "fit", "--config", "config.yaml", "--ckpt_path", "step2.ckpt"])
    monkeypatch.setattr(os, "environ", os.environ.copy())
    cli.main()
    expected, found = logged_after_step_2("metrics.csv"), logged_after_step_2("runs/stored/version_0/metrics.csv")
    assert ("3", "val/loss") in expected
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_the_checkpoint_loads_alone_and_a_newer_one_is_refused(stored):
    checkpoint = torch.load("step2.ckpt", weights_only=True)
    loaded = ChunkedLMModule.load_from_checkpoint("step2.ckpt").state_dict()
    torch.testing.assert_close({key: loaded[key] for key in checkpoint["state_dict"]}, checkpoint["state_dict"])
    torch.save(checkpoint | {"lit_chunkce_format": 1000}, "newer.ckpt")
    with pytest.raises(ValueError, match=r"format is 1000.*upgrade"):
        ChunkedLMModule.load_from_checkpoint("newer.ckpt")
    with pytest.raises(ValueError, match=r"data state is 1000.*upgrade"):
        TextDataModule({"notes": "notes.jsonl"}).load_state_dict(checkpoint["TextDataModule"] | {"version": 1000})
