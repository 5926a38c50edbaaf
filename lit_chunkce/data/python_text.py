"""Prose and code that come with every Python, so that a first run needs no download."""

import json
import sysconfig
import zlib
from collections.abc import Mapping
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_info
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lit_chunkce._validation import check_integer
from lit_chunkce.data.cache import build_folder, cache_key
from lit_chunkce.data.text import TextDataModule

_END_TOKEN = "<|endoftext|>"
_CODE_PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "urllib", "xml")
_VALIDATION_CHARS = 56_000  # of each type: a little under two rows of 8,192 tokens
_SHORT_PARAGRAPH_CHARS = 40  # headings and "For example:" may repeat


class PythonTextDataModule(TextDataModule):
    """Python's language reference ("prose") and standard library ("code"), with a BPE trained on first use.

    Args:
        seq_len: Tokens in a row.
        batch_size: Rows in a batch, on each rank.
        vocab_size: The most tokens that the byte-level BPE may learn.
        packing: Put several documents in a row, in place of padding.
        weights: The shares of prose and code in training. By default 1 to 2; by size, prose would be a twentieth.
        cache_dir: Where the tokenizer and the tokens are kept. By default $LIT_CHUNKCE_CACHE, or lit_chunkce in the
            user's cache folder.
        seed: Fixes the order of rows.
        num_workers: Loader processes.

    Example:
        >>> PythonTextDataModule(seq_len=512).types
        ['prose', 'code']
    """

    def __init__(
        self,
        seq_len: int = 8192,
        batch_size: int = 1,
        vocab_size: int = 32768,
        *,
        packing: bool = True,
        weights: Mapping[str, float] | None = None,
        cache_dir: str | Path | None = None,
        seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        check_integer("vocab_size", vocab_size, low=257)  # every byte, and the end token
        splits = {"prose": _split(_read_prose()), "code": _split(_read_code())}
        held = {name: [{"text": text} for text in val] for name, (_, val) in splits.items()}
        super().__init__(
            {name: [{"text": text} for text in train] for name, (train, _) in splits.items()},
            val_sources=held,
            test_sources=held,
            seq_len=seq_len,
            batch_size=batch_size,
            packing=packing,
            weights={"prose": 1.0, "code": 2.0} if weights is None else weights,
            cache_dir=cache_dir,
            seed=seed,
            num_workers=num_workers,
        )
        self._most_tokens = int(vocab_size)
        self._training_texts = [text for train, _ in splits.values() for text in train]

    def _default_tokenizer(self) -> Path:
        def train(scratch: Path) -> None:
            rank_zero_info(f"Training a tokenizer, once. It is kept in {self.cache_dir}.")
            _train_bpe(self._training_texts, self._most_tokens).save(str(scratch / "tokenizer.json"))

        # This folder is as it was in the cache's first version.
        folder = self.cache_dir / cache_key("bpe", self._most_tokens, self._training_texts, version=1)
        build_folder(folder, train, lambda found: bool(json.loads((found / "tokenizer.json").read_bytes())))
        return folder / "tokenizer.json"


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


def _train_bpe(texts: list[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[_END_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
