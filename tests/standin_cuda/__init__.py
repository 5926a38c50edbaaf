"""A stand-in "cuda" device for the CPU build of torch, so that tests take CUDA's branches without a GPU.

It has CUDA's rules about devices, allocator statistics, waits and attention back ends, but the CPU's arithmetic.
docs/gpu.md says what a pass on it shows. Run any module on it, from the repository's root:

    python -m tests.standin_cuda pytest tests/gpu
    python -m tests.standin_cuda lit_chunkce fit --config long_ctx --data.seq_len 64

build.py compiles the device itself, from csrc/. runtime.py supplies ``torch.cuda``. attention.py, kernels.py and
collectives.py emulate the operators that only CUDA has.
"""

import ctypes
import os
import sys
from dataclasses import dataclass

from tests.standin_cuda.build import build, why_unavailable


@dataclass
class Machine:
    """What the stand-in pretends to be. A test changes a field with ``monkeypatch.setattr(machine, ...)``."""

    installed: bool = False
    device_count: int = 1  # at most 2
    capability: tuple[int, int] = (9, 0)
    allocator_backend: str = "native"


machine = Machine()


def install():
    """Add the device to this process. It cannot be taken away again."""
    if reason := why_unavailable():
        raise RuntimeError(f"Cannot go on: {reason}.")
    if "torch" in sys.modules:
        raise RuntimeError("Install the stand-in CUDA device before torch is imported.")
    os.environ["TRITON_INTERPRET"] = "1"
    library = ctypes.CDLL(str(build()))

    from tests.standin_cuda import attention, collectives, kernels, runtime

    runtime.install(library)
    kernels.install()
    attention.install()
    collectives.install()
    machine.installed = True
