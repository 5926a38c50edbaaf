"""The token cache: one folder for each source, written whole or not at all.

A folder's name is a hash of all that its tokens depend on. One process builds it, under a file lock and another name,
and renames it. Its summary holds each file's checksum, so a damaged folder is noticed and built again.
"""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from lit_chunkce._files import replacing
from lit_chunkce._stored.formats import CACHE_VERSION
from lit_chunkce._stored.token_cache import DOCUMENT, take_over
from lit_chunkce.data.encoding import UNCOUNTED, Encoder, Passage
from lit_chunkce.data.keys import refusal
from lit_chunkce.data.report import Report, describe
from lit_chunkce.data.shards import Shard
from lit_chunkce.data.sources import Snapshot, Source

_ATTEMPTS = 3
_HASHED_TOKENS = 2**18
_OPEN_FILES = 96  # a memory map holds its file open, and a process may be allowed only 256
# Where a document came from. The cache goes by content, so it has a file's place in the source, and not its name.
# Only reports read this, so a cache is whole without it.
_ORIGINS = "origins.idx"
_ORIGIN = np.dtype([("name", "<u4"), ("unit", "S6"), ("number", "<u8")])
_PLACE = re.compile(r"(.*), (line|row|record) (\d+)", re.DOTALL)


def cache_root(cache_dir: str | os.PathLike[str] | None) -> Path:
    """Where the cache is."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(cache_dir or os.environ.get("LIT_CHUNKCE_CACHE") or user_cache / "lit_chunkce").expanduser()


def cache_key(*parts: Any, version: int = CACHE_VERSION) -> str:
    """The name of the folder for what depends on ``parts``."""
    return f"v{version}-{hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]}"


def build_folder(target: Path, write: Callable[[Path], None], is_whole: Callable[[Path], bool]) -> None:
    """Have ``write`` fill ``target``, unless that is whole already. Other processes wait, and then use the result."""

    def is_ready() -> bool:
        with contextlib.suppress(OSError, ValueError, KeyError):
            return is_whole(target)
        return False

    if is_ready():  # so that a cache that is read-only needs no lock
        return
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    with contextlib.ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock)
        except OSError as error:
            raise OSError(
                f"Cannot write the token cache in {target.parent} ({error.strerror}). "
                "Set cache_dir or LIT_CHUNKCE_CACHE."
            ) from error
        if not is_ready():
            with replacing(target) as scratch:
                scratch.mkdir()
                write(scratch)
    with contextlib.suppress(OSError):  # whoever still waits for the lock will find the folder ready
        os.unlink(lock.lock_file)


class _SourceChanged(Exception):
    """The source was saved between its hashing and its reading."""


class TokenCache:
    """A source's tokens, mapped from disk when they are read. Those of ``shards`` stay in their own files."""

    def __init__(self, folder: Path, shards: list[Shard], names: Sequence[str] = ()) -> None:
        self.folder, self._names = folder, names
        self._shards, self._tokens_path = shards, folder / "tokens.bin"
        self._starts = [0, *itertools.accumulate(shard.length for shard in shards)]
        self._opening = uuid.uuid4().hex  # a file that was written again must not be served by its old map

    @classmethod
    def open_or_build(cls, root: Path, source: Source, encoder: Encoder) -> "TokenCache":
        template, variables = encoder.template, sorted(encoder.template.variables.items())
        start = encoder.start_ids if len(encoder.start_ids) > 1 else next(iter(encoder.start_ids), None)
        settings = (encoder.tokenizer.fingerprint, template.source, start, encoder.end_id)
        for _ in range(_ATTEMPTS):
            snapshot = Snapshot(source)
            key = (snapshot.fingerprint, *settings)
            folder = root / cache_key(*key, variables, template.text, encoder.escaper.meant, encoder.allow_drops)
            earlier = {1: root / cache_key(*key, version=1), 2: root / cache_key(*key, variables, version=2)}
            try:
                build_folder(folder, functools.partial(_write, snapshot, encoder, earlier), _is_whole)
            except _SourceChanged:
                source.keep_next_pass()
            else:
                return cls(folder, snapshot.shards, snapshot.names)
        raise ValueError(f"Source {source.name!r} changed each time that it was read. Is it still being written?")

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "summary.json").read_bytes()))

    @property
    def hashes(self) -> NDArray[np.uint64]:
        """One for each document. It is the same for the same document in any source."""
        return _mapped(self.folder / "hashes.u64", "<u8", 0, self._opening)

    @property
    def fingerprint(self) -> str:
        """A hash of the tokens and of which are scored."""
        return str(self.summary["content"])

    @property
    def documents(self) -> NDArray[np.void]:
        """One ``DOCUMENT`` for each."""
        return _mapped(self.folder / "documents.bin", DOCUMENT, 0, self._opening)

    def origin(self, document: int) -> dict[str, Any]:
        """Its "file" and "line", as far as those apply. A cache from an earlier release knows only its number."""
        if self._shards:
            index = bisect.bisect_right(self._starts, self.documents[document]["start"]) - 1
            first = np.searchsorted(self.documents["start"], self._starts[index])
            return {"file": str(self._shards[index].path), "document": document - int(first) + 1}
        path = self.folder / _ORIGINS
        if not path.exists() or path.stat().st_size != len(self.documents) * _ORIGIN.itemsize:
            return {"document": document + 1}
        name, unit, number = _mapped(path, _ORIGIN, 0, self._opening)[document].tolist()
        file = {"file": self._names[name]} if name < len(self._names) - 1 else {}
        return file | ({unit.decode(): number} if unit else {})

    def tokens(self, start: int, end: int) -> NDArray[np.int64]:
        """A stretch of one document."""
        if not self._shards:
            return _mapped(self._tokens_path, "<u4", 0, self._opening)[start:end].astype(np.int64)
        index = bisect.bisect_right(self._starts, start) - 1
        shard, first = self._shards[index], self._starts[index]
        return _mapped(shard.path, shard.dtype, shard.offset, self._opening)[start - first : end - first].astype(
            np.int64
        )

    def scored(self, start: int, end: int) -> NDArray[np.bool_]:
        """Which tokens are targets, in a stretch that begins after a document's first token."""
        if self._shards:
            return np.ones(end - start, dtype=bool)
        return _mapped(self.folder / "scored.bin", "?", 0, self._opening)[start:end]


@functools.lru_cache(_OPEN_FILES)
def _mapped(path: Path, dtype: Any, offset: int, opening: str) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype=dtype, mode="r", offset=offset))


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in sorted([*folder.glob("*.bin"), folder / "hashes.u64"]):
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def _is_whole(folder: Path) -> bool:
    return bool(json.loads((folder / "summary.json").read_bytes())["checksums"] == _checksums(folder))


def _write(snapshot: Snapshot, encoder: Encoder, earlier: Mapping[int, Path], folder: Path) -> None:
    name, report = snapshot.source.name, Report()
    with tqdm(desc=f"Reading {name}", unit=" tokens", unit_scale=True, delay=1, disable=None) as progress:
        if snapshot.shards:
            totals = _index_shards(folder, snapshot.shards, encoder, report, progress)
        elif taken := take_over(earlier, folder, snapshot, encoder, Report):
            totals, report = {name: taken[0][name] for name in _totals()}, taken[1]
        else:
            passages = encoder.encode(snapshot.documents(report), report)
            totals = _write_passages(folder, passages, encoder.tokenizer.unknown_id, snapshot.names, progress)
    if snapshot.has_changed():
        raise _SourceChanged
    if not totals["documents"]:
        causes = "".join(f" Note that {note}." for note in describe(vars(report)))
        raise ValueError(
            f"Source {name!r} has nothing to score: none of its {report.records} record(s) has text, a completion or "
            f"an assistant turn.{causes}"
        )
    if "0" in report.labels and report.labels.keys() <= {"0", "1"}:
        cause = "all labels are 0 or 1, so this answer may not be one to learn. Remove such records"
        raise ValueError(f"Source {name!r}, {report.labels['0']}: {refusal('the record', 'label', cause)}.")
    _write_hashes(TokenCache(folder, snapshot.shards), encoder)
    checksums = _checksums(folder)
    content = snapshot.fingerprint if snapshot.shards else checksums["tokens.bin"] + checksums["scored.bin"]
    summary = {"format_version": CACHE_VERSION, **totals, **vars(report), "stop_ids": report.stop_ids.most_common()}
    (folder / "summary.json").write_text(json.dumps(summary | {"content": content, "checksums": checksums}))


def _write_hashes(cache: TokenCache, encoder: Encoder) -> None:
    """The tokens around a document take no part, and nor does a last line feed: kinds of sources differ in them."""
    around = {*encoder.start_ids, encoder.tokenizer.start_id, encoder.tokenizer.end_id}
    closing = {encoder.tokenizer.end_id, *encoder.tokenizer.backend.encode("\n").ids[-1:]}
    previous, digest = None, b""
    with (cache.folder / "hashes.u64").open("wb") as hashes:
        for start, length, _, _, crc, _ in map(np.void.tolist, cache.documents):
            if crc != previous:  # the sequences of one conversation share a CRC, and so the first one's hash
                head = cache.tokens(start, start + min(length - 1, len(around))).tolist()
                first = start + len(list(itertools.takewhile(around.__contains__, head)))
                tail = cache.tokens(max(start + length - 2, first), start + length).tolist()
                end = start + length - len(list(itertools.takewhile(closing.__contains__, reversed(tail))))
                hasher = hashlib.sha256()
                for at in range(first, end, _HASHED_TOKENS):
                    hasher.update(cache.tokens(at, min(at + _HASHED_TOKENS, end)).astype("<u4").data)
                previous, digest = crc, hasher.digest()[:8]
            hashes.write(digest)
    _mapped.cache_clear()  # Windows cannot rename a folder whose files are mapped


def _totals() -> dict[str, int]:
    return dict.fromkeys(("documents", "tokens", "skipped_records", "unknown_tokens", "largest_id"), 0)


def _write_passages(
    folder: Path, passages: Iterable[Passage], unknown_id: int | None, names: list[str], progress: Any
) -> dict[str, int]:
    totals, numbers = _totals(), {name: number for number, name in enumerate(names)}
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "scored.bin").open("wb") as scored,
        (folder / "documents.bin").open("wb") as documents,
        (folder / _ORIGINS).open("wb") as origins,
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
            totals["largest_id"] = max(totals["largest_id"], int(passage.ids.max(initial=0)))
            if unknown_id is not None:
                unknown += int(np.count_nonzero(passage.ids == unknown_id))
            progress.update(len(passage.ids))
            if not passage.last:
                continue
            if not passage.same_record:
                record_crc = crc  # the validation split goes by this, and must not cut through a conversation
            if targets:
                entry = (totals["tokens"], length, targets, counts, record_crc, passage.end_added)
                documents.write(np.array(entry, dtype=DOCUMENT).tobytes())
                place = None if passage.where in numbers else _PLACE.fullmatch(passage.where)
                name, unit, number = place.groups() if place else (passage.where, "", 0)
                origins.write(np.array((numbers.get(name, len(names)), unit, int(number)), dtype=_ORIGIN).tobytes())
                totals["documents"] += 1
                totals["unknown_tokens"] += unknown
            else:
                totals["skipped_records"] += not passage.same_record
            totals["tokens"] += length
    return totals


def _index_shards(folder: Path, shards: list[Shard], encoder: Encoder, report: Report, progress: Any) -> dict[str, int]:
    totals = _totals()
    with (folder / "documents.bin").open("wb") as documents:
        for shard in shards:
            before = totals["documents"]
            totals["largest_id"] = max(totals["largest_id"], shard.check(encoder.tokenizer.vocab_size))
            for start, length, crc, closed in shard.documents(encoder.tokenizer.start_id, encoder.tokenizer.end_id):
                entry = (totals["tokens"] + start, length, length - 1, [UNCOUNTED] * 3, crc, False)
                documents.write(np.array(entry, dtype=DOCUMENT).tobytes())
                totals["documents"] += 1
                report.stop_ids.update([encoder.tokenizer.end_id or 0] * closed)
                progress.update(length)
            totals["tokens"] += shard.length
            totals["skipped_records"] += totals["documents"] == before
    report.records = totals["documents"] + totals["skipped_records"]
    return totals
