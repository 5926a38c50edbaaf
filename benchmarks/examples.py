"""The peak memory of the two post-training examples at a real vocabulary, beside the same code on plain logits.

python -m benchmarks.examples
"""

import contextlib
import io
from unittest import mock

import torch.nn.functional as F

from benchmarks.measure import MIB, peak_bytes, table
from examples import distill_top_k, grpo

VOCAB = 50257


def token_logprobs(hidden, weight, labels):
    return -F.cross_entropy(F.linear(hidden, weight).flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)


def token_loss(hidden, weight, labels, objective, *per_token):
    return objective(token_logprobs(hidden, weight, labels), *per_token).mean()


def top_logprobs(hidden, weight, k):
    return F.linear(hidden, weight).log_softmax(-1).topk(k)


def soft_cross_entropy(hidden, weight, indices, probabilities):
    return -(F.linear(hidden, weight).log_softmax(-1).gather(-1, indices.long()) * probabilities).sum(-1).mean()


# Each has 4,096 tokens a step.
CASES = [
    (grpo, {"VOCAB": VOCAB, "LENGTH": 64}, (token_logprobs, token_loss)),
    (distill_top_k, {"VOCAB": VOCAB, "LENGTH": 512}, (top_logprobs, soft_cross_entropy)),
]


def peak(example, **replaced) -> str:
    with mock.patch.multiple(example, **replaced), contextlib.redirect_stdout(io.StringIO()):
        return f"{peak_bytes(lambda: example.main(steps=2)) / MIB:,.0f}"


def main() -> None:
    rows = [
        [example.__name__, peak(example, **sizes), peak(example, **sizes, **{f.__name__: f for f in plain})]
        for example, sizes, plain in CASES
    ]
    print(table(["Example", "lit_chunkce, MiB", "Plain, MiB"], rows))


if __name__ == "__main__":
    main()
