"""What each format version wrote must still open. A folder in stored/ holds one tiny run, and never changes."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

from lit_chunkce import ChunkedLMModule, TextDataModule, cli
from tests import toys

VERSIONS = sorted(Path(__file__).with_name("stored").glob("v*"))
# A LoRA without its base, saved by a validation inside an accumulation window. Its log starts after the checkpoint.
# That of format 3 was made in another folder, and has the checkpoint's export beside it.
RUNS = [*VERSIONS, *sorted(Path(__file__).with_name("stored").glob("checkpoint-v*"))]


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


def test_a_checkpoint_of_format_3_knows_what_it_is_and_its_export_opens(tmp_path, monkeypatch):
    shutil.copytree(RUNS[0].with_name("checkpoint-v3"), tmp_path, dirs_exist_ok=True)
    module, ids = ChunkedLMModule.load_from_checkpoint("step2.ckpt").eval(), toys.make_batch()["input_ids"]
    data = TextDataModule(test_sources={"notes": "notes.jsonl"}, tokenizer="tokenizer.json", add_bos=True)
    with pytest.warns(UserWarning, match=r"4 document\(s\) are not scored, as they were trained on"):
        toys.trainer().test(module, data, verbose=False)

    def export():
        monkeypatch.setattr(sys, "argv", ["lightning", "export", "--ckpt_path", "step2.ckpt", "-o", "export"])
        cli.main()

    def check_export():
        found = transformers.AutoModelForCausalLM.from_pretrained("export")(ids).logits
        torch.testing.assert_close(found, module.model(ids).logits, rtol=1e-4, atol=1e-4)
        return transformers.AutoTokenizer.from_pretrained("export")("Entry 1").input_ids

    monkeypatch.setattr(os, "environ", os.environ.copy())
    tokens = check_export()
    for name in ("notes.jsonl", "tokenizer.json", "config.yaml", "export/tokenizer.json"):
        os.remove(name)
    export()  # the folder's note says that it is this run's
    assert check_export() == tokens
    note = Path("export/lit_chunkce.json")
    note.write_text(json.dumps(json.loads(note.read_text()) | {"version": 1000}))
    with pytest.raises(ValueError, match=r"is 1000.*upgrade"):
        export()
