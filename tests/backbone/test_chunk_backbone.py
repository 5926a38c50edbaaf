"""chunk_backbone against the same model without it."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import lit_chunkce as lc
from benchmarks import long_context
from benchmarks.measure import peak_bytes
from lit_chunkce.backbone import blocks
from tests import toys
from tests.backbone.models import VOCAB, Block, LitGPT, Sizes, feed_forward, logits_of, tiny
from tests.toys import causal_loss, gradients

IDS = torch.randint(3, VOCAB, (2, 13), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def loss_of(model):
    return causal_loss(logits_of(model, IDS).float(), IDS)


def chunked_copy(model, **options):
    return lc.chunk_backbone(copy.deepcopy(model), **{"chunk_size": 5} | options)


def assert_same(chunked, plain, loss=loss_of, **tolerance):
    assert_close(gradients(chunked, loss(chunked)), gradients(plain, loss(plain)), **tolerance or CLOSE)


def torchs_own():
    layer = nn.TransformerEncoderLayer(8, 2, 32, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(VOCAB, 8), nn.TransformerEncoder(layer, 2), nn.Linear(8, VOCAB))


@pytest.mark.parametrize(
    ("make", "part", "wide"),
    [
        (lambda: tiny("llama"), "model.layers.1.mlp", 48),
        (lambda: tiny("bloom"), "transformer.h.1.mlp", 64),  # its feed-forward layer also takes the residual
        (lambda: tiny("gptj", rotary_dim=4), "transformer.h.1.mlp", 64),  # and attention shares its input
        (LitGPT, "transformer.h.1.mlp", 32),
        (lambda: lc.GPT(VOCAB, 16), "blocks.1.feed_forward", 64),
        (torchs_own, "1.layers.1._ff_block", 32),
    ],
)
@pytest.mark.parametrize("checkpoint", [True, False])
def test_gradients_are_the_same_and_no_wide_activation_is_whole(make, part, wide, checkpoint):
    plain = make()
    model = chunked_copy(plain, checkpoint=checkpoint)
    info = lc.backbone_info(model)
    assert (part in info.chunked, len(info.checkpointed)) == (True, 2 * checkpoint)
    assert list(model.state_dict()) == list(plain.state_dict())
    assert_same(model, plain)
    with Sizes() as sizes:
        loss_of(model).backward()
    assert not {(2, 13, wide), (26, wide), (1, 26, wide)} & sizes.shapes


def test_the_reference_model_takes_ten_kib_a_token():
    step = long_context.stepper(long_context.reference_model("cpu"), long_context.FEATURES["chunk_backbone"])
    batch = long_context.one_row(4096, [512], "cpu")
    assert peak_bytes(lambda: step(batch)) <= 10 * 1024 * 4096


def test_a_blocks_last_part_runs_twice_not_three_times():
    model, tokens = chunked_copy(tiny("llama")), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, args, __: tokens.append(args[0].shape[1]))
    loss_of(model).backward()
    assert (sum(tokens), max(tokens)) == (2 * 26, 5)


def test_backward_runs_no_more_matmuls_than_with_transformers_checkpointing():
    plain = tiny("llama").train()
    model = chunked_copy(plain)
    plain.activation_checkpointing_enable({"use_reentrant": False})

    def flops(model):
        with FlopCounterMode(display=False) as counter:
            loss_of(model).backward()
        return counter.get_total_flops()

    assert flops(model) == flops(plain)


class AfterTheLastLayer(nn.Module):
    def __init__(self, width, finish):
        super().__init__()
        self.up, self.down, self.finish = nn.Linear(width, width), nn.Linear(width, width), finish

    def forward(self, x):
        return self.finish(self.down, self.up(x).tanh())


@pytest.mark.parametrize(
    "finish",
    [
        lambda down, x: down(x).tanh(), lambda down, x: down(x).sigmoid_(), lambda down, x: down(down(x)),
        lambda down, x: down(x) if torch.is_autocast_enabled("cpu") else down(x).square(),
    ],
)  # fmt: skip
def test_the_last_matmul_runs_again_where_backward_needs_its_result(finish):
    plain = LitGPT(lambda width: AfterTheLastLayer(width, finish))
    with torch.autocast("cpu"):
        model = chunked_copy(plain)
    assert_same(model, plain)
    assert "transformer.h.0.mlp" in lc.backbone_info(model).chunked


@pytest.mark.parametrize(("tokens", "size"), [(100, 100), (1024, 256), (8192, 512)])
def test_the_default_chunks(tokens, size):
    model = lc.chunk_backbone(LitGPT())
    with Sizes() as sizes:
        block = model.transformer.h[0]
        block.mlp(block.norm_2(torch.randn(1, tokens, 8)))
    assert {shape[1] for shape in sizes.shapes if shape[::2] == (1, 32)} == {size}
    assert {shape[1] for shape in sizes.shapes if shape[::2] == (1, 1)} == {tokens}  # a fused norm's statistics


@pytest.mark.parametrize("autocast", [False, True])
def test_chunks_are_summed_in_float32(autocast):
    exact, x = nn.Sequential(feed_forward(8), feed_forward(8), nn.Identity()).bfloat16().double(), torch.rand(1, 600, 8)

    def error(model, dtype):
        with torch.autocast("cpu", enabled=autocast):
            found = gradients(model, model(x.to(dtype)).float().sum())["1.3.weight"]
        return (found - expected).norm() / expected.norm()

    expected, dtype = (
        gradients(exact, exact(x.double()).sum())["1.3.weight"],
        torch.float32 if autocast else torch.bfloat16,
    )
    plain = copy.deepcopy(exact).to(dtype)
    assert error(chunked_copy(plain, chunk_size=2), dtype) < 2 * error(plain, dtype) < 0.02


@pytest.mark.parametrize("adapters_first", [True, False])
def test_lora(adapters_first):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    base = tiny("llama")
    model = chunked_copy(adapted(copy.deepcopy(base))) if adapters_first else adapted(chunked_copy(base))
    assert_same(model, adapted(base))
    assert any(name.endswith("mlp") for name in lc.backbone_info(model).chunked)


def test_compiled():
    torch.compiler.reset()  # after an earlier compiled Llama, dynamo may skip its frames, which fullgraph refuses
    plain = tiny("llama", num_hidden_layers=1)
    model = chunked_copy(plain)
    compiled = torch.compile(model, backend="aot_eager")
    assert_close(gradients(model, loss_of(compiled)), gradients(plain, loss_of(plain)), **CLOSE)
    with torch.no_grad():
        assert_close(loss_of(torch.compile(model, backend="eager", fullgraph=True)), loss_of(plain))


@pytest.mark.parametrize("checkpoint", [True, False])
def test_backward_sees_the_dropout_of_forward(checkpoint):
    model = chunked_copy(LitGPT(lambda width: feed_forward(width, 0.5)).double(), checkpoint=checkpoint)

    def loss():
        torch.manual_seed(1)
        return causal_loss(model(IDS), IDS)

    value = loss()
    state, found = torch.get_rng_state(), gradients(model, value)
    assert torch.equal(state, torch.get_rng_state())
    slope = 0
    for name, parameter in model.named_parameters():
        direction = torch.randn_like(parameter)
        parameter.data += 1e-8 * direction
        slope += (found[name] * direction).sum()
    assert_close((loss() - value) / 1e-8, slope, rtol=1e-4, atol=0)


def test_inside_transformers_own_checkpointing_and_twice_backward():
    plain = tiny("gptj", rotary_dim=4)
    model = chunked_copy(plain)
    for _ in range(2):
        loss = loss_of(model)
        loss.backward(retain_graph=True)
        assert_close(gradients(model, loss), gradients(plain, loss_of(plain)), **CLOSE)
        model.activation_checkpointing_enable()


def test_a_mixture_of_experts_keeps_its_routers_loss():
    plain = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    model = chunked_copy(plain)
    assert_same(model, plain, lambda model: model(IDS, labels=IDS).loss)
    assert lc.backbone_info(model).whole["model.layers.0.mlp"] == "it routes tokens"


class Odd(nn.Module):
    def __init__(self, width, how):
        super().__init__()
        self.how, self.inner, self.out = how, feed_forward(width), nn.Linear(width, width)
        self.calls, self.extra = nn.Buffer(torch.zeros(())), []
        if how == "mixes behind zeros":
            nn.init.zeros_(self.out.weight)

    def forward(self, x):
        y = self.inner(x.mul_(2) if self.how == "writes to its input" else x)
        if self.how == "keeps a loss":
            self.extra.append(y.square().mean())
        if self.how == "counts":
            self.calls += 1
        match self.how:
            case "mixes behind zeros":
                y = y + F.pad(y, (0, 0, 1, -1))
            case "knows positions":
                y = y + torch.arange(y.shape[1])[:, None]
            case "drops rows" if self.training:
                y = y * torch.rand(y.shape[0], 1, 1)
            case "borrows a weight":
                y = y * BORROWED
        return self.out(y)


BORROWED = torch.ones(8, requires_grad=True)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("mixes behind zeros", "mixes tokens"), ("knows positions", "on positions"), ("keeps a loss", "stores"),
        ("counts", "stores"), ("drops rows", "share random draws"), ("borrows a weight", "not its parameters"),
        ("writes to its input", "stores"),
    ],
)  # fmt: skip
def test_what_is_not_token_wise_is_left_whole(how, reason):
    plain = LitGPT(lambda width: Odd(width, how))
    model = chunked_copy(plain)
    assert reason in lc.backbone_info(model).whole["transformer.h.0.mlp"]
    assert (model.transformer.h[0].mlp.extra, model.transformer.h[0].mlp.calls) == ([], 0)

    def loss(model):
        torch.manual_seed(1)
        return loss_of(model) + sum(sum(block.mlp.extra) for block in model.transformer.h)

    assert_same(model, plain, loss)


def test_weights_that_are_swapped_in_for_one_call():
    model, other = chunked_copy(LitGPT()), LitGPT()
    weights = {name: parameter * 1 for name, parameter in other.named_parameters()}
    with pytest.warns(UserWarning, match="every part whole"):
        loss = causal_loss(torch.func.functional_call(model, weights, IDS), IDS)
    assert_close(gradients(other, loss), gradients(other, loss_of(other)), **CLOSE)


def test_a_gradient_hook_runs_once():
    plain = LitGPT()
    model = chunked_copy(plain)
    for each in (plain, model):
        each.transformer.h[0].mlp[0].weight.register_hook(lambda gradient: 2 * gradient)
    assert_same(model, plain)


def test_meta_weights_are_tried_in_the_first_step():
    with torch.device("meta"):
        model = lc.chunk_backbone(LitGPT(), chunk_size=5)
    assert lc.backbone_info(model).chunked == ()
    model(IDS.to("meta")).sum().backward()
    assert "transformer.h.0.mlp" in lc.backbone_info(model).chunked
    plain = LitGPT()
    model.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    assert_same(model, plain)


def test_offload_moves_one_tensor_a_block(monkeypatch):
    moved = []
    plain = tiny("llama")
    model = chunked_copy(plain, offload=True)
    assert_same(model, plain)
    hooks = saved_tensors_hooks(lambda tensor: moved.append(tensor.shape) or tensor.clone(), lambda tensor: tensor)
    monkeypatch.setattr(blocks, "offloading", lambda device: hooks)
    assert_same(model, plain)
    assert [shape for shape in moved if shape.numel()] == [(2, 13, 16)] * 2


def test_a_part_keeps_its_signature_and_its_own_weights_in_copies():
    plain, hidden = tiny("llama"), torch.randn(2, 13, 16)
    model, expected = chunked_copy(plain), plain.model.layers[0].mlp
    mlp = model.model.layers[0].mlp
    twins = [copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp))]
    alone = pickle.loads(pickle.dumps(mlp.forward))
    for part in (mlp, *twins):
        assert inspect.signature(part.forward) == inspect.signature(expected.forward)
    nn.init.zeros_(mlp.down_proj.weight)
    for part in (*twins, alone):
        assert_close(part(hidden), expected(hidden))


def test_generate_copies_pickles_and_undoing():
    plain = tiny("llama")
    model = lc.chunk_backbone(chunked_copy(plain, chunk_size=3), chunk_size=5)
    assert torch.equal(model.generate(IDS, max_new_tokens=4), plain.generate(IDS, max_new_tokens=4))
    assert model.config.to_dict() == plain.config.to_dict()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin, plain)
        assert lc.backbone_info(twin) == lc.backbone_info(model)
        lc.unchunk_backbone(twin)
        assert [set(vars(part)) for part in twin.modules()] == [set(vars(part)) for part in plain.modules()]
        assert not any(part._forward_pre_hooks for part in twin.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_cache_that_is_asked_for_is_filled_once():
    model = chunked_copy(tiny("llama"))
    with pytest.warns(UserWarning, match="use_cache=False"):
        out = model(IDS, labels=IDS, use_cache=True)
    out.loss.backward()
    assert out.cache.get_seq_length() == 13
    assert model(IDS, labels=IDS).cache is None


@pytest.mark.parametrize("style", ["model", "subclass"])
def test_the_modules_keyword(style):
    class Mine(lc.ChunkedLMModule):
        def __init__(self, net, **options):
            super().__init__(head="net.lm_head", **options)
            self.net = net

        def hidden_states(self, batch):
            return self.net.hidden(batch["input_ids"])

    plain, batches = LitGPT(), [{"input_ids": IDS, "labels": IDS}] * 2
    model = copy.deepcopy(plain)
    module = (lc.ChunkedLMModule if style == "model" else Mine)(model, chunk_backbone={"chunk_size": 5}, **toys.SGD)
    toys.trainer().fit(module, toys.loader(batches))
    assert_close(model.state_dict(), toys.train_plainly(plain, [[batch] for batch in batches]).state_dict(), **CLOSE)
    assert any(name.endswith("mlp") for name in lc.backbone_info(module).chunked)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"chunk_size": 0}, ValueError, "at least 1"), ({"checkpoint": "no"}, TypeError, "True or False"),
        ({"checkpoint": False, "offload": True}, ValueError, "needs checkpoint"),
        ({"size": 4}, TypeError, "keys among"), ("yes", TypeError, "True, False, or a dict"),
    ],
)  # fmt: skip
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        lc.ChunkedLMModule(LitGPT(), chunk_backbone=options)


def test_nothing_to_chunk_is_an_error():
    def only_mixing():
        model = LitGPT(lambda width: Odd(width, "knows positions"))
        for block in model.transformer.h:
            block.norm_1 = block.norm_2 = nn.Identity()
        return model

    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        lc.chunk_backbone("gpt2")
    with pytest.raises(lc.UnsupportedModelError, match="Plain has no blocks"):
        lc.chunk_backbone(toys.Plain())
    model = only_mixing()
    with pytest.raises(lc.UnsupportedModelError, match=r"nothing to chunk.*mixes"):
        lc.chunk_backbone(model)
    with pytest.raises(ValueError, match="is not chunked"):
        lc.backbone_info(model)
    late = lc.chunk_backbone(only_mixing().to("meta"))
    late.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(lc.UnsupportedModelError, match="nothing to chunk"):
        loss_of(late)


def test_what_would_give_a_wrong_gradient_is_refused():
    model, kept = chunked_copy(LitGPT()), []
    mlp = model.transformer.h[1].mlp
    with mlp[1].register_forward_hook(lambda _, __, output: kept.append(output)):
        loss = loss_of(model) + kept[0].sum()
    with pytest.raises(RuntimeError, match=r"a value from inside transformer\.h\.1\.mlp"):
        loss.backward()

    loss = loss_of(model)
    mlp[0].weight = nn.Parameter(mlp[0].weight.detach())
    with pytest.raises(RuntimeError, match="changed between forward and backward"):
        loss.backward()

    class KeepsItsOwn(Block):
        def forward(self, x):
            with saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
                return super().forward(x)

    model = LitGPT()
    model.transformer.h[1] = KeepsItsOwn(8, feed_forward)
    loss = loss_of(chunked_copy(model))
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="cannot run backward twice"):
        loss.backward()


@pytest.mark.parametrize("saves_afterwards", [False, True])
def test_a_write_to_a_parts_input_is_harmless_or_refused(saves_afterwards):
    class Scaled(nn.Module):  # it does not save its input, so plain PyTorch allows the write
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(8))

        def forward(self, x):
            return x.tanh() * self.weight

    class AddsInPlace(Block):
        def forward(self, x):
            x = x + self.attn(self.norm_1(x))
            x += self.mlp(self.norm_2(x))
            return x.sin() if saves_afterwards else x

    plain = LitGPT()
    plain.transformer.h[0] = AddsInPlace(8, feed_forward)
    plain.transformer.h[0].norm_2 = Scaled()
    with pytest.raises(RuntimeError, match="norm_2 was modified") if saves_afterwards else contextlib.nullcontext():
        assert_same(chunked_copy(plain), plain)
