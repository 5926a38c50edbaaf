"""Peak memory of the loss against the number of tokens, as a table and a plot.

python -m benchmarks.memory_scaling docs/scaling.png
"""

import sys

from matplotlib.figure import Figure

from benchmarks.loss import Case, make_inputs, step
from benchmarks.measure import MIB, peak_bytes, table
from benchmarks.peers import plain
from lit_chunkce import linear_cross_entropy

LENGTHS = (64, 256, 384, 512, 1024, 2048)


def peak_mib(loss, case: Case) -> float:
    return peak_bytes(step(loss, *make_inputs(case, "cpu"))) / MIB


def main() -> None:
    methods = {"plain PyTorch": plain, "lit_chunkce": linear_cross_entropy}
    peaks = {name: [peak_mib(loss, Case(tokens)) for tokens in LENGTHS] for name, loss in methods.items()}
    print(
        table(
            ["Tokens", *map(str, LENGTHS)], [[name, *(f"{peak:,.0f}" for peak in row)] for name, row in peaks.items()]
        )
    )
    for tokens in (4096, 40960):  # a narrow head, so that this takes a minute; the logits' size does not depend on it
        case = Case(tokens, width=32)
        gradients = 4 * case.width * (case.tokens + case.vocab) / MIB
        print(f"D=32, {tokens} tokens: {peak_mib(linear_cross_entropy, case) - gradients:.1f} MiB beside the gradients")

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, row in peaks.items():
        axes.plot(LENGTHS, row, marker="o", label=name)
    axes.set(xlabel="tokens", ylabel="peak MiB", ylim=(0, None), title="Head and loss, D=768, V=50,257, float32")
    axes.legend()
    axes.grid(alpha=0.25)
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "scaling.png", dpi=130)


if __name__ == "__main__":
    main()
