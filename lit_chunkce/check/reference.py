"""The loss in plain PyTorch: the model without any patch, its whole logits, and ``F.cross_entropy``."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_chunkce.check.rows import IGNORED, SHIFTED, Sample
from lit_chunkce.model.wrappers import base_model
from lit_chunkce.ops.options import LossOptions

_FOR_METRICS = ("type_ids", "num_bytes", "num_chars", "num_words")
_Pass = tuple[Tensor, float, Tensor | None, "_OwnCrossEntropy | None"]  # logits, factor, extra loss


class Terms(NamedTuple):
    """A call's loss is ``factor * summed / weight + extra``."""

    summed: Tensor
    weight: float
    factor: float
    extra: Tensor
    has_further_heads: bool  # whether ``extra`` holds their cross-entropies

    @property
    def has_extra(self) -> bool:
        return abs(self.factor - 1) > 1e-4 or abs(self.extra.item()) > 0


@dataclass
class PlainLoss:
    """``module`` has no patches. Its logits are those of ``model``, or else of ``hidden_states`` and ``head``."""

    module: Any
    model: nn.Module | None
    head: nn.Module | Tensor | None
    options: LossOptions
    label_argument: str | None
    temperature: float = 1.0
    banned: Tensor | None = None
    with_extra: bool = True

    def __call__(self, sample: Sample) -> Terms:
        logits, factor, extra, own = self._through_model(sample) if self.head is None else self._through_head(sample)
        options = self.options if own is None else replace(self.options, **own.options)
        length = sample.targets.shape[-1]
        if logits.ndim > sample.targets.ndim:  # a prompt may come first, and the last position may be dropped
            logits = F.pad(logits, (0, 0, 0, 1)) if logits.shape[-2] == length - 1 else logits[..., -length:, :]
        counts = sample.weights.flatten() != 0
        targets, weights = sample.targets.flatten()[counts], sample.weights.flatten()[counts]
        z = logits.reshape(len(counts), logits.shape[-1])[counts, : options.vocab_size]
        # In float32, the softmax's own rounding moves some of a real model's gradients by nearly 1e-3.
        z = z.to(torch.float32 if z.is_mps else torch.float64) * options.logit_scale
        z = (options.softcap * torch.tanh(z / options.softcap) if options.softcap else z) / self.temperature
        z = z if self.banned is None else z.masked_fill(self.banned[: z.shape[-1]], -torch.inf)
        by_class = (
            None if options.class_weights is None else torch.as_tensor(options.class_weights).to(z)[: z.shape[-1]]
        )
        losses = F.cross_entropy(z, targets, by_class, reduction="none", label_smoothing=options.label_smoothing)
        if options.z_loss:
            losses = losses + options.z_loss * z.logsumexp(-1).square()
        weight = (weights if by_class is None else weights * by_class[targets]).sum().item()
        if extra is None or not self.with_extra:
            factor, extra = 1.0, losses.new_zeros(())
        return Terms((losses * weights).sum(), weight, factor, extra, own is not None and own.has_further_heads)

    def _through_head(self, sample: Sample) -> _Pass:
        hidden = self.module.hidden_states(
            sample.inputs | {"labels": self._labels(sample), "shift_labels": sample.targets}
        )
        hidden, extra = hidden if isinstance(hidden, (tuple, list)) else (hidden, None)
        assert self.head is not None
        logits = F.linear(hidden, self.head) if isinstance(self.head, Tensor) else self.head(hidden)
        return logits, 1.0, _total(list(extra.values()) if isinstance(extra, Mapping) else [extra]), None

    def _through_model(self, sample: Sample) -> _Pass:
        assert self.model is not None
        base = base_model(self.model)
        parameters = inspect.signature(type(base).forward).parameters
        name = self.label_argument or next((name for name in ("labels", *SHIFTED) if name in parameters), None)
        if name is None and hasattr(base, "get_output_embeddings") and _takes_any(parameters):
            name = "labels"
        if name is None:
            output = self._call(sample, {})
            named = output.items() if isinstance(output, Mapping) else ()
            return _logits_in(output), 1.0, _total([x for key, x in named if key.endswith("loss")]), None

        labels = self._labels(sample) if name == "labels" else sample.targets
        with _OwnCrossEntropy(self.options) as own:
            output = self._call(sample, {name: labels})
        if name != "labels" and own.target is not None and not torch.equal(own.target.flatten(), labels.flatten()):
            with _OwnCrossEntropy(self.options) as own:  # the model shifts its targets itself
                output = self._call(sample, {name: self._labels(sample)})
        parts = [output.get("loss")] if isinstance(output, Mapping) else _parts_of(output)
        loss = next((part for part in parts if isinstance(part, Tensor) and part.ndim == 0), None)
        try:
            logits = _logits_in(output)
        except LookupError:
            logits = _logits_in(self._call(sample, {}))
        if loss is None:
            return logits, 1.0, None, None
        if own.target is None:  # it writes its cross-entropy out, so that is subtracted
            targets = F.pad(self._labels(sample)[..., 1:], (0, 1), value=IGNORED) if name == "labels" else labels
            return logits, 1.0, loss - F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten()), None
        (factor,) = torch.autograd.grad(loss, own.stand_in, retain_graph=True)
        return logits, factor.item() if own.has_targets else 1.0, loss, own

    def _labels(self, sample: Sample) -> Tensor:
        """Lined up with the inputs, as transformers takes them."""
        is_seq2seq = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        is_shifted = self.module.causal and not is_seq2seq
        return F.pad(sample.targets[..., :-1], (1, 0), value=IGNORED) if is_shifted else sample.targets

    def _call(self, sample: Sample, labels: dict[str, Tensor]) -> Any:
        assert self.model is not None
        base = base_model(self.model)
        parameters = inspect.signature(type(base).forward).parameters
        kwargs = {
            name: value
            for name, value in sample.inputs.items()
            if name in parameters or (_takes_any(parameters) and name not in _FOR_METRICS and torch.is_tensor(value))
        }
        if "use_cache" in parameters:
            kwargs["use_cache"] = False
        steps = torch.arange(sample.targets.shape[-1], device=sample.targets.device)
        if "position_ids" in parameters and parameters["position_ids"].default is inspect.Parameter.empty:
            kwargs.setdefault("position_ids", steps.expand(sample.targets.shape))
        elif sample.was_packed and hasattr(base, "config") and (kwargs.get("position_ids", steps) == steps).all():
            kwargs.pop("position_ids", None)  # they only marked the documents, and RoBERTa counts from 2
        if "input_ids" in parameters or "input_ids" not in sample.inputs:
            return self.model(**kwargs, **labels)
        kwargs.pop("input_ids", None)
        return self.model(sample.inputs["input_ids"], **kwargs, **labels)


class _OwnCrossEntropy(TorchFunctionMode):
    """The model's first cross-entropy becomes a zero, so that the model's loss is what it adds to that."""

    def __init__(self, given: LossOptions) -> None:
        super().__init__()
        self.given, self.stand_in = given, torch.zeros((), requires_grad=True)
        self.target: Tensor | None = None
        self.has_targets = self.has_further_heads = False
        self.options: dict[str, Any] = {}  # the model's own

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.cross_entropy:
            return func(*args, **(kwargs or {}))
        logits, target = args
        if self.target is not None:  # a further head, to which the loss options apply too
            self.has_further_heads = True
            kwargs = kwargs | {"label_smoothing": kwargs["label_smoothing"] or self.given.label_smoothing}
            target = target.masked_fill(target == IGNORED, kwargs["ignore_index"])
            counts = target != kwargs["ignore_index"]
            z_loss = self.given.z_loss * logits.float().logsumexp(1).square() * counts
            return func(logits, target, **kwargs) + _reduced(z_loss, counts, kwargs["reduction"])
        counts = (target != IGNORED) & (target != kwargs["ignore_index"])
        self.target, self.has_targets = target, bool(counts.any())
        if kwargs["weight"] is not None:
            self.options["class_weights"] = kwargs["weight"]
        if kwargs["label_smoothing"]:
            self.options["label_smoothing"] = kwargs["label_smoothing"]
        return _reduced(self.stand_in.to(target.device) * counts, counts, kwargs["reduction"])


def _reduced(values: Tensor, counts: Tensor, reduction: str) -> Tensor:
    return values if reduction == "none" else values.sum() / (counts.sum().clamp(min=1) if reduction == "mean" else 1)


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _total(losses: list[Any]) -> Tensor | None:
    found = [loss for loss in losses if isinstance(loss, Tensor)]
    return sum(found[1:], found[0]) if found else None


def _parts_of(output: Any) -> list[Any]:
    if isinstance(output, (tuple, list)):
        return list(output)
    return (
        [output]
        if isinstance(output, Tensor)
        else list((output if isinstance(output, Mapping) else vars(output)).values())
    )


def _logits_in(output: Any) -> Tensor:
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(output, list) and all(isinstance(part, Tensor) and part.ndim > 2 for part in output):
        return torch.cat(output, -2)  # chunks along the sequence
    for part in (named, *_parts_of(output)):
        if isinstance(part, Tensor) and part.ndim > 1 and part.is_floating_point():
            return part
    raise LookupError("the model returns no logits")
