"""Getting the monitor's records into the loggers."""

from pathlib import Path

import torch
from lightning.fabric import Fabric
from lightning.pytorch import Trainer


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
