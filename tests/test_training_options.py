"""The module's options for its optimizer, schedule and prefixes, from the command line and from a saved config."""

from pathlib import Path

import torch

from tests.commands import _cache, column, in_process, pretrained  # noqa: F401


def test_muon_wsd_and_shared_prefixes_run_and_resume_from_the_saved_config(in_process, pretrained):  # noqa: F811
    flags = ["--model.optimizer=muon", "--model.schedule=wsd", "--model.decay_steps=2", "--model.share_prefixes=true"]
    in_process("fit", "--config=finetune", *pretrained, *flags, "--data.seq_len=32", "--trainer.max_steps=4")
    run = Path("runs/finetune/version_0")
    rates = list(column(run, "lr-MuonWithAdamW/pg1").values())
    assert rates[0] == rates[2] > rates[3]
    in_process("fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=5")
    saved = torch.load(max(Path("runs").rglob("*.ckpt"), key=lambda path: path.stat().st_mtime), weights_only=True)
    assert saved["hyper_parameters"]["share_prefixes"]
    assert saved["optimizer_states"][0]["state"][0]["step"] == 5
