import os
import signal
import sys
import warnings

import pytest
from jsonargparse import ArgumentParser

from lit_chunkce.data import PythonTextDataModule, TextDataModule, cache, python_text

RECORDS = [{"text": "one"}, {"text": "two"}]


def test_arguments_come_from_the_command_line(tmp_path, byte_tokenizer, scored, monkeypatch):
    monkeypatch.chdir(tmp_path)
    byte_tokenizer.save("tokenizer.json")
    (tmp_path / "x.jsonl").write_text('{"body": "one"}')
    (tmp_path / "y.txt").write_text("two")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(TextDataModule, "data")
    arguments = ['--data.sources={"a": "x.jsonl", "b": ["y.txt"]}', '--data.fields={"a": {"text": "body"}}']
    config = parser.parse_args([*arguments, "--data.tokenizer=tokenizer.json"])
    data = TextDataModule(**parser.parse_string(parser.dump(config)).data.as_dict())
    data.setup("test")
    assert scored(data.test_dataloader()) == ["one", "two\n"]
    assert (data.types, data.vocab_size, data.token_bytes.tolist()) == (["a", "b"], 259, [1] * 256 + [0] * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": None}, "no data"),
        ({"sources": "x.txt"}, "must map names"),
        ({"seq_len": 0}, "seq_len"),
        ({"weights": {"b": 1}}, "weights must name"),
        ({"weights": {"a": 0}}, "not all 0"),
        ({"fields": {"txt": "body"}}, "'txt'"),
        ({"val_fraction": 1}, "val_fraction"),
        ({"test_stride": 5000}, "test_stride"),
        ({}, "needs `tokenizer`"),
        ({"tokenizer": "missing.json"}, r"missing\.json"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        TextDataModule(**{"sources": {"a": RECORDS}, **options}).prepare_data()


def test_missing_extra_says_what_to_install(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"pip install 'lit-chunkce\[hf\]'"):
        make(RECORDS, tokenizer="some/model")


def test_cache_follows_content_tokenizer_and_settings(tmp_path, make, scored, byte_tokenizer):
    def entries(data):
        return len(list(data.cache_dir.iterdir()))

    path = tmp_path / "x.txt"
    path.write_text("one")
    assert entries(make(path)) == entries(make(path, seq_len=9, packing=False, seed=1)) == 1
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scored(make(path, "test").test_dataloader()) == ["two\n"]
    assert entries(make(path, add_eos=False)) == 3
    byte_tokenizer.add_tokens(["tw"])
    assert entries(make(path)) == 4


def test_a_damaged_cache_is_rebuilt(make, scored):
    next(make(RECORDS).cache_dir.glob("*/tokens.bin")).write_bytes(b"\0" * 4)
    assert scored(make(RECORDS, "test").test_dataloader()) == ["one", "two"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_build_killed_half_way_is_not_used(tmp_path, make, scored):
    child = os.fork()
    if child == 0:
        cache.os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        try:
            make(RECORDS)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert [path.name[:10] for path in (tmp_path / "cache").iterdir()] == [".building-"]
    assert scored(make(RECORDS, "test").test_dataloader()) == ["one", "two"]


def test_python_text_needs_no_transformers_and_holds_out_both_types(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    code = python_text._read_code()[::6]  # a sixth is as good a test, and quicker
    monkeypatch.setattr(python_text, "_read_code", lambda: code)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = PythonTextDataModule(vocab_size=8192)
        data.prepare_data()
        data.setup("fit")
        train, val = list(data.train_dataloader()), list(data.val_dataloader())
    assert (data.types, data.vocab_size) == (["prose", "code"], 8192)
    assert {int(batch["type_ids"]) for batch in train[:6]} == {int(batch["type_ids"]) for batch in val} == {0, 1}
    assert 3 <= len(val) <= 6
    assert train[0]["input_ids"].shape == (1, 8192)


def test_python_prose_repeats_no_paragraph():
    paragraphs = [p for text in python_text._read_prose() for p in text.split("\n\n") if len(p.split()) > 20]
    assert len(paragraphs) == len(set(paragraphs)) > 500


def test_ranks_can_be_set_by_hand_and_validation_types_take_turns(make, scored):
    data = make({"a": RECORDS}, val_sources={"a": RECORDS, "b": [{"text": "x"}]}, packing=False, add_eos=False)
    assert scored(data.val_dataloader()) == ["one", "x", "two"]
    data.distributed_sampler_kwargs = {"num_replicas": 2, "rank": 1}
    assert scored(data.val_dataloader()) == ["x", ""]
