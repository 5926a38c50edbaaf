"""What a device can do, as a value, so that any device's host code can run on any machine."""

import functools
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Device:
    accelerator: bool
    budget: int  # default scratch bytes
    max_rows: int  # more tokens a chunk gain nothing
    fast_rows: int  # with fewer, a fourth matmul costs less than the small chunks do
    tile: int  # words that torch's element-wise operations take at once
    sample_tile: int  # sampled words that make a fast matmul
    half_dtypes: tuple[torch.dtype, ...]  # others are upcast to float32, a tile at a time
    float32_out: bool  # a half-precision matmul can add into a float32 result

    def matmul_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype.itemsize >= 4 or dtype in self.half_dtypes else torch.float32


_CPU = Device(
    accelerator=False, budget=120 * 2**20, max_rows=512, fast_rows=96, tile=8192, sample_tile=256, half_dtypes=(),
    float32_out=False,
)  # fmt: skip
# A chunk's share of a gradient can overflow float16, so float16 matmuls need a float32 result.
_ACCELERATOR = Device(
    accelerator=True, budget=1000 * 2**20, max_rows=8192, fast_rows=512, tile=8192, sample_tile=2048,
    half_dtypes=(torch.bfloat16,), float32_out=False,
)  # fmt: skip

DEVICES = {
    "cpu": _CPU,
    "cpu_bf16": replace(_CPU, half_dtypes=(torch.bfloat16,)),
    "accelerator": _ACCELERATOR,
    "cuda": replace(_ACCELERATOR, half_dtypes=(torch.bfloat16, torch.float16), float32_out=True),
}


@functools.cache
def device_kind(device: torch.device, dtype: torch.dtype) -> str:
    """The key in ``DEVICES`` that describes ``device``."""
    if device.type == "cpu":
        return "cpu_bf16" if torch.cpu._is_avx512_bf16_supported() else "cpu"
    if device.type == "cuda" and (dtype.itemsize >= 4 or _adds_into_float32(device, dtype)):
        return "cuda"
    return "accelerator"


def _adds_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Older cards and some ROCm builds lack this matmul, so try it."""
    operand = torch.ones(16, 16, device=device, dtype=dtype)
    total = torch.full((16, 16), 4097.0, device=device, dtype=torch.float32)  # no half dtype holds 4097 + 16
    try:
        torch.addmm(total, operand, operand, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return bool((total == 4113).all())
