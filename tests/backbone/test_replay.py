"""What chunk_backbone decides from a part's operations, and what its recomputation has to see again."""

import copy
import random

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import lit_chunkce as lc
from lit_chunkce.backbone import parts
from lit_chunkce.model.hub_kernels import drop_hub_kernels, keep_hub_kernels
from tests import zoo
from tests.backbone.models import VOCAB, LitGPT, Sizes, logits_of, tiny
from tests.toys import causal_loss, gradients

IDS = torch.randint(3, VOCAB, (2, 13), generator=torch.Generator().manual_seed(0))
LONG = torch.randint(zoo.VOCAB, (2, zoo.LONG), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def loss_of(model, ids=IDS):
    return causal_loss(logits_of(model, ids), ids)


def both(plain, chunk_size=5, **options):
    return lc.chunk_backbone(copy.deepcopy(plain), chunk_size=chunk_size, **options), plain


def assert_same(models, loss=loss_of):
    found = []
    for model in models:
        torch.manual_seed(1), random.seed(1)
        found.append((gradients(model, loss(model)), dict(model.named_buffers()), random.random()))
    assert_close(*found, **CLOSE)


@pytest.mark.parametrize("name", [*zoo.MIXING, *zoo.TOKEN_WISE])
def test_a_part_that_is_judged_at_the_start_is_right_on_long_rows_after_training(name):
    models = both(zoo.Model(name).eval(), chunk_size=48)
    assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    is_chunked = "blocks.0.part" in lc.backbone_info(models[0]).chunked
    assert is_chunked == (name in zoo.TOKEN_WISE and "experts" not in name)
    assert_same([zoo.wake(model).train() for model in models], lambda m: loss_of(m, LONG) + kept_loss(m))


def kept_loss(model):
    return getattr(model.blocks[0].part, "loss", 0)


class Scheduled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.share = nn.Linear(width, width), nn.Linear(width, width), 0.0

    def forward(self, x):
        y = self.up(x).tanh()
        return self.down(y + self.share * y.cumsum(1) if self.share else y)


def test_the_analysis_runs_once_for_each_setting(monkeypatch):
    models, judged, judge = both(LitGPT(Scheduled)), [], parts.judge
    monkeypatch.setattr(parts, "judge", lambda part, *rest: judged.append(type(part)) or judge(part, *rest))
    for share, count in [(0.0, 0), (0.5, 1), (0.0, 1), (0.5, 1)]:
        for model in models:
            model.eval().train().transformer.h[0].mlp.share = share
        assert_same(models)
        assert_same(models, lambda model: loss_of(model, IDS[:1, :9]))
        assert (judged.count(Scheduled), "transformer.h.0.mlp" in lc.backbone_info(models[0]).whole) == (
            count,
            share > 0,
        )
    for step in range(20):
        models[0].transformer.h[0].mlp.share = 1 + step
        loss_of(models[0])
    assert judged.count(Scheduled) == 15
    assert "keep changing" in lc.backbone_info(models[0]).whole["transformer.h.0.mlp"]


@pytest.mark.parametrize("checkpoint", [True, False])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_hook_that_changes_values_gets_the_part_whole(checkpoint, in_place):
    def steer(module, args, output):
        places = torch.arange(output.shape[1])[:, None]
        return None if in_place and output.add_(places) is output else output + places

    models = both(LitGPT(), checkpoint=checkpoint)
    for model in models:
        model.transformer.h[1].mlp[0].register_forward_hook(steer)
    assert_same(models)
    assert "a hook" in lc.backbone_info(models[0]).whole["transformer.h.1.mlp"]
    assert list(models[0].transformer.h[1].mlp[0]._forward_hooks.values()) == [steer]


def with_adapters(**options):
    import peft

    settings = {"target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(tiny("llama", num_hidden_layers=1), peft.LoraConfig(**settings, **options))
    if not options:
        model.add_adapter("other", peft.LoraConfig(**settings, r=2))
    return model


@pytest.mark.parametrize("checkpoint", [True, False])
def test_two_forwards_with_different_adapters_then_one_backward(checkpoint):
    def loss(model):
        model.set_adapter("default")
        first = loss_of(model)
        model.set_adapter("other")
        second = loss_of(model)
        with model.disable_adapter():
            reference = loss_of(model)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora" in name)
        model.eval()
        return first + 2 * second + reference

    models = both(with_adapters(), checkpoint=checkpoint)
    assert_same(models, loss)
    assert any(name.endswith("mlp") for name in lc.backbone_info(models[0]).chunked)


@pytest.mark.parametrize("checkpoint", [True, False])
def test_adapters_that_start_at_a_token(checkpoint):
    assert_same(both(with_adapters(alora_invocation_tokens=IDS[0, 6:8].tolist()), checkpoint=checkpoint))


@pytest.fixture
def loaded(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("checkpoint", [True, False])
@pytest.mark.parametrize("wants_kernels", [True, False])
def test_a_change_of_mode_keeps_the_chunks(loaded, checkpoint, wants_kernels):
    if wants_kernels:
        keep_hub_kernels(loaded)
    models = both(loaded, checkpoint=checkpoint)
    model, before = models[0], lc.backbone_info(models[0])
    for _ in range(2):
        model.train().eval().train()
    with Sizes() as sizes:
        loss_of(model).backward()
    assert (model.use_kernels, lc.backbone_info(model)) == (wants_kernels, before)
    assert not {(2, 13, 48), (26, 48)} & sizes.shapes
    norm = model.model.layers[0].input_layernorm
    assert isinstance(norm.forward.__self__, parts.ChunkedPart)
    assert_same(models)


def test_hub_kernels_stay_on_only_if_asked_for(loaded, monkeypatch):
    holder = nn.ModuleDict({"teacher": loaded})
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    drop_hub_kernels(holder)
    assert loaded.use_kernels
    monkeypatch.delenv("USE_HUB_KERNELS")
    drop_hub_kernels(holder.to("meta"))
    assert not loaded.use_kernels
