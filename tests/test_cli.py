"""The commands, run as a user would, outside the checkout."""
# ruff: noqa: F811  (the fixtures are imported)

import functools
import inspect
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from lightning import Callback, Trainer
from torch.testing import assert_close

from lit_chunkce import ChunkedLMModule, PythonTextDataModule
from lit_chunkce.cli.config import CommandConfig, ConfigCLI, named_configs
from lit_chunkce.cli.errors import print_error
from tests import toys
from tests.commands import ROOT, TEXTS, _cache, column, in_process, pretrained  # noqa: F401

SMALL = ["--data.seq_len=128", "--data.vocab_size=512", "--model.model.vocab_size=512", "--trainer.accelerator=cpu",
         "--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.limit_val_batches=8"]  # fmt: skip


def command(*arguments, program="lightning", status=0):
    start = [sys.executable, "-m", "lit_chunkce"] if program is None else [Path(sys.executable).with_name(program)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*start, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=400,
        env=environment,
        start_new_session=True,
    )
    assert done.returncode == status, done.stderr[-3000:]
    return done.stdout + done.stderr


def weights(folder):
    return torch.load(next(Path(folder).glob("checkpoints/epoch*.ckpt")), weights_only=True)["state_dict"]


def test_fit_validate_resume_and_load(in_process):
    output = command("fit", "--config", ROOT / "configs/long_ctx.yaml", *SMALL, "--model.z_loss=1e-4")
    assert "warn" not in output.lower()
    for expected in ("prose", "code", "bits/byte", "Memory peak", "Full logits (128 tokens x 512 vocabulary entries"):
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
    longer = ["--trainer.max_steps=6", "--model.learning_rate=0", "--trainer.enable_progress_bar=false"]
    assert "Epoch" not in in_process("fit", "--config=long_ctx", *SMALL, *longer, "--ckpt_path", checkpoint)
    assert list(column("runs/long_ctx/version_2", "train/loss")) == [4, 5]
    assert_close(weights("runs/long_ctx/version_2"), weights(first), rtol=0, atol=0)

    # Without a config the checkpoint supplies the model, and what is typed still decides.
    data = ["--data=lit_chunkce.PythonTextDataModule", *SMALL[:2], "--trainer.limit_val_batches=0"]
    in_process("fit", "--model=ChunkedLMModule", *data, *longer, "--ckpt_path", checkpoint)
    assert_close(weights("lightning_logs/version_0"), weights(first), rtol=0, atol=0)


def test_a_second_run_without_a_logger_and_with_another_optimizer(in_process):
    for _ in range(2):
        in_process(
            "fit",
            "-c",
            "long_ctx",
            *SMALL,
            "--trainer.logger=false",
            "--model.optimizer=torch.optim.SGD",
            "--model.optimizer.lr=0.1",
        )
    saved = yaml.safe_load(Path("runs/config.yaml").read_text())
    assert saved["model"]["init_args"]["label_smoothing"] == 0
    assert saved["model"]["init_args"]["optimizer"]["class_path"] == "torch.optim.SGD"


def test_which_of_two_learning_rates_decides():
    def rate(*arguments):
        return CommandConfig("plan", "", list(arguments)).settings.model.init_args.learning_rate

    sgd = {"optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}}}
    saved = yaml.safe_load((ROOT / "tests/stored/v1/config.yaml").read_text())
    saved["model"]["init_args"] |= sgd | {"learning_rate": 0.01}
    files = {"sgd": {"model": sgd}, "both": {"model": sgd | {"learning_rate": 0.5}}, "saved": saved}
    for name, config in files.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(config))
    shipped = ["-c", "long_ctx", *SMALL[:3]]
    assert rate(*shipped, "-c", "sgd.yaml") is rate("-c", "saved.yaml") is None
    assert rate(*shipped, "--model.optimizer=torch.optim.SGD") == 0.01
    # The user gave both, so the module refuses them.
    assert rate(*shipped, "-c", "both.yaml") == rate(*shipped, "-c", "sgd.yaml", "--model.learning_rate=0.5") == 0.5


def test_print_config():
    printed = yaml.safe_load(command("fit", "--config", "long_ctx", "--print_config", program="lit-chunkce"))
    assert printed["data"]["init_args"]["seq_len"] >= 8192
    assert printed["model"]["init_args"]["gradient_tolerance"] == 0


def test_the_help_lists_the_commands_and_the_usual_options(in_process, capsys):
    for arguments, expected in [
        ([], ["preview", "plan", "export", "long_ctx"]),
        (["fit"], ["--model.z_loss", "--model.learning_rate", "--model.model.lora_rank", "--data.seq_len"]),
        (["export"], ["--ckpt_path", "--merge_lora"]),
    ]:
        with pytest.raises(SystemExit, match="0"):
            in_process(*arguments, "--help")
        printed = capsys.readouterr().out
        assert [name for name in expected if name not in printed] == []


@pytest.mark.parametrize("name", named_configs())
def test_the_configs_choose_their_precision(name):
    config = CommandConfig("plan", "", ["--config", name, "--trainer.accelerator=cpu"])
    assert config.settings.auto_precision
    assert config.precision() == "32-true"


def test_the_chosen_precision_reaches_the_trainer(in_process, monkeypatch):
    monkeypatch.setattr(ConfigCLI, "precision", lambda _: "bf16-mixed")
    monkeypatch.setattr(
        "lightning.pytorch.Trainer.fit", functools.wraps(Trainer.fit)(lambda self, **_: print(self.precision))
    )
    assert in_process("fit", "--config", "long_ctx", *SMALL) == "bf16-mixed\n"


def test_the_docs_early_stopping_and_best_weights(in_process, pretrained):
    configs = []
    for page, block in [("fine-tuning", 0), ("command-line", 1)]:
        text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8").split("```yaml")[block + 1].partition("```")[0]
        Path(f"{page}.yaml").write_text(text.replace("TensorBoardLogger", "CSVLogger"))  # to read the log
        configs.append(f"--config={page}.yaml")
    frozen = [
        "--data.seq_len=32",
        "--model.learning_rate=0",
        "--trainer.max_epochs=2",
        "--trainer.limit_train_batches=4",
    ]
    printed = in_process("fit", "-c", "finetune", *configs, *pretrained, *frozen)
    assert list(column("runs/finetune/version_0", "val/loss")) == [0, 1, 2, 3]
    assert "It holds the best weights, of step 1" in printed
    assert printed.count("Model: ") == 1
    assert "Memory peak" in printed  # the config's own callbacks stay
    with pytest.raises(ValueError, match=r"kept its best weights.*and not its last"):
        in_process("validate", "-c", "runs/finetune/version_0/config.yaml")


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
    with pytest.raises(SystemExit, match="2"):
        in_process("export")
    assert "Give the checkpoint" in capsys.readouterr().err
    Path("empty.yaml").write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        in_process("--config=empty.yaml", "plan")
    assert "Type plan first" in capsys.readouterr().err
    with pytest.raises(FileNotFoundError, match="tiny is neither a checkpoint file"):
        in_process("export", "--ckpt_path=tiny")
    torch.save({}, "empty.ckpt")
    with pytest.raises(FileNotFoundError, match=r"recent.ckpt does not exist. That folder has empty.ckpt"):
        in_process("export", "--ckpt_path=recent.ckpt")
    with pytest.raises(ValueError, match="it has no state_dict"):
        in_process("export", "--ckpt_path=empty.ckpt")
    torch.save({"state_dict": {}}, "empty.ckpt")
    with pytest.raises(SystemExit, match="2"):
        in_process("export", "--ckpt_path=empty.ckpt")
    assert "needs `model`" in capsys.readouterr().err
    with pytest.raises(ValueError, match="does not fit the config's model"):
        in_process("export", "--config=long_ctx", "--ckpt_path=empty.ckpt")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("fit --model.lora_rank=2", "Did you mean --model.model.lora_rank?"),
        ("plan --data.seqlen=2", "Did you mean --data.seq_len?"),
        ("fit --data.seq_len=long", "Expected a <class 'int'>. Got value: long"),
        ("preview --data.val_sources=a.txt", "Give each source a name, as in --data.val_sources"),
    ],
)
def test_a_wrong_option_is_named_in_a_few_lines(in_process, capsys, typed, expected):
    subcommand, option = typed.split()
    with pytest.raises(SystemExit, match="2"):
        in_process(subcommand, "--config=finetune", option)
    message = capsys.readouterr().err.partition("error:")[2]
    assert expected in message
    assert "Union" not in message


class Fails(Callback):
    def on_train_start(self, *_):
        raise ValueError("a bug of the user's")


def test_only_our_own_refusals_lose_their_traceback(in_process, pretrained, capsys):
    printed = command("fit", "-c", "finetune", pretrained[0], "--data.sources", '{"a": "absent.txt"}', status=1)
    assert "error: absent.txt: found no file or folder of that name" in printed
    assert "Traceback" not in printed
    with pytest.raises(ValueError, match="a bug") as caught:
        in_process("fit", "-c", "finetune", *pretrained, "--trainer.callbacks+=tests.test_cli.Fails")
    print_error(caught.type, caught.value, caught.tb)
    assert "in on_train_start" in capsys.readouterr().err


class Terminate(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            signal.raise_signal(signal.SIGTERM)


class TerminateAllRanks(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3 and trainer.is_global_zero:
            assert os.getpgrp() == os.getpid()  # the command leads a group of its own
            os.killpg(os.getpid(), signal.SIGTERM)

    def on_exception(self, trainer, *_):
        time.sleep(6 * trainer.is_global_zero)  # Lightning looks at the other ranks' status every five seconds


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


def test_a_terminated_run_fails_and_resumes_to_the_same_weights(in_process, pretrained, caplog):
    arguments = ["fit", "--config", "finetune", *pretrained, "--data.seq_len=32"]
    in_process(*arguments)
    stop = "--trainer.callbacks+=tests.test_cli.Terminate"
    with pytest.raises(SystemExit, match="143"):
        in_process(*arguments, stop)
    program, *printed = shlex.split(caplog.text.partition("Resume with: ")[2].splitlines()[0])
    assert program == "lightning"
    assert printed == [*arguments, stop, "--ckpt_path", "runs/finetune/version_1/checkpoints/recent.ckpt"]
    in_process(*printed)
    assert min(column("runs/finetune/version_2", "train/loss")) == 3
    assert min(column("runs/finetune/version_2", "memory/run_peak_mib")) == 3
    unbroken, resumed = (Path(f"runs/finetune/version_{run}/pretrained/model.safetensors") for run in (0, 2))
    assert unbroken.read_bytes() == resumed.read_bytes()


def test_other_subcommands_go_to_lightning_sdk(in_process, monkeypatch, tmp_path):
    (info := tmp_path / "lightning_sdk-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lightning_sdk\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[console_scripts]\nlightning = fake_sdk:main\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "fake_sdk", types.SimpleNamespace(main=lambda: print("sdk", *sys.argv[1:])))
    assert in_process("studio", "list") == "sdk studio list\n"


def test_two_processes_stop_together_on_sigterm():
    Path("stopper.py").write_text(
        "import os, signal, time\nfrom lightning import Callback\n" + inspect.getsource(TerminateAllRanks)
    )
    output = command("fit", "--config", "ddp", *SMALL, "--trainer.callbacks+=stopper.TerminateAllRanks", status=143)
    assert "Stopped by SIGTERM. Resume with: lightning fit --config ddp " in output
    assert "--ckpt_path runs/ddp/version_0/checkpoints/recent.ckpt" in output
    assert torch.load("runs/ddp/version_0/checkpoints/recent.ckpt", weights_only=True)["global_step"] == 4
    losses = column("runs/ddp/version_0", "train/loss")
    assert losses[3] < losses[0]


def test_two_processes_write_a_sharded_checkpoint_that_exports(in_process):
    sharded = "--trainer.strategy.save_distributed_checkpoint=true"
    assert "Memory peak" in command("fit", "--config", "fsdp2_tp", *SMALL, sharded, program=None)
    run = Path("runs/fsdp2_tp/version_0")
    losses = column(run, "train/loss")
    assert losses[3] < losses[0]
    (checkpoint,) = run.glob("checkpoints/*.ckpt")
    assert checkpoint.is_dir()
    in_process("export", "--ckpt_path", checkpoint, "--output", "exported")
    model, data = (
        transformers.AutoModelForCausalLM.from_pretrained("exported"),
        PythonTextDataModule(seq_len=128, vocab_size=512),
    )
    data.setup("fit")
    text = "def f(x):\n    return 1234"
    as_trained = [data.tokenizer.token_to_id("<|endoftext|>"), *data.tokenizer.encode(text).ids]
    assert transformers.AutoTokenizer.from_pretrained("exported")(text).input_ids == as_trained
    (found,) = toys.trainer(limit_val_batches=8).validate(ChunkedLMModule(model), data, verbose=False)
    assert found["val/loss"] == pytest.approx(column(run, "val/loss")[3], rel=1e-5)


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


def test_export_gives_what_fit_saves_and_training_goes_on_from_it(in_process, pretrained):
    template = "--data.chat_template={% for message in messages %}{{ message.content }}{% endfor %}"
    in_process("fit", "-c", "finetune", *pretrained, "--model.model.lora_rank=2", "--data.seq_len=32", template)
    run = Path("runs/finetune/version_0")
    (checkpoint,) = run.glob("checkpoints/*.ckpt")
    exported = Path(in_process("export", "--ckpt_path", checkpoint).split()[1])
    assert exported == run / f"pretrained-{checkpoint.stem}"
    for name in ("model.safetensors", "chat_template.jinja", "generation_config.json"):
        assert (exported / name).read_bytes() == (run / "pretrained" / name).read_bytes()

    in_process("export", "--ckpt_path", checkpoint, "-c", run / "config.yaml", "--merge_lora=false", "-o", "adapter")
    in_process("fit", "-c", "finetune", *pretrained, "--model.model.name=adapter", "--data.seq_len=32")
    assert Path("runs/finetune/version_1/pretrained/chat_template.jinja").exists()  # the adapter's tokenizer

    alone = checkpoint.rename("alone.ckpt")
    in_process("export", "--ckpt_path", alone)
    assert Path("pretrained-alone/model.safetensors").read_bytes() == (exported / "model.safetensors").read_bytes()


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
