"""Heads and losses as people write them. Each must give the model's own loss and gradients, and build no logits."""

import copy

import einops
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.demos import Transformer
from torch import nn
from torch.testing import assert_close

import lit_chunkce as lc
from benchmarks.measure import peak_bytes
from tests import toys
from tests.toys import VOCAB, WIDTH, Plain, causal_loss, gradients, make_batch


class Written(nn.Module):
    """``code(self, hidden, labels)`` is the end of its forward."""

    def __init__(self, code, heads=1, vocab=VOCAB):
        super().__init__()
        self.code, self.embedding, self.positions = code, nn.Embedding(vocab, WIDTH), nn.Embedding(512, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        if heads == 1:
            self.lm_head = nn.Linear(WIDTH, vocab)
        elif heads:
            self.heads = nn.ModuleList(nn.Linear(WIDTH, vocab) for _ in range(heads))

    def forward(self, idx, labels=None):
        hidden = self.embedding(idx) + self.positions.weight[: idx.shape[1]]
        return self.code(self, hidden + self.down(self.up(hidden).tanh()), labels)


def same_as_plain(model, labels=None, options=None, **arguments):
    """Twice, since a first call may learn something. Returns the chunked output."""
    batch = make_batch(13)
    ids, labels = batch["input_ids"], batch["labels"] if labels is None else labels
    plain = model(ids, labels)
    expected = gradients(model, plain["loss"] if isinstance(plain, dict) else plain)
    lc.chunk_head(model, **arguments)
    for _ in range(2):
        out = model(ids, labels=labels)
        assert_close(gradients(model, out.loss), expected)
    return out, labels


TIED = {
    "linear": lambda m, h: F.linear(h, m.embedding.weight),
    "keywords": lambda m, h: F.linear(input=h, weight=m.embedding.weight, bias=None),
    "T": lambda m, h: h @ m.embedding.weight.T,
    "t and scale": lambda m, h: torch.matmul(h, m.embedding.weight.t()) * 0.3,
    "einsum": lambda m, h: torch.einsum("btd,vd->btv", h, m.embedding.weight),
    "normalised": lambda m, h: 5 * h @ F.normalize(m.embedding.weight, dim=1).transpose(0, 1),
    "cast": lambda m, h: F.linear(h.double(), m.embedding.weight.double()),
    "flat": lambda m, h: h.flatten(0, 1).mm(m.embedding.weight.T).view(*h.shape[:2], -1),
}


@pytest.mark.parametrize("spelling", TIED)
@pytest.mark.parametrize("named", [None, "embedding", "embedding.weight", "module", "parameter"])
def test_a_tied_head_with_no_module(spelling, named):
    model = Written(lambda m, h, y: causal_loss(TIED[spelling](m, h), y), heads=0)
    head = {"module": model.embedding, "parameter": model.embedding.weight}.get(named, named)
    out, labels = same_as_plain(model, head=head)
    assert (lc.head_info(model).name, lc.head_info(model).last_pass) == ("embedding.weight", "fast")
    assert torch.equal(out.stats.mask[:, 1:], labels[:, 1:] >= 0)


def test_a_tied_head_in_the_module_in_chunks_and_compiled():
    model, batch, graphs = Written(lambda m, h, y: h @ m.embedding.weight.T, heads=0), make_batch(13), []
    logits = model(batch["input_ids"])
    expected = gradients(model, causal_loss(logits, batch["labels"]))
    assert_close(torch.cat(list(lc.logit_chunks(model, batch["input_ids"], 3)), 1), logits)
    assert_close(gradients(model, lc.ChunkedLMModule(model).chunked_loss(batch).loss), expected)
    torch.compiler.reset()
    compiled = torch.compile(lc.chunk_head(model, "embedding"), backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for _ in range(4):
        assert_close(gradients(model, compiled(batch["input_ids"], labels=batch["labels"]).loss), expected)
        counts.append(len(graphs))
    assert counts[-1] == counts[-2]
    assert any("tanh" in graph.code for graph in graphs)


def two_ahead(m, h, y):
    main = causal_loss(m.lm_head(h), y)
    return main + 0.3 * F.cross_entropy(m.lm_head(h[:, :-2].sin()).flatten(0, 1), y[:, 2:].flatten())


def second_loss_first(m, h, y):
    later = F.cross_entropy(m.lm_head(h[:, :-2].sin()).flatten(0, 1), y[:, 2:].flatten())
    return 0.3 * later + causal_loss(m.lm_head(h), y)


def one_logits_two_losses(m, h, y):
    z = m.lm_head(h)
    return causal_loss(z, y) + F.cross_entropy(z[:, :-2].transpose(1, 2), y[:, 2:])


def pieces_of_hidden_states(m, h, y):
    pairs = zip(h[:, :-1].split(2, 1), y[:, 1:].split(2, 1), strict=True)
    total = sum(F.cross_entropy(m.lm_head(x).transpose(1, 2), t, reduction="sum") for x, t in pairs)
    return total / (y[:, 1:] >= 0).sum()


def pieces_of_logits(m, h, y):
    z, t = m.lm_head(h)[:, :-1].reshape(-1, VOCAB), y[:, 1:].flatten()
    losses = [F.cross_entropy(*pair, reduction="none") for pair in zip(z.split(4), t.split(4), strict=True)]
    return torch.cat(losses).sum() / (t >= 0).sum()


def z_loss_after(m, h, y):
    z = m.lm_head(h).float()
    return causal_loss(z, y) + 0.1 * z.logsumexp(-1).square().mean()


def z_loss_before(m, h, y):
    z = m.lm_head(h) * 2
    penalty = torch.logsumexp(z[:, :-1], dim=-1, keepdim=True)[y[:, 1:] >= 0].pow(2).mean()
    return 0.1 * penalty + causal_loss(z, y)


def masked_mean(values, y):
    return (values * (y[:, 1:] >= 0)).sum() / (y[:, 1:] >= 0).sum()


def gathered(m, h, y):
    logprobs = F.log_softmax(m.lm_head(h)[:, :-1], -1)
    return -masked_mean(logprobs.gather(-1, y[:, 1:, None].clamp(min=0)).squeeze(-1), y)


def by_hand(m, h, y):
    z = m.lm_head(h)[:, :-1]
    return masked_mean(z.logsumexp(-1) - torch.gather(z, 2, y[:, 1:, None].clamp(min=0))[..., 0], y)


def stabilised(m, h, y):
    z, labels = m.lm_head(h)[:, :-1], y[:, 1:, None].clamp(min=0)
    others = torch.where(torch.arange(z.shape[-1]) == labels, -torch.inf, z - z.gather(-1, labels))
    return masked_mean(F.softplus(others.logsumexp(-1)), y)


def indexed(m, h, y):
    negative = -m.lm_head(h[:, :-1]).flatten(0, 1).log_softmax(1)
    return masked_mean(negative[torch.arange(18), y[:, 1:].flatten().clamp(min=0)].view(2, 9), y)


LOSSES = [
    two_ahead, second_loss_first, one_logits_two_losses, pieces_of_hidden_states, pieces_of_logits, z_loss_after,
    z_loss_before, gathered, by_hand, stabilised,
    lambda m, h, y: F.nll_loss(m.lm_head(h).log_softmax(-1)[:, :-1].flatten(0, 1), y[:, 1:].flatten()),
    lambda m, h, y: nn.NLLLoss()(nn.LogSoftmax(1)(m.lm_head(h)[:, :-1].mT), y[:, 1:]),
    lambda m, h, y: F.cross_entropy(einops.rearrange(m.lm_head(h)[:, :-1], "b n c -> b c n"), y[:, 1:]),
    lambda m, h, y: F.cross_entropy(einops.rearrange(m.lm_head(h)[:, :-1], "b n c -> (n b) c"), y[:, 1:].T.flatten()),
    lambda m, h, y: causal_loss(torch.cat([m.lm_head(part) / 2 for part in h.split(3, 1)], 1), y),
    lambda m, h, y: causal_loss((z := m.lm_head(h)) + z.sigmoid().log(), y),
    lambda m, h, y: causal_loss(m.lm_head(h) * m.down.bias[0].exp(), y),
]  # fmt: skip


@pytest.mark.parametrize("code", LOSSES)
def test_losses_and_the_statistics_of_the_main_one(code):
    out, labels = same_as_plain(Written(code))
    assert torch.equal(out.stats.mask, F.pad(labels[:, 1:] >= 0, (1, 0)))
    assert torch.equal(out.stats.labels[out.stats.mask], labels[:, 1:][labels[:, 1:] >= 0])
    assert out.total_weight == 13


def test_indexing_by_the_labels():
    same_as_plain(Written(indexed))


@pytest.mark.parametrize("code", [two_ahead, z_loss_after, gathered, pieces_of_hidden_states])
def test_none_of_them_builds_logits(code):
    model, ids = lc.chunk_head(Written(code, vocab=8000), memory_budget="1MiB"), torch.randint(8000, (2, 128))
    assert peak_bytes(lambda: model(ids, labels=ids).loss.backward()) < 3 * 2**20  # the logits are 7.8 MiB


@pytest.mark.parametrize("first", [True, False])
def test_a_models_own_accuracy(first):
    def code(m, h, y):
        z = m.lm_head(h)
        early = z.detach().argmax(-1) if first else None
        return {"loss": causal_loss(z, y), "best": early if first else torch.argmax(z, dim=2)}

    model, batch = Written(code), make_batch(5)
    expected = model(batch["input_ids"], batch["labels"])["best"]
    assert torch.equal(lc.chunk_head(model)(batch["input_ids"], labels=batch["labels"]).best, expected)


def codebooks_apart(m, h, y):
    return sum(F.cross_entropy(head(h).mT, y[..., k]) for k, head in enumerate(m.heads))


def codebooks_stacked(m, h, y):
    z = torch.stack([head(h) for head in m.heads], 1)
    return sum(F.cross_entropy(z[:, k].contiguous().view(-1, VOCAB), y[..., k].flatten()) for k in range(3))


def codebooks_at_once(m, h, y):
    return F.cross_entropy(torch.stack([head(h) for head in m.heads], 2).flatten(0, 2), y.flatten())


@pytest.mark.parametrize("code", [codebooks_apart, codebooks_stacked, codebooks_at_once])
@pytest.mark.parametrize("head", ["heads", ["heads.0", "heads.1", "heads.2"]])
def test_several_heads(code, head):
    labels = torch.randint(-1, VOCAB, (2, 10, 3))
    labels[labels < 4] = -100
    out, _ = same_as_plain(Written(code, heads=3), labels, head=head)
    assert out.total_weight == (labels >= 0)[..., slice(None) if code is codebooks_at_once else 0].sum()


@pytest.mark.parametrize("code", [pieces_of_hidden_states, pieces_of_logits, gathered, two_ahead])
def test_the_global_mean_weighs_a_step_by_its_main_loss(code):
    model, batches = Written(code), [make_batch(3, seed=0), make_batch(17, seed=1)]
    plain = copy.deepcopy(model)
    optimizer = toys.sgd(plain.parameters())
    sum(plain(b["input_ids"], b["labels"]) * count / 20 for b, count in zip(batches, (3, 17), strict=True)).backward()
    optimizer.step()
    toys.trainer(accumulate_grad_batches=2).fit(lc.ChunkedLMModule(model, **toys.SGD), toys.loader(batches))
    assert_close(list(model.parameters()), list(plain.parameters()))


@pytest.mark.parametrize("code", [two_ahead, pieces_of_logits, gathered])
def test_shift_labels_for_a_model_whose_losses_shift_themselves(code):
    model, batch = Written(code), make_batch(13)
    expected = gradients(model, model(batch["input_ids"], batch["labels"]))
    shifted = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    out = lc.chunk_head(model)(batch["input_ids"], shift_labels=shifted)
    assert_close(gradients(model, out.loss), expected)
    assert torch.equal(out.stats.mask, shifted >= 0)


def test_a_list_of_logit_chunks_is_one_pass(monkeypatch):
    model, batch = Written(lambda m, h, y: [3 * m.lm_head(part).tanh() for part in h.split(4, 1)]), make_batch(13)
    logits, calls = torch.cat(model(batch["input_ids"]), 1), []
    expected = gradients(model, causal_loss(logits, batch["labels"]))
    model.lm_head.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(gradients(model, lc.chunk_head(model)(batch["input_ids"], labels=batch["labels"]).loss), expected)
    assert calls == [1]
    assert_close(torch.cat(list(lc.logit_chunks(model, batch["input_ids"])), 1), logits)


def test_lightnings_demo_transformer():
    model, (inputs, target) = Transformer(VOCAB, 8, 2, 12, 1, dropout=0.0), torch.randint(VOCAB, (2, 3, 5))
    logprobs = model(inputs, target)
    expected = gradients(model, F.nll_loss(logprobs, target.view(-1)))
    module = lc.ChunkedLMModule(model, label_argument="target")
    assert_close(gradients(model, module.chunked_loss((inputs, target)).loss), expected)
    assert_close(torch.cat(list(lc.logit_chunks(model, inputs, target=target))), logprobs)


class Casting(nn.Linear):
    def forward(self, hidden):
        return F.linear(hidden, self.weight.to(hidden.dtype), self.bias)


class LowRank(nn.Module):
    def __init__(self, rank, dropout=0.0, width=WIDTH, vocab=VOCAB):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, vocab).requires_grad_(False), nn.Dropout(dropout)
        self.a, self.b = nn.Parameter(torch.randn(rank, width)), nn.Parameter(torch.randn(vocab, rank) / 4)

    def forward(self, hidden):
        out = self.linear(hidden)
        if len(self.a):
            out += self.dropout(hidden) @ self.a.T @ self.b.T * 0.5
        return out


class Rescaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, VOCAB)
        self.scale, self.shift = nn.Parameter(torch.rand(VOCAB)), nn.Parameter(torch.rand(VOCAB))

    def forward(self, hidden):
        return self.scale * (self.linear(hidden) + self.shift)


def with_accelerates_hook():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    return add_hook_to_module(nn.Linear(WIDTH, VOCAB), AlignDevicesHook("cpu", io_same_device=True))


def conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(VOCAB, WIDTH)


@pytest.mark.parametrize(
    "make",
    [lambda: Casting(WIDTH, VOCAB), lambda: LowRank(0), lambda: LowRank(2), lambda: LowRank(2, dropout=0.5), Rescaled,
     with_accelerates_hook, conv1d, lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, VOCAB))],
)  # fmt: skip
def test_heads_that_compute_a_matmul_take_the_fast_pass(make):
    model, batch = Plain(head=make(), after=lambda z: z / 2), make_batch(13)
    torch.manual_seed(1)
    expected = gradients(model, causal_loss(model(batch["input_ids"]), batch["labels"]))
    torch.manual_seed(1)
    assert_close(gradients(model, lc.chunk_head(model)(batch["input_ids"], labels=batch["labels"]).loss), expected)
    assert lc.head_info(model).last_pass == "fast"


def test_lora_makes_nothing_of_the_frozen_weights_size():
    model = nn.Sequential(nn.Embedding(4, 256), LowRank(2, width=256, vocab=8000))
    lc.chunk_head(model, "1", memory_budget="2MiB")
    ids = torch.randint(4, (1, 64))
    model(ids, labels=ids)
    assert peak_bytes(lambda: model(ids, labels=ids).loss.backward()) < 3 * 2**20  # the weight is 7.8 MiB


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda m, h, y: m.lm_head(h).softmax(-1), "Use F.log_softmax"),
        (lambda m, h, y: m.lm_head(h).topk(2), "model_top_logprobs"),
        (lambda m, h, y: m.lm_head(h).argmax(), "argmax.. over positions"),
        (lambda m, h, y: m.lm_head(h).long(), r"long\(\).*logit_chunks"),
        (lambda m, h, y: m.lm_head(h).to(torch.int64), "a cast to torch.int64"),
        (lambda m, h, y: m.lm_head(h) - h[..., :1], "differs from token to token"),
        (lambda m, h, y: causal_loss(m.lm_head(h) - h[..., :1], y), "differs from token to token"),
        (lambda m, h, y: m.lm_head(h).masked_fill(torch.ones(2, 10, VOCAB) > 0, -torch.inf).logsumexp(-1), "not one"),
        (lambda m, h, y: m.lm_head(h).view(2, -1), "across the vocabulary"),
        (lambda m, h, y: m.lm_head(h).chunk(2, -1), "along the vocabulary"),
        (lambda m, h, y: m.lm_head(h).mT[0], "after a transpose"),
        (lambda m, h, y: m.lm_head(h).__setitem__(0, 1.0), "item assignment"),
        (lambda m, h, y: m.lm_head(h) + m.lm_head(h.sin()), "two sets of logits"),
        (lambda m, h, y: m.lm_head(h).log_softmax(-1) * 2, r"mul\(\)"),
        (lambda m, h, y: m.lm_head(h).log_softmax(-1)[..., :5], "after log_softmax"),
        (lambda m, h, y: m.lm_head(h).log_softmax(-1).logsumexp(-1), "after log_softmax"),
        (lambda m, h, y: m.lm_head(h).gather(-1, y[..., None].expand(2, 10, 2)), "more than each position's label"),
        (lambda m, h, y: F.nll_loss(m.lm_head(h).mT, y), "without log_softmax"),
        (lambda m, h, y: F.cross_entropy(m.lm_head(h).mT, torch.rand(2, VOCAB, 10)), "soft targets"),
        (lambda m, h, y: F.cross_entropy(m.lm_head(h), y), "compares logits of"),
        (lambda m, h, y: {"other": causal_loss(m.lm_head(h), y)}, "returns no 'loss'"),
        (lambda m, h, y: (m.lm_head(h), m.lm_head(h.sin())), "returns 2 sets of logits"),
        (lambda m, h, y: {"loss": h.sum(), "logits": m.lm_head(h)}, "does not come from this head"),
        (lambda m, h, y: m.lm_head(h, h), "more than one tensor"),
        (lambda m, h, y: h.sum(), "never calls 'lm_head'"),
    ],
)
def test_what_is_still_refused(code, message):
    batch = make_batch()
    with pytest.raises(ValueError, match=message):
        lc.chunk_head(Written(code))(batch["input_ids"], labels=batch["labels"])


@pytest.mark.parametrize(
    ("code", "options", "call", "message"),
    [
        (gathered, {"z_loss": 0.1}, {}, "no option can change"),
        (gathered, {}, {"token_weights": torch.ones(2, 10)}, "takes no token weights"),
        (two_ahead, {}, {"token_weights": torch.ones(2, 10)}, "rearranges its labels"),
        (pieces_of_logits, {"reduction": "sum"}, {}, "reduction='sum' cannot apply"),
        (lambda m, h, y: causal_loss(m.lm_head(h), y, label_smoothing=0.1), {"label_smoothing": 0.1}, {}, "itself"),
    ],
)
def test_options_that_a_models_own_loss_rules_out(code, options, call, message):
    batch = make_batch()
    with pytest.raises(lc.UnsupportedModelError, match=message):
        lc.chunk_head(Written(code), **options)(batch["input_ids"], labels=batch["labels"], **call)


def test_log_probabilities_need_one_whole_loss():
    batch = make_batch(13)
    ids, labels, model = batch["input_ids"], batch["labels"], Written(two_ahead)
    plain = copy.deepcopy(model)
    plain.code = lambda m, h, y: -causal_loss(m.lm_head(h), y, reduction="none")
    assert_close(lc.model_logprobs(lc.chunk_head(model), ids, labels=labels)[:, 1:], plain(ids, labels))
    with pytest.raises(lc.UnsupportedModelError, match="first loss to cover all"):
        lc.model_logprobs(lc.chunk_head(Written(pieces_of_logits)), ids, labels=labels)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"head": "nowhere"}, ValueError, "names no submodule"),
        ({"head": nn.Linear(1, 1)}, ValueError, "no submodule or weight of"),
        ({"head": "up.bias"}, ValueError, r"not \[vocabulary, width\]"),
        ({"head": []}, ValueError, "empty list"),
        ({"head": 3}, TypeError, "got int"),
        ({"head": "heads", "label_argument": "y"}, ValueError, "not among the parameters"),
        ({}, lc.UnsupportedModelError, "any of.*all of them in a list"),
    ],
)
def test_arguments_of_chunk_head(arguments, error, message):
    with pytest.raises(error, match=message):
        lc.chunk_head(Written(None, heads=2), **arguments)


def test_models_without_a_head():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        lc.chunk_head(len)
    with pytest.raises(lc.UnsupportedModelError, match="no linear layer"):
        lc.chunk_head(nn.ReLU())
    with pytest.raises(ValueError, match="is not chunked"):
        lc.head_info(Plain())
    ids = make_batch()["input_ids"]
    with pytest.raises(ValueError, match="Give labels="):
        lc.model_logprobs(lc.chunk_head(Plain()), ids)
    with pytest.raises(TypeError, match="labels must be a tensor"):
        lc.chunk_head(Plain())(ids, labels=[1])
    with pytest.raises(lc.UnsupportedModelError, match="out_features"):
        lc.chunk_head(Plain(head=nn.Identity()))(ids, labels=ids)
    with pytest.raises(lc.UnsupportedModelError, match="does not return its head's logits"):
        lc.logit_chunks(Written(lambda m, h, y: m.lm_head(h).shape), ids)
