"""Write a file or a folder so that it appears whole or not at all, and a kill or a full disk loses nothing."""

import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_SCRATCH = re.compile(r"\..+\.partial-(?P<process>\d{1,9})(?:-(?P<host>.+))?")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden name beside ``path``, which is removed afterwards. An error in writing names ``path``."""
    scratch = scratch_name(path)
    with naming_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(path.parent)
        remove(scratch)  # a restarted container's process may have the number of the killed one
        try:
            yield scratch
        finally:
            remove(scratch)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file or a folder at the yielded name. If that succeeds, it takes the place of ``path``."""
    with scratch_beside(path) as staged:
        yield staged
        for file in [staged, *staged.rglob("*")]:
            if file.is_file():
                flush_to_disk(file)
        replace(staged, path)


@contextmanager
def replacing_file(path: Path) -> Iterator[IO[bytes]]:
    """As ``replacing``, with an open file. On Linux it has no name until it is whole, so a kill leaves nothing."""
    with replacing(path) as staged:
        try:
            unnamed = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except (AttributeError, OSError):  # other systems, and file systems such as NFS
            unnamed = None
        with open(staged if unnamed is None else unnamed, "wb") as file:
            yield file
            if unnamed is not None:
                file.flush()
                os.fsync(unnamed)
                # The absolute path overrides src_dir_fd, but only with it does Python follow the link.
                os.link(f"/proc/self/fd/{unnamed}", staged, src_dir_fd=unnamed)


def replace(staged: Path, path: Path) -> None:
    """``os.replace``, also where it cannot replace a folder. That takes two renames: see ``last_whole``."""
    previous = beside(path, "previous")
    if path.is_dir() or (staged.is_dir() and path.exists()):
        remove(previous)
        os.replace(path, previous)
    os.replace(staged, path)
    remove(previous)


def last_whole(path: str | Path) -> str | Path:
    """``path``, unless a kill came between the two renames that replace a folder."""
    previous = beside(Path(path), "previous")
    return previous if not os.path.exists(path) and os.path.isdir(previous) else path


@contextmanager
def naming_errors(path: object) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None or str(error.strerror).startswith("Could not write"):
            raise
        raise OSError(error.errno, f"Could not write {path}: {error.strerror}. Earlier files are whole") from error


def remove_abandoned(folder: Path) -> None:
    """Remove what killed processes were writing there. Another machine's is taken for killed after a day."""
    with suppress(OSError):  # the folder may be read-only
        for entry in folder.glob(".*.partial-*"):
            if name := _SCRATCH.fullmatch(entry.name):
                has_ended = name["host"] in (None, socket.gethostname()) and _has_ended(int(name["process"]))
                if has_ended or time.time() - entry.stat().st_mtime > 24 * 3600:
                    remove(entry)


def flush_to_disk(file: Path) -> None:
    with open(file, "rb+") as opened:
        os.fsync(opened.fileno())


def scratch_name(path: Path) -> Path:
    return beside(path, f"partial-{os.getpid()}-{socket.gethostname()}")


def beside(path: Path, suffix: str) -> Path:
    return path.parent / f".{path.name}.{suffix}"


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _has_ended(process: int) -> bool:
    try:
        if os.name == "posix":  # on Windows this call would end the process
            os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
