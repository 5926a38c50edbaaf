"""A whole training step of a pretrained model with and without ``chunk_head``, in full and with LoRA.

python -m benchmarks.training_step time distilgpt2 --length 1024
python -m benchmarks.training_step curve distilgpt2 --length 64
"""

import argparse
import copy
import pydoc_data.topics

import torch
from transformers import AutoTokenizer

from benchmarks.measure import MIB, interleave, ratio, table, time_and_peak
from lit_chunkce import chunk_head, load_pretrained


def text_rows(name: str, rows: int, length: int) -> torch.Tensor:
    text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return torch.tensor(tokens[: rows * length]).view(rows, 1, length)


class Run:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.losses = model.eval(), []  # no dropout, so that two runs can agree
        self.optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-5, fused=True)

    def step(self, ids: torch.Tensor) -> None:
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def held_bytes(self) -> int:
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        return sum(tensor.nbytes for tensor in (*self.model.parameters(), *moments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("time", "curve"))
    parser.add_argument("name")
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lora-ranks", type=int, nargs="+", default=[0, 16], help="0 trains the whole model")
    args = parser.parse_args()
    data, rows = text_rows(args.name, 30 if args.what == "curve" else 1, args.length), []
    for rank in args.lora_ranks:
        model = load_pretrained(args.name, lora_rank=rank)
        runs = {"plain": Run(copy.deepcopy(model)), "chunked": Run(chunk_head(model))}
        title = f"{args.name}, {args.length} tokens, {f'LoRA rank {rank}' if rank else 'full'}"
        if args.what == "curve":
            for ids in data:
                for run in runs.values():
                    run.step(ids)
            plain, chunked = (torch.tensor(run.losses) for run in runs.values())
            ends = [f"{losses[index]:.5f}" for index in (0, -1) for losses in (plain, chunked)]
            rows.append([title, *ends, f"{(plain - chunked).abs().max():.1e}"])
            continue
        times, peaks = {}, {}
        for name, run in runs.items():
            run.step(data[0][:, :8])  # makes the optimizer's state
            first, peak = time_and_peak(lambda run=run: run.step(data[0]))
            times[name], peaks[name] = [first], f"{(peak + run.held_bytes()) / MIB:,.0f}"
        later = interleave({name: lambda run=run: run.step(data[0]) for name, run in runs.items()}, args.rounds - 1)
        plain, chunked = (times[name] + later[name] for name in runs)
        rows.append([title, f"{min(plain):.1f}", f"{min(chunked):.1f}", ratio(chunked, plain), *peaks.values()])
    headers = {
        "time": ["Plain s", "Chunked s", "Ratio (range)", "Plain MiB", "Chunked MiB"],
        "curve": ["Step 1, plain", "chunked", "Step 30, plain", "chunked", "Largest difference"],
    }
    print(table(["Run", *headers[args.what]], rows))


if __name__ == "__main__":
    main()
