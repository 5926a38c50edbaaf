"""Which checkpoint a command means: ``--ckpt_path last``, or the one of the run whose config.yaml it was given."""

import hashlib
import json
import os
import pickle
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_info

from lit_chunkce._compat.fit_loop import last_saved_step
from lit_chunkce._stored.configs import upgrade_config
from lit_chunkce._stored.identity import IDENTITY_KEY
from lit_chunkce.lightning.resuming.identity import changed_inputs
from lit_chunkce.lightning.resuming.model_settings import differences, plain
from lit_chunkce.lightning.resuming.saved_classes import without_privileges
from lit_chunkce.lightning.run_folder import run_folder

_KEY = "lit_chunkce_experiment"
_SETTINGS_KEY = "lit_chunkce_run_settings"
_SCORING = ("validate", "test", "predict", "export")
# A run may go on with other values of these, and of our data modules' arguments that are not in _DATA.
_FREE = ("gradient_checkpointing", "attn_implementation", "lora_dropout", "batch_size", "num_workers")
_DATA = ("sources", "fields", "tokenizer", "vocab_size", "chat_template", "chat_template_kwargs", "eos_token")
# Arguments of the module and the data that the experiment covers, or that leave the weights as they are.
_NOT_SETTINGS = ("model", "metrics", "cache_dir", "test_windows", "test_stride", *_FREE, *_DATA)
_NUMBERED = ("CSVLogger", "TensorBoardLogger")  # the loggers whose runs are version_0, version_1 and so on


class SaveRunConfig(SaveConfigCallback):
    """Writes config.yaml into the run's own folder under any logger, and marks the run's checkpoints as its own."""

    def __init__(self, parser: Any, config: Namespace, is_last: bool) -> None:
        super().__init__(parser, config, overwrite=True)
        self.is_last = is_last  # whether --ckpt_path was "last"
        self._resumed: tuple[int, list[str]] = (0, [])  # the step of "last", and the settings that were others then

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or run_folder(trainer) / "checkpoints"
        self.config.checkpoint_folder = os.path.abspath(folder) if stage == "fit" else None
        self.save_to_log_dir = not trainer.loggers or type(trainer.loggers[0]).__name__ in _NUMBERED
        super().setup(trainer, pl_module, stage)

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self.save_to_log_dir:
            (folder := run_folder(trainer)).mkdir(parents=True, exist_ok=True)
            self.parser.save(self.config, folder / "config.yaml", skip_none=False, overwrite=True, multifile=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = _experiment(config := self.config.as_dict())
        checkpoint[_SETTINGS_KEY] = _settings(config)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not (self.is_last and trainer.state.fn == "fit"):
            return
        others = differences(checkpoint.get(_SETTINGS_KEY, {}), _settings(self.config.as_dict()))
        self._resumed = (checkpoint["global_step"], others)
        if changed := changed_inputs(trainer, checkpoint):
            raise ValueError(
                f"The last checkpoint is not of this run: the contents of {changed} have changed. Leave --ckpt_path "
                f"out to start a new run, or give --ckpt_path {trainer.ckpt_path} to go on from it."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The config stands for the run's last weights, and a saver's interval may have ended before them."""
        savers = [one for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint) and _keeps_last(one)]
        if not savers or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if all(last_saved_step(saver) != trainer.global_step for saver in savers):
            path = os.path.join(savers[0].dirpath or "", "recent.ckpt")
            trainer.save_checkpoint(path, weights_only=savers[0].save_weights_only)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, others = self._resumed
        if others and step == trainer.global_step:
            raise ValueError(
                f"The last checkpoint's run is finished, and had other settings: {'; '.join(others[:4])}. Leave "
                "--ckpt_path out to start a new run, or raise max_epochs or max_steps to train that one further."
            )


def _keeps_last(saver: ModelCheckpoint) -> bool:
    return bool(saver.save_last or saver.save_top_k < 0 or (saver.save_top_k and saver.monitor is None))


def choose_checkpoint(settings: Namespace, command: str, is_typed: bool) -> str | None:
    """The ``ckpt_path`` that the command should use. ``is_typed`` says whether it was on the command line."""
    path: str | None = settings.get("ckpt_path")
    if command in _SCORING and not is_typed and (saved := _saved_config(settings)) and saved["ckpt_path"] == path:
        return _last_of_run(saved)
    return _last(settings.as_dict(), command) if path == "last" else path


def _last(config: dict[str, Any], command: str) -> str:
    """Lightning would look only in the new run's empty folder, or take another experiment's file."""
    folders, is_reused = _folders(config["trainer"])
    own = _experiment(config)
    if command != "fit":  # these may leave the data out
        own = {key: value for key, value in own.items() if value is not None}
    found, other = _newest(folders, config, own)
    if found is not None:
        rank_zero_info(f"The last checkpoint is {found}")
        return str(found)
    is_remote = any("://" in str(saver.get("dirpath")) for saver in _savers(config["trainer"]))
    if (other and is_reused) or (command in _SCORING and not is_remote):
        problem = other or "There is no checkpoint in these settings' folders."
        raise ValueError(f"--ckpt_path last finds none of this run. {problem} Name a checkpoint, or another folder.")
    if other:
        rank_zero_info(f"{other} This run starts from the beginning.")
    return "last"


def _last_of_run(config: dict[str, Any]) -> str:
    folder, savers = Path(config["checkpoint_folder"]), _savers(config["trainer"])
    found, other = _newest([folder], config, _experiment(config))
    way_out = "Give --ckpt_path: a checkpoint, or null for the model as it was before training."
    if not (found or other) and config["ckpt_path"] not in (None, "last") and not folder.exists():
        # A resumed run that has saved nothing since.
        found = Path(config["ckpt_path"])
    elif found is None:
        raise ValueError(f"This is the config of a run, and {folder} has no checkpoint of it. {other} {way_out}")
    elif savers and all(one.get("monitor") and not one.get("save_last") and one["save_top_k"] >= 0 for one in savers):
        raise ValueError(f"This config's run kept its best weights, such as {found}, and not its last. {way_out}")
    rank_zero_info(f"The run's last checkpoint is {found}")
    return str(found)


def _saved_config(settings: Namespace) -> dict[str, Any] | None:
    """The last --config that a fit wrote, as it is in its file."""
    for file in reversed([Path(str(given)) for given in settings.get("config") or () if os.path.isfile(str(given))]):
        config = upgrade_config(yaml.safe_load(file.read_bytes()) or {}, file)
        if config.get("checkpoint_folder"):
            beside = file.with_name("checkpoints")  # the run's folder may have moved
            is_beside = file.name == "config.yaml" and Path(config["checkpoint_folder"]).name == beside.name
            return (
                {"ckpt_path": None} | config | ({"checkpoint_folder": beside} if is_beside and beside.is_dir() else {})
            )
    return None


def _folders(trainer: dict[str, Any]) -> tuple[list[Path], bool]:
    """Where earlier runs with these settings have their checkpoints, and whether this run will write there too."""
    if folders := [Path(saver["dirpath"]).expanduser() for saver in _savers(trainer) if saver.get("dirpath")]:
        return folders, True
    name, given = _class_and_arguments(logger := _logger(trainer))
    default_root = Path(trainer.get("default_root_dir") or ".")
    root, version = Path(given.get("save_dir") or default_root), given.get("version")
    if logger is False:
        return [default_root / "checkpoints"], True
    if name and name not in _NUMBERED:  # W&B and MLflow name the folders after their own ids
        run = str(version or given.get("id") or given.get("run_id") or "*")
        return [folder for one in {root, default_root} for folder in one.glob(f"*/{run}/checkpoints")], run != "*"
    runs = root / (given.get("name", "lightning_logs") or "")
    if version is None:
        return list(runs.glob("version_*/checkpoints")), False
    return [runs / (version if isinstance(version, str) else f"version_{version}") / "checkpoints"], True


def _newest(folders: list[Path], config: dict[str, Any], own: dict[str, Any]) -> tuple[Path | None, str]:
    """The newest checkpoint of the experiment ``own``. If there is none, a sentence on the newest of another.

    Among the runs of a sweep, it is of the run that has had this config's settings, if one has.
    """
    # With save_last, the other files may be the best weights alone.
    has_last = any(saver.get("save_last") for saver in _savers(config["trainer"]))
    patterns = ("last*.ckpt", "recent.ckpt") if has_last else ("[!.]*.ckpt",)
    found = [path for folder in folders for pattern in patterns for path in folder.glob(pattern) if path.exists()]
    other, newest_of_run = "", dict[str | None, Path]()
    for path in sorted(found, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        checkpoint = _peek(path)
        if changed := differences(_experiment_of(checkpoint, path), own):
            other = other or f"{path} is of another experiment: {'; '.join(changed[:4])}."
            continue
        if _SETTINGS_KEY not in checkpoint and not newest_of_run:  # there is no telling its run from others
            return path, ""
        newest = newest_of_run.setdefault(checkpoint.get(IDENTITY_KEY, {}).get("training", {}).get("id"), path)
        if _SETTINGS_KEY in checkpoint and not differences(checkpoint[_SETTINGS_KEY], _settings(config)):
            return newest, ""
    return (next(iter(newest_of_run.values())), "") if newest_of_run else (None, other)


def _peek(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path / "meta.pt" if path.is_dir() else path, map_location="meta", weights_only=True))
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
        return {}  # if it is chosen, its reader says what is wrong with it


def _experiment_of(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    if _KEY in checkpoint:
        return dict(checkpoint[_KEY])
    if (config := path.parent.with_name("config.yaml")).is_file():  # an older checkpoint, or one of weights alone
        return _experiment(yaml.safe_load(config.read_bytes()))
    return _experiment({"model": {"init_args": checkpoint.get("hyper_parameters")}})


def _experiment(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that make a run another experiment: its model, its data, and a logger's name for the experiment."""
    module, arguments = _class_and_arguments(config.get("model"))
    found: dict[str, Any] = {"model": module} if module else {}
    for prefix, part in {"model.model": arguments.get("model"), "data": config.get("data")}.items():
        name, given = _class_and_arguments(part)
        is_our_data = prefix == "data" and name.endswith("TextDataModule")
        kept = {key: one for key, one in given.items() if key not in _FREE and (key in _DATA or not is_our_data)}
        kept = {"sources": None} | kept if is_our_data else kept  # Python's own text once had no such argument
        kept = without_privileges(kept) if name == "load_pretrained" else kept
        found |= ({prefix: name} if name else {}) | {f"{prefix}.{key}": one for key, one in kept.items()}
    given = _class_and_arguments(_logger(config.get("trainer") or {}))[1]
    found |= {f"trainer.logger.{key}": given[key] for key in ("project", "experiment_name") if key in given}
    return {key: _comparable(value) for key, value in plain(found).items()}


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """What else shapes the weights. A run may go on with other values, but a finished one is no result of them."""
    found = {"seed_everything": config.get("seed_everything")}
    for part in ("model", "data"):
        given = _class_and_arguments(config.get(part))[1]
        found |= {f"{part}.{key}": value for key, value in given.items() if key not in _NOT_SETTINGS}
    return {key: _comparable(value) for key, value in plain(found).items()}


def _comparable(value: Any) -> Any:
    """With one spelling for each path. Records that stand in the config itself stay out of the checkpoint."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        has_records = any(isinstance(item, dict) for item in value)
        return hashlib.sha256(json.dumps(value).encode()).hexdigest() if has_records else list(map(_comparable, value))
    return os.path.normpath(value) if isinstance(value, str) else value


def _class_and_arguments(part: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(part, dict):
        return "", {}
    return part.get("class_path", "").rpartition(".")[2], part.get("init_args") or {}


def _logger(trainer: dict[str, Any]) -> Any:
    logger = trainer.get("logger")
    return next(iter(logger), False) if isinstance(logger, list) else logger


def _savers(trainer: dict[str, Any]) -> list[dict[str, Any]]:
    """The arguments of each ModelCheckpoint."""
    callbacks = trainer.get("callbacks")
    found = [_class_and_arguments(one)[1] for one in (callbacks if isinstance(callbacks, list) else [callbacks])]
    return [given for given in found if "save_top_k" in given]
