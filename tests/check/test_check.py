"""``check_module`` passes what is right, and fails what is wrong."""

import copy
import random

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import lit_chunkce as lc
from lit_chunkce import check_module
from tests import toys, zoo


def packed(*rows):
    positions = torch.tensor([[place for length in row for place in range(length)] for row in rows])
    ids = torch.randint(toys.VOCAB, positions.shape)
    return {"input_ids": ids, "labels": ids.clone(), "position_ids": positions}


def assert_passes(module, batch, **options):
    report = check_module(module, batch, **options)
    assert report.passed, report
    return report


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.5))


def test_lora_dropout_and_chunks_pass_and_leave_no_trace():
    module = lc.ChunkedLMModule(with_lora(toys.tiny_llama(attention_dropout=0.5)), chunk_backbone=True).eval()
    module.model.counter = nn.Buffer(torch.zeros(()))
    module.model.register_forward_hook(lambda model, *_: setattr(model, "counter", model.counter.add_(1)))
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    trained[0].grad = gradient = torch.ones_like(trained[0])
    trained[1].register_post_accumulate_grad_hook(lambda _: pytest.fail("an optimizer would have stepped"))
    batch, before = packed([9, 14, 7], [30]), copy.deepcopy(module.state_dict())

    def streams():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]

    start = streams()
    with torch.inference_mode():
        report = assert_passes(module, batch)
    assert streams() == start
    assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert [parameter.grad for parameter in trained[1:]] == [None] * (len(trained) - 1)
    assert trained[0].grad is gradient
    assert gradient.eq(1).all()
    assert not any(part.training for part in module.modules())
    assert max(report.loss_error, report.gradient_error) < 1e-4
    assert report.worst_parameter in dict(module.named_parameters())
    assert report.worst_parameter in str(report)
    assert "7 parameters at or near zero" in str(report)


@pytest.mark.parametrize("precision", ["autocast", "true"])
def test_bfloat16_passes_and_is_also_compared_in_float32(precision):
    config = transformers.GPT2Config(vocab_size=toys.VOCAB, n_embd=16, n_layer=2, n_head=2, initializer_range=0.2)
    model = transformers.GPT2LMHeadModel(config)
    module = lc.ChunkedLMModule(model.bfloat16() if precision == "true" else model, chunk_backbone=True)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        report = assert_passes(module, packed([9, 14, 7]))
    assert [row.name.split()[0] for row in report.comparisons] == ["bfloat16", "float32"]
    assert report.gradient_error > 1e-4 > report.comparisons[1].gradient_error


IDS = torch.randint(toys.VOCAB, (2, 8), generator=torch.Generator().manual_seed(0))
NUMBERS = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0], [0, 0, 1, 1, 1, 1, 1, 1]])
BATCHES = {
    "tokens": IDS,
    "pair": (IDS[:, :-1], IDS[:, 1:]),
    "numbered": {"input_ids": IDS, "labels": IDS, "attention_mask": NUMBERS},
    "left padding": {"input_ids": IDS, "attention_mask": NUMBERS.bool()},
    "offsets": {"input_ids": IDS.view(1, -1), "cu_seq_lens_q": torch.tensor([0, 5, 16])},
    "lengths": {"input_ids": IDS, "seq_lengths": [[3, 4], [6, 2]]},
    "end token as padding": {
        "input_ids": IDS,
        "labels": IDS.where(NUMBERS.roll(1) > 0, -100),
        "attention_mask": NUMBERS > 0,
    },
    "from 2": {"input_ids": IDS, "position_ids": torch.tensor([[2, 3, 4, 5, 2, 3, 4, 5]])},
    "masked": {"input_ids": IDS[:, :-1], "shift_labels": IDS[:, 1:], "completion_mask": NUMBERS[:, 1:] == 1},
    "weighted": {"input_ids": IDS, "token_weights": NUMBERS / 3},
}


@pytest.mark.parametrize("name", BATCHES)
def test_each_way_to_write_a_batch_and_the_loss_options(name):
    options = {"z_loss": 0.1, "label_smoothing": 0.1, "softcap": 2.0, "logit_scale": 9.0}
    model = toys.tiny_llama()
    assert_passes(lc.ChunkedLMModule(model, class_weights=torch.rand(toys.VOCAB), **options), BATCHES[name])


class Routed(toys.Subclassed):
    def hidden_states(self, batch):
        hidden = super().hidden_states(batch)
        return hidden, {"router": hidden.mean((0, 1)).square().sum()}


class Halved(toys.Nano):
    def forward(self, idx, targets=None):
        logits, loss = super().forward(idx, targets)
        return logits, loss / 2


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = transformers.MixtralConfig(
        vocab_size=toys.VOCAB, num_key_value_heads=1, router_jitter_noise=0.1, **sizes, **routing
    )
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize(
    "make",
    [
        lambda: toys.Subclassed(tied=True, reduction="sum"),
        lambda: Routed(document_isolation="model"),
        lambda: lc.ChunkedLMModule(Halved(), label_argument="targets"),
        lambda: lc.ChunkedLMModule(mixtral()),
        lambda: lc.chunk_head(lc.GPT(toys.VOCAB, 8, 1, 1), z_loss=0.5),
    ],
    ids=["subclass", "extra loss", "own loss", "router", "no module"],
)
@pytest.mark.parametrize("max_tokens", [None, 8])
def test_kinds_of_module(make, max_tokens):
    report = assert_passes(make(), packed([3, 11, 4], [12, 6]), max_tokens=max_tokens)
    assert ("was cut" in str(report)) == bool(max_tokens)


@pytest.mark.parametrize("is_packed_right", [True, False])
def test_a_routers_loss_around_document_attention_without_positions(is_packed_right):
    class Routed(lc.ChunkedLMModule):
        def __init__(self):
            super().__init__(document_isolation="auto" if is_packed_right else "model")
            self.embed, self.lm_head = nn.Embedding(toys.VOCAB, 8), nn.Linear(8, toys.VOCAB)

        def hidden_states(self, batch):
            x = self.embed(batch["input_ids"])[:, None]
            hidden = lc.document_attention(x, x, x if is_packed_right else x.cumsum(2))[:, 0]
            return hidden, {"router": hidden.softmax(-1).mean((0, 1)).square().sum()}

    assert check_module(Routed(), packed([3, 11, 4], [12, 6])).passed == is_packed_right


def test_an_encoder_and_a_decoder():
    config = transformers.T5Config(
        vocab_size=toys.VOCAB, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    batch = {"input_ids": IDS, "attention_mask": NUMBERS.flip(1).bool(), "labels": IDS[:, :5].flip(1)}
    assert_passes(lc.ChunkedLMModule(transformers.T5ForConditionalGeneration(config)), batch)


class Mixing(nn.Module):
    """Takes positions as if it kept documents apart, and adds ``mix`` of the row behind a gate that starts at zero."""

    def __init__(self, mix):
        super().__init__()
        self.embedding, self.lm_head = nn.Embedding(toys.VOCAB, 8), nn.Linear(8, toys.VOCAB)
        self.gate, self.second, self.mix = nn.Parameter(torch.zeros(())), nn.Linear(8, toys.VOCAB), mix

    def forward(self, input_ids, position_ids=None):
        hidden = self.embedding(input_ids)
        return self.lm_head(hidden + self.gate * self.mix(hidden))


@pytest.mark.parametrize(
    "name",
    [
        "dilated_convolution", "block_memory", "table_of_places", "gated_running_sum", "linear_attention", "batch_norm",
        "only_in_training", "scaled_when_long", "capacity_in_training", "centered_gradient", "once_the_gate_opens",
    ],
)  # fmt: skip
def test_a_false_claim_of_isolation_fails(name):
    """The plain side holds fewer tokens than the distance at which these mix, and their gates are still closed."""
    module = lc.ChunkedLMModule(zoo.Model(name), document_isolation="model").eval()
    report = check_module(module, packed([20, 100, 30]), max_tokens=zoo.FAR // 2)
    assert (report.passed, report.feature) == (False, "document_isolation"), report
    assert module.model.blocks[0].part.gate == 0


@pytest.mark.parametrize("name", ["nothing", "experts_in_a_loop", "drops_rows"])
def test_a_true_claim_passes(name):
    assert_passes(lc.ChunkedLMModule(zoo.Model(name), document_isolation="model"), packed([20, 100, 30]), max_tokens=32)


def test_a_small_leak_shows_in_bfloat16():
    model = Mixing(lambda hidden: 0.1 * hidden.roll(1, 1) * (torch.arange(hidden.shape[1]) > 0)[:, None]).bfloat16()
    report = check_module(lc.ChunkedLMModule(model, document_isolation="model"), packed([400, 400]))
    assert (report.feature, report.comparisons[0].name) == ("document_isolation", "float32")
    assert (report.comparisons[1].name, report.comparisons[1].passed) == ("bfloat16", True)  # it is below the rounding


def test_a_model_that_takes_only_some_lengths():
    model = Mixing(lambda hidden: hidden.unflatten(1, (-1, 16)).cumsum(2).flatten(1, 2))
    module = lc.ChunkedLMModule(model, document_isolation="model")
    assert_passes(module, packed([16, 16]))
    report = check_module(module, packed([7, 25]))
    assert report.feature == "document_isolation", report


def test_a_claim_is_tried_even_if_this_batch_has_one_document_a_row():
    module = lc.ChunkedLMModule(zoo.Model("gated_running_sum"), document_isolation="model")
    assert check_module(module, packed([40])).feature == "document_isolation"


def test_a_second_head_whose_targets_cross_documents_fails():
    class TwoHeads(Mixing):
        def forward(self, input_ids, position_ids=None, labels=None):
            hidden = self.embedding(input_ids)
            logits, ahead = self.lm_head(hidden), self.second(hidden)
            return logits, toys.causal_loss(logits, labels) + toys.causal_loss(ahead[:, :-1], labels[:, 1:])

    module = lc.ChunkedLMModule(TwoHeads(None), head="lm_head", document_isolation="model")
    assert_passes(module, IDS)
    report = check_module(module, packed([5, 6, 4]))
    assert report.feature == "document_isolation"
    assert report.worst_parameter.startswith("model.second")


def test_a_fault_in_the_backbone_or_in_the_head_is_named(monkeypatch):
    module, batch = lc.ChunkedLMModule(lc.GPT(toys.VOCAB, 8, 1, 1), chunk_backbone=True), packed([9, 14, 7])
    with monkeypatch.context() as patch:
        chunk_ranges = lc.backbone.chunks.chunk_ranges

        def skips_last(*given):
            return list(chunk_ranges(*given))[: -1 if torch._C._current_graph_task_id() >= 0 else None]

        patch.setattr(lc.backbone.chunks, "chunk_ranges", skips_last)
        assert check_module(module, batch).feature == "chunk_backbone"

    class Doubled(lc.ChunkedLMModule):
        def chunked_loss(self, batch):
            return super().chunked_loss(batch, logit_scale=1.01)

    report = check_module(Doubled(module.model), batch)
    assert report.feature == "chunk_head"
    assert str(report).startswith("FAILED")


def test_a_step_of_ones_own_is_followed_to_its_first_call():
    class Own(toys.Subclassed):
        def training_step(self, batch, batch_idx):
            return self.step(self, batch["chosen"])

    module, batch = Own(), {"chosen": IDS}
    module.step = lambda module, ids: module.token_logprobs(ids, temperature=0.5).sum()
    assert_passes(module, batch)
    module.step = lambda module, ids: module.chunked_loss(ids, gradient_tolerance=0.5).loss
    report = check_module(module, batch)
    assert (report.passed, report.feature) == (False, None)
    assert "gradient_tolerance" in report.unchecked[0]


def test_a_model_that_is_random_in_its_own_way_is_not_called_wrong():
    def noisy(hidden):
        return 30 * torch.from_numpy(np.random.randn(*hidden.shape)).float()

    report = check_module(lc.ChunkedLMModule(Mixing(noisy)), IDS)
    assert (report.passed, report.feature) == (False, None)
    assert "from run to run" in str(report)


def test_bad_input():
    module = toys.Subclassed()
    with pytest.raises(ValueError, match="no target"):
        check_module(module, {"input_ids": IDS, "labels": torch.full_like(IDS, -100)})
    with pytest.raises(TypeError, match="batch must be"):
        check_module(module, toys.loader([IDS]))
    with pytest.raises(ValueError, match="max_tokens"):
        check_module(module, IDS, max_tokens=0)
    with pytest.raises(ValueError, match="whole weights"):
        check_module(module.to("meta"), IDS)
