"""These tests run on a GPU if there is one. Otherwise tests/test_standin.py runs them on the stand-in device."""

import pytest
import torch

from tests.standin_cuda import machine


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    if machine.installed and not request.node.get_closest_marker("triton"):
        # Triton's interpreter takes milliseconds for each token.
        monkeypatch.setattr("lit_chunkce.ops.backends.choose._prefers_triton", lambda device: False)


@pytest.fixture
def two_gpus(monkeypatch):
    if machine.installed:
        monkeypatch.setattr(machine, "device_count", 2)
    elif torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):  # a Trainer leaves its own device current
        yield
