"""One record that the model cannot predict, among many that it can."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from torch import nn
from torch.utils.data import DataLoader

import lit_chunkce as lc
from tests.toys import trainer

BAD = "\x1b[2J{0}\nzq" * 3


class Counting(nn.Module):
    """Expects the tokens 1 and 2, and learns nothing."""

    def __init__(self, vocab=160):
        super().__init__()
        self.embedding, self.lm_head = nn.Embedding(vocab, 4), nn.Linear(4, vocab)
        nn.init.zeros_(self.lm_head.weight)
        self.lm_head.bias.data = 10.0 * torch.isin(torch.arange(vocab), torch.tensor([1, 2]))

    def forward(self, ids):
        return self.lm_head(self.embedding(ids))


def spikes(data, model=None, **options):
    """The file's spikes, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(**options).fit(lc.ChunkedLMModule(model or Counting(), learning_rate=0), data)
    path = Path("loss_spikes.jsonl")
    found = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    path.unlink(missing_ok=True)
    return found, [str(warning.message) for warning in caught if "spiked" in str(warning.message)]


def text_data(sources, **options):
    letters = ["<unk>", "a", "b", *(chr(code) for code in range(128) if chr(code) not in "ab")]
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.decoder = decoders.Fuse()
    settings = {"add_bos": False, "add_eos": False, "val_fraction": 0, "cache_dir": "cache", "seq_len": 64}
    return lc.TextDataModule(sources, tokenizer=tokenizer, **settings | options)


def good(count):
    return [{"text": "".join(np.random.default_rng(n).choice(["a", "b"], 20 + n % 9))} for n in range(count)]


def write(path, records):
    Path(path).write_text("\n".join("" if record is None else json.dumps(record) for record in records))


@pytest.mark.parametrize("options", [{}, {"packing": False, "batch_size": 2, "num_workers": 1}], ids=str)
def test_a_spike_between_logged_steps_names_the_file_and_the_line(options):
    write("one.jsonl", good(40))
    write("two.jsonl", [{"text": ""}, None, *good(80)[40:], {"text": BAD}, *good(5)])
    data = text_data({"records": good(10), "web": ["one.jsonl", "two.jsonl"]}, **options)
    found, messages = spikes(data, max_epochs=2, accumulate_grad_batches=2)
    assert found[-1]["records"][0]["epoch"] == 1
    for spike in found:
        record = spike["records"][0]
        assert (record["source"], Path(record["file"]).name, record["line"]) == ("web", "two.jsonl", 43)
        assert record["text"] == BAD[:24]
    assert "two.jsonl', line 43" in messages[-1]
    assert BAD[1:6] not in messages[-1]


def test_records_text_files_and_shards_are_named_from_a_cache_too():
    Path("bad.txt").write_text(BAD)
    np.save("shard.npy", np.arange(30, 60, dtype=np.uint16))
    cases = [([*good(3), {"text": BAD}], {"record": 4}), ("bad.txt", {"file": "bad.txt"})]
    for source, expected in [*cases, cases[0], ("shard.npy", {"file": "shard.npy", "document": 1})]:
        found, _ = spikes(text_data({"good": good(30), "odd": source}), max_epochs=2)
        assert found[-1]["records"][0].items() >= ({"source": "odd"} | expected).items()


def rows(bad=37):
    ids = torch.randint(1, 3, (60, 12))
    ids[bad] = torch.arange(20, 32)
    return DataLoader([{"input_ids": row} for row in ids], batch_size=3, sampler=range(59, -1, -1))


def test_another_loader_gives_the_index_and_the_place():
    (spike,), (message,) = spikes(rows())
    expected = {"index": 37, "batch": 7, "batch_row": 1, "first_tokens": list(range(20, 32))}
    assert spike["step"] == 7
    assert spike["records"][0].items() >= expected.items()
    assert "index 37" in message


def test_noise_is_no_spike_and_the_reports_can_be_turned_off():
    noise = DataLoader([{"input_ids": row} for row in torch.randint(1, 4, (200, 16))])
    assert spikes(noise) == spikes(rows(), callbacks=[lc.LossSpikeReporter(None)]) == ([], [])


def test_a_nan_is_reported_before_it_stops_the_run():
    model = Counting()
    model.embedding.register_forward_hook(lambda _, args, out: out.masked_fill(args[0][..., None] == 25, torch.nan))
    with pytest.raises(FloatingPointError):
        spikes(rows(), model)
    (spike,) = map(json.loads, Path("loss_spikes.jsonl").read_text().splitlines())
    assert (spike["loss"], spike["records"][0]["index"]) == ("nan", 37)
