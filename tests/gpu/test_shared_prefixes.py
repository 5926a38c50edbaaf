"""Shared prefixes on the device: the kernels' results, and no wait."""

import copy

import pytest
import torch
from torch.testing import assert_close

import lit_chunkce as lc
from tests import toys
from tests.backbone.models import VOCAB, tiny
from tests.gpu.waits import count_waits
from tests.packing.test_shared_prefixes import distinct, padded, texts, tokens_embedded

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:share_prefixes")]


@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-4), (True, 1e-2)])
@pytest.mark.parametrize("window", [None, 4])
def test_gradients_are_those_of_the_cpu(half, tolerance, window):
    model, batch = tiny("mistral", sliding_window=window), padded(rows := texts(), "left")
    expected = toys.gradients(model, lc.ChunkedLMModule(model).chunked_loss(batch).loss)
    model, batch = copy.deepcopy(model).cuda(), {name: x.cuda() for name, x in batch.items()}
    module = lc.ChunkedLMModule(model, share_prefixes=True, chunk_backbone=True)
    with torch.autocast("cuda", torch.float16, enabled=half):
        module.chunked_loss(batch)
        out, counts = tokens_embedded(model, lambda: module.chunked_loss(batch))
    assert counts == [distinct(rows)]
    for name, found in toys.gradients(model, out.loss).items():
        assert_close(found.cpu(), expected[name], rtol=0, atol=tolerance * float(expected[name].norm()))


class Counts(lc.ChunkedLMModule):
    def training_step(self, batch, index):
        with count_waits() as self.waits:
            self.chunked_loss(batch).loss.backward()


@pytest.mark.parametrize("make", [lambda: lc.GPT(VOCAB, dim=16), lambda: tiny("llama")], ids=["gpt", "llama"])
def test_a_trainers_step_does_not_wait(make):
    module = Counts(make(), share_prefixes=True)
    batches = [padded(texts(), side) for side in ("right", "left", "left")]
    toys.trainer(accelerator="cuda", devices=1, precision="bf16-mixed").fit(module, toys.loader(batches))
    assert not module.waits
