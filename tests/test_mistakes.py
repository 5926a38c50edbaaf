"""What a newcomer gets wrong, and what they are told."""

import lightning
import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import lit_chunkce as lc
from tests.toys import Nano, Plain, make_batch, trainer


def test_a_model_that_reads_type_ids_gets_them():
    class Named(Plain):
        def forward(self, idx, type_ids):
            return super().forward(idx + 0 * type_ids[:, None])

    class Unnamed(Plain):
        def forward(self, idx, **fields):
            return super().forward(idx + 0 * fields["type_ids"][:, None])

    batch = make_batch()
    assert lc.ChunkedLMModule(Named()).chunked_loss(batch).total_weight == 18
    assert lc.chunk_head(Unnamed())(batch.pop("input_ids"), **batch).total_weight == 18


def test_a_chunked_model_takes_a_whole_batch():
    assert lc.chunk_head(lc.GPT(64))(**make_batch()).total_weight == 18


def test_fabric_callbacks_that_would_do_nothing():
    def set_up(callback):
        lightning.Fabric(accelerator="cpu", callbacks=[callback]).setup(Plain())

    with pytest.raises(TypeError, match="not a callback"):
        set_up(lc.ChunkedLMHook())
    with pytest.warns(UserWarning, match="records nothing.*ChunkedLMHook"):
        set_up(lc.BackwardMemoryMonitor())
    with pytest.warns(UserWarning, match="needs a Trainer"):
        set_up(lc.MetricsLogger(lc.Perplexity()))


def test_metric_arguments():
    logits, targets = torch.randn(1, 2, 4), torch.zeros(1, 2, dtype=torch.long)
    with pytest.raises(TypeError, match="from_tokenizer"):
        lc.BitsPerByte(ByteLevelBPETokenizer())
    with pytest.raises(ValueError, match="from_tokenizer"):
        lc.BitsPerByte().update(logits, targets)
    with pytest.raises(TypeError, match="index in types"):
        lc.PerTypeAccuracy(["prose"]).update(logits, targets, type_ids=["prose"])
    with pytest.raises(TypeError, match="the class Perplexity"):
        lc.MetricsLogger([lc.Perplexity])


def fit_gpt2(vocab=300, name="notes", module=lc.ChunkedLMModule, **options):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["ab"], vocab_size=257, special_tokens=["<s>"], show_progress=False)
    tokenizer.save("tokenizer.json")
    config = transformers.GPT2Config(vocab_size=vocab, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    sources = {name: [{"text": "short text"}]}
    data = lc.TextDataModule(sources, tokenizer="tokenizer.json", cache_dir="cache", val_fraction=0, **options)
    runner = trainer()
    runner.fit(module(transformers.GPT2LMHeadModel(config)), data)
    return runner.global_step


def test_data_that_the_model_cannot_take():
    with pytest.raises(ValueError, match="seq_len=32 is more than the 16 positions"):
        fit_gpt2(seq_len=32)
    with pytest.raises(ValueError, match="only 100 embeddings"):
        fit_gpt2(vocab=100, seq_len=16)
    assert fit_gpt2(vocab=250, seq_len=32, packing=False) == 1  # neither limit is reached

    class Resizing(lc.ChunkedLMModule):
        def setup(self, stage):
            self.model.resize_token_embeddings(self.trainer.datamodule.vocab_size, mean_resizing=False)

    assert fit_gpt2(vocab=100, seq_len=20, module=Resizing) == 1  # packed positions start again


def test_a_test_split_among_the_training_sources():
    with pytest.raises(ValueError, match='"test" is held out, so rename it'):
        fit_gpt2(name="test", seq_len=16)


def subclass(hidden_states, **layers):
    module = type("Mine", (lc.ChunkedLMModule,), {"hidden_states": lambda self, batch: hidden_states})()
    for name, layer in layers.items():
        setattr(module, name, layer)
    return module


IDS, HIDDEN, HEAD = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 3, 4), torch.nn.Linear(4, 5)


class Around(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = lc.chunk_head(Plain())

    def forward(self, ids, labels):
        return self.inner(ids, labels=labels)


class Hoarding(torch.nn.Linear):
    def __call__(self, hidden):
        return hidden.sum()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lc.ChunkedLMModule("gpt2"), TypeError, "must be a torch.nn.Module"),
        (lambda: lc.ChunkedLMModule(Plain(), reduction="none"), ValueError, "nothing to optimise"),
        (lambda: lc.ChunkedLMModule().chunked_loss(IDS), ValueError, "needs a model"),
        (lambda: lc.ChunkedLMModule().hidden_states({}), NotImplementedError, "needs a hidden_states method"),
        (lambda: lc.ChunkedLMModule(Plain()).chunked_loss([IDS] * 4), TypeError, "A batch must be"),
        (lambda: lc.ChunkedLMModule(Plain()).chunked_loss([IDS] * 3), ValueError, "may be a mask, labels or type_ids"),
        (lambda: lc.ChunkedLMModule(Plain()).chunked_loss({"text": IDS}), ValueError, "A batch needs 'input_ids'"),
        (
            lambda: lc.ChunkedLMModule(Plain()).chunked_loss({"input_ids": IDS, "attention_mask": IDS[:, None]}),
            ValueError,
            "does not show the padding",
        ),
        (lambda: lc.ChunkedLMModule(Around()).chunked_loss(IDS), lc.UnsupportedModelError, "around it is chunked too"),
        (
            lambda: lc.ChunkedLMModule(Plain(head=Hoarding(8, 37))).chunked_loss(IDS),
            lc.UnsupportedModelError,
            "does not run the head's forward",
        ),
        (lambda: subclass((HIDDEN,), lm_head=HEAD).chunked_loss(IDS), TypeError, "must return a tensor"),
        (lambda: subclass(HIDDEN[:, 1:], lm_head=HEAD).chunked_loss(IDS), ValueError, "hidden_states gave shape"),
        (
            lambda: subclass(HIDDEN, one=HEAD, other=torch.nn.Linear(4, 5)).chunked_loss(IDS),
            ValueError,
            "has no lm_head",
        ),
        (
            lambda: type("Mine", (lightning.LightningModule, lc.ChunkedLMMixin), {}),
            TypeError,
            "List ChunkedLMMixin before",
        ),
        (lambda: lc.ChunkedLMHook().attach(trainer()), TypeError, "takes a lightning.Fabric"),
        (lambda: lc.model_distillation(lc.chunk_head(Plain()), Nano(), IDS, labels=IDS), ValueError, "label_argument"),
    ],
)
def test_refusals_of_the_module_and_the_hook(call, error, message):
    with pytest.raises(error, match=message):
        call()
