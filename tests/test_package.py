"""The wheel, and what importing the package costs."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

CHECK = """
import sys

# Lightning and torchmetrics import some of these if they can, which would hide an import of ours.
heavy = ("transformers", "triton", "matplotlib", "tokenizers", "torchdata", "peft", "datasets")
sys.modules.update(dict.fromkeys(heavy))
import lightning
import lit_chunkce
for name in heavy:
    del sys.modules[name]
assert "installed" in lit_chunkce.__file__
assert all(hasattr(lit_chunkce, name) for name in lit_chunkce.__all__)

import torch
trainer = lightning.Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False)
trainer.fit(lit_chunkce.ChunkedLMModule(lit_chunkce.GPT(16)), torch.utils.data.DataLoader([torch.arange(8)]))
assert 0 < trainer.callback_metrics["train/loss"] < 4
"""


def test_the_installed_wheel_trains_and_imports_nothing_heavy(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    install = ["-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--no-index", "--target", "installed"]
    subprocess.run([sys.executable, *install, *tmp_path.glob("*.whl")], check=True)
    assert Path("installed/lit_chunkce/py.typed").is_file()
    environment = os.environ | {"PYTHONPATH": "installed"}
    subprocess.run([sys.executable, "-c", CHECK], env=environment, check=True)

    command = ["installed/bin/lightning", "fit", "--config", "long_ctx", "--print_config"]
    assert "seq_len: 8192" in subprocess.check_output(command, env=environment, text=True)
