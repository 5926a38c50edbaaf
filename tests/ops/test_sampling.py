import types
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from lit_chunkce import linear_cross_entropy, set_sampling_step
from lit_chunkce.ops.device_profile import DeviceProfile, assume_device
from lit_chunkce.ops.engine import estimate as engine
from lit_chunkce.ops.engine.device import DEVICES
from lit_chunkce.ops.sampled.gradients import SampledGradients
from tests import reference as ref


def zipf_problem(tokens=24, vocab=600):
    """A long tail of rare entries, and operands with large means, as in a trained model."""
    hidden, weight, _ = ref.problem(tokens, 8, vocab)
    bias = (-1.5 * torch.arange(1, vocab + 1).double().log()).requires_grad_()
    hidden, weight = (hidden.detach() / 2 + 0.3).requires_grad_(), (weight.detach() + 0.5).requires_grad_()
    return hidden, weight, bias, torch.multinomial(ref.plain_logits(hidden, weight, bias).softmax(1), 1)[:, 0]


def gradients(problem, loss=linear_cross_entropy, **options):
    hidden, weight, bias, labels = problem
    return ref.with_gradients(loss(hidden, weight, labels, bias=bias, **options), hidden, weight, bias)


@pytest.fixture(params=["cpu", "accelerator"])
def host_branch(request, monkeypatch):
    for kind in ("cpu", "cpu_bf16"):
        monkeypatch.setitem(DEVICES, kind, replace(DEVICES[kind], accelerator=request.param == "accelerator"))


@pytest.mark.parametrize(
    "options", [{}, {"softcap": 30.0, "label_smoothing": 0.05, "z_loss": 0.01, "token_weights": torch.arange(24.0)}]
)
def test_it_is_unbiased_for_rare_entries_too(host_branch, monkeypatch, options):
    problem, draws = zipf_problem(), 400
    # A chunk's sample depends on one uniform number. Spreading those evenly leaves less chance in the mean.
    offsets = iter(((torch.arange(draws) + torch.rand(draws)) / draws).repeat_interleave(2).tolist())
    monkeypatch.setattr(torch, "rand", lambda *args, **kwargs: next(offsets))
    exact = gradients(problem, ref.plain_loss, **options)
    samples = [gradients(problem, gradient_tolerance=0.05, chunk_size=12, **options) for _ in range(draws)]
    assert_close([samples[0][0], samples[0][3]], [exact[0], exact[3]])  # the loss and the bias gradient are exact
    for index, part in ((1, slice(None)), (2, slice(None)), (2, slice(400, None))):
        errors = torch.stack([sample[index][part] - exact[index][part] for sample in samples])
        one_draw = errors.square().sum((1, 2)).mean().sqrt()
        assert one_draw > 1e-6 * exact[index][part].norm()
        assert errors.mean(0).norm() < 0.5 * one_draw / draws**0.5  # a bias would not fall with more draws


@pytest.mark.parametrize("trained", [True, False])
def test_the_error_follows_the_tolerance(backend, host_branch, trained):
    problem = zipf_problem()
    problem[1].requires_grad_(trained)
    problem[2].requires_grad_(trained)
    exact, found = gradients(problem, ref.plain_loss), gradients(problem, gradient_tolerance=0.03, backend=backend)
    for ours, truth in zip(found[1:3], exact[1:3], strict=True):
        assert 0.003 < ref.relative_error(ours, truth) < 0.045


def test_the_weights_error_holds_where_rare_entries_rows_are_coherent():
    """With many tokens of few kinds, a rare entry's small gradients all point one way, and add up."""
    hidden, weight, bias, _ = zipf_problem(vocab=3000)
    hidden = (hidden.detach()[:3] * 3).repeat(170, 1).requires_grad_()
    probabilities = ref.plain_logits(hidden, weight, bias).softmax(1)
    problem = (hidden, weight, bias, torch.multinomial(probabilities, 1)[:, 0])
    found, exact = gradients(problem, gradient_tolerance=0.02), gradients(problem, ref.plain_loss)
    assert 0.005 < ref.relative_error(found[2], exact[2]) < 0.03


def test_the_hidden_error_holds_where_rare_entries_have_long_rows():
    hidden, weight, bias, _ = zipf_problem(vocab=3000)
    hidden, weight = (hidden.detach() / 50).requires_grad_(), weight.detach()
    weight[100:] *= 10
    labels = torch.multinomial(ref.plain_logits(hidden, weight, bias).softmax(1)[:, :100], 1)[:, 0]
    problem = (hidden, weight, bias.detach(), labels)
    found, exact = gradients(problem, gradient_tolerance=0.02), gradients(problem, ref.plain_loss)
    assert 0.005 < ref.relative_error(found[1], exact[1]) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(half_matmuls, host_branch, dtype):
    *operands, labels = zipf_problem()
    halves = [operand.detach().to(dtype).requires_grad_() for operand in operands]
    exact = gradients([*(half.detach().double().requires_grad_() for half in halves), labels], ref.plain_loss)
    found = gradients([*halves, labels], gradient_tolerance=0.05, chunk_size=12)
    for index in (1, 2):
        assert 0.01 < ref.relative_error(found[index], exact[index]) < 0.075


@pytest.mark.parametrize("row", [0, 20])
def test_nan_reaches_the_gradients(host_branch, row):
    problem = zipf_problem()
    problem[0].detach()[row, 0] = torch.nan
    _, hidden, weight, _ = gradients(problem, gradient_tolerance=0.05, chunk_size=12)
    assert hidden[row].isnan().all()
    assert weight.isnan().any()


def test_draws_follow_the_seed_and_leave_torchs_stream_alone():
    problem = zipf_problem()

    def two_draws(seed, step):
        torch.manual_seed(seed)
        set_sampling_step(step)
        state = torch.get_rng_state()
        drawn = torch.stack([gradients(problem, gradient_tolerance=0.05)[1] for _ in range(2)])
        assert torch.equal(state, torch.get_rng_state())
        return drawn

    first = two_draws(1, 7)
    assert not torch.equal(first[0], first[1])
    assert torch.equal(first, two_draws(1, 7))
    assert not torch.equal(first, two_draws(2, 7))
    assert not torch.equal(first, two_draws(1, 8))


def test_seeding_again_repeats_the_draws():
    problem, runs = zipf_problem(), []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(torch.stack([gradients(problem, gradient_tolerance=0.05)[1] for _ in range(2)]))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0][0], runs[0][1])
    assert not hasattr(torch.cuda.manual_seed_all, "__wrapped__")


@pytest.mark.parametrize("trained", [True, False])
def test_it_never_costs_a_matmul_or_a_chunk(monkeypatch, trained):
    plans, make_plan = [], engine.make_plan
    monkeypatch.setattr(engine, "make_plan", lambda *args: plans.append(make_plan(*args)) or plans[-1])
    hidden = torch.empty(4096, 768, device="meta", requires_grad=True)
    weight = torch.empty(50257, 768, device="meta", requires_grad=trained)
    for budget in (None, "64MiB", "26MiB", "8MiB"):
        for tolerance in (0, 0.01):
            labels = torch.empty(4096, dtype=torch.long, device="meta")
            with assume_device(DeviceProfile(torch.device("cpu"))):
                linear_cross_entropy(hidden, weight, labels, memory_budget=budget, gradient_tolerance=tolerance)
        exact, sampled = plans[-2:]
        assert sampled.gradients_in_forward >= exact.gradients_in_forward
        assert sampled.sample_tile or sampled == exact
    assert plans[1].sample_tile
    assert plans[1].rows >= min(plans[0].rows, plans[0].device.max_rows)  # exact tiles may be stretched beyond that


@pytest.mark.parametrize(
    "options", [{"gradient_tolerance": 1e-6}, {"gradient_tolerance": 0.05, "vocab_size": 600, "logit_scale": 0.0}]
)
def test_it_is_exact_where_sampling_would_not_pay(host_branch, options):
    problem = zipf_problem()
    plain = {name: value for name, value in options.items() if name != "gradient_tolerance"}
    assert_close(gradients(problem, chunk_size=10, **options), gradients(problem, ref.plain_loss, **plain))


def test_it_refuses_mps():
    grid = types.SimpleNamespace(inputs=types.SimpleNamespace(hidden=types.SimpleNamespace(device=torch.device("mps"))))
    with pytest.raises(ValueError, match="which MPS lacks"):
        SampledGradients(grid)


def test_a_later_chunk_may_turn_exact():
    hidden, weight, bias, labels = zipf_problem()
    sharp = torch.cat([hidden.detach()[:12] * 40, hidden.detach()[12:]]).requires_grad_()
    problem = (sharp, weight, bias, labels)
    found, exact = gradients(problem, gradient_tolerance=1e-4, chunk_size=12), gradients(problem, ref.plain_loss)
    assert 1e-9 < ref.relative_error(found[2], exact[2]) < 3e-4
    assert_close([found[1][12:], found[3]], [exact[1][12:], exact[3]])
