"""Without a GPU, tests/gpu runs here, in one process that has the stand-in CUDA device."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.standin_cuda import why_unavailable


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs in this process")
@pytest.mark.skipif(bool(why_unavailable()), reason=why_unavailable())
@pytest.mark.timeout(1200)
def test_the_gpu_tests_pass_on_the_stand_in():
    command = [sys.executable, "-m", "tests.standin_cuda", "pytest", "-q", "--tb=short", "tests/gpu"]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout)
