"""A first try on a GPU: check and time the package in under ten minutes, and write a Markdown report.

python -m benchmarks.gpu_check [--output gpu_check.md] [SECTION ...]

It runs from a bare checkout, with torch, Lightning and transformers. Each section is a process of its own with a time
limit, so a crash or a hang costs only that section. Each line goes into the report as soon as it is printed.

What cannot be imported is skipped, and the report says so: pytest, and the peers liger-kernel, cut-cross-entropy and
quack-kernels. For a machine without a network, carry them along with
``pip install --target peers --no-deps liger-kernel cut-cross-entropy``, and put that folder on PYTHONPATH.

``--standin`` tries this program at toy sizes on the tests' stand-in device. Its figures mean nothing.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parent.parent
SECONDS = 570  # for all sections together
# Each section's own limit in seconds, the most telling first. All but "tests" are functions in gpu_sections.py.
LIMITS = {
    "machine": 45,
    "training": 90,
    "llama_3_8b": 120,
    "gemma_3_1b": 100,
    "long_row": 45,
    "plan": 90,
    "two_cards": 90,
    "whole_step": 60,
    "tests": 180,
    "other_heads": 60,
    "other_objectives": 90,
    "reduce_overhead": 60,
}


def command_of(name: str, standin: bool) -> list[str]:
    python = [sys.executable, "-u", "-m", *["tests.standin_cuda"] * standin]
    if name != "tests":
        return [*python, "benchmarks.gpu_sections", name, *["--standin"] * standin]
    if importlib.util.find_spec("pytest") is None:
        return [sys.executable, "-c", "print('Skipped: pytest is not installed.')"]
    return [*python, "pytest", "-rfEs", "--tb=line", "--no-header", "--disable-warnings", "tests/gpu"]


def run_section(command: list[str], limit: float, write: Callable[[str], None]) -> bool:
    """Whether it passed. Its errors are shown only if it did not."""
    timed_out = threading.Event()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8", errors="replace",
            start_new_session=True,
        )  # fmt: skip

        def kill() -> None:  # with its children, such as compilers, which would keep the pipe open
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(limit, lambda: (timed_out.set(), kill()))
        timer.start()
        try:
            with process.stdout:
                for line in process.stdout:
                    write(line)
            process.wait()
        finally:
            timer.cancel()
            kill()
        if process.returncode:
            errors.seek(0)
            reason = f"not finished after {limit:.0f} s" if timed_out.is_set() else f"status {process.returncode}"
            write(f"\nFAILED: {reason}.\n\n```text\n{errors.read().strip()[-3000:]}\n```\n")
    return process.returncode == 0


def run_sections(title: str, chosen: dict[str, tuple[float, list[str]]], output: Path, seconds: float) -> int:
    """``chosen`` has each section's limit and command. Returns how many did not pass."""
    deadline, failures = time.monotonic() + seconds, 0
    with output.open("w", encoding="utf-8") as report:

        def write(text: str) -> None:
            for file in (report, sys.stdout):
                print(text, end="", file=file, flush=True)

        write(f"# {title}\n")
        for name, (limit, command) in chosen.items():
            write(f"\n## {name}\n\n")
            if (left := deadline - time.monotonic()) <= 0:
                write(f"Not run, as the time is up. Run it alone: python -m benchmarks.gpu_check {name}\n")
            failures += left <= 0 or not run_section(command, min(limit, left), write)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(LIMITS)}")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.md"))
    parser.add_argument("--standin", action="store_true")
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies every time limit")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in LIMITS]:
        parser.error(f"no section is called {unknown[0]}")
    if not args.standin and not importlib.import_module("torch").cuda.is_available():
        print("gpu_check needs a CUDA or ROCm device, and this torch sees none.", file=sys.stderr)
        return 2
    chosen = {name: (LIMITS[name] * args.patience, command_of(name, args.standin)) for name in args.sections or LIMITS}
    title = "gpu_check on the stand-in device, at toy sizes" if args.standin else "gpu_check"
    return int(run_sections(title, chosen, args.output, SECONDS * args.patience) > 0)


if __name__ == "__main__":
    sys.exit(main())
