"""``lightning plan``: the longest context that fits in a given memory, with each of this package's features.

The config's module is built on the meta device, so no weights are read. Its steps are then traced on fake tensors.
"""

import functools
import shlex
import sys
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.cli import LightningArgumentParser

from lit_chunkce.cli.config import CommandConfig
from lit_chunkce.estimate.api import LEFT_OUT
from lit_chunkce.estimate.search import FIRST_LENGTH, LONGEST, STEP, longest_context, make_tracer
from lit_chunkce.estimate.trace import Setup, Trace
from lit_chunkce.memory.step import MIB
from lit_chunkce.model.context import position_limit, rope_context
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.ops.options import budget_bytes

# Each row's changes to the set-up, and the value of --model.chunk_backbone that gives it.
_ROWS: dict[str, tuple[dict[str, Any], str | None]] = {
    "plain logits": ({"chunk_head": False, "chunk_backbone": False, "documents": 1}, None),
    "chunked head": ({"chunk_backbone": False}, "false"),
    "+ backbone, no checkpoints": ({"chunk_backbone": {"checkpoint": False}}, "{checkpoint: false}"),
    "+ backbone": ({"chunk_backbone": True}, "true"),
    "+ backbone, offloaded": ({"chunk_backbone": {"offload": True}}, "{offload: true}"),
}


def main(arguments: list[str]) -> None:
    config = CommandConfig("plan", "Estimate the longest context that fits in a given memory.", arguments, _add_flags)
    try:
        memory, setup = _memory_mib(config.settings), _setup(config.settings)
    except ValueError as error:
        config.parser.error(str(error))
    with torch.device("meta"):
        module = config.build_module()
    most = LONGEST * setup.sequence_parallel
    limit = min(position_limit(getattr(module, "model", module)) or most, most)
    print(_heading(module, setup, memory), f"\n{'':28}{'tokens':>10}{'peak MiB':>10}  flags", sep="\n", flush=True)
    tracer = make_tracer(module, replace(setup, chunk_backbone=False), min(FIRST_LENGTH, limit))
    notes: list[str] = []
    lengths: list[int] = []
    for name, (changes, flag) in _rows(config.settings).items():
        if changes.get("chunk_head") is False:  # without this package, every device has rows of its own
            changes = changes | {"data_parallel": setup.data_parallel * setup.sequence_parallel, "sequence_parallel": 1}
        trace_at = functools.partial(tracer, setup=replace(setup, **changes))
        try:
            length, trace = longest_context(trace_at, memory, limit, start=max([FIRST_LENGTH, *lengths]))
        except UnsupportedModelError as error:
            print(f"{name:28}{'-':>10}{'-':>10}  see below")
            notes.append(str(error))
        else:
            print(_row(name, length, trace, flag, config.settings), flush=True)
            lengths.append(length)
    if not lengths:
        sys.exit(notes[0])
    if limit in lengths:
        notes.append(f"{limit:,} is " + ("the most that is tried." if limit == most else "all the model's positions."))
    print("", *dict.fromkeys(notes), *_caveats(module, setup), sep="\n")


def _rows(settings: Any) -> dict[str, tuple[dict[str, Any], str | None]]:
    """A config that keeps attention keeps it in each row with checkpoints."""
    options = settings.get("model.init_args.chunk_backbone")
    if not (isinstance(options, dict) and options.get("keep_attention")):
        return _ROWS
    kept = {"keep_attention": True}
    return _ROWS | {
        "+ backbone": ({"chunk_backbone": kept}, "{keep_attention: true}"),
        "+ backbone, offloaded": (
            {"chunk_backbone": kept | {"offload": True}},
            "{keep_attention: true, offload: true}",
        ),
    }


def _add_flags(parser: LightningArgumentParser) -> None:
    parser.add_argument("--memory", type=str | None, help="Of one device, such as 80GiB. By default this GPU's.")
    parser.add_argument(
        "--device", type=str | None, help="cuda or cpu. By default cuda, unless trainer.accelerator is cpu."
    )


def _memory_mib(settings: Any) -> float:
    if settings.memory is None:
        if not torch.cuda.is_available():
            raise ValueError("This machine has no GPU to ask, so give --memory, such as 80GiB.")
        return float(torch.cuda.get_device_properties(0).total_memory / MIB)
    try:
        return budget_bytes(settings.memory) / MIB
    except ValueError:
        raise ValueError(f"--memory must be a size such as 80GiB, got {settings.memory!r}.") from None


def _setup(settings: Any) -> Setup:
    trainer = settings.trainer
    device = settings.device or ("cpu" if trainer.accelerator == "cpu" else "cuda")
    automatic = "bf16-mixed" if settings.get("auto_precision") and device == "cuda" else "32-true"
    ranks, sharded, size = _parallelism(trainer)
    packing = settings.get("data.init_args.packing")
    return Setup(
        batch_size=settings.get("data.init_args.batch_size") or 1, device=device,
        precision=str(trainer.precision or automatic), documents=2 if packing else 1,
        accumulate_grad_batches=trainer.accumulate_grad_batches, data_parallel=ranks // size, sharded=sharded,
        sequence_parallel=size,
    )  # fmt: skip


def _parallelism(trainer: Any) -> tuple[int, bool, int]:
    """How many devices there are, whether they shard the model, and how many of them split a row."""
    devices = trainer.devices
    if isinstance(devices, str) and devices != "auto":
        devices = [part for part in devices.split(",") if part] if "," in devices else int(devices)
    if devices in ("auto", -1):
        devices = max(1, torch.cuda.device_count())
    count = len(devices) if isinstance(devices, list) else devices
    strategy = trainer.strategy
    name, options = (
        (strategy, {}) if isinstance(strategy, str) else (strategy.class_path, strategy.get("init_args", {}))
    )
    name, count = name.lower(), count * trainer.num_nodes
    if "sequenceparallel" in name:
        if (size := options["size"]) < 1 or count % size:
            raise ValueError(f"size={size} must divide the number of devices, which is {count}. Set --trainer.devices.")
        return count, True, size
    if "modelparallel" in name.replace("_", "") and options.get("tensor_parallel_size", "auto") != 1 and count > 1:
        raise ValueError("plan cannot estimate tensor parallelism. Set --trainer.strategy.tensor_parallel_size 1.")
    if "deepspeed" in name or "offload" in name or options.get("cpu_offload"):
        raise ValueError(f"plan cannot estimate the strategy {name}. For fully sharded training, try it with fsdp.")
    sharding = str(options.get("sharding_strategy", "FULL_SHARD")).rpartition(".")[2]
    if sharding not in ("FULL_SHARD", "NO_SHARD"):
        raise ValueError(f"plan can estimate FULL_SHARD and NO_SHARD, but not {sharding}.")
    return count, ("fsdp" in name or "modelparallel" in name) and sharding == "FULL_SHARD", 1


def _heading(module: torch.nn.Module, setup: Setup, memory_mib: float) -> str:
    total, trained = (
        sum(p.numel() for p in module.parameters() if p.requires_grad or every) for every in (True, False)
    )
    count, size = setup.data_parallel * setup.sequence_parallel, setup.sequence_parallel
    devices = f", {'sharded over' if setup.sharded else 'on each of'} {count} devices"
    devices += f", each row split over {size}" * (size > 1)
    return (
        f"The longest context in {memory_mib:,.0f} MiB on {setup.device}, estimated on fake tensors\n"
        f"{total:,} parameters, {trained:,} of them trained; precision {setup.precision}; batch size {setup.batch_size}"
        + devices
        * (count > 1)
    )


def _row(name: str, length: int, trace: Trace, flag: str | None, settings: Any) -> str:
    flags = ["--data.seq_len", str(length)]
    if flag != "false" or settings.get("model.init_args.chunk_backbone"):
        flags += ["--model.chunk_backbone", flag or ""]
    text = "(without this package)" if flag is None else shlex.join(flags)
    if not length:
        text = f"nothing fits; this is the peak at {STEP} tokens"
    elif trace.host_mib:
        text += f"  # and {trace.host_mib:,.0f} MiB on the host"
    return f"{name:28}{length:>10,}{trace.peak_mib:>10,.0f}  {text}"


def _caveats(module: Any, setup: Setup) -> list[str]:
    lines = [f"Each figure is an estimate. {LEFT_OUT[setup.device]} Leave room for those."]
    if setup.shards > 1:
        lines.append("Each block is taken to be a unit of FSDP.")
    if trained := rope_context(getattr(module, "model", module)):
        lines.append(f"The model's config is for {trained:,} positions. --model.model.context_length extends it.")
    return lines
