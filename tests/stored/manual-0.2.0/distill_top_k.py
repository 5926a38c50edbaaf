"""Distil from a teacher's top k, which are saved once. Training then needs neither the teacher nor any logits.

python examples/distill_top_k.py
"""

import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from lit_chunkce import soft_cross_entropy, top_logprobs

VOCAB, K, ROWS, LENGTH = 512, 16, 8, 32


def save_top_k(tokens: Tensor, path: Path) -> None:
    # A stand-in for a large model. Any backbone and head would do.
    backbone, weight = nn.Embedding(VOCAB, 64), torch.randn(VOCAB, 64) / 2
    with torch.no_grad():
        logprobs, indices = top_logprobs(backbone(tokens), weight, K)
    torch.save({"tokens": tokens, "indices": indices.int(), "logprobs": logprobs.half()}, path)  # 6 bytes an entry


def train_student(path: Path, steps: int) -> list[float]:
    saved = torch.load(path)
    probabilities = saved["logprobs"].float().exp()  # they sum to less than 1, which is fine
    backbone, head = nn.Embedding(VOCAB, 32), nn.Linear(32, VOCAB, bias=False)
    optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], lr=0.02)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = soft_cross_entropy(backbone(saved["tokens"]), head.weight, saved["indices"], probabilities)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps: int = 40) -> list[float]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "top_k.pt"
        save_top_k(torch.randint(VOCAB, (ROWS, LENGTH)), path)
        losses = train_student(path, steps)
    print(f"The student's loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
    return losses


if __name__ == "__main__":
    main()
