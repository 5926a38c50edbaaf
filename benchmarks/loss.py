"""Time and memory of the loss, forward plus backward, beside its peers and the bare matmuls.

python -m benchmarks.loss [--rounds 3] [--no-peers] [CASE ...]
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.timing import fastest, one_thread_until_timed, report
from lit_chunkce import linear_cross_entropy


@dataclass(frozen=True)
class Case:
    tokens: int = 4096
    width: int = 768
    vocab: int = 50257
    ignored: float = 0.0
    trained: bool = True
    backward: bool = True
    all_peers: bool = False
    dtype: torch.dtype = torch.float32


CASES = {
    "trained": Case(all_peers=True),
    "frozen": Case(ignored=0.7, trained=False, all_peers=True),
    "evaluation": Case(backward=False),
    "wide": Case(tokens=1024, width=256, vocab=151936),
    "medium": Case(tokens=1024),
    "short": Case(tokens=128),
}


def make_inputs(case: Case, device: str) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden = torch.randn(case.tokens, case.width, device=device).to(case.dtype).requires_grad_(case.backward)
    weight = (torch.randn(case.vocab, case.width, device=device) / case.width**0.5).to(case.dtype)
    labels = torch.randint(case.vocab, (case.tokens,), device=device)
    labels[torch.rand(case.tokens, device=device) < case.ignored] = -100
    return hidden, weight.requires_grad_(case.backward and case.trained), labels


def step(loss: Callable[..., Tensor], hidden: Tensor, weight: Tensor, labels: Tensor) -> Callable[[], object]:
    leaves = [tensor for tensor in (hidden, weight) if tensor.requires_grad]
    return lambda: torch.autograd.grad(loss(hidden, weight, labels), leaves) if leaves else loss(hidden, weight, labels)


def fastest_bare(hidden: Tensor, weight: Tensor, device: str, **work: int) -> Callable[[], None]:
    """Try the layouts and tilings on a part of the problem, and keep the fastest."""
    hidden, weight = hidden.detach(), weight.detach()
    if device == "cuda":  # on an aligned vocabulary, as no method can do better
        weight = weight[: len(weight) // 64 * 64]
        choices, sample = itertools.product((4096, len(hidden)), (len(weight),), (False, True)), (hidden, weight)
    else:
        choices, sample = (
            itertools.product((512, 2048), (2048, len(weight)), (False, True)),
            (hidden[:2048], weight[:8192]),
        )
    variants = [functools.partial(peers.bare_matmuls, rows=r, tile=t, vocab_major=m, **work) for r, t, m in choices]
    best = fastest({str(index): functools.partial(run, *sample) for index, run in enumerate(variants)}, device)
    return functools.partial(variants[int(best)], hidden, weight)


def run_case(case: Case, rounds: int, device: str = "cpu", with_peers: bool = True) -> str:
    hidden, weight, labels = inputs = make_inputs(case, device)
    work = {"logits": 1, "to_hidden": hidden.requires_grad, "to_weight": weight.requires_grad}
    runs = {
        "bare matmuls": fastest_bare(hidden[labels != -100], weight, device, **work),
        "lit_chunkce": step(linear_cross_entropy, *inputs),
    }
    if case.tokens == 1024 and case.width == 768 and device == "cpu":
        halves = [tensor.detach().bfloat16().requires_grad_() for tensor in (hidden, weight)]
        runs["lit_chunkce, bf16"] = step(linear_cross_entropy, *halves, labels)
        runs["lit_chunkce, 16 MiB"] = step(functools.partial(linear_cross_entropy, memory_budget="16MiB"), *inputs)
    others = {"plain": peers.plain} if with_peers else {}
    if case.all_peers and with_peers:
        others = peers.available(device, (4096 if device == "cuda" else best_torch_chunk(inputs),))
    runs |= {name: step(loss, *inputs) for name, loss in others.items()}
    # Gradients, and for half precision their float32 sums, are no scratch.
    size = case.dtype.itemsize + (4 if case.dtype.itemsize < 4 else 0)
    gradient_bytes = sum(tensor.numel() * size for tensor in (hidden, weight) if tensor.requires_grad)
    return report(runs, gradient_bytes, rounds, device)


def best_torch_chunk(inputs: tuple[Tensor, Tensor, Tensor]) -> int:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        return 0
    hidden, weight, labels = inputs
    sample = (hidden[:2048], weight[:8192], labels[:2048].clamp(max=8191))
    sizes = (512, 1024, 2048)
    return int(fastest({str(size): step(peers.torch_chunked(batch_chunk_size=size), *sample) for size in sizes}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="compare with the bare matmuls only")
    args = parser.parse_args()
    one_thread_until_timed()
    step(linear_cross_entropy, *make_inputs(Case(8, 8, 8), "cpu"))()  # the first call imports parts of torch
    for name in args.cases:
        found = run_case(CASES[name], args.rounds, with_peers=not args.no_peers)
        print(f"\n{name}: {CASES[name]}\n\n{found}", flush=True)


if __name__ == "__main__":
    main()
