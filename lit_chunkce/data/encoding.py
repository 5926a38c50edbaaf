"""Documents to tokens, in memory that does not grow with a document or with the corpus.

A document is cut into passages at places where no token straddles, and passages are tokenized in batches. Each is
tokenized after a little of the text before it, so the tokens are those of the whole. A chat is also cut where each
completion starts: at inference the prompt is tokenized alone, so no token may join it to the answer.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_chunkce.data.chat import Span, render_chat
from lit_chunkce.data.escaping import ESCAPE, Escaper, any_of
from lit_chunkce.data.messages import check_text
from lit_chunkce.data.records import Record
from lit_chunkce.data.report import Report
from lit_chunkce.data.sources import Document
from lit_chunkce.data.template import ChatTemplate
from lit_chunkce.data.tokenizer import TokenizerView

UNCOUNTED = -1  # the bytes, characters and words of a document that came as tokens; the test stage decodes it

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
    context: str = ""  # the text just before
    first: bool = True
    last: bool = True
    is_chat: bool = False
    is_escaped: bool = False
    same_record: bool = False  # the document is a further sequence of the previous one's conversation
    counted_text: str | None = None
    ids: NDArray[np.uint32] = field(init=False)
    scored: NDArray[np.bool_] = field(init=False)
    counts: NDArray[np.int64] = field(init=False)  # bytes, characters, words
    end_added: bool = False
    where: str = ""  # the place of its record


class Encoder:
    """Turns documents into tokens and says which are scored."""

    def __init__(
        self, template: ChatTemplate, escaper: Escaper, add_bos: bool | None, add_eos: bool, allow_drops: bool
    ) -> None:
        self.template, self.escaper, self.allow_drops = template, escaper, allow_drops
        self.tokenizer: TokenizerView = template.tokenizer
        self.start_ids = self.tokenizer.start_ids(add_bos)
        self.end_id = self.tokenizer.end_id if add_eos else None
        self._special_text = any_of(self.tokenizer.special_tokens)

    def encode(self, documents: Iterable[tuple[str, Document]], report: Report) -> Iterator[Passage]:
        """The passages of all documents, in order. What there is to say about them goes in ``report``."""
        batch: list[Passage] = []
        size = 0
        for where, document in documents:
            report.count(document, where)
            if isinstance(document, Record):
                passages = self._record(where, document, report)
            else:
                passages = cut_into_passages(_with_last_newline(document))
            for passage in passages:
                passage.where = where
                batch.append(passage)
                # The 64 lets empty records fill a batch too.
                size += len(passage.text) + len(passage.context) + len(getattr(passage, "ids", ())) + 64
                if size >= _BATCH_CHARS:
                    yield from self._encode_batch(batch, report)
                    batch, size = [], 0
        yield from self._encode_batch(batch, report)

    def count(self, text: str) -> NDArray[np.int64]:
        """The bytes, characters and words of a text that is scored whole."""
        return self._count(Passage(text, []), [(0, len(text))])

    def _record(self, where: str, record: Record, report: Report) -> Iterator[Passage]:
        notes: list[str] = []
        try:
            if record.ids is not None:
                documents: list[Iterable[Passage]] = [[passage] for passage in self._tokenized(record, report)]
            elif record.messages is not None:
                documents = self._chat(record, report, notes)
            else:
                text = record.prompt + record.text
                documents = [
                    cut_into_passages(in_blocks(text), [(len(record.prompt), len(text))] if record.text else [])
                ]
        except ValueError as error:
            raise ValueError(f"{where}: {error}.") from error
        for note in notes:
            report.note(note, where)
        for index, passages in enumerate(documents):
            for passage in passages:
                passage.is_chat = record.messages is not None
                passage.same_record = passage.is_chat and index > 0
                if record.counted_text is not None:
                    passage.counted_text = record.counted_text if passage.first and not index else ""
                    if record.ids is not None:
                        passage.counts = self._count(passage, [])
                        passage.counts[2] -= bool(index)  # words are counted once
                yield passage

    def _chat(self, record: Record, report: Report, notes: list[str]) -> list[Iterable[Passage]]:
        record, is_escaped = self._escape(record, notes)
        chat = render_chat(record, self.template, None if self.end_id is None else self.tokenizer.eos_token)
        if chat.dropped and not self.allow_drops:
            raise ValueError(
                f"{', and '.join(dict.fromkeys(chat.dropped))}. Set `chat_template` to one that writes it (plain_tools "
                "writes every part of a chat), or set allow_template_drops=True to go on without it"
            )
        notes += chat.dropped + chat.notes
        report.stop_ids.update(self.tokenizer.control_tokens[stop] for stop in chat.stops)
        report.chats += 1
        report.rescored_chats += self.template.source is not None or any("weight" in m for m in record.messages or ())

        def passages(text: str, spans: list[Span]) -> Iterator[Passage]:
            for passage in cut_into_passages(in_blocks(text), spans, [start for start, _ in spans]):
                passage.is_escaped = is_escaped and ESCAPE in passage.context + passage.text
                yield passage

        if is_escaped and any(ascii(ESCAPE)[1:-1] in text for text, _ in chat.sequences):
            raise ValueError("a message spells a special token, and the chat template cannot write that as text")
        return [passages(check_text(text, "the conversation"), spans) for text, spans in chat.sequences or [("", [])]]

    def _escape(self, record: Record, notes: list[str]) -> tuple[Record, bool]:
        in_prompts: list[str] = []
        in_answers: list[str] = []
        messages = [
            self.escaper.escape(message, in_answers if message["role"] == "assistant" else in_prompts)
            for message in record.messages or ()
        ]
        tools, variables = (self.escaper.escape(value, in_prompts) for value in (record.tools, record.variables))
        if not in_prompts and not in_answers:
            return record, False
        if ascii(ESCAPE)[1:-1] in ascii(record):
            raise ValueError("a chat that spells a special token cannot also hold U+FDD0, which is no character")
        for token in dict.fromkeys(in_answers):
            notes.append(f"an answer spells {token}, which is read as text unless special_tokens_in_messages names it")
        return replace(record, messages=messages, tools=tools, variables=variables), True

    def _tokenized(self, record: Record, report: Report) -> Iterator[Passage]:
        ids, size = np.array(record.ids, dtype=np.int64), self.tokenizer.vocab_size
        if len(wrong := np.flatnonzero((ids < 0) | (ids >= size))):
            raise ValueError(f"input_ids holds {ids[wrong[0]]}, which is beyond the tokenizer's vocabulary of {size:,}")
        scored = np.array(record.scored, dtype=bool)
        for start, end in itertools.pairwise([0, *(record.starts or ()), len(ids)]):
            passage = Passage("", [])
            passage.ids, passage.scored = ids[start:end].astype(np.uint32), scored[start:end]
            passage.scored[:1] = False  # nothing predicts it
            passage.counts = np.full(3, UNCOUNTED)
            for last in passage.ids[passage.scored][-1:].tolist():
                if self.tokenizer.backend.id_to_token(last) in self.tokenizer.special_tokens:
                    report.stop_ids[last] += 1
            yield passage

    def _encode_batch(self, batch: list[Passage], report: Report) -> Iterator[Passage]:
        encodings = self.tokenizer.backend.encode_batch([passage.context + passage.text for passage in batch])
        for passage, encoding in zip(batch, encodings, strict=True):
            if not hasattr(passage, "ids"):
                self._fill(passage, encoding)
                if passage.last and passage.spans and not passage.is_chat and self.end_id is not None:
                    report.stop_ids[self.end_id] += 1
            yield passage

    def _after_context(self, passage: Passage, encoding: Any) -> tuple[Any, int, int]:
        """An encoding that ends in the passage's tokens, and how many tokens and characters come before them."""
        encode = self.tokenizer.backend.encode
        if passage.is_escaped:
            encode, encoding = self.escaper.backend.encode, None
        # If a token straddles the cut, a line feed stands in for the context. With none, some tokenizers add a space.
        for context in (passage.context, "\n") if passage.context else ():
            encoding = encoding or encode(context + passage.text)
            context_ids = encode(context).ids
            if encoding.ids[: len(context_ids)] == context_ids:
                return encoding, len(context_ids), len(context)
            encoding = None
        return encoding or encode(passage.text), 0, 0

    def _fill(self, passage: Passage, encoding: Any) -> None:
        encoding, skipped, shift = self._after_context(passage, encoding)
        ids, spans = encoding.ids[skipped:], passage.spans
        if passage.is_escaped:
            self.escaper.check(passage.text, ids)
        scored = np.ones(len(ids), dtype=bool)
        if spans not in ([(0, len(passage.text))], [(-1, len(passage.text))]):
            starts, ends = (np.array(encoding.offsets[skipped:], dtype=np.int64).reshape(-1, 2) - shift).T
            inside = [(ends > start) & (starts < end) for start, end in spans]
            scored = np.logical_or.reduce([~scored, *inside])
            # A token that joins the prompt's end to the completion is scored, so all of its text is counted.
            spans = [(int(starts[on].min(initial=start)), end) for (start, end), on in zip(spans, inside, strict=True)]

        # A chat template writes its own start and end tokens, and so may the user.
        wrap = not passage.is_chat
        if passage.first and ids:
            if wrap and self.start_ids and self.start_ids[0] != ids[0]:
                ids, scored = [*self.start_ids, *ids], np.concatenate([[False] * len(self.start_ids), scored])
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
            texts = [text.replace(ESCAPE, "") for text in texts] if passage.is_escaped else texts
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


def in_blocks(text: str) -> Iterator[str]:
    return (text[start : start + _PASSAGE_CHARS] for start in range(0, len(text), _PASSAGE_CHARS))


def cut_into_passages(
    blocks: Iterable[str], spans: list[Span] | None = None, breaks: Sequence[int] = ()
) -> Iterator[Passage]:
    """Passages of bounded length, one of which starts at each of ``breaks``.

    ``spans=None`` scores all. A span that began in an earlier passage starts at -1.
    """
    pending, context, offset = "", "", 0

    def passage(text: str, last: bool) -> Passage:
        whole = [(0, offset + len(text))] if spans is None else spans
        # Spans are in order. These end after the passage's start, and start before its end.
        low = bisect.bisect_right(whole, offset, key=lambda span: span[1])
        high = bisect.bisect_left(whole, offset + len(text), key=lambda span: span[0])
        inside = [(max(start - offset, -1), min(end - offset, len(text))) for start, end in whole[low:high]]
        return Passage(text, inside, context, first=offset == 0, last=last)

    def next_end() -> int:
        following = bisect.bisect_right(breaks, offset)
        if following < len(breaks) and breaks[following] - offset < min(len(pending), _PASSAGE_CHARS):
            return breaks[following] - offset
        if len(pending) <= _PASSAGE_CHARS:
            return 0
        matches = (cut.match(pending, _PASSAGE_CHARS // 2, _PASSAGE_CHARS) for cut in _CUTS)
        return next((match.end() for match in matches if match), _PASSAGE_CHARS)

    for block in blocks:
        pending += block
        while end := next_end():
            yield passage(pending[:end], last=False)
            pending, context, offset = pending[end:], pending[max(end - _CONTEXT_CHARS, 0) : end], offset + end
    yield passage(pending, last=True)
