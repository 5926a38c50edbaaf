"""Run a module and its plain form on one batch, and measure how far their losses and gradients differ."""

import contextlib
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lit_chunkce.check.conditions import NoRandomDraws, add_rounding_noise
from lit_chunkce.check.reference import PlainLoss, Terms
from lit_chunkce.check.report import Comparison
from lit_chunkce.check.rows import Rows, Sample
from lit_chunkce.documents import Documents
from lit_chunkce.model.copy import copy_module
from lit_chunkce.model.trial import trial
from lit_chunkce.packing.plan import Plan
from lit_chunkce.packing.running import Step, running

_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 2e-2, torch.float32: 1e-3, torch.float64: 1e-4}
_LOSS = ""  # the loss's key, beside the parameters' names
Values = dict[str, Tensor]


class CannotCompare(Exception):
    """Plain PyTorch gives no result to compare with."""


@dataclass
class Sides:
    """``loss`` of the module as it is configured, and ``plain`` of a copy without patches that shares its weights."""

    module: nn.Module
    loss: Callable[[Any, dict[str, Any]], Tensor]
    plain: Callable[[Any], PlainLoss]
    device: torch.device
    dtype: torch.dtype  # the coarsest that the run computes in
    autocast: bool

    def compare(self, name: str, rows: Rows) -> Comparison:
        found: Values = {}
        with trial(self.module), NoRandomDraws():
            with self._autocast():
                loss = self.loss(self.module, dict(rows.batch))
            self._add(found, loss, 1.0)
        is_tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        dtype = torch.float16 if is_tf32 and self.dtype == torch.float32 else self.dtype  # the same mantissa
        tolerance, choice, expected, errors = _TOLERANCES[dtype], 0, Values(), dict[str, float]()
        for place, candidate in enumerate(self._references(rows)):
            sizes = _sizes(candidate | found, candidate)
            own = {key: distance / sizes[key] for key, distance in _distances(found, candidate).items()}
            if not errors or statistics.fmean(own.values()) < statistics.fmean(errors.values()):
                choice, expected, errors = place, candidate, own
            if max(errors.values()) <= tolerance:
                break

        # Rounding moves some gradients far more than others. Measure how far on the plain side, and allow for that.
        sizes, distances = _sizes(expected | found, expected), _distances(found, expected)
        for seed in range(3 if dtype.itemsize == 2 else 1):
            if max(errors.values()) <= tolerance:
                break
            others = self._references(rows, (torch.finfo(dtype).eps, seed))
            noise = _distances(next(itertools.islice(others, choice, None), expected), expected)
            if (variation := math.hypot(*noise.values()) / math.hypot(*sizes.values())) > 10 * tolerance:
                raise CannotCompare(f"the plain model's own gradients vary by {variation:.0%} from run to run")
            for key, value in expected.items():
                margin = 4 + 32 / value.numel()  # a few numbers may be calm by chance
                errors[key] = min(errors[key], distances[key] / max(sizes[key], margin * noise[key] / tolerance))
        loss_error = errors.pop(_LOSS)
        worst = max(errors, key=errors.__getitem__, default=None)
        return Comparison(name, loss_error, 0.0 if worst is None else errors[worst], worst, tolerance)

    def has_extra_loss(self, rows: Rows) -> bool:
        plain = self.plain(copy_module(self.module))
        with contextlib.suppress(CannotCompare), self._plain_call(plain, rows.window(1, 64).as_given()) as terms:
            return terms.has_extra
        return False

    def _references(self, rows: Rows, noise: tuple[float, int] | None = None) -> Iterator[Values]:
        """The plain loss and gradients: of each document alone, with each way to take an extra loss in turn."""
        plain = self.plain(copy_module(self.module))
        if noise is not None:
            add_rounding_noise(plain.module, *noise)
            random.random(), np.random.rand(), torch.rand((), device=self.device)  # for draws that are still on
        try:
            summed, alone, has_extra = self._cross_entropy(plain, rows, 0)
        except CannotCompare:
            if not (rows.documents and rows.settings["causal"]):
                raise
            # Some models take only certain lengths. No causal one sees padding on the right.
            summed, alone, has_extra = self._cross_entropy(plain, rows, rows.shape[1])
        if not all(value.isfinite().all() for value in summed.values()):
            raise CannotCompare("the plain model's loss or gradients are not finite")
        if not has_extra:
            yield summed
            return
        # What a model adds to its cross-entropy, such as a router's loss, need not be a sum over documents. It may be
        # taken over all tokens at once, in padded rows or in the packed ones, or be the documents' mean.
        together = [rows.alone(rows.until_last_target()), rows.as_given()] if rows.documents else []
        for way in [*([(sample, 1.0)] for sample in together), alone]:
            values, factor = Values(), 1.0
            with contextlib.suppress(CannotCompare) if way is not alone else contextlib.nullcontext():
                for sample, share in way:
                    with _naming_documents(rows, sample), self._plain_call(plain, sample) as terms:
                        if terms.has_further_heads and sample.inputs is rows.inputs and rows.is_packed:
                            raise CannotCompare("a further head's targets may lie in the next document")
                        factor = terms.factor
                        self._add(values, terms.extra, share)
                yield values | {key: factor * value + values.get(key, 0) for key, value in summed.items()}

    def _cross_entropy(
        self, plain: PlainLoss, rows: Rows, width: int
    ) -> tuple[Values, list[tuple[Sample, float]], bool]:
        """Also each document with its share of the targets, and whether the model adds to its cross-entropy."""
        samples = [rows.alone([document], width) for document in rows.scored()] or [rows.as_given()]
        values, weights, has_extra = Values(), [], False
        for sample in samples:
            with self._plain_call(plain, sample) as terms:
                self._add(values, terms.summed / (terms.weight or 1), terms.weight)
                has_extra |= terms.has_extra
                weights.append(terms.weight)
            del terms
        total = sum(weights) or 1
        for value in values.values() if plain.options.reduction == "mean" else ():
            value.div_(total)
        return values, [(sample, weight / total) for sample, weight in zip(samples, weights, strict=True)], has_extra

    @contextlib.contextmanager
    def _plain_call(self, plain: PlainLoss, sample: Sample) -> Iterator[Terms]:
        try:
            with trial(plain.module), NoRandomDraws():
                with self._autocast():
                    terms = plain(sample)
                yield terms
        except Exception as error:
            self.module.zero_grad()
            cause = "give a lower max_tokens" if isinstance(error, torch.OutOfMemoryError) else str(error).rstrip(".")
            shape = tuple(sample.targets.shape)
            raise CannotCompare(f"the plain model fails on {shape} tokens ({type(error).__name__}: {cause})") from error

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype if self.autocast else None, self.autocast, False)

    def _add(self, values: Values, loss: Tensor, share: float) -> None:
        """Add this share of a loss and of its gradients, in float32 at least."""
        scale = 256 if self.dtype == torch.float16 else 1  # against underflow, as a gradient scaler would
        if loss.requires_grad:
            # Given a tensor, backward would leave NoRandomDraws, which checkpoints need in their second pass.
            torch.autograd.backward([get_gradient_edge(loss)], [torch.full_like(loss, scale)])
        values[_LOSS] = values.get(_LOSS, 0) + share * loss.detach().cpu().double()
        for name, parameter in self.module.named_parameters():
            if (gradient := parameter.grad) is not None:
                gradient = gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32)) * (share / scale)
                values[name], parameter.grad = gradient.add_(values.get(name, 0)), None


def _naming_documents(rows: Rows, sample: Sample) -> contextlib.AbstractContextManager[object]:
    """For an extra loss over the packed rows as given, ``document_attention`` has to learn where documents start."""
    if sample.inputs is not rows.inputs or not rows.is_packed:
        return contextlib.nullcontext()
    cuts = [{0} for _ in range(rows.shape[0])]
    for row, start, length in rows.until_last_target():
        cuts[row] |= {start, start + length}
    lengths = [[end - start for start, end in itertools.pairwise(sorted(row))] for row in cuts]
    return running(Step(Plan(), Documents.of_lengths(lengths, rows.shape[1], rows.device), None, is_trial=False))


def _distances(one: Values, other: Values) -> dict[str, float]:
    """A gradient that one side lacks is zero there. A distance that is not a number is infinite."""
    distances = {key: torch.as_tensor(one.get(key, 0) - other.get(key, 0)).norm().item() for key in one | other}
    return {key: math.inf if math.isnan(distance) else distance for key, distance in distances.items()}


def _sizes(shapes: Values, expected: Values) -> dict[str, float]:
    """Each value's norm. A gradient that is zero but for rounding, as a key's bias has, gets a share of a usual one."""
    norms = {key: value.norm().item() for key, value in expected.items()}
    usual = statistics.median_low([norm / expected[key].numel() ** 0.5 for key, norm in norms.items() if norm] or [1.0])
    return {key: max(norms.get(key, 0), 1e-2 * usual * value.numel() ** 0.5) for key, value in shapes.items()}
