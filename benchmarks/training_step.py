"""A whole training step of a pretrained model with and without ``chunk_head``, in full and with LoRA.

python -m benchmarks.training_step time distilgpt2 --length 1024
python -m benchmarks.training_step curve distilgpt2 --length 64
"""

import argparse
import copy
import functools
import pydoc_data.topics

import torch
from transformers import AutoTokenizer

from benchmarks.measure import MIB, ratio, table
from benchmarks.timing import interleave, one_thread_until_timed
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("time", "curve"))
    parser.add_argument("name")
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lora-ranks", type=int, nargs="+", default=[0, 16], help="0 trains the whole model")
    args = parser.parse_args()
    if args.what == "time":
        one_thread_until_timed()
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
        steps, warm_ups = (
            {name: functools.partial(run.step, ids) for name, run in runs.items()} for ids in (data[0], data[0][:, :8])
        )
        plain, chunked = interleave(steps, args.rounds, warm_ups=warm_ups).values()
        if plain.error or chunked.error:
            raise RuntimeError(plain.error or chunked.error)
        # The weights and AdamW's two moments exist before the step.
        held = sum(parameter.nbytes * (3 if parameter.requires_grad else 1) for parameter in model.parameters())
        times = [f"{min(timing.seconds):.1f}" for timing in (plain, chunked)]
        peaks = [f"{(timing.peak + held) / MIB:,.0f}" for timing in (plain, chunked)]
        rows.append([title, *times, ratio(chunked.seconds, plain.seconds), *peaks])
    headers = {
        "time": ["Plain s", "Chunked s", "Ratio (range)", "Plain MiB", "Chunked MiB"],
        "curve": ["Step 1, plain", "chunked", "Step 30, plain", "chunked", "Largest difference"],
    }
    print(table(["Run", *headers[args.what]], rows))


if __name__ == "__main__":
    main()
