"""Time and memory of the functions beside the plain loss, forward plus backward.

python -m benchmarks.beyond_loss [--rounds 3] [--tokens 4096] [CASE ...]
"""

import argparse

import torch
import torch.nn.functional as F

from benchmarks.loss import Case, fastest_bare, make_inputs, step
from benchmarks.timing import Runs, one_thread_until_timed, report
from lit_chunkce import LossOptions, distillation_loss, soft_cross_entropy, token_logprobs, token_loss, top_logprobs
from lit_chunkce.ops.request import Head, Request, Targets
from lit_chunkce.ops.score import score

K = 32
RANK = 16


def plain_logprobs(hidden, weight, labels):
    log_p = F.linear(hidden, weight).log_softmax(-1)
    return log_p.gather(1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def plain_distillation(hidden, weight, teacher_hidden, teacher_weight, labels):
    log_p, log_q = F.linear(hidden, weight).log_softmax(-1), F.linear(teacher_hidden, teacher_weight).log_softmax(-1)
    return F.kl_div(log_p, log_q, log_target=True, reduction="batchmean")


def clipped_ratio(logprobs, old_logprobs, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def bare(hidden, weight, logits=1, to_hidden=True, to_weight=True) -> Runs:
    work = {"logits": logits, "to_hidden": to_hidden, "to_weight": to_weight}
    return {"bare matmuls": fastest_bare(hidden, weight, hidden.device.type, **work)}


def logprobs(hidden, weight, labels) -> Runs:
    upstream = torch.randn(2, len(labels), device=labels.device)

    def weighted(function):
        return step(lambda *tensors: (torch.stack(function(*tensors)) * upstream).sum(), hidden, weight, labels)

    return bare(hidden, weight, logits=2) | {
        "lit_chunkce token_logprobs": weighted(lambda *tensors: token_logprobs(*tensors, return_entropy=True)),
        "plain": weighted(plain_logprobs),
        "torch.compile": weighted(torch.compile(plain_logprobs)),
    }


def distillation(hidden, weight, labels) -> Runs:
    teacher = hidden.detach().roll(1, 0), weight.detach().roll(1, 0)

    def taught(function):
        return step(lambda h, w, y: function(h, w, *teacher, y), hidden, weight, labels)

    return bare(hidden, weight, logits=2) | {
        "lit_chunkce distillation_loss": taught(distillation_loss),
        "plain": taught(plain_distillation),
        "torch.compile": taught(torch.compile(plain_distillation)),
    }


def policy(hidden, weight, labels) -> Runs:
    old = token_logprobs(hidden.detach(), weight.detach(), labels)
    per_token = old + torch.randn_like(old) / 8, torch.randn_like(old)
    losses = {
        "lit_chunkce token_loss": lambda *tensors: token_loss(*tensors, clipped_ratio, *per_token),
        "lit_chunkce token_logprobs": lambda *tensors: clipped_ratio(token_logprobs(*tensors), *per_token).mean(),
        "plain": lambda h, w, y: clipped_ratio(-F.cross_entropy(h @ w.T, y, reduction="none"), *per_token).mean(),
    }
    return bare(hidden, weight) | {name: step(loss, hidden, weight, labels) for name, loss in losses.items()}


def top(hidden, weight, labels) -> Runs:
    hidden, weight = hidden.detach(), weight.detach()
    return bare(hidden, weight, to_hidden=False, to_weight=False) | {
        "lit_chunkce top_logprobs": lambda: top_logprobs(hidden, weight, K),
        "plain": lambda: F.linear(hidden, weight).log_softmax(-1).topk(K),
    }


def soft(hidden, weight, labels) -> Runs:
    indices = torch.randint(len(weight), (len(labels), K), device=labels.device)
    q = torch.rand(indices.shape, device=labels.device) / K
    losses = {
        "lit_chunkce soft_cross_entropy": lambda h, w, _: soft_cross_entropy(h, w, indices, q),
        "plain": lambda h, w, _: -(F.linear(h, w).log_softmax(-1).gather(1, indices) * q).sum(1).mean(),
    }
    return bare(hidden, weight) | {name: step(loss, hidden, weight, labels) for name, loss in losses.items()}


def adapter(hidden, weight, labels) -> Runs:
    low, high = (tensor.detach()[:, :RANK].clone().requires_grad_() for tensor in (hidden, weight))
    head = Head(hidden, weight.detach(), adapter_hidden=low, adapter_weight=high)
    losses = {
        "lit_chunkce": lambda: score(head, Targets(labels), Request("loss", LossOptions())).value,
        "plain": lambda: F.cross_entropy(F.linear(hidden, head.weight) + F.linear(low, high), labels),
    }
    runs = {name: lambda loss=loss: torch.autograd.grad(loss(), (hidden, low, high)) for name, loss in losses.items()}
    return bare(hidden, weight, to_weight=False) | runs


CASES = {case.__name__: case for case in (logprobs, distillation, policy, top, soft, adapter)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=4096)
    args = parser.parse_args()
    one_thread_until_timed()
    hidden, weight, labels = make_inputs(Case(args.tokens), "cpu")
    token_logprobs(hidden[:1], weight, labels[:1])  # the first call imports parts of torch
    for name in args.cases:
        gradient_bytes = {"top": 0, "adapter": hidden.nbytes}.get(name, hidden.nbytes + weight.nbytes)
        print(f"{name}\n\n{report(CASES[name](hidden, weight, labels), gradient_bytes, args.rounds)}\n", flush=True)


if __name__ == "__main__":
    main()
