"""Time and peak memory of building the token cache and its rows, at one and ten times a corpus.

python -m benchmarks.data_scaling [--megabytes 2] [--only corpus.txt corpus.csv]
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
CORPORA = ["corpus.txt", "corpus.jsonl", "corpus.json", "corpus.csv", "corpus.parquet", "corpus.bin", "chats.jsonl"]


def make_texts(megabytes: float):
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(5000)]
    left = megabytes * 10**6
    while left > 0:
        text = " ".join(rng.choices(words, k=rng.randint(20, 600)))
        left -= len(text)
        yield text


def write_corpus(path: Path, megabytes: float, end_id: int) -> None:
    texts = make_texts(megabytes)
    if path.suffix == ".bin":  # a token a byte of text, so two bytes of file
        with path.open("wb") as file:
            for text in texts:
                file.write(np.array([*text.encode(), end_id], "<u2").tobytes())
    elif path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": list(texts)}), path)
    else:
        with path.open("w", newline="") as file:
            if path.suffix == ".csv":
                csv.writer(file).writerows([text] for text in ["text", *texts])
            elif path.suffix == ".json":
                json.dump([{"text": text} for text in texts], file)
            elif path.stem.startswith("chats"):
                file.writelines(json.dumps(as_chat(text)) + "\n" for text in texts)
            else:
                file.writelines((json.dumps({"text": t}) if path.suffix == ".jsonl" else t) + "\n" for t in texts)


def as_chat(text: str) -> dict:
    size, roles = len(text) // 4 + 1, ["user", "assistant"] * 2
    return {"messages": [{"role": role, "content": text[n * size : (n + 1) * size]} for n, role in enumerate(roles)]}


def peak_mib() -> float:
    # getrusage would also count the parent's peak, which a new process inherits on Linux.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(corpus: Path) -> None:
    """One process builds the smaller corpus and then the larger, since a process's peak never falls."""
    from transformers import PreTrainedTokenizerFast

    from lit_chunkce import TextDataModule

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(corpus.with_name("tokenizer.json")), eos_token=END)
    cells = []
    for path in (corpus.with_stem(f"{corpus.stem}{size}") for size in (0, 1, 10)):  # the first only loads libraries
        source = {"path": path, "dtype": "uint16"} if path.suffix == ".bin" else path
        start = time.process_time()
        data = TextDataModule(
            {"text": source}, tokenizer=tokenizer, chat_template=CHATML, val_fraction=0, cache_dir=corpus.parent
        )
        data.setup("fit")
        cells.append((time.process_time() - start, peak_mib()))
    (_, base), (small, small_peak), (large, large_peak) = cells
    print(
        f"| {corpus.name} | {small:.2f} | {large:.2f} | {small_peak - base:.0f} | {large_peak - base:.0f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=2, help="text in the smaller corpus")
    parser.add_argument("--only", nargs="+", choices=CORPORA, default=CORPORA)
    args = parser.parse_args()
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = [END, "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(make_texts(1), trainer)

    small, large = f"{args.megabytes:g} MB", f"{10 * args.megabytes:g} MB"
    print(
        f"| Corpus | CPU seconds, {small} | {large} | MiB added to the peak, {small} | {large} |\n{'|---' * 5}|",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        for corpus in (Path(folder, name) for name in args.only):
            for size in (0, 1, 10):
                path = corpus.with_stem(f"{corpus.stem}{size}")
                write_corpus(path, size * args.megabytes or 0.001, tokenizer.token_to_id(END))
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(corpus,))
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
