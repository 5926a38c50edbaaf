"""Unchunked PyTorch, which shares no code with the package."""

import torch
import torch.nn.functional as F


def plain_logits(hidden, weight, bias=None, logit_scale=1.0, softcap=None, vocab_size=None, banned=None, adapter=()):
    z = F.linear(hidden, weight, bias)
    z = (z + F.linear(*adapter).to(z.dtype) if adapter else z)[..., :vocab_size]
    z = z.to(torch.promote_types(z.dtype, torch.float32)) * logit_scale
    if softcap:
        z = softcap * torch.tanh(z / softcap)
    return z if banned is None else z.masked_fill(banned[:vocab_size], -torch.inf)


def reduce(losses, weights, reduction):
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" and weights.sum() else losses.sum()


def plain_loss(
    hidden, weight, labels, *, ignore_index=-100, reduction="mean", token_weights=None, class_weights=None,
    label_smoothing=0.0, z_loss=0.0, **head,
):  # fmt: skip
    z = plain_logits(hidden, weight, **head)
    counted = (labels != ignore_index).to(z.dtype) * (1 if token_weights is None else token_weights.to(z.dtype))
    labels = labels.long().masked_fill(labels == ignore_index, 0)
    if class_weights is not None:
        class_weights = class_weights[: z.shape[-1]].to(z.dtype)
    flat = z.reshape(-1, z.shape[-1])
    losses = F.cross_entropy(flat, labels.flatten(), class_weights, reduction="none", label_smoothing=label_smoothing)
    losses = (losses.view(labels.shape) + z_loss * z.logsumexp(-1) ** 2) * counted
    return reduce(losses, counted if class_weights is None else counted * class_weights[labels], reduction)


def plain_logprobs(z, labels):
    return z.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0] * (labels >= 0)


def plain_entropy(z):
    log_p = z.log_softmax(-1)
    return -(log_p.exp() * log_p.masked_fill(log_p.isinf(), 0)).sum(-1)


def plain_rank(z, labels):
    order = z.argsort(dim=-1, descending=True, stable=True)
    return (order == labels.clamp(min=0)[..., None]).int().argmax(-1)


def plain_divergence(student, teacher, kind, jsd_weight=0.5):
    """Per token, from final logits in which no entry is banned."""
    log_p, log_q = student.log_softmax(-1), teacher.log_softmax(-1)

    def kl(first, second):
        return F.kl_div(second, first, log_target=True, reduction="none").sum(-1)

    if kind == "jsd":
        log_m = (jsd_weight * log_q.exp() + (1 - jsd_weight) * log_p.exp()).log()
        return jsd_weight * kl(log_q, log_m) + (1 - jsd_weight) * kl(log_p, log_m)
    if kind == "cross_entropy":
        return -(log_q.exp() * log_p).sum(-1)
    return kl(log_q, log_p) if kind == "forward_kl" else kl(log_p, log_q)


def problem(tokens=11, width=8, vocab=150, dtype=torch.float64, ignored=0.3, device="cpu"):
    shape = (tokens,) if isinstance(tokens, int) else tokens
    hidden = torch.randn(*shape, width, device=device).to(dtype).requires_grad_()
    weight = (torch.randn(vocab, width, device=device) * 2 / width**0.5).to(dtype).requires_grad_()
    labels = torch.randint(vocab, shape, device=device).masked_fill(torch.rand(shape, device=device) < ignored, -100)
    return hidden, weight, labels


def with_gradients(loss, *leaves, upstream=None):
    leaves = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    return [loss.detach(), *(torch.autograd.grad(loss, leaves, upstream) if leaves else ())]


def in_float64(*tensors):
    return [None if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in tensors]


def relative_error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())
