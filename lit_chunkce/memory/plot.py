"""Draw memory within one step, and by phase over the steps."""

import os
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from lit_chunkce.memory.step import timeline_peak

_COLOURS = {"forward": "#2471a3", "backward": "#c0392b", "optimizer": "#1e8449"}
_LINES = (
    ("forward_peak_mib", "forward peak", _COLOURS["forward"], "--"),
    ("backward_peak_mib", "backward peak", _COLOURS["backward"], "-"),
    ("optimizer_peak_mib", "optimizer peak", _COLOURS["optimizer"], ":"),
    ("baseline_mib", "between steps", "#555555", "-"),
)
Records = list[Mapping[str, Any]]


def figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install matplotlib") from error
    return Figure


def plot_memory(
    histories: Mapping[str, Iterable[Mapping[str, Any]]], path: str | os.PathLike[str], *, over_steps: bool = True
) -> None:
    """Draw runs side by side on one scale: the memory within each one's highest traced step, with its peak named.

    Args:
        histories: A ``BackwardMemoryMonitor.history`` for each title.
        path: The file to write. Its suffix chooses the format.
        over_steps: Also draw each phase's peak over the steps, below. Records without a timeline get only this.
    """
    runs = {title: list(history) for title, history in histories.items()}
    if not runs or not all(runs.values()):
        raise ValueError("There is nothing to plot: each history needs at least one recorded step.")
    traced = all(any("timeline" in record for record in records) for records in runs.values())
    rows = [_draw_step] * traced + [_draw_run] * (over_steps or not traced)
    figure = figure_class()(figsize=(max(7.5, 5.0 * len(runs)), 0.5 + 3.2 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(runs), sharey="row", squeeze=False)
    handles: dict[str, Any] = {}
    for draw, panels in zip(rows, grid, strict=True):
        for panel, records in zip(panels, runs.values(), strict=True):
            draw(panel, records)
            panel.grid(axis="y", alpha=0.25)
            handles |= {label: handle for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)}
        panels[0].set_ylabel("MiB")
        panels[0].set_ylim(0, 1.18 * max(panel.dataLim.y1 for panel in panels) or 1)  # room for the peak's label
        panels[0].yaxis.set_major_formatter("{x:,g}")
    for panel, title in zip(grid[0], runs, strict=True):
        panel.set_title(title, parse_math=False)
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4, frameon=False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130, bbox_inches="tight")  # "tight" widens the page to whatever the fonts need


def _draw_step(panel: Any, records: Records) -> None:
    record = max((record for record in reversed(records) if "timeline" in record), key=timeline_peak)
    timeline = record["timeline"]
    seconds, sizes = [point[0] for point in timeline], [point[1] for point in timeline]
    for phase, group in groupby(timeline, lambda point: point[2]):
        times = [point[0] for point in group]
        panel.axvspan(times[0], times[-1], color=_COLOURS[phase], alpha=0.13, linewidth=0, label=phase)
    panel.plot(seconds, sizes, color="#222222", linewidth=1.3, drawstyle="steps-post")
    at, peak, phase, place = max(timeline, key=lambda point: point[1])
    share = at / seconds[-1] if seconds[-1] else 0.0
    panel.plot([at], [peak], "o", color=_COLOURS[phase], markersize=5, clip_on=False)
    panel.annotate(
        f"{peak:,.0f} MiB in {phase}" + (f"\n{place}" if place else ""), (at, peak), xytext=(0, 7),
        textcoords="offset points", ha="left" if share < 0.25 else "right" if share > 0.75 else "center",
        fontsize=9, parse_math=False,
    )  # fmt: skip
    panel.set_xlim(0, seconds[-1] or 1)
    panel.set_xlabel(f"seconds into step {record['step']}")


def _draw_run(panel: Any, records: Records) -> None:
    for key, label, colour, style in _LINES:
        steps, values = [record["step"] for record in records], [record.get(key) for record in records]
        panel.plot(steps, values, style, color=colour, label=label, marker="." if len(records) < 50 else "")
    panel.set_xlabel("step")
    panel.xaxis.get_major_locator().set_params(integer=True)
