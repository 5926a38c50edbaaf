"""Interleaved timing, exact peak memory and Markdown tables."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.profiler import ProfilerActivity

MIB = 2**20


def peak_bytes(run: Callable[[], object], device: str = "cpu") -> int:
    """The most tensor memory that ``run`` holds at once, above what existed before."""
    gc.collect()
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # Allocations only, and no operations, so that the same run can be timed.
    config, activities = torch.autograd.profiler.profile(profile_memory=True).config(), {ProfilerActivity.CPU}
    torch.autograd._prepare_profiler(config, activities)
    torch.autograd._enable_profiler(config, activities, {torch._C._profiler.RecordScope.TORCHSCRIPT_FUNCTION})
    try:
        run()
    finally:
        events = [event for event in torch.autograd._disable_profiler().events() if event.name() == "[memory]"]
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    return peak


def time_and_peak(run: Callable[[], object], device: str = "cpu") -> tuple[float, int]:
    taken: list[float] = []
    peak = peak_bytes(lambda: taken.append(seconds(run, device)), device)
    return taken[0], peak


def seconds(run: Callable[[], object], device: str = "cpu") -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def interleave(runs: dict[str, Callable[[], object]], rounds: int, device: str = "cpu") -> dict[str, list[float]]:
    """Each round runs every contender once, in alternating order, so that a drift in speed hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in list(runs)[:: -1 if (rounds - number) % 2 else 1]:
            times[name].append(seconds(runs[name], device))
    return times


def ratio(times: Sequence[float], reference: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [mine / theirs for mine, theirs in zip(times, reference, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def report(runs: dict[str, Callable[[], object]], gradient_bytes: int, rounds: int, device: str = "cpu") -> str:
    """A table of time and memory. The first run is the reference. The first round also measures memory."""
    times, peaks, failed = {}, {}, []
    for name, run in runs.items():
        try:
            if device == "cuda" or "compile" in name:
                run()
            first, peaks[name] = time_and_peak(run, device)
            times[name] = [first]
        except Exception as error:
            if name.startswith("lit_chunkce"):
                raise
            failed.append([name, f"failed: {type(error).__name__}", "", "", ""])
    for name, later in interleave({name: runs[name] for name in times}, rounds - 1, device).items():
        times[name] += later
    reference = next(iter(times))
    rows = [
        [name, f"{statistics.median(taken) * 1000:,.1f}", ratio(taken, times[reference]),
         f"{peaks[name] / MIB:,.0f}", f"{max(0, peaks[name] - gradient_bytes) / MIB:,.0f}"]
        for name, taken in times.items()
    ]  # fmt: skip
    return table(["Method", "ms", f"x {reference} (range)", "Peak MiB", "Scratch MiB"], rows + failed)
