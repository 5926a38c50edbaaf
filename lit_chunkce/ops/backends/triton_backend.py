"""Cross-entropy on a tile with the Triton row kernel. Importing this module imports Triton."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from lit_chunkce.ops.backends.triton_kernel import row_kernel
from lit_chunkce.ops.engine.arguments import Inputs, Settings, round_up
from lit_chunkce.ops.engine.operands import length
from lit_chunkce.ops.engine.plan import ALIGNMENT
from lit_chunkce.ops.engine.scratch import Scratch
from lit_chunkce.ops.engine.tokens import Tokens
from lit_chunkce.ops.objectives.cross_entropy import CrossEntropy

BLOCK = 4096
WARPS = 8


class TritonCrossEntropy(CrossEntropy):
    def __init__(self, inputs: Inputs, settings: Settings, tokens: Tokens, scratch: Scratch, table: Tensor) -> None:
        super().__init__(inputs, settings, tokens, scratch, table)
        plan = scratch.plan
        # If one tile holds the whole vocabulary, one launch does every sweep while the row is still in cache.
        self._one_launch = plan.tile >= settings.widest_shard and not (settings.group or settings.divergence)
        self._gradient_with_sums = self._one_launch and plan.schedule == "fused"
        if self._one_launch:
            self.sweeps = 1
        # As kernel arguments these would be rounded to float32. fill_ copies nothing from the host.
        self._constants = table.new_empty(2)
        self._constants[0].fill_(settings.logit_scale)
        self._constants[1].fill_(settings.softcap)

    def scan_sums(self, rows: slice, columns: slice, raw: Tensor) -> None:
        rank = self._one_launch and self.settings.rank
        self._launch(rows, columns, raw, sums=True, rank=rank, gradient=self._gradient_with_sums)

    def scan_rank(self, rows: slice, columns: slice, raw: Tensor) -> None:
        self._launch(rows, columns, raw, rank=True)

    def gradient(self, rows: slice, columns: slice, tiles: list[Tensor]) -> None:
        if not self._gradient_with_sums:
            self._launch(rows, columns, tiles[0], gradient=True)

    def _launch(
        self, rows: slice, columns: slice, raw: Tensor, sums: bool = False, rank: bool = False, gradient: bool = False
    ) -> None:
        settings = self.settings

        def from_here(vector: Tensor | None) -> Tensor | None:
            return None if vector is None else vector[columns.start :]

        class_weights = self.class_weights if settings.label_smoothing else None
        with _on_device_of(raw):
            row_kernel[(length(rows),)](
                raw, raw.stride(0), rows.start, self.table.shape[1], columns.start, length(columns),
                round_up(length(columns), ALIGNMENT), self.labels, from_here(self.transform.bias),
                from_here(self.transform.banned), from_here(class_weights), self._constants, self.table,
                self.coefficients, self.predictions, self.rank,
                SUMS=sums, RANK=rank, GRADIENT=gradient, PREDICT=settings.stats, ENTROPY=settings.entropy,
                SMOOTHING=settings.label_smoothing > 0, SOFTCAP=settings.softcap > 0, BLOCK=BLOCK, num_warps=WARPS,
            )  # fmt: skip


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, which need not be the tensor's."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()
