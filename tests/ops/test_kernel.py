import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lit_chunkce import linear_cross_entropy
from lit_chunkce.ops.backends import choose as backends
from tests import reference as ref

triton_backend = pytest.importorskip("lit_chunkce.ops.backends.triton_backend")
TARGETS = ("sm_80", "sm_90", "sm_100", "gfx942")
needs_interpreter = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="runs the kernel on the CPU")


def test_they_compile_for_four_targets_without_spills_and_with_16_byte_loads():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernel.py")
    targets = json.loads(subprocess.check_output([sys.executable, script], env=environment))
    assert {target: len(variants) for target, variants in targets.items()} == dict.fromkeys(TARGETS, 7)
    for target, variants in targets.items():
        for name, found in variants.items():
            assert (found["spilled"], found["wide_loads"]) == (0, True), (target, name, found)
            assert found["wide_stores"] or name == "given 0"  # its forward writes no logit


@needs_interpreter
def test_rows_beyond_32_bit_offsets(monkeypatch):
    """Only the touched pages of the 8 GiB buffer ever exist."""
    from lit_chunkce.ops.engine.operands import Scratch

    hidden, weight, labels = ref.problem(3, 4, 100, torch.float32, ignored=0)
    linear_cross_entropy(hidden, weight, labels, backend="triton")  # the first-use check needs real buffers
    try:
        spread_out = torch.empty(2**31 + 128).as_strided((3, 100), (2**30, 1))
    except RuntimeError:
        pytest.skip("cannot reserve 8 GiB of address space")
    monkeypatch.setattr(Scratch, "logits", lambda *args, **kwargs: spread_out)
    monkeypatch.setattr(torch, "mm", lambda left, right, out: out.copy_(left @ right))
    loss = linear_cross_entropy(hidden, weight, labels, backend="triton")
    assert_close(
        ref.with_gradients(loss, hidden, weight),
        ref.with_gradients(ref.plain_loss(hidden, weight, labels), hidden, weight),
    )


@pytest.fixture
def untried_kernel(monkeypatch):
    monkeypatch.setattr(backends, "_prefers_triton", lambda device: True)
    caches = (backends._kernel_fault, backends._triton_or_warn)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@needs_interpreter
@pytest.mark.parametrize("fault", ["failed to build", "disagrees"])
def test_a_bad_kernel_is_never_used(untried_kernel, monkeypatch, recwarn, fault):
    launch = triton_backend.CrossEntropyTiles._launch

    def broken(self, rows, columns, raw, **flags):
        if fault == "failed to build":
            raise OSError("no compiler")
        launch(self, rows, columns, raw, **flags)
        raw.mul_(1.1)

    monkeypatch.setattr(triton_backend.CrossEntropyTiles, "_launch", broken)
    hidden, weight, labels = ref.problem()
    for _ in range(2):
        loss = linear_cross_entropy(hidden, weight, labels)
        assert_close(
            ref.with_gradients(loss, weight), ref.with_gradients(ref.plain_loss(hidden, weight, labels), weight)
        )
    assert sum(fault in str(warning.message) for warning in recwarn) == 1
    with pytest.raises(RuntimeError, match=fault):
        linear_cross_entropy(hidden, weight, labels, backend="triton")


@needs_interpreter
def test_auto_picks_a_good_kernel(untried_kernel):
    state = torch.get_rng_state()
    assert backends.choose_backend("auto", torch.device("cpu"), torch.float32, True)[0] == "triton"
    assert torch.equal(state, torch.get_rng_state())


def test_the_kernel_needs_a_gpu_or_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="backend='triton' needs CUDA or ROCm tensors"):
        linear_cross_entropy(*ref.problem(), backend="triton")
