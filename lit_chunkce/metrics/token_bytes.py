"""How many UTF-8 bytes of text each token stands for."""

import json
import re
import unicodedata
import warnings
from collections.abc import Callable
from typing import Any

import torch

_SPACE_MARK = "▁"
_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_SAMPLES = {
    "English": "The Quick brown fox, aged 12, jumps.",
    "accented Latin": "Déjà vu à Zürich, señor",
    "Cyrillic": "Съешь ещё этих булок",
    "Arabic": "مرحبا بالعالم",
    "Devanagari": "नमस्ते दुनिया",
    "Chinese": "今天天气很好",
    "emoji": "ok 🙂🚀",
    "compatibility characters": "ﬁne ½ x²",
    "code": "def f(x):\n\tif x:\n        return  x",
}


def token_byte_table(tokenizer: Any) -> torch.Tensor:
    """Return the UTF-8 length of every token as an int64 tensor, with 0 for special tokens.

    Tokens are measured from the vocabulary, since decoding one alone mangles part of a character. A tokenizer that
    does not give sample text back gets a warning, because bits per byte then flatters the model.

    Args:
        tokenizer: a transformers tokenizer or a ``tokenizers.Tokenizer``.
    """
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if hasattr(backend, "to_str"):
        return _from_backend(backend, set(getattr(tokenizer, "all_special_ids", ())))
    if hasattr(tokenizer, "added_tokens_decoder"):
        return _from_python_tokenizer(tokenizer)
    raise TypeError(f"Expected a transformers tokenizer or a tokenizers.Tokenizer, got {type(tokenizer).__name__}.")


def _from_backend(backend: Any, special_ids: set[int]) -> torch.Tensor:
    spec = json.loads(backend.to_str())
    model = spec["model"]
    steps = _step_types([spec["normalizer"], spec["pre_tokenizer"], spec["decoder"]])
    vocab = backend.get_vocab(with_added_tokens=False)
    measure = _choose_measure(model, steps, vocab)
    lengths = {index: measure(piece) for piece, index in vocab.items()}
    for added in spec["added_tokens"]:
        # Added tokens are plain text, not spelled in the model's alphabet.
        lengths.setdefault(added["id"], len(added["content"].encode()))
        if added["special"]:
            special_ids.add(added["id"])
    unknown_id = model.get("unk_id", vocab.get(model.get("unk_token")))
    table = _as_table(lengths, special_ids, unknown_id)

    # The caller's padding and truncation would look like lost text.
    plain = type(backend).from_str(json.dumps({**spec, "padding": None, "truncation": None}))
    _warn_if_lossy(
        table,
        unknown_id,
        encode=lambda text: plain.encode(text, add_special_tokens=False).ids,
        decode=plain.decode if spec["decoder"] else None,
    )
    return table


def _from_python_tokenizer(tokenizer: Any) -> torch.Tensor:
    vocab = tokenizer.get_vocab()
    one_character_a_byte = hasattr(tokenizer, "byte_encoder") or tokenizer.tokenize("é") == ["Ã", "©"]
    model = {"byte_fallback": "<0x41>" in vocab, "type": "WordPiece" if "##s" in vocab else None}
    measure = _choose_measure(model, {"ByteLevel"} if one_character_a_byte else set(), vocab)
    lengths = {index: measure(piece) for piece, index in vocab.items()}
    special_ids = set(tokenizer.all_special_ids)
    for index, added in tokenizer.added_tokens_decoder.items():
        lengths[index] = len(added.content.encode())
        if added.special:
            special_ids.add(index)
    table = _as_table(lengths, special_ids, tokenizer.unk_token_id)
    _warn_if_lossy(
        table,
        tokenizer.unk_token_id,
        encode=lambda text: tokenizer.encode(text, add_special_tokens=False),
        decode=tokenizer.decode,
    )
    return table


def _step_types(node: Any) -> set[str]:
    """The names of the steps in a part of tokenizer.json, through nested sequences."""
    if isinstance(node, list):
        return set().union(*map(_step_types, node))
    if isinstance(node, dict):
        return {node.get("type", "")} | _step_types(list(node.values()))
    return set()


def _choose_measure(model: dict[str, Any], steps: set[str], vocab: dict[str, int]) -> Callable[[str], int]:
    word_end = model.get("end_of_word_suffix") or None
    continuation = model.get("continuing_subword_prefix") or ("##" if model["type"] == "WordPiece" else None)
    byte_fallback = model.get("byte_fallback") or "ByteFallback" in steps
    marks_spaces = "Metaspace" in steps or any(piece.startswith(_SPACE_MARK) for piece in vocab)

    def measure(piece: str) -> int:
        if word_end and piece.endswith(word_end):
            piece = piece.removesuffix(word_end) + " "
        if "ByteLevel" in steps:
            return len(piece)  # each character spells one byte
        if byte_fallback and _BYTE_PIECE.fullmatch(piece):
            return 1
        if continuation:
            if piece.startswith(continuation) and piece != continuation:
                return len(piece.removeprefix(continuation).encode())
            return len(piece.encode()) + _usually_follows_space(piece)
        return len((piece.replace(_SPACE_MARK, " ") if marks_spaces else piece).encode())

    return measure


def _usually_follows_space(piece: str) -> bool:
    # WordPiece drops spaces, and starts a new word at every punctuation mark and ideograph.
    return piece[:1].isalnum() and unicodedata.east_asian_width(piece[0]) != "W"


def _as_table(lengths: dict[int, int], special_ids: set[int], unknown_id: int | None) -> torch.Tensor:
    silent = special_ids | {unknown_id}
    size = max(lengths, default=-1) + 1
    return torch.tensor([0 if index in silent else lengths.get(index, 0) for index in range(size)], dtype=torch.int64)


def _warn_if_lossy(
    table: torch.Tensor,
    unknown_id: int | None,
    encode: Callable[[str], list[int]],
    decode: Callable[[list[int]], str] | None,
) -> None:
    samples_by_cause: dict[str, list[str]] = {}
    if encode("The Quick") == encode("the quick") and set(encode("the quick")) - {unknown_id}:
        samples_by_cause["it lower-cases text"] = ["English"]
    for name, text in _SAMPLES.items():
        ids = encode(text)
        if unknown_id in ids:
            cause: str | None = "it turns text into the unknown token <unk>"
        else:
            cause = _describe_change(text, decode(ids) if decode else text, int(table[ids].sum()))
        if cause:
            samples_by_cause.setdefault(cause, []).append(name)
    if samples_by_cause:
        causes = "; ".join(f"{cause} ({', '.join(names)})" for cause, names in samples_by_cause.items())
        warnings.warn(
            f"This tokenizer loses text: {causes}. Bits per byte on such text cannot be compared with another "
            "tokenizer's.",
            stacklevel=4,
        )


def _describe_change(text: str, decoded: str, counted_bytes: int) -> str | None:
    decoded = decoded.strip(" ")
    if decoded == text:
        # SentencePiece puts one space before the text.
        return None if counted_bytes - len(text.encode()) in (0, 1) else "its tokens do not add up to the text's bytes"
    if decoded == text.lower():
        return None  # reported once, by the caller
    if "".join(decoded.lower().split()) == "".join(text.lower().split()):
        return "it changes white space"
    return "its normalisation changes or drops characters"
