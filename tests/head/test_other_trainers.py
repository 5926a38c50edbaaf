"""A chunked model under transformers' Trainer and accelerate."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import lit_chunkce as lc
from tests.toys import VOCAB, causal_loss, tiny_llama


def rows():
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(VOCAB, (length,), generator=generator) for length in (5, 7, 12, 9, 4)]
    return [{"input_ids": text, "labels": text} for text in texts]


def collate(batch):
    def padded(fill):
        return torch.nn.utils.rnn.pad_sequence([row["labels"] for row in batch], batch_first=True, padding_value=fill)

    return {"input_ids": padded(0), "labels": padded(-100)}


def make_trainer(model, compute_metrics=None, **options):
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=[], per_device_train_batch_size=2, per_device_eval_batch_size=2, max_steps=2,
        optim="sgd", learning_rate=0.5, save_strategy="no", disable_tqdm=True, **options,
    )  # fmt: skip
    return transformers.Trainer(model, arguments, collate, rows(), rows(), compute_metrics=compute_metrics)


def accuracy(prediction):
    *_, stats, _ = prediction.predictions
    return {
        "accuracy": (stats.predictions == stats.labels)[stats.mask].mean(),
        "nll": stats.nll.sum() / stats.mask.sum(),
    }


def test_it_trains_evaluates_and_predicts():
    plain = tiny_llama()
    chunked = lc.chunk_head(copy.deepcopy(plain))
    trainers = [make_trainer(model, accuracy, gradient_accumulation_steps=2) for model in (plain, chunked)]
    for trainer in trainers:
        trainer.train()
    assert_close(list(chunked.parameters()), list(plain.parameters()))

    batch = collate(rows())
    logits, labels = plain(batch["input_ids"]).logits.detach(), batch["labels"][:, 1:]
    metrics = trainers[1].evaluate()
    assert metrics["eval_accuracy"] == (logits[:, :-1].argmax(-1) == labels).sum().item() / 32
    assert metrics["eval_nll"] == pytest.approx(causal_loss(logits, batch["labels"]).item(), rel=1e-5)
    stats = trainers[1].predict(rows()).predictions[-2]
    assert np.array_equal(stats.mask[:, 1:], labels >= 0)
    assert_close(torch.from_numpy(stats.nll[:, 1:]), causal_loss(logits, batch["labels"], reduction="none"))


def test_its_own_label_smoothing_is_warned_of():
    with pytest.warns(UserWarning, match="whole logits are built.*label_smoothing_factor"):
        make_trainer(lc.chunk_head(tiny_llama()), label_smoothing_factor=0.1).train()


def test_after_mixed_precision_has_wrapped_the_forward():
    model, ids = lc.chunk_head(tiny_llama()), rows()[2]["input_ids"][None]
    make_trainer(model, bf16=True).train()
    assert lc.head_info(model).last_pass == "fast"
    assert_close(-lc.model_logprobs(model, ids, labels=ids).sum() / 11, model(ids, labels=ids).loss)
    plain = lc.unchunk_head(model)(ids, labels=ids)
    assert plain.logits.shape == (1, 12, VOCAB)
    with pytest.raises(ValueError, match="not chunked"):
        lc.head_info(model)
    assert lc.ChunkedLMModule(model).chunked_loss(ids).logits is None
    penalty = plain.logits[:, :-1].logsumexp(-1).square().mean()
    assert_close(lc.chunk_head(model, z_loss=1.0)(ids, labels=ids).loss, plain.loss + penalty, rtol=2**-7, atol=0)
