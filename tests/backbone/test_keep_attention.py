"""keep_attention: plain PyTorch's gradients, and each attention kernel runs once."""

import copy
import pickle

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lit_chunkce as lc
from benchmarks.measure import peak_bytes
from lit_chunkce.model import kept_attention
from tests.backbone.models import VOCAB, Kernels, LitGPT, documents, logits_of, loss_alone, packed, tiny
from tests.backbone.test_chunk_backbone import CLOSE, IDS, chunked_copy, loss_of, torchs_own
from tests.toys import gradients


def assert_attends_once(model, loss, expected):
    value = loss()
    with Kernels() as kernels:
        found = gradients(model, value)
    assert (kernels.forward, kernels.backward > 0) == (0, True)
    assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize(
    "make", [lambda: tiny("llama"), lambda: tiny("mistral"), lambda: lc.GPT(VOCAB, 16), LitGPT, torchs_own]
)
def test_whole_rows(make):
    plain = make()
    model = pickle.loads(pickle.dumps(chunked_copy(plain, keep_attention=True)))  # so its parts are judged in the step
    assert_attends_once(model, lambda: loss_of(model), gradients(plain, loss_of(plain)))


class Windowed(lc.GPT):
    def __init__(self):
        super().__init__(VOCAB, 16)
        for block in self.blocks:
            block.__class__ = WindowedBlock


class WindowedBlock(type(lc.GPT(2, 4).blocks[0])):
    def _attend(self, normed, angles, position_ids):
        q, k, v = (layer(normed)[:, None] for layer in (self.query, self.key, self.value))
        return self.out(lc.document_attention(q, k, v, position_ids, window=7)[:, 0])


@pytest.mark.parametrize("make", [lambda: tiny("llama"), lambda: tiny("mistral"), lambda: lc.GPT(VOCAB, 16), Windowed])
def test_packed_rows_and_windows(make):
    plain, rows = make(), [[300, 3, 14], [5, 5, 290]]  # a window's longer documents run in tiles
    module, batch = lc.ChunkedLMModule(copy.deepcopy(plain), chunk_backbone={"keep_attention": True}), packed(rows, 317)
    expected = gradients(plain, loss_alone(plain, documents(batch, rows)))
    assert_attends_once(module.model, lambda: module.chunked_loss(batch).loss, expected)
    assert lc.check_module(module, batch).passed


def test_the_check_finds_a_fault_in_what_is_kept(monkeypatch):
    module = lc.ChunkedLMModule(lc.GPT(VOCAB, 16), chunk_backbone={"keep_attention": True})
    monkeypatch.setattr(kept_attention._Copy, "tensor", lambda copy: copy.packed * 1.1)
    report = lc.check_module(module, packed())
    assert (report.passed, report.feature) == (False, "chunk_backbone")


def test_the_fabric_hook():
    plain = tiny("llama")
    fabric = lightning.Fabric(accelerator="cpu")
    lc.ChunkedLMHook(chunk_backbone={"keep_attention": True}).attach(fabric)
    model = fabric.setup(copy.deepcopy(plain))
    loss = model(IDS, labels=IDS).loss
    with Kernels() as kernels:
        fabric.backward(loss)
    loss_of(plain).backward()
    assert (kernels.forward, kernels.backward) == (0, 2)
    assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)), **CLOSE)


def test_two_forwards_and_two_backwards():
    plain = tiny("llama")
    model = chunked_copy(plain, keep_attention=True)

    def loss(model):
        return loss_of(model) + logits_of(model, IDS.flip(1)).square().mean()

    value = loss(model)
    value.backward(retain_graph=True)
    assert_attends_once(model, lambda: value, gradients(plain, loss(plain)))


class OverSlots(nn.Module):
    """Attention that treats each token alone."""

    def __init__(self, width):
        super().__init__()
        self.slots, self.out = nn.Parameter(torch.randn(1, 1, 3, width)), nn.Linear(width, width)

    def forward(self, x):
        slots = self.slots.expand(len(x), -1, -1, -1)
        return self.out(F.scaled_dot_product_attention(x[:, None], slots, slots)[:, 0])


class Gated(nn.Module):
    """It writes to the kernel's output, which needs no gradient."""

    def __init__(self, width):
        super().__init__()
        self.out = nn.Linear(width, width)

    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(*[x.detach()[:, None]] * 3).mul_(2)[:, 0])


@pytest.mark.parametrize("part", [OverSlots, Gated])
def test_attention_in_other_places(part):
    plain = LitGPT(part)
    model = chunked_copy(plain, keep_attention=True)
    assert_close(gradients(model, loss_of(model)), gradients(plain, loss_of(plain)), **CLOSE)


def test_a_model_without_a_fused_kernel_is_told_so():
    plain = tiny("llama", "eager")
    model = chunked_copy(plain, keep_attention=True)
    with pytest.warns(UserWarning, match="found no fused attention kernel"):
        assert_close(gradients(model, loss_of(model)), gradients(plain, loss_of(plain)), **CLOSE)


@pytest.mark.parametrize(("device", "documents"), [("cpu", 1), ("cuda", 1), ("cuda", 4)])
def test_the_estimate_counts_it(device, documents):
    model, layers, tokens = lc.GPT(VOCAB, 64, layers=3), 3, 2048
    options = {"seq_len": tokens, "device": device, "documents": documents}
    options["precision"] = "bf16-mixed" if device == "cuda" else "32-true"
    off, on = (
        lc.estimate_memory(model, chunk_backbone={"keep_attention": keep}, chunk_head=False, **options).peak_mib * 2**20
        for keep in (False, True)
    )
    assert on - off == pytest.approx(layers * tokens * (64 * (2 if device == "cuda" else 4) + 2 * 4), rel=0.02)


def test_the_estimate_moves_it_to_the_host():
    model, options = lc.GPT(VOCAB, 64, layers=3), {"seq_len": 2048, "device": "cuda", "precision": "bf16-mixed"}
    off, on = (
        lc.estimate_memory(model, chunk_backbone={"keep_attention": keep, "offload": True}, **options).host_mib
        for keep in (False, True)
    )
    assert (on - off) * 2**20 == pytest.approx(3 * 2048 * (64 * 2 + 2 * 4), rel=0.02)


def test_it_costs_one_output_a_block_until_backward():
    plain, ids = lc.GPT(VOCAB, 64, layers=3), torch.randint(VOCAB, (4, 256))

    def peak(model):
        return peak_bytes(lambda: [model(ids).sum().backward() for _ in range(2)])

    off, on = (peak(chunked_copy(plain, chunk_size=128, keep_attention=keep)) for keep in (False, True))
    assert on - off == pytest.approx(3 * ids.numel() * (64 + 2) * 4, rel=0.02)


def test_it_needs_checkpoints():
    with pytest.raises(ValueError, match="keep_attention=True needs checkpoint=True"):
        lc.chunk_backbone(LitGPT(), checkpoint=False, keep_attention=True)
