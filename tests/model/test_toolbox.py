"""Patching, copying, trying and replaying a model."""

import contextlib
import copy
import functools
import gc
import inspect
import random
import types
import weakref
from contextvars import ContextVar

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lit_chunkce.model.copy import copy_module
from lit_chunkce.model.override import overriding
from lit_chunkce.model.patch import Patch, patches_in, renew_patches
from lit_chunkce.model.replay import checkpoint, replayed
from lit_chunkce.model.snapshot import SMALL
from lit_chunkce.model.trial import trial

SCALE = replayed(ContextVar("scale", default=1.0))


class Add(Patch):
    def __init__(self, module, amount):
        super().__init__(module)
        self.amount = amount

    def __call__(self, x):
        return self.__wrapped__(x) + self.amount * self.active


def seed():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("order", [1, -1])
def test_patches_come_off_in_any_order(order):
    module = nn.Identity()
    before, patches = set(vars(module)), [Add(module, 1).install(), Add(module, 10).install()][::order]
    assert module(0) == copy.deepcopy(module)(0) == 11
    assert list(inspect.signature(module.forward).parameters) == ["input"]
    patches[0].remove()
    assert module(0) == patches[1].amount
    patches[1].remove()
    assert set(vars(module)) == before


def test_a_patch_under_another_wrapper_is_removed_and_installed_in_place():
    module = nn.Identity()
    inner = Add(module, 1).install()
    module.forward = functools.wraps(inner, updated=())(lambda x: 2 * inner(x))
    inner.remove()
    assert (module(1), patches_in(module, Add)) == (2, [])
    Add(module, 5).install()
    assert module(1) == 12


@pytest.mark.parametrize("calls_the_old", [False, True])
def test_a_displaced_patch_is_renewed_and_applies_once(calls_the_old):
    module = nn.Identity()
    old = Add(module, 1).install()
    module.forward = types.MethodType(lambda self, x: 2 * (old(x) if calls_the_old else x), module)
    for _ in range(2):
        renew_patches(module, Add)
        assert module(3) == 7


def test_a_copy_shares_tensors_and_has_no_patches():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    x, seen = torch.ones(2), []
    plain = model(x)
    Add(model[0], 1).install()
    model[1].register_forward_hook(lambda *_: seen.append(1))
    assert_close(copy_module(model, hooks=False)(x), plain)
    assert not seen
    assert copy_module(model)[0].weight is model[0].weight
    swapped = copy_module(model, torch.clone).eval()
    assert_close(swapped(x), plain)
    assert seen
    assert model.training
    assert swapped[0].weight is swapped[1].weight is not model[0].weight


class Restless(nn.Module):
    """Its result depends on all that it changes."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.activation = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()
        self.count, self.history, self.settings = nn.Buffer(torch.zeros(())), [], {"scale": 1.0}
        self.table, self.calls, self.generator = nn.Buffer(torch.ones(SMALL)), 0, torch.Generator().manual_seed(1)

    def forward(self, x):
        self.count += 1
        self.calls += 1
        self.table.mul_(1.5)
        noise = sum(draws()) + torch.rand((), generator=self.generator)
        x = self.norm(self.linear(x)) * (self.count + self.calls + len(self.history) + self.table[0] + noise)
        self.last = self.activation(x * self.settings["scale"] * SCALE.get() / 9).square()
        self.history.append(self.calls)
        self.activation = nn.Sigmoid()
        return self.last.sin()


def test_a_trial_leaves_no_trace():
    seed()
    model, x = Restless().eval(), torch.randn(3, 4)
    untried = copy.deepcopy(model)
    seed()
    with contextlib.suppress(KeyError), trial(model, training=True), torch.no_grad():
        model(x)
        model.linear.weight.data[0] /= 2
        model.linear.bias.data = torch.zeros(4)
        model.norm.weight.div_(2)
        raise KeyError
    assert not hasattr(model, "last")
    assert not any(part.training for part in model.modules())
    assert_close(model.state_dict(), untried.state_dict(), rtol=0, atol=0)
    found = model(x)
    seed()
    assert torch.equal(found, untried(x))


def test_a_replay_sees_the_first_pass_and_repeats_no_effect():
    def run(call):
        seed()
        model, x = Restless(), torch.randn(3, 4, requires_grad=True)
        hook = model.linear.register_forward_hook(lambda *given: given[-1].exp())
        token = SCALE.set(0.5)
        with torch.autocast("cpu"), overriding(model.norm, forward=lambda x, own=model.norm.forward: own(x).cos()):
            loss = call(model, x).sum()
        SCALE.reset(token), hook.remove()
        model.settings["scale"] = 3.0
        loss = loss + call(model, x).sum()
        model.eval().linear.bias.requires_grad_(False)
        loss.backward(retain_graph=True)
        loss.backward()
        state = [model.calls, model.history, model.training, model.linear.bias.requires_grad, draws()]
        return x.grad, model.linear.weight.grad, model.state_dict(), model.generator.get_state(), state

    assert_close(run(lambda model, x: checkpoint(model, model, x)), run(lambda model, x: model(x)), rtol=0, atol=0)


def test_a_replay_does_not_keep_earlier_steps_alive():
    model, inputs = Restless(), []
    for _ in range(3):
        x = torch.randn(3, 4, requires_grad=True)
        inputs.append(weakref.ref(x))
        checkpoint(model, model, x)
    gc.collect()
    assert [held() is None for held in inputs] == [True, True, False]


def test_overriding_leaves_no_namesake_for_a_command_line_to_find():
    with overriding(Restless(), forward=print):
        pass
    parser = pytest.importorskip("jsonargparse").ArgumentParser(exit_on_error=False)
    parser.add_argument("--model", type=Restless)
    assert parser.parse_args(["--model=Restless"]).model.class_path == f"{__name__}.Restless"
