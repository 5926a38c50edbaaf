"""Packed attention's kernels, and chunk_backbone's offloading and random state, on a GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.measure import peak_bytes
from lit_chunkce import GPT, chunk_backbone
from lit_chunkce.packing.attention import attend_within_documents

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 5e-2), (torch.float32, 1e-3)])
def test_attention_inside_documents(dtype, tolerance):
    lengths = [1, 300, 77, 77, 1024]
    inputs = [
        torch.randn(sum(lengths), heads, 64, device="cuda", dtype=dtype, requires_grad=True) for heads in (4, 2, 2)
    ]
    pieces = zip(*(x.double().transpose(0, 1).split(lengths, 1) for x in inputs), strict=True)
    expected = torch.cat([F.scaled_dot_product_attention(*p, is_causal=True, enable_gqa=True) for p in pieces], 1)
    results = [
        (out.to(dtype), *torch.autograd.grad(out.sum(), inputs))
        for out in (attend_within_documents(*inputs, lengths), expected.transpose(0, 1))
    ]
    assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.real_gpu
def test_offload_frees_the_checkpoints_and_keeps_the_gradients():
    plain, ids = GPT(64, 128, layers=16).cuda(), torch.randint(64, (1, 8192), device="cuda")
    models = [chunk_backbone(copy.deepcopy(plain), offload=offload) for offload in (False, True)]
    peaks = [
        peak_bytes(lambda model=model: model(ids).square().mean().backward(), "cuda") for model in (plain, *models)
    ]
    assert peaks[2] < 0.8 * peaks[1] < peaks[0]
    assert_close(*([p.grad for p in model.parameters()] for model in (models[1], plain)), rtol=1e-3, atol=1e-5)


def test_backward_sees_the_dropout_of_forward():
    blocks = [torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Dropout()) for _ in range(2)]
    model = chunk_backbone(torch.nn.Sequential(*blocks).cuda(), chunk_size=5)
    x = torch.randn(2, 13, 8, device="cuda", requires_grad=True)
    total = model(x).sum()
    assert_close((torch.autograd.grad(total, x)[0] * x).sum(), total, rtol=1e-4, atol=1e-4)  # it is linear in x
