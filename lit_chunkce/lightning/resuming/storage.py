"""Checkpoints that survive a kill or a full disk, and a refusal of those that are damaged.

A checkpoint is written under another name in its own folder, flushed to the disk, and then renamed. Lightning writes
to the temp folder and moves the file, which is a copy over the old one where those are two file systems.

A checkpoint file is a zip archive with a CRC-32 for each part, which ``torch.load`` does not check. A sharded
checkpoint is a folder, and gets a file of checksums.
"""

import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lit_chunkce import _files
from lit_chunkce._files import flush_to_disk, last_whole
from lit_chunkce.lightning.callbacks.position import from_all_ranks
from lit_chunkce.lightning.optimizer import CompensatedAdamW
from lit_chunkce.lightning.patches import when_run_ends, wrap

_CHECKSUMS = "checksums.json"
_BLOCK = 2**22  # bytes


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's format. Remote paths are left to Lightning."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with _files.replacing_file(Path(path).expanduser()) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # closing the unfinished archive fails too, and hides the cause
                if isinstance(error.__context__, (OSError, SystemExit)):
                    raise error.__context__ from None
                raise

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        check_checkpoint(path)
        _files.remove_abandoned(Path(path).parent)  # a resumed run may save in another folder
        return super().load_checkpoint(path, *args, **kwargs)


def store_safely(trainer: Trainer) -> None:
    """Until the run ends. A ``CheckpointIO`` of the user's is left alone."""
    strategy = trainer.strategy
    writer: Any = strategy.checkpoint_io
    if type(writer) is TorchCheckpointIO:
        when_run_ends(trainer, partial(setattr, strategy, "checkpoint_io", writer))
        strategy.checkpoint_io = SafeCheckpointIO()
        if isinstance(strategy, (FSDPStrategy, ModelParallelStrategy)):  # they write their shards themselves
            wrap(trainer, strategy, "save_checkpoint", partial(_save_shards, trainer))
            wrap(trainer, strategy, "load_checkpoint", partial(_load_shards, trainer))
    elif type(inner := getattr(writer, "checkpoint_io", None)) is TorchCheckpointIO:
        # AsyncCheckpointIO does not let the plugin inside it be replaced.
        for name in ("save_checkpoint", "load_checkpoint"):
            wrap(trainer, inner, name, partial(_call_safe_io, name))


def check_checkpoint(path: object) -> None:
    """Raise a ValueError that names a damaged checkpoint. What is no local path is left to its reader."""
    if isinstance(path, (str, os.PathLike)) and (damage := _find_damage(Path(path))):
        raise _refusal(path, damage)


def _call_safe_io(name: str, replaced: object, *args: Any, **kwargs: Any) -> Any:
    return getattr(SafeCheckpointIO(), name)(*args, **kwargs)


def _save_shards(
    trainer: Trainer, save: Callable[..., None], checkpoint: dict[str, Any], filepath: str | Path, **options: Any
) -> None:
    """These strategies write a folder over the old one, or a single file. Either is made under another name first."""
    path = Path(trainer.strategy.broadcast(filepath))
    staged = Path(trainer.strategy.broadcast(_files.scratch_name(path)))
    if path.is_dir() and any(path.iterdir()) and not (path / "meta.pt").is_file():
        raise IsADirectoryError(f"The checkpoint's path {path} is a folder that holds something else.")
    if trainer.is_global_zero:
        _files.remove_abandoned(path.parent)
        _files.remove(staged)
    trainer.strategy.barrier()
    try:
        with _files.naming_errors(path):
            _save_with_cause(partial(save, checkpoint, staged, **options))
    except BaseException:
        shutil.rmtree(staged, ignore_errors=True)  # it may be what has filled the disk
        raise
    trainer.strategy.barrier()
    files = sorted(staged.iterdir())[trainer.global_rank :: trainer.world_size] if staged.is_dir() else []
    for file in files:
        flush_to_disk(file)
    shares = from_all_ranks(trainer, {file.name: _checksum(file) for file in files})
    if not trainer.is_global_zero:
        return
    if staged.is_dir():
        (staged / _CHECKSUMS).write_text(json.dumps({name: crc for share in shares for name, crc in share.items()}))
        flush_to_disk(staged / _CHECKSUMS)
    _files.replace(staged, path)


def _save_with_cause(save: Callable[[], None]) -> None:
    """torch gathers each rank's error into one of its own, whose text is their tracebacks."""
    try:
        save()
    except (Exception, import_module("torch.distributed.checkpoint").CheckpointException) as error:
        causes = [failure for failure, _ in getattr(error, "failures", {}).values()] or [error]
        found = [one for cause in causes for one in (cause, cause.__context__) if isinstance(one, OSError)]
        raise (found[0] if found else error) from None


def _load_shards(
    trainer: Trainer, load: Callable[..., dict[str, Any]], path: str | Path, **options: Any
) -> dict[str, Any]:
    path = last_whole(path)
    damage = _find_damage(Path(path), trainer.global_rank, trainer.world_size)
    if found := next(filter(None, from_all_ranks(trainer, damage)), None):  # so that no rank goes on alone
        raise _refusal(path, found)
    if trainer.is_global_zero:
        _files.remove_abandoned(Path(path).parent)
    # These strategies want each entry that the optimizer makes, and torch's AdamW has saved no compensations.
    compensating = [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, CompensatedAdamW)]
    for optimizer in compensating:
        optimizer.compensates = _has_compensations(Path(path))
    try:
        return load(path, **options)
    finally:
        for optimizer in compensating:
            optimizer.compensates = True


def _has_compensations(path: Path) -> bool:
    """By the names in the checkpoint's index, which is not unpickled."""
    if path.is_dir():
        return b"compensation" in (path / ".metadata").read_bytes()
    with zipfile.ZipFile(path) as archive:
        return any(b"compensation" in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))


def _find_damage(path: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """Each rank reads its share of the parts."""
    try:
        if os.path.isfile(path / _CHECKSUMS):
            for name, crc in sorted(json.loads((path / _CHECKSUMS).read_text()).items())[rank::ranks]:
                if _checksum(path / name) != crc:
                    return f"{name} does not match its checksum"
        elif os.path.isfile(path):
            with open(path, "rb") as file:
                if file.read(1) == b"\x80":  # torch's older format is a bare pickle, without checksums
                    return None
                archive = zipfile.ZipFile(file)
                for part in archive.infolist()[rank::ranks]:
                    with archive.open(part) as content:
                        while part.CRC and content.read(_BLOCK):  # torch can be told to write no checksums
                            pass
    except PermissionError:
        raise
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError, OverflowError) as error:
        return str(error) or "it is cut short"
    return None


def _refusal(path: object, damage: str) -> ValueError:
    return ValueError(f"The checkpoint {path} is damaged, or is no checkpoint ({damage}). Use an earlier one.")


def _checksum(path: Path) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc
