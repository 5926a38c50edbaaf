import random
import re
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lit_chunkce.data import encoding

END = "<|endoftext|>"
COUNTS = ("num_bytes", "num_chars", "num_words")


def random_texts(count, longest):
    rng = random.Random(0)
    words = ["the", "cat", "é🙂", "今天", "sat,", "\n\n", "  x"]
    return [" ".join(rng.choices(words, k=rng.randint(1, longest))) for _ in range(count)]


def counts_of(text):
    return [len(text.encode()), len(text), len(re.split(r"\s+", text))]


def total_counts(batches):
    return [sum(int(batch[name].sum()) for batch in batches) for name in COUNTS]


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("seq_len", [2, 7, 64])
def test_every_target_is_trained_once_from_its_own_document(packing, seq_len, make, byte_tokenizer):
    texts, end = random_texts(20, 25), byte_tokenizer.token_to_id(END)
    expected = Counter()
    for text in texts:
        ids = [end, *byte_tokenizer.encode(text).ids, end]
        for at in range(0, len(ids) - 1, seq_len):
            window = ids[at : at + seq_len + 1]
            expected.update((tuple(window[:t]), window[t]) for t in range(1, len(window)))
    seen = Counter()
    for batch in make([{"text": t} for t in texts], packing=packing, seq_len=seq_len, batch_size=3).train_dataloader():
        assert ("position_ids" in batch, "attention_mask" in batch) == (packing, not packing)
        for row, t in (batch["shift_labels"] != -100).nonzero().tolist():
            start = t - int(batch["position_ids"][row, t]) if packing else 0
            seen[tuple(batch["input_ids"][row, start : t + 1].tolist()), int(batch["shift_labels"][row, t])] += 1
    assert seen == expected


def test_transformers_keeps_packed_documents_apart(make):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=259, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config.initializer_range = 0.5
    model = transformers.LlamaForCausalLM(config).eval()

    def total_loss(packing):
        total = 0.0
        for batch in make([{"text": text} for text in random_texts(6, 8)], packing=packing).train_dataloader():
            labels, _ = batch.pop("shift_labels"), batch.pop("type_ids")
            logits = model(**batch, use_cache=False).logits
            total += torch.nn.functional.cross_entropy(logits[0], labels[0], reduction="sum").item()
        return total

    assert total_loss(True) == pytest.approx(total_loss(False), rel=1e-5)


def test_the_end_of_an_answer_sees_its_long_prompt(make, scored, byte_tokenizer):
    with pytest.warns(UserWarning, match=r"1 answer\(s\) are cut in two"):
        data = make([{"prompt": "p" * 20 + "question", "completion": "ok"}], seq_len=10, packing=False)
    assert sorted(scored(data.train_dataloader())) == [END, "ok"]
    inputs = {byte_tokenizer.decode(batch["input_ids"][0].tolist()) for batch in data.train_dataloader()}
    assert inputs == {"pquestiono", "questionok"}


def test_answers_that_a_rows_end_cuts_are_counted_once_each(make):
    lengths = [(3, 4), (10, 4), (25, 4), (8, 4), (5, 30), (5, 6)]  # the last three cross a multiple of 10
    records = [{"prompt": "p" * prompt, "completion": "c" * answer} for prompt, answer in lengths]
    with pytest.warns(UserWarning, match=r"'main': 3 answer\(s\) are cut in two"):
        make([*records, {"text": "t" * 30}], seq_len=10)


@pytest.mark.parametrize("stride", [None, 1, 5])
def test_rolling_windows_score_each_token_once_with_full_context(stride, make, byte_tokenizer):
    texts = random_texts(4, 20)
    data = make({str(i): [{"text": t}] for i, t in enumerate(texts)}, "test", seq_len=16, test_stride=stride)
    for type_id, text in enumerate(texts):
        batches = [batch for batch in data.test_dataloader() if batch["type_ids"] == type_id]
        ids, done = [byte_tokenizer.token_to_id(END), *byte_tokenizer.encode(text).ids], 0
        for batch in batches:
            targets = batch["shift_labels"][batch["shift_labels"] != -100].tolist()
            assert len(targets) == min((done and stride) or 16, len(ids) - 1 - done)
            assert targets == ids[done + 1 : done + 1 + len(targets)]
            done += len(targets)
            assert batch["input_ids"][0].tolist() == ids[max(done - 16, 0) : done]
        assert done == len(ids) - 1
        assert total_counts(batches) == counts_of(text)


def test_disjoint_windows_leave_each_first_token_unscored(make, scored):
    data = make([{"text": "abcdefghi"}], "test", seq_len=4, test_windows="disjoint", add_bos=False)
    assert scored(data.test_dataloader()) == ["bcd", "fgh"]
    assert total_counts(list(data.test_dataloader()))[0] == 6


@pytest.mark.parametrize(
    ("record", "options", "counted"),
    [
        ({"prompt": "a long question? ", "completion": "é b"}, {}, "é b"),
        ({"text": "ab", "page": " x y é "}, {"fields": {"counted_text": "page"}}, " x y é "),
        ({"text": "abc d"}, {"add_bos": False}, "bc d"),
        ({"text": f"ab{END}"}, {}, "ab"),
    ],
)
def test_counts_are_those_of_the_scored_text(record, options, counted, make):
    assert total_counts(list(make([record], "test", seq_len=3, **options).test_dataloader())) == counts_of(counted)


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
@pytest.mark.parametrize("prompt_chars", [0, 700])
@pytest.mark.filterwarnings("ignore:This tokenizer loses text")
def test_encoding_in_passages_changes_nothing(kind, prompt_chars, make, monkeypatch):
    monkeypatch.setattr(encoding, "_PASSAGE_CHARS", 300)
    text = " ".join(random_texts(40, 40))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = getattr(pre_tokenizers, kind)(), getattr(decoders, kind)()
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    record = {"prompt": text[:prompt_chars], "completion": text[prompt_chars:]}
    batches = list(make([record], "test", tokenizer=tokenizer).test_dataloader())
    whole = tokenizer.encode(text)
    expected = [token for token, (_, end) in zip(whole.ids, whole.offsets, strict=True) if end > prompt_chars]
    assert [label for batch in batches for label in batch["shift_labels"][0].tolist() if label != -100] == expected
    first = min(start for start, end in whole.offsets if end > prompt_chars)
    assert total_counts(batches) == counts_of(text[first:])


def test_nats_and_bytes_cover_the_same_text_after_a_prompt(make):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=[END], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(["the answer is unknown"], trainer)
    for cut, scored_text in ((13, " unknown"), (14, " unknown"), (16, " unknown"), (5, " answer is unknown")):
        record = {"prompt": "the answer is unknown"[:cut], "completion": "the answer is unknown"[cut:]}
        (batch,) = make([record], "test", tokenizer=tokenizer).test_dataloader()
        assert tokenizer.decode(batch["shift_labels"][batch["shift_labels"] != -100].tolist()) == scored_text
        assert total_counts([batch]) == counts_of(scored_text)


def test_split_is_by_document_and_keeps_copies_together(make, scored):
    data = make([{"text": f"doc {i % 20}"} for i in range(40)], val_fraction=0.25, packing=False)
    train, val = scored(data.train_dataloader()), scored(data.val_dataloader())
    assert (len(train), len(val)) == (30, 10)
    assert not set(train) & set(val)


def test_weights_set_shares_and_reach_every_row(make, scored):
    sources = {name: [{"text": f"{name}{i}"} for i in range(size)] for name, size in {"a": 4, "b": 36}.items()}
    loader = make(sources, weights={"a": 3, "b": 1}, packing=False).train_dataloader()
    epochs = [scored(loader) for _ in range(4)]
    assert all(Counter(text[0] for text in epoch) == {"a": 30, "b": 10} for epoch in epochs)
    assert len({text for epoch in epochs for text in epoch}) == 40
