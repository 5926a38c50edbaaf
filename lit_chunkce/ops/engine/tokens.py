"""Find the tokens that count and check their labels and weights, waiting for the device at most once."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Inputs, Settings, accumulate_dtype
from lit_chunkce.ops.sharding import all_reduce


@dataclass
class Tokens:
    """The tokens that the pass visits: those that count, or all of them with static shapes."""

    mask: Tensor  # [all tokens]
    index: Tensor  # [visited], positions in the flattened labels
    labels: Tensor  # [visited], always a valid word
    weights: Tensor  # [visited]
    ignored: Tensor | None  # [visited], with static shapes only

    def __len__(self) -> int:
        return self.index.shape[0]

    def spread(self, values: Tensor, fill: int = 0) -> Tensor:
        """From [..., visited] to [..., all tokens]."""
        if self.ignored is not None:
            return values.masked_fill(self.ignored, fill)
        return values.new_full((*values.shape[:-1], self.mask.shape[0]), fill).index_copy_(-1, self.index, values)


def select_tokens(inputs: Inputs, settings: Settings, *, check: bool = True) -> Tokens:
    labels = inputs.labels.reshape(-1)
    dtype = accumulate_dtype(settings.dtype)
    if inputs.token_weights is None:
        weights = torch.ones_like(labels, dtype=dtype)
    else:
        weights = inputs.token_weights.reshape(-1).to(dtype)
    mask = (labels != settings.ignore_index) & (weights != 0)

    faults = [mask & ((labels < 0) | (labels >= settings.vocab_size)), mask & _invalid(weights, settings)]
    if inputs.class_weights is not None:
        faults.append(_invalid(inputs.class_weights[: settings.vocab_size], settings))

    if settings.static_shapes:
        broken = faults[0] | faults[1] | (faults[2].any() if len(faults) > 2 else False)
        weights = weights.masked_fill(broken, torch.nan).masked_fill_(~mask, 0)
        index = torch.arange(labels.shape[0], device=labels.device)
        return Tokens(mask, index, labels.clamp(0, settings.vocab_size - 1), weights, ~mask)

    summary = [mask.sum()]
    if check:
        summary += [_differs_between_ranks(labels, mask, settings.group), *(fault.sum() for fault in faults)]
    count, *failed = torch.stack(summary).tolist()
    if any(failed):
        raise ValueError(_describe(failed, faults, labels, weights, inputs, settings))
    # nonzero() would wait for the device a second time.
    index = torch.argsort((~mask).to(torch.uint8), stable=True)[:count]
    return Tokens(mask, index, labels[index], weights[index], None)


def _invalid(weights: Tensor, settings: Settings) -> Tensor:
    invalid = ~torch.isfinite(weights)
    return invalid | (weights < 0) if settings.reduction == "mean" else invalid


def _differs_between_ranks(labels: Tensor, mask: Tensor, group: str) -> Tensor:
    if not group:
        return labels.new_zeros(())
    positions = torch.arange(1, labels.shape[0] + 1, device=labels.device)
    checksum = ((labels + 1) * mask * positions).sum() + labels.shape[0]
    extremes = all_reduce(torch.stack([checksum, -checksum]), group, dist.ReduceOp.MAX)
    return (extremes[0] != -extremes[1]).long()


def _describe(
    failed: list[int], faults: list[Tensor], labels: Tensor, weights: Tensor, inputs: Inputs, settings: Settings
) -> str:
    if failed[0]:
        return "labels differ between the ranks that share one vocabulary. Tensor-parallel ranks need the same batch."
    if failed[1]:
        return (
            f"labels must be in [0, {settings.vocab_size}) or equal ignore_index={settings.ignore_index}, "
            f"got {int(labels[faults[0]][0])} ({failed[1]} out of range)."
        )
    if failed[2]:
        name, value = "token_weights", weights[faults[1]][0]
    else:
        assert inputs.class_weights is not None
        name, value = "class_weights", inputs.class_weights[: settings.vocab_size][faults[2]][0]
    return f"{name} must be finite, and negative ones need reduction='sum' or 'none', got {float(value)}."
