import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils import _python_dispatch

from lit_chunkce._compat import fake_tensors
from lit_chunkce._compat.dispatch import (
    custom_function,
    dispatch_mode,
    output_layouts,
    running_backward,
    signature_of,
    storage_of,
)
from lit_chunkce._compat.hooks import call_hooks, has_gradient_hooks


def test_operators_arrive_with_their_signatures():
    x, seen = torch.ones(2), []
    with dispatch_mode(lambda func, args, kwargs: seen.append(signature_of(func)) or func(*args, **kwargs)):
        x.add_(x)
    assert seen == [("add_", {"self": None, "other": None, "alpha": 1}, ("self",))]
    assert storage_of(x[1:]) is x.untyped_storage()


MODES = {
    "plain": lambda: dispatch_mode(None),
    "compiles": lambda: dispatch_mode(None, compiles=True),
    "estimate": lambda: fake_tensors.dispatch_mode(None),
}


@pytest.mark.parametrize("first", MODES)
@pytest.mark.parametrize("second", MODES)
def test_modes_that_overlap_in_two_threads_leave_torch_as_it_was(first, second):
    """With a flag left on, dynamo compiles a block again at each call under keep_attention, up to its limit."""

    def flags():
        return {name: value for name, value in vars(_python_dispatch).items() if name.startswith("_is_in_")}

    def overlap():
        with MODES[second]():
            turns.wait()
            turns.wait()

    turns = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        with MODES[first]():
            other = pool.submit(overlap)
            turns.wait()
        is_on_for_the_second = _python_dispatch.is_in_torch_dispatch_mode()
        turns.wait()
        other.result()
    assert (is_on_for_the_second, set(flags().values())) == (True, {False})


def test_a_custom_functions_node():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x.double().sum()

        @staticmethod
        def backward(ctx, gradient, _):
            return gradient * (running_backward() >= 0)

    x = torch.ones(3, requires_grad=True)
    y = Pair.apply(x)[0]
    assert (custom_function(y.grad_fn), custom_function((x * 2).grad_fn)) == (Pair, None)
    assert output_layouts(y.grad_fn) == [((3,), torch.float32), ((), torch.float64)]
    assert (torch.autograd.grad(y.sum(), x)[0].sum(), running_backward()) == (3, -1)


def test_hooks_show():
    layer = nn.Linear(1, 1)
    with (
        layer.weight.register_hook(print),
        layer.register_full_backward_hook(print),
        layer.register_forward_hook(print),
    ):
        assert (has_gradient_hooks(layer.weight), has_gradient_hooks(layer)) == (True, True)
        assert [list(table.values()) for table in call_hooks(layer)] == [[], [print]]
    assert (has_gradient_hooks(layer.weight), has_gradient_hooks(layer)) == (False, False)
