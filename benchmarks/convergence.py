"""Exact against sampled gradients over several seeds, with validation loss split by token frequency.

python -m benchmarks.convergence scratch --steps 600 --seeds 5 --tolerances 0.01 0.1
python -m benchmarks.convergence finetune --steps 60 --seeds 3 --val-rows 120

All runs of a seed get the same start, batches and dropout, so their difference is the sampling's.
"""

import argparse
import sys

import torch

import lit_chunkce as lc
from benchmarks.measure import table

VOCAB = 16384  # of the model that trains from scratch
BANDS = {"top 100": (0, 100), "to 1,000": (100, 1000), "rarer": (1000, 10**9)}  # by count in the training text


def corpus(tokenizer_name: str | None, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Python's own prose and code, as rows of ``length`` + 1 tokens for training and for validation."""
    data = lc.PythonTextDataModule(vocab_size=VOCAB)
    data.setup("fit")
    splits = []
    for loader in (data.train_dataloader(), data.val_dataloader()):
        rows = [batch["input_ids"][0].tolist() for batch, _ in zip(loader, range(48), strict=False)]
        if tokenizer_name is not None:
            from transformers import AutoTokenizer

            texts = [data.tokenizer.decode(row) for row in rows]
            rows = AutoTokenizer.from_pretrained(tokenizer_name)(texts, verbose=False).input_ids
        tokens = torch.tensor([token for row in rows for token in row])
        splits.append(tokens[: len(tokens) // (length + 1) * (length + 1)].view(-1, length + 1))
    return splits[0], splits[1]


def train(args: argparse.Namespace, seed: int, tolerance: float, rows: torch.Tensor) -> torch.nn.Module:
    torch.manual_seed(seed)
    scratch = args.kind == "scratch"
    model = lc.GPT(VOCAB, heads=1) if scratch else lc.load_pretrained(args.model)
    lc.chunk_head(model, gradient_tolerance=tolerance)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3 if scratch else 1e-4, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(10 * (n + 1) / args.steps, 1 - n / args.steps)
    )
    for step, chosen in enumerate(torch.randint(len(rows), (args.steps, args.batch_size))):
        lc.set_sampling_step(step)
        model(rows[chosen, :-1], shift_labels=rows[chosen, 1:]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


def gradient_error(model: torch.nn.Module, rows: torch.Tensor, tolerance: float) -> float:
    """The relative error of the whole model's gradient. It shows whether the pass sampled at all."""

    def gradient(value: float) -> torch.Tensor:
        loss = lc.chunk_head(model, gradient_tolerance=value)(rows[:, :-1], shift_labels=rows[:, 1:]).loss
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    exact = gradient(0)
    return float((gradient(tolerance) - exact).norm() / exact.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("scratch", "finetune"))
    parser.add_argument("--model", default="distilgpt2")
    for name, default in {"steps": 600, "seeds": 3, "batch-size": 4, "length": 128, "val-rows": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--tolerances", type=float, nargs="+", default=[0.01])
    args = parser.parse_args()

    rows, held_out = corpus(None if args.kind == "scratch" else args.model, args.length)
    held_out = held_out[torch.linspace(0, len(held_out) - 1, min(args.val_rows, len(held_out))).long()]
    counts = torch.bincount(rows.flatten(), minlength=int(held_out.max()) + 1)
    place = counts.argsort(descending=True, stable=True).argsort()[held_out[:, 1:]]
    seen = counts[held_out[:, 1:]] > 0
    masks = {name: seen & (place >= low) & (place < high) for name, (low, high) in BANDS.items()}
    masks = {"all": place >= 0, **masks, "unseen": ~seen}
    tolerances = [0.0, *args.tolerances]
    losses, errors = torch.zeros(len(tolerances), args.seeds, len(masks)), torch.zeros(len(tolerances), args.seeds)
    for seed in range(args.seeds):
        for index, tolerance in enumerate(tolerances):
            model = train(args, seed, tolerance, rows)
            with torch.no_grad():
                nll = torch.cat([model(part[:, :-1], shift_labels=part[:, 1:]).stats.nll for part in held_out.split(8)])
            losses[index, seed] = torch.stack([nll[mask].mean() for mask in masks.values()])
            errors[index, seed] = gradient_error(model, rows[: args.batch_size], tolerance) if tolerance else 0
            print(f"seed {seed}, tolerance {tolerance}: {losses[index, seed].tolist()}", file=sys.stderr, flush=True)

    def summary(values: torch.Tensor, sign: str = "") -> list[str]:
        pairs = zip(values.mean(0), values.std(0) / args.seeds**0.5, strict=True)
        return [f"{mean:{sign}.4f} ± {error:.4f}" for mean, error in pairs]

    header = ["Mean ± standard error", *(f"{name} ({int(mask.sum()):,})" for name, mask in masks.items())]
    differences = [
        [f"{tolerance} less exact", *summary(losses[index] - losses[0], "+"), f"{errors[index].mean():.4f}"]
        for index, tolerance in enumerate(args.tolerances, 1)
    ]
    print(table([*header, "Gradient error at the end"], [["exact", *summary(losses[0]), ""], *differences]))


if __name__ == "__main__":
    main()
