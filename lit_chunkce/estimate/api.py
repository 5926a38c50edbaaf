"""A training step's peak memory, without running it for real."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lit_chunkce.estimate.trace import Setup, trace_step

LEFT_OUT = {
    "cpu": "It counts tensors only: not Python, the libraries, the data loader, or scratch inside PyTorch's kernels.",
    "cuda": "It leaves out the allocator's fragmentation, the CUDA context, and the workspaces of cuBLAS and NCCL.",
}


@dataclass(frozen=True)
class MemoryEstimate:
    """The estimated peak of a training step on one device, in MiB. The five parts add up to ``peak_mib``.

    Attributes:
        peak_mib: The most tensor memory in use at once.
        parameters_mib: Weights and buffers, at that moment.
        gradients_mib: In forward these are the last step's, if the module leaves it to the Trainer to free them.
        optimizer_state_mib: Such as AdamW's two moments.
        activations_mib: What forward saved, and whatever else forward and backward hold.
        other_mib: The chunked head's scratch, the optimizer's temporaries, and buffers of data parallelism.
        host_mib: The most that ``offload=True`` keeps in host memory. It is no part of the peak.
        peak_phase: "forward", "backward" or "optimizer".
        peak_module: The innermost module at the highest point of forward and backward, as in the monitor's records.
        device: "cpu" or "cuda".
    """

    peak_mib: float
    parameters_mib: float
    gradients_mib: float
    optimizer_state_mib: float
    activations_mib: float
    other_mib: float
    host_mib: float
    peak_phase: str
    peak_module: str
    device: str

    def __str__(self) -> str:
        return (
            f"An estimated peak of {self.peak_mib:,.0f} MiB on {self.device}, in {self.peak_phase}: parameters "
            f"{self.parameters_mib:,.0f}, gradients {self.gradients_mib:,.0f}, optimizer state "
            f"{self.optimizer_state_mib:,.0f}, activations {self.activations_mib:,.0f}, other {self.other_mib:,.0f}. "
            f"{LEFT_OUT[self.device]}"
        )


def estimate_memory(
    module_or_model: nn.Module,
    *,
    seq_len: int,
    batch_size: int = 1,
    device: str | torch.device = "cuda",
    precision: str | int = "32-true",
    chunk_head: bool | None = None,
    chunk_backbone: bool | Mapping[str, Any] | None = None,
    documents: int = 1,
    accumulate_grad_batches: int = 1,
    data_parallel: int = 1,
    sharded: bool = False,
    make_batch: Callable[[int, int], object] | None = None,
    sequence_parallel: int = 1,
) -> MemoryEstimate:
    """Estimate the peak memory of a training step, on fake tensors. It needs no GPU, and leaves the module as it is.

    Args:
        module_or_model: A LightningModule, whose own ``training_step`` and optimizers are run; or a language model,
            which is trained with AdamW. Its weights may be on the meta device.
        seq_len: Tokens in a row.
        batch_size: Rows in a batch, on each device.
        device: "cuda" or "cpu".
        precision: As for the Trainer, such as "bf16-mixed".
        chunk_head: Whether the head is chunked; False means plain logits. By default as the module or model has it.
        chunk_backbone: True, False, or a dict of that function's options. By default as the model has it.
        documents: How many documents of equal length are packed into a row.
        accumulate_grad_batches: Above 1, the gradients stay in memory all through backward.
        data_parallel: The number of data-parallel devices.
        sharded: Whether those shard weights, gradients and optimizer state, with each block as a unit of FSDP.
        make_batch: Makes a batch from (batch_size, seq_len). By default it is a dict with ``input_ids`` and
            ``labels``, [batch_size, seq_len], or else a pair of such tensors, or one.
        sequence_parallel: The ``size`` of ``SequenceParallelStrategy``. ``data_parallel`` then counts groups of that
            many devices, each with one batch. The head is chunked, and the model is sharded over all devices.

    Returns:
        The peak on one device, and its parts.

    Raises:
        UnsupportedModelError: The step cannot run on fake tensors, as when its shapes depend on the weights' values.

    Example:
        >>> from lit_chunkce import GPT
        >>> with torch.device("meta"):
        ...     model = GPT(vocab_size=131072)
        >>> plain, chunked = (estimate_memory(model, seq_len=32768, chunk_head=choice) for choice in (False, True))
        >>> round(plain.peak_mib / 1024), chunked.peak_mib < 2048
        (48, True)
    """
    setup = Setup(
        batch_size, str(device).partition(":")[0], str(precision), chunk_head, chunk_backbone, documents,
        accumulate_grad_batches, data_parallel, sharded, make_batch, sequence_parallel,
    )  # fmt: skip
    trace = trace_step(module_or_model, seq_len, setup)
    return MemoryEstimate(trace.peak_mib, *trace.parts, trace.host_mib, trace.phase, trace.module, setup.device)
