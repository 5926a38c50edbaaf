"""Each kind of record and file gives the rows of its plain equivalent."""

import csv
import json
import sys

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from lit_chunkce.data import shards

END = "<|endoftext|>"
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
CALLS = [{"name": "tide", "arguments": {"port": "A"}}, {"name": "wind", "arguments": {"days": 2}}]
TOOLS = [{"name": "tide", "description": "Tides."}]
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Sail?"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in CALLS]},
        {"role": "tool", "content": "fine"},
        {"role": "assistant", "content": "Yes."},
    ],
    "tools": TOOLS,
}
CELLS = ["NA", "007", "1.50", 'a, "b"; c\nd', " é ", "null"]

pytestmark = pytest.mark.filterwarnings("error:Source")


@pytest.fixture
def rows(make, hf_tokenizer):
    def rows(source, **options):
        data = make({"main": source}, "test", tokenizer=hf_tokenizer, chat_template=TEMPLATE, seq_len=512, **options)
        return [{name: value.tolist() for name, value in batch.items()} for batch in data.test_dataloader()]

    return rows


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.mark.parametrize("calls", [[CALLS], CALLS], ids=["one message", "two"])
def test_sharegpt_with_its_tool_roles(calls, rows):
    turns = [("human", "Sail?"), *(("function_call", json.dumps(call)) for call in calls)]
    turns += [("observation", "fine"), ("gpt", "Yes.")]
    conversation = [{"from": role, "value": text} for role, text in turns]
    record = {"conversations": conversation, "system": "Be brief.", "tools": json.dumps(TOOLS)}
    assert rows([record]) == rows([CHAT])
    assert rows([record], fields={"messages": "conversations", "role": "from", "content": "value"}) == rows([CHAT])


def test_openais_older_function_calls(rows):
    ask, answer = CHAT["messages"][1], CHAT["messages"][4]
    old = {"role": "assistant", "content": None, "function_call": {"name": "tide", "arguments": '{"port": "A"}'}}
    new = {"role": "assistant", "tool_calls": [CALLS[0]]}
    assert rows([{"messages": [ask, old, {"role": "function", "name": "tide", "content": "fine"}, answer]}]) == rows(
        [{"messages": [ask, new, {"role": "tool", "content": "fine"}, answer]}]
    )


@pytest.mark.parametrize(("given", "question"), [("2, 3", "Add.\n\n2, 3"), ("", "Add."), (None, "Add.")])
def test_alpaca_reads_the_instruction_and_the_input(given, question, rows):
    record = {"instruction": "Add.", "input": given, "output": "5", "history": [["Hi", "Ho"]]}
    turns = zip(["user", "assistant"] * 2, ["Hi", "Ho", question, "5"], strict=True)
    assert rows([record]) == rows([{"messages": [{"role": role, "content": text} for role, text in turns]}])


def test_a_record_of_two_kinds_is_reported(rows):
    with pytest.warns(UserWarning, match="has 'instruction' beside 'text'"):
        assert rows([{"instruction": "Add.", "output": "5", "text": "a"}]) == rows([{"text": "a"}])


PAIR = {"prompt": "2 + 2 =", "completion": " 4"}
PLAIN = {"messages": CHAT["messages"][1::3]}
IDS = {"input_ids": [5, 6, 7, 8]}


def with_answer(**more):
    return {"messages": [PLAIN["messages"][0], PLAIN["messages"][1] | more]}


@pytest.mark.parametrize(
    ("record", "key"),
    [
        (PAIR | {"label": False}, "label"),
        (PLAIN | {"Label": "False"}, "label"),
        (PLAIN | {"label": 0}, "label"),
        (PLAIN | {"kto_tag": 0}, "kto_tag"),
        (PLAIN | {"rejected": PLAIN["messages"]}, "rejected"),
        (PAIR | {"rejected_response": "5"}, "rejected_response"),
        (PLAIN | {"images": ["a.png"]}, "images"),
        (PAIR | {"audio_path": "a.wav"}, "audio_path"),
        (PAIR | {"tools": TOOLS}, "tools"),
        ({"instruction": "Who?", "context": "Bond is 007.", "output": "Bond."}, "context"),
        (PLAIN | {"history": [["a", "b"]]}, "history"),
        ({"messages": PLAIN["messages"] + PLAIN["messages"][:1], "response": "No."}, "response"),
        (CHAT | {"system": "Other."}, "system"),
        (PLAIN | {"weight": 0.5}, "weight"),
        (PLAIN | {"loss_mask": [0, 0]}, "loss_mask"),
        ({"text": "ab", "token_weights": [1, 0]}, "token_weights"),
        (IDS | {"token_weights": [1, 1, 0.5, 2]}, "token_weights"),
        (IDS | {"label_mask": [1, 1, 0, 0]}, "label_mask"),
        (IDS | {"position_ids": [0, 1, 90, 91]}, "position_ids"),
        (IDS | {"token_type_ids": [0, 0, 1, 1]}, "token_type_ids"),
        (IDS | {"answer_mask": [0, 0, 1, 1]}, "answer_mask"),
        (IDS | {"label_ids": [-100, -100, 7, 8]}, "label_ids"),
        (IDS | {"prompt_length": 2}, "prompt_length"),
        (IDS | {"seq_boundaries": [0, 2, 4]}, "seq_boundaries"),
        (PAIR | {"context": "In base three."}, "context"),
        (PAIR | {"label": "undesirable"}, "label"),
        (PAIR | {"image_1": "a.png"}, "image_1"),
        (PAIR | {"train_on_inputs": True}, "train_on_inputs"),
        (PLAIN | {"reasoning": "Let me see."}, "reasoning"),
        ({"text": "Why?", "response": "Because."}, "response"),
        (with_answer(compute_loss=False), "compute_loss"),
        (with_answer(loss_scale=2), "loss_scale"),
        (with_answer(train_detail=[{"begin_offset": 1}]), "train_detail"),
        (with_answer(images=["a.png"]), "images"),
        (with_answer(content=[{"type": "text", "text": "Yes.", "weight": 0}]), "weight"),
        ({"messages": [PLAIN["messages"][0] | {"train": True}, PLAIN["messages"][1]]}, "train"),
    ],
)
def test_a_key_that_changes_the_meaning_is_refused_until_it_is_ignored(record, key, rows):
    with pytest.raises(ValueError, match=rf"record 1: .* has '{key}': .*ignore_keys"):
        rows([record])
    assert rows([record], ignore_keys=[key])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "'chosen': it is a preference pair"),
        ({"text": "abcd", **IDS, "labels": [-100, -100, 7, 8]}, "'labels': it says which tokens are scored"),
        (with_answer(content=[{"type": "image", "text": ""}]), "a part of the type 'image'"),
        (with_answer(content=[{"type": "thinking", "text": "so"}]), "a part of the type 'thinking'"),
        (IDS | {"seq_lengths": [1, 2]}, "covers 3 tokens"),
        (IDS | {"seq_lengths": [1, 3], "position_ids": [0, 1, 0, 1]}, "disagree"),
        (IDS | {"targets": [6, 7, 8, 9]}, "Give 'labels'"),
    ],
)
def test_records_that_cannot_be_read_as_they_are_meant(record, cause, rows):
    with pytest.raises(ValueError, match=cause):
        rows([record])


@pytest.mark.parametrize("record", [{"text": "a"}, PAIR, PLAIN, IDS])
def test_metadata_changes_nothing(record, rows):
    more = {"id": 7, "source": "web", "score": 0.2, "split": "train", "weight": 1, "images": [], "rejected": None}
    labels = [0, 1, 2, "maths", True]
    assert rows([record | more | {"label": label} for label in labels]) == rows([record] * len(labels))


def test_a_key_that_repeats_the_record_changes_nothing(rows):
    assert rows([PAIR | {"input": "2 +\n2", "reasoning": "off"}]) == rows([PAIR])
    assert rows([{"text": "a b", "response": "b", "prompt": "Write a page."}]) == rows([{"text": "a b"}])
    labelled = IDS | {"labels": [-100, -100, 7, 8]}
    assert rows([labelled | {"prompt_length": 2, "special_tokens_mask": [0] * 4}]) == rows([labelled])


def test_fields_give_keys_their_meaning(rows):
    pair = {"prompt": PAIR["prompt"], "chosen": PAIR["completion"], "rejected": " 5"}
    assert rows([pair], fields={"completion": "chosen"}) == rows([PAIR])
    assert rows([{"text": "a", "label": False, "image": "a.png"}]) == rows([{"text": "a"}])
    with pytest.raises(ValueError, match="'input': the prompt leaves it out"):
        rows(
            [{"instruction": "a", "input": "b", "output": "c"}],
            fields={"prompt": "instruction", "completion": "output"},
        )


@pytest.mark.parametrize("key", ["system", "system_prompt"])
def test_a_system_prompt_is_read_once(key, rows):
    whole = PAIR | {"prompt": "Be brief.\n\n" + PAIR["prompt"]}
    assert rows([PAIR | {key: "Be brief."}]) == rows([whole]) == rows([whole | {key: "Be brief."}])
    assert rows([PAIR | {key: "Be brief."}], fields={"prompt": f"{{{key}}}\n\n{{prompt}}"}) == rows([whole])
    assert rows([{**CHAT, "messages": CHAT["messages"][1:], key: "Be brief."}]) == rows([CHAT])


@pytest.mark.parametrize(
    "more",
    [
        {"seq_lengths": [3, 5]},
        {"position_ids": [0, 1, 2, 0, 1, 2, 3, 4]},
        {"position_ids": [2, 3, 4, 2, 3, 4, 5, 6], "seq_lengths": [3, 5], "attention_mask": [1] * 8},
        {"attention_mask": [1, 1, 1, 2, 2, 2, 2, 2]},
        {"cu_seqlens": [0, 3, 8]},
        {"segment_ids": [0, 0, 0, 1, 1, 1, 1, 1], "sequence_id": 9},
    ],
    ids=str,
)
def test_a_packed_record_is_its_documents(more, rows):
    assert rows([{"input_ids": list(range(1, 9)), **more}]) == rows(
        [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6, 7, 8]}]
    )


@pytest.mark.parametrize(
    ("bos", "added", "add_bos", "expected"),
    [
        ("<|im_start|>", "", None, ""),
        ("<|im_start|>", "", True, "<|im_start|>"),
        ("<|im_start|>", "<|im_start|>", None, "<|im_start|>"),
        ("<|im_start|>", "<|im_start|>", False, ""),
        (None, "<|im_end|> <|im_start|>", None, "<|im_end|><|im_start|>"),
        (None, "", None, END),
        (END, "", None, END),
    ],
)
def test_the_start_token_follows_the_tokenizers_own_rule(bos, added, add_bos, expected, make, hf_tokenizer):
    hf_tokenizer.bos_token = bos
    special = [(token, hf_tokenizer.convert_tokens_to_ids(token)) for token in [*added.split(), END]]
    hf_tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{added} $A {END}".strip(), special_tokens=special
    )
    (batch,) = make([{"text": "ab"}], tokenizer=hf_tokenizer, add_bos=add_bos, packing=False).train_dataloader()
    assert hf_tokenizer.decode(batch["input_ids"][0]) == expected + "ab"
    assert int((batch["shift_labels"] != -100).sum()) == 2 + bool(expected)


def test_a_prompt_may_be_a_format(rows):
    fields = {"prompt": "{{{Topic}}} {n}{note}: {q.text}", "completion": "a"}
    record = {"topic": "{n}", "n": 0, "note": None, "q.text": "why", "a": " so"}
    assert rows([record], fields=fields) == rows([{"prompt": "{{n}} 0: why", "completion": " so"}])
    with pytest.raises(ValueError, match=r"record 1: the format of prompt names 'n'"):
        rows([{"topic": "t", "a": "so"}], fields=fields)


@pytest.mark.parametrize(
    ("more", "labels"),
    [
        ({}, [6, 7, 8]),
        ({"labels": [-100, -100, 7.0, 8.0]}, [-100, 7, 8]),
        ({"completion_mask": [0, 0, 0, 1]}, [-100, -100, 8]),
        ({"token_weights": [1.0, 0.0, 1.0, 1.0]}, [-100, 7, 8]),
        ({"attention_mask": [1, 1, 1, 0], "labels": [5, 6, 7, 0]}, [6, 7]),
    ],
)
def test_tokenized_records_are_taken_as_they_are(more, labels, make):
    (batch,) = make([{"input_ids": [5, 6, 7, 8], **more}], packing=False).train_dataloader()
    assert batch["shift_labels"].tolist() == [labels]
    assert batch["input_ids"].tolist() == [[5, 6, 7][: len(labels)]]


def test_tokens_are_evaluated_like_their_text(rows, hf_tokenizer):
    text = "é a\nb 今天" * 80
    assert rows([{"input_ids": hf_tokenizer.encode(END + text)}]) == rows([{"text": text}])


@pytest.mark.parametrize("form", ["npy", "big-endian npy", "uint16", "int32", "llm.c"])
@pytest.mark.parametrize("block", [4, 2**18])
def test_token_shards_give_the_rows_of_their_text(form, block, tmp_path, make, byte_tokenizer, monkeypatch):
    monkeypatch.setattr(shards, "_BLOCK_TOKENS", block)
    texts = [["one", "a longer second one", "é"], ["four", "five five"]]
    folder, dtype = tmp_path / "shards", "int32" if form == "int32" else "uint16"
    folder.mkdir()
    for number, part in enumerate(texts):
        ids = np.array(byte_tokenizer.encode(END + END.join(part) + END).ids, ">u2" if "big" in form else dtype)
        if "npy" in form:
            np.save(folder / f"{number}.npy", ids)
        else:
            header = np.array([20240520, *[0] * 255], "<i4").tobytes() if form == "llm.c" else b""
            (folder / f"{number}.bin").write_bytes(header + ids.tobytes())
    data = make({"main": {"path": folder, "dtype": dtype}}, seq_len=8)
    assert [path.name for path in data.cache_dir.glob("*/*.bin")] == ["documents.bin"]  # no copy is made
    plain = make([{"text": text} for part in texts for text in part], seq_len=8)
    for ours, theirs in zip(data.train_dataloader(), plain.train_dataloader(), strict=True):
        assert {k: v.tolist() for k, v in ours.items()} == {k: v.tolist() for k, v in theirs.items()}
    assert data.stop_token_ids == plain.stop_token_ids


def test_rows_of_an_array_and_start_tokens_begin_documents(tmp_path, make, scored, hf_tokenizer):
    hf_tokenizer.bos_token = "<|im_start|>"
    np.save(tmp_path / "x.npy", np.array([hf_tokenizer.encode(f"{a}b{END}<|im_start|>cd") for a in "xy"]))
    data = make(tmp_path / "x.npy", "test", tokenizer=hf_tokenizer)
    assert scored(data.test_dataloader()) == [f"b{END}", "cd"] * 2
    assert [int(batch["num_bytes"]) for batch in data.test_dataloader()] == [1, 2] * 2


@pytest.mark.parametrize(
    ("name", "content", "dtype", "cause"),
    [
        ("x.bin", np.array([1, 2], "<u2"), None, "State its dtype"),
        ("x.bin", np.array([1, 2, 300], "<u2"), "uint16", "token 2: the id 300 is beyond"),
        ("x.bin", np.array([1, 2, 3], "<u2"), "uint32", "no whole number"),
        ("x.bin", np.arange(100, dtype="<u4"), "uint16", "must be wider"),
        ("x.bin.gz", np.array([1, 2], "<u2"), "uint16", "cannot be compressed"),
        ("x.npy", np.array([1, -100]), None, "the id -100"),
        ("x.npy", np.array([1.0, 2.0]), None, "expected integers"),
        ("x.npy", np.array([[1], [1, 2]], dtype=object), None, "cannot be read"),
    ],
)
def test_bad_shards(name, content, dtype, cause, tmp_path, make):
    np.save(tmp_path / name, content) if name.endswith("npy") else content.tofile(tmp_path / name)
    with pytest.raises(ValueError, match=rf"{name}.*{cause}"):
        make({"main": {"path": tmp_path / name, **({"dtype": dtype} if dtype else {})}})


def test_shards_do_not_mix_with_text(tmp_path, make):
    np.save(tmp_path / "x.npy", np.array([1, 2]))
    (tmp_path / "x.txt").write_text("a")
    with pytest.raises(ValueError, match="source of their own"):
        make([tmp_path / "x.npy", tmp_path / "x.txt"])


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding", "above"),
    [
        ("x.csv", ",", "utf-8", ""),
        ("x.csv", ";", "utf-8-sig", "sep=;\n\n"),
        ("x.csv", "\t", "utf-16", ""),
        ("x.tsv", "\t", "utf-8", ""),
    ],
)
def test_a_cell_stays_the_text_that_was_typed(name, delimiter, encoding, above, tmp_path, rows):
    with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
        file.write(above)
        table = [["", "Prompt ", "completion"], *([7, "q", cell] for cell in CELLS), [], ["", "", ""]]
        csv.writer(file, delimiter=delimiter).writerows(table)
    assert rows(tmp_path / name) == rows([{"prompt": "q", "completion": cell} for cell in CELLS])


def test_tables_with_titles_long_cells_json_cells_and_no_quoting(tmp_path, rows):
    path, limit = tmp_path / "x.csv", csv.field_size_limit()
    path.write_text("Export of May,\nid,text\n1,a\nid,text\n2,b\n")
    with pytest.warns(UserWarning, match="above a table's header"), pytest.warns(UserWarning, match="repeats"):
        assert rows(path) == rows([{"text": "a"}, {"text": "b"}])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[*CHAT, "unused"], [*map(json.dumps, CHAT.values()), "x" * (limit + 1)]])
    assert rows(path) == rows([CHAT])
    assert csv.field_size_limit() == limit
    path.write_text('text\nwell,\none, two\n"three, four"\n')
    assert rows(path) == rows([{"text": text} for text in ("well,", "one, two", "three, four")])
    path.write_text('id, text\n1, "a, b"\n')
    assert rows(path) == rows([{"text": "a, b"}])
    path.write_text('text\n"Hi," she said\n')
    assert rows({"path": path, "delimiter": "\t", "quoting": False}) == rows([{"text": '"Hi," she said'}])


@pytest.mark.parametrize(
    ("row", "cause"),
    [("a,b,c", "3 cell"), ("a", "1 cell"), ('a,"b', "unexpected end"), ('"a" b,c', "expected after")],
)
def test_a_broken_row_names_its_line(row, cause, tmp_path, make):
    (tmp_path / "x.csv").write_text(f'prompt,completion\n"two\nlines",b\n{row}\nc,d\n')
    with pytest.raises(ValueError, match=rf"x\.csv, line 4: .*{cause}"):
        make(tmp_path / "x.csv")


def test_a_fenced_table_is_refused(tmp_path, make):
    (tmp_path / "x.csv").write_text("```csv\ntext\na\n```\n")
    with pytest.raises(ValueError, match=r"x\.csv, line 1: .*Markdown fence"):
        make(tmp_path / "x.csv")


def test_a_table_with_other_columns_names_them(tmp_path, make):
    (tmp_path / "x.csv").write_text("q;a\n1,5;2\n")
    with pytest.raises(ValueError, match=r"x\.csv, line 2: .*has 'q', 'a'"):
        make(tmp_path / "x.csv")


@pytest.mark.parametrize("form", ["x.parquet", "x.arrow", "feather.arrow", "saved", "object", "json feature"])
def test_arrow_gives_back_what_was_written(form, tmp_path, rows, datasets):
    import pyarrow.feather

    records, path = [CHAT, {"messages": CHAT["messages"][1::3], "tools": None}], tmp_path / form
    data_set = datasets.Dataset(pyarrow.Table.from_pylist(records))  # this fills each struct with nulls
    data_set.save_to_disk(tmp_path / "saved")
    if form == "json feature":
        features = datasets.Features({name: datasets.List(datasets.Json()) for name in CHAT})
        data_set, path = datasets.Dataset.from_list(records, features), tmp_path / "x.parquet"
    if path.suffix == ".parquet":
        data_set.to_parquet(path)
    elif form == "x.arrow":
        next(tmp_path.glob("saved/*.arrow")).rename(path)
    elif form == "feather.arrow":
        pyarrow.feather.write_feather(data_set.data.table, path)
    assert rows(data_set if form == "object" else path) == rows(records)


def test_arrow_errors_say_where(tmp_path, make, datasets):
    path = tmp_path / "x.parquet"
    datasets.Dataset.from_list([{"text": "a"}, {"text": None}]).to_parquet(path)
    with pytest.raises(ValueError, match=r"x\.parquet, row 2: .*null"):
        make(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"x\.parquet.*cannot be read as Parquet"):
        make(path)
    with pytest.raises(ValueError, match="this names files"):
        make({"main": {"path": path, "split": "train[:10%]"}})


def test_a_map_column_is_read(tmp_path, rows, datasets):
    import pyarrow.parquet

    tags = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "tags": tags}), tmp_path / "x.parquet")
    assert rows(tmp_path / "x.parquet") == rows([{"text": "a"}])


def test_a_slice_of_a_saved_data_set(tmp_path, make, scored, datasets):
    data_set = datasets.Dataset.from_list([{"text": str(number)} for number in range(10)])
    data_set.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=data_set).save_to_disk(tmp_path / "splits")
    for path in (tmp_path / "one", tmp_path / "splits", data_set):
        train, val = ({"main": {"path": path, "split": split}} for split in ("train[:80%]", "train[80%:]"))
        data = make(train, val_sources=val, packing=False, add_eos=False)
        assert sorted(scored(data.train_dataloader())) + scored(data.val_dataloader()) == list("0123456789")
        assert len(data.rows("val")) == 2
        with pytest.raises(ValueError, match="and no 'test'"):
            make({"main": {"path": path, "split": "test"}})


def test_each_purpose_takes_its_own_split(tmp_path, make, scored, datasets):
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "validation", "extra")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    source, extra = {"main": tmp_path / "saved"}, {"main": {"path": tmp_path / "saved", "split": "extra"}}
    data = make(source, None, val_sources=source, test_sources=extra, add_eos=False)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert [scored(loader) for loader in loaders] == [["train"], ["validation"], ["extra"]]
    with pytest.raises(ValueError, match="and no 'test'"):
        make(source, "test", test_sources=source)


def test_a_hub_name_goes_to_load_dataset_and_a_mistyped_path_does_not(make, scored, datasets, monkeypatch, tmp_path):
    asked = []

    def load_dataset(path, name, split, revision):
        asked.append((path, name, split, revision))
        if path == "no/such":
            raise RuntimeError("not there")
        found = datasets.Dataset.from_list([{"text": path}])
        return found if split else datasets.DatasetDict(train=found)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert scored(make("some/set", "test").test_dataloader()) == ["some/set"]
    source = {"main": {"path": "hf://set", "config": "en", "split": "train[:1%]"}}
    assert scored(make(source, "test").test_dataloader()) == ["set"]
    for name in ("no/such", "data/typo", "dta/x.jsonl", "dta/*", "notes"):
        with pytest.raises(FileNotFoundError):
            make(name)
    assert asked == [("some/set", None, None, None), ("set", "en", "train[:1%]", None), ("no/such", None, None, None)]


def test_the_missing_extra_says_what_to_install(tmp_path, make, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "x.parquet").touch()
    with pytest.raises(ImportError, match="pip install datasets"):
        make(tmp_path / "x.parquet")
