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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lit_chunkce.lightning.callbacks.position import from_all_ranks
from lit_chunkce.lightning.patches import PatchingCallback, wrap

_CHECKSUMS = "checksums.json"
_BLOCK = 2**22  # bytes


class SafeStorage(PatchingCallback):
    """Applies to local paths, and to Lightning's own format. A ``CheckpointIO`` of the user's is left alone."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        writer: Any = trainer.strategy.checkpoint_io
        while hasattr(writer, "checkpoint_io"):  # AsyncCheckpointIO wraps the one that writes
            writer = writer.checkpoint_io
        if type(writer) is TorchCheckpointIO:
            wrap(trainer, writer, "save_checkpoint", _save_file)
            wrap(trainer, trainer.strategy, "load_checkpoint", partial(_load, trainer))
            is_sharded = isinstance(trainer.strategy, (FSDPStrategy, ModelParallelStrategy))
            if is_sharded and writer is trainer.strategy.checkpoint_io:  # a write in the background cannot be renamed
                wrap(trainer, trainer.strategy, "save_checkpoint", partial(_save_shards, trainer))


def check_checkpoint(path: object) -> None:
    """Raise a ValueError that names a damaged checkpoint. What is no local path is left to its reader."""
    if isinstance(path, (str, os.PathLike)) and (damage := _find_damage(Path(path))):
        raise _refusal(path, damage)


def last_whole(path: str | Path) -> str | Path:
    """``path``, unless a kill came between the two renames that replace a sharded checkpoint."""
    previous = _beside(Path(path), "previous")
    return previous if not os.path.exists(path) and os.path.isdir(previous) else path


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A name beside ``path`` to write to first. It is removed afterwards, and so is what a killed run left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = _beside(path, f"partial-{os.getpid()}")
    for left in path.parent.iterdir():
        if left.name.startswith(_beside(path, "partial-").name):
            _remove(left)
    try:
        yield staged
    finally:
        _remove(staged)


def flush_to_disk(file: Path) -> None:
    with open(file, "rb+") as opened:
        os.fsync(opened.fileno())


def _save_file(
    save: Callable[..., None], checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
) -> None:
    if "://" in str(path) or storage_options is not None:
        save(checkpoint, path, storage_options)
        return
    target = Path(path).expanduser()
    try:
        with staging(target) as staged:
            with open(staged, "wb") as file:
                _write(checkpoint, file)
            flush_to_disk(staged)
            staged.replace(target)
    except OSError as error:
        raise OSError(
            error.errno, f"Could not write {path}: {error.strerror}. Earlier checkpoints are whole"
        ) from error


def _write(checkpoint: dict[str, Any], file: Any) -> None:
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:  # closing the unfinished archive fails too, and hides the full disk or the Ctrl+C
        if isinstance(error.__context__, (OSError, SystemExit)):
            raise error.__context__ from None
        raise


def _save_shards(
    trainer: Trainer, save: Callable[..., None], checkpoint: dict[str, Any], filepath: str | Path, **options: Any
) -> None:
    """These strategies write a folder over the old one, or a single file. Either is made under another name first."""
    path = Path(trainer.strategy.broadcast(filepath))
    staged, previous = _beside(path, "partial"), _beside(path, "previous")
    if path.is_dir() and any(path.iterdir()) and not (path / "meta.pt").is_file():
        raise IsADirectoryError(f"The checkpoint's path {path} is a folder that holds something else.")
    if trainer.is_global_zero:
        _remove(staged)
    trainer.strategy.barrier()
    try:
        save(checkpoint, staged, **options)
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
    if path.is_dir() or (staged.is_dir() and path.exists()):  # a rename cannot replace a folder
        _remove(previous)
        path.rename(previous)
    staged.replace(path)
    _remove(previous)


def _load(trainer: Trainer, load: Callable[..., dict[str, Any]], path: str | Path, **options: Any) -> dict[str, Any]:
    path = last_whole(path)
    damage = _find_damage(Path(path), trainer.global_rank, trainer.world_size)
    if found := next(filter(None, from_all_ranks(trainer, damage)), None):  # so that no rank goes on alone
        raise _refusal(path, found)
    return load(path, **options)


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


def _beside(path: Path, suffix: str) -> Path:
    return path.parent / f".{path.name}.{suffix}"


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
