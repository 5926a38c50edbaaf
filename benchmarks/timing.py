"""Time several contenders in one interleaved run.

A shared CPU's speed can halve within seconds, which is less than one call takes. So on the CPU each contender runs in
a process of its own, and they take turns of 50 ms. A program that uses this must call ``one_thread_until_timed`` first.
"""

import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from benchmarks.measure import MIB, peak_bytes, ratio, table

Runs = dict[str, Callable[[], object]]
TURN = 0.05
THREADS = torch.get_num_threads()


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    peak: int = 0
    error: str = ""


def one_thread_until_timed() -> None:
    """OpenMP's threads do not survive a fork, so only the children may start them."""
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def interleave(
    runs: Runs, rounds: int, device: str = "cpu", warm_ups: Runs | None = None, with_peak: bool = True
) -> dict[str, Timing]:
    return _on_a_gpu(runs, rounds) if device == "cuda" else _in_turns(runs, rounds, warm_ups or {}, with_peak)


def fastest(runs: Runs, device: str = "cpu") -> str:
    timings = interleave(runs, 6, device, with_peak=False)
    return min(timings, key=lambda name: sum(timings[name].seconds) or float("inf"))


def report(runs: Runs, gradient_bytes: int, rounds: int, device: str = "cpu") -> str:
    """A table of time and memory. The first run is the reference."""
    timings = interleave(runs, rounds, device, {name: run for name, run in runs.items() if "compile" in name})
    reference, rows = next(iter(runs)), []
    for name, timing in timings.items():
        if timing.error and (name == reference or name.startswith("lit_chunkce")):
            raise RuntimeError(f"{name} failed: {timing.error}")
        if timing.error:
            rows.append([name, f"failed: {timing.error[:60]!r}", "", "", ""])
            continue
        taken = f"{statistics.median(timing.seconds) * 1000:,.1f}"
        memory = [f"{size / MIB:,.0f}" for size in (timing.peak, max(0, timing.peak - gradient_bytes))]
        rows.append([name, taken, ratio(timing.seconds, timings[reference].seconds), *memory])
    return table(["Method", "ms", f"x {reference} (range)", "Peak MiB", "Scratch MiB"], rows)


def _on_a_gpu(runs: Runs, rounds: int) -> dict[str, Timing]:
    timings = {name: Timing() for name in runs}
    for name, run in runs.items():
        try:
            for _ in range(3):  # a CUDA graph is recorded at the second call
                run()
            timings[name].peak = peak_bytes(run, "cuda")
        except Exception as error:
            timings[name].error = f"{type(error).__name__}: {error}"
    for _ in range(rounds):
        for name in (name for name in runs if not timings[name].error):
            torch.cuda.synchronize()
            start = time.perf_counter()
            runs[name]()
            torch.cuda.synchronize()
            timings[name].seconds.append(time.perf_counter() - start)
    return timings


def _contend(run, warm_up, rounds, with_peak, pipe) -> None:
    def timed() -> None:
        pipe.send(None)
        pipe.recv()
        run()
        pipe.send(None)
        pipe.recv()

    try:
        torch.set_num_threads(THREADS)
        if warm_up is not None:
            warm_up()
        peak = peak_bytes(run) if with_peak else 0  # apart, because the profiler slows small operations
        for _ in range(rounds):
            timed()
        pipe.send(peak)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


def _in_turns(runs: Runs, rounds: int, warm_ups: Runs, with_peak: bool) -> dict[str, Timing]:
    context, timings, children = multiprocessing.get_context("fork"), {name: Timing() for name in runs}, {}

    def receive(name: str) -> object:
        message = children[name][1].recv()
        if isinstance(message, str):
            timings[name].error = message
        return message

    def working() -> list[str]:
        return [name for name in runs if not timings[name].error]

    try:
        for name, run in runs.items():
            ours, theirs = context.Pipe()
            arguments = (run, warm_ups.get(name), rounds, with_peak, theirs)
            children[name] = context.Process(target=_contend, args=arguments), ours
            children[name][0].start()
            theirs.close()
            ours.poll(None)  # one at a time, so that their peaks do not add up
        for _ in range(rounds):
            for name in working():
                receive(name)  # it is ready
            pending = working()
            for name in pending:
                os.kill(children[name][0].pid, signal.SIGSTOP)
                children[name][1].send(None)
                timings[name].seconds.append(0.0)
            while pending:
                name = pending.pop(0)
                process, pipe = children[name]
                start = time.perf_counter()
                os.kill(process.pid, signal.SIGCONT)
                done = pipe.poll(TURN)
                os.kill(process.pid, signal.SIGSTOP)
                timings[name].seconds[-1] += time.perf_counter() - start
                if done:
                    receive(name)
                else:
                    pending.append(name)
            for name in working():
                os.kill(children[name][0].pid, signal.SIGCONT)
                children[name][1].send(None)
        for name in working():
            timings[name].peak = receive(name)
    finally:
        for process, _ in children.values():
            process.kill()
            process.join()
    return timings
