"""The config.yaml that a run of an earlier release saved."""

from pathlib import Path
from typing import Any


def is_of_a_run(config: dict[str, Any]) -> bool:
    """Whether a command wrote it. People leave out the arguments of the Trainer's method."""
    return {"ckpt_path", "weights_only"} <= config.keys()


def upgrade_config(config: dict[str, Any], file: Path) -> dict[str, Any]:
    """Before ``checkpoint_folder``, a fit's config was known by its keys and by the files beside it."""
    is_of_fit = "ckpt_path" in config and not {"verbose", "return_predictions"} & config.keys()
    is_in_run = any((file.parent / name).exists() for name in ("checkpoints", "hparams.yaml"))
    if "checkpoint_folder" in config or not (is_of_fit and is_in_run and file.name == "config.yaml"):
        return config
    callbacks = (config.get("trainer") or {}).get("callbacks") or []
    given = [(callback.get("init_args") or {}).get("dirpath") for callback in callbacks if isinstance(callback, dict)]
    return config | {"checkpoint_folder": next(filter(None, given), str(file.parent / "checkpoints"))}
