"""Reproduce two published GPT-2 figures on the WikiText-2 test text. docs/data.md describes both methods.

python -m benchmarks.wikitext documents wikitext2_test_documents.jsonl
python -m benchmarks.wikitext joined wikitext2_test_joined.txt
"""

import argparse
import sys

from lightning import Trainer

from lit_chunkce import ChunkedLMModule, TextDataModule, TokenCount, load_pretrained

METHODS = {
    # lm-evaluation-harness: rolling windows over each document; words and bytes are those of the original page.
    "documents": ("test/word_perplexity", 37.37, {"fields": {"text": "scored_text", "counted_text": "page"}}),
    # The Hugging Face guide: disjoint windows over one text, whose first tokens are not scored.
    "joined": ("test/perplexity", 29.94, {"add_bos": False, "test_windows": "disjoint"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("path")
    args = parser.parse_args()
    key, published, options = METHODS[args.method]

    module = ChunkedLMModule(load_pretrained("gpt2"), metrics=[TokenCount()])
    data = TextDataModule(test_sources={"wikitext": args.path}, seq_len=1024, **options)
    (logged,) = Trainer(devices=1, logger=False).test(module, data, verbose=False)
    print(f"{key}: {logged[key]:.4f} (published: {published})")
    print(f"bits per byte: {logged['test/bits_per_byte']:.4f}; tokens: {logged['test/tokens']:,.0f}")
    sys.exit(abs(logged[key] - published) > 0.02)


if __name__ == "__main__":
    main()
