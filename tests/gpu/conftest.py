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


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with a pretrained model and real text. The token cache is in it too."""
    pytest.importorskip("transformers")
    from tests.gpu.runs import write_model_and_data

    folder = tmp_path_factory.mktemp("files")
    write_model_and_data(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_CHUNKCE_CACHE", str(folder / "cache"))
        yield folder
