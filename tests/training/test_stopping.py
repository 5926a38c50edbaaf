"""Signals, in one process and on two ranks. They go only to this process and to those that a test forks."""

import multiprocessing.connection
import os
import signal
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks import stop_sweep as sweep
from lit_chunkce import GPT, ChunkedLMModule, ParallelGPTModule
from lit_chunkce.data.sampling import outlive_stop_signals
from lit_chunkce.lightning.resuming.stopping import RecentCheckpoint
from lit_chunkce.pretrained.checkpoint import read_checkpoint
from tests.toys import Plain, loader, make_batch, trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and process groups")
ROWS = [{"input_ids": (torch.arange(6) * (row + 1)) % 17} for row in range(8)]


def fit(*callbacks, **options):
    runner = trainer(callbacks=list(callbacks), enable_checkpointing=True, **options)
    runner.fit(ChunkedLMModule(Plain()), loader([make_batch()] * 4))
    return runner


def in_batch(index, *numbers):
    def send(trainer, *_):
        for number in numbers if trainer.fit_loop.batch_idx == index else ():
            signal.raise_signal(number)

    return LambdaCallback(on_before_backward=send)


def saved_step(path="checkpoints/recent.ckpt"):
    return torch.load(path, weights_only=True)["global_step"]


def test_repeated_signals_only_ask_and_the_users_handler_still_runs():
    heard = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        with pytest.raises(SystemExit, match="143"):
            fit(in_batch(1, signal.SIGTERM, signal.SIGTERM, signal.SIGINT), ModelCheckpoint(save_on_exception=True))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert heard == [signal.SIGTERM] * 2
    assert saved_step() == saved_step("checkpoints/epoch=0-step=2.ckpt") == 2


def test_a_second_ctrl_c_leaves_at_once_and_writes_nothing():
    saver = ModelCheckpoint(filename="only", every_n_train_steps=2, save_on_exception=True)
    with pytest.raises(SystemExit, match="130"):
        fit(in_batch(3, signal.SIGINT, signal.SIGINT), saver)
    assert os.listdir("checkpoints") == ["only.ckpt"]
    assert saved_step("checkpoints/only.ckpt") == 2


def test_without_checkpointing_and_in_evaluation_a_signal_just_ends_the_run():
    with pytest.raises(SystemExit, match="130"):
        trainer(callbacks=[in_batch(0, signal.SIGINT)]).fit(ChunkedLMModule(Plain()), loader([make_batch()] * 2))
    terminate = LambdaCallback(on_test_batch_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer(callbacks=[terminate]).test(ChunkedLMModule(Plain()), loader([make_batch()]))
    assert os.listdir() == []


def test_a_process_that_a_hook_forks_can_still_be_terminated():
    def fork_and_terminate(*_):
        context = multiprocessing.get_context("fork")
        is_running = context.Event()
        child = context.Process(target=lambda: (is_running.set(), time.sleep(60)))
        child.start()
        is_running.wait()
        child.terminate()
        child.join()
        assert child.exitcode == 143

    assert fit(LambdaCallback(on_train_start=fork_and_terminate)).global_step == 4


def test_the_timed_checkpoint():
    fit(RecentCheckpoint("often", minutes=0))
    assert saved_step("often/recent.ckpt") == 4
    fit(RecentCheckpoint("seldom", minutes=30))
    assert not Path("seldom").exists()


def test_slurms_requeue_signal_waits_for_the_end_of_the_step(monkeypatch):
    for name, value in {"JOB_ID": "7", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as scontrol:
        fit(in_batch(0, signal.SIGUSR1), accumulate_grad_batches=2, plugins=[SLURMEnvironment()])
    scontrol.assert_called_once_with(["scontrol", "requeue", "7"])
    assert saved_step("hpc_ckpt_1.ckpt") == 1


def in_own_group(function, *arguments, ranks=1):
    """Call ``function`` in forked processes, which form a process group of their own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")
    grouped = context.Event()

    def run(rank):
        grouped.wait()
        assert os.getpgrp() != os.getpgid(os.getppid())
        if ranks > 1:
            os.environ.update(
                MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="tests",
                RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2",
            )  # fmt: skip
        function(*arguments)

    processes = [context.Process(target=run, args=(rank,)) for rank in range(ranks)]
    try:
        for process in processes:
            process.start()
            os.setpgid(process.pid, processes[0].pid)
        grouped.set()
        multiprocessing.connection.wait([process.sentinel for process in processes], timeout=300)
        for process in processes:
            process.join(30)
        assert [process.exitcode for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def stop_and_resume(folder, options, cases, **how):
    """Each case is a hook, the batches begun, a signal, and the rank that sends it to itself or to the group."""
    unbroken = sweep.fit(folder, options(), **how)
    for hook, batches, number, sender, to_group in cases:

        def send(trainer, probe, place=(hook, batches), number=number, sender=sender, to_group=to_group):
            if probe.hooks.count(place) == 1 and probe.hooks[-1] == place and trainer.global_rank == sender:
                os.killpg(os.getpgrp(), number) if to_group else os.kill(os.getpid(), number)
                time.sleep(0.1)  # for a worker to die, if it is going to

        stopped = sweep.fit(folder, options(), send, **how)
        assert stopped.status == 128 + number
        resumed = sweep.fit(folder, options(), checkpoint=folder / "recent.ckpt", **how)
        sweep.check_same_end(resumed, unbroken, stopped.probe.validations)
        assert resumed.probe.batches


@pytest.mark.parametrize("worker_init_fn", [outlive_stop_signals, None])
def test_a_signal_that_reaches_the_loaders_workers_too(tmp_path, worker_init_fn):
    def data(_):
        return StatefulDataLoader(ROWS, 1, num_workers=1, worker_init_fn=worker_init_fn), DataLoader(ROWS, 8)

    def check():
        cases = [("on_train_batch_start", 5, signal.SIGTERM, 0, True)]
        stop_and_resume(tmp_path, lambda: {"max_epochs": 1, "accumulate_grad_batches": 4}, cases, data=data)

    in_own_group(check)


def test_two_ranks_under_ddp(tmp_path):
    def check():
        options = sweep.SETTINGS["by step, accumulating 3"] | {"devices": 2, "strategy": "ddp"}
        cases = [
            ("on_after_backward", 2, signal.SIGTERM, 1, False),
            ("on_train_batch_end", 8, signal.SIGINT, 0, False),
            ("on_validation_batch_start", 8, signal.SIGINT, 1, True),
            ("on_before_optimizer_step", 6, signal.SIGTERM, 0, True),
            ("on_sanity_check_start", 0, signal.SIGTERM, 1, False),
        ]
        stop_and_resume(tmp_path, lambda: options, cases)
        sweep.sweep_checkpoints(tmp_path, options, slice(17, None, 40))

        # As on GPUs: the vote gets a group of its own, and nothing else is sent between the steps.
        with (
            mock.patch(
                "lit_chunkce.lightning.resuming.stopping.dist", wraps=dist, group=dist.group, ReduceOp=dist.ReduceOp
            ) as ours,
            mock.patch("torch.distributed.broadcast") as broadcast,
        ):
            ours.get_backend.return_value = "nccl"
            sweep.fit(tmp_path, {"devices": 2, "strategy": "ddp", "max_steps": 3, "limit_val_batches": 0})
        ours.new_group.assert_called_once_with(backend="gloo")
        assert [call.args[0].device.type for call in ours.all_reduce.call_args_list] == ["cpu"] * 4  # 3, and the end
        broadcast.assert_not_called()

    in_own_group(check, ranks=2)
    with pytest.warns(UserWarning, match="saved by 2 ranks, and this run has 1"):
        sweep.fit(tmp_path, {"max_steps": 1}, checkpoint=tmp_path / "17.ckpt")


def test_two_ranks_with_a_sharded_checkpoint(tmp_path):
    def options(sharded=True):
        strategy = ModelParallelStrategy(
            data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=sharded
        )
        return {"devices": 2, "strategy": strategy, "max_steps": 3, "accumulate_grad_batches": 2}

    def module():
        return ParallelGPTModule(GPT(17, 8, 1, 2), learning_rate=0.05)

    def check():
        for sharded, batches in [(True, 1), (False, 2), (True, 3)]:  # each replaces the one before
            cases = [("on_before_backward", batches, signal.SIGTERM, 1, False)]
            stop_and_resume(tmp_path, lambda sharded=sharded: options(sharded), cases, module=module)
            assert (tmp_path / "recent.ckpt").is_dir() == sharded
        dist.barrier()
        if dist.get_rank() == 0:
            assert sorted(os.listdir(tmp_path)) == ["cache", "recent.ckpt"]
            (tmp_path / "recent.ckpt").rename(tmp_path / ".recent.ckpt.previous")  # a kill between the two renames
            assert read_checkpoint(tmp_path / "recent.ckpt")["global_step"] == 2
            shard = tmp_path / ".recent.ckpt.previous/__1_0.distcp"
            shard.write_bytes(shard.read_bytes()[:-64] + bytes(64))
        dist.barrier()
        with pytest.raises(ValueError, match=r"recent.ckpt.previous is damaged.*__1_0.distcp"):
            sweep.fit(tmp_path, options(), checkpoint=tmp_path / "recent.ckpt", module=module)
        with pytest.raises(IsADirectoryError, match="holds something else"):
            sweep.fit(tmp_path, options(), lambda trainer, _: trainer.save_checkpoint("cache"), module=module)

    in_own_group(check, ranks=2)
