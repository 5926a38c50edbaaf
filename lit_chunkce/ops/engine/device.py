"""What a device can do, as a value, so that any device's host code can run on any machine."""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Device:
    accelerator: bool  # reading a value means waiting for it, and matmuls want aligned operands
    budget: int  # default scratch bytes
    max_rows: int  # more tokens a chunk gain nothing
    fast_rows: int  # with fewer, a fourth matmul costs less than the small chunks do
    tile: int  # vocabulary entries that torch's element-wise operations take at once
    stretch: int  # how many times taller or wider than max_rows × tile a tile may be, at the same area
    sample_tile: int  # sampled entries that make a fast matmul
    half_dtypes: tuple[torch.dtype, ...]  # others are upcast to float32, a tile at a time
    float32_out: bool  # a half-precision matmul can add into a float32 result


_CPU = Device(
    accelerator=False, budget=120 * 2**20, max_rows=512, fast_rows=96, tile=8192, stretch=4, sample_tile=256,
    half_dtypes=(), float32_out=False,
)  # fmt: skip
# A chunk's share of a gradient can overflow float16, so float16 matmuls need a float32 result.
_ACCELERATOR = Device(
    accelerator=True, budget=1000 * 2**20, max_rows=8192, fast_rows=512, tile=8192, stretch=1, sample_tile=2048,
    half_dtypes=(torch.bfloat16,), float32_out=False,
)  # fmt: skip

DEVICES = {
    "cpu": _CPU,
    "cpu_bf16": replace(_CPU, half_dtypes=(torch.bfloat16,)),
    "accelerator": _ACCELERATOR,
    "cuda": replace(_ACCELERATOR, half_dtypes=(torch.bfloat16, torch.float16), float32_out=True),
}
