"""Draw memory by phase over the steps."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_LINES = (
    ("backward_peak_mib", "backward peak", "#c0392b", "-"),
    ("forward_peak_mib", "forward peak", "#2471a3", "--"),
    ("optimizer_peak_mib", "optimizer peak", "#1e8449", ":"),
    ("baseline_mib", "between steps", "#555555", "-"),
)


def figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install 'lit-chunkce[plot]'") from error
    return Figure


def plot_memory(histories: Mapping[str, Iterable[Mapping[str, Any]]], path: str | os.PathLike[str]) -> None:
    """Write one panel for each titled ``BackwardMemoryMonitor.history``, all on one scale."""
    runs = {title: list(history) for title, history in histories.items()}
    if not runs or not all(runs.values()):
        raise ValueError("There is nothing to plot: each history needs at least one recorded step.")
    figure = figure_class()(figsize=(max(6.0, 4.5 * len(runs)), 3.6), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for panel, (title, records) in zip(panels, runs.items(), strict=True):
        for key, label, colour, style in _LINES:
            steps, values = [record["step"] for record in records], [record.get(key) for record in records]
            panel.plot(steps, values, style, color=colour, label=label, marker="." if len(records) < 50 else "")
        panel.set_title(title, parse_math=False)
        panel.set_xlabel("step")
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("MiB")
    panels[0].set_ylim(bottom=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
