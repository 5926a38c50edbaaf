"""Compile the kernels for GPUs that are not there, and print what came out as JSON.

It is a program of its own because the other tests switch Triton to its interpreter. The variants are the launches that
the host code itself makes, for bfloat16 and float16 tensors on a described CUDA device.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lit_chunkce.ops.backends import triton_backend
from lit_chunkce.ops.engine.arguments import Inputs, Settings, Upstream
from lit_chunkce.ops.engine.run import run_backward, run_forward

TARGETS = {f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (80, 90, 100)} | {
    "gfx942": GPUTarget("hip", "gfx942", 64)
}
TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.int64: "i64", torch.bool: "i1"}
EVERY_OPTION = {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 9.0, "logit_scale": 2.0}
VARIANTS = {
    "training": (torch.bfloat16, {"with_predictions": True}),
    "everything": (torch.float16, EVERY_OPTION | {"with_predictions": True, "with_rank": True, "with_entropy": True}),
    "given": (torch.bfloat16, {"reduction": "none"}),
    "forward_kl": (torch.bfloat16, {"divergence": "forward_kl"}),
    "reverse_kl": (torch.bfloat16, {"divergence": "reverse_kl"}),
    "jsd": (torch.bfloat16, EVERY_OPTION | {"divergence": "jsd", "temperature": 2.0, "hard_label_weight": 0.5}),
}


def launches(name, dtype, options):
    """(kernel, arguments by name) for each launch of one call."""
    seen = []

    class Recorder:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **named: seen.append(
                (self.kernel, dict(zip(self.kernel.arg_names, args, strict=False)) | named)
            )

    kernels = triton_backend.row_kernel, triton_backend.divergence_kernel
    triton_backend.row_kernel, triton_backend.divergence_kernel = map(Recorder, kernels)
    hidden, weight, labels = torch.zeros(4, 16, dtype=dtype), torch.zeros(160, 16, dtype=dtype), torch.arange(4)
    inputs = Inputs(hidden, weight, None, None, None, labels)
    if "softcap" in options:
        inputs = inputs._replace(bias=weight[:, 0], banned=weight[:, 0].bool(), class_weights=torch.ones(160))
    if "divergence" in options:
        inputs = inputs._replace(teacher_hidden=hidden, teacher_weight=weight)
    if name == "given":
        inputs = inputs._replace(hidden=torch.zeros(4, 2, 160, dtype=dtype)[:, 0], weight=None)
    needs_grad = (True, False, False, False, False)
    settings = Settings(dtype, "cuda", "triton", 160, 0, 160, 160, needs_grad, static_shapes=name == "given", **options)
    addmm, torch.addmm = torch.addmm, lambda total, *args, **kwargs: total  # the CPU lacks out_dtype
    out = run_forward(inputs, settings)
    if name == "given":
        run_backward(inputs, settings, 4, out.row_sums, Upstream(out.loss))
    torch.addmm, (triton_backend.row_kernel, triton_backend.divergence_kernel) = addmm, kernels
    return seen[-1:] if "divergence" in options else seen


def build(target, kernel, arguments):
    """As Triton's launcher would: None is a constant, and what is a multiple of 16 is marked, if it may be."""
    warps, signature, constants, attributes = arguments.pop("num_warps"), {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if value is None or parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else "i32"
        if not parameter.do_not_specialize and (value.data_ptr() if torch.is_tensor(value) else value) % 16 == 0:
            attributes[index,] = [["tt.divisibility", 16]]
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, {"num_warps": warps})


def describe(kernel):
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        spilled = int(re.search(r"\.vgpr_spill_count:\s+(\d+)", code)[1])
        return {"spilled": spilled, "wide_loads": "load_dwordx4" in code, "wide_stores": "store_dwordx4" in code}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    code = kernel.asm["ptx"]
    return {
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32", code)) and not re.search(r"ld\.global\S*\.b16", code),
        "wide_stores": bool(re.search(r"st\.global\S*\.v4\.b32", code)),
    }


if __name__ == "__main__":
    calls = {
        f"{name} {number}": call
        for name, variant in VARIANTS.items()
        for number, call in enumerate(launches(name, *variant))
    }
    found = {
        target: {
            name: describe(build(TARGETS[target], kernel, dict(arguments)))
            for name, (kernel, arguments) in calls.items()
        }
        for target in sys.argv[1:] or TARGETS
    }
    print(json.dumps(found))
