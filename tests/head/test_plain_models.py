import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from benchmarks.measure import peak_bytes
from lit_chunkce import (
    UnsupportedModelError,
    chunk_head,
    head_info,
    logit_chunks,
    model_distillation,
    model_logprobs,
    unchunk_head,
)
from tests import reference as ref
from tests.toys import VOCAB, WIDTH, Nano, Plain, causal_loss, gradients, make_batch

OFFSET = torch.linspace(-2, 2, VOCAB)


class Squared(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden).square()


def ban_two(logits):
    logits[:, :, [0, 1]] = -30.0
    return logits


def halve_in_place(logits):
    logits /= 2
    return logits


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({}, "fast"),
        ({"tied": True}, "fast"),
        ({"after": lambda z: torch.tanh(z * 9 / 3) * 3}, "fast"),
        ({"after": lambda z: -2 * (z.float() / 4 + OFFSET).tanh()}, "fast"),
        ({"after": lambda z: (z * torch.tensor(3.0) - OFFSET[None]).contiguous()}, "fast"),
        ({"after": halve_in_place}, "fast"),
        ({"after": lambda z: z.tanh() + OFFSET}, "recomputed"),
        ({"after": lambda z: 1 - 5 * torch.sigmoid(z) * OFFSET}, "recomputed"),
        ({"after": ban_two}, "recomputed"),
        ({"after": lambda z: z + z}, "recomputed"),
        ({"head": Squared(WIDTH, VOCAB)}, "recomputed"),
        ({"head": nn.Sequential(nn.Linear(WIDTH, 50), nn.GELU(), nn.Linear(50, VOCAB))}, "fast"),
    ],
)
@pytest.mark.parametrize("targets", [13, 0])
def test_loss_gradients_and_logits_are_the_models_own(arguments, kind, targets):
    model, batch = Plain(**arguments), make_batch(targets)
    ids, labels = batch["input_ids"], batch["labels"]
    logits = model(ids)
    expected = gradients(model, causal_loss(logits, labels, reduction="sum") / max(targets, 1))
    out = chunk_head(model, chunk_size=4)(ids, labels=labels)
    assert_close(gradients(model, out.loss), expected)
    assert head_info(model).last_pass == kind
    assert_close(out.stats.nll, F.pad(causal_loss(logits, labels, reduction="none"), (1, 0)).detach())
    assert torch.equal(out.stats.mask, F.pad(labels[:, 1:] >= 0, (1, 0)))
    assert_close(torch.cat(list(logit_chunks(model, ids, 3)), 1), logits)
    assert_close(model(ids), logits)


@pytest.mark.parametrize("head", [None, Squared(WIDTH, VOCAB)])
def test_options_and_token_weights(head):
    model, batch, weights = Plain(head=head), make_batch(15), torch.rand(2, 10)
    z = 2 * torch.tanh(model(batch["input_ids"]) * 3 / 2)
    counted = weights[:, 1:] * (batch["labels"][:, 1:] >= 0)
    expected = (causal_loss(z, batch["labels"], reduction="none", label_smoothing=0.1) * counted).sum() / counted.sum()
    chunk_head(model, logit_scale=3.0, softcap=2.0, label_smoothing=0.1)
    out = model(batch["input_ids"], labels=batch["labels"], token_weights=weights)
    assert_close(gradients(model, out.loss), gradients(model, expected))


def test_shift_labels_and_causal_false_do_not_shift():
    model, batch = Plain(), make_batch()
    ids, labels = batch["input_ids"], batch["labels"].flip(1)
    expected = F.cross_entropy(model(ids).transpose(1, 2), labels)
    assert_close(chunk_head(model)(ids, shift_labels=labels).loss, expected)
    assert_close(chunk_head(model, causal=False)(ids, labels=labels).loss, expected)


def test_a_model_with_its_own_loss_and_ignore_index():
    model, batch = Nano(), make_batch(11)
    ids, labels = batch["input_ids"], batch["labels"]
    targets = F.pad(labels[:, 1:], (0, 1), value=-1).clamp(min=-1)
    logits, loss = model(ids, targets)
    expected = gradients(model, loss)
    with pytest.raises(ValueError, match="label_argument"):
        chunk_head(model)(ids, labels=labels)
    chunk_head(model, label_argument="targets")
    for out in (model(ids, labels=labels), model(ids, labels=labels.clamp(min=-1)), model(ids, targets)):
        no_logits, loss = pytree.tree_map(lambda tensor: tensor + 0, out)
        assert no_logits is None
        assert out.stats.mask.sum() == 11
        assert_close(gradients(model, loss), expected)
    assert_close(torch.cat(list(logit_chunks(model, ids)), 1), logits)


def test_a_model_that_takes_the_mean_itself():
    class Counts(Plain):
        def forward(self, idx, targets):
            counted = targets != -1
            losses = F.cross_entropy(
                self.lm_head(self.hidden(idx)).transpose(1, 2), targets, ignore_index=-1, reduction="none"
            )
            return losses.sum() / counted.sum()

    model, batch = Counts(), make_batch(7)
    expected = causal_loss(Plain.forward(model, batch["input_ids"]), batch["labels"])
    assert_close(chunk_head(model, label_argument="targets")(batch["input_ids"], labels=batch["labels"]).loss, expected)


class MixesTokens(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden.cumsum(-2))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"after": lambda z: z.softmax(-1)}, {}, r"Plain.*softmax\(\)"),
        ({"after": lambda z: F.log_softmax(z, 0)}, {}, "log_softmax.. over positions"),
        ({"after": lambda z: z - z.mean()}, {}, "mean"),
        ({"after": lambda z: z * torch.rand(2, 10, 1)}, {}, r"mul\(\) with a tensor of shape"),
        ({"after": lambda z: z[..., 1:]}, {}, "indexing of the vocabulary"),
        ({"after": lambda z: torch.cat([z, z], -1)}, {}, "cat"),
        ({"after": lambda z: (z[:, :1].mul_(2), z)[1]}, {}, "share memory"),
        ({"after": lambda z: z / 2}, {"softcap": 30.0}, "give neither"),
        ({"head": MixesTokens(WIDTH, VOCAB)}, {}, "mixes tokens"),
    ],
)
def test_what_cannot_be_chunked_is_named(arguments, options, message):
    model, batch = chunk_head(Plain(**arguments), **options), make_batch()
    head = model.lm_head
    with pytest.raises(UnsupportedModelError, match=message):
        model(batch["input_ids"], labels=batch["labels"])
    assert model.lm_head is head


@pytest.mark.parametrize(
    "change", [lambda z: z * 2, lambda z: z.clamp(max=30), lambda z: z + OFFSET.relu(), lambda z: z.mul_(2)]
)
def test_a_hook_that_changes_the_logits_is_refused(change):
    model, batch = chunk_head(Plain()), make_batch()
    model.lm_head.register_forward_hook(lambda module, args, output: None)
    assert model(batch["input_ids"], labels=batch["labels"]).loss > 0
    model.lm_head.register_forward_hook(lambda module, args, output: change(output))
    with pytest.raises(UnsupportedModelError, match="hook"):
        model(batch["input_ids"], labels=batch["labels"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_it_can_be_undone(duplicate):
    model, batch = Plain(), make_batch()
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    twin = duplicate(chunk_head(model))
    assert (list(twin.state_dict()), inspect.signature(twin.forward)) == (keys, signature)
    twin(batch["input_ids"], labels=batch["labels"]).loss.backward()
    assert twin.lm_head.weight.grad is not None
    assert model.lm_head.weight.grad is None
    assert "forward" not in vars(unchunk_head(twin))


def test_a_recomputed_head_sums_gradients_in_float32_and_holds_no_logits():
    class Own(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden)

    model = nn.Sequential(nn.Embedding(1, 2), Own(2, 16, bias=False)).bfloat16()
    nn.init.ones_(model[0].weight)
    nn.init.zeros_(model[1].weight)
    ids = torch.zeros(1, 320, dtype=torch.int64)
    chunk_head(model, "1", chunk_size=1, reduction="sum")(ids, shift_labels=ids).loss.backward()
    assert (model[1].weight.grad[1:] == 20).all()

    model = chunk_head(nn.Sequential(nn.Embedding(1, 2), Own(2, 8000)), "1", memory_budget="2MiB")
    assert peak_bytes(lambda: model(ids, labels=ids).loss.backward()) < 2.25 * 2**20  # the logits are 10 MB


@pytest.mark.parametrize("student_head", [None, Squared(WIDTH, VOCAB)])
@pytest.mark.parametrize("teacher_head", [None, Squared(WIDTH, VOCAB)])
def test_logprobs_and_distillation(student_head, teacher_head):
    student, teacher = (
        Plain(head=student_head, after=lambda z: z * 2),
        Plain(head=teacher_head, after=lambda z: z.tanh()),
    )
    batch = make_batch(12)
    ids, labels = batch["input_ids"], batch["labels"]
    mask = labels[:, 1:] >= 0
    chunk_head(student, chunk_size=5)

    logprobs, entropy = model_logprobs(student, ids, labels=labels, temperature=2.0, return_entropy=True)
    z = student(ids) / 2
    expected = -causal_loss(z, labels, reduction="none") + 3 * ref.plain_entropy(z[:, :-1]) * mask
    upstream = torch.randn(2, 9)
    assert not logprobs[:, 0].any()
    assert_close(
        gradients(student, ((logprobs + 3 * entropy)[:, 1:] * upstream).sum()),
        gradients(student, (expected * upstream).sum()),
    )

    out = model_distillation(student, teacher, ids, labels=labels, divergence="jsd", temperature=2.0)
    found = gradients(student, out.loss)
    assert all(parameter.grad is None for parameter in teacher.embedding.parameters())
    expected = ref.plain_divergence(student(ids) / 2, teacher(ids).detach() / 2, "jsd")[:, :-1][mask].mean()
    assert_close(found, gradients(student, expected))


@pytest.mark.parametrize("model_class", [Plain, Nano])
def test_torch_compile(model_class):
    graphs = []
    model, batch = model_class(), make_batch()
    expected = gradients(model, causal_loss(Plain.forward(model, batch["input_ids"]), batch["labels"]))
    chunk_head(model, label_argument="targets" if model_class is Nano else None)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    counts = []
    for _ in range(3):
        assert_close(gradients(model, compiled(batch["input_ids"], labels=batch["labels"]).loss), expected)
        counts.append(len(graphs))
    assert counts[1] == counts[2]
    assert any("tanh" in graph.code for graph in graphs)


def test_the_loss_among_a_tuples_scalars():
    class Several(Nano):
        def forward(self, idx, targets):
            logits, loss = super().forward(idx, targets)
            return logits, self.mix.weight.sum(), 2 * loss, self.after(loss)

    ids = make_batch()["input_ids"]
    out = chunk_head(Several(after=torch.detach), label_argument="targets")(ids, ids)
    assert out.loss is out[2]
    with pytest.raises(UnsupportedModelError, match="which of its outputs"):
        chunk_head(Several(after=torch.exp), label_argument="targets")(ids, ids)


def test_token_weights_are_refused_where_labels_move_in_an_unknown_way():
    class TimeMajor(Plain):
        def forward(self, idx, labels):
            return F.cross_entropy(super().forward(idx)[:-1].flatten(0, 1), labels[1:].flatten())

    model, ids = TimeMajor(), make_batch()["input_ids"].T
    expected = model(ids, ids)
    assert_close(chunk_head(model)(ids, ids).loss, expected)
    with pytest.raises(UnsupportedModelError, match="rearranges its labels"):
        model(ids, ids, token_weights=torch.rand(10, 2))


def test_a_head_outside_autocast_stays_in_float32(half_matmuls):
    class Careful(Plain):
        def forward(self, idx):
            with torch.autocast("cpu", enabled=False):
                return super().forward(idx)

    model, ids = chunk_head(Careful()), make_batch()["input_ids"]
    with torch.autocast("cpu", torch.bfloat16):
        loss, chunks = model(ids, labels=ids).loss, list(logit_chunks(model, ids))
    assert_close([loss, chunks[0]], [causal_loss(model(ids), ids), model(ids)])
