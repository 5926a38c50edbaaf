"""Prose and code that come with every Python, so that a first run needs no download."""

import sysconfig
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_chunkce.data.bpe import trained_tokenizer
from lit_chunkce.data.cache import cache_key
from lit_chunkce.data.sources import SourceLike
from lit_chunkce.data.text import TextDataModule

_CODE_PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "urllib", "xml")
_VALIDATION_CHARS = 56_000  # of each type: a little under two rows of 8,192 tokens
_SHORT_PARAGRAPH_CHARS = 40  # headings and "For example:" may repeat


class PythonTextDataModule(TextDataModule):
    """Text for a first run, with a BPE that is trained on it.

    Without ``sources`` the text is Python's language reference ("prose") and standard library ("code").

    Args:
        seq_len: Tokens in a row.
        batch_size: Rows in a batch, on each rank.
        vocab_size: The most tokens that the byte-level BPE may learn. None is trained if you give ``tokenizer``.
        sources: Your own text, as for ``TextDataModule``. Of a source that is one text file, the last 2% validate.
        val_sources: Sources to validate on.
        test_sources: Sources to test on.
        weights: Each source's share of the training rows. For Python's text the default is 1 to 2; by size, prose
            would be a twentieth.
        options: The other arguments of ``TextDataModule``, such as ``tokenizer``, ``packing`` and ``cache_dir``.

    Example:
        >>> PythonTextDataModule(seq_len=512).types
        ['prose', 'code']
    """

    max_vocab_size: int

    def __init__(
        self,
        seq_len: int = 8192,
        batch_size: int = 1,
        vocab_size: int = 32768,
        *,
        sources: Mapping[str, SourceLike] | None = None,
        val_sources: Mapping[str, SourceLike] | None = None,
        test_sources: Mapping[str, SourceLike] | None = None,
        weights: Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        self.is_built_in = sources is None
        if self.is_built_in:
            splits = {"prose": _split(_read_prose()), "code": _split(_read_code())}
            held = {name: [{"text": text} for text in val] for name, (_, val) in splits.items()}
            sources = {name: [{"text": text} for text in train] for name, (train, _) in splits.items()}
            val_sources, test_sources = val_sources or held, test_sources or held
            weights = {"prose": 1.0, "code": 2.0} if weights is None else weights
            self._training_texts = [text for train, _ in splits.values() for text in train]
        super().__init__(
            sources,
            val_sources=val_sources,
            test_sources=test_sources,
            vocab_size=vocab_size,
            seq_len=seq_len,
            batch_size=batch_size,
            weights=weights,
            **options,
        )
        for source in self._train:
            source.splits_lone_file = True

    def count_vocabulary(self) -> int:
        """The size that a model's vocabulary needs. For Python's own text no tokenizer is trained to find it."""
        return self.max_vocab_size if self.is_built_in and self.tokenizer is None else super().count_vocabulary()

    def _default_tokenizer(self) -> Any:
        if not self.is_built_in:
            return super()._default_tokenizer()
        # This folder is as it was in the cache's first version.
        folder = self.cache_dir / cache_key("bpe", self.max_vocab_size, self._training_texts, version=1)
        return trained_tokenizer(folder, self._training_texts, self.max_vocab_size)


def _read_prose() -> list[str]:
    from pydoc_data.topics import topics

    # Long topics quote short ones whole, so repeats are dropped by paragraph, and the short topics stay intact.
    seen: set[str] = set()
    documents = []
    for topic in sorted(set(topics.values()), key=lambda text: (len(text), text)):
        kept = []
        for paragraph in topic.split("\n\n"):
            words = " ".join(paragraph.split())
            if len(words) < _SHORT_PARAGRAPH_CHARS or words not in seen:
                kept.append(paragraph)
                seen.add(words)
        if any(len(" ".join(paragraph.split())) >= _SHORT_PARAGRAPH_CHARS for paragraph in kept):
            documents.append("\n\n".join(kept))
    return documents


def _read_code() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [*library.glob("*.py"), *(path for name in _CODE_PACKAGES for path in (library / name).rglob("*.py"))]
    # _sysconfigdata describes the build machine, and is not code.
    texts = (p.read_text("utf-8", "replace") for p in sorted(paths) if not p.name.startswith("_sysconfigdata"))
    documents = list(dict.fromkeys(text for text in texts if text.strip()))
    if not documents:
        raise FileNotFoundError(f"This Python has no source files in {library}. Use TextDataModule on your own text.")
    return documents


def _split(documents: list[str]) -> tuple[list[str], list[str]]:
    """Hold out several short documents, chosen by content."""
    train: list[str] = []
    val: list[str] = []
    room = _VALIDATION_CHARS
    for text in sorted(documents, key=lambda text: zlib.crc32(text.encode())):
        if len(text) <= min(room, _VALIDATION_CHARS // 5):
            val.append(text)
            room -= len(text)
        else:
            train.append(text)
    return train, val
