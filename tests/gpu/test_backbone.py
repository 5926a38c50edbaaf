"""chunk_backbone's analysis, offloading and random state on a GPU."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from benchmarks.measure import peak_bytes
from lit_chunkce import GPT, ChunkedLMModule, backbone_info, chunk_backbone
from tests import zoo
from tests.backbone.models import VOCAB, Kernels, packed, tiny
from tests.gpu.waits import count_waits
from tests.toys import causal_loss, gradients

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize("offload", [False, True])
def test_a_loaded_model_fetches_nothing_stays_chunked_and_never_waits(tmp_path, offload):
    plain, ids = tiny("llama"), torch.randint(VOCAB, (2, 13))
    plain.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).cuda()
    chunk_backbone(model, chunk_size=5, offload=offload).train().eval().train()
    assert (model.use_kernels, len(backbone_info(model).chunked)) == (False, 6)
    found = gradients(model, causal_loss(model(ids.cuda()).logits, ids.cuda()))
    expected = gradients(plain, causal_loss(plain(ids).logits, ids))
    assert_close(found, expected, check_device=False, rtol=1e-3, atol=1e-4)
    hidden = torch.randn(2, 13, 16, device="cuda", requires_grad=True)
    with count_waits() as waits, torch.autocast("cuda", torch.bfloat16):
        model.model.layers[0].mlp(hidden).sum().backward()
    assert not waits


@pytest.mark.parametrize("name", ["dilated_convolution", "batch_norm", "sorted_experts", "own_derivative", "nothing"])
def test_parts_are_judged_as_on_the_cpu(name):
    model = zoo.Model(name)
    on_cpu = backbone_info(chunk_backbone(copy.deepcopy(model)))
    with torch.autocast("cuda", torch.bfloat16):
        on_gpu = backbone_info(chunk_backbone(model.cuda()))
    assert (on_gpu.chunked, on_gpu.whole.keys()) == (on_cpu.chunked, on_cpu.whole.keys())


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(("is_half", "is_packed"), [(False, False), (False, True), (True, False), (True, True)])
def test_kept_attention_runs_each_kernel_once_and_keeps_its_dropout(is_half, is_packed, offload):
    """The memory-efficient kernel, flash attention, and the variable-length kernel with a window."""
    options = {"attention_dropout": 0.3, "sliding_window": 4 if is_packed else None}
    plain, batch = tiny("mistral", num_key_value_heads=2, **options).cuda(), packed()
    batch = {name: x.cuda() for name, x in batch.items() if is_packed or name != "position_ids"}
    found, counts = [], []
    for backbone in (False, {"keep_attention": True, "offload": offload, "chunk_size": 100}):
        module = ChunkedLMModule(copy.deepcopy(plain), chunk_backbone=backbone).train()
        for block in module.model.model.layers:  # a second dropout shows whether the stream has moved on
            block.self_attn.o_proj = torch.nn.Sequential(block.self_attn.o_proj, torch.nn.Dropout())
        torch.manual_seed(0)
        with torch.autocast("cuda", torch.bfloat16, enabled=is_half):
            loss = module.chunked_loss(batch).loss
        with Kernels() as kernels:
            found.append(gradients(module, loss))
        counts.append((kernels.forward, kernels.backward))
    assert counts[1] == counts[0] != (0, 0)
    assert_close(*found, rtol=1e-3, atol=1e-4)
