"""Getting the monitor's records from all ranks, and into the loggers."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch import Trainer

_MESSAGE_BYTES = 4096  # room for one rank's record


def from_all_ranks(runner: Trainer | Fabric, record: dict[str, Any]) -> list[dict[str, Any]]:
    """One collective, where ``all_gather_object`` makes two."""
    if runner.world_size == 1:
        return [record]
    text = bytearray(json.dumps(record).encode().ljust(_MESSAGE_BYTES))
    mine = torch.frombuffer(text, dtype=torch.uint8).to(runner.strategy.root_device, non_blocking=True)
    gathered = mine.new_empty(runner.world_size, _MESSAGE_BYTES)
    dist.all_gather(list(gathered), mine)
    return [json.loads(row.numpy().tobytes()) for row in gathered.cpu()]


def log_figures(runner: Trainer | Fabric, figures: dict[str, float], step: int) -> None:
    """``self.log`` would tie these to ``log_every_n_steps``, and repeat stale ones."""
    logged = {f"memory/{name}": value for name, value in figures.items()}
    for logger in runner.loggers:
        logger.log_metrics(logged, step)
    if isinstance(runner, Trainer):
        runner.callback_metrics.update({key: torch.tensor(value, device="cpu") for key, value in logged.items()})


def log_folder(runner: Trainer | Fabric) -> Path:
    """``trainer.log_dir`` would wait for the other ranks, which may never come."""
    fallback = runner.default_root_dir if isinstance(runner, Trainer) else "."
    return Path(next((logger.log_dir for logger in runner.loggers if logger.log_dir), fallback))


def keep_highest_timeline(history: Iterable[dict[str, Any]]) -> None:
    """A timeline has about a thousand points, so of the older records only the highest keeps its own."""
    for record in sorted((record for record in history if "timeline" in record), key=timeline_peak)[:-1]:
        del record["timeline"]


def timeline_peak(record: Any) -> float:
    return float(max(point[1] for point in record["timeline"]))
