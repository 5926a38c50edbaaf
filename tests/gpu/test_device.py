"""What the other tests assume of the device. A pass on a real GPU shows that the stand-in has these rules right."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tests.gpu.waits import count_waits

pytestmark = pytest.mark.gpu


def test_tensors_of_two_devices_do_not_mix(two_gpus):
    first, second = torch.ones(2, device="cuda"), torch.ones(2, device="cuda:1")
    assert (first + torch.tensor(1.0)).device == torch.device("cuda:0")
    assert (second * 2).sum().device == torch.device("cuda:1")
    for other in (torch.ones(2), second):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())


def test_the_device_has_a_random_stream_of_its_own():
    on_cpu, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    drawn = torch.rand(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), on_cpu)
    assert not torch.equal(drawn.cpu(), torch.rand(4))
    torch.cuda.set_rng_state(on_device)
    assert torch.equal(torch.rand(4, device="cuda"), drawn)
    assert torch.equal(torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(0)), drawn)


@pytest.mark.parametrize(
    ("expected", "action"),
    [
        (0, lambda x: (x * 2).sum()),
        (0, lambda x: x.index_select(0, x.long())),
        (0, lambda x: torch.ones(4).pin_memory().to("cuda", non_blocking=True)),
        (0, lambda x: x.__setitem__(x > 0, 2.0)),
        (1, lambda x: x.sum().item()),
        (1, lambda x: x.tolist()),
        (1, lambda x: x[x > 0]),
        (1, lambda x: x[[0, 1]]),
        (1, lambda x: torch.tensor([1.0], device="cuda")),
    ],
)
def test_waits_are_counted(expected, action):
    x = torch.ones(4, device="cuda")
    with count_waits() as waits:
        action(x)
    assert len(waits) == expected, waits


def test_memory_is_counted_through_copies_and_files():
    before, x, file = torch.cuda.memory_allocated(), torch.arange(100.0, device="cuda"), io.BytesIO()
    torch.save(x, file)
    copies = copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue()))
    assert torch.cuda.memory_allocated() - before == 3 * 512
    assert all(torch.equal(x, other) for other in copies)


def flash(query, key, value, offsets, dropout=0.0, window=None):
    return torch.ops.aten._flash_attention_forward(
        query, key, value, offsets, offsets, len(query), len(query), dropout, True, False, window_size_left=window
    )[:2]


@pytest.mark.parametrize("window", [None, 3])
def test_flash_attention_over_documents(window):
    inputs = [torch.randn(20, heads, 8, device="cuda").half().requires_grad_() for heads in (4, 2, 2)]
    out, lse = flash(*inputs, torch.tensor([0, 7, 20], dtype=torch.int32, device="cuda"), window=window)

    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    q, k, v = (x.transpose(0, 1).repeat_interleave(4 // x.shape[1], 0) for x in wide)
    distance, document = torch.arange(20)[:, None] - torch.arange(20), torch.arange(20) >= 7
    seen = (distance >= 0) & (distance <= (window or 20)) & (document[:, None] == document)
    scores = (q @ k.mT / 8**0.5).masked_fill(~seen, -torch.inf)
    expected = (scores.softmax(-1) @ v).transpose(0, 1)
    assert_close(
        [out, lse, *torch.autograd.grad(out.square().sum(), inputs)],
        [expected, scores.logsumexp(-1), *torch.autograd.grad(expected.square().sum(), wide)],
        rtol=1e-2, atol=1e-2, check_dtype=False, check_device=False,
    )  # fmt: skip


def test_flash_attention_drops_the_same_weights_in_backward():
    query, key, value = (torch.randn(16, 2, 8, device="cuda").half().requires_grad_() for _ in range(3))
    offsets = torch.tensor([0, 5, 16], dtype=torch.int32, device="cuda")
    first, second = (flash(query, key, value, offsets, dropout=0.5)[0].float().sum() for _ in range(2))
    assert first != second
    # The output is linear in the values.
    assert_close((torch.autograd.grad(first, value)[0].float() * value).sum(), first, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("backend_kind", "dtype", "masked"),
    [(SDPBackend.FLASH_ATTENTION, torch.float16, False), (SDPBackend.EFFICIENT_ATTENTION, torch.float32, True)],
)
def test_the_fused_back_ends_of_sdpa(backend_kind, dtype, masked):
    def attend(*inputs):
        mask = torch.ones(9, 9, dtype=torch.bool, device=inputs[0].device).triu() if masked else None
        out = F.scaled_dot_product_attention(*inputs, mask, is_causal=not masked)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    inputs = [torch.randn(2, 3, 9, 8, device="cuda", dtype=dtype, requires_grad=True) for _ in range(3)]
    expected = attend(*(x.detach().cpu().double().requires_grad_() for x in inputs))
    with sdpa_kernel(backend_kind):
        assert_close(attend(*inputs), expected, rtol=1e-2, atol=1e-2, check_dtype=False, check_device=False)
