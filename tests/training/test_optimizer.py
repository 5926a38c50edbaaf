"""The default optimizer and the schedules, as a Trainer runs them."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lit_chunkce import GPT, ChunkedLMModule
from lit_chunkce.lightning.clipping import gradient_norm
from tests.toys import Plain, loader, make_batch, trainer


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


@pytest.mark.parametrize("options", [{"schedule": "step"}, {"warmup_steps": -1}, {"min_lr_ratio": 2}])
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
