"""Peak memory and time of forward plus backward on one long row, feature by feature.

python -m benchmarks.long_context memory [TOKENS ...]   KiB a token with everything on, packed and as one document
python -m benchmarks.long_context features [--tokens 16384] [--rounds 3] [--rows ...]

The model is a transformers Llama: vocabulary 8,192, width 128, feed-forward 448, 8 layers, 2 heads and 1 key-value
head, in float32, with an 8 MiB head budget. Memory is the peak of all tensors above the weights, gradients included.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.measure import MIB, peak_bytes, ratio, table
from lit_chunkce import chunk_backbone, chunk_head

# name: (chunk_head, chunk_backbone). The rest use transformers' activation checkpointing.
FEATURES = {
    "plain": (False, False),
    "chunk_head": (True, False),
    "chunk_backbone": (True, True),
}


def reference_model(device: str) -> torch.nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=8192, hidden_size=128, intermediate_size=448, num_hidden_layers=8, num_attention_heads=2,
        num_key_value_heads=1, use_cache=False,
    )  # fmt: skip
    return LlamaForCausalLM(config).to(device)


def one_row(tokens: int, lengths: list[int] | None, device: str) -> dict[str, torch.Tensor]:
    """Documents of these lengths in turn, or one document."""
    ids = torch.randint(8192, (1, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    if lengths is None:
        return {"input_ids": ids, "labels": ids}
    cycle = torch.cat([torch.arange(length, device=device) for length in lengths])
    positions = cycle.repeat(tokens // len(cycle) + 1)[None, :tokens]
    return {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}


def stepper(model: torch.nn.Module, features: tuple[bool, bool]) -> Callable[[dict[str, torch.Tensor]], float]:
    head, backbone = features
    model = copy.deepcopy(model)
    if head:
        chunk_head(model, memory_budget="8MiB")
    if backbone:
        chunk_backbone(model)
    else:
        model.activation_checkpointing_enable()

    def step(batch: dict[str, torch.Tensor]) -> float:
        loss = model(**batch).loss
        loss.backward()
        model.zero_grad()
        return loss.item()

    step(one_row(1024, [512], str(model.device)))  # the trials run once
    return step


def memory(lengths: list[int], longest_document: int, device: str) -> None:
    step = stepper(reference_model(device), FEATURES["chunk_backbone"])
    print(table(["Tokens", "documents of 512", "documents of 37 to 1,500", "one document"], []))
    for tokens in lengths:
        layouts = [[512], [300, 1500, 37, 811], None][: 3 if tokens <= longest_document else 2]
        batches = [one_row(tokens, layout, device) for layout in layouts]
        peaks = [peak_bytes(lambda batch=batch: step(batch), device) / tokens / 1024 for batch in batches]
        print(f"| {tokens:,} | " + " | ".join(f"{peak:.1f}" for peak in peaks) + " |", flush=True)


def features(names: list[str], tokens: int, rounds: int, device: str) -> None:
    model, batch = reference_model(device), one_row(tokens, [512], device)
    steps = {name: stepper(model, FEATURES[name]) for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    losses, peaks = {}, {}

    def timed(name: str) -> None:
        start = time.perf_counter()
        losses[name] = steps[name](batch)
        times[name].append(time.perf_counter() - start)

    for _ in range(rounds):
        for name in names:
            peaks[name] = peak_bytes(lambda name=name: timed(name), device)
    rows = [
        [
            name, f"{peaks[name] / MIB:,.0f}", f"{peaks[name] / tokens / 1024:.1f}",
            f"{statistics.median(times[name]):.1f}", ratio(times[name], times[names[0]]), f"{losses[name]:.6f}",
        ]
        for name in names
    ]  # fmt: skip
    print(table(["", "Peak MiB", "KiB a token", "Seconds", f"Time over {names[0]}", "Loss"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "features"])
    parser.add_argument("lengths", nargs="*", type=int, default=[4096, 16384, 65536, 262144])
    parser.add_argument("--longest-document", type=int, default=16384, help="its time grows with the square")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--rows", nargs="+", choices=list(FEATURES), default=list(FEATURES))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.what == "memory":
        memory(options.lengths, options.longest_document, options.device)
    else:
        features(options.rows, options.tokens, options.rounds, options.device)


if __name__ == "__main__":
    main()
