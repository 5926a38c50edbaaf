"""Run the configs for two devices on the stand-in and on the CPU, in the folder that is given.

The ranks are forked, which saves each of them the imports. They meet over gloo, on loopback.
"""

import os
import sys

import torch.distributed as dist
import torch.multiprocessing

from tests.gpu.runs import FOUR_STEPS, SMALL_GPT, lightning
from tests.standin_cuda import machine

CONFIGS = ("ddp", "fsdp2_tp", "sequence_parallel")


def run_rank(rank, folder):
    os.chdir(folder)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="tests", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    for config in CONFIGS:
        for kind, devices in (("cpu", 0), ("gpu", 2)):
            machine.device_count = devices
            lightning(f"{config}-{kind}", "fit", f"--config={config}", *SMALL_GPT, *FOUR_STEPS, "--model.backend=torch")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=2, start_method="fork")
