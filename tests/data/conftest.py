import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_CHUNKCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture
def byte_tokenizer():
    """One token a byte, so that a test can say what each token must be."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return tokenizer


@pytest.fixture
def hf_tokenizer(byte_tokenizer):
    transformers = pytest.importorskip("transformers")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer, eos_token="<|endoftext|>")


@pytest.fixture
def make(byte_tokenizer):
    """Build a data module over one source, and set it up."""
    from lit_chunkce.data import TextDataModule

    def make(source, stage="fit", **options):
        options = {"tokenizer": byte_tokenizer, "val_fraction": 0, "seq_len": 256, **options}
        data = TextDataModule(source if isinstance(source, dict) else {"main": source}, **options)
        data.prepare_data()
        data.setup(stage)
        return data

    return make


@pytest.fixture
def scored(byte_tokenizer):
    """The text of each row's targets."""

    def scored(loader):
        rows = [row for batch in loader for row in batch["shift_labels"]]
        return [byte_tokenizer.decode(row[row != -100].tolist(), skip_special_tokens=False) for row in rows]

    return scored
