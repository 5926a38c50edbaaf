import torch
from torch import nn

from lit_chunkce._compat.modules import has_gradient_hooks


def test_gradient_hooks_show():
    weight = nn.Parameter(torch.ones(1))
    with weight.register_hook(lambda gradient: gradient):
        assert has_gradient_hooks(weight)
    assert not has_gradient_hooks(weight)
