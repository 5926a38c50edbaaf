"""The operators beside the rest of torch: opcheck, transforms, FLOP counters, and tensors without values."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import peak_bytes
from lit_chunkce import (
    LossOptions,
    distillation_loss,
    linear_cross_entropy,
    soft_cross_entropy,
    token_logprobs,
    token_loss,
    top_logprobs,
)
from lit_chunkce.ops import operator
from lit_chunkce.ops.device_profile import DeviceProfile, assume_device
from lit_chunkce.ops.request import Head, Request, Targets
from lit_chunkce.ops.score import score
from tests import reference as ref


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "lit_chunkce":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def with_adapter(hidden, weight, labels):
    head = Head(hidden, weight.detach(), adapter_hidden=hidden[:, :2], adapter_weight=weight[:, :2])
    return score(head, Targets(labels), Request("loss", LossOptions())).value


CALLS = {
    "fused": lambda h, w, y: linear_cross_entropy(h, w, y, return_stats=True, extra_stats=["logsumexp"])[0],
    "static": lambda h, w, y: linear_cross_entropy(h, w, y, static_shapes=True, reduction="none").sum(),
    "entropy": lambda h, w, y: sum(token_logprobs(h, w, y, return_entropy=True)).sum(),
    "adapter": with_adapter,
    "distillation": lambda h, w, y: distillation_loss(h, w, 2 * h.detach(), w.detach(), y),
    "top": lambda h, w, y: top_logprobs(h, w, 3)[0].sum(),
    "soft": lambda h, w, y: soft_cross_entropy(h, w, y[:, None], h[:, :1].abs()),
    "token_loss": lambda h, w, y: token_loss(h, w, y, lambda logprobs, a: a * logprobs.exp(), h[:, 0], z_loss=0.1),
}


@pytest.mark.parametrize("name", ["fused", "static", "entropy", "adapter", "top", "deferred"])
def test_opcheck(name, request):
    hidden, weight, labels = ref.problem(5, 4, 64, torch.float32, ignored=0 if name == "deferred" else 0.3)
    if name == "deferred":
        request.getfixturevalue("like_a_gpu")
        hidden, weight = (tensor.detach().bfloat16().requires_grad_() for tensor in (hidden, weight))
    with Calls() as seen:
        CALLS.get(name, linear_cross_entropy)(hidden, weight, labels).backward()
    assert len(seen.calls) == (1 if name in ("fused", "adapter") else 2)
    for number, (func, args) in enumerate(seen.calls):
        leaves = [a.detach().requires_grad_(a.requires_grad and not number) if torch.is_tensor(a) else a for a in args]
        torch.library.opcheck(func, leaves, test_utils=("test_schema", "test_autograd_registration", "test_faketensor"))


@pytest.mark.parametrize("name", ["adapter", "distillation", "top", "soft", "token_loss"])
def test_a_whole_graph_compiles(name):
    torch.compiler.reset()
    hidden, weight, labels = ref.problem()
    compiled = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True)
    assert_close(*(ref.with_gradients(run(hidden, weight, labels), hidden, weight) for run in (compiled, CALLS[name])))


def dual(loss, hidden):
    with forward_ad.dual_level():
        return loss(forward_ad.make_dual(hidden, torch.ones_like(hidden)))


TRANSFORMS = {
    "jvp": lambda loss, hidden: torch.func.jvp(loss, (hidden,), (torch.ones_like(hidden),)),
    "jacfwd": lambda loss, hidden: torch.func.jacfwd(loss)(hidden),
    "grad": lambda loss, hidden: torch.func.grad(loss)(hidden),
    "jacrev": lambda loss, hidden: torch.func.jacrev(loss)(hidden),
    "vmap of grad": lambda loss, hidden: torch.vmap(torch.func.grad(loss))(hidden[None]),
    "grad of vmap": lambda loss, hidden: torch.func.grad(lambda h: torch.vmap(loss)(h).sum())(hidden[None]),
    "jvp of vmap": lambda loss, hidden: torch.func.jvp(torch.vmap(loss), (hidden[None],), (hidden[None] + 1,)),
    "dual": dual,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["fused", "token_loss"])
def test_other_derivatives_are_refused(transform, name):
    hidden, weight, labels = ref.problem(3, 2, 5)
    with pytest.raises(RuntimeError, match="no forward-mode derivative, and cannot run under"):
        TRANSFORMS[transform](lambda h: CALLS[name](h, weight.detach(), labels), hidden.detach())


@pytest.mark.parametrize("name", ["fused", "entropy", "token_loss"])
def test_vmap_is_a_loop(name):
    hidden, weight, labels = ref.problem((3, 4))
    found = torch.vmap(CALLS[name], in_dims=(0, None, 0))(hidden, weight, labels)
    expected = torch.stack([CALLS[name](h, weight, y) for h, y in zip(hidden, labels, strict=True)])
    upstream = torch.randn_like(found)
    assert_close(*(ref.with_gradients(value, hidden, weight, upstream=upstream) for value in (found, expected)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "widths"),
    [("fused", 24), ("static", 32), ("entropy", 32), ("adapter", 16 + 6), ("distillation", 32), ("token_loss", 24)],
)
def test_flop_counters_see_the_matmuls(device, name, widths):
    if (name, device) == ("token_loss", "meta"):
        widths = 32  # without values the objective cannot run inside the pass
    tensors = [t.detach().to(device).requires_grad_(t.requires_grad) for t in ref.problem(11, 8, 150, ignored=0)]
    with FlopCounterMode(display=False) as counter:
        CALLS[name](*tensors).backward()
    assert counter.get_total_flops() == 2 * 11 * 150 * widths


def test_flops_leave_out_ignored_tokens():
    hidden, weight, labels = ref.problem(40)
    with FlopCounterMode(display=False) as counter:
        linear_cross_entropy(hidden, weight, labels, reduction="none").sum().backward()
    assert counter.get_total_flops() == 4 * 2 * (labels >= 0).sum() * 8 * 150


@pytest.mark.parametrize("name", CALLS)
def test_fake_tensors_need_no_gpu(name):
    with FakeTensorMode():
        with torch.no_grad():  # autograd itself cannot take CUDA tensors in a build without CUDA
            hidden, weight = (torch.empty(rows, 8, device="cuda", dtype=torch.bfloat16) for rows in (11, 150))
            if name in ("fused", "static", "entropy", "distillation", "top"):  # nor can indexing
                assert CALLS[name](hidden, weight, torch.empty(11, device="cuda", dtype=torch.int64)).is_cuda
        hidden, weight, labels = ref.problem(dtype=torch.bfloat16)
        with assume_device(DeviceProfile(torch.device("cuda"))):
            CALLS[name](hidden, weight, labels).backward()
        assert weight.grad.shape == weight.shape


@pytest.mark.parametrize("name", ["fused", "entropy", "distillation"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scratch_bytes_are_close(name, dtype, cpu_kind):
    with Calls() as seen:
        CALLS[name](*ref.problem(600, 32, 10_000, dtype, ignored=0)).backward()
    for func, args in seen.calls:
        results = []
        with torch.no_grad():
            peak = peak_bytes(lambda: results.extend(func(*args)))  # noqa: B023
        assert operator.scratch_bytes(func, args) == pytest.approx(peak - sum(r.nbytes for r in results), rel=0.1)


def test_another_default_device_does_no_harm():
    hidden, weight, labels = ref.problem(40, 8, 3000)
    options = {"class_weights": [1.0] * 3000, "gradient_tolerance": 0.1}
    found = []
    for default in ("cpu", "meta"):
        torch.manual_seed(0)
        with torch.device(default):
            found.append(ref.with_gradients(linear_cross_entropy(hidden * 4, weight, labels, **options), hidden))
    assert_close(*found)
