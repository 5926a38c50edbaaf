"""Shapes, masks, chunk sizes and options together, against float64 PyTorch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lit_chunkce import (
    LossOptions,
    distillation_loss,
    linear_cross_entropy,
    soft_cross_entropy,
    token_logprobs,
    token_loss,
    top_logprobs,
)
from lit_chunkce.ops.request import Head, Request, Targets
from lit_chunkce.ops.score import score
from tests import reference as ref

EXACT = {"rtol": 1e-9, "atol": 1e-10}


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 2**20)))
    shape = draw(st.sampled_from([(), (1,), (7,), (2, 3), (2, 1, 3), (0,)]))
    vocab = draw(st.sampled_from([1, 5, 64, 130, 200]))
    hidden, weight, labels = ref.problem(
        shape, draw(st.integers(1, 6)), vocab, ignored=draw(st.sampled_from([0, 0.4, 1]))
    )
    padding = draw(st.sampled_from([0, 3]))
    weight = torch.cat([weight.detach(), torch.randn(padding, weight.shape[1])]).requires_grad_(draw(st.booleans()))
    hidden.requires_grad_(draw(st.integers(0, 4)) > 0)
    head = {
        "bias": draw(
            st.sampled_from([None, torch.randn(vocab + padding).double().requires_grad_(weight.requires_grad)])
        ),
        "logit_scale": draw(st.sampled_from([1.0, 0.3, -2.0])),
        "softcap": draw(st.sampled_from([None, 3.0])),
        "vocab_size": vocab if padding else None,
    }
    chunking = {
        "chunk_size": draw(st.sampled_from([None, 1, 3])),
        "memory_budget": draw(st.sampled_from([None, 24_000])),
        "static_shapes": draw(st.booleans()),
    }
    return hidden, weight, labels, head, chunking


@settings(max_examples=100)
@given(case=cases(), data=st.data())
def test_loss_gradients_and_stats(backend, case, data):
    hidden, weight, labels, head, chunking = case
    reduction = data.draw(st.sampled_from(["mean", "sum", "none"]))
    token_weights = (torch.rand(labels.shape).double() - (0 if reduction == "mean" else 0.5)).round(decimals=1)
    options = {
        "reduction": reduction,
        "token_weights": data.draw(st.sampled_from([None, token_weights])),
        "class_weights": data.draw(st.sampled_from([None, torch.rand(len(weight)).double() + 0.1])),
        "label_smoothing": data.draw(st.sampled_from([0.0, 0.2])),
        "z_loss": data.draw(st.sampled_from([0.0, 0.01])),
    }
    extra = data.draw(st.sampled_from([(), ("entropy",), ("rank", "entropy", "logsumexp")]))
    loss, stats = linear_cross_entropy(
        hidden, weight, labels, backend=backend, return_stats=True, extra_stats=extra, **head, **options, **chunking
    )
    expected = ref.plain_loss(hidden, weight, labels, **head, **options)
    leaves, upstream = (hidden, weight, head["bias"]), torch.randn_like(expected)
    found = ref.with_gradients(loss, *leaves, upstream=upstream)
    assert_close(found, ref.with_gradients(expected, *leaves, upstream=upstream), **EXACT)

    z = ref.plain_logits(hidden, weight, **head).detach()
    mask = (labels != -100) & (True if options["token_weights"] is None else token_weights != 0)
    assert torch.equal(stats.mask, mask)
    nll = ref.plain_loss(hidden, weight, labels, reduction="none", **head).detach()
    assert_close(stats.nll, nll * mask, **EXACT)
    assert torch.equal(stats.predictions, z.argmax(-1).where(mask, -1))
    if "entropy" in extra:
        assert_close(stats.entropy, ref.plain_entropy(z) * mask, **EXACT)
    if "rank" in extra:
        assert_close(stats.logsumexp, z.logsumexp(-1) * mask, **EXACT)
        assert torch.equal(stats.rank, ref.plain_rank(z, labels).where(mask, -1))


def some_banned(weight, labels):
    banned = torch.rand(len(weight)) < 0.4
    banned[64:128] = True  # a whole tile
    banned[0] = banned[labels[labels >= 0]] = False
    return banned


@settings(max_examples=50)
@given(case=cases(), temperature=st.sampled_from([1.0, 0.7]), ban=st.booleans(), with_entropy=st.booleans())
def test_logprobs_and_entropy(backend, case, temperature, ban, with_entropy):
    hidden, weight, labels, head, chunking = case
    head["banned"] = some_banned(weight, labels) if ban else None
    found = token_logprobs(
        hidden,
        weight,
        labels,
        temperature=temperature,
        return_entropy=with_entropy,
        backend=backend,
        **head,
        **chunking,
    )
    z = ref.plain_logits(hidden, weight, **head) / temperature
    expected = z.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0] * (labels >= 0)
    if with_entropy:
        found, expected = torch.stack(found), torch.stack([expected, ref.plain_entropy(z) * (labels >= 0)])
    leaves, upstream = (hidden, weight, head["bias"]), torch.randn_like(expected)
    found = ref.with_gradients(found, *leaves, upstream=upstream)
    assert_close(found, ref.with_gradients(expected, *leaves, upstream=upstream), **EXACT)


@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd", "cross_entropy"])
@settings(max_examples=25)
@given(case=cases(), data=st.data())
def test_distillation(backend, kind, case, data):
    hidden, weight, labels, head, chunking = case
    chunking["memory_budget"] = chunking["memory_budget"] and 32_000
    vocab = head["vocab_size"] or len(weight)
    teacher_hidden, teacher_weight, _ = ref.problem(tuple(labels.shape), 5, vocab + 2)
    teacher = {"bias": torch.randn(vocab + 2).double(), "logit_scale": 0.8, "softcap": 5.0, "vocab_size": vocab}
    heat, hard = data.draw(st.sampled_from([1.0, 2.0])), data.draw(st.sampled_from([0.0, 0.3]))
    reduction = data.draw(st.sampled_from(["mean", "none"]))
    banned = some_banned(weight, labels) if data.draw(st.booleans()) else None
    loss, stats = distillation_loss(
        hidden, weight, teacher_hidden, teacher_weight, labels, divergence=kind, temperature=heat, jsd_weight=0.3,
        hard_label_weight=hard, reduction=reduction, banned=banned, backend=backend, return_stats=True,
        **{f"teacher_{name}": value for name, value in teacher.items()}, **head, **chunking,
    )  # fmt: skip

    allowed = slice(None) if banned is None else ~banned[:vocab]
    student_z = ref.plain_logits(hidden, weight, **head)[..., allowed] / heat
    teacher_z = ref.plain_logits(teacher_hidden, teacher_weight, **teacher).detach()[..., allowed] / heat
    divergence = ref.plain_divergence(student_z, teacher_z, kind, 0.3) * (labels >= 0)
    nll = ref.plain_loss(hidden, weight, labels, reduction="none", banned=banned, **head)
    expected = ref.reduce((1 - hard) * divergence + hard * nll, labels >= 0, reduction)
    leaves, upstream = (hidden, weight, head["bias"]), torch.randn_like(expected)
    assert loss.requires_grad == expected.requires_grad
    found = ref.with_gradients(loss, *leaves, upstream=upstream)
    assert_close(found, ref.with_gradients(expected, *leaves, upstream=upstream), **EXACT)
    assert_close((stats.divergence, stats.nll), (divergence.detach(), nll.detach()), **EXACT)


def assert_same(found, expected, *leaves):
    upstream = torch.randn_like(expected)
    assert_close(*(ref.with_gradients(value, *leaves, upstream=upstream) for value in (found, expected)), **EXACT)


def roomier(chunking):
    return chunking | {"memory_budget": chunking["memory_budget"] and 36_000}


@settings(max_examples=40)
@given(case=cases(), data=st.data())
def test_an_adapter_and_a_differentiable_logsumexp(backend, case, data):
    hidden, weight, labels, head, chunking = case
    adapter = [
        part.requires_grad_(data.draw(st.booleans())) for part in ref.problem(tuple(labels.shape), 2, len(weight))[:2]
    ]
    reduction, logsumexp = data.draw(st.sampled_from(["mean", "none"])), data.draw(st.booleans())
    options = LossOptions(reduction=reduction, backend=backend, **roomier(chunking))
    ours = Head(hidden, weight, **head, adapter_hidden=adapter[0], adapter_weight=adapter[1])
    result = score(ours, Targets(labels), Request("loss", options, logsumexp=logsumexp))
    found, expected = result.value, ref.plain_loss(hidden, weight, labels, reduction=reduction, adapter=adapter, **head)
    if logsumexp:
        z = ref.plain_logits(hidden, weight, adapter=adapter, **head)
        found, expected = found + result.logsumexp.square(), expected + (z.logsumexp(-1) * (labels >= 0)).square()
    assert_same(found, expected, hidden, weight, head["bias"], *adapter)


@pytest.mark.parametrize("kind", ["forward_kl", "jsd"])
@settings(max_examples=12)
@given(case=cases(), given_student=st.booleans(), given_teacher=st.booleans())
def test_given_logits_and_adapters_on_either_side(backend, kind, case, given_student, given_teacher):
    hidden, weight, labels, _, chunking = case
    taught = [tensor.detach() for _ in range(2) for tensor in ref.problem(tuple(labels.shape), 3, len(weight))[:2]]
    z, teacher_z = ref.plain_logits(hidden, weight), ref.plain_logits(*taught[:2], adapter=taught[2:])
    strided = torch.stack([teacher_z, teacher_z], -2)[..., 0, :].masked_fill_(labels[..., None] < 0, torch.nan)
    student = Head(ref.plain_logits(hidden, weight)) if given_student else Head(hidden, weight)
    teacher = Head(strided) if given_teacher else Head(*taught[:2], adapter_hidden=taught[2], adapter_weight=taught[3])
    request = Request("distillation", LossOptions(backend=backend, **roomier(chunking)), divergence=kind)
    expected = ref.reduce(ref.plain_divergence(z, teacher_z, kind) * (labels >= 0), labels >= 0, "mean")
    assert_same(score(student, Targets(labels), request, teacher).value, expected, hidden, weight)


def clipped(logprobs, old, advantages):
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


@settings(max_examples=50)
@given(case=cases(), data=st.data())
def test_token_loss(backend, case, data):
    hidden, weight, labels, head, chunking = case
    head["banned"] = some_banned(weight, labels) if data.draw(st.booleans()) else None
    reduction, with_entropy = data.draw(st.sampled_from(["mean", "sum", "none"])), data.draw(st.booleans())
    weights, z_loss = torch.rand(labels.shape).double().round(decimals=1), data.draw(st.sampled_from([0.0, 0.1]))
    z = ref.plain_logits(hidden, weight, **head) / 0.7
    logprobs = ref.plain_logprobs(z, labels)
    old = logprobs.detach() + torch.randn_like(logprobs) / 4
    advantages = torch.randn_like(old).requires_grad_(data.draw(st.booleans()))

    def objective(logprobs, *rest):
        return clipped(logprobs, *rest[-2:]) - (rest[0].square() if with_entropy else 0)

    found = token_loss(
        hidden, weight, labels, objective, old.masked_fill(labels < 0, torch.nan), advantages, temperature=0.7,
        with_entropy=with_entropy, token_weights=weights, reduction=reduction, z_loss=z_loss, backend=backend, **head,
        **chunking,
    )  # fmt: skip
    losses = objective(logprobs, ref.plain_entropy(z), old, advantages) + z_loss * z.logsumexp(-1).square()
    counted = weights * (labels >= 0)
    assert_same(found, ref.reduce(losses * counted, counted, reduction), hidden, weight, head["bias"], advantages)


@settings(max_examples=30)
@given(case=cases(), k=st.sampled_from([1, 2, 70]))
def test_top_logprobs(backend, case, k):
    hidden, weight, _, head, chunking = case
    z = ref.plain_logits(hidden, weight, **head) / 0.7
    expected = z.log_softmax(-1).topk(k := min(k, z.shape[-1]))
    chunking["memory_budget"] = chunking["memory_budget"] and 40_000
    found, indices = top_logprobs(hidden, weight, k, temperature=0.7, backend=backend, **head, **chunking)
    assert torch.equal(indices, expected.indices)
    assert_same(found, expected.values, hidden, weight, head["bias"])


@settings(max_examples=50)
@given(case=cases(), data=st.data())
def test_soft_cross_entropy(backend, case, data):
    hidden, weight, labels, head, chunking = case
    reduction, z_loss = data.draw(st.sampled_from(["mean", "none"])), data.draw(st.sampled_from([0.0, 0.1]))
    z = ref.plain_logits(hidden, weight, **head)
    indices = torch.randint(z.shape[-1], (*labels.shape, 4))
    indices[..., 3] = indices[..., 1]
    used = (labels[..., None] >= 0) & (torch.rand(indices.shape) < 0.8)
    q = torch.rand(indices.shape).double().round(decimals=1).requires_grad_(data.draw(st.booleans()))
    found = soft_cross_entropy(
        hidden, weight, indices.masked_fill(~used, -100), q, reduction=reduction, z_loss=z_loss, backend=backend,
        **head, **chunking,
    )  # fmt: skip
    losses = z_loss * z.logsumexp(-1).square() - (z.log_softmax(-1).gather(-1, indices) * q * used).sum(-1)
    assert_same(found, ref.reduce(losses * used.any(-1), used.any(-1), reduction), hidden, weight, head["bias"], q)
