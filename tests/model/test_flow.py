"""follow_tokens on parts whose faults are known, and on whole models."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

from lit_chunkce.model.flow import attention_stand_in, follow_tokens, is_following, not_followed, trace_width
from tests import zoo
from tests.backbone.models import tiny


def follow(function, model=None, shape=(2, 23), **options):
    x = torch.randn(*shape, zoo.WIDTH, requires_grad=True, generator=torch.Generator().manual_seed(0))
    return follow_tokens(model or nn.Module(), lambda given: function(given["x"]), {"x": x}, shape, **options)


def kinds(findings):
    return {finding.kind for finding in findings} - {"routes"}


@pytest.mark.parametrize(("name", "kind"), [*zoo.MIXING.items(), *zoo.TOKEN_WISE.items()])
def test_each_part_gets_its_finding_and_is_left_as_it_was(name, kind):
    part = zoo.Part(name)
    before = copy.deepcopy(part.state_dict()), torch.get_rng_state()
    attributes, python_state = set(vars(part)), random.getstate()
    found = kinds(follow(part, part))
    assert kind in found and "fails" not in found if kind else not found
    assert_close((part.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (set(vars(part)), random.getstate()) == (attributes, python_state)
    assert all(parameter.grad is None for parameter in part.parameters())


@pytest.mark.parametrize("name", [*zoo.MIXING, *zoo.TOKEN_WISE])
def test_the_zoo_is_what_it_says(name):
    """By values: a token-wise part gives the same results and gradients in pieces as whole, and keeps nothing."""
    torch.manual_seed(0)
    parts, x = [zoo.wake(zoo.Part(name))], torch.randn(2, zoo.LONG, zoo.WIDTH, requires_grad=True)
    parts.append(copy.deepcopy(parts[0]))
    x.data[1] /= 100
    results = []
    for part, size in zip(parts, (2 * zoo.LONG, 50), strict=True):
        pieces = [x] if size > zoo.LONG else x.flatten(0, 1)[None].split(size, 1)
        y = torch.cat([part(piece) for piece in pieces], 1).view_as(x)
        found = torch.autograd.grad(y.square().sum(), [x, part.table], materialize_grads=True)
        results.append(torch.cat([tensor.flatten() for tensor in (y, *found)]))
    is_same = torch.allclose(*results, atol=1e-4) and not hasattr(parts[0], "loss")
    assert is_same == (name in zoo.TOKEN_WISE)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


# Each takes a tensor and an axis. Along the features it is token-wise, and along the tokens it is not.
ALONG = {
    "softmax": lambda x, dim: x.softmax(dim),
    "mean": lambda x, dim: x - x.mean(dim, keepdim=True),
    "norm": lambda x, dim: F.normalize(x, dim=dim),
    "cumsum": lambda x, dim: x.cumsum(dim),
    "flip": lambda x, dim: x.flip(dim).flip(dim),
    "roll": lambda x, dim: x.roll(23 * 8, dim),
    "sort": lambda x, dim: x.sort(dim).values,
    "narrow": lambda x, dim: x + x.narrow(dim, 0, 1),
    "unbind": lambda x, dim: torch.stack(x.unbind(dim), dim),
    "index": lambda x, dim: x + x.index_select(dim, torch.tensor([1])),
    "gather": lambda x, dim: x.gather(dim, (x > 0).long()),
    "scatter": lambda x, dim: torch.zeros_like(x).scatter_add(dim, (x > 0).long(), x),
    "fourier": lambda x, dim: torch.fft.fft(x, dim=dim).real,
    "layer_norm": lambda x, dim: F.layer_norm(y := x.movedim(dim, -1), y.shape[-1:]).movedim(-1, dim),
    "product": lambda x, dim: ((y := x.movedim(dim, -1)[..., None]) @ y.mT @ y)[..., 0].movedim(-1, dim),
    "attention": lambda x, dim: attend(x.movedim(dim, -1)[..., None])[..., 0].movedim(-1, dim),
}  # fmt: skip


@pytest.mark.parametrize("name", ALONG)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_the_axis_decides(name, layout):
    def found(dim, **options):
        arrange = (
            (lambda x: x) if layout == "contiguous" else lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0)
        )
        return kinds(follow(lambda x: ALONG[name](arrange(x), dim), **options))

    assert ("mixes" in found(0), "mixes" in found(1), found(2)) == (True, True, set())
    assert ("mixes" in found(0, shape=(3, 5), by_rows=True), found(1, shape=(3, 5), by_rows=True)) == (True, set())


def test_a_finding_says_what_it_reaches_and_where_it_is():
    model = nn.Sequential(nn.Identity(), zoo.Part("keeps_a_loss"))

    def function(x):
        x.cumsum(1)  # reaches nothing
        return model(x), {"loss": x.sum()}

    found = {(finding.kind, finding.what, finding.target): finding for finding in follow(function, model)}
    assert found.keys() == {
        ("mixes", "mean", "state"), ("mixes", "sum", "extras"), ("state", "a tensor that outlives the call", "state"),
    }  # fmt: skip
    mean = found["mixes", "mean", "state"]
    assert (mean.module, mean.library, mean.sources) == ("1", "tests.zoo", {"x", "weights"})
    assert str(mean).startswith("it mixes tokens (mean at zoo.py:")


def test_a_kernel_that_torch_does_not_see_proves_nothing():
    assert kinds(follow(lambda x: x + torch.empty_like(x))) == {"unknown"}
    assert kinds(follow(lambda x: x if x.data_ptr() else None)) == {"unknown"}
    assert kinds(follow(lambda x: torch.empty_like(x).copy_(x))) == set()


def test_a_table_from_outside_and_a_failure():
    table = torch.randn(23, zoo.WIDTH)
    assert kinds(follow(lambda x: x + table)) == {"place"}
    assert kinds(follow(lambda x: x.view(-1, 16, zoo.WIDTH))) == {"fails"}


def test_only_the_result_may_drop_its_last_token():
    assert kinds(follow(lambda x: [x[:, :-1] * 2, x])) == set()
    assert kinds(follow(lambda x: torch.cat([x.new_zeros(2, 1, zoo.WIDTH), x[:, :-1]], 1))) == {"mixes"}


def test_a_branch_for_one_token_counts_only_if_one_token_may_come():
    def function(x):
        return x * 2 if x.shape[1] == 1 else x

    assert (kinds(follow(function)), kinds(follow(function, shortest=1))) == (set(), {"length"})


def test_the_callers_own_bookkeeping_is_passed_over():
    def function(x):
        with not_followed():
            assert is_following()
            range(x.shape[1]), x.tolist()
        return x

    assert (follow(function), is_following()) == ([], False)


def test_the_width_divides_no_axis():
    assert (trace_width(nn.Linear(46, 8)), trace_width(nn.Linear(46, 8), 29)) == (29, 31)


@pytest.mark.parametrize(
    ("model_type", "options", "expected"),
    [
        ("gpt2", {"pad_token_id": None}, set()),
        ("gpt2", {}, {"value"}),  # without a mask, it looks for its padding token
        ("mixtral", {"experts_implementation": "eager"}, set()),
        ("mixtral", {"experts_implementation": "grouped_mm"}, set()),
        ("mixtral", {"experts_implementation": "batched_mm"}, set()),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {"value"}),
        ("lfm2", {}, {"mixes"}),
    ],
)
def test_whole_models_around_attention(model_type, options, expected, monkeypatch):
    model = tiny(model_type, **options)
    model.config._attn_implementation = "stand-in"
    monkeypatch.setitem(
        transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping,
        "stand-in",
        lambda _, *args, **__: (attention_stand_in(*args[:3]).transpose(1, 2).contiguous(), None),
    )
    width = trace_width(model)
    inputs = {"input_ids": torch.ones(2, width).long(), "position_ids": (torch.arange(width) % 9).expand(2, -1)}
    found = kinds(follow_tokens(model, lambda given: model(**given, use_cache=False).logits, inputs, (2, width)))
    assert found >= expected if expected else not found
