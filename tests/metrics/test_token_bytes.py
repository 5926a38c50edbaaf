import warnings

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from lit_chunkce.metrics.token_bytes import token_byte_table

TEXTS = ["é🙂", "the cat sat", "今天 the\n\tкот  sat", "<0x41> ##s"]


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(TEXTS[1:], trainer)
    return tokenizer


def sentence_piece(byte_fallback):
    pieces = ["<unk>", "▁", "▁the", "▁cat", "▁кот", "s", "a", "t"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] if byte_fallback else []
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def count(table, tokenizer, text):
    return int(table[tokenizer.encode(text).ids].sum())


def quiet_table(tokenizer):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return token_byte_table(tokenizer)


def test_byte_level_with_added_tokens():
    tokenizer = byte_level()
    tokenizer.add_tokens(["naïve 🙂"])
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.enable_truncation(2)
    table = quiet_table(tokenizer)
    tokenizer.no_truncation()
    assert (table.dtype, len(table)) == (torch.int64, tokenizer.get_vocab_size())
    for text in [*TEXTS, "a naïve 🙂 b"]:
        assert count(table, tokenizer, text + "<|end|>") == len(text.encode())


def test_sentence_piece_with_byte_fallback():
    tokenizer = sentence_piece(byte_fallback=True)
    table = quiet_table(tokenizer)
    for text in TEXTS[:3]:
        assert count(table, tokenizer, text) == len(f" {text}".encode())


def test_sentence_piece_without_byte_fallback_warns():
    with pytest.warns(UserWarning, match=r"<unk> \(.*Chinese"):
        assert token_byte_table(sentence_piece(byte_fallback=False)).tolist() == [0, 1, 4, 4, 7, 1, 1, 1]


def test_uncased_word_piece_warns():
    pieces = ["[UNK]", "the", "quick", "##ly", ",", "天"]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    with pytest.warns(UserWarning, match="lower-cases"):
        assert token_byte_table(tokenizer).tolist() == [0, 4, 6, 2, 1, 3]


def test_normalisation_warns():
    tokenizer = byte_level()
    tokenizer.normalizer = normalizers.NFKC()
    with pytest.warns(UserWarning, match="normalisation.*compatibility"):
        token_byte_table(tokenizer)


def test_special_tokens_that_all_special_ids_misses():
    transformers = pytest.importorskip("transformers")
    backend = byte_level()
    backend.add_special_tokens(["<|end|>", "<|role|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    assert quiet_table(tokenizer)[tokenizer("<|role|>é<|end|>").input_ids].tolist() == [0, 1, 1, 0]


def test_a_tokenizer_written_in_python():
    tokenizer = pytest.importorskip("transformers").ByT5Tokenizer()
    assert quiet_table(tokenizer)[tokenizer("é🙂").input_ids].sum() == 6


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="got str"):
        token_byte_table("gpt2")
