"""The sections of ``benchmarks.gpu_check``. Each prints as it goes, and raises if a result is wrong.

python -m benchmarks.gpu_sections SECTION
"""

import argparse
import functools
import gc
import importlib.metadata
import itertools
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import lit_chunkce as lc
from benchmarks import beyond_loss
from benchmarks.gpu_check import LIMITS
from benchmarks.loss import Case, fastest_bare, make_inputs, run_case, step
from benchmarks.measure import MIB, ratio, table
from benchmarks.timing import interleave, report
from tests.gpu.waits import count_waits

LLAMA_3_VOCAB = 128256


@dataclass(frozen=True)
class Scale:
    shrink: int  # the sizes are divided by this
    rounds: int

    def case(self, tokens: int, width: int, vocab: int, **more: object) -> Case:
        return Case(*(size // self.shrink for size in (tokens, width, vocab)), dtype=torch.bfloat16, **more)


def say(text: str) -> None:
    print(text, end="\n\n", flush=True)


def machine(scale: Scale) -> None:
    card = torch.cuda.get_device_properties(0)
    say(f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / MIB:,.0f} MiB")
    for package in ("torch", "triton", "lightning", "transformers"):
        try:
            print(f"- {package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            print(f"- {package} is not installed")
    with warnings.catch_warnings(record=True) as caught:  # such as that the Triton kernel is not used
        warnings.simplefilter("always")
        lc.linear_cross_entropy(*make_inputs(Case(8, 16, 64, dtype=torch.bfloat16), "cuda"))
    say("\n" + ("\n".join(str(warning.message) for warning in caught) or "The first call gave no warning."))


def llama(width: int, vocab: int, layers: int, **options: object) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = max(4, width // 64)
    config = LlamaConfig(
        vocab_size=vocab, hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=heads // 4, tie_word_embeddings=True, use_cache=False, **options,
    )  # fmt: skip
    return LlamaForCausalLM(config)


def llama_1b(scale: Scale) -> torch.nn.Module:
    """Llama-3.2-1B's width and vocabulary, with a quarter of its layers."""
    return llama(max(32, 2048 // scale.shrink), LLAMA_3_VOCAB // scale.shrink, layers=4)


def packed_row(tokens: int, vocab: int, documents: int) -> dict[str, torch.Tensor]:
    positions = torch.arange(tokens)[None] % -(-tokens // documents)
    return {"input_ids": torch.randint(vocab, (1, tokens)), "position_ids": positions}


def fit(module: lightning.LightningModule, batches: list, validation: list | None = None, **options: object):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(devices=1, max_epochs=1, num_sanity_val_steps=0, **quiet, **options)
    loaders = (torch.utils.data.DataLoader(rows, batch_size=None) for rows in (batches, validation) if rows)
    trainer.fit(module, *loaders)
    return trainer


def training(scale: Scale) -> None:
    """A model from ``from_pretrained`` in a Trainer, against the same run on the CPU, and the waits in each step."""
    from transformers import AutoModelForCausalLM

    class Steps(lightning.Callback):
        def on_train_batch_start(self, *_: object) -> None:
            starts.append(len(waits))

    batches, rows = [packed_row(max(16, 512 // scale.shrink), 512, documents=3)] * 5, []
    runs = [("cpu", "32-true", False), *(("cuda", "bf16-mixed", backbone) for backbone in (False, True))]
    with tempfile.TemporaryDirectory() as folder:
        llama(64, 512, layers=2, initializer_range=0.1).save_pretrained(folder)
        for device, precision, backbone in runs:
            model, starts = AutoModelForCausalLM.from_pretrained(folder), []
            module = lc.ChunkedLMModule(model, chunk_backbone=backbone, learning_rate=3e-3)
            callbacks = [Steps(), lc.BackwardMemoryMonitor(), lc.ProgressLogger()]
            options = {"accelerator": device, "precision": precision, "log_every_n_steps": 3, "callbacks": callbacks}
            with count_waits() as waits:
                loss = float(fit(module, batches, batches[:1], **options).callback_metrics["val/loss"])
            by_step = [waits[start:end] for start, end in itertools.pairwise(starts[1:])]
            counts = [len(found) for found in by_step]
            say(f"{device}, {precision}, chunk_backbone={backbone}: loss {loss:.4f}, waits in steps 2 to 4: {counts}")
            rows.append((loss, counts, by_step))
    for loss, counts, by_step in rows[1:]:
        assert_close(loss, rows[0][0], rtol=2**-6, atol=0)
        assert counts == [0, 1, 0], f"Only the third step is logged, but these waited: {by_step}"


def head_with_a_goal(scale: Scale, width: int, vocab: int, goal: float) -> None:
    """The goal comes first, as the peers take long to compile."""
    case = scale.case(8192, width, vocab)
    hidden, weight, _ = inputs = make_inputs(case, "cuda")
    bare = fastest_bare(hidden, weight, "cuda", logits=1, to_hidden=True, to_weight=True)
    timings = interleave({"ours": step(lc.linear_cross_entropy, *inputs), "bare": bare}, scale.rounds, "cuda")
    assert not any(timing.error for timing in timings.values()), timings
    ours, bare = (timing.seconds for timing in timings.values())
    verdict = "met" if statistics.median(a / b for a, b in zip(ours, bare, strict=True)) <= goal else "MISSED"
    say(f"N={case.tokens}, D={case.width}, V={case.vocab}, bfloat16, forward and backward")
    say(f"{ratio(ours, bare)} times the bare matmuls. The goal of {goal} is {verdict}.")
    say(run_case(replace(case, all_peers=True), scale.rounds, "cuda"))


def llama_3_8b(scale: Scale) -> None:
    head_with_a_goal(scale, 4096, LLAMA_3_VOCAB, goal=1.05)


def gemma_3_1b(scale: Scale) -> None:
    head_with_a_goal(scale, 1152, 262144, goal=1.15)


def long_row(scale: Scale) -> None:
    """One row of more than 2^31 logits. An offset that overflowed would spoil its last tokens."""
    case = replace(scale.case(16_800, 0, LLAMA_3_VOCAB), width=64)
    hidden, weight, labels = make_inputs(case, "cuda")
    last = hidden[-8:].detach().double().requires_grad_()
    nll = F.cross_entropy(last @ weight.detach().double().T, labels[-8:], reduction="none")
    expected = nll.detach(), torch.autograd.grad(nll.sum(), last)[0]
    for chunk_size in (None, case.tokens):
        options = {"reduction": "sum", "chunk_size": chunk_size, "return_stats": True}
        loss, stats = lc.linear_cross_entropy(hidden[None], weight, labels[None], **options)
        found = stats.nll[0, -8:], torch.autograd.grad(loss, hidden)[0][-8:]
        errors = [float((ours - exact).norm() / exact.norm()) for ours, exact in zip(found, expected, strict=True)]
        say(
            f"{case.tokens * case.vocab / 2**31:.2g} x 2^31 logits, {chunk_size=}: against float64, the last tokens' "
            f"loss is off by {errors[0]:.1e} and their gradient by {errors[1]:.1e}."
        )
        assert errors[0] < 0.01
        assert errors[1] < 0.02


def plan(scale: Scale) -> None:
    """The estimate behind each row of ``lightning plan``, against the allocator's peak in a second step."""
    tokens, worst = 16384 // scale.shrink, 0.0
    say(f"A Llama of 4 layers, on one row of {tokens} tokens in 2 documents, under bf16-mixed")
    print(table(["chunk_backbone", "Estimated MiB", "Measured MiB", "Error"], []), flush=True)
    for backbone in (False, True):
        gc.collect()
        before, monitor = torch.cuda.memory_allocated() / MIB, lc.BackwardMemoryMonitor(every_n_steps=1)
        with torch.device("cuda"):
            module = lc.ChunkedLMModule(llama_1b(scale), chunk_backbone=backbone)
        estimated = lc.estimate_memory(module, seq_len=tokens, precision="bf16-mixed", documents=2).peak_mib
        batches = [packed_row(tokens, module.model.config.vocab_size, documents=2)] * 2
        fit(module, batches, accelerator="cuda", precision="bf16-mixed", callbacks=[monitor])
        measured = monitor.history[-1]["peak_mib"] - before
        print(f"| {backbone} | {estimated:,.1f} | {measured:,.1f} | {estimated / measured - 1:+.1%} |", flush=True)
        worst = max(worst, abs(estimated / measured - 1))
        del module, monitor
    assert worst <= 0.1, "The estimate is off by more than a tenth."


def two_cards(scale: Scale) -> None:
    """One row split over two cards, against the same row on one."""
    if is_standin := scale.shrink > 1:
        importlib.import_module("tests.standin_cuda").machine.device_count = 2
    if torch.cuda.device_count() < 2:
        say("Skipped: this machine has one card.")
        return
    with tempfile.TemporaryDirectory() as folder:  # a spawned process would lack the stand-in
        method = "fork" if is_standin else "spawn"
        torch.multiprocessing.start_processes(one_of_two_cards, (scale, folder), nprocs=2, start_method=method)


def one_of_two_cards(rank: int, scale: Scale, folder: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(TORCHELASTIC_RUN_ID="gpu_check")  # so that Lightning starts no processes of its own
    logging.disable(logging.INFO)
    torch.cuda.set_device(rank)
    backend = dist.Backend.default_device_backend_map["cuda"]
    dist.init_process_group(backend, f"file://{folder}/rendezvous", rank=rank, world_size=2)
    tokens, results = 32768 // scale.shrink + 1, []
    if rank == 0:
        say(f"Forward and backward of a Llama of 4 layers with chunk_backbone, on a packed row of {tokens} tokens")
        print(table(["Cards", "Loss", "Peak MiB a card", "Seconds"], []), flush=True)
    for size in (1, 2):
        torch.manual_seed(0)
        with torch.device("cuda"):
            module = lc.ChunkedLMModule(llama_1b(scale), chunk_backbone=True)
        batch = {name: values.cuda() for name, values in packed_row(tokens, module.model.config.vocab_size, 3).items()}
        if size > 1:
            fabric = lightning.Fabric(accelerator="cuda", devices=2, strategy=lc.FabricSequenceParallelStrategy(size))
            fabric.launch()
            fabric.setup_module(module)
        for _ in range(2):  # the first call examines the model
            module.zero_grad()
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            with torch.autocast("cuda", torch.bfloat16):
                loss = module.chunked_loss(batch).loss
            loss.backward()
            torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / MIB
        if rank == 0:
            print(f"| {size} | {loss.item():.4f} | {peak:,.1f} | {seconds:.2f} |", flush=True)
        gradients = [weight.grad.full_tensor() if size > 1 else weight.grad for weight in module.parameters()]
        results.append((loss.item(), [gradient.cpu() for gradient in gradients]))
        del module, gradients, loss
        gc.collect()
    (expected_loss, expected), (found_loss, found) = results
    error = max(float((ours - one).norm() / one.norm()) for ours, one in zip(found, expected, strict=True))
    if rank == 0:
        say(f"\nUnder bf16-mixed, the gradients differ by at most {error:.1e} of their norm.")
    dist.destroy_process_group()
    assert_close(found_loss, expected_loss, rtol=2**-7, atol=0)
    assert error < 0.05, "The gradients differ by more than rounding to bfloat16 explains."


def whole_step(scale: Scale) -> None:
    tokens = 16384 // scale.shrink
    batch = {name: values.cuda() for name, values in packed_row(tokens, LLAMA_3_VOCAB // scale.shrink, 13).items()}
    with torch.device("cuda"):
        plain, *models = (llama_1b(scale).bfloat16() for _ in range(3))

    def trains(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def run() -> None:
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    runs = {}
    for model, backbone in zip(models, (False, True), strict=True):
        module = lc.ChunkedLMModule(model, chunk_backbone=backbone)
        module.configure_model()
        runs[f"lit_chunkce, chunk_backbone={backbone}"] = trains(module, functools.partial(module.training_step, batch))
    runs["plain"] = trains(plain, lambda: plain(**batch, labels=batch["input_ids"]).loss)
    say(f"Forward, backward and AdamW of a Llama of 4 layers, on one packed row of {tokens} tokens")
    say(report(runs, 0, min(3, scale.rounds), "cuda"))


def other_heads(scale: Scale) -> None:
    cases = {
        "GPT-2": scale.case(8192, 768, 50257),
        "Llama-3-8B in one chunk": scale.case(2048, 4096, LLAMA_3_VOCAB),
        "Llama-3-8B, frozen, 70% ignored": scale.case(8192, 4096, LLAMA_3_VOCAB, ignored=0.7, trained=False),
    }
    for name, case in cases.items():
        say(f"{name}: N={case.tokens}, D={case.width}, V={case.vocab}")
        say(run_case(case, scale.rounds, "cuda"))


def other_objectives(scale: Scale) -> None:
    hidden, weight, labels = make_inputs(scale.case(4096, 2048, LLAMA_3_VOCAB), "cuda")
    for name in ("distillation", "policy", "top", "soft"):
        say(f"{name}: N={len(hidden)}, D={hidden.shape[1]}, V={len(weight)}")
        runs = beyond_loss.CASES[name](hidden, weight, labels)
        say(report(runs, hidden.nbytes + weight.nbytes, scale.rounds, "cuda"))


def reduce_overhead(scale: Scale) -> None:
    """A small head, where the host's time shows. tests/gpu checks the results."""
    inputs, runs = make_inputs(scale.case(1024, 768, 50257, ignored=0.3), "cuda"), {}
    for static_shapes in (False, True):
        loss = functools.partial(lc.linear_cross_entropy, static_shapes=static_shapes)
        runs[f"lit_chunkce, {static_shapes=}"] = step(loss, *inputs)
        compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
        runs[f"lit_chunkce, {static_shapes=}, compiled"] = step(compiled, *inputs)
    say(report(runs, 0, scale.rounds, "cuda"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=[name for name in LIMITS if name != "tests"])
    parser.add_argument("--standin", action="store_true", help="toy sizes, and nothing is compiled")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    if args.standin:
        torch.compiler.set_stance("force_eager")
    try:
        globals()[args.section](Scale(shrink=512, rounds=1) if args.standin else Scale(shrink=1, rounds=7))
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        say("Skipped: transformers is not installed.")


if __name__ == "__main__":
    main()
