"""Other ways to get the same loss, and the bare matmuls that bound them all."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def _summed(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction="sum")


def list_of_chunks(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """lit-gpt's way: all chunks of 128 tokens stay alive, and only the backward spike shrinks."""
    chunks = [F.linear(part, weight) for part in hidden.split(128)]
    sums = [F.cross_entropy(z.float(), y, reduction="sum") for z, y in zip(chunks, labels.split(128), strict=True)]
    return torch.stack(sums).sum() / (labels != -100).sum()


def drop_then_checkpoint(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """TRL's way: drop the ignored tokens, and recompute each chunk of 256 in backward."""
    counted = labels != -100
    chunks = zip(hidden[counted].split(256), labels[counted].split(256), strict=True)
    return (
        torch.stack([checkpoint(_summed, h, weight, y, use_reentrant=False) for h, y in chunks]).sum() / counted.sum()
    )


def torch_chunked(**options: int) -> Loss:
    settings = torch.nn.LinearCrossEntropyOptions(**options, **({"chunking_method": None} if options else {}))
    return lambda hidden, weight, labels: F.linear_cross_entropy(hidden, weight, labels, options=settings)


def available(device: str, chunk_sizes: tuple[int, ...]) -> dict[str, Loss]:
    """The peers that this installation has."""
    peers: dict[str, Loss] = {
        "plain": plain,
        "list of chunks": list_of_chunks,
        "drop, checkpoint": drop_then_checkpoint,
    }
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        peers["F.linear_cross_entropy"] = torch_chunked()
        for size in chunk_sizes:
            peers[f"F.linear_cross_entropy, chunk {size}"] = torch_chunked(batch_chunk_size=size)
    peers["torch.compile"] = torch.compile(plain, dynamic=False)
    for name, load in _GPU_PEERS.items() if device == "cuda" else ():
        try:
            peers[name] = load()
        except Exception as error:  # a package that is built for another torch or Triton can fail in any way
            print(f"Skipped {name}: {type(error).__name__}: {error}\n", flush=True)
    return peers


def _liger() -> Loss:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    liger = LigerFusedLinearCrossEntropyLoss()
    return lambda hidden, weight, labels: liger(weight, hidden, labels)


def _cut_cross_entropy() -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy


def _quack() -> Loss:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    # Its search for the best tiling would not fit the time limit of gpu_check.
    return functools.partial(chunked_linear_cross_entropy, tuned=False)


_GPU_PEERS = {
    "Liger": _liger,
    "Cut Cross-Entropy (filters small gradients)": _cut_cross_entropy,
    "quack, not autotuned": _quack,
}


def bare_matmuls(
    hidden: Tensor,
    weight: Tensor,
    *,
    logits: int,
    to_hidden: bool,
    to_weight: bool,
    rows: int,
    tile: int,
    vocab_major: bool,
) -> None:
    """Only the matmuls of an exact method, with their results allocated. ``logits`` counts the forward ones."""
    hidden_grad = torch.zeros_like(hidden) if to_hidden else None
    weight_grad = torch.zeros_like(weight) if to_weight else None
    buffer = hidden.new_empty(min(rows, len(hidden)) * min(tile, len(weight)))
    for start in range(0, len(hidden), rows):
        h = hidden[start : start + rows]
        for first in range(0, len(weight), tile):
            w, flat = weight[first : first + tile], buffer[: len(h) * len(weight[first : first + tile])]
            for _ in range(logits):
                z = (
                    torch.mm(w, h.T, out=flat.view(len(w), -1)).T
                    if vocab_major
                    else torch.mm(h, w.T, out=flat.view(len(h), -1))
                )
            if hidden_grad is not None:
                hidden_grad[start : start + rows].addmm_(z, w)
            if weight_grad is not None:
                weight_grad[first : first + tile].addmm_(z.T, h)
