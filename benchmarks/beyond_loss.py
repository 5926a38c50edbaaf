"""Time and memory of log-probabilities with entropy, and of distillation, forward plus backward.

python -m benchmarks.beyond_loss [--rounds 3]
"""

import argparse

import torch
import torch.nn.functional as F

from benchmarks.loss import Case, fastest_bare, make_inputs, step
from benchmarks.timing import one_thread_until_timed, report
from lit_chunkce import distillation_loss, token_logprobs


def plain_logprobs(hidden, weight, labels):
    log_p = F.linear(hidden, weight).log_softmax(-1)
    return log_p.gather(1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def plain_distillation(hidden, weight, teacher_hidden, teacher_weight, labels):
    log_p, log_q = F.linear(hidden, weight).log_softmax(-1), F.linear(teacher_hidden, teacher_weight).log_softmax(-1)
    return F.kl_div(log_p, log_q, log_target=True, reduction="batchmean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("logprobs", "distillation"))
    args = parser.parse_args()
    one_thread_until_timed()
    hidden, weight, labels = inputs = make_inputs(Case(), "cpu")
    teacher, upstream = (hidden.detach().roll(1, 0), weight.detach().roll(1, 0)), torch.randn(2, len(labels))
    token_logprobs(hidden[:1], weight, labels[:1])  # the first call imports parts of torch
    # Both need four matmuls: the logits twice, or the student's and the teacher's.
    bare = fastest_bare(hidden, weight, "cpu", logits=2, to_hidden=True, to_weight=True)

    def weighted(function):
        return step(lambda *tensors: (torch.stack(function(*tensors)) * upstream).sum(), *inputs)

    def taught(function):
        return step(lambda h, w, y: function(h, w, *teacher, y), *inputs)

    logprobs = {
        "lit_chunkce token_logprobs": weighted(lambda *tensors: token_logprobs(*tensors, return_entropy=True)),
        "plain": weighted(plain_logprobs),
        "torch.compile": weighted(torch.compile(plain_logprobs)),
    }
    distillation = {
        "lit_chunkce distillation_loss": taught(distillation_loss),
        "plain": taught(plain_distillation),
        "torch.compile": taught(torch.compile(plain_distillation)),
    }
    for name, runs in {"logprobs": logprobs, "distillation": distillation}.items():
        if args.only in (None, name):
            print(report({"bare matmuls": bare} | runs, hidden.nbytes + weight.nbytes, args.rounds), "\n", flush=True)


if __name__ == "__main__":
    main()
