import json

import pytest
from tokenizers import ByteLevelBPETokenizer

from tests.distributed.pool import Pool


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    made = {size: Pool(size, tmp_path_factory.mktemp("ranks")) for size in (2, 4)}
    yield made
    for pool in made.values():
        pool.close()


@pytest.fixture
def text_folder(tmp_path):
    texts = [f"document {number} counts {list(range(number))}" for number in range(20)]
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=300, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return str(tmp_path)
