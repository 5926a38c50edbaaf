import gc
import importlib.util
import os
import sys

import pytest
import torch

from tests.standin_cuda import machine

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start
torch.set_num_threads(1)

if importlib.util.find_spec("hypothesis"):  # the GPU tests run without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_and_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # seed_everything leaves them, and samplers read them
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_earlier_masks():
    """Attention stays routed while a mask lives, and a compiled model leaves its masks in cycles.

    If the collector freed them in the middle of a later test, that test's model would be compiled again.
    """
    library = sys.modules.get("transformers.modeling_utils")
    if library is not None and "get_interface" in vars(library.ALL_ATTENTION_FUNCTIONS):
        gc.collect()


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """The tests' tensors are on the CPU, where the real kernel runs in Triton's interpreter."""
    if request.param == "triton":
        pytest.importorskip("triton")
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("set TRITON_INTERPRET=1 to run the kernel on CPU tensors")
    return request.param


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu: too large for the stand-in CUDA device, or needs what it lacks")
    config.addinivalue_line("markers", "standin: looks inside the stand-in CUDA device, or changes it")
    config.addinivalue_line("markers", "triton: backend='auto' takes the Triton kernels on the stand-in too")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU; tests/test_standin.py runs it on the stand-in")
    if item.get_closest_marker("real_gpu") and machine.installed:
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("standin") and not machine.installed:
        pytest.skip("needs the stand-in CUDA device")


@pytest.fixture(params=["upcast", "native"])
def half_matmuls(request, monkeypatch):
    """Run half precision as a CPU without the hardware does, and as a GPU does."""
    from dataclasses import replace

    from lit_chunkce.ops.engine import device

    dtypes = (torch.bfloat16, torch.float16) if request.param == "native" else ()
    for kind in ("cpu", "cpu_bf16"):
        described = replace(device.DEVICES[kind], half_dtypes=dtypes, float32_out=bool(dtypes))
        monkeypatch.setitem(device.DEVICES, kind, described)
    _let_the_cpu_add_into_float32(monkeypatch)
    return request.param


def _let_the_cpu_add_into_float32(monkeypatch):
    addmm = torch.addmm

    def addmm_into_float32(total, left, right, *, out_dtype=None, **kwargs):  # the CPU lacks out_dtype
        return addmm(total, left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype), **kwargs)

    monkeypatch.setattr(torch, "addmm", addmm_into_float32)


@pytest.fixture
def like_a_gpu(monkeypatch):
    """CPU tensors take the host code's CUDA branch."""
    from lit_chunkce.ops.engine import device

    for kind in ("cpu", "cpu_bf16"):
        monkeypatch.setitem(device.DEVICES, kind, device.DEVICES["cuda"])
    _let_the_cpu_add_into_float32(monkeypatch)


@pytest.fixture(params=["cpu", "cpu_bf16"])
def cpu_kind(request, monkeypatch):
    """The host code of a CPU without and with bfloat16 hardware, whichever this one is.

    oneDNN is off: its workspace differs with the processor, and the budget leaves it out.
    """
    from lit_chunkce.ops.engine import device

    described = device.DEVICES[request.param]
    for kind in ("cpu", "cpu_bf16"):
        monkeypatch.setitem(device.DEVICES, kind, described)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
