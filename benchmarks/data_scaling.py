"""Time and peak memory of building the token cache and its rows, at one and ten times a corpus.

python benchmarks/data_scaling.py [--megabytes 1]
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


def make_texts(megabytes: int):
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(5000)]
    left = megabytes * 10**6
    while left > 0:
        text = " ".join(rng.choices(words, k=rng.randint(20, 600)))
        left -= len(text)
        yield text


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(corpus: Path, megabytes: int) -> None:
    from lit_chunkce import TextDataModule

    folder = corpus.parent
    before, start = peak_mib(), time.perf_counter()
    data = TextDataModule({"text": corpus}, tokenizer=folder / "tokenizer.json", val_fraction=0, cache_dir=folder)
    data.prepare_data()
    data.setup("fit")
    seconds, rows, peak = time.perf_counter() - start, len(data.train_dataloader()), peak_mib()
    print(
        f"| {megabytes} MB {corpus.suffix} | {rows:,} | {seconds:.1f} | {peak:.0f} | {peak - before:.0f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1, help="size of the smaller corpus")
    smaller = parser.parse_args().megabytes
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(make_texts(1), trainer)

    print("| Corpus | Rows | Seconds | Peak RSS, MiB | Above imports, MiB |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        for suffix in (".jsonl", ".txt"):
            for megabytes in (smaller, 10 * smaller):
                corpus = Path(folder, f"corpus{suffix}")
                with corpus.open("w") as file:
                    for text in make_texts(megabytes):
                        print(json.dumps({"text": text}) if suffix == ".jsonl" else text, file=file)
                # A new process for each case, since a process's peak never falls.
                process = multiprocessing.get_context("spawn").Process(target=measure, args=(corpus, megabytes))
                process.start()
                process.join()
                if process.exitcode:
                    sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
