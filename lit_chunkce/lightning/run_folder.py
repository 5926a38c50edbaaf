"""The folder of one run."""

from pathlib import Path

from lightning.pytorch import Trainer


def run_folder(trainer: Trainer) -> Path:
    """Where the run's ``checkpoints`` folder is by default. Only rank zero knows a logger's run, and nothing waits.

    ``trainer.log_dir`` is this for CSV and TensorBoard. For W&B it is shared by all runs, and for MLflow it is None.
    """
    if not trainer.loggers:
        return Path(trainer.default_root_dir)
    logger = trainer.loggers[0]
    if logger.log_dir:
        return Path(logger.log_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return Path(logger.save_dir or trainer.default_root_dir, str(logger.name), version)
