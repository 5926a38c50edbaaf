import gzip
import itertools
import json
import re

import pytest

from lit_chunkce.data import files, readers

TEXTS = ["héllo\nworld", "今天 🙂", "a\u2028b"]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
FORMS = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("}\n", "}\r\n").encode(),
    "blank lines": CLEAN.replace("}\n", "}\n\n  \n").encode(),
    "no last newline": CLEAN[:-1].encode(),
    "joined with marks": CLEAN.replace("{", "\ufeff{").encode(),
    "key case": CLEAN.replace('"text"', '"Text"').encode(),
    "extra keys": CLEAN.replace("{", '{"id": 1, "messages": null, ').encode(),
    "array": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "array in utf-16": json.dumps([{"text": text} for text in TEXTS]).encode("utf-16"),
    "indented records": "".join(json.dumps({"text": text}, indent=2) for text in TEXTS).encode(),
    "joined without a line feed": CLEAN.replace("}\n", "}").encode(),
    "nan and huge numbers": CLEAN.replace("{", '{"a": NaN, "b": 123456789012345678901234567890, ').encode(),
    "half a pair under another key": "".join(
        json.dumps({"title": "\\ud83d cut \ud83d", "text": text, "more": ["\ude00🙂"]}) + "\n" for text in TEXTS
    ).encode(),
    "ctrl-z": (CLEAN + "\x1a").encode(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


@pytest.mark.parametrize("block", [3, 2**16])
@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_give_the_clean_result(form, block, tmp_path, make, scored, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_CHARS", block)
    path = tmp_path / ("x.jsonl.gz" if form == "gzip" else "x.jsonl")
    path.write_bytes(FORMS[form])
    assert scored(make(path, "test").test_dataloader()) == TEXTS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "a",}', "not valid JSON .*where it reads '}'"),
        (b'[{"text": "a"},]', "not valid JSON"),
        (b'[{"text": "a"} {"text": "b"}]', "expecting a comma"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"body": "a"}', "the record has 'body'"),
        (b'{"text": null}', r"'text' \(null\)"),
        (b'{"text": 5}', "must be a string"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "a", "text": "b"}', "twice"),
        (b'{"Text": "a", "TEXT": "b"}', "could each be"),
        (b'{"text": "a", "prompt": "b", "completion": "c"}', "has both"),
        (b'{"messages": [{"role": "asistant", "content": "a"}]}', "asistant"),
        (b'{"text": "a\0"}', "NUL byte"),
        (b'{"messages": "a"}', "expected a list of messages"),
        (b'{"messages": [{"role": "user"}]}', "'content' of message 1 must be a string"),
        (b'{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "must be 0 or 1"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "expected a tool call"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}', "not valid JSON"),
        (b'{"messages": [{"role": "assistant", "content": "a"}], "tools": 1}', "tools must be a list"),
        (b'{"instruction": "a", "output": "b", "chat_template_kwargs": 1}', "must be a mapping"),
        (b'{"instruction": "a", "output": "b", "chat_template_kwargs": {"tokenize": true}}', "cannot set"),
        (b'{"instruction": "a", "output": "b", "history": ["a"]}', "pairs"),
        (b'{"input_ids": [1, 259]}', "259.*beyond the tokenizer's vocabulary"),
        (b'{"input_ids": [1, -1]}', "-1.*beyond"),
        (b'{"input_ids": [1.5]}', "list of integers"),
        (b'{"input_ids": [[1], [1, 2]]}', "list of integers"),
        (b'{"input_ids": [1, 2], "labels": [2]}', "1 entries"),
        (b'{"input_ids": [1, 2], "labels": [2, -100]}', "do not shift"),
        (b'{"input_ids": [1, 2], "shift_labels": [2, -100]}', "Give 'labels'"),
        (b'"a"', "expected a record"),
        (b"// a comment", "where it reads '// a comment'"),
    ],
)
def test_a_broken_record_names_file_line_and_cause(line, cause, tmp_path, make):
    (tmp_path / "x.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b'\n{"text": "fine"}\n')
    with pytest.raises(ValueError, match=rf"x\.jsonl, line 3: .*{cause}"):
        make(tmp_path / "x.jsonl")


@pytest.mark.parametrize(
    ("content", "cause"), [(FORMS["gzip"][:-9], "cut short"), (FORMS["array"][:-1], "closing bracket")]
)
def test_a_file_that_is_cut_short_is_refused(content, cause, tmp_path, make):
    (tmp_path / "x.json").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        make(tmp_path / "x.json")


def test_files_with_marks_that_were_joined_inside_a_line(tmp_path, make, scored):
    (tmp_path / "x.jsonl").write_bytes(b"".join(json.dumps({"text": text}).encode("utf-8-sig") for text in TEXTS))
    assert scored(make(tmp_path / "x.jsonl", "test").test_dataloader()) == TEXTS


@pytest.mark.parametrize("block", [1, 5, 2**16])
def test_escapes_are_read_as_json_reads_them(block, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_CHARS", block)
    parts = ["\\", "\ud83d", "\ude00", "🙂", "ud83d", '"', "é"]
    text = json.dumps([{"a": "".join(chosen)} for chosen in itertools.product(parts, repeat=3)])
    (tmp_path / "x.json").write_text(text)
    assert [record for _, record in readers.read_json(tmp_path / "x.json")] == json.loads(text)


def test_record_size_limit(tmp_path, make, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARS", 100_000)
    (tmp_path / "x.jsonl").write_text(json.dumps({"text": "a" * 300_000}))
    with pytest.raises(ValueError, match="line 1: the record is longer than 100,000"):
        make(tmp_path / "x.jsonl")


def test_folders_globs_and_lists(tmp_path, make, scored):
    folder = tmp_path / "set [1]"
    (folder / "deep").mkdir(parents=True)
    (folder / "a.txt").write_bytes("one\r\ntwo".encode("utf-16"))
    (folder / "deep" / "b.TXT").write_text("three\n")
    (folder / ".hidden.txt").write_text("no")
    for source in (folder, str(tmp_path / "set*"), [folder / "a.txt", str(folder / "deep")]):
        assert scored(make(source, "test").test_dataloader()) == ["one\ntwo\n", "three\n"]
    (folder / "c.pdf").write_text("no")
    with pytest.warns(UserWarning, match=r"left out 1 file.*c\.pdf"):
        make(folder)
    with pytest.raises(FileNotFoundError, match="missing"):
        make(tmp_path / "missing.txt")


def test_a_bad_byte_far_down_is_located_and_an_encoding_can_be_stated(tmp_path, make, scored):
    path = tmp_path / "x.txt"
    path.write_bytes(b"a line\r\n" * 5000 + "café".encode("cp1252"))
    with pytest.raises(ValueError, match=r"x\.txt, line 5001: not valid UTF-8.*encoding"):
        make(path)
    data = make({"main": {"path": path, "encoding": "cp1252"}}, "test", seq_len=2**16)
    assert scored(data.test_dataloader()) == ["a line\n" * 5000 + "café\n"]


def test_other_text_files_are_read_when_they_are_named(tmp_path, make, scored):
    folder = tmp_path / "repo"
    folder.mkdir()
    for name in ("a.md", "b.zig", "c.txt", "index.csv"):
        (folder / name).write_text(name)
    assert scored(make([folder / "a.md", f"{tmp_path}/**/*.zig"], "test").test_dataloader()) == ["a.md\n", "b.zig\n"]
    for source in (folder, f"{folder}/*"):
        with pytest.warns(UserWarning, match="left out 2 file"):
            assert scored(make(source, "test").test_dataloader()) == ["a.md\n", "c.txt\n"]
    with pytest.raises(ValueError, match="cannot tell the format"):
        make(folder / "b.zig")


@pytest.mark.parametrize(
    ("names", "read"),
    [
        ("a.md b.md README.md requirements.txt LICENSE 1.png 2.png 3.png 4.png", "README.md a.md b.md"),
        ("a.jsonl README.md dataset_info.json", "a.jsonl"),
        ("a.csv b.csv README.txt", "a.csv b.csv"),
        ("a.jsonl b.csv", "a.jsonl b.csv"),
        ("a.jsonl b.rst c.md d.txt", "a.jsonl b.rst c.md d.txt"),
        ("README.txt", "README.txt"),
        ("a.pdf b.pdf c.html notes.txt", "most files there are of other kinds"),
        ("a.py b.py requirements.txt", "found no data"),
    ],
)
@pytest.mark.filterwarnings("error:.*left out")
def test_a_folder_gives_its_data_or_is_refused(names, read, tmp_path, make, scored):
    (folder := tmp_path / "set").mkdir()
    forms = {".jsonl": '{{"text": "{}"}}', ".csv": "id,text\n1,{}"}
    for path in map(folder.joinpath, names.split()):
        path.write_text(forms.get(path.suffix, "{}").format(path.name))
    if "." in read:
        assert [text.strip() for text in scored(make(folder, "test").test_dataloader())] == read.split()
    else:
        with pytest.raises((ValueError, FileNotFoundError), match=read):
            make(folder)


def test_links_give_each_document_once(tmp_path, make, scored):
    folder = tmp_path / "set"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub" / "a.txt").write_text("one")
    (folder / "latest").symlink_to("sub")
    (folder / "b.txt").symlink_to("sub/a.txt")
    (folder / "sub" / "up").symlink_to("..")
    for source in (folder, f"{folder}/*/*.txt", [folder, folder / "latest"]):
        assert scored(make(source, "test").test_dataloader()) == ["one\n"]


def test_field_names_by_source_and_generators(make, scored):
    sources = {"../a": ({"body": text, "text": "no"} for text in TEXTS), "b": [{"q": "1+1=", "a": "2"}]}
    data = make(sources, "test", fields={"text": "body", "b": {"prompt": "q", "completion": "a"}})
    assert scored(data.test_dataloader()) == [*TEXTS, "2"]
    assert [path.name[:3] for path in data.cache_dir.iterdir()] == ["v3-", "v3-"]


def test_an_empty_file_among_others_is_reported(tmp_path, make):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}')
    (tmp_path / "b.jsonl").touch()
    with pytest.warns(UserWarning, match="left out 1 of 2 .*empty file"):
        make(str(tmp_path / "*.jsonl"))


def test_records_with_nothing_to_score_are_reported(make):
    with pytest.warns(UserWarning, match="left out 2 of 3 records"):
        make([{"text": ""}, {"text": "a"}, {"messages": [{"role": "user", "content": "a"}]}])
    with pytest.raises(ValueError, match="nothing to score"):
        make([{"prompt": "a", "completion": ""}])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Привет, мир\n", "今天 is a day\n"])
def test_unmarked_utf_16_beyond_latin_1_asks_for_its_encoding(text, encoding, tmp_path, make, scored):
    path = tmp_path / "x.txt"
    path.write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match=r"x\.txt, line 1: .*state its encoding.*utf-16") as refusal:
        make(path)
    hint = re.search(r"\{.*\}", str(refusal.value))[0]
    sources = json.loads(hint.replace("...", json.dumps(str(path))).replace("cp1252", encoding))
    assert scored(make(sources, "test").test_dataloader()) == [text]
