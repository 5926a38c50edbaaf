"""Forward plus backward of a whole model, against the best that stock checkpointing does.

python -m benchmarks.whole_step [rows compiled document prompt packed] [--rounds 5]

The model is the reference Llama of ``benchmarks.long_context``, in float32. In the first four, the peer is
transformers' non-reentrant checkpointing with this package's head, so only the backbone differs. In "packed" the peers
use nothing of this package.
"""

import argparse
import copy
import functools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.long_context import one_row, reference_model
from benchmarks.measure import MIB, ratio, table
from benchmarks.timing import Runs, interleave, one_thread_until_timed
from lit_chunkce import ChunkedLMModule

aten = torch.ops.aten
Batch = dict[str, Tensor]
BUDGET = "8MiB"


def random_ids(*shape: int, seed: int = 0) -> Tensor:
    return torch.randint(8192, shape, generator=torch.Generator().manual_seed(seed))


def stock(model: nn.Module, keep_attention: bool = False) -> nn.Module:
    """A copy with transformers' checkpointing. It keeps attention by torch's selective checkpointing."""
    model, options = copy.deepcopy(model).train(), {"use_reentrant": False}
    if keep_attention:
        kernels = [aten._scaled_dot_product_flash_attention_for_cpu.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kernels)
    model.activation_checkpointing_enable(options)
    return model


def step(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], float]:
    def run() -> float:
        value = loss()
        value.backward()
        model.zero_grad()
        return value.item()

    return run


def module_step(
    model: nn.Module, batch: Batch, each_block: Callable[[nn.Module], None] = lambda block: None, **options: object
) -> Callable[[], float]:
    module = ChunkedLMModule(copy.deepcopy(model), memory_budget=BUDGET, **options).train()
    for block in module.model.model.layers:
        each_block(block)
    return step(module, lambda: module.chunked_loss(batch).loss)


def rows(model: nn.Module, scale: int) -> Runs:
    ids = random_ids(16, 512 // scale)
    batch = {"input_ids": ids, "labels": ids}
    return {
        "stock checkpointing": module_step(stock(model), batch),
        "chunk_backbone": module_step(model, batch, chunk_backbone=True),
    }


def compiled(model: nn.Module, scale: int) -> Runs:
    """The peers call torch's checkpoint themselves, to be sure that they are compiled.

    The ``kernels`` package sets a variable in attention, so dynamo leaves transformers' checkpoint uncompiled.
    """
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True

    def checkpoint_outside(block: nn.Module) -> None:
        block.forward = functools.partial(checkpoint, torch.compile(block.forward), use_reentrant=False)

    def checkpoint_inside(block: nn.Module) -> None:
        forward = block.forward
        block.forward = torch.compile(lambda *a, **k: checkpoint(forward, *a, use_reentrant=False, **k), fullgraph=True)

    ids = random_ids(16, 512 // scale)
    batch = {"input_ids": ids, "labels": ids}
    return {
        "a checkpoint around each compiled block": module_step(model, batch, checkpoint_outside),
        "the checkpoint compiled too": module_step(model, batch, checkpoint_inside),
        "chunk_backbone": module_step(model, batch, nn.Module.compile, chunk_backbone=True),
    }


def document(model: nn.Module, scale: int) -> Runs:
    batch = one_row(8192 // scale, None, "cpu")
    return {
        "selective checkpointing": module_step(stock(model, keep_attention=True), batch),
        "keep_attention": module_step(model, batch, chunk_backbone={"keep_attention": True}),
    }


def prompt(model: nn.Module, scale: int) -> Runs:
    start, answers = random_ids(1, 1024 // scale).expand(8, -1), random_ids(8, 128 // scale, seed=1)
    batch = {
        "input_ids": torch.cat([start, answers], 1),
        "labels": torch.cat([torch.full_like(start, -100), answers], 1),
    }
    return {
        "stock checkpointing": module_step(stock(model), batch),
        "share_prefixes": module_step(model, batch, chunk_backbone=True, share_prefixes=True),
        "share_prefixes, stock checkpointing": module_step(stock(model), batch, share_prefixes=True),
    }


def packed(model: nn.Module, scale: int) -> Runs:
    """The peers get each document as a row, which needs neither a mask nor padding, since all are equally long."""
    length, peer, plain = 512 // scale, stock(model), copy.deepcopy(model)
    batch = one_row(32 * length, [length], "cpu")
    ids, module = batch["input_ids"].view(32, length), ChunkedLMModule(copy.deepcopy(model), memory_budget=BUDGET)

    def torchs_loss(model: nn.Module, ids: Tensor) -> Tensor:
        hidden = model.model(input_ids=ids).last_hidden_state[:, :-1].flatten(0, 1)
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=1024, chunking_method=None)
        return F.linear_cross_entropy(hidden, model.lm_head.weight, ids[:, 1:].flatten(), options=options)

    def accumulated(model: nn.Module, loss: Callable[[Tensor], Tensor]) -> float:
        total = 0.0
        for row in ids.split(1):
            (share := loss(row) / len(ids)).backward()
            total += share.item()
        model.zero_grad()
        return total

    return {
        "32 rows, checkpointing, linear_cross_entropy": step(peer, lambda: torchs_loss(peer, ids)),
        "32 rows, checkpointing, transformers' loss": step(peer, lambda: peer(input_ids=ids, labels=ids).loss),
        "lit_chunkce, one packed row": module_step(model, batch, chunk_backbone=True),
        "32 accumulated batches, linear_cross_entropy": lambda: accumulated(plain, lambda row: torchs_loss(plain, row)),
        "lit_chunkce, 32 accumulated batches": lambda: accumulated(
            module, lambda row: module.chunked_loss({"input_ids": row, "labels": row}).loss
        ),
    }


WORK: dict[str, tuple[str, Callable[[nn.Module, int], Runs]]] = {
    "rows": ("16 rows of 512", rows),
    "compiled": ("the same, blocks compiled", compiled),
    "document": ("one document of 8,192", document),
    "prompt": ("8 rows that share 1,024, and 128 each", prompt),
    "packed": ("32 documents of 512", packed),
}


def flops_and_loss(run: Callable[[], object]) -> tuple[int, object]:
    """torch's counter lacks the CPU's attention. As it does for a GPU's, this counts the whole square.

    It does not see the matmuls inside ``F.linear_cross_entropy``.
    """

    def forward(query, key, value, *_, **__):
        return sdpa_flop_count(query, *((*query[:2], *x[2:]) for x in (key, value)))

    def backward(gradient, query, key, value, *_, **__):
        return sdpa_backward_flop_count(gradient, query, *((*query[:2], *x[2:]) for x in (key, value)))

    formulas = {
        aten._scaled_dot_product_flash_attention_for_cpu: forward,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
        aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1],
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        loss = run()
    return counter.get_total_flops(), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(WORK), help=f"some of {', '.join(WORK)}")
    parser.add_argument("--rounds", type=int, default=5, help="0 counts the FLOPs and compares the losses instead")
    parser.add_argument("--shorter", type=int, default=1, help="divide each length by this, for a quick try")
    args = parser.parse_args()
    one_thread_until_timed()
    model = reference_model("cpu")
    columns = ["Seconds", "Time (range)", "Peak MiB", "Memory"] if args.rounds else ["GFLOP", "Loss"]
    print(table(["Work", "Method", *columns], []))
    for title, make in (WORK[name] for name in args.work):
        runs = make(model, args.shorter)
        timings = interleave(runs, args.rounds, warm_ups=runs) if args.rounds else {}
        peer = next(iter(timings.values()), None)
        for name, run in runs.items():
            if peer is None:
                run()  # the model is analysed in its first step
                flops, loss = flops_and_loss(run)
                cells = [f"{flops / 1e9:.1f}", f"{loss:.6f}"]
            elif (timing := timings[name]).error:
                raise RuntimeError(f"{name} failed: {timing.error}")
            else:
                times = f"{statistics.median(timing.seconds):.2f}", ratio(timing.seconds, peer.seconds)
                cells = [*times, f"{timing.peak / MIB:.0f}", f"{timing.peak / peer.peak:.2f}"]
            print("| " + " | ".join([title, name, *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()
