import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from lit_chunkce._compat.modules import has_gradient_hooks, may_be_state, scratch_copy


def test_a_scratch_copy_shares_weights_and_nothing_else():
    model, calls = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), []
    model[0].register_forward_hook(lambda *_: calls.append("after"))
    model[0].register_forward_pre_hook(lambda *_: calls.append("before"))
    model.compile(backend="eager")
    twin = scratch_copy(model)
    twin(torch.randn(4, 3))
    assert (twin[0].weight is model[0].weight, calls) == (True, [])
    assert (twin[1].num_batches_tracked, model[1].num_batches_tracked) == (1, 0)


def test_gradient_hooks_show():
    weight = nn.Parameter(torch.ones(1))
    with weight.register_hook(lambda gradient: gradient):
        assert has_gradient_hooks(weight)
    assert not has_gradient_hooks(weight)


def test_buffers_without_values_are_no_state():
    fake = FakeTensorMode().from_tensor(torch.ones(1))
    assert list(map(may_be_state, (torch.ones(1), torch.ones(1, device="meta"), fake))) == [True, False, False]
