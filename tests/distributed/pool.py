"""Real processes over gloo on loopback, started once and shared between cases."""

import datetime
import importlib
import multiprocessing.connection
import os
import socket
import traceback
import warnings

import torch
import torch.distributed as dist

TIMEOUT = 120
PRELOADED = ["lit_chunkce", "torch.distributed.checkpoint.state_dict", "transformers.modeling_utils", "peft", "pytest"]


def _serve(rank, size, port, connection, folder, environment):
    os.environ.update(environment)
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="tests"
    )
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
    )
    os.chdir(folder)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=TIMEOUT))
    while job := connection.recv():
        module, name, arguments = job
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name)(*arguments)
            connection.send("")
        except BaseException:
            connection.send(f"rank {rank}:\n{traceback.format_exc()}")


class Pool:
    def __init__(self, size, folder):
        self.size, self.folder, self.workers = size, folder, []

    def run(self, function, *arguments):
        """Call ``function`` on every rank. It asserts for itself."""
        if not self.workers:
            self._start()
        waiting = [connection for _, connection in self.workers]
        for connection in waiting:
            connection.send((function.__module__, function.__name__, arguments))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            failure = ready[0].recv() if ready else "timed out"
            if failure:  # the other ranks may be stuck in a collective
                self.close()
                raise AssertionError(failure)
            waiting.remove(ready[0])

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []

    def _start(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("forkserver")  # the imports take seconds, and all ranks share them
        context.set_forkserver_preload(PRELOADED)
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, port, theirs, self.folder, dict(os.environ))
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            self.workers.append((process, ours))
