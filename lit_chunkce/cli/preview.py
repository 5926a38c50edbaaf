"""``lightning preview``: a few rows of each source with the scored tokens marked, and each source's totals."""

import io
import itertools
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from lightning.pytorch.cli import LightningArgumentParser

from lit_chunkce.cli.config import CommandConfig
from lit_chunkce.data import TextDataModule
from lit_chunkce.data.layout import Layout
from lit_chunkce.data.report import describe, describe_cuts
from lit_chunkce.data.template import common_length

_OPEN, _CLOSE = "⟦", "⟧"
_GREEN, _RESET = "\x1b[32m", "\x1b[0m"
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f⟦⟧]")  # these would move the cursor, or pass for marks
_WINDOWS_SHOWN = 3  # of a packed row


def main(arguments: list[str]) -> None:
    """Run the command on what was typed after its name."""
    config = CommandConfig(
        "preview", "Shows which tokens of your data are scored. Loads no weights.", arguments, _flags
    )
    settings = config.settings
    if settings.rows < 0 or settings.chars < 0:
        config.parser.error("--rows and --chars must be at least 0.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        data = config.build_data()
        if not isinstance(data, TextDataModule):
            config.parser.error(f"preview reads a TextDataModule, and `data` is a {type(data).__name__}.")
        if data.tokenizer is None and not getattr(data, "is_built_in", False):
            data.tokenizer = _model_tokenizer(config, data)
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", r"Source .*(time\(s\), first at|left out \d+ of|are cut in two)"
            )  # printed below
            data.setup("validate")  # which lays out the training rows too
            if data.has_test_sources:  # without them the test stage only scores the other sources again
                data.setup("test")
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        lines = list(_report(data, settings.rows, settings.chars, colour))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    print(*lines, sep="\n")


def _flags(parser: LightningArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=2, help="Rows to show of each source.")
    parser.add_argument("--chars", type=int, default=400, help="Longer stretches lose their middle. 0 shows all.")


def _model_tokenizer(config: CommandConfig, data: TextDataModule) -> Any:
    """The tokenizer that ``fit`` would take from the model. None if the data trains its own."""
    given = config.settings.get("model.init_args.model.init_args") or {}
    name = given.get("name") or given.get("pretrained_model_name_or_path")
    if not (name or data.max_vocab_size):
        config.parser.error("The config names no pretrained model to take a tokenizer from. Set --data.tokenizer.")
    return name


def _report(data: TextDataModule, rows: int, chars: int, colour: bool) -> Iterator[str]:
    yield f"Scored tokens are {_mark('marked like this', colour)}. ↵ is a line feed."
    splits: tuple[Literal["train", "val", "test"], ...] = ("train", "val", "test")
    seen = set()
    for split in splits if data.has_test_sources else splits[:2]:
        for layout in data.rows(split).layouts:
            is_new = layout.cache.folder not in seen or split == "train"
            seen.add(layout.cache.folder)
            yield f"\n== {_printable(data.types[layout.type_id])} ({split}) =="
            yield _totals(layout, data, data.rows(split).packed)
            if is_new:
                yield from (f"! {_printable(line)}" for line in _dropped(layout, split, data.seq_len))
                for row in range(min(rows, len(layout))):
                    yield from _row(layout, row, data.tokenizer, chars, colour)
    if data.stop_token_ids:
        names = (_decode(data.tokenizer, [token]) for token in data.stop_token_ids)
        yield f"\nThe training texts stop at {_printable(', '.join(names))}"


def _totals(layout: Layout, data: TextDataModule, packed: bool) -> str:
    lengths = layout.row_lengths()
    tokens = int(lengths.sum())
    scored = sum(int(layout.cache.scored(first + 1, end + 1).sum()) for _, _, first, end in layout.windows)
    if packed:
        slots = len(layout) * data.seq_len
    else:  # a batch is as wide as its longest row, so this goes by one shuffle
        shuffled, starts = np.random.default_rng(0).permutation(lengths), np.arange(0, len(lengths), data.batch_size)
        slots = int(np.maximum.reduceat(shuffled, starts) @ np.diff([*starts, len(lengths)])) if tokens else 0
    about = "" if packed or data.batch_size == 1 else "about "
    return (
        f"{_count(len(np.unique(layout.windows[:, 0])), 'document')}, {_count(len(layout), 'row')}, {tokens:,} tokens, "
        f"{scored:,} scored ({scored / max(tokens, 1):.1%}), padding {about}{(slots - tokens) / max(slots, 1):.1%}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _dropped(layout: Layout, split: str, seq_len: int) -> Iterator[str]:
    summary = layout.cache.summary
    yield from describe(summary) + describe_cuts(0 if split == "test" else layout.cut_answers(), split, seq_len)
    if (further := summary["documents"] + summary["skipped_records"] - summary["records"]) > 0:
        yield f"{further:,} turn(s) begin a document of their own, since the template rewrites the turns before them"
    if long := int(np.count_nonzero(layout.cache.documents["length"] > seq_len + 1)):
        yield f"{long:,} document(s) are longer than seq_len={seq_len}, so their later tokens do not see their start"


def _row(layout: Layout, row: int, tokenizer: Any, chars: int, colour: bool) -> Iterator[str]:
    windows = layout.row(row)
    shown = windows[:_WINDOWS_SHOWN] if chars else windows
    for number, (_, start, first, end) in enumerate(shown, 1):
        yield f"-- row {row + 1}, document {number} of {len(windows)} --"
        ids = layout.cache.tokens(start, end + 1).tolist()
        flags = [False] * (first + 1 - start) + layout.cache.scored(first + 1, end + 1).tolist()
        text, done, count = "", "", 0
        for is_scored, run in itertools.groupby(flags):
            # Decoding from the start each time keeps the spaces that a decoder strips from a text's beginning.
            count += len(list(run))
            before, done = done, _decode(tokenizer, ids[:count])
            stretch = done[common_length(before, done) :]
            if chars and len(stretch) > chars + 40:
                kept = (chars + 1) // 2
                stretch = f"{stretch[:kept]} … {len(stretch) - 2 * kept:,} characters … {stretch[-kept:]}"
            stretch = _printable(stretch).replace("\n", "↵\n")
            text += _mark(stretch, colour) if is_scored else stretch
        yield text.removesuffix("\n")


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return str(getattr(tokenizer, "backend_tokenizer", tokenizer).decode(ids, skip_special_tokens=False))


def _mark(text: str, colour: bool) -> str:
    return f"{_GREEN}{_OPEN}{text}{_CLOSE}{_RESET}" if colour else f"{_OPEN}{text}{_CLOSE}"


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
