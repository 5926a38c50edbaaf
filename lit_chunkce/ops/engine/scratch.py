"""Buffers that are allocated once a call and reused by every chunk."""

import torch
from torch import Tensor

from lit_chunkce.ops.engine.arguments import round_up
from lit_chunkce.ops.engine.plan import ALIGNMENT, Plan


class Scratch:
    """Hands out views of named buffers. Logits are always indexed [token, word], whatever their layout."""

    def __init__(self, plan: Plan, rows: int, device: torch.device, word_major: bool) -> None:
        self.plan, self.rows, self.device, self.word_major = plan, rows, device, word_major
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def logits(self, name: str, rows: int, words: int, dtype: torch.dtype, *, max_words: int = 0) -> Tensor:
        flat = self._flat(name, self.rows * round_up(max_words or self.plan.tile, ALIGNMENT), dtype)
        if self.word_major:
            return flat[: rows * words].view(words, rows).T
        stride = round_up(words, ALIGNMENT)
        return flat[: rows * stride].view(rows, stride)[:, :words]

    def like(self, name: str, tile: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.logits(name, tile.shape[0], tile.shape[1], dtype or tile.dtype)

    def per_token(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self._flat(name, self.rows * width, dtype)[: rows * width].view(rows, width)

    def per_word(self, name: str, words: int, width: int, dtype: torch.dtype) -> Tensor:
        return self._flat(name, self.plan.tile * width, dtype)[: words * width].view(words, width)

    def per_sampled_word(self, name: str, words: int, width: int, dtype: torch.dtype, *, max_width: int = 0) -> Tensor:
        return self._flat(name, self.plan.sample_tile * (max_width or width), dtype)[: words * width].view(words, width)

    def dense(self, name: str, rows: int, words: int, dtype: torch.dtype) -> Tensor:
        """A contiguous tile, for operations that would copy a strided one."""
        return self._flat(name, self.rows * self.plan.tile, dtype)[: rows * words].view(rows, words)

    def _flat(self, name: str, capacity: int, dtype: torch.dtype) -> Tensor:
        if (name, dtype) not in self._buffers:
            self._buffers[name, dtype] = torch.empty(capacity, dtype=dtype, device=self.device)
        return self._buffers[name, dtype]
