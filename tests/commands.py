"""Fixtures for the tests of the command line."""

import csv
import json
import os
import sys
from pathlib import Path

import pytest
import transformers

from lit_chunkce import cli
from tests import toys

ROOT = Path(__file__).parent.parent
TEXTS = [
    f"Document {number} says that {number} and {number} make {2 * number}. " * (1 + number % 3) for number in range(12)
]


@pytest.fixture(scope="module", autouse=True)
def _cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_CHUNKCE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def in_process(monkeypatch, capsys):
    """The same entry point without the seconds that a new interpreter takes."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lightning", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
        monkeypatch.setattr(os, "environ", os.environ.copy())
        cli.lightning_main()
        return capsys.readouterr().out

    return run


def column(folder, key):
    with open(Path(folder) / "metrics.csv", encoding="utf-8") as file:
        return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row.get(key)}


@pytest.fixture
def pretrained(tmp_path):
    from tokenizers import ByteLevelBPETokenizer

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, vocab_size=300, special_tokens=["<s>"], show_progress=False)
    trained.save("tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json", bos_token="<s>", eos_token="<s>")
    tokenizer.save_pretrained("tiny")
    toys.tiny_llama(len(tokenizer), tie_word_embeddings=True).save_pretrained("tiny")
    Path("notes.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    return ["--model.model.name=tiny", "--data.sources", '{"my notes": "notes.jsonl"}', "--trainer.accelerator=cpu"]
