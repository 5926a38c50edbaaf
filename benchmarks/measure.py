"""Exact peak memory, and Markdown tables."""

import gc
import os
import statistics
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


def ratio(times: Sequence[float], reference: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [mine / theirs for mine, theirs in zip(times, reference, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
