"""The default optimizer and the schedules, as a Trainer runs them."""

import copy
import math
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import AdamW

from lit_chunkce import GPT, ChunkedLMModule, estimate_memory
from lit_chunkce.lightning.clipping import gradient_norm
from tests.toys import VOCAB, Plain, loader, make_batch, sgd, trainer


def rates(batches=6, accumulate=1, **options):
    seen = []
    note = LambdaCallback(
        on_before_optimizer_step=lambda _, __, optimizer: seen.append(optimizer.param_groups[0]["lr"])
    )
    module = ChunkedLMModule(Plain(), learning_rate=0.1, **options)
    trainer(callbacks=[note], accumulate_grad_batches=accumulate).fit(module, loader([make_batch()] * batches))
    return seen


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [
        ("linear", [1, 0.8, 0.6, 0.4]),
        ("cosine", [1, 0.6 + 0.2 * math.sqrt(2), 0.6, 0.6 - 0.2 * math.sqrt(2)]),
        ("constant", [1, 1, 1, 1]),
    ],
)
def test_the_schedules(schedule, decay):
    expected = [0.1 * factor for factor in [0.5, 1, *decay]]
    assert rates(schedule=schedule, warmup_steps=2, min_lr_ratio=0.2) == pytest.approx(expected)


def test_the_users_scheduler_steps_with_the_optimizer():
    halve = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)  # noqa: E731
    assert rates(accumulate=2, lr_scheduler=halve) == pytest.approx([0.1, 0.05, 0.025])


def test_only_trained_matrices_decay():
    module = ChunkedLMModule(GPT(16, 8, 1, 1), learning_rate=0.1, weight_decay=0.5, schedule="constant", warmup_steps=0)
    module.model.blocks[0].up.requires_grad_(False)
    before = {name: parameter.detach().clone() for name, parameter in module.named_parameters()}
    optimizer = module.configure_optimizers()["optimizer"]
    for parameter in module.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, parameter in module.named_parameters():
        torch.testing.assert_close(parameter, before[name] * (1 if "norm" in name or ".up." in name else 0.95))


@pytest.mark.parametrize(
    "options", [{"schedule": "step"}, {"warmup_steps": -1}, {"min_lr_ratio": 2}, {"decay_steps": 5}]
)
def test_a_bad_schedule_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ChunkedLMModule(Plain(), **options)


def test_a_frozen_model_is_refused():
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        ChunkedLMModule(Plain().requires_grad_(False)).configure_optimizers()


def test_the_gradient_norm_counts_a_sparse_gradient():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters())
    assert gradient_norm(optimizer) is None
    model(torch.tensor([1, 1, 2])).sum().backward()
    expected = torch.cat([parameter.grad.to_dense().flatten() for parameter in model.parameters()]).norm()
    torch.testing.assert_close(gradient_norm(optimizer), expected)


def made(**options):
    group = ChunkedLMModule(Plain(), **options).configure_optimizers()["optimizer"].param_groups[0]
    return group["initial_lr"], group["weight_decay"], group.get("betas")


def test_the_users_optimizer_gets_the_settings_that_were_given():
    assert made(optimizer=AdamW) == (1e-3, 0.01, (0.9, 0.999))
    assert made(optimizer=AdamW, learning_rate=3e-4)[0] == 3e-4
    assert made(optimizer=AdamW, learning_rate=0.05, weight_decay=0.2, betas=[0.5, 0.6]) == (0.05, 0.2, (0.5, 0.6))
    assert made(optimizer=sgd) == made(optimizer=sgd, learning_rate=0.5) == (0.5, 0, None)
    assert made(optimizer=sgd, learning_rate=3e-4)[0] == 0.5  # as the saved configs of earlier releases have it


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": sgd, "learning_rate": 0.05}, "learning_rate=0.05.*SGD, was made with lr=0.5"),
        ({"optimizer": partial(AdamW, lr=1e-3), "learning_rate": 0.05}, "was made with lr=0.001"),
        ({"optimizer": sgd, "betas": (0.5, 0.6)}, "has no betas"),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        made(**options)


@pytest.mark.parametrize(("optimizer", "as_callback"), [(AdamW, False), (sgd, False), (None, True)])
def test_the_rate_that_the_tuner_finds_is_used(optimizer, as_callback):
    torch.manual_seed(0)
    seen, batches, search = [], loader([make_batch()] * 30), {"min_lr": 1e-3, "max_lr": 0.1}
    module = ChunkedLMModule(Plain(), optimizer=optimizer, schedule="constant", warmup_steps=0)
    note = LambdaCallback(on_before_optimizer_step=lambda _, __, made: seen.append(made.param_groups[0]["lr"]))
    finders = [LearningRateFinder(num_training_steps=20, **search)] if as_callback else []
    runner = trainer(callbacks=[note, *finders], max_steps=3)
    if not as_callback:
        Tuner(runner).lr_find(module, batches, num_training=20, **search)
    runner.fit(module, batches)
    assert module.learning_rate > 1e-3
    assert seen == pytest.approx([module.learning_rate] * 3)


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({}, [0.5, *[1] * 8, 0.6]),
        ({"decay_steps": 4}, [0.5, *[1] * 6, 0.8, 0.6, 0.4]),
        ({"decay_steps": 99}, [0.5, 1, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]),
    ],
)
def test_wsd_holds_the_peak_and_then_decays(options, factors):
    found = rates(10, schedule="wsd", warmup_steps=2, min_lr_ratio=0.2, **options)
    assert found == pytest.approx([0.1 * factor for factor in factors])


MUON = {"optimizer": "muon", "schedule": "constant", "warmup_steps": 0}


@pytest.mark.parametrize("tied", [False, True])
def test_muon_is_torchs_for_hidden_matrices_and_adamw_for_the_rest(tied):
    model, batches = GPT(VOCAB, 8, 1, 1, tie_embeddings=tied), [make_batch() for _ in range(3)]
    plain = copy.deepcopy(model)
    hidden = [weight for weight in plain.blocks.parameters() if weight.ndim == 2]
    ends, vectors = {plain.embedding.weight, plain.lm_head.weight}, [x for x in plain.parameters() if x.ndim == 1]
    optimizers = [
        torch.optim.Muon(hidden, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        AdamW([{"params": list(ends)}, {"params": vectors, "weight_decay": 0}], 0.01, (0.9, 0.95), weight_decay=0.1),
    ]
    module = ChunkedLMModule(model, learning_rate=0.01, weight_decay=0.1, **MUON)

    def follow(*_):  # with the same gradients, since Muon rounds them to bfloat16
        for own, weight in zip(plain.parameters(), model.parameters(), strict=True):
            own.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()

    trainer(callbacks=[LambdaCallback(on_before_optimizer_step=follow)]).fit(module, loader(batches))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_muons_small_steps_add_up_in_bfloat16():
    start, moved = GPT(VOCAB, 16, 1, 1).bfloat16(), []
    gradient = torch.randn(64, 16)
    for dtype in (torch.float32, torch.bfloat16):
        module = ChunkedLMModule(copy.deepcopy(start).to(dtype), learning_rate=1e-5, **MUON)
        optimizer, weight = module.configure_optimizers()["optimizer"], module.model.blocks[0].up.weight
        for _ in range(300):
            weight.grad = gradient.to(dtype)
            optimizer.step()
        moved.append(weight.float() - start.blocks[0].up.weight)
    assert (moved[1] - moved[0]).norm() < 0.1 * moved[0].norm()


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_muon_resumes_exactly(precision, tmp_path):
    start, batches = GPT(VOCAB, 8, 1, 1), loader([make_batch() for _ in range(4)])

    def fit(steps, path=None):
        module, runner = ChunkedLMModule(copy.deepcopy(start), **MUON), trainer(max_steps=steps, precision=precision)
        runner.fit(module, batches, ckpt_path=path)
        runner.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.state_dict()

    fit(2)
    torch.testing.assert_close(fit(4, tmp_path / "2.ckpt"), fit(4), rtol=0, atol=0)


def test_the_estimate_counts_one_moment_for_muons_matrices():
    model = GPT(VOCAB, 256, 1, 1)
    hidden = sum(weight.numel() for weight in model.blocks.parameters() if weight.ndim == 2)
    expected = 4 * (2 * sum(weight.numel() for weight in model.parameters()) - hidden) / 2**20
    estimate = estimate_memory(ChunkedLMModule(model, **MUON), batch_size=1, seq_len=16)
    assert estimate.optimizer_state_mib == pytest.approx(expected, rel=0.01)


def test_what_muon_cannot_train_is_refused():
    with pytest.raises(ValueError, match="optimizer must be"):
        ChunkedLMModule(Plain(), optimizer="moun")
    model = Plain()
    model.mix.requires_grad_(False)
    with pytest.raises(ValueError, match="trains none"):
        ChunkedLMModule(model, **MUON).configure_optimizers()
    with pytest.raises(ValueError, match="float16"):
        trainer().fit(ChunkedLMModule(Plain().half(), **MUON), loader([make_batch()]))
