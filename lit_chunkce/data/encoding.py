"""Documents to tokens, in memory that does not grow with a document or with the corpus."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_chunkce.data.chat import Span, render_chat
from lit_chunkce.data.files import read_blocks
from lit_chunkce.data.records import Record
from lit_chunkce.data.tokenizer import TokenizerView

# `tokenizers` holds over a hundred bytes for each character that it encodes.
_PASSAGE_CHARS = 2**15
_BATCH_CHARS = 2**18
_CONTEXT_CHARS = 256
# The last place where no token straddles, best first.
_CUTS = tuple(re.compile(rf"(?s).*{cut}") for cut in (r"\w(?= \w)", r"\n(?=\S)", r"\w(?=\W)"))
_WHITE_SPACE = re.compile(r"\s+")


@dataclass
class Passage:
    """A stretch of one document. ``ids``, ``scored`` and ``counts`` are filled in by encoding."""

    text: str
    spans: list[Span]  # the scored characters
    context: str = ""  # the text just before, which is encoded too so that the cut changes no token
    first: bool = True
    last: bool = True
    is_chat: bool = False
    counted_text: str | None = None
    ids: NDArray[np.uint32] = field(init=False)
    scored: NDArray[np.bool_] = field(init=False)
    counts: NDArray[np.int64] = field(init=False)  # bytes, characters, words
    end_added: bool = False


class Encoder:
    def __init__(self, tokenizer: TokenizerView, add_bos: bool, add_eos: bool) -> None:
        self.tokenizer = tokenizer
        self.start_id = tokenizer.start_id if add_bos else None
        self.end_id = tokenizer.end_id if add_eos else None
        self._special_text = re.compile("|".join(map(re.escape, tokenizer.special_tokens)) or "(?!)")

    def encode(self, documents: Iterable[tuple[str, Record | Path]]) -> Iterator[Passage]:
        batch: list[Passage] = []
        size = 0
        for where, document in documents:
            for passage in self._passages(where, document):
                batch.append(passage)
                size += len(passage.text) + 64  # so that empty records fill a batch too
                if size >= _BATCH_CHARS:
                    yield from self._encode_batch(batch)
                    batch, size = [], 0
        yield from self._encode_batch(batch)

    def _passages(self, where: str, document: Record | Path) -> Iterator[Passage]:
        if isinstance(document, Path):
            yield from _cut(_with_last_newline(read_blocks(document)), None)
            return
        if document.messages is None:
            text = document.prompt + document.text
            spans = [(len(document.prompt), len(text))] if document.text else []
        else:
            try:
                text, spans = render_chat(document, self.tokenizer)
            except ValueError as error:
                raise ValueError(f"{where}: {error}.") from error
        blocks = (text[start : start + _PASSAGE_CHARS] for start in range(0, len(text), _PASSAGE_CHARS))
        for passage in _cut(blocks, spans):
            passage.is_chat = document.messages is not None
            if document.counted_text is not None:
                passage.counted_text = document.counted_text if passage.first else ""
            yield passage

    def _encode_batch(self, batch: list[Passage]) -> Iterator[Passage]:
        encodings = self.tokenizer.backend.encode_batch([passage.context + passage.text for passage in batch])
        for passage, encoding in zip(batch, encodings, strict=True):
            self._fill(passage, encoding)
            yield passage

    def _fill(self, passage: Passage, encoding: Any) -> None:
        ids, skipped, shift = encoding.ids, 0, len(passage.context)
        if passage.context:
            context_ids = self.tokenizer.backend.encode(passage.context).ids
            if ids[: len(context_ids)] == context_ids:
                skipped = len(context_ids)
            else:  # a token straddles the cut
                encoding, shift = self.tokenizer.backend.encode(passage.text), 0
            ids = encoding.ids[skipped:]

        spans = passage.spans
        scored = np.ones(len(ids), dtype=bool)
        if spans not in ([(0, len(passage.text))], [(-1, len(passage.text))]):
            starts, ends = (np.array(encoding.offsets[skipped:], dtype=np.int64).reshape(-1, 2) - shift).T
            scored[:] = False
            for start, end in spans:
                scored |= (ends > start) & (starts < end)

        # A chat template writes its own start and end tokens, and so may the user.
        wrap = not passage.is_chat
        if passage.first and ids:
            if wrap and self.start_id not in (None, ids[0]):
                ids, scored = [self.start_id, *ids], np.concatenate([[False], scored])
            else:
                scored[0] = False  # nothing predicts it, so its text is not counted either
                unscored_end = encoding.token_to_chars(0)[1]
                spans = [(max(start, unscored_end), end) for start, end in spans if end > unscored_end]
        if passage.last and wrap and passage.spans and ids and self.end_id not in (None, ids[-1]):
            ids, scored, passage.end_added = [*ids, self.end_id], np.concatenate([scored, [True]]), True
        passage.ids, passage.scored = np.array(ids, dtype=np.uint32), scored
        passage.counts = self._count(passage, spans)

    def _count(self, passage: Passage, spans: list[Span]) -> NDArray[np.int64]:
        if passage.counted_text is not None:
            texts, continues = [passage.counted_text], not passage.first
        else:
            texts = [self._special_text.sub("", passage.text[max(start, 0) : end]) for start, end in spans]
            continues = bool(spans) and spans[0][0] < 0
        # Words are the parts of re.split(r"\s+", text), as in lm-evaluation-harness.
        words = sum(_WHITE_SPACE.subn("", text)[1] + 1 for text in texts) - continues
        if continues and texts[0][:1].isspace() and passage.context[-1].isspace():
            words -= 1
        return np.array([sum(len(text.encode()) for text in texts), sum(map(len, texts)), words], dtype=np.int64)


def _with_last_newline(blocks: Iterable[str]) -> Iterator[str]:
    """Editors differ on whether they end the last line, and that must not change the tokens."""
    block = "\n"
    for block in blocks:
        yield block
    if not block.endswith("\n"):
        yield "\n"


def _cut(blocks: Iterable[str], spans: list[Span] | None) -> Iterator[Passage]:
    """Passages of bounded length. ``spans=None`` scores all. A span that began earlier starts at -1."""
    pending, context, offset = "", "", 0

    def passage(text: str, last: bool) -> Passage:
        whole = [(0, offset + len(text))] if spans is None else spans
        inside = [
            (max(start - offset, -1), min(end - offset, len(text)))
            for start, end in whole
            if end > offset and start < offset + len(text)
        ]
        return Passage(text, inside, context, first=offset == 0, last=last)

    for block in blocks:
        pending += block
        while len(pending) > _PASSAGE_CHARS:
            matches = (cut.match(pending, _PASSAGE_CHARS // 2, _PASSAGE_CHARS) for cut in _CUTS)
            end = next((match.end() for match in matches if match), _PASSAGE_CHARS)
            yield passage(pending[:end], last=False)
            pending, context, offset = pending[end:], pending[max(end - _CONTEXT_CHARS, 0) : end], offset + end
    yield passage(pending, last=True)
