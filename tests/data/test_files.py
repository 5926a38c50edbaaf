import gzip
import json

import pytest

from lit_chunkce.data import files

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
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


@pytest.mark.parametrize("block", [3, 2**16])
@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_give_the_clean_result(form, block, tmp_path, make, scored, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_CHARS", block)
    path = tmp_path / ("x.jsonl.gz" if form == "gzip" else "x.jsonl")
    path.write_bytes(FORMS[form])
    assert scored(make(path, "test").test_dataloader()) == TEXTS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"body": "a"}', "the record has 'body'"),
        (b'{"text": null}', r"'text' \(null\)"),
        (b'{"text": 5}', "must be a string"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "a", "text": "b"}', "twice"),
        (b'{"Text": "a", "TEXT": "b"}', "could each be"),
        (b'{"text": "a", "prompt": "b", "completion": "c"}', "has both"),
        (b'{"messages": [{"role": "asistant", "content": "a"}]}', "asistant"),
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


def test_record_size_limit(tmp_path, make, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_CHARS", 100_000)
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


def test_field_names_by_source_and_generators(make, scored):
    sources = {"../a": ({"body": text, "text": "no"} for text in TEXTS), "b": [{"q": "1+1=", "a": "2"}]}
    data = make(sources, "test", fields={"text": "body", "b": {"prompt": "q", "completion": "a"}})
    assert scored(data.test_dataloader()) == [*TEXTS, "2"]
    assert [path.name[:3] for path in data.cache_dir.iterdir()] == ["v1-", "v1-"]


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
