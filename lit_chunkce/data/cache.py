"""The token cache: one folder for each source, written whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from lit_chunkce.data.chat import own_template
from lit_chunkce.data.encoding import Encoder, Passage
from lit_chunkce.data.sources import Source
from lit_chunkce.formats import CACHE_VERSION

DOCUMENT = np.dtype(
    [("start", "<i8"), ("length", "<i8"), ("targets", "<i8"), ("counts", "<i8", 3), ("crc", "<u4"), ("end_added", "?")]
)
_ABANDONED_AFTER_SECONDS = 24 * 3600


def cache_root(cache_dir: str | os.PathLike[str] | None) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(cache_dir or os.environ.get("LIT_CHUNKCE_CACHE") or user_cache / "lit_chunkce").expanduser()


def cache_key(*parts: Any) -> str:
    return f"v{CACHE_VERSION}-{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]}"


@contextlib.contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes ``target`` in one rename. Of two racing builders, the first wins."""
    for leftover in target.parent.glob(".building-*"):
        with contextlib.suppress(OSError):
            if time.time() - max(p.stat().st_mtime for p in [leftover, *leftover.iterdir()]) > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(leftover)
    scratch = target.parent / f".building-{uuid.uuid4().hex}"
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise OSError(
            f"Cannot write the token cache in {target.parent} ({error.strerror}). Set cache_dir or LIT_CHUNKCE_CACHE."
        ) from error
    try:
        yield scratch
        for path in scratch.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        try:
            scratch.rename(target)
        except OSError:
            if not target.is_dir():
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class TokenCache:
    """A source's tokens, mapped from disk on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: dict[str, int] = json.loads((folder / "summary.json").read_text())

    @classmethod
    def open_or_build(cls, root: Path, source: Source, encoder: Encoder) -> "TokenCache":
        tokenizer = encoder.tokenizer
        settings = (tokenizer.fingerprint, own_template(tokenizer), encoder.start_id, encoder.end_id)
        folder = root / cache_key(source.fingerprint(), *settings)
        if folder.exists() and not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            with atomic_folder(folder) as scratch:
                _write(scratch, source.name, encoder.encode(source.documents()), tokenizer.unknown_id)
        return cls(folder)

    @cached_property
    def tokens(self) -> NDArray[np.uint32]:
        return np.memmap(self.folder / "tokens.bin", dtype="<u4", mode="r")

    @cached_property
    def scored(self) -> NDArray[np.bool_]:
        return np.memmap(self.folder / "scored.bin", dtype=bool, mode="r")

    @cached_property
    def documents(self) -> NDArray[np.void]:
        return np.memmap(self.folder / "documents.bin", dtype=DOCUMENT, mode="r")

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the files again; it must not be sent their content.
        return {"folder": self.folder, "summary": self.summary}


def _is_whole(folder: Path) -> bool:
    try:
        summary = json.loads((folder / "summary.json").read_text())
        sizes = [(folder / name).stat().st_size for name in ("tokens.bin", "scored.bin", "documents.bin")]
        return sizes == [4 * summary["tokens"], summary["tokens"], DOCUMENT.itemsize * summary["documents"]]
    except (OSError, ValueError, KeyError):
        return False


def _write(folder: Path, name: str, passages: Iterable[Passage], unknown_id: int | None) -> None:
    summary = dict.fromkeys(("documents", "tokens", "chats", "skipped_records", "unknown_tokens"), 0)
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "scored.bin").open("wb") as scored,
        (folder / "documents.bin").open("wb") as documents,
        tqdm(desc=f"Tokenizing {name}", unit=" tokens", unit_scale=True, delay=1, disable=None) as progress,
    ):
        for passage in passages:
            if passage.first:
                length = targets = crc = unknown = 0
                counts = np.zeros(3, dtype=np.int64)
            data = passage.ids.astype("<u4").tobytes()
            tokens.write(data)
            scored.write(passage.scored.tobytes())
            length += len(passage.ids)
            targets += int(np.count_nonzero(passage.scored))
            counts += passage.counts
            crc = zlib.crc32(data, crc)
            if unknown_id is not None:
                unknown += int(np.count_nonzero(passage.ids == unknown_id))
            progress.update(len(passage.ids))
            if not passage.last:
                continue
            if targets:
                entry = (summary["tokens"], length, targets, counts, crc, passage.end_added)
                documents.write(np.array(entry, dtype=DOCUMENT).tobytes())
                summary["documents"] += 1
                summary["chats"] += passage.is_chat
                summary["unknown_tokens"] += unknown
            else:
                summary["skipped_records"] += 1
            summary["tokens"] += length
    if not summary["documents"]:
        raise ValueError(
            f"Source {name!r} has nothing to score: none of its {summary['skipped_records']} record(s) has text, a "
            "completion or an assistant turn."
        )
    (folder / "summary.json").write_text(json.dumps({"format_version": CACHE_VERSION, **summary}))
