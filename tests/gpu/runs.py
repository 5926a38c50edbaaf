"""Run the shipped configs in this process, on real text and a tiny pretrained model."""

import contextlib
import csv
import json
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lit_chunkce import BackwardMemoryMonitor, cli
from lit_chunkce.data import python_text

VOCAB = 320
SMALL_GPT = [f"--data.vocab_size={VOCAB}", f"--model.model.vocab_size={VOCAB}", "--data.seq_len=96"]
FOUR_STEPS = ["--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.limit_val_batches=2"]
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
PROSE, CODE = (sorted(read(), key=len)[:30] for read in (python_text._read_prose, python_text._read_code))


def paragraphs():
    """Short ones from Python's language reference, so that a row holds several."""
    found = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    return sorted(text for text in found if 30 < len(text) < 90 and text.endswith("."))[:120]


def write_model_and_data(folder):
    """``folder``/base is a Llama with grouped heads and its tokenizer. notes.jsonl and chat.jsonl lie beside it."""
    import transformers

    from tests.toys import tiny_llama

    texts, special = paragraphs(), ["<|end|>", "<|user|>", "<|assistant|>"]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    training = trainers.BpeTrainer(vocab_size=VOCAB, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(texts, training)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder / "base")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    tiny_llama(VOCAB, bos_token_id=None, eos_token_id=0, **sizes).save_pretrained(folder / "base")

    def chat(text):
        return [{"role": "user", "content": text[:15]}, {"role": "assistant", "content": text[15:]}]

    records = {"notes": [{"text": text} for text in texts[::2]], "chat": [{"messages": chat(t)} for t in texts[1::2]]}
    for name, rows in records.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def pretrained_flags(folder):
    sources = json.dumps({name: str(folder / f"{name}.jsonl") for name in ("notes", "chat")})
    return [f"--model.model.name={folder / 'base'}", f"--data.sources={sources}", "--data.seq_len=128"]


def lightning(name, *arguments, plot=False):
    """Run the command, and return its log folder, which is called ``name``.

    To save time, the built-in data set is cut to its shortest documents, and the monitor draws only with ``plot``.
    """
    argv = ["lightning", *map(str, arguments), f"--trainer.logger.name={name}", "--trainer.logger.version=0"]
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch.dict(os.environ),
        mock.patch.multiple(python_text, _read_prose=lambda: PROSE, _read_code=lambda: CODE, _VALIDATION_CHARS=5000),
        contextlib.nullcontext() if plot else mock.patch.object(BackwardMemoryMonitor, "plot"),
    ):
        cli.main()
    return Path("runs", name, "version_0")


def logged(folder, *keys):
    """The logged values, by key and step. Each key must have some."""
    with (folder / "metrics.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    values = {(key, int(row["step"])): float(row[key]) for key in keys for row in rows if row[key]}
    assert {key for key, _ in values} == set(keys)
    return values
