"""Find the tokens that count, and check their labels and weights.

How many count decides the matmuls' sizes, so the host must know it. There are three ways:

- It waits for the device once, and raises an error for a bad label or weight.
- With static shapes it visits every token, and masks the ignored ones.
- With a count from before the labels left the host, it visits that many tokens, and masks any surplus.

The last two never wait, so a bad value shows as a NaN loss.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from lit_chunkce.ops.engine.arguments import Inputs, Settings
from lit_chunkce.ops.engine.plan import accumulate_dtype
from lit_chunkce.ops.sharding import all_reduce


@dataclass
class Tokens:
    """The tokens that the pass visits: those that count, and perhaps ignored ones too."""

    mask: Tensor  # [all tokens]
    index: Tensor | None  # [visited], positions in the flattened labels; None if every token is visited
    labels: Tensor  # [visited], always a valid vocabulary entry
    weights: Tensor  # [visited]
    ignored: Tensor | None = None  # [visited], unless the host has read the exact count

    def __len__(self) -> int:
        return self.labels.shape[0]

    def visited(self, values: Tensor, fill: int = 0) -> Tensor:
        """From [all tokens, ...] to [visited, ...]."""
        return self._masked(values if self.index is None else values[self.index], fill)

    def spread(self, values: Tensor, fill: float = 0) -> Tensor:
        """From [visited, ...] to [all tokens, ...]. The result may be ``values`` itself."""
        values = self._masked(values, fill)
        if self.index is None:
            return values
        return values.new_full((self.mask.shape[0], *values.shape[1:]), fill).index_copy_(0, self.index, values)

    def _masked(self, values: Tensor, fill: float) -> Tensor:
        if self.ignored is None:
            return values
        return values.masked_fill(self.ignored.view(-1, *[1] * (values.ndim - 1)), fill)


def select_tokens(inputs: Inputs, settings: Settings, count: int | None = None) -> Tokens:
    """Backward passes the ``count`` that forward found. Nothing is checked then, and nothing waits."""
    labels, dtype = inputs.labels.reshape(-1).contiguous(), accumulate_dtype(settings.dtype)
    mask, weights = labels != settings.ignore_index, None
    if inputs.token_weights is not None:
        weights = inputs.token_weights.reshape(-1).to(dtype).contiguous()
        mask &= weights != 0
    faults = _faults(inputs, settings, labels, mask, weights) if count is None else {}

    if (most := _most_that_count(inputs, settings)) is not None:
        weights = mask.to(dtype) if weights is None else weights.where(mask, 0)
        for fault in faults.values():
            weights.masked_fill_(fault, torch.nan)
        labels = labels.clamp(0, settings.vocab_size - 1)
        if most >= labels.shape[0]:
            return Tokens(mask, None, labels, weights, ~mask)
        chosen = _first_that_count(mask, most)
        weights = weights[chosen].masked_fill_(mask.sum() > most, torch.nan)  # a false count must not drop tokens
        return Tokens(mask, chosen, labels[chosen], weights, ~mask[chosen])

    if count is None:
        summary = torch.stack([mask, *faults.values()]).sum(1)
        if settings.group_name:
            summary = torch.cat([summary, _differs_between_ranks(labels, mask, settings.group_name)])
        count, *failed = summary.tolist()
        if any(failed):
            raise ValueError(_describe(failed, faults, inputs, settings))
    index = None
    if count < labels.shape[0]:
        index = _first_that_count(mask, count)
        labels, weights = labels[index], None if weights is None else weights[index]
    return Tokens(mask, index, labels, torch.ones_like(labels, dtype=dtype) if weights is None else weights)


def _most_that_count(inputs: Inputs, settings: Settings) -> int | None:
    """How many tokens to visit, if the host knows without waiting."""
    if settings.static_shapes:
        return inputs.labels.numel()
    if inputs.known_labels is None or inputs.labels.is_cpu:  # the CPU has no wait to save
        return None
    # Ranks that share a vocabulary must compare their labels before their collectives take sizes from them.
    # Sampling waits anyway, and logits that are read in place have no way to mask a surplus.
    given_logits = inputs.weight is None or (inputs.teacher_hidden is not None and inputs.teacher_weight is None)
    if settings.group_name or settings.gradient_tolerance or given_logits:
        return None
    count, largest = inputs.known_labels.tolist()
    return max(1, int(count)) if largest < settings.vocab_size else None


def _first_that_count(mask: Tensor, count: int) -> Tensor:
    """``nonzero`` would wait for the device."""
    return torch.argsort(mask.view(torch.uint8), descending=True, stable=True)[:count]


def _faults(
    inputs: Inputs, settings: Settings, labels: Tensor, mask: Tensor, weights: Tensor | None
) -> dict[str, Tensor]:
    """For each argument, the tokens that it spoils."""
    faults = {}
    if inputs.indices is not None and inputs.probabilities is not None:
        for name, wrong in _wrong_targets(inputs.indices, inputs.probabilities, settings).items():
            faults[name] = mask & wrong.any(-1).reshape(-1)
    faults["labels"] = mask & (labels != labels.clamp(0, settings.vocab_size - 1))
    if weights is not None:
        faults["token_weights"] = mask & _wrong_weights(weights, settings)
    if inputs.class_weights is not None:
        faults["class_weights"] = mask & _wrong_weights(inputs.class_weights[: settings.vocab_size], settings).any()
    return faults


def _wrong_targets(indices: Tensor, probabilities: Tensor, settings: Settings) -> dict[str, Tensor]:
    used = indices != settings.ignore_index
    return {
        "indices": used & (indices != indices.clamp(0, settings.vocab_size - 1)),
        "probabilities": used & ~(probabilities.isfinite() & (probabilities >= 0)),
    }


def _wrong_weights(weights: Tensor, settings: Settings) -> Tensor:
    wrong = ~torch.isfinite(weights)
    return wrong | (weights < 0) if settings.reduction == "mean" else wrong


def _differs_between_ranks(labels: Tensor, mask: Tensor, group_name: str) -> Tensor:
    positions = torch.arange(1, labels.shape[0] + 1, device=labels.device)
    checksum = ((labels + 1) * mask * positions).sum() + labels.shape[0]
    extremes = all_reduce(torch.stack([checksum, -checksum]), group_name, dist.ReduceOp.MAX)
    return (extremes[:1] != -extremes[1:]).long()


def out_of_range(name: str, value: int, count: int, vocab_size: int, ignore_index: int) -> str:
    return (
        f"{name} must be in [0, {vocab_size}) or equal ignore_index={ignore_index}, got {value} ({count} out of range)."
    )


def _describe(failed: list[int], faults: dict[str, Tensor], inputs: Inputs, settings: Settings) -> str:
    if settings.group_name and failed[-1]:
        return "labels differ between the ranks that share one vocabulary. Tensor-parallel ranks need the same batch."
    name, spoiled = next(fault for fault, count in zip(faults.items(), failed, strict=False) if count)
    values: Tensor = getattr(inputs, name)
    if name == "class_weights":
        values = values[: settings.vocab_size][_wrong_weights(values[: settings.vocab_size], settings)]
    elif name in ("labels", "token_weights"):
        values = values.reshape(-1)[spoiled]
    else:
        assert inputs.indices is not None
        assert inputs.probabilities is not None
        wrong = _wrong_targets(inputs.indices, inputs.probabilities, settings)[name]
        values = values[wrong & spoiled.view(*inputs.labels.shape, 1)]
    if name in ("labels", "indices"):
        return out_of_range(name, int(values[0]), len(values), settings.vocab_size, settings.ignore_index)
    if name == "probabilities":
        return f"probabilities must be finite and not negative, got {float(values[0])}. Are they log-probabilities?"
    return f"{name} must be finite, and negative ones need reduction='sum' or 'none', got {float(values[0])}."
