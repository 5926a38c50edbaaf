"""The commands, run as a user would, outside the checkout."""

import csv
import json
import math
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from lightning import Callback
from torch.testing import assert_close

from lit_chunkce import ChunkedLMModule, cli
from tests import toys

ROOT = Path(__file__).parent.parent
SMALL = ["--data.seq_len=128", "--data.vocab_size=512", "--model.model.vocab_size=512", "--trainer.accelerator=cpu",
         "--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.limit_val_batches=8"]  # fmt: skip
TEXTS = [
    f"Document {number} says that {number} and {number} make {2 * number}. " * (1 + number % 3) for number in range(12)
]


@pytest.fixture(scope="module", autouse=True)
def _cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_CHUNKCE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def command(*arguments, program="lightning"):
    start = [sys.executable, "-m", "lit_chunkce"] if program is None else [Path(sys.executable).with_name(program)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*start, *map(str, arguments)], capture_output=True, text=True, timeout=400, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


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


def test_fit_validate_resume_and_load(in_process):
    output = command("fit", "--config", ROOT / "configs/long_ctx.yaml", *SMALL, "--model.z_loss=1e-4")
    assert "warn" not in output.lower()
    for expected in ("prose", "code", "bits/byte", "Memory peak", "Full logits (128 tokens x 512 words"):
        assert expected in output
    first = Path("runs/long_ctx/version_0")
    losses = column(first, "train/loss")
    assert list(losses) == list(column(first, "memory/backward_spike_mib")) == [0, 1, 2, 3]
    assert losses[3] < losses[0]

    (checkpoint,) = first.glob("checkpoints/*.ckpt")
    assert torch.load(checkpoint, weights_only=True)["hyper_parameters"]["z_loss"] == 1e-4
    assert ChunkedLMModule.load_from_checkpoint(checkpoint).model.lm_head.out_features == 512
    in_process("validate", "--config", first / "config.yaml", "--ckpt_path", checkpoint)
    assert column("runs/long_ctx/version_1", "val/loss").popitem()[1] == pytest.approx(column(first, "val/loss")[3])
    in_process("fit", "--config=long_ctx", *SMALL, "--trainer.max_steps=6", "--ckpt_path", checkpoint)
    assert list(column("runs/long_ctx/version_2", "train/loss")) == [4, 5]


def test_a_second_run_without_a_logger_and_with_another_optimizer(in_process):
    for _ in range(2):
        in_process(
            "fit",
            "-c",
            "long_ctx",
            *SMALL,
            "--trainer.logger=false",
            "--model.optimizer=SGD",
            "--model.optimizer.lr=0.1",
        )
    saved = yaml.safe_load(Path("runs/config.yaml").read_text())
    assert saved["model"]["init_args"]["optimizer"]["class_path"] == "torch.optim.SGD"


def test_print_config():
    printed = yaml.safe_load(command("fit", "--config", "long_ctx", "--print_config", program="lit-chunkce"))
    assert printed["data"]["init_args"]["seq_len"] >= 8192
    assert printed["model"]["init_args"]["gradient_tolerance"] == 0


def test_a_newer_config_is_refused(in_process, capsys):
    with pytest.raises(SystemExit):
        in_process("fit", "--config", "long_ctx", "--config_version=2")
    assert "config_version is 2" in capsys.readouterr().err


def test_mistakes_end_in_their_cause(in_process, pretrained, capsys):
    with pytest.raises(SystemExit):
        in_process("fit", "--config", "longctx")
    assert "none of ddp, evaluate" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"^There is no data"):
        in_process("fit", "--config", "finetune", pretrained[0])


class Terminate(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            signal.raise_signal(signal.SIGTERM)


class Interrupt(Callback):
    def __init__(self, hook: str, interrupt: bool):
        def stop(trainer, *_):
            if trainer.global_step == 1:
                raise KeyboardInterrupt if interrupt else RuntimeError

        setattr(self, hook, stop)


@pytest.mark.parametrize(
    ("hook", "interrupt", "saved"),
    [("on_before_backward", True, True), ("on_before_backward", False, False), ("on_train_batch_end", True, False)],
)
def test_only_a_safe_moment_is_saved(in_process, pretrained, hook, interrupt, saved):
    callback = {"class_path": "tests.test_cli.Interrupt", "init_args": {"hook": hook, "interrupt": interrupt}}
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit if interrupt else RuntimeError):
        in_process(
            "fit", "-c", "finetune", *pretrained, "--data.seq_len=32", "--trainer.callbacks+", json.dumps(callback)
        )
    signal.signal(signal.SIGINT, handler)  # Lightning turns it off
    assert Path("runs/finetune/version_0/checkpoints/recent.ckpt").exists() == saved


def test_a_terminated_run_fails_and_resumes_to_the_same_weights(in_process, pretrained):
    arguments = ["fit", "--config", "finetune", *pretrained, "--data.seq_len=32"]
    in_process(*arguments)
    with pytest.raises(SystemExit, match="143"):
        in_process(*arguments, "--trainer.callbacks+=tests.test_cli.Terminate")
    in_process(*arguments, "--ckpt_path=runs/finetune/version_1/checkpoints/recent.ckpt")
    assert min(column("runs/finetune/version_2", "train/loss")) == 3
    unbroken, resumed = (Path(f"runs/finetune/version_{run}/pretrained/model.safetensors") for run in (0, 2))
    assert unbroken.read_bytes() == resumed.read_bytes()


def test_other_subcommands_go_to_lightning_sdk(in_process, monkeypatch, tmp_path):
    (info := tmp_path / "lightning_sdk-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lightning_sdk\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[console_scripts]\nlightning = fake_sdk:main\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "fake_sdk", types.SimpleNamespace(main=lambda: print("sdk", *sys.argv[1:])))
    assert in_process("studio", "list") == "sdk studio list\n"


@pytest.mark.parametrize(("config", "program"), [("ddp", "lightning"), ("fsdp2_tp", None)])
def test_two_processes(config, program):
    assert "Memory peak" in command("fit", "--config", config, *SMALL, program=program)
    losses = column(f"runs/{config}/version_0", "train/loss")
    assert losses[3] < losses[0]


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


@pytest.mark.parametrize(
    "lora", [[], ["--model.model.lora_rank=2"], ["--model.model.lora_rank=2", "--model.model.lora_targets=[lm_head]"]]
)
def test_finetune_saves_the_trained_model(in_process, pretrained, lora):
    in_process("fit", "--config", "finetune", *pretrained, *lora, "--data.seq_len=32", "--model.learning_rate=0.01")
    run, ids = Path("runs/finetune/version_0"), toys.make_batch()["input_ids"]
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in ("tiny", run / "pretrained")
    )
    module = ChunkedLMModule.load_from_checkpoint(next(run.glob("checkpoints/*.ckpt")))
    assert_close(after(ids).logits, module(ids).logits, rtol=1e-4, atol=1e-4)  # merging reorders float32 sums
    assert not torch.allclose(after(ids).logits, before(ids).logits, atol=0.01)
    assert transformers.AutoTokenizer.from_pretrained(run / "pretrained").bos_token == "<s>"


def test_evaluate_matches_the_models_own_loss(in_process, pretrained):
    in_process("test", "--config", "evaluate", *pretrained, "--data.batch_size=5", "--data.seq_len=128")
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained("tiny"),
        transformers.AutoTokenizer.from_pretrained("tiny"),
    )
    rows = [torch.tensor([[0, *tokenizer(text).input_ids]]) for text in TEXTS]
    nats = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    tokens = sum(row.numel() - 1 for row in rows)
    expected = {
        "tokens": tokens,
        "loss": nats / tokens,
        "bits_per_byte/my notes": nats / math.log(2) / len("".join(TEXTS)),
    }
    assert {key: column("runs/evaluate/version_0", f"test/{key}")[0] for key in expected} == pytest.approx(
        expected, rel=1e-5
    )


def test_the_distillation_example(in_process, pretrained):
    config = ROOT / "examples/distill.yaml"
    in_process(
        "fit",
        "--config",
        config,
        *pretrained,
        "--model.teacher=tiny",
        "--data.seq_len=32",
        "--model.learning_rate=0.01",
    )
    run = Path("runs/distill/version_0")
    divergence = column(run, "train/divergence")
    assert divergence[0] == pytest.approx(0, abs=1e-5)  # the student starts as the teacher
    assert divergence[3] > 1e-4
    assert column(run, "train/entropy")[0] > 0
    assert all(
        key.startswith("model.")
        for key in torch.load(next(run.glob("checkpoints/*.ckpt")), weights_only=True)["state_dict"]
    )


def test_the_fabric_example(pretrained):
    from examples.fabric_finetune import finetune

    history = finetune("notes.jsonl", "tiny", "tuned", steps=12, seq_len=32, learning_rate=0.03, accelerator="cpu")
    assert history[-1]["MeanLoss"] < history[0]["MeanLoss"] - 1
    assert transformers.AutoModelForCausalLM.from_pretrained("tuned").config.model_type == "llama"


def test_without_the_hf_extra_the_error_says_what_to_install(monkeypatch):
    from lit_chunkce import load_pretrained

    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"pip install 'lit-chunkce\[hf\]'"):
        load_pretrained("gpt2")
