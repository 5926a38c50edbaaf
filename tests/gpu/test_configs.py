"""Each shipped config on the device, against the same run on the CPU."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loops import _TrainingEpochLoop

pytest.importorskip("jsonargparse")
pytest.importorskip("lit_chunkce.data")

from tests.gpu.runs import FOUR_STEPS, SMALL_GPT, lightning, logged, pretrained_flags
from tests.gpu.two_ranks import CONFIGS
from tests.gpu.waits import count_waits
from tests.standin_cuda import machine
from tests.standin_cuda.kernels import calls

pytestmark = pytest.mark.gpu
TRAINING = ("train/loss", "val/loss", "train/grad_norm", "train/tokens_seen")
# Twice bfloat16's step for a loss, which is a mean over many tokens. A gradient's norm gathers more rounding.
IN_BFLOAT16 = {"train/grad_norm": 5e-2, "train/tokens_seen": 0}


def assert_agrees(found, expected, precision):
    assert found.keys() == expected.keys()
    for (key, step), value in expected.items():
        tolerance = 1e-4 if precision == "32-true" else IN_BFLOAT16.get(key, 2**-7)
        if precision != "32-true" and key == "train/grad_norm" and step:
            continue  # Adam's first steps take each gradient's sign, so these are gradients at other weights
        assert found[key, step] == pytest.approx(value, rel=tolerance), (key, step, precision)


def finetune(files):
    return [
        "fit",
        "--config=finetune",
        *pretrained_flags(files),
        "--data.val_fraction=0.1",
        "--model.learning_rate=3e-3",
    ]


def commands(files):
    scored = ["val/loss", "val/loss/chat", "val/loss/notes", "val/tokens", "val/bits_per_byte"]
    return {
        "long_ctx": (["fit", "--config=long_ctx", *SMALL_GPT, *FOUR_STEPS], TRAINING),
        "finetune": ([*finetune(files), *FOUR_STEPS], TRAINING),
        "lora": ([*finetune(files), *FOUR_STEPS, "--model.model.lora_rank=2", "--model.chunk_backbone=true"], TRAINING),
        "extend": (["fit", "--config=extend", *finetune(files)[2:], *FOUR_STEPS], TRAINING),
        "evaluate": (
            ["validate", "--config=evaluate", *pretrained_flags(files), "--trainer.limit_val_batches=6"],
            scored,
        ),
    }


@pytest.mark.parametrize("name", ["long_ctx", "finetune", "lora", "extend", "evaluate"])
def test_a_config_agrees_with_the_cpu(files, name):
    command, keys = commands(files)[name]
    expected = logged(lightning("cpu", *command, "--trainer.accelerator=cpu"), *keys)
    assert_agrees(logged(lightning("float32", *command, "--trainer.precision=32-true"), *keys), expected, "32-true")
    calls.clear()
    assert_agrees(logged(lightning("default", *command), *keys), expected, "bf16-mixed")
    if machine.installed:  # the run took CUDA's own kernels
        assert calls["_flash_attention_forward"]
        assert calls["addmm.dtype_out"] or name == "evaluate"


@pytest.mark.triton
def test_a_config_through_the_triton_kernels(files, recwarn):
    command = ["fit", "--config=long_ctx", *SMALL_GPT, "--data.seq_len=16", "--trainer.max_steps=3"]
    command += ["--trainer.limit_val_batches=0"]
    runs = lightning("cpu", *command, "--trainer.accelerator=cpu"), lightning("gpu", *command, plot=True)
    expected, found = (logged(run, "train/loss", "train/grad_norm") for run in runs)
    assert_agrees(found, expected, "bf16-mixed")
    assert not [warning for warning in recwarn if "slower torch back end" in str(warning.message)]


def test_the_second_gpu_alone(files, two_gpus):
    command = [*finetune(files), *FOUR_STEPS, "--trainer.precision=32-true"]
    expected = logged(lightning("cpu", *command, "--trainer.accelerator=cpu"), *TRAINING)
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_allocated(0)
    assert_agrees(logged(lightning("gpu", *command, "--trainer.devices=[1]"), *TRAINING), expected, "32-true")
    assert torch.cuda.max_memory_allocated(0) == before


def test_a_stop_and_a_resume_with_dropout(files, monkeypatch):
    command = [*finetune(files), *FOUR_STEPS, '--model.model.model_options={"attention_dropout": 0.2}']
    unbroken = logged(lightning("unbroken", *command), "train/loss")
    advance = _TrainingEpochLoop.advance

    def stop_in_the_third_step(loop, fetcher):
        if loop.global_step == 2:
            signal.raise_signal(signal.SIGTERM)
        advance(loop, fetcher)

    with monkeypatch.context() as patch:
        patch.setattr(_TrainingEpochLoop, "advance", stop_in_the_third_step)
        with pytest.raises(SystemExit):
            lightning("stopped", *command)
    newest = max(Path("runs/stopped").rglob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns)
    resumed = logged(lightning("resumed", *command, f"--ckpt_path={newest}"), "train/loss")
    assert list(resumed) == [("train/loss", 3)]
    assert resumed["train/loss", 3] == pytest.approx(unbroken["train/loss", 3], rel=0 if machine.installed else 1e-3)


@pytest.mark.parametrize(
    ("name", "packing"),
    [("long_ctx", True), ("long_ctx", False), ("finetune", True), ("finetune", False), ("lora", True)],
)
def test_only_a_logged_step_waits_and_only_once(files, monkeypatch, name, packing):
    starts, advance = [], _TrainingEpochLoop.advance
    monkeypatch.setattr(_TrainingEpochLoop, "advance", lambda *args: starts.append(len(waits)) or advance(*args))
    accumulate = 2 if name == "lora" else 1
    flags = [f"--data.packing={packing}", "--data.batch_size=2", f"--trainer.accumulate_grad_batches={accumulate}"]
    flags += ["--trainer.max_steps=7", "--trainer.log_every_n_steps=3", "--trainer.limit_val_batches=0"]
    with count_waits() as waits:
        folder = lightning("gpu", *commands(files)[name][0], *flags, "--data.seq_len=96")
    by_step = [waits[start:end] for start, end in itertools.pairwise(starts[::accumulate])]
    # The first step examines the model, and the last one goes on into the end of the run.
    assert [len(step) for step in by_step[1:]] == [0, 1, 0, 0, 1], by_step[1:]
    assert {2, 5} <= {step for _, step in logged(folder, "train/loss", "train/grad_norm")}


@pytest.mark.standin
def test_the_configs_for_two_devices_agree_with_the_cpu(files, tmp_path):
    command = [sys.executable, "-m", "tests.standin_cuda", "tests.gpu.two_ranks", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-6000:]
    for config in CONFIGS:
        expected, found = (logged(Path("runs", f"{config}-{kind}", "version_0"), *TRAINING) for kind in ("cpu", "gpu"))
        assert_agrees(found, expected, "bf16-mixed")
