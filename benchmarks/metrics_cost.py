"""What the token statistics and the default metrics add to the loss's time.

python -m benchmarks.metrics_cost
"""

import torch

import lit_chunkce as lc
from benchmarks.loss import Case, make_inputs, step
from benchmarks.timing import one_thread_until_timed, report


def main() -> None:
    one_thread_until_timed()
    inputs = make_inputs(case := Case(tokens=1024), "cpu")
    metrics = [lc.MeanLoss(), lc.Perplexity(), lc.TokenAccuracy(), lc.BitsPerByte([3] * case.vocab)]
    metrics += [lc.PerType(metric.clone(), ["a", "b"]) for metric in metrics]
    types = torch.arange(case.tokens) % 2

    def with_metrics(*tensors):
        loss, stats = lc.linear_cross_entropy(*tensors, return_stats=True)
        for metric in metrics:
            metric.update(stats, type_ids=types)
        return loss

    runs = {"loss": step(lc.linear_cross_entropy, *inputs), "with metrics": step(with_metrics, *inputs)}
    with_metrics(*make_inputs(Case(case.tokens, 8, 8), "cpu"))  # the first call imports parts of torch
    print(report(runs, 4 * (inputs[0].numel() + inputs[1].numel()), rounds=3))


if __name__ == "__main__":
    main()
