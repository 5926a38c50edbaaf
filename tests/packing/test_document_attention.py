"""``document_attention`` against attention with the whole mask written out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lit_chunkce as lc
from lit_chunkce.packing import attention, running
from tests.backbone.models import VOCAB, Sizes, documents, loss_alone, packed
from tests.toys import gradients


def by_mask(q, k, v, positions, window=None, scale=None):
    number, places = (positions == 0).cumsum(1), torch.arange(q.shape[2], device=q.device)
    distance = places[:, None] - places
    visible = (number[:, :, None] == number[:, None]) & (distance >= 0) & (distance < (window or len(places)))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~visible[:, None], -torch.inf)
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(("window", "width"), [(None, 8), (5, 8), (1, 8), (None, 4)])
def test_grouped_heads_windows_and_narrow_values_in_linear_memory(window, width):
    positions = packed([[530, 3], [9, 9, 515]], 533)["position_ids"]
    tensors = [torch.randn(2, heads, 533, dim, requires_grad=True) for heads, dim in ((4, 8), (2, 8), (2, width))]
    expected = by_mask(*tensors, positions, window, 0.3)
    with Sizes() as sizes:
        found = lc.document_attention(*tensors, positions, window=window, scale=0.3)
        found_gradients = torch.autograd.grad(found.square().sum(), tensors)
    assert_close(found, expected)
    assert_close(found_gradients, torch.autograd.grad(expected.square().sum(), tensors), rtol=1e-4, atol=1e-4)
    assert [shape for shape in sizes.shapes if sum(size > 500 for size in shape) > 1] == []


def test_outside_a_step_it_is_causal_attention_with_or_without_a_cache():
    q, k, v = torch.randn(3, 2, 2, 6, 4)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_close(lc.document_attention(q, k, v, is_causal=True, dropout_p=0.0), expected)
    assert_close(lc.document_attention(q[:, :, 4:], k, v), expected[:, :, 4:])


def test_bad_arguments():
    q = torch.zeros(1, 3, 4, 2)
    for arguments, options, message in [
        ((q, q[:, :2], q[:, :2]), {}, "must divide"),
        ((q, q, q, torch.arange(5)), {}, "position_ids must have shape"),
        ((q, q, q), {"window": 0}, "window"),
        ((q, q, q), {"is_causal": False}, "is causal"),
    ]:
        with pytest.raises(ValueError, match=message):
            lc.document_attention(*arguments, **options)


class Implicit(nn.Module):
    """It takes no positions, and runs its block inside a checkpoint for each of ``reentrant``."""

    def __init__(self, reentrant=()):
        super().__init__()
        self.embed, self.qkv, self.lm_head = nn.Embedding(VOCAB, 8), nn.Linear(8, 24), nn.Linear(8, VOCAB)
        self.reentrant = reentrant

    def block(self, x, depth=0):
        if depth < len(self.reentrant):
            return checkpoint(self.block, x, depth + 1, use_reentrant=self.reentrant[depth]).tanh()
        return x + lc.document_attention(*self.qkv(x)[:, None].chunk(3, -1))[:, 0].tanh()

    def forward(self, input_ids):
        return self.lm_head(self.block(self.embed(input_ids)))


class Subclass(lc.ChunkedLMModule):
    def __init__(self, net, **options):
        super().__init__(head="net.lm_head", **options)
        self.net = net

    def hidden_states(self, batch):
        return self.net.block(self.net.embed(batch["input_ids"]))


@pytest.mark.filterwarnings("error:.*a row of its own")
@pytest.mark.parametrize("reentrant", [(False,), (True,), (True, False)])
@pytest.mark.parametrize(("wrap", "isolation"), [(lc.ChunkedLMModule, "auto"), (Subclass, "auto"), (Subclass, "model")])
def test_one_backward_recomputes_each_forward_with_its_own_documents(reentrant, wrap, isolation):
    model, layouts = Implicit(reentrant), [[[4, 22]], [[26]], [[13, 6, 7]]]
    batches, module = [packed(rows) for rows in layouts], wrap(model, document_isolation=isolation)
    alone = [loss_alone(model, documents(batch, rows)) for batch, rows in zip(batches, layouts, strict=True)]
    expected = gradients(model, sum(alone))
    del batches[1]["position_ids"]
    assert_close(gradients(model, sum(module.chunked_loss(batch).loss for batch in batches)), expected)
    assert running.steps == {}


def test_documents_that_may_see_each_other_do_so_in_backward_too():
    model, batch = Implicit((False,)), packed()
    rows = list(zip(batch["input_ids"].split(1), batch["shift_labels"].split(1), strict=True))
    expected, block = gradients(model, loss_alone(model, rows)), model.qkv
    model.block = lambda x: checkpoint(attend, x, use_reentrant=False).tanh()

    def attend(x):
        return x + lc.document_attention(*block(x)[:, None].chunk(3, -1), batch["position_ids"])[:, 0].tanh()

    module = lc.ChunkedLMModule(model, attend_across_documents=True)
    assert_close(gradients(model, module.chunked_loss(batch).loss), expected)


def test_cudnn_is_off_for_documents_and_no_other_back_end_is_turned_on():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    flags, device = torch.backends.cuda, torch.device("cuda")
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
        with attention.without_cudnn(device):
            assert not any([flags.cudnn_sdp_enabled(), flags.flash_sdp_enabled(), flags.math_sdp_enabled()])
        assert flags.cudnn_sdp_enabled()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), attention.without_cudnn(device):
        assert flags.cudnn_sdp_enabled()
