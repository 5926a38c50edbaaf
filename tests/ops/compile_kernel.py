"""Compile the row kernel for GPUs that are not there, and print what came out as JSON.

It is a program of its own because the other tests switch Triton to its interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lit_chunkce.ops.backends.triton_backend import BLOCK, WARPS
from lit_chunkce.ops.backends.triton_kernel import row_kernel

TARGETS = {f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (80, 90, 100)} | {
    "gfx942": GPUTarget("hip", "gfx942", 64)
}
FLAGS = ("SUMS", "RANK", "GRADIENT", "PREDICT", "ENTROPY", "SMOOTHING", "SOFTCAP")
VARIANTS = {
    "training": ("bf16", {"SUMS", "GRADIENT", "PREDICT"}),
    "evaluation": ("fp32", {"SUMS", "PREDICT"}),
    "backward": ("fp16", {"GRADIENT", "SOFTCAP"}),
    "everything": ("bf16", set(FLAGS)),
}


def build(target, dtype, flags):
    vectors = {"bias": "*fp32", "banned": "*i1", "class_weights": "*fp32"}
    constants = {flag: flag in flags for flag in FLAGS} | {"BLOCK": BLOCK}
    constants |= {} if len(flags) == len(FLAGS) else dict.fromkeys(vectors)
    types = {"logits": f"*{dtype}", **vectors, **dict.fromkeys(("labels", "predictions", "ranks"), "*i64")}
    types |= dict.fromkeys(("constants", "table", "coefficients"), "*fp32")
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in row_kernel.arg_names}
    aligned = ["logits", "row_stride", "padded_words", *(name for name in vectors if name not in constants)]
    attributes = {(row_kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    return triton.compile(ASTSource(row_kernel, signature, constants, attributes), target, {"num_warps": WARPS})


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
    print(json.dumps({name: describe(build(TARGETS[sys.argv[1]], *variant)) for name, variant in VARIANTS.items()}))
