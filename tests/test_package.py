"""The wheel, and what importing the package costs."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

CHECK = """
import builtins, sys
import lightning

# Lightning and torchmetrics load some of these themselves, so look at who asks for them too.
heavy = {"transformers", "triton", "matplotlib", "tokenizers", "torchdata", "peft", "datasets"}
before, asked, real_import = set(sys.modules), set(), builtins.__import__
def watched(name, globals=None, *args, **kwargs):
    if (globals or {}).get("__name__", "").startswith("lit_chunkce"):
        asked.add(name.partition(".")[0])
    return real_import(name, globals, *args, **kwargs)
builtins.__import__ = watched
import lit_chunkce
builtins.__import__ = real_import
assert "torch" in asked
assert not heavy & (asked | set(sys.modules) - before), heavy & (asked | set(sys.modules) - before)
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
