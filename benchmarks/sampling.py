"""Speed and gradient error of ``gradient_tolerance``, on a pretrained model's hidden states for real text.

python -m benchmarks.sampling [--model distilgpt2] [--rounds 3]
"""

import argparse
import functools

import torch

from benchmarks.loss import fastest_bare, step
from benchmarks.timing import one_thread_until_timed, report
from benchmarks.training_step import text_rows
from lit_chunkce import linear_cross_entropy, load_pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilgpt2")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    one_thread_until_timed()
    model, rows = load_pretrained(args.model).eval(), text_rows(args.model, args.tokens // 512, 513)[:, 0]
    with torch.no_grad():
        hidden = model.base_model(rows[:, :-1]).last_hidden_state.flatten(0, 1)
    weight, labels = model.get_output_embeddings().weight.detach(), rows[:, 1:].flatten()

    def with_tolerance(tolerance: float):
        return step(functools.partial(linear_cross_entropy, gradient_tolerance=tolerance), hidden, weight, labels)

    hidden.requires_grad_(), weight.requires_grad_()
    exact, sampled = with_tolerance(0)(), with_tolerance(0.01)()
    errors = [float((found - truth).norm() / truth.norm()) for found, truth in zip(sampled, exact, strict=True)]
    print(f"Relative error at 0.01: hidden states {errors[0]:.4f}, weight {errors[1]:.4f}\n", flush=True)
    for trained in (True, False):
        weight.requires_grad_(trained)
        runs = {"bare matmuls": fastest_bare(hidden, weight, "cpu", logits=1, to_hidden=True, to_weight=trained)}
        # 1e-9 keeps too many entries, so it shows what falling back to the exact path costs.
        runs |= {f"lit_chunkce, {value}": with_tolerance(value) for value in ((0, 1e-9, 0.01) if trained else (0.01,))}
        gradient_bytes = hidden.nbytes + weight.nbytes * trained
        print(f"{'Trained' if trained else 'Frozen'} head\n\n{report(runs, gradient_bytes, args.rounds)}\n", flush=True)


if __name__ == "__main__":
    main()
