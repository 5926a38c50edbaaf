"""Each way to write a batch, against each entry point. The reference is the plain model on each document alone."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lit_chunkce as lc
from lit_chunkce.batch import read_batch
from tests import toys
from tests.toys import VOCAB, gradients

IDS = torch.tensor([[5, 9, 2, 30, 17, 4, 22, 11]])
T = torch.tensor
TWO = [(0, 4), (4, 8)]
BLOCKS = torch.block_diag(torch.ones(4, 4), torch.ones(4, 4)).tril().bool()[None, None]
WAYS = {
    "positions": ({"position_ids": T([[0, 1, 2, 3, 0, 1, 2, 3]])}, TWO),
    "positions from two": ({"position_ids": T([[2, 3, 4, 5, 2, 3, 4, 5]])}, TWO),
    "numbered mask": ({"attention_mask": T([[1, 1, 1, 1, 2, 2, 2, 2]])}, TWO),
    "numbered mask with padding": ({"attention_mask": T([[1, 1, 1, 2, 2, 2, 0, 0]])}, [(0, 3), (3, 6)]),
    "offsets": ({"cu_seq_lens_q": T([0, 4, 8]).int(), "cu_seq_lens_k": T([0, 4, 8]).int()}, TWO),
    "seq_idx": ({"seq_idx": T([[0, 0, 0, 0, 1, 1, 1, 1]]).int()}, TWO),
    "lengths": ({"seq_lens": T([[4, 4, 0]])}, TWO),
    "left padding": ({"attention_mask": T([[0, 0, 0, 1, 1, 1, 1, 1]])}, [(3, 8)]),
    "right padding": ({"attention_mask": T([[1, 1, 1, 1, 1, 0, 0, 0]])}, [(0, 5)]),
}


class Mixing(toys.Plain):
    """Each token sees all before it in its row, and the forward knows nothing of documents."""

    def hidden(self, idx):
        return self.mix(self.embedding(idx).cumsum(1)).tanh()


class Subclass(lc.ChunkedLMModule):
    def __init__(self, model):
        super().__init__(head="net.lm_head")
        self.net = model

    def hidden_states(self, batch):
        return self.net.hidden(batch["input_ids"])


def logits_of(model, ids):
    return getattr(output := model(ids), "logits", output)


def alone(model, spans):
    return torch.cat(
        [toys.causal_loss(logits_of(model, IDS[:, a:b]), IDS[:, a:b], reduction="none")[0] for a, b in spans]
    )


def as_call(model, batch):
    return {"idx" if name == "input_ids" and isinstance(model, Mixing) else name: x for name, x in batch.items()}


def by_hook(model, batch):
    fabric = lightning.Fabric(accelerator="cpu")
    lc.ChunkedLMHook().attach(fabric)
    loss = fabric.setup_module(model)(**as_call(model, batch)).loss
    value = loss.detach()
    value.backward = lambda: fabric.backward(loss)
    return value


def by_context(model, batch):
    with lc.separate_documents(lc.chunk_head(model), batch) as inputs:
        return model(**inputs).loss


def by_logprobs(model, batch):
    logprobs = lc.model_logprobs(lc.chunk_head(model), **as_call(model, batch))
    return -logprobs.sum() / logprobs.count_nonzero()


def by_mixin(model, batch):
    module = type("Mixed", (lc.ChunkedLMMixin, lightning.LightningModule), {})()
    module.model = model
    return module.chunked_loss(batch).loss


ENTRIES = {
    "module": lambda model, batch: lc.ChunkedLMModule(model).chunked_loss(batch).loss,
    "mixin": by_mixin,
    "hook": by_hook,
    "separate_documents": by_context,
    "model_logprobs": by_logprobs,
    "subclass": lambda model, batch: Subclass(model).chunked_loss(batch).loss,
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("way", WAYS)
def test_each_way_gives_each_document_alone(way, entry):
    (marks, spans), model = WAYS[way], Mixing()
    expected = gradients(model, alone(model, spans).mean())
    assert_close(gradients(model, ENTRIES[entry](model, {"input_ids": IDS, "labels": IDS, **marks})), expected)


@pytest.mark.parametrize("entry", ["module", "hook", "model_logprobs"])
def test_each_way_on_a_transformers_model(entry):
    model = toys.tiny_llama()
    plain = copy.deepcopy(model)
    for marks, spans in WAYS.values():
        found = gradients(model, ENTRIES[entry](model, {"input_ids": IDS, "labels": IDS, **marks}))
        assert_close(found, gradients(plain, alone(plain, spans).mean()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [Mixing, toys.tiny_llama, lambda: lc.GPT(VOCAB, 16, 1, 1)])
def test_a_chunked_model_keeps_packed_documents_apart_by_itself(make):
    model = make()
    expected = alone(model, TWO).mean()
    assert_close(lc.chunk_head(model)(IDS, labels=IDS, **WAYS["numbered mask"][0]).loss, expected)


def test_left_padding_does_not_count_in_learned_positions():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCAB, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)).eval()
    marks, spans = WAYS["left padding"]
    assert_close(lc.ChunkedLMModule(model).chunked_loss({"input_ids": IDS, **marks}).loss, alone(model, spans).mean())


def test_a_chunked_model_scores_padded_rows_as_it_did_before():
    model, (marks, _) = toys.tiny_llama(), WAYS["left padding"]
    expected = model(IDS, labels=IDS, **marks).loss
    assert_close(lc.chunk_head(model)(IDS, labels=IDS, **marks).loss, expected)


@pytest.mark.parametrize("labels", [{}, {"labels": IDS}])
@pytest.mark.parametrize("way", WAYS)
def test_the_scales_and_the_metrics_count_the_same_tokens(way, labels):
    class Foreign(lightning.LightningModule):
        def validation_step(self, batch):
            return {"logits": F.one_hot(IDS.roll(-1), VOCAB).float().index_fill(1, T([5]), 0)}

    marks, spans = WAYS[way]
    batch, count = {"input_ids": IDS, **labels, **marks}, sum(end - start - 1 for start, end in spans)
    assert lc.global_mean_scales([batch, {"input_ids": IDS}])[0] == count / (count + 7)
    logger = lc.MetricsLogger([lc.TokenCount(), lc.SequenceAccuracy(), lc.ByPosition(lc.TokenCount(), [2])])
    (logged,) = toys.trainer(callbacks=[logger]).validate(Foreign(), toys.loader([batch]), verbose=False)
    assert logged["val/tokens"] == count
    assert logged["val/sequence_accuracy"] == sum(not start < 6 < end for start, end in spans) / len(spans)
    assert logged.get("val/tokens_by_position/0-1", 0) == (0 if way == "positions from two" else len(spans))
    metric, stats = lc.ByPosition(lc.TokenCount(), [2]), toys.Subclassed().chunked_loss(batch).stats
    assert metric(stats, batch=batch)["2+"] == logged["val/tokens_by_position/2+"]


@pytest.mark.parametrize(
    ("marks", "spans"),
    [
        ({"position_ids": T([5, 6, 7, 0, 1, 2])}, [(0, 3), (3, 3)]),
        ({"position_ids": T([[1, 1, 0, 1, 2, 3]]), "attention_mask": T([[0, 0, 1, 1, 1, 1]])}, [(2, 4)]),
        ({"position_ids": T([[0, 1, 0, 0, 1, 0]]), "attention_mask": T([[1, 1, 0, 1, 1, 0]])}, [(0, 2), (3, 2)]),
        ({"position_ids": T([[0, 1, 2, 3, 4, 5]]), "attention_mask": T([[1, 1, 0, 1, 1, 1]])}, None),
        ({"attention_mask": T([[0, 0, 0, 0, 0, -1e4]])}, None),
        ({"position_ids": T([[[0, 1, 1, 1, 1, 3]], [[0, 1, 1, 2, 2, 3]], [[0, 1, 2, 1, 2, 3]]])}, [(0, 6)]),
        ({"position_ids": T([[[0, 1, 1, 3, 0, 1]], [[0, 1, 1, 3, 0, 1]], [[0, 1, 2, 3, 0, 1]]])}, [(0, 4), (4, 2)]),
        ({"cu_seqlens": [0, 2, 5]}, [(0, 2), (2, 3)]),
        ({"cu_seqlens": T([[0, 2, 6, -1]])}, [(0, 2), (2, 4)]),
        ({"cu_seqlens": T([0, 1, 4]), "attention_mask": T([[0, 0, 1, 1, 1, 1]])}, [(2, 1), (3, 3)]),
        ({"seq_lengths": [[1, 5]]}, [(0, 1), (1, 5)]),
        ({"seq_lens": T([3])}, None),
        ({"sequence_id": T([[0, 0, 1, 1, -1, -1]])}, [(0, 2), (2, 2)]),
    ],
)
def test_where_documents_lie(marks, spans):
    found = read_batch({"input_ids": IDS[:, :6], "labels": IDS[:, :6], **marks}).documents
    assert (found and [span[1:3] for span in found.real]) == spans


def test_offsets_run_over_all_rows():
    batch = read_batch({"input_ids": IDS.view(2, 4), "cu_seq_lens_q": T([0, 3, 4, 6, 8])})
    assert [span[:3] for span in batch.documents.real] == [(0, 0, 3), (0, 3, 1), (1, 0, 2), (1, 2, 2)]
    with pytest.raises(ValueError, match="does not fit tokens of shape"):
        read_batch({"input_ids": IDS.view(2, 4), "cu_seq_lens_q": T([0, 3])})


@pytest.mark.parametrize("mask", [BLOCKS, torch.zeros(1, 1, 8, 8).masked_fill(~BLOCKS, -1e9)])
def test_a_mask_of_blocks_is_the_models_to_apply(mask):
    model, batch = toys.tiny_llama(), {"input_ids": IDS, "labels": IDS, "attention_mask": mask}
    assert_close(lc.ChunkedLMModule(model).chunked_loss(batch).loss, alone(model, TWO).mean())
    with pytest.raises(lc.UnsupportedModelError, match="takes no attention_mask"):
        lc.ChunkedLMModule(Mixing()).chunked_loss(batch)


def test_documents_that_see_each_other_keep_their_positions():
    model, positions = toys.tiny_llama(), WAYS["positions"][0]
    expected = model(IDS, labels=IDS, attention_mask=torch.ones_like(IDS), **positions).loss
    module = lc.ChunkedLMModule(model, attend_across_documents=True)
    assert_close(module.chunked_loss({"input_ids": IDS, "labels": IDS, **positions}).loss, expected)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("key", ["loss_mask", "completion_mask", "assistant_masks"])
def test_loss_masks_are_obeyed(key, entry):
    model, batch = Mixing(), {"input_ids": IDS, "labels": IDS, key: T([[0, 0, 0, 1, 1, 0, 1, 1]])}
    assert_close(ENTRIES[entry](model, batch), alone(model, [(0, 8)])[[2, 3, 5, 6]].mean())


def test_loss_masks_without_labels_and_with_shifted_ones():
    def counted(**batch):
        return toys.Subclassed().chunked_loss({"input_ids": IDS[:, :4], **batch}).stats.mask[0].tolist()

    mask = T([[0, 0, 1, 1]])
    assert counted(completion_mask=mask) == counted(shift_labels=IDS[:, 1:5], loss_mask=mask) == [0, 0, 1, 1]
    assert counted(shift_labels=IDS[:, 1:5], completion_mask=mask) == [0, 1, 1, 1]
    # A mask made by comparing with the padding token hides the end token, which the labels still ask for.
    ids = T([[5, 9, 0, 0]])
    assert counted(input_ids=ids, attention_mask=ids != 0, labels=T([[5, 9, 0, -100]])) == [0, 1, 1, 0]


NEXT = T([[9, 2, 30, 17, 4, 22, 11, 3]])


@pytest.mark.parametrize("make", [toys.Subclassed, lambda: lc.ChunkedLMModule(toys.Plain())])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": IDS, "targets": NEXT}, "has 'targets' and no labels"),
        ({"input_ids": IDS, "label_ids": IDS}, "has 'label_ids' and no labels"),
        ({"input_ids": IDS, "labels": NEXT}, "token after next"),
        ({"input_ids": IDS, "labels": NEXT.index_fill(1, T([6, 7]), -1)}, "token after next"),
        ({"input_ids": IDS, "labels": IDS.roll(1)}, "learn to copy"),
        ({"input_ids": IDS, "shift_labels": IDS}, "learn to copy"),
        ((IDS, IDS), "learn to copy"),
        ((IDS, torch.ones_like(IDS)), "looks like an attention_mask"),
        ((IDS, T([[0, 0, 1, 1, 1, 1, 1, 1]])), "looks like an attention_mask"),
        ((IDS, NEXT, torch.ones_like(IDS)), "may be a mask, labels or type_ids"),
        ({"input_ids": IDS, "loss_mask": torch.ones(1, 3)}, "loss_mask must be a tensor of the labels' shape"),
        ({"input_ids": IDS, "loss_mask": torch.full((1, 8), 0.5)}, "Give weights as 'token_weights'"),
        ({"input_ids": IDS, "segment_ids": T([[0] * 4 + [1] * 4])}, "'seq_idx' for documents"),
    ],
)
def test_what_a_batch_cannot_mean_is_refused(make, batch, message):
    with pytest.raises(ValueError, match=message):
        make().chunked_loss(batch)


def test_a_chunked_model_refuses_shifted_labels_only_if_it_shifts():
    class Unshifted(toys.Plain):
        def forward(self, idx, labels):
            return F.cross_entropy(super().forward(idx).mT, labels)

    with pytest.raises(ValueError, match="token after next"):
        lc.chunk_head(toys.tiny_llama())(IDS, labels=NEXT)
    model = Unshifted()
    expected = model(IDS, NEXT)
    with pytest.raises(ValueError, match="does not shift them"):
        lc.ChunkedLMModule(model).chunked_loss({"input_ids": IDS, "labels": IDS})
    assert_close(lc.ChunkedLMModule(model, label_argument="labels").chunked_loss((IDS, NEXT)).loss, expected)
    assert_close(lc.chunk_head(model)(IDS, labels=NEXT).loss, expected)


def test_what_only_looks_like_a_mistake():
    module = lc.ChunkedLMModule(toys.Plain())
    assert module.chunked_loss({"input_ids": IDS, "label": IDS[:, 0]}).total_weight == 7
    repeats = torch.full((1, 8), 7)
    assert module.chunked_loss((repeats, repeats)).total_weight == 8
    assert module.configure_chunked_loss(causal=False).chunked_loss((IDS, IDS)).total_weight == 8
    own = lc.ChunkedLMModule(toys.Nano(), label_argument="targets")
    assert own.chunked_loss({"input_ids": IDS, "targets": NEXT}).total_weight == 8


def test_a_triple_has_the_types():
    class Foreign(lightning.LightningModule):
        def validation_step(self, batch):
            return {"logits": F.one_hot(batch[1] * batch[2][:, None], VOCAB).float()}

    batch = (IDS.view(2, 4), NEXT.view(2, 4), T([0, 1]))
    logger = lc.MetricsLogger(lc.PerTypeAccuracy(["a", "b"]))
    (logged,) = toys.trainer(callbacks=[logger]).validate(Foreign(), toys.loader([batch]), verbose=False)
    assert logged == {"val/accuracy/a": 0, "val/accuracy/b": 1}


def test_a_masked_language_model_is_not_causal():
    from transformers import BertConfig, BertForMaskedLM, BertLMHeadModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    for kind in (BertForMaskedLM, BertLMHeadModel):
        with pytest.raises(lc.UnsupportedModelError, match="causal=False"):
            lc.ChunkedLMModule(kind(BertConfig(vocab_size=VOCAB, **sizes))).chunked_loss(IDS)
    decoder = BertLMHeadModel(BertConfig(vocab_size=VOCAB, is_decoder=True, **sizes)).eval()
    assert_close(lc.ChunkedLMModule(decoder).chunked_loss(IDS).loss, alone(decoder, [(0, 8)]).mean())


def test_a_compiled_subclass_checks_its_batch_in_the_graph():
    module = toys.Subclassed()
    step = torch.compile(lambda batch: module.chunked_loss(batch).loss, backend="eager", fullgraph=True)
    batch = {"input_ids": IDS, "labels": IDS, **WAYS["right padding"][0]}
    assert_close(step(batch), module.chunked_loss(batch).loss)
    with pytest.raises(RuntimeError, match="token after next"):
        step(batch | {"labels": NEXT})
    with pytest.raises(RuntimeError, match="only in batches with position_ids"):
        step(batch | WAYS["numbered mask"][0])
