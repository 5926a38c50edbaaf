"""Run the GPU tests and the GPU timings in under 8 minutes, and write a Markdown report.

python -m benchmarks.gpu_check [--output gpu_check.md] [SECTION ...]

It runs from a bare checkout with torch, triton, lightning, torchmetrics and pytest. Each section is a process of its
own with a time limit, so that a crash or a hang costs only that section, and is written as soon as it ends.

Peers that are not installed are skipped: quack-kernels, liger-kernel and cut-cross-entropy. For a machine without a
network, carry them along with ``pip install --target peers --no-deps liger-kernel cut-cross-entropy``, and put that
folder on PYTHONPATH. quack needs its own dependencies too.

``--rehearse`` runs the timed sections on the CPU at toy sizes, to try this program. Its figures mean nothing.
"""

import argparse
import functools
import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import lit_chunkce as lc
from benchmarks import beyond_loss
from benchmarks.loss import Case, make_inputs, run_case, step
from benchmarks.timing import one_thread_until_timed, report

ROOT = Path(__file__).parent.parent
SECONDS = 460  # for all sections together
ROUNDS = 7


@dataclass(frozen=True)
class Machine:
    device: str
    dtype: torch.dtype
    shrink: int  # every size is divided by this

    def case(self, tokens: int, width: int, vocab: int, **more: object) -> Case:
        return Case(*(size // self.shrink for size in (tokens, width, vocab)), dtype=self.dtype, **more)


def head(machine: Machine, tokens: int, width: int, vocab: int, **more: object) -> str:
    case = machine.case(tokens, width, vocab, **more)
    return f"N={case.tokens}, D={case.width}, V={case.vocab}\n\n{run_case(case, ROUNDS, machine.device)}"


def beside_the_loss(machine: Machine, *names: str) -> str:
    hidden, weight, labels = make_inputs(machine.case(4096, 2048, 128256), machine.device)
    tables = []
    for name in names:
        runs = beyond_loss.CASES[name](hidden, weight, labels)
        tables.append(f"{name}\n\n{report(runs, hidden.nbytes + weight.nbytes, ROUNDS, machine.device)}")
    return "\n\n".join([f"N={len(hidden)}, D={hidden.shape[1]}, V={len(weight)}", *tables])


def reduce_overhead(machine: Machine) -> str:
    """A small head, where the host's time shows. tests/gpu checks the results."""
    inputs = make_inputs(machine.case(1024, 768, 50257, ignored=0.3), machine.device)
    runs = {}
    for static_shapes in (False, True):
        loss = functools.partial(lc.linear_cross_entropy, static_shapes=static_shapes)
        runs[f"lit_chunkce, {static_shapes=}"] = step(loss, *inputs)
        compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
        runs[f"lit_chunkce, {static_shapes=}, compiled"] = step(compiled, *inputs)
    return report(runs, 0, ROUNDS, machine.device)


def llama_shaped(machine: Machine) -> tuple[str, torch.nn.Module]:
    """Llama-3.2-1B's width and vocabulary, with a quarter of its layers."""
    width, vocab, heads = 2048 // machine.shrink, 128256 // machine.shrink, 32 if machine.shrink == 1 else 4
    with torch.device(machine.device):
        if importlib.util.find_spec("transformers") is None:
            return "the built-in GPT", lc.GPT(vocab, width, layers=4, heads=heads).to(machine.dtype)
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            vocab_size=vocab, hidden_size=width, intermediate_size=4 * width, num_hidden_layers=4,
            num_attention_heads=heads, num_key_value_heads=heads // 4, tie_word_embeddings=True, use_cache=False,
        )  # fmt: skip
        return "transformers' Llama", LlamaForCausalLM(config).to(machine.dtype)


def whole_step(machine: Machine) -> str:
    tokens, (name, plain) = 16384 // machine.shrink, llama_shaped(machine)
    ids = torch.randint(128256 // machine.shrink, (1, tokens), device=machine.device)
    batch = {"input_ids": ids, "position_ids": torch.arange(tokens, device=machine.device)[None] % (tokens // 13)}

    def plain_loss() -> torch.Tensor:
        output = plain(**batch)
        return torch.nn.functional.cross_entropy(getattr(output, "logits", output)[0, :-1].float(), ids[0, 1:])

    def trains(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def run() -> None:
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    runs = {}
    for label, backbone in (("lit_chunkce", False), ("lit_chunkce, chunk_backbone", True)):
        module = lc.ChunkedLMModule(llama_shaped(machine)[1], chunk_backbone=backbone)
        module.configure_model()
        runs[label] = trains(module, functools.partial(module.training_step, batch))
    runs["plain"] = trains(plain, plain_loss)
    about = f"Forward, backward and AdamW of {name}, 4 layers, on one packed row of {tokens} tokens."
    return f"{about}\n\n{report(runs, 0, 3, machine.device)}"


# name: (its share of the time, what it measures)
TIMINGS: dict[str, tuple[int, Callable[[Machine], str]]] = {
    "Llama-3-8B": (5, lambda machine: head(machine, 8192, 4096, 128256, all_peers=True)),
    "Gemma-3-1B": (5, lambda machine: head(machine, 8192, 1152, 262144, all_peers=True)),
    "GPT-2": (4, lambda machine: head(machine, 8192, 768, 50257, all_peers=True)),
    "one-chunk": (2, lambda machine: head(machine, 2048, 4096, 128256)),
    "frozen": (2, lambda machine: head(machine, 8192, 4096, 128256, ignored=0.7, trained=False)),
    "whole-step": (6, whole_step),
    "distillation": (4, lambda machine: beside_the_loss(machine, "distillation")),
    "post-training": (3, lambda machine: beside_the_loss(machine, "policy", "top", "soft")),
    "reduce-overhead": (4, reduce_overhead),
}


def sections(rehearse: bool) -> dict[str, tuple[int, list[str]]]:
    """Each section's share of the time, and its command. The monitor's checks are among the tests."""
    tests = {
        path.stem: (
            10 if path.stem == "test_gpu" else 4,
            [sys.executable, "-m", "pytest", "-q", "--tb=line", str(path)],
        )
        for path in sorted((ROOT / "tests" / "gpu").glob("test_*.py"))
    }
    command = [sys.executable, "-m", "benchmarks.gpu_check", *["--rehearse"] * rehearse, "--measure"]
    return ({} if rehearse else tests) | {name: (share, [*command, name]) for name, (share, _) in TIMINGS.items()}


def run_sections(title: str, chosen: dict[str, tuple[int, list[str]]], output: Path, seconds: float) -> int:
    """Returns how many failed. Time that a section leaves over goes to the later ones."""
    deadline, failures = time.monotonic() + seconds, 0
    shares_left = sum(share for share, _ in chosen.values())
    output.write_text(f"# {title}\n", encoding="utf-8")
    for name, (share, command) in chosen.items():
        limit, shares_left = (deadline - time.monotonic()) * share / shares_left, shares_left - share
        try:
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=limit, check=False)
            failed, body = done.returncode != 0, done.stdout.strip()
            if failed:
                body = f"FAILED\n\n```text\n{(done.stdout + done.stderr).strip()[-3000:]}\n```"
        except subprocess.TimeoutExpired:
            failed, body = True, f"FAILED: not finished after {limit:.0f} s."
        failures += failed
        print(section := f"\n## {name}\n\n{body}", flush=True)
        with output.open("a", encoding="utf-8") as file:
            print(section, file=file)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections(rehearse=False))}")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.md"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--measure", choices=list(TIMINGS), help="print one timed section, in this process")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        print("gpu_check needs a CUDA or ROCm device, and this torch sees none.", file=sys.stderr)
        return 2
    if args.measure:
        one_thread_until_timed()
        machine = Machine("cpu", torch.float32, 64) if args.rehearse else Machine("cuda", torch.bfloat16, 1)
        print(TIMINGS[args.measure][1](machine))
        return 0
    known = sections(args.rehearse)
    if unknown := [name for name in args.sections if name not in known]:
        parser.error(f"no section is called {unknown[0]}")
    title = "A rehearsal on the CPU" if args.rehearse else f"{torch.cuda.get_device_name()}, bfloat16"
    chosen = {name: known[name] for name in args.sections or known}
    return int(run_sections(f"{title}, torch {torch.__version__}", chosen, args.output, SECONDS) > 0)


if __name__ == "__main__":
    sys.exit(main())
