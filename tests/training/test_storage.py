"""The last good checkpoint survives, and a damaged one is refused."""

import errno
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from lit_chunkce import GPT, ChunkedLMModule
from lit_chunkce.lightning.resuming.storage import check_checkpoint
from tests.toys import loader, make_batch, trainer

PATH = Path("saved/only.ckpt")


def fit(checkpoint=None, **options):
    saver = ModelCheckpoint("saved", "only", every_n_train_steps=1, enable_version_counter=False)
    runner = trainer(callbacks=[saver], enable_checkpointing=True, **options)
    runner.fit(ChunkedLMModule(GPT(64, 32, 1, 1)), loader([make_batch()]), ckpt_path=checkpoint)


def in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(300)
    return process.exitcode


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_kill_while_the_file_is_written(monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE")
    fit()
    good = PATH.read_bytes()

    def die_half_way():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2,) * 2)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel ends the process inside the write, as SIGKILL does
        fit()

    assert in_a_fork(die_half_way) == -signal.SIGXFSZ
    assert PATH.read_bytes() == good
    assert len(os.listdir("saved")) == 2 - has_unnamed_files
    resumed = trainer(max_epochs=2, plugins=[AsyncCheckpointIO()])  # it saves elsewhere
    resumed.fit(ChunkedLMModule(GPT(64, 32, 1, 1)), loader([make_batch()]), ckpt_path=PATH)
    assert os.listdir("saved") == ["only.ckpt"]


def test_a_full_disk():
    fit()
    good = PATH.read_bytes()

    def run_out_of_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2,) * 2)
        with pytest.raises(OSError, match=r"Could not write .*only.ckpt") as raised:
            fit()
        assert raised.value.errno == errno.EFBIG

    assert in_a_fork(run_out_of_room) == 0
    assert PATH.read_bytes() == good
    assert os.listdir("saved") == ["only.ckpt"]


def test_a_damaged_checkpoint_is_refused_by_name():
    fit()
    good, refusal = PATH.read_bytes(), r"only.ckpt is damaged"
    zeroed = [good[:start] + bytes(4096) + good[start + 4096 :] for start in range(0, len(good) - 4096, 4001)]
    cut = [good[:length] for length in (0, 1, 100, len(good) // 2, len(good) - 30)]
    for damaged in [*cut, *zeroed, zeroed[len(zeroed) // 4]]:
        if damaged != good:
            PATH.write_bytes(damaged)
            with pytest.raises(ValueError, match=refusal):
                check_checkpoint(PATH)
    with pytest.raises(ValueError, match=refusal):
        fit(PATH)
    with pytest.raises(ValueError, match=refusal):
        trainer().validate(ChunkedLMModule(GPT(64, 32, 1, 1)), loader([make_batch()]), ckpt_path=PATH)
    with pytest.raises(ValueError, match=refusal):
        ChunkedLMModule.load_from_checkpoint(PATH, model=GPT(64, 32, 1, 1))


def test_files_without_checksums_still_open():
    fit()
    checkpoint = torch.load(PATH, weights_only=True)
    torch.save(checkpoint, "old.ckpt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(checkpoint, "unchecked.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    for path in ("old.ckpt", "unchecked.ckpt"):
        fit(path, max_epochs=2)
        assert torch.load(PATH, weights_only=True)["global_step"] == 2
