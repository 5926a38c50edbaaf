import json
import sys
import warnings

import pytest
from jsonargparse import ArgumentParser

from lit_chunkce.data import PythonTextDataModule, TextDataModule, python_text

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
        ({"fields": {"b": {"text": "body"}}}, "not one of the sources"),
        ({"sources": {"a": ""}}, "empty string"),
        ({"sources": {"a": {"train": RECORDS}}}, "pick one"),
        ({"sources": {"a": {"path": "x", "type": "csv"}}}, "the option 'type'"),
        ({"sources": {"a": {"path": "x", "quoting": "no"}}}, "must be a bool"),
        ({"sources": {"a": {"path": "x", "dtype": "float16"}}}, "dtype must be"),
        ({"sources": {"a": {"path": "x", "delimiter": "::"}}}, "one character"),
        ({"sources": {"a": {"path": "x", "encoding": "klingon"}}}, "unknown encoding"),
        ({"chat_template_kwargs": {"add_generation_prompt": True}}, "cannot set"),
        ({"ignore_keys": "label"}, "must be a list"),
        ({"sources": {"a": {"path": RECORDS, "split": "train"}}}, "this is records"),
        ({"tokenizer": 5}, "tokenizer must be"),
        ({}, "needs `tokenizer`"),
        ({"tokenizer": "missing.json"}, r"missing\.json"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        TextDataModule(**{"sources": {"a": RECORDS}, **options}).prepare_data()


def test_options_and_formats_survive_a_saved_config():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(TextDataModule, "data")
    given = {
        "sources": {"a": {"path": "x.bin", "dtype": "uint16"}, "b": {"path": ["y.csv"], "quoting": False}},
        "fields": {"prompt": "{question}", "b": {"prompt": "Q: {a}\n{b}"}},
        "chat_template": "{{ messages }}",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    config = parser.parse_args([f"--data.{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in given.items()])
    saved = parser.parse_string(parser.dump(config)).data.as_dict()
    assert {key: saved[key] for key in given} == given


def test_mistakes_with_a_tokenizer_at_hand(make):
    with pytest.raises(ValueError, match="needs a transformers tokenizer"):
        make(RECORDS, chat_template="{{ messages }}")
    with pytest.raises(ValueError, match="'<stop>' is not in the tokenizer's vocabulary"):
        make(RECORDS, eos_token="<stop>")
    with pytest.raises(RuntimeError, match=r'Call setup\("fit"\)'):
        make(RECORDS, "test").train_dataloader()
    with pytest.raises(ValueError, match="Training needs `sources`"):
        make({}, val_sources={"a": RECORDS})

    def failing():
        yield {"text": "a"}
        raise OSError("gone")

    data = TextDataModule({"a": failing()}, tokenizer=make(RECORDS).tokenizer)
    with pytest.raises(OSError, match="gone"):
        data.prepare_data()
    with pytest.raises(ValueError, match="failed part-way"):
        data.prepare_data()


def test_the_end_token_can_be_chosen(make, scored, hf_tokenizer, byte_tokenizer):
    for tokenizer in (byte_tokenizer, hf_tokenizer):
        data = make(RECORDS[:1], tokenizer=tokenizer, eos_token="<|im_end|>")
        assert scored(data.train_dataloader()) == ["one<|im_end|>"]
        assert data.stop_token_ids == [byte_tokenizer.token_to_id("<|im_end|>")]
    assert data.tokenizer.eos_token == "<|im_end|>"


def test_the_fingerprint_follows_the_rows_and_not_their_files(tmp_path, make):
    def fingerprint(source, **options):
        return make(source, **options).rows("train").fingerprint

    (tmp_path / "x.csv").write_text("text\none\ntwo\n")
    assert fingerprint(RECORDS) == fingerprint(tmp_path / "x.csv", cache_dir=tmp_path / "elsewhere")
    others = [[{"text": "one"}, {"text": "tw0"}], [{"text": "one"}, {"prompt": "t", "completion": "wo"}]]
    assert len({*map(fingerprint, [RECORDS, *others]), fingerprint(RECORDS, seq_len=5)}) == 4


def test_a_python_without_its_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(python_text.sysconfig, "get_path", lambda _: tmp_path)
    with pytest.raises(FileNotFoundError, match="no source files"):
        PythonTextDataModule()


def test_missing_extra_says_what_to_install(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        make(RECORDS, tokenizer="some/model")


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
    data = make({"a": [{"text": "t"}]}, val_sources={"a": RECORDS, "b": [{"text": "x"}]}, packing=False, add_eos=False)
    assert scored(data.val_dataloader()) == ["one", "x", "two"]
    data.distributed_sampler_kwargs = {"num_replicas": 2, "rank": 1}
    assert scored(data.val_dataloader()) == ["x", ""]
