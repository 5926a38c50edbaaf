"""Rows that share their starts, against each row alone through the plain model."""

import copy
import warnings

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lit_chunkce as lc
from benchmarks.measure import peak_bytes
from lit_chunkce.documents import Documents
from lit_chunkce.lightning.strategies import split_rows
from lit_chunkce.packing.prefixes import Branches
from lit_chunkce.sequence.ranks import Ranks
from tests import zoo
from tests.backbone.models import VOCAB, LitGPT, logits_of, tiny
from tests.toys import gradients

CLOSE = {"rtol": 2e-4, "atol": 2e-5}
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
pytestmark = pytest.mark.filterwarnings("error:share_prefixes")


def texts(scale=1):
    """Two prompts with one start, out of order. One row repeats, one is only a prompt, and one stands alone."""
    system, one, two, *answers = (torch.randint(3, VOCAB, (n * scale,)) for n in (3, 6, 4, 2, 11, 5, 1, 7))
    one, two = torch.cat([system, one]), torch.cat([system, two])
    pairs = [(one, 0), (two, 1), (one, 2), (two, 3), (one, 0), (one, 1)]
    return [*(torch.cat([prompt, answers[index]]) for prompt, index in pairs), one, answers[4]]


def distinct(rows):
    return len({tuple(row[:end].tolist()) for row in rows for end in range(1, len(row) + 1)})


def padded(rows, side="right"):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    labels = ids.masked_fill((ids == 0) | (torch.rand(ids.shape) < 0.3), -100)  # rows differ in their prompts' targets
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def plain_logprobs(model, batch):
    """Lined up with the labels."""
    result = torch.zeros(batch["labels"].shape)
    for row, (ids, mask, labels) in enumerate(zip(batch["input_ids"], batch["attention_mask"], batch["labels"])):  # noqa: B905
        places = mask.nonzero()[:, 0]
        logits = logits_of(model, ids[places][None])[0, :-1]
        result[row, places[1:]] = -F.cross_entropy(logits, labels[places[1:]], reduction="none")
    return result


def tokens_embedded(model, function):
    """The function's result, and the tokens of each call of the model's embedding."""
    counts, embedding = [], next(part for part in model.modules() if isinstance(part, nn.Embedding))
    with embedding.register_forward_hook(lambda _, args, __: counts.append(args[0].numel())):
        return function(), counts


def check(model, side="right", scale=1, module=None, plain=None, extra=None, **options):
    """Returns whether each distinct token ran once."""
    rows, plain = texts(scale), plain or copy.deepcopy(model)
    batch = padded(rows, side) | (extra or {})
    module = module or lc.ChunkedLMModule(model, share_prefixes=True, **options)
    expected = plain_logprobs(plain, batch)
    assert_close(module.token_logprobs(batch), expected, **CLOSE)
    out, counts = tokens_embedded(model, lambda: module.chunked_loss(batch))
    assert_close(out.stats.nll, -expected, **CLOSE)
    assert_close(gradients(model, out.loss), gradients(plain, -expected.sum() / expected.count_nonzero()), **CLOSE)
    return counts == [distinct(rows)]


def check_declines(model, reason, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not check(model, **options)
    (message,) = [str(warning.message) for warning in caught if "share_prefixes" in str(warning.message)]
    assert reason in message


def test_branches_hold_each_distinct_token_once():
    for _ in range(100):
        ids, lengths = torch.randint(2, (6, 5)), torch.randint(1, 6, (6,)).tolist()
        documents = Documents.of_lengths([[length] for length in lengths], 5, ids.device)
        branches, mask = Branches.of(documents, [ids]), documents.attention_mask()
        assert branches.shape[1] == distinct([row[:length] for row, length in zip(ids, lengths, strict=True)])
        assert torch.equal(ids.flatten()[branches.sources][branches.places].view(6, 5) * mask, ids * mask)


@pytest.mark.parametrize(
    ("model_type", "options", "side"),
    [
        ("llama", {}, "right"), ("llama", {"attention": "eager"}, "left"), ("mistral", {}, "left"),
        ("gemma2", {"attention": "eager"}, "right"), ("gpt_oss", {}, "right"), ("gpt2", NO_DROPOUT, "left"),
    ],
)  # fmt: skip
def test_windows_softcap_sinks_and_learned_positions(model_type, options, side):
    assert check(tiny(model_type, **options), side)


@pytest.mark.parametrize("window", [None, 300])
def test_branches_longer_than_a_tile(window):
    assert check(tiny("mistral", sliding_window=window, num_hidden_layers=1), scale=55)


@pytest.mark.parametrize("make", [lambda: lc.GPT(VOCAB, dim=16), lambda: tiny("llama")], ids=["gpt", "llama"])
def test_with_chunk_backbone(make):
    assert check(make(), "left", chunk_backbone={"chunk_size": 8})


def test_default_chunks_follow_the_batch_also_under_another_checkpoint():
    model, ids, sizes = tiny("llama", num_hidden_layers=1), torch.randint(VOCAB, (16, 410)), set()
    ids[:, :400] = ids[0, :400]
    expected = gradients(model, model(ids, labels=ids).loss)
    model.activation_checkpointing_enable({"use_reentrant": False})
    module = lc.ChunkedLMModule(model, share_prefixes=True, chunk_backbone={"checkpoint": False})
    assert_close(gradients(model, module.chunked_loss(ids).loss), expected, **CLOSE)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, args, __: sizes.add(args[0].shape[1]))
    module.chunked_loss(ids)
    assert 128 < max(sizes) <= distinct(ids) / 2


def test_lora_under_transformers_checkpointing():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny("llama"), config)
    plain = copy.deepcopy(model)
    model.activation_checkpointing_enable()
    assert check(model, plain=plain)


class Own(lc.ChunkedLMModule):
    def __init__(self, extra=None):
        super().__init__(share_prefixes=True)
        self.embed, self.positions = nn.Embedding(VOCAB, 8), nn.Embedding(64, 8)
        self.qkv, self.lm_head, self.extra = nn.Linear(8, 24), nn.Linear(8, VOCAB), extra

    def attend(self, x):
        return lc.document_attention(*self.qkv(x)[:, None].chunk(3, -1), window=5)[:, 0]

    def hidden_states(self, batch):
        x = self.embed(batch["input_ids"]) + self.positions(batch["position_ids"])
        x = x + checkpoint(self.attend, x, use_reentrant=False)
        return x if self.extra is None else self.extra(x, batch)

    def forward(self, ids):
        return self.lm_head(self.hidden_states({"input_ids": ids, "position_ids": torch.arange(ids.shape[1])[None]}))


def test_a_subclass_that_checkpoints_and_has_fields_that_it_does_not_read():
    module = Own()
    assert check(module, "left", module=module, extra={"advantages": torch.randn(8), "old": torch.randn(8, 20)})


@pytest.mark.parametrize("shape", [(4, 6), (4,)])
def test_a_field_that_the_model_reads_tells_rows_apart(shape):
    module = Own(lambda x, batch: x * batch["gain"].reshape(x.shape[0], -1, 1))
    gain = torch.tensor([1.0, 2, 1, 2]).view(4, *[1] * (len(shape) - 1)).expand(shape)
    batch = {"input_ids": torch.arange(6).repeat(4, 1), "position_ids": torch.arange(6).repeat(4, 1), "gain": gain}
    expected = copy.deepcopy(module).configure_chunked_loss(share_prefixes=False).token_logprobs(batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module.token_logprobs(batch)
        found, counts = tokens_embedded(module, lambda: module.token_logprobs(batch))
    assert_close(found, expected)
    assert (counts, len(caught)) == (([12], 0) if len(shape) == 2 else ([24], 1))


def test_token_loss_and_packed_rows():
    model, rows = lc.GPT(VOCAB, dim=16), texts()
    batch, advantages = padded(rows), torch.randn(8, 20)
    expected = plain_logprobs(model, batch)
    expected = gradients(model, (expected * advantages).sum() / expected.count_nonzero())
    module, mask = lc.ChunkedLMModule(model, share_prefixes=True), batch["attention_mask"].bool()
    assert_close(gradients(model, module.token_loss(batch, torch.mul, advantages).loss), expected, **CLOSE)
    packed = {name: batch[name][mask][None] for name in ("input_ids", "labels")}
    packed["position_ids"] = torch.cat([torch.arange(len(row)) for row in rows])[None]
    out, counts = tokens_embedded(model, lambda: module.token_loss(packed, torch.mul, advantages[mask][None]))
    assert_close(gradients(model, out.loss), expected, **CLOSE)
    assert counts == [distinct(rows)]


def test_a_router_loss_counts_every_row():
    model, batch = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0), padded(rows := texts())
    expected, module = gradients(model, model(**batch).loss), lc.ChunkedLMModule(model, share_prefixes=True)
    assert_close(gradients(model, module.chunked_loss(batch).loss), expected, **CLOSE)
    assert tokens_embedded(model, lambda: module.chunked_loss(batch))[1] == [distinct(rows)]


def test_a_loss_of_the_body_is_not_shared():
    module, batch = Own(lambda x, _: (x, x.square().mean())), padded([row[:7] for row in texts()])
    batch["position_ids"] = torch.arange(7).repeat(8, 1)
    expected = copy.deepcopy(module).configure_chunked_loss(share_prefixes=False).chunked_loss(batch).loss
    with pytest.warns(UserWarning, match="loss over its tokens"):
        assert_close(module.chunked_loss(batch).loss, expected)


LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 2.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (LitGPT, "positions in the row"),
        (lambda: zoo.Model("gated_running_sum", "documents"), "mixes tokens"),
        (lambda: tiny("llama4_text", attn_temperature_tuning=False), "another rule"),
        (lambda: tiny("llama", rope_parameters=dict(LONG_ROPE), max_position_embeddings=64), "rotary"),
    ],
)
def test_a_model_that_cannot_share_runs_as_before_and_says_so_once(make, reason):
    check_declines(make(), reason)


@pytest.mark.parametrize("rate", ["attn_pdrop", "resid_pdrop"])
def test_dropout_shares_in_eval_mode_only(rate):
    model, batch = tiny("gpt2", **NO_DROPOUT | {rate: 0.5}), padded(texts())
    assert check(model.eval())
    torch.manual_seed(1)
    expected = lc.ChunkedLMModule(model.train()).chunked_loss(batch).loss
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="dropout"):
        assert_close(lc.ChunkedLMModule(model, share_prefixes=True).chunked_loss(batch).loss, expected)


def test_sequence_parallelism_says_that_it_does_not_share():
    with pytest.warns(UserWarning, match="share_prefixes does not apply under sequence"):
        split_rows(Own(), Ranks(2, 0, None, None, None))


def test_the_fabric_hook():
    fabric, plain, batch = lightning.Fabric(accelerator="cpu"), lc.GPT(VOCAB, dim=16), padded(rows := texts())
    lc.ChunkedLMHook(share_prefixes=True).attach(fabric)
    model, expected = fabric.setup(copy.deepcopy(plain)), plain_logprobs(plain, batch)
    assert_close(lc.model_logprobs(model, **batch), expected, **CLOSE)
    out, counts = tokens_embedded(model, lambda: model(**batch))
    assert_close(out.loss, -expected.sum() / expected.count_nonzero())
    assert counts == [distinct(rows)]


def test_check_module_finds_a_fault_in_the_sharing(monkeypatch):
    module, batch = lc.ChunkedLMModule(lc.GPT(VOCAB, dim=16), share_prefixes=True), padded(texts())
    assert lc.check_module(module, batch).passed
    of = Branches.of
    monkeypatch.setattr(Branches, "of", lambda documents, features: of(documents, features[:1]))
    assert lc.check_module(module, batch).feature == "share_prefixes"


def test_memory_is_linear():
    module = lc.ChunkedLMModule(lc.GPT(VOCAB, dim=16, layers=1, heads=1), share_prefixes=True)

    def peak(length):
        ids = torch.randint(VOCAB, (2, length))
        ids[1, : length * 2 // 3] = ids[0, : length * 2 // 3]
        module.chunked_loss(ids).loss.backward()
        return peak_bytes(lambda: module.chunked_loss(ids).loss.backward())

    assert peak(4096) < 2.2 * peak(2048)
