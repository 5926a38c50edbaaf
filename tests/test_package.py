"""The wheel, and what importing the package costs."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent

CHECK = """
import sys
import lightning
heavy = {"transformers", "triton", "matplotlib", "tokenizers", "torchdata", "peft"} - set(sys.modules)
import lit_chunkce
assert not heavy & set(sys.modules), heavy & set(sys.modules)
assert "unpacked" in lit_chunkce.__file__
assert all(hasattr(lit_chunkce, name) for name in lit_chunkce.__all__)

from lit_chunkce.cli import main
sys.argv[1:] = ["fit", "--config", "long_ctx", "--print_config"]
main()
"""


def test_the_wheel_has_its_configs_and_imports_nothing_heavy(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("unpacked")
        assert "lit_chunkce/py.typed" in wheel.namelist()
    printed = subprocess.check_output(
        [sys.executable, "-c", CHECK], env=os.environ | {"PYTHONPATH": "unpacked"}, text=True
    )
    assert "seq_len: 8192" in printed
