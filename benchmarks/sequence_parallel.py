"""What a token costs a rank under sequence parallelism, and the longest row of an 8B model.

python -m benchmarks.sequence_parallel memory [--tokens 16384 32768] [--ranks 1 2 4] [--key-value-heads 1]
python -m benchmarks.sequence_parallel llama_3_8b

``memory`` trains the reference Llama of ``benchmarks.long_context`` with four heads and ``chunk_backbone``, on CPU
processes over gloo. It reads the monitor's peak in a Trainer's second step, with weights and AdamW's state, on the
first rank. A token's cost is the growth of that peak from the shortest row to the longest.
``llama_3_8b`` is an estimate on fake tensors, for full fine-tuning on eight cards of 80 GB.
"""

import argparse
import functools
import logging
import multiprocessing
import os
import tempfile
import warnings
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist
from lightning import Trainer
from transformers import LlamaConfig, LlamaForCausalLM

import lit_chunkce as lc
from benchmarks.long_context import one_row
from benchmarks.measure import MIB, table
from lit_chunkce.estimate.search import FIRST_LENGTH, longest_context, make_tracer
from lit_chunkce.estimate.trace import Setup, trace_step

DOCUMENT = 512
SETTINGS = [("bf16-mixed", True), ("bf16-mixed", {"offload": True}), ("bf16-true", {"offload": True})]


def reference_module(key_value_heads: int, layers: int = 8) -> lc.ChunkedLMModule:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=8192, hidden_size=128, intermediate_size=448, num_hidden_layers=layers, num_attention_heads=4,
        num_key_value_heads=key_value_heads, use_cache=False,
    )  # fmt: skip
    return lc.ChunkedLMModule(LlamaForCausalLM(config), chunk_backbone=True, memory_budget="8MiB")


def measure(module: lc.ChunkedLMModule, lengths: list[int], ranks: int) -> tuple[list[float], float]:
    """This rank's peak in MiB at each length, and the bytes that it sent in all-to-alls for each token of a row."""
    monitor, sent, all_to_all = lc.BackwardMemoryMonitor(every_n_steps=1), [], dist.all_to_all_single

    def counting(received, given, sizes, given_sizes, group):
        sent.append(given[0].nbytes * (len(given) - given_sizes[group.rank()]))
        all_to_all(received, given, sizes, given_sizes, group)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(
        accelerator="cpu", devices=ranks, strategy=lc.SequenceParallelStrategy(ranks) if ranks > 1 else "auto",
        max_epochs=1, callbacks=[monitor], use_distributed_sampler=False, **quiet,
    )  # fmt: skip
    batches = [one_row(tokens, [DOCUMENT], "cpu") for tokens in (64, *lengths)]
    with mock.patch.object(dist, "all_to_all_single", counting):
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    return [record["peak_mib"] for record in monitor.history][1:], sum(sent) / (64 + sum(lengths))


def run_rank(rank: int, ranks: int, folder: str, lengths: list[int], key_value_heads: int, results) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="bench", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    measured = measure(reference_module(key_value_heads), lengths, ranks)
    if rank == 0:  # here, since a process that has run a model cannot fork safely
        options = {"device": "cpu", "documents": lengths[-1] // DOCUMENT, "sequence_parallel": ranks}
        results.put((*measured, lc.estimate_memory(reference_module(key_value_heads), seq_len=lengths[-1], **options)))


def memory(lengths: list[int], counts: list[int], key_value_heads: int) -> None:
    header = ["Ranks", "KiB a token", "Share", *(f"MiB at {tokens:,}" for tokens in lengths), "Estimated"]
    print(table([*header, "KiB sent a token"], []), flush=True)
    results, alone = multiprocessing.get_context("fork").SimpleQueue(), None
    for ranks in counts:
        with tempfile.TemporaryDirectory() as folder:
            arguments = (ranks, folder, lengths, key_value_heads, results)
            torch.multiprocessing.start_processes(run_rank, arguments, nprocs=ranks, start_method="fork")
        peaks, sent, estimate = results.get()
        cost = (peaks[-1] - peaks[0]) * 1024 / (lengths[-1] - lengths[0])
        alone = alone or cost
        cells = [ranks, f"{cost:.2f}", f"{cost / alone:.3f}", *(f"{peak:.1f}" for peak in peaks)]
        cells += [f"{estimate.peak_mib:.1f} ({estimate.peak_mib / peaks[-1] - 1:+.1%})", f"{sent / 1024:.1f}"]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def llama_3_8b(memory_mib: float) -> None:
    config = LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32,
        num_key_value_heads=8, use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        module = lc.ChunkedLMModule(LlamaForCausalLM(config))
    print(table(["Precision", "chunk_backbone", "Tokens", "GiB on the host, a card", "The peak"], []), flush=True)
    eight = Setup(sequence_parallel=8, chunk_backbone=False)
    tracer = make_tracer(module, eight, FIRST_LENGTH)
    for precision, backbone in SETTINGS:
        setup = replace(eight, precision=precision, chunk_backbone=backbone)
        tokens, _ = longest_context(functools.partial(tracer, setup=setup), memory_mib, 2**24, start=2**20)
        trace = trace_step(module, tokens, setup)
        parts = zip(("weights", "gradients", "optimizer", "activations", "other"), trace.parts, strict=True)
        peak = f"{trace.phase} of {trace.module}: " + ", ".join(f"{name} {mib / 1024:.1f}" for name, mib in parts)
        print(f"| {precision} | {backbone} | {tokens:,} | {trace.host_mib / 1024:.0f} | {peak} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "llama_3_8b"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 32768], help="at least two lengths")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--key-value-heads", type=int, default=1)
    parser.add_argument("--memory", type=float, default=80e9 / MIB, help="of a card, in MiB")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    if args.what == "memory":
        memory(args.tokens, args.ranks, args.key_value_heads)
    else:
        llama_3_8b(args.memory)


if __name__ == "__main__":
    main()
