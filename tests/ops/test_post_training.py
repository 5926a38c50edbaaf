"""token_loss, top_logprobs and soft_cross_entropy: what the property tests do not reach."""

import math
import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lit_chunkce import soft_cross_entropy, token_loss, top_logprobs
from lit_chunkce.ops import token_objective
from tests import reference as ref

EXAMPLES = Path(__file__).parents[2] / "examples"


def focal(logprobs, weights):
    return -weights * (1 - logprobs.exp()) ** 2 * logprobs


def plain_focal(hidden, weight, labels, weights):
    losses = focal(ref.plain_logprobs(ref.plain_logits(hidden, weight), labels), weights)
    return losses.sum() / (labels >= 0).sum()


MIXERS = {
    "a mean": lambda logprobs, a: (logprobs - logprobs.mean()) * a,
    "whitened advantages": lambda logprobs, a: logprobs * (a - a.mean()),
    "a count": lambda logprobs, a: logprobs / len(a),
    "a running sum": lambda logprobs, a: logprobs.cumsum(0),
    "a neighbour": lambda logprobs, a: logprobs.roll(1),
    "a maximum": lambda logprobs, a: logprobs / logprobs.abs().max().detach(),
    "only in its derivative": lambda logprobs, a: a * (logprobs.mean() - logprobs.mean().detach()).exp(),
    "random": lambda logprobs, a: logprobs * torch.rand_like(a),
}


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("options", [{}, {"chunk_size": 1}, {"reduction": "none"}])
def test_an_objective_that_mixes_tokens_is_refused(name, options):
    hidden, weight, labels = ref.problem((2, 5))
    with pytest.raises(ValueError, match="mixes tokens"):
        token_loss(hidden, weight, labels, MIXERS[name], torch.randn(2, 5), **options)


@pytest.mark.parametrize(
    "objective",
    [
        lambda logprobs, a: -logprobs * a / a.abs().max(),
        lambda logprobs, a: -logprobs * (a - a.mean()) / (a.std() + 1e-6),
        lambda logprobs, a: -logprobs * (1 + (len(a) == 20)),  # only the pass's own chunks show this one
    ],
)
def test_mixing_is_found_behind_prompts_with_one_reward_a_sequence(objective):
    hidden, weight, labels = ref.problem((4, 16), ignored=0)
    labels[:, :4] = -100
    rewards = torch.linspace(0.1, 2, 4)[:, None].expand(4, 16)
    with pytest.raises(ValueError, match="mixes tokens"):
        token_loss(hidden, weight, labels, objective, rewards, chunk_size=20)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_objective_in_half_precision_is_not_taken_for_mixing(dtype):
    hidden, weight, labels = ref.problem((7, 301), dtype=torch.float32)
    advantages = torch.randn(7, 301).to(dtype)
    loss = token_loss(hidden, weight, labels, lambda p, a: (p.to(dtype) / 8).exp() * a, advantages, chunk_size=100)
    logprobs = ref.plain_logprobs(ref.plain_logits(hidden, weight), labels)
    assert_close(loss, ((logprobs.to(dtype) / 8).exp() * advantages)[labels >= 0].float().mean(), atol=1e-4, rtol=0)


def test_a_constant_that_was_made_in_inference_mode():
    hidden, weight, labels = ref.problem()
    with torch.inference_mode():
        beta = torch.tensor(2.0)
        assert_close(
            token_loss(hidden, weight, labels, lambda p: -p * beta), 2 * ref.plain_loss(hidden, weight, labels)
        )


def test_where_the_check_may_not_wait_mixing_gives_nan(monkeypatch):
    monkeypatch.setattr(token_objective, "_may_wait", lambda *_: False)
    hidden, weight, labels = ref.problem()
    loss = token_loss(hidden, weight, labels, MIXERS["a mean"], torch.randn(11))
    assert all(value.isnan().any() for value in ref.with_gradients(loss, hidden, weight))
    assert token_loss(hidden, weight, labels, focal, torch.randn(11)).isfinite()


@pytest.mark.parametrize("trained", [True, False])
def test_a_gradient_that_would_be_lost_is_refused(trained):
    hidden, weight, labels = ref.problem()
    beta = torch.tensor(0.5, requires_grad=True)
    with pytest.raises(ValueError, match="needs a gradient and is not among its arguments"):
        token_loss(
            hidden.requires_grad_(trained), weight.requires_grad_(trained), labels, lambda logprobs: beta * logprobs
        )
    token_loss(hidden, weight, labels, lambda logprobs, b: b * logprobs, beta.expand(11)).backward()
    assert_close(beta.grad, -ref.plain_loss(hidden, weight, labels).float())


@pytest.mark.parametrize(
    ("objective", "per_token", "error", "message"),
    [
        (lambda logprobs: logprobs.sum(), (), ValueError, "one floating-point loss for each token"),
        (lambda logprobs: 1.0, (), ValueError, "it returned 1.0"),
        (lambda logprobs: logprobs * torch.ones(2, 5), (), RuntimeError, "some of the tokens at a time"),
        ("focal", (), TypeError, "objective must be a function"),
        (focal, (torch.ones(2),), ValueError, r"per_token\[0\] must have a value for each label"),
        (focal, (0.5,), TypeError, r"per_token\[0\] must be a tensor"),
        (focal, (torch.ones(2, 5, device="meta"),), ValueError, r"per_token\[0\] is on device meta"),
    ],
)
def test_a_bad_objective_is_named(objective, per_token, error, message):
    with pytest.raises(error, match=message):
        token_loss(*ref.problem((2, 5), ignored=0), objective, *per_token)


def test_an_objective_may_work_in_place_and_take_masks_and_vectors():
    hidden, weight, labels = ref.problem()
    keep, vectors = torch.rand(11) < 0.5, torch.randn(11, 3).double()
    before = vectors.clone()
    loss = token_loss(hidden, weight, labels, lambda p, k, v: p.mul_(v.mul_(2).sum(-1)).where(k, 0), keep, vectors)
    assert torch.equal(vectors, before)
    expected = (ref.plain_logprobs(ref.plain_logits(hidden, weight), labels) * 2 * vectors.sum(-1) * keep).sum()
    assert_close(*(ref.with_gradients(value, hidden, weight) for value in (loss, expected / (labels >= 0).sum())))


@pytest.mark.parametrize("mode", ["checkpoint", "reentrant", "inference", "no_grad"])
def test_token_loss_under_autograds_modes(mode):
    hidden, weight, labels = ref.problem()
    weights = torch.rand(11).double()
    expected = ref.with_gradients(plain_focal(hidden, weight, labels, weights), hidden, weight)
    if mode in ("inference", "no_grad"):
        with torch.inference_mode() if mode == "inference" else torch.no_grad():
            assert_close(token_loss(hidden, weight, labels, focal, weights.clone()), expected[0])
        return
    checkpoint(token_loss, hidden, weight, labels, focal, weights, use_reentrant=mode == "reentrant").backward()
    assert_close([hidden.grad, weight.grad], expected[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["token_loss", "soft"])
def test_half_precision_with_a_loss_scale(backend, half_matmuls, dtype, name):
    hidden, weight, labels = ref.problem(12, 32, 100, dtype, ignored=0)
    weights = torch.rand(12) * 1e-6 * 30.0 ** (torch.arange(12) // 4)  # tiny, and larger from chunk to chunk
    logprobs, indices = ref.plain_logits(hidden, weight).detach().log_softmax(1).topk(5)
    q = 0.9 * logprobs.exp()  # close to the model's own, so p - q cancels

    def plain(hidden, weight):
        if name == "token_loss":
            return plain_focal(hidden, weight, labels, weights)
        return -(ref.plain_logits(hidden, weight).log_softmax(1).gather(1, indices) * q).sum(1).mean() / 2**16

    if name == "token_loss":
        loss = token_loss(hidden, weight, labels, focal, weights, chunk_size=4, backend=backend)
    else:
        loss = soft_cross_entropy(hidden, weight, indices, q, chunk_size=4, backend=backend) / 2**16
    wide = ref.in_float64(hidden, weight)
    found, theirs = (ref.with_gradients(value * 2**16, hidden, weight)[1:] for value in (loss, plain(hidden, weight)))
    for ours, other, truth in zip(found, theirs, ref.with_gradients(plain(*wide) * 2**16, *wide)[1:], strict=True):
        assert ref.relative_error(ours, truth) <= 2 * ref.relative_error(other, truth)


@pytest.mark.parametrize("k", [1, 32, 200])
@pytest.mark.parametrize("with_bias", [False, True])
def test_top_logprobs_of_a_wide_vocabulary(k, with_bias):
    hidden, weight, _ = ref.problem(5, 8, 40_011)
    weight = weight.detach()
    weight[-1], weight[100:140] = 9 * hidden[0].detach(), weight[100] * (1 + torch.arange(40)[:, None] / 100)
    bias = torch.randn(40_011).double() if with_bias else None
    expected = ref.plain_logits(hidden, weight, bias).log_softmax(1).topk(k)
    assert_close(top_logprobs(hidden, weight, k, bias=bias), tuple(expected))


def test_top_logprobs_past_the_allowed_entries(backend):
    hidden, weight, _ = ref.problem(2, 4, 70)
    logprobs, indices = top_logprobs(hidden, weight, 4, banned=torch.arange(70) < 68, backend=backend)
    assert_close(logprobs.exp().sum(1), torch.ones(2).double())
    assert (logprobs[:, 2:] == -math.inf).all()
    assert [len(set(row)) for row in indices.tolist()] == [4, 4]
    assert soft_cross_entropy(hidden, weight, indices, logprobs.exp().detach(), banned=torch.arange(70) < 68).isfinite()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": torch.tensor([[0, 9]] * 3)}, r"indices must be in \[0, 9\).*got 9 \(3 out"),
        ({"indices": torch.tensor([[-1, 0]] * 3)}, "indices must be in.*got -1"),
        ({"vocab_size": 1}, r"indices must be in \[0, 1\)"),
        ({"indices": torch.zeros(3, 2)}, "indices must have an integer dtype"),
        ({"indices": torch.zeros(4, 2, dtype=torch.int16)}, r"indices must have k.*\(3,\).*\(4, 2\)"),
        ({"indices": torch.zeros(3, dtype=torch.int64)}, "indices must have k"),
        ({"indices": None}, "indices must be a tensor"),
        ({"probabilities": torch.ones(3, 3)}, r"probabilities must have the indices' shape \(3, 2\)"),
        ({"probabilities": torch.ones(3, 2).long()}, "probabilities must have a floating-point dtype"),
        ({"probabilities": -torch.ones(3, 2)}, "got -1.0. Are they log-probabilities"),
        ({"probabilities": torch.full((3, 2), math.nan)}, "probabilities must be finite"),
        ({"label_smoothing": 0.1}, "soft_cross_entropy takes no label_smoothing"),
    ],
)
def test_bad_sparse_targets(change, message):
    targets = {"indices": torch.tensor([[0, 1]] * 3), "probabilities": torch.ones(3, 2)} | change
    with pytest.raises((ValueError, TypeError), match=message):
        soft_cross_entropy(torch.zeros(3, 4), torch.zeros(9, 4), **targets)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_bad_index_gives_nan_with_static_shapes(reduction):
    hidden, weight, _ = ref.problem(2)
    indices, q = torch.tensor([[0, 1], [2, 150]]), torch.tensor([[0.5, 0.5], [0.9, 0.1]])
    loss = soft_cross_entropy(hidden, weight, indices, q, static_shapes=True, reduction=reduction).sum()
    assert all(value.isnan().any() for value in ref.with_gradients(loss, hidden, weight))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_bad_label_gives_nan_whatever_the_objective_makes_of_it(reduction):
    hidden, weight, labels = ref.problem(ignored=0)
    labels[3] = 150
    loss = token_loss(hidden, weight, labels, torch.nan_to_num, static_shapes=True, reduction=reduction)
    assert loss.isnan().any()


@pytest.mark.parametrize("value", [-1.0, math.nan])
@pytest.mark.parametrize("trained", [True, False])
def test_token_loss_checks_its_token_weights(value, trained):
    hidden, weight, labels = ref.problem(ignored=0)
    with torch.set_grad_enabled(trained), pytest.raises(ValueError, match="token_weights must be finite"):
        token_loss(hidden, weight, labels, torch.exp, token_weights=torch.full((11,), value))


@pytest.mark.parametrize(("k", "message"), [(0, "k must be an integer of at least 1"), (151, "k=151 is more than")])
def test_a_bad_k(k, message):
    with pytest.raises(ValueError, match=message):
        top_logprobs(*ref.problem()[:2], k)


def test_the_grpo_examples_reward_goes_up():
    rewards = runpy.run_path(EXAMPLES / "grpo.py")["main"]()
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3


def test_the_top_k_examples_student_approaches_its_teacher():
    losses = runpy.run_path(EXAMPLES / "distill_top_k.py")["main"]()
    assert losses[-1] < 0.7 * losses[0]
