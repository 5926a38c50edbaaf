import pytest
import torch

from lit_chunkce._compat.attention_kernels import FUSED_ATTENTION, is_fused_attention
from lit_chunkce._compat.compiler import call_compiled, only_inlined, with_compiler
from lit_chunkce._compat.dispatch import signature_of


@with_compiler
def running_compiler(_, compiler):
    return compiler


@only_inlined
def ask(x):
    return running_compiler(x)


def test_a_later_call_runs_under_the_same_compiler():
    graphs, x = [], torch.ones(2)
    compiler = torch.compile(ask, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert (ask(x), call_compiled(compiler, lambda x: x + 1, x).tolist(), len(graphs)) == (None, [2, 2], 1)


@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"backend": "cudagraphs"}])
def test_a_compiler_that_records_cuda_graphs_is_not_passed_on(options):
    assert torch.compile(ask, **options)(torch.ones(2)) is None


def test_torchs_attention_kernels_name_their_dropout_and_write_to_nothing():
    for name in FUSED_ATTENTION - {"_varlen_attn", "_flash_attn_forward", "_flash_attn_varlen_forward"}:
        kernel = getattr(torch.ops.aten, name).default
        signature = signature_of(kernel)
        assert (is_fused_attention(kernel), "dropout_p" in signature.defaults, signature.written) == (True, True, ())
