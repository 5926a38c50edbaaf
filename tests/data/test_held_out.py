"""No document that is held out is trained on, and none that was trained on is scored."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from lit_chunkce.data import TextDataModule
from lit_chunkce.data.split_names import splits_named

END = "<|endoftext|>"
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def texts(start, end):
    return {f"doc {number}" for number in range(start, end)}


def records(start, end):
    return [{"text": f"doc {number}"} for number in range(start, end)]


def write(path, start, end):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records(start, end)))
    return path


@pytest.fixture
def module(byte_tokenizer):
    def module(sources, stage="fit", **options):
        data = TextDataModule(sources, **{"tokenizer": byte_tokenizer, "packing": False, "seq_len": 16, **options})
        if stage:
            data.setup(stage)
        return data

    return module


@pytest.fixture
def read(scored):
    def read(data, split):
        if split == "test":
            data.setup("test")
        return {text.removesuffix(END) for text in scored(getattr(data, f"{split}_dataloader")())}

    return read


@pytest.mark.parametrize(
    ("names", "is_records", "expected"),
    [
        ("train validation test extra", True, "train val test -"),
        ("data/train-00000-of-00002-ab12 data/test_sft-00000 devSet", True, "train test val"),
        ("chat chat_test unit_tests latest", True, "- test - -"),
        ("a test2", True, "- test"),
        ("contest_results dev_log", True, "- -"),
        ("wiki.train wiki.valid test/a notes", False, "train val - -"),
        ("train held_out validate devtest", True, "train test val test"),
        ("corpus validation test", False, "- val test"),
        ("train_a train_b test", False, "train train test"),
        ("train/a test/b/c", False, "train test"),
        ("training_tips test_results test notes", False, "- - - -"),
    ],
)
def test_names_that_say_a_split(names, is_records, expected):
    paths = [name.split("/") for name in names.split()]
    assert [split or "-" for split in splits_named(paths, [is_records] * len(paths))] == expected.split()


@pytest.mark.parametrize("layout", ["{}.jsonl", "{}/part-0.jsonl"])
@pytest.mark.parametrize("given", ["folder", "glob", "list", "names"])
def test_each_split_of_a_folder_goes_to_its_stage(layout, given, tmp_path, module, read):
    ranges = {"train": (0, 11), "validation": (10, 14), "test": (14, 17)}  # one document is in two files
    folder = tmp_path / "set"
    paths = {name: write(folder / layout.format(name), *span) for name, span in ranges.items()}
    forms = {"folder": folder, "glob": f"{folder}/**/*.jsonl", "list": sorted(folder.iterdir())}
    data = module(paths if given == "names" else {"main": forms[given]})
    assert [read(data, split) for split in ("train", "val", "test")] == [texts(0, 10), texts(10, 14), texts(14, 17)]
    if given != "names":
        source = {"main": forms[given]}
        assert read(module(source, None), "test") == texts(14, 17)
        assert read(module(source, val_sources=source), "val") == texts(10, 14)
        assert read(module({"main": {"path": forms[given], "split": "all"}}, val_fraction=0), "train") == texts(0, 17)


@pytest.mark.parametrize(
    ("sources", "options", "cause"),
    [
        ({"test": records(0, 9)}, {}, "rename it"),
        ({"a": records(0, 9)}, {"val_sources": {"b": records(0, 9)}}, "allow_overlap"),
        ({"a": records(0, 9), "dev": records(9, 12)}, {"weights": {"a": 1, "dev": 1}}, r"sources \['dev'\]"),
        ({"a": [{"text": "a", "split": "train"}, {"text": "b", "split": "test"}]}, {}, "'split' says train and test"),
        ({"a": [{"text": "a", "split": "train"}], "b": [{"text": "b", "split": "test"}]}, {}, "says train and test"),
    ],
)
def test_training_on_what_is_held_out_is_refused(sources, options, cause, module):
    with pytest.raises(ValueError, match=cause):
        module(sources, **options)


@pytest.mark.parametrize("layout", ["sft_{}.jsonl", "{}/all.jsonl"])
def test_a_test_file_in_a_source_of_its_own_is_held_out_beside_its_twin(layout, tmp_path, module, read):
    train, test = write(tmp_path / layout.format("train"), 0, 5), write(tmp_path / layout.format("test"), 5, 8)
    data = module({"a": train, "b": test}, val_fraction=0)
    assert [read(data, split) for split in ("train", "test")] == [texts(0, 5), texts(5, 8)]
    assert read(module({"a": train, "b": {"path": test, "split": "all"}}, val_fraction=0), "train") == texts(0, 8)
    assert read(module({"b": test}, val_fraction=0), "train") == texts(5, 8)


def test_a_folders_test_file_stays_held_out_beside_other_test_sources(tmp_path, module, read):
    write(tmp_path / "set/data.jsonl", 0, 5), write(tmp_path / "set/test.jsonl", 5, 8)
    data = module({"a": tmp_path / "set"}, test_sources={"b": records(8, 9)}, val_fraction=0)
    assert read(data, "train") == texts(0, 5)


def test_sources_that_share_documents_have_one_split(tmp_path, module, read, byte_tokenizer):
    tokens = [byte_tokenizer.encode(f"{END}doc {number}").ids for number in range(20, 60)]
    np.save(tmp_path / "x.npy", np.concatenate([*tokens, tokens[0][:1]]))
    data = module({"a": records(0, 40), "b": records(10, 50), "c": tmp_path / "x.npy"}, val_fraction=0.25)
    train, val = read(data, "train"), read(data, "val")
    assert (train | val, train & val) == (texts(0, 60), set())
    assert [len(layout) for layout in data.rows("val").layouts] == [10, 10, 10]
    assert read(data, "test") == val


@pytest.mark.parametrize("argument", ["val_sources", "test_sources"])
def test_a_file_on_both_sides_is_not_trained_on(argument, tmp_path, module, read):
    sources = {"a": [write(tmp_path / "one.jsonl", 0, 5), write(tmp_path / "two.jsonl", 5, 8)]}
    options = {argument: {"b": tmp_path / "two.jsonl"}, "val_fraction": 0}
    with pytest.warns(UserWarning, match=r"3 document\(s\) are not trained on"):
        data = module(sources, **options)
    assert (read(data, "train"), read(data, argument.partition("_")[0])) == (texts(0, 5), texts(5, 8))
    assert read(module(sources, **options, allow_overlap=True), "train") == texts(0, 8)


def test_a_text_file_is_the_same_document_as_its_record(tmp_path, module, read):
    (tmp_path / "a.txt").write_text("doc 2")
    assert read(module({"a": records(0, 3)}, val_sources={"b": tmp_path / "a.txt"}), "train") == texts(0, 2)


def test_the_test_stage_scores_only_what_was_not_trained_on(module, read):
    sources = {"a": records(0, 20)}
    assert read(module(sources, None), "test") == texts(0, 20)
    with pytest.raises(ValueError, match=r"trained on every document.*test_sources"):
        read(module(sources, val_fraction=0), "test")
    data = module(sources, None, val_fraction=0.25)
    data.setup()
    loader = data.test_dataloader()
    assert len(read(data, "train")) == 15
    assert (len(loader), len(data.predict_dataloader())) == (5, 20)


@pytest.mark.parametrize("options", [{"seed": 1}, {"val_fraction": 0.1}, {"seq_len": 12}])
def test_a_resumed_run_keeps_each_document_on_its_side(options, module, read):
    first = module({"a": records(0, 40)}, val_fraction=0.25)
    train, val = read(first, "train"), read(first, "val")
    second = module({"new": records(30, 80), "a": records(0, 60)}, **{"val_fraction": 0.25} | options)
    loaders = second.train_dataloader(), second.val_dataloader()  # Fabric loads a checkpoint after this
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert train < read(second, "train")
    assert val <= read(second, "val")
    assert not read(second, "train") & read(second, "val")
    assert list(map(len, loaders)) == [len(second.rows("train")), len(second.rows("val"))]


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.targets = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch):
        return self.weight.sum()

    def test_step(self, batch):
        self.targets.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
def test_another_data_module_learns_the_split_from_the_checkpoint_or_the_model(tmp_path, module, read, scored):
    def tested(model, data, checkpoint=None):
        model.targets = []
        Trainer(**QUIET).test(model, data, checkpoint, verbose=False, weights_only=True)
        return set(scored(model.targets))

    model, data = Model(), module({"a": records(0, 8)}, None, val_fraction=0.25)
    trainer = Trainer(**QUIET, enable_checkpointing=False, max_steps=1)
    trainer.fit(model, data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    val = read(data, "val")
    assert tested(model, module({"b": records(0, 8)}, None)) == val
    assert tested(Model(), module({"b": records(0, 10)}, None), tmp_path / "a.ckpt") == val | texts(8, 10)
    assert tested(Model(), module({"b": records(20, 24)}, None), tmp_path / "a.ckpt") == texts(20, 24)
    with pytest.warns(UserWarning, match=r"6 document\(s\) are not scored"):
        assert tested(model, module(None, None, test_sources={"b": records(0, 8)})) == val


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_keeps_its_split_and_its_start_token(version, tmp_path, module, scored, hf_tokenizer):
    """Each release's own run, on sources that share documents and on a folder with a test file."""
    stored = json.loads((Path(__file__).parents[1] / "stored" / f"data-state-v{version}.json").read_bytes())
    hf_tokenizer.bos_token = "<|im_start|>"
    write(tmp_path / "set" / "train.jsonl", 0, 12), write(tmp_path / "set" / "test.jsonl", 12, 16)
    state = stored["state"]
    for _ in ("as it was stored", "saved again"):
        data = module({"a": tmp_path / "set", "b": records(6, 20)}, tokenizer=hf_tokenizer, val_fraction=0.25)
        data.load_state_dict(state)
        state = data.state_dict()
        assert (scored(data.train_dataloader()), scored(data.val_dataloader())) == (stored["rest"], stored["val"])
