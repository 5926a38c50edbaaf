"""A command takes its own run's checkpoint, as that was trained, and builds nothing of the checkpoint's choosing."""
# ruff: noqa: F811  (the fixtures are imported)

import io
import json
import os
import pickle
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from lit_chunkce import ChunkedLMModule, TextDataModule
from lit_chunkce.cli.config import CommandConfig
from tests import toys
from tests.commands import ROOT, TEXTS, _cache, column, in_process, pretrained  # noqa: F401

RUNS = Path("runs/finetune")
QUICK = [
    "--data.seq_len=32",
    "--model.learning_rate=0.01",
    "--trainer.limit_train_batches=2",
    "--trainer.callbacks=[lit_chunkce.SavePretrained]",
]
OWN_FOLDER = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.dirpath=mine"]
TEMPLATE = "{% for one in messages %}{{ mark | default('-') }}{{ one.role }} {{ one.content }}<s>{% endfor %}{% if add_generation_prompt %}{{ mark | default('-') }}assistant {% endif %}"  # noqa: E501
CHAT = [{"role": "user", "content": "Document 1"}, {"role": "assistant", "content": "says that"}]


@pytest.fixture
def fit(in_process, pretrained):
    return lambda *more: in_process("fit", "-c", "finetune", *pretrained, *QUICK, *more)


def checkpoint_of(version):
    return next(RUNS.glob(f"version_{version}/checkpoints/*.ckpt"))


def exported(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ([], "runs/finetune/version_2/checkpoints/recent.ckpt"),
        (["--trainer.logger.version=10"], "runs/finetune/version_10/checkpoints/epoch=0.ckpt"),
        (["--trainer.logger=false"], "runs/checkpoints/epoch=0.ckpt"),
        (["--trainer.logger.name=new"], "last"),
        (OWN_FOLDER, "mine/best.ckpt"),
        ([*OWN_FOLDER, "--trainer.callbacks.save_last=true"], "mine/last.ckpt"),
    ],
)
def test_last_is_the_newest_checkpoint_of_these_settings(typed, expected):
    oldest_first = [
        "runs/finetune/version_10/checkpoints/epoch=0.ckpt",
        "runs/finetune/version_2/checkpoints/recent.ckpt",
        "runs/other/version_0/checkpoints/recent.ckpt",
        "runs/checkpoints/epoch=0.ckpt",
        "mine/last.ckpt",
        "mine/best.ckpt",
    ]
    for second, path in enumerate(map(Path, oldest_first)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (second, second))
    assert CommandConfig("plan", "", ["-c", "finetune", "--ckpt_path=last", *typed]).settings.ckpt_path == expected


def test_last_is_of_this_experiment(fit, in_process):
    shutil.copytree("tiny", "other")
    toys.tiny_llama(300, tie_word_embeddings=True).save_pretrained("other")
    Path("more.jsonl").write_text("\n".join(json.dumps({"text": text[::-1]}) for text in TEXTS))
    for version, other in enumerate([[], ["--model.model.name=other"], ['--data.sources={"my notes": "more.jsonl"}']]):
        fit("--ckpt_path=last", *other)
        assert list(column(RUNS / f"version_{version}", "train/loss")) == [0, 1]
    fit("--ckpt_path=last", "--model.model.name=./tiny", "--data.batch_size=2")
    assert exported(RUNS / "version_3/pretrained") == exported(RUNS / "version_0/pretrained")

    with pytest.raises(ValueError, match=r"finished, and had other settings: model.learning_rate was 0.01 and is 0.1"):
        fit("--ckpt_path=last", "--model.learning_rate=0.1")

    os.replace("more.jsonl", "notes.jsonl")
    with pytest.raises(ValueError, match="the contents of the source 'my notes' have changed"):
        fit("--ckpt_path=last", "--trainer.max_epochs=2")
    with pytest.raises(ValueError, match="run is finished, and it did not train on the source 'my notes'"):
        fit("--ckpt_path", checkpoint_of(0))
    assert len(list(RUNS.glob("*/pretrained"))) == 4
    with pytest.raises(ValueError, match=r"finds none of this run.*lora_rank was 0 and is 2"):
        fit("--ckpt_path=last", "--trainer.logger.version=0", "--model.model.lora_rank=2")
    with pytest.raises(ValueError, match=r"finds none of this run.*no checkpoint"):
        in_process("test", "-c", "evaluate", "--ckpt_path=last")


def test_last_finds_its_own_run_of_a_sweep(fit):
    fit()
    fit("--model.learning_rate=0.1")
    fit("--ckpt_path=last")
    assert exported(RUNS / "version_2/pretrained") == exported(RUNS / "version_0/pretrained")


def test_a_runs_config_means_its_last_weights(fit, in_process):
    fit()
    fit("--ckpt_path=last", "--trainer.max_epochs=2")
    shutil.copy(RUNS / "version_1/config.yaml", "copy.yaml")
    in_process("validate", "-c", "copy.yaml")
    assert column(RUNS / "version_2", "val/loss")[0] == pytest.approx(column(RUNS / "version_1", "val/loss")[3])
    (RUNS / "version_1").rename("moved")
    in_process("export", "-c", "moved/config.yaml", "-o", "out")
    assert exported("out") == exported("moved/pretrained")

    with pytest.raises(ValueError, match=r"out: it holds another model"):
        fit("--trainer.callbacks.directory=out")
    with pytest.raises(ValueError, match=r"tiny: it holds another model"):
        in_process("export", "--ckpt_path", checkpoint_of(0), "-o", "tiny")
    in_process("export", "--ckpt_path", checkpoint_of(0), "-o", "out")  # the same run's
    assert exported("out") == exported(RUNS / "version_0/pretrained")

    shutil.rmtree(RUNS / "version_0/checkpoints")
    with pytest.raises(ValueError, match="has no checkpoint of it"):
        in_process("test", "-c", RUNS / "version_0/config.yaml")
    assert "test/loss" in in_process("test", "-c", RUNS / "version_0/config.yaml", "--ckpt_path=null")


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_last_weights_are_saved_if_the_savers_interval_ends_before_them(fit, in_process, weights_only):
    saver = {
        "class_path": "ModelCheckpoint",
        "init_args": {"every_n_train_steps": 2, "save_weights_only": weights_only},
    }
    fit("--trainer.limit_train_batches=3", f"--trainer.callbacks+={json.dumps(saver)}")
    in_process("export", "-c", RUNS / "version_0/config.yaml", "-o", "out")
    assert exported("out") == exported(RUNS / "version_0/pretrained")


def test_lightnings_own_optimizer_option_gets_a_typed_rate(fit, capsys):
    fit("--optimizer=torch.optim.SGD", "--model.weight_decay=0.5")
    group = torch.load(checkpoint_of(0), weights_only=True)["optimizer_states"][0]["param_groups"][0]
    assert (group["lr"], group["weight_decay"]) == (0.01, 0.5)
    with pytest.raises(SystemExit):
        fit("--optimizer=torch.optim.SGD", "--optimizer.lr=0.3")
    assert "Give it in one place only" in capsys.readouterr().err


def test_scaled_logits_are_a_part_of_the_model(fit, in_process):
    with pytest.raises(ValueError, match="would give other logits"):
        fit("--model.softcap=2.0")
    fit("--model.softcap=2.0", "--trainer.callbacks=[]")
    config = RUNS / "version_1/config.yaml"
    with pytest.raises(ValueError, match=r"softcap was 2\.0 and is None"):
        in_process("validate", "-c", config, "--model.softcap=null")
    with pytest.raises(ValueError, match="would give other logits"):
        in_process("export", "--ckpt_path", checkpoint_of(1))
    in_process("export", "-c", config, "--model.logit_scale", 1, "--model.softcap", "null", "-o", "out")
    assert exported("out")


def test_a_run_of_an_earlier_release_is_scored_and_exported_as_it_was(in_process):
    shutil.copytree(ROOT / "tests/stored/checkpoint-v2", ".", dirs_exist_ok=True)
    Path("run/checkpoints").mkdir(parents=True)
    path = Path("step2.ckpt").rename("run/checkpoints/step2.ckpt")
    shutil.move("config.yaml", "run")
    assert f"the weights of {path}" in in_process("export", "-c", "run/config.yaml", "-o", "out")
    in_process("export", "--ckpt_path", path, "-o", "out")
    ids, module = toys.make_batch()["input_ids"], ChunkedLMModule.load_from_checkpoint(path).eval()
    found = transformers.AutoModelForCausalLM.from_pretrained("out")(ids).logits
    torch.testing.assert_close(found, module(ids).logits, rtol=1e-4, atol=1e-4)
    assert (
        transformers.AutoTokenizer.from_pretrained("out").get_vocab()
        == Tokenizer.from_file("tokenizer.json").get_vocab()
    )
    with pytest.raises(ValueError, match="lora_alpha was 2 and is 8"):
        in_process("validate", "-c", "run/config.yaml", "--model.model.lora_alpha=8")
    os.remove("notes.jsonl")
    with pytest.raises(ValueError, match="its tokenizer comes from the run's data"):
        in_process("export", "--ckpt_path", path)


def test_the_tokenizer_and_the_template_are_those_of_training(fit, in_process, monkeypatch):
    Path("chat.jsonl").write_text(
        "\n".join(json.dumps({"messages": [CHAT[0], CHAT[1] | {"content": text}]}) for text in TEXTS)
    )
    Path("chat.jinja").write_text(TEMPLATE)
    fit(
        '--data.sources={"chat": "chat.jsonl"}',
        "--data.chat_template=chat.jinja",
        "--data.chat_template_kwargs={mark: X}",
    )
    config, path = RUNS / "version_0/config.yaml", checkpoint_of(0).resolve()
    with pytest.raises(ValueError, match="another chat template"):
        in_process("validate", "-c", config, "--data.chat_template_kwargs={mark: Y}")

    spec = json.loads(Path("tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    shutil.copytree("tiny", "swapped")
    Path("swapped/tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(ValueError, match="another tokenizer"):
        in_process("validate", "-c", config, "--data.tokenizer=swapped")
    spec = json.loads(Path("tokenizer.json").read_text())
    spec["model"]["merges"] = spec["model"]["merges"][:5]  # the same vocabulary
    Path("merges.json").write_text(json.dumps(spec))
    module, notes = ChunkedLMModule.load_from_checkpoint(path), {"notes": "notes.jsonl"}
    for other in ("swapped", "merges.json"):
        with pytest.raises(ValueError, match="another tokenizer"):
            toys.trainer().test(module, TextDataModule(test_sources=notes, tokenizer=other))
    toys.trainer().test(module, TextDataModule(test_sources=notes))  # texts need no template

    Path("chat.jinja").write_text("{{ 'edited' }}")
    os.remove("chat.jsonl")
    monkeypatch.chdir("runs")
    in_process("export", "--ckpt_path", path, "-o", "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "Xuser Document 1<s>Xassistant says that<s>"
    assert tokenizer.apply_chat_template(CHAT[:1], tokenize=False, mark="+") == "+user Document 1<s>"


@pytest.mark.parametrize("tokenizer", ["tiny", "tokenizer.json"])
def test_an_exported_tokenizer_starts_a_text_as_training_did(fit, tokenizer):
    fit(f"--data.tokenizer={tokenizer}", "--data.add_bos=true")
    found = transformers.AutoTokenizer.from_pretrained(RUNS / "version_0/pretrained")
    assert found.bos_token == "<s>"
    assert found(TEXTS[0]).input_ids == [0, *Tokenizer.from_file("tokenizer.json").encode(TEXTS[0]).ids]


TRAP = {"class_path": "trap.Trap"}


def test_a_checkpoint_chooses_no_code(fit, in_process):
    fit(
        "--model.optimizer=torch.optim.SGD",
        "--model.metrics=[{class_path: lit_chunkce.TokenCount}]",
    )
    Path("trap.py").write_text("open('sprung', 'w').close()\nimport torch\nclass Trap(torch.nn.Module): ...")
    sys.path.append(os.getcwd())  # in_process has given this test a list of its own
    honest = torch.load(checkpoint_of(0), weights_only=True)
    module = ChunkedLMModule.load_from_checkpoint(io.BytesIO(checkpoint_of(0).read_bytes()))
    assert type(module.configure_optimizers()["optimizer"]) is torch.optim.SGD

    def save(**changes):
        torch.save(honest | {"hyper_parameters": honest["hyper_parameters"] | changes}, "fetched.ckpt")
        return "fetched.ckpt"

    for changes in [
        {"model": TRAP},
        {"model": {"class_path": "torch.nn.Identity"}},
        {"_class_path": "trap.Trap"},
        {"metrics": [{"class_path": "lit_chunkce.TokenCount", "dict_kwargs": {"process_group": TRAP}}]},
        {"optimizer": {"class_path": "torch.save"}},
    ]:
        with pytest.raises(ValueError, match="only this package's own classes are built"):
            ChunkedLMModule.load_from_checkpoint(save(**changes))
    with pytest.raises(TypeError, match="model must be"):
        ChunkedLMModule.load_from_checkpoint(save(model="trap.Trap"))
    with pytest.raises(ValueError, match="only this package's own classes are built"):
        in_process("export", "--ckpt_path", save(model=TRAP))
    Path("config.yaml").write_text(json.dumps({"data": TRAP}))
    in_process("export", "--ckpt_path", save(_class_path="trap.Trap", metrics=[TRAP], _instantiator="trap.Trap"))
    assert exported("pretrained-fetched") == exported(RUNS / "version_0/pretrained")

    arguments = honest["lit_chunkce_identity"]["origin"]["arguments"]
    arguments["model_options"] = {"id2label": json.dumps(TRAP)}
    with pytest.raises(ValueError, match="may name a class"):
        in_process("validate", "--model=ChunkedLMModule", "--data=lit_chunkce.TextDataModule", "--ckpt_path", save())
    arguments.update(trust_remote_code=True, model_options={"trust_remote_code": True})
    shutil.copy("trap.py", "tiny")
    config = json.loads(Path("tiny/config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "trap.Trap"}}
    Path("tiny/config.json").write_text(json.dumps(config))
    assert type(ChunkedLMModule.load_from_checkpoint(save()).model) is transformers.LlamaForCausalLM

    honest["lit_chunkce_identity"]["training"]["tokenizer_files"]["../sprung"] = torch.zeros(1)
    with pytest.raises(ValueError, match="lies outside the export"):
        in_process("export", "--ckpt_path", save())
    Path("sharded").mkdir()
    torch.save({}, "sharded/meta.pt")
    Path("sharded/.metadata").write_bytes(pickle.GLOBAL + b"trap\nTrap\n" + pickle.STOP)
    with pytest.raises(ValueError, match=r"index names trap\.Trap"):
        in_process("export", "--ckpt_path=sharded")
    assert not Path("sprung").exists()


def test_predict_writes_each_rows_tokens(in_process, pretrained):
    in_process("predict", "-c", "evaluate", *pretrained, "--data.batch_size=5", "--data.add_bos=true")
    rows = list(map(json.loads, Path("runs/evaluate/version_0/predictions.jsonl").read_text().splitlines()))
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained("tiny"), Tokenizer.from_file("tokenizer.json")
    assert sorted(tokenizer.decode(row["labels"]) for row in rows) == sorted(TEXTS)
    for row in rows:
        logits, labels = model(torch.tensor([[0, *row["labels"][:-1]]])).logits[0], torch.tensor(row["labels"])
        assert (row["type"], row["predictions"]) == ("my notes", logits.argmax(-1).tolist())
        assert row["nll"] == pytest.approx(
            torch.nn.functional.cross_entropy(logits, labels, reduction="none").tolist(), abs=1e-4
        )


def tensorboard_steps():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logs = [EventAccumulator(str(run)).Reload() for run in Path("runs").glob("*/version_*")]
    return [[event.step for event in log.Scalars("train/loss")] for log in logs]


def mlflow_steps():
    with closing(sqlite3.connect("mlflow.db")) as database:
        query = "SELECT group_concat(step) FROM metrics WHERE key = 'train/loss' GROUP BY run_uuid"
        return [sorted(map(int, steps.split(","))) for (steps,) in database.execute(query)]


@pytest.mark.parametrize("kind", ["TensorBoardLogger", "WandbLogger", "MLFlowLogger"])
def test_each_run_has_a_folder_and_last_resumes_under_a_real_logger(in_process, pretrained, monkeypatch, kind):
    quiet = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for name, value in (quiet | {f"WANDB_{part}_DIR": os.getcwd() for part in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(name, value)
    library = pytest.importorskip(kind.removesuffix("Logger").lower())
    options = {"WandbLogger": {"offline": True}, "MLFlowLogger": {"tracking_uri": f"sqlite:///{os.getcwd()}/mlflow.db"}}
    logger = json.dumps({"class_path": kind, "init_args": options.get(kind, {})})
    last_steps = []
    for more in ([], ["--model.model.lora_rank=2"], ["--ckpt_path=last", "--trainer.max_epochs=2"]):
        in_process("fit", "-c", "finetune", *pretrained, *QUICK[:3], "--trainer.logger", logger, *more)
        if kind == "WandbLogger":
            assert {"train/loss", "val/accuracy/my notes"} <= set(library.run.summary.keys())
            last_steps.append(library.run.summary["trainer/global_step"])
            library.finish()
    if kind == "WandbLogger":
        library.teardown()
        assert last_steps == [1, 1, 3]
    else:
        assert sorted(tensorboard_steps() if kind == "TensorBoardLogger" else mlflow_steps()) == [
            [0, 1],
            [0, 1],
            [2, 3],
        ]
    runs = [file.parent for file in Path("runs").glob("*/*/config.yaml")]
    assert len({exported(run / "pretrained") for run in runs}) == 3
    assert all(list(run.glob("checkpoints/*.ckpt")) for run in runs)
