"""Run the GPU tests, then time the loss at three real head sizes, and write a Markdown table.

python -m benchmarks.gpu_check [--output gpu_check.md]

It runs from a bare checkout with torch, triton, lightning, torchmetrics and pytest, and skips missing peers.
"""

import argparse
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.loss import Case, run_case

HEADS = {"Llama-3-8B": (4096, 128256), "Gemma-3-1B": (1152, 262144), "GPT-2": (768, 50257)}
TIME_LIMIT = 420  # seconds; no case starts after this


def cases() -> dict[str, Case]:
    trained = {
        name: Case(8192, width, words, all_peers=True, dtype=torch.bfloat16) for name, (width, words) in HEADS.items()
    }
    frozen = replace(trained["Llama-3-8B"], ignored=0.7, trained=False)
    return trained | {"Llama-3-8B, 70% ignored, frozen head": frozen}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_check.md"))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print("gpu_check needs a CUDA or ROCm device, and this torch sees none.", file=sys.stderr)
        return 2

    start = time.monotonic()
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu"]
    failed = subprocess.run(command, cwd=Path(__file__).parent.parent, check=False).returncode
    sections = [
        f"# {torch.cuda.get_device_name()}, torch {torch.__version__}",
        f"The GPU tests {'FAILED' if failed else 'passed'}. Times are forward plus backward, in bfloat16.",
    ]
    for name, case in cases().items():
        late = time.monotonic() - start > TIME_LIMIT
        body = "Skipped: out of time." if late else run_case(case, args.rounds, "cuda")
        sections.append(f"## {name}: N={case.tokens}, D={case.width}, V={case.words}\n\n{body}")
        print(sections[-1], flush=True)
        args.output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return failed


if __name__ == "__main__":
    sys.exit(main())
