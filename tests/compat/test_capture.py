"""Each private name of torch that capturing logits relies on still means what it did."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import lit_chunkce as lc
from lit_chunkce._compat import capture
from lit_chunkce.model.copy import copy_module
from tests.toys import VOCAB, WIDTH, Plain, make_batch


def test_a_tensor_without_data():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    tensor = capture.tensor_without_data(Hollow, torch.Size([2**30, 2**20]), torch.bfloat16)
    assert (type(tensor), tensor.numel(), tensor.dtype) == (Hollow, 2**50, torch.bfloat16)


def test_values_and_versions():
    real = torch.ones(2)
    with FakeTensorMode():
        fake = torch.ones(2)
    assert [capture.has_values(x) for x in (real, real.to("meta"), fake, nn.Parameter(fake))] == [True, *[False] * 3]
    before = capture.version_of(real)
    real[:1].mul_(2)
    assert capture.version_of(real) > before
    with torch.inference_mode():
        assert capture.version_of(torch.ones(1)) is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_seeing_a_checkpoint_from_inside(reentrant):
    def look(tensor=None):
        seen.append((capture.inside_autograd_function(), capture.checkpoint_in_progress() is not None))
        return tensor

    seen = []
    checkpoint(lambda x: look(x) * 2, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    for context in (torch.no_grad, torch.inference_mode, torch.autograd.graph.save_on_cpu):
        with context():
            look()
    assert seen == [(reentrant, not reentrant), *[(False, False)] * 3]


def test_wrappers_children_and_hooks():
    layer = nn.Linear(2, 2)
    assert capture.wrapped_module(torch.compile(layer)) is capture.wrapped_module(checkpoint_wrapper(layer)) is layer
    assert capture.wrapped_module(layer) is None
    assert capture.slots(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}
    assert capture.own_parameter(layer, "weight") is layer.weight
    assert not capture.has_hooks(layer)
    layer.register_forward_pre_hook(print, with_kwargs=True)
    twin = copy.deepcopy(layer)
    assert capture.has_hooks(twin)
    capture.remove_pre_hook(twin, print)
    assert (capture.has_hooks(twin), capture.has_hooks(layer)) == (False, True)
    layer.register_forward_hook(print)
    assert (
        list(capture.forward_hooks(layer).values()) == list(getattr(layer, capture.FORWARD_HOOKS).values()) == [print]
    )


def test_a_shallow_copy_keeps_the_state_of_its_time():
    head = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).eval()
    head[0].forward = functools.partial(nn.Linear.forward, head[0])
    inputs = torch.randn(4, 2)
    expected, twin = head(inputs), copy_module(head)
    assert list(map(id, capture.held_tensors(twin))) == list(map(id, capture.held_tensors(head)))
    head.train()[0].weight = nn.Parameter(torch.zeros(3, 2))
    assert torch.equal(twin(inputs), expected)


def test_outputs_are_containers():
    ids = make_batch()["input_ids"]
    out = lc.chunk_head(Plain())(ids, labels=ids)
    assert pytree.tree_map(torch.clone, out).stats.nll.shape == ids.shape
    assert len(pytree.tree_leaves(out)) == 6


def test_a_checkpointed_head_is_refused():
    ids = make_batch()["input_ids"]
    with pytest.raises(lc.UnsupportedModelError, match="wrapped for activation checkpointing"):
        lc.chunk_head(Plain(head=checkpoint_wrapper(nn.Linear(WIDTH, VOCAB))))(ids, labels=ids)


def test_where_a_name_is_missing_only_its_feature_fails(monkeypatch):
    monkeypatch.delattr(torch._C, "_is_fwd_grad_enabled")
    ids = make_batch()["input_ids"]
    with pytest.raises(RuntimeError, match=r"Chunking a model's head needs torch\._C\._is_fwd_grad_enabled"):
        lc.chunk_head(Plain())(ids, labels=ids)
    assert lc.linear_cross_entropy(torch.ones(2, 10, 4), torch.ones(VOCAB, 4), ids) > 0
