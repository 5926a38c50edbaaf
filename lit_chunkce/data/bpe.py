"""A byte-level BPE, trained on the user's own text and kept in the cache."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_info
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lit_chunkce.data.cache import build_folder, cache_key
from lit_chunkce.data.encoding import cut_into_passages, in_blocks
from lit_chunkce.data.records import Record
from lit_chunkce.data.report import Report
from lit_chunkce.data.sources import Snapshot, Source

SMALLEST_VOCABULARY = 257  # every byte, and the end token
_END_TOKEN = "<|endoftext|>"
_SAMPLE_CHARS = 2**24  # training holds each distinct word in memory, and more text hardly changes the result


def tokenizer_of_sources(root: Path, sources: Sequence[Source], vocab_size: int) -> Path:
    """The tokenizer.json for these sources. Each gives an equal share of the sample, if it has that much."""
    if not sources:
        raise ValueError("vocab_size trains a tokenizer on `sources`, and there are none. Give `tokenizer`.")
    snapshots = list(map(Snapshot, sources))
    texts = (text for snapshot in snapshots for text in _sample(snapshot, _SAMPLE_CHARS // len(snapshots)))
    key = cache_key("bpe", vocab_size, [snapshot.fingerprint for snapshot in snapshots], version=1)
    # In a small file, pairs that occur once would become tokens that the model cannot learn.
    return trained_tokenizer(root / key, texts, vocab_size, min_frequency=2)


def trained_tokenizer(folder: Path, texts: Iterable[str], vocab_size: int, min_frequency: int = 0) -> Path:
    """The tokenizer.json in ``folder``. ``texts`` are read only if it is not there yet."""

    def train(scratch: Path) -> None:
        rank_zero_info(f"Training a tokenizer, once. It is kept in {folder}.")
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=min_frequency,
            special_tokens=[_END_TOKEN],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(list(texts), trainer)  # a list, so that a record's error is raised here
        tokenizer.save(str(scratch / "tokenizer.json"))

    build_folder(folder, train, lambda found: bool(json.loads((found / "tokenizer.json").read_bytes())))
    return folder / "tokenizer.json"


def _sample(snapshot: Snapshot, chars: int) -> Iterator[str]:
    """About that many characters, spread evenly over the source."""
    share, read, taken = chars / max(sum(map(len, _texts(snapshot))), 1), 0, 0
    for text in _texts(snapshot):
        if taken <= share * read:
            taken += len(text)
            yield text
        read += len(text)


def _texts(snapshot: Snapshot) -> Iterator[str]:
    needs_its_own = "holds tokens, so no tokenizer can be trained on it. Give `tokenizer`: the one that made them."
    if snapshot.shards:
        raise ValueError(f"Source {snapshot.source.name!r} {needs_its_own}")
    for where, document in snapshot.documents(Report()):
        if isinstance(document, Record):
            if document.ids is not None:
                raise ValueError(f"{where} {needs_its_own}")
            turns = [str(message["content"] or "") for message in document.messages or ()]
            document = in_blocks("\n".join(turns) or document.prompt + document.text)
        yield from (passage.text for passage in cut_into_passages(document))
        if snapshot.has_tail:  # which is held out
            return
