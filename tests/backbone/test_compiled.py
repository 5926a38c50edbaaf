"""Under torch.compile, the blocks and their chunks run compiled, in forward and again in backward."""

import copy
import pickle
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lit_chunkce as lc
from tests.backbone.models import VOCAB, LitGPT, documents, logits_of, loss_alone, packed, tiny
from tests.backbone.test_chunk_backbone import CLOSE, IDS, chunked_copy, loss_of
from tests.toys import causal_loss, gradients


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Backend:
    """aot_eager, which counts its graphs and how often those with a given function run."""

    def __init__(self):
        self.graphs, self.runs = 0, Counter()

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        functions = {node.target for node in graph.graph.nodes}

        def run(*args):
            self.runs.update(functions)
            return compiled(*args)

        return run


@pytest.mark.parametrize(("whole_model", "keep_attention"), [(True, False), (False, True)])
def test_both_passes_run_compiled_and_compile_once(whole_model, keep_attention):
    plain, backend = tiny("llama"), Backend()
    model = compiled = chunked_copy(plain, chunk_size=13, keep_attention=keep_attention)
    if whole_model:
        compiled = torch.compile(model, backend=backend)
    for block in () if whole_model else model.model.layers:
        block.compile(backend=backend)
    loss_of(compiled).backward()
    graphs, backend.runs = backend.graphs, Counter()
    assert_close(gradients(model, loss_of(compiled)), gradients(plain, loss_of(plain)), **CLOSE)
    # Two blocks, two passes, and two chunks.
    assert (backend.runs[F.scaled_dot_product_attention], backend.runs[F.silu], backend.graphs) == (4, 8, graphs)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_blocks_share_their_graphs(copied):
    depth, backend = torch._dynamo.config.recompile_limit + 2, Backend()
    plain = tiny("llama", num_hidden_layers=depth)
    model = copied(chunked_copy(plain, chunk_size=13))
    for block in model.model.layers:
        block.compile(backend=backend)
    assert_close(gradients(model, loss_of(model)), gradients(plain, loss_of(plain)), **CLOSE)
    assert (backend.runs[F.scaled_dot_product_attention], backend.runs[F.silu]) == (2 * depth, 4 * depth)
    assert backend.graphs == 3  # before the feed-forward layer, inside it, and after it


def test_compiled_parts_take_four_chunks_by_default():
    plain, backend, ids = tiny("llama", num_hidden_layers=1), Backend(), torch.randint(VOCAB, (64, 32))
    model = lc.chunk_backbone(copy.deepcopy(plain))
    model.model.layers[0].compile(backend=backend)
    found, expected = (gradients(one, causal_loss(logits_of(one, ids), ids)) for one in (model, plain))
    assert_close(found, expected, **CLOSE)
    assert backend.runs[F.silu] == 2 * 4


def test_a_second_length_before_backward_does_not_change_the_first_ones_graph():
    plain = lc.GPT(VOCAB, 16, layers=1)
    model = chunked_copy(plain)
    model.blocks[0].compile(backend="aot_eager")

    def loss(model):
        return loss_of(model) + causal_loss(logits_of(model, IDS[:, :9]), IDS[:, :9])

    assert_close(gradients(model, loss(model)), gradients(plain, loss(plain)), **CLOSE)


def test_packed_rows():
    plain, batch = tiny("llama", num_hidden_layers=1), packed()
    module = lc.ChunkedLMModule(copy.deepcopy(plain), chunk_backbone={"chunk_size": 26, "keep_attention": True})
    module.model.model.layers[0].compile(backend=(backend := Backend()))
    expected = gradients(plain, loss_alone(plain, documents(batch)))
    assert_close(gradients(module.model, module.chunked_loss(batch).loss), expected, **CLOSE)
    assert backend.runs[F.silu] == 4


class Dropping(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return self.down(F.dropout(self.up(x).tanh(), 0.5))


def test_a_chunk_that_draws_other_numbers_in_backward_is_refused():
    draws = [1]

    def backend(graph, _):
        return lambda *args: (torch.rand(draws[0]), graph(*args))[1]

    model = chunked_copy(LitGPT(Dropping), chunk_size=13, checkpoint=False)
    model.transformer.h[0].mlp.compile(backend=backend)
    loss_of(model).backward()
    loss, draws[0] = loss_of(model), 2
    with pytest.raises(RuntimeError, match="drew other random numbers"):
        loss.backward()
