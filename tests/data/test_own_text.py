"""``long_ctx`` on a user's own text, and the tokenizer that is trained on it."""
# ruff: noqa: F811  (the fixtures are imported)

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from lit_chunkce import BackwardMemoryMonitor, PythonTextDataModule, TextDataModule
from lit_chunkce.data import bpe
from tests.commands import TEXTS, column, in_process, pretrained  # noqa: F401

SHORT = ["--data.seq_len=64", "--trainer.max_steps=2", "--trainer.val_check_interval=2", "--trainer.accelerator=cpu"]
RUN = Path("runs/long_ctx/version_0")


@pytest.fixture(autouse=True)
def _no_plot(monkeypatch):
    monkeypatch.setattr(BackwardMemoryMonitor, "plot", lambda *_, **__: None)


def embeddings(run):
    (checkpoint,) = Path(run).glob("checkpoints/epoch*.ckpt")
    return len(torch.load(checkpoint)["state_dict"]["model.embedding.weight"])


def text_of(data, split):
    rows = data.rows(split)
    labels = torch.cat([rows[index]["shift_labels"] for index in range(len(rows))])
    return data.tokenizer.decode(labels[labels != -100].tolist())


def test_every_command_works_on_one_small_file(in_process):
    Path("notes.txt").write_text("\n".join(TEXTS))
    flags = ["--config=configs/long_ctx.yaml", "--data.sources", '{"notes": "notes.txt"}', *SHORT]
    in_process("fit", *flags)
    (tokenizer,) = Path(os.environ["LIT_CHUNKCE_CACHE"]).glob("*/tokenizer.json")
    size = len(json.loads(tokenizer.read_bytes())["model"]["vocab"])
    saved = yaml.safe_load((RUN / "config.yaml").read_text())["model"]["init_args"]["model"]["init_args"]
    assert 257 < size == embeddings(RUN) == saved["vocab_size"] < 400

    shutil.rmtree(os.environ["LIT_CHUNKCE_CACHE"])  # the same tokenizer is trained again
    in_process("validate", "--config", RUN / "config.yaml")
    assert column("runs/long_ctx/version_1", "val/loss").popitem()[1] == pytest.approx(column(RUN, "val/loss")[1])
    in_process("fit", *flags, "--ckpt_path=last", "--trainer.max_steps=3")
    assert list(column("runs/long_ctx/version_2", "train/loss")) == [2]
    assert "== notes (val) ==" in in_process("preview", *flags)
    assert "loss" in in_process("check", *flags).lower()  # a mismatch would exit


def test_a_named_tokenizer_sizes_the_model(in_process, pretrained):
    in_process("fit", "--config=long_ctx", *pretrained[1:], "--data.tokenizer=tiny", *SHORT)
    assert embeddings(RUN) == json.loads(Path("tiny/config.json").read_text())["vocab_size"]


def test_the_end_of_a_lone_file_validates_unless_it_was_trained_on():
    text = "abc " * 490 + "xyz " * 9 + "xyz\n"
    Path("notes.txt").write_text(text)
    data = PythonTextDataModule(4096, sources={"notes": "notes.txt"})
    data.setup("fit")
    assert (text_of(data, "train"), text_of(data, "val")) == (text[:1960] + "\n", text[1960:])
    assert "abc" in data.tokenizer.get_vocab()
    assert not [token for token in data.tokenizer.get_vocab() if "xy" in token]

    whole = PythonTextDataModule(4096, sources={"notes": "notes.txt"}, val_fraction=0)
    whole.setup("fit")
    assert text_of(whole, "train") == text[:1960] + "\n" + text[1960:]
    data.load_state_dict(whole.state_dict())
    assert len(data.rows("val")) == 0


def test_a_large_source_is_sampled_evenly_and_held_out_files_not_at_all(monkeypatch):
    monkeypatch.setattr(bpe, "_SAMPLE_CHARS", 3200)
    Path("corpus").mkdir()
    for name, words in {"train": ["aaa", "bbb", "ccc", "ddd"], "validation": ["zzz"]}.items():
        lines = [json.dumps({"text": f" {word}" * 50}) + "\n" for word in words for _ in range(40)]
        Path(f"corpus/{name}.jsonl").write_text("".join(lines))
    sampled, train = [], bpe.trained_tokenizer
    monkeypatch.setattr(
        bpe, "trained_tokenizer", lambda at, texts, *a, **k: train(at, sampled.extend(texts) or sampled, *a, **k)
    )
    assert TextDataModule({"a": "corpus"}, vocab_size=1000).count_vocabulary() == 257 + 4 * 3
    assert [text[1] for text in sampled] == sorted("abcd" * 4)


def test_no_tokenizer_is_trained_on_tokens():
    np.save("shard.npy", np.arange(9))
    for source in ("shard.npy", [{"input_ids": [1, 2]}]):
        with pytest.raises(ValueError, match="holds tokens, so no tokenizer can be trained"):
            TextDataModule({"a": source}, vocab_size=300).setup("fit")
