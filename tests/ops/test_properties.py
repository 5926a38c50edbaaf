"""Shapes, masks, chunk sizes and options together, against float64 PyTorch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lit_chunkce import distillation_loss, linear_cross_entropy, token_logprobs
from tests import reference as ref

EXACT = {"rtol": 1e-9, "atol": 1e-10}


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 2**20)))
    shape = draw(st.sampled_from([(), (1,), (7,), (2, 3), (2, 1, 3), (0,)]))
    words = draw(st.sampled_from([1, 5, 64, 130, 200]))
    hidden, weight, labels = ref.problem(
        shape, draw(st.integers(1, 6)), words, ignored=draw(st.sampled_from([0, 0.4, 1]))
    )
    padding = draw(st.sampled_from([0, 3]))
    weight = torch.cat([weight.detach(), torch.randn(padding, weight.shape[1])]).requires_grad_(draw(st.booleans()))
    hidden.requires_grad_(draw(st.integers(0, 4)) > 0)
    head = {
        "bias": draw(
            st.sampled_from([None, torch.randn(words + padding).double().requires_grad_(weight.requires_grad)])
        ),
        "logit_scale": draw(st.sampled_from([1.0, 0.3, -2.0])),
        "softcap": draw(st.sampled_from([None, 3.0])),
        "vocab_size": words if padding else None,
    }
    chunking = {
        "chunk_size": draw(st.sampled_from([None, 1, 3])),
        "memory_budget": draw(st.sampled_from([None, 24_000])),
        "static_shapes": draw(st.booleans()),
    }
    return hidden, weight, labels, head, chunking


@settings(max_examples=150)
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
    extra = data.draw(st.sampled_from([(), ("entropy",), ("rank", "entropy")]))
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
        assert torch.equal(stats.rank, ref.plain_rank(z, labels).where(mask, -1))


def some_banned_words(weight, labels):
    banned = torch.rand(len(weight)) < 0.4
    banned[64:128] = True  # a whole tile
    banned[0] = banned[labels[labels >= 0]] = False
    return banned


@settings(max_examples=50)
@given(case=cases(), temperature=st.sampled_from([1.0, 0.7]), ban=st.booleans(), with_entropy=st.booleans())
def test_logprobs_and_entropy(backend, case, temperature, ban, with_entropy):
    hidden, weight, labels, head, chunking = case
    head["banned"] = some_banned_words(weight, labels) if ban else None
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
    words = head["vocab_size"] or len(weight)
    teacher_hidden, teacher_weight, _ = ref.problem(tuple(labels.shape), 5, words + 2)
    teacher = {"bias": torch.randn(words + 2).double(), "logit_scale": 0.8, "softcap": 5.0, "vocab_size": words}
    heat, hard = data.draw(st.sampled_from([1.0, 2.0])), data.draw(st.sampled_from([0.0, 0.3]))
    reduction = data.draw(st.sampled_from(["mean", "none"]))
    banned = some_banned_words(weight, labels) if data.draw(st.booleans()) else None
    loss, stats = distillation_loss(
        hidden, weight, teacher_hidden, teacher_weight, labels, divergence=kind, temperature=heat, jsd_weight=0.3,
        hard_label_weight=hard, reduction=reduction, banned=banned, backend=backend, return_stats=True,
        **{f"teacher_{name}": value for name, value in teacher.items()}, **head, **chunking,
    )  # fmt: skip

    allowed = slice(None) if banned is None else ~banned[:words]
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
