"""Pick the back end and describe the device. The Triton kernels are checked against torch on first use."""

import functools
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from lit_chunkce._compat.operators import cpu_has_bfloat16
from lit_chunkce.ops.device_profile import assumed_profile
from lit_chunkce.ops.engine.arguments import Inputs, Settings
from lit_chunkce.ops.engine.run import run_forward

T = TypeVar("T")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, has_values: bool) -> tuple[str, str]:
    """The back end's name and the device's kind. Nothing is tried on a device whose tensors hold no values."""
    if (profile := assumed_profile()) is not None:
        device, has_values = profile.device, False
    has_values = has_values and (device.type != "cuda" or torch.cuda.is_available())
    kind = _device_kind(device, dtype, has_values)
    if requested == "torch" or (requested == "auto" and not _prefers_triton(device)):
        return "torch", kind
    if not has_values:
        return "triton", kind
    if requested == "auto":
        return _triton_or_warn(device, dtype), kind
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(f"backend='triton' needs CUDA or ROCm tensors, or TRITON_INTERPRET=1; got device {device}.")
    if fault := _kernel_fault(device, dtype):
        raise RuntimeError(f"backend='triton' cannot be used for {dtype} on {device}: {fault}")
    return "triton", kind


def _prefers_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def _in_a_thread(device: torch.device, probe: Callable[[], T]) -> T:
    """A new thread has none of the caller's modes: autocast, a default device, fake tensors or a compiler's trace."""
    with ThreadPoolExecutor(1) as pool:
        if device.type == "cuda":  # its current device would be the first
            pool.submit(torch.cuda.set_device, device).result()
        return pool.submit(probe).result()


@functools.cache
def _device_kind(device: torch.device, dtype: torch.dtype, has_values: bool) -> str:
    """The key in ``DEVICES`` that describes ``device``."""
    if device.type == "cpu":
        return "cpu_bf16" if cpu_has_bfloat16() else "cpu"
    if device.type != "cuda":
        return "accelerator"
    if dtype.itemsize >= 4 or not has_values or _in_a_thread(device, lambda: _adds_into_float32(device, dtype)):
        return "cuda"
    return "accelerator"


def _adds_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Older cards and some ROCm builds lack this matmul, so try it: first storing, then adding."""
    operand = torch.ones(16, 16, device=device, dtype=dtype)
    total = torch.full((16, 16), torch.nan, device=device, dtype=torch.float32)
    try:
        torch.addmm(total, operand, operand, beta=0, out_dtype=torch.float32, out=total)
        torch.addmm(total.add_(4097), operand, operand, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return bool((total == 4129).all())  # no half dtype holds this


@functools.cache
def _triton_or_warn(device: torch.device, dtype: torch.dtype) -> str:
    if fault := _kernel_fault(device, dtype):
        warnings.warn(f"Using the slower torch back end for {dtype} on {device}: {fault}", stacklevel=2)
        return "torch"
    return "triton"


@functools.cache
def _kernel_fault(device: torch.device, dtype: torch.dtype) -> str:
    """Why the kernels cannot be trusted, or "" if they can."""

    def compare() -> str:
        for inputs, settings in _samples(device, dtype):
            expected = run_forward(inputs, settings)
            found = run_forward(inputs, settings._replace(backend="triton"))
            for name, want, got in zip(expected._fields, expected, found, strict=True):
                tolerance = 0.03 if dtype.itemsize < 4 else 2e-3  # leaves room for TF32 matmuls
                if not (got.double() - want.double()).norm() <= tolerance * want.double().norm():
                    return f"the Triton kernel disagrees with torch on {name}."
        return ""

    try:
        return _in_a_thread(device, compare)
    except Exception as error:  # a missing package, a compiler or a driver can each fail in its own way
        return f"the Triton kernel failed to build or run ({type(error).__name__}: {error})"


def _samples(device: torch.device, dtype: torch.dtype) -> list[tuple[Inputs, Settings]]:
    """The usual loss, the loss with every option, and a divergence."""
    generator = torch.Generator().manual_seed(0)
    tokens, width, vocab = 4, 16, 8269  # several blocks of the kernel, and a ragged end

    def sample(*shape: int) -> torch.Tensor:  # exact in any dtype, so both back ends see the same logits and ties
        return (torch.randint(-3, 4, shape, generator=generator, device="cpu") / 4).to(device, dtype)

    labels = torch.tensor([0, -100, 4100, vocab - 1], device=device)
    inputs = Inputs(sample(tokens, width), sample(vocab, width), None, None, None, labels)
    assert inputs.weight is not None
    inputs.hidden[0], inputs.weight[-2] = (
        0.75,
        4,
    )  # this logit comes late and far above the rest, which rescales the row
    settings = Settings(
        dtype, _device_kind(device, dtype, True), "torch", vocab, 0, vocab, vocab, (True, True, False, False, False),
        chunk_size=3, with_predictions=True,
    )  # fmt: skip
    return [
        (inputs, settings),
        (
            inputs._replace(bias=sample(vocab), class_weights=sample(vocab) + 1),
            settings._replace(label_smoothing=0.1, z_loss=0.01, softcap=8.0, with_rank=True, with_entropy=True),
        ),
        (
            inputs._replace(teacher_hidden=sample(tokens, width), teacher_weight=sample(vocab, width)),
            settings._replace(divergence="forward_kl"),
        ),
    ]
