"""Pick the back end, and check the Triton kernel against torch the first time that it is used."""

import functools
import os
import warnings

import torch

from lit_chunkce.ops.engine import run as engine
from lit_chunkce.ops.engine.arguments import Inputs, Settings
from lit_chunkce.ops.engine.device import device_kind


def choose_backend(requested: str, device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """The back end's name and the device's kind."""
    kind = device_kind(device, dtype)
    if requested == "torch" or (requested == "auto" and not _prefers_triton(device)):
        return "torch", kind
    if requested == "auto":
        return _triton_or_warn(device, dtype), kind
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(f"backend='triton' needs CUDA or ROCm tensors, or TRITON_INTERPRET=1; got device {device}.")
    if fault := _kernel_fault(device, dtype):
        raise RuntimeError(f"backend='triton' cannot be used for {dtype} on {device}: {fault}")
    return "triton", kind


# What torch.compiler.assume_constant_result does, without importing the compiler.
choose_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _prefers_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _triton_or_warn(device: torch.device, dtype: torch.dtype) -> str:
    if fault := _kernel_fault(device, dtype):
        warnings.warn(f"Using the slower torch back end for {dtype} on {device}: {fault}", stacklevel=2)
        return "torch"
    return "triton"


@functools.cache
def _kernel_fault(device: torch.device, dtype: torch.dtype) -> str:
    """Why the kernel cannot be trusted, or "" if it can."""
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for every_option in (False, True):
                inputs, settings = _sample(device, dtype, every_option)
                expected = engine.run_forward(inputs, settings)
                found = engine.run_forward(inputs, settings._replace(backend="triton"))
                for name, want, got in zip(expected._fields, expected, found, strict=True):
                    tolerance = 0.03 if dtype.itemsize < 4 else 2e-3  # leaves room for TF32 matmuls
                    if not (got.double() - want.double()).norm() <= tolerance * want.double().norm():
                        return f"the Triton kernel disagrees with torch on {name}."
    except Exception as error:  # a missing package, a compiler or a driver can each fail in its own way
        return f"the Triton kernel failed to build or run ({type(error).__name__}: {error})"
    return ""


def _sample(device: torch.device, dtype: torch.dtype, every_option: bool) -> tuple[Inputs, Settings]:
    generator = torch.Generator().manual_seed(0)
    tokens, width, words = 4, 16, 8269  # several blocks of the kernel, and a ragged end

    def draw(*shape: int) -> torch.Tensor:  # exact in any dtype, so both back ends see the same logits and ties
        return (torch.randint(-3, 4, shape, generator=generator, device="cpu") / 4).to(device, dtype)

    labels = torch.tensor([0, -100, 4100, words - 1], device=device)
    inputs = Inputs(draw(tokens, width), draw(words, width), None, labels)
    blank = {name: kind() for name, kind in Settings.__annotations__.items() if kind is not torch.dtype}
    settings = Settings(dtype, **blank)._replace(
        device_kind=device_kind(device, dtype), backend="torch", vocab_size=words, shard_width=words,
        widest_shard=words, hidden_grad=True, weight_grad=True, reduction="mean", ignore_index=-100, logit_scale=1.0,
        stats=True,
    )  # fmt: skip
    if every_option:
        inputs = inputs._replace(bias=draw(words), class_weights=draw(words) + 1)
        settings = settings._replace(label_smoothing=0.1, z_loss=0.01, softcap=8.0, rank=True, entropy=True)
    return inputs, settings
