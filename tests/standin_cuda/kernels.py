"""Kernels that the CPU lacks: the matmul that adds half precision into float32, and Triton's."""

import collections
import functools
import importlib.util

import torch

from tests.standin_cuda import machine

calls = collections.Counter()  # how often each emulated operator ran, by its name in aten
_aten = torch.library.Library("aten", "IMPL")


def on_host(tensor):
    """The same memory as a CPU tensor. Reading it does not count as a wait."""
    return torch.ops.standin_cuda.on_host(tensor)


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def register(name, kernel):
    @functools.wraps(kernel)
    def counted(*args, **kwargs):
        calls[name] += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            return kernel(*args, **kwargs)

    _aten.impl(name, counted, "CUDA")


def addmm_into_float32(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    require(total.device == left.device == right.device == out.device, "Expected all tensors to be on the same device")
    require(left.dtype == right.dtype, "mat1 and mat2 must have the same dtype")
    require(total.dtype == out.dtype == out_dtype == torch.float32, "self and out must have out_dtype")
    require(left.dtype != torch.bfloat16 or machine.capability >= (8, 0), "needs compute capability 8.0 or higher")
    torch.addmm(on_host(total), on_host(left).float(), on_host(right).float(), beta=beta, alpha=alpha, out=on_host(out))
    return out


def _interpret_triton_in_place():
    """The interpreter would copy whole storages to the host and back, and each copy would count as a wait."""
    from triton.runtime.interpreter import GridExecutor

    def view_arguments(executor, args, kwargs):
        def view(value):
            if not torch.is_tensor(value):
                return value
            require(value.is_cuda, "Pointer argument cannot be accessed from Triton (cpu tensor?)")
            require(value.device.index == torch.cuda.current_device(), "Triton launches on the current device")
            return on_host(value)

        return [view(value) for value in args], {name: view(value) for name, value in kwargs.items()}

    GridExecutor._init_args_hst = view_arguments
    GridExecutor._restore_args_dev = lambda *args: None


def install():
    register("addmm.dtype_out", addmm_into_float32)
    if importlib.util.find_spec("triton"):
        _interpret_triton_in_place()
