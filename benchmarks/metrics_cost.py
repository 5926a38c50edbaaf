"""What the token statistics and the default metrics add to the loss's time.

python -m benchmarks.metrics_cost
"""

import statistics

import torch

import lit_chunkce as lc
from benchmarks.loss import Case, make_inputs, step
from benchmarks.measure import interleave, ratio


def main() -> None:
    inputs = make_inputs(case := Case(tokens=512), "cpu")
    metrics = [lc.MeanLoss(), lc.Perplexity(), lc.TokenAccuracy(), lc.BitsPerByte([3] * case.words)]
    metrics += [lc.PerType(metric.clone(), ["a", "b"]) for metric in metrics]
    types = torch.arange(case.tokens) % 2

    def with_metrics(*tensors):
        loss, stats = lc.linear_cross_entropy(*tensors, return_stats=True)
        for metric in metrics:
            metric.update(stats, type_ids=types)
        return loss

    runs = {"loss": step(lc.linear_cross_entropy, *inputs), "with metrics": step(with_metrics, *inputs)}
    runs["with metrics"]()
    times = interleave(runs, 8)
    print(
        f"loss: {statistics.median(times['loss']):.2f} s; with metrics: x {ratio(times['with metrics'], times['loss'])}"
    )


if __name__ == "__main__":
    main()
