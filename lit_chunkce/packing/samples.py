"""Run a model on one short document, to see how it calls its heads and takes its losses."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.capture import has_values
from lit_chunkce.batch import LABEL_KEYS
from lit_chunkce.documents import Documents
from lit_chunkce.model.trial import trial
from lit_chunkce.packing.calls import Packed
from lit_chunkce.packing.far_targets import LOSSES, next_tokens_in, scores_far_targets
from lit_chunkce.packing.plan import Inputs, Observer, Plan, describes_packing
from lit_chunkce.packing.running import graph_nodes
from lit_chunkce.packing.split import is_per_row

SHORT = 7  # tokens


@dataclass
class Samples:
    """Makes arguments like a real call's ``inputs``, for other rows than its ``real`` documents."""

    call: Packed
    inputs: Inputs
    real: Documents
    token_ids: Tensor | None

    def of(self, plan: Plan, rows: list[list[int]], width: int) -> tuple[Documents, Inputs]:
        """Rows with documents of these lengths, and their prepared arguments."""
        call, real, layout = self.call, self.real, Documents.of_lengths(rows, width, self.real.device)
        places = torch.arange(len(rows) * width, device=real.device).view(layout.shape)
        ids, is_model = self.token_ids, not call.is_hidden_states
        # The real rows may be all padding, or all image.
        tokens = (places + 3) % (max(int(ids.long().max()), 1) + 1 if ids is not None and has_values(ids) else 4)
        tokens = torch.where(tokens < 2, 1 - tokens, tokens)  # or 0, 1, 2 could pass for positions
        made: Inputs = {}
        for name, value in self.inputs.items():
            if describes_packing(name, value, real.shape) or (is_model and name in (*LABEL_KEYS, call.label_name)):
                continue
            if not isinstance(value, Tensor) or value.ndim == 0:
                made[name] = value
            elif name == "position_ids":
                made[name] = layout.position_ids().expand(*value.shape[:-2], *layout.shape)
            elif name == "attention_mask":
                made[name] = layout.attention_mask().to(value.dtype)
            elif value is ids and value.ndim == 2:
                made[name] = tokens.clone()
            elif name in ("labels", "shift_labels") and value.shape == real.shape:  # the real ones may all be ignored
                made[name] = tokens.roll(0 if name == "labels" else -1, 1).minimum(value.long().max())
            elif value.shape[:2] in (real.shape, (1, real.shape[1])):
                made[name] = value.detach()[0, places % real.shape[1]]
            elif is_per_row(value, real.shape[0], bool(call.pretrained)):
                made[name] = value.detach()[:1].expand(len(rows), *value.shape[1:]).clone()
            elif not call.pretrained:
                made[name] = value.detach().clone()
        if call.label_name is not None and (call.chunked is not None or call.label_name in self.inputs):
            made[call.label_name] = tokens if call.label_name == "labels" else tokens.roll(-1, 1)
        if "position_ids" in call.parameters and made.get("position_ids") is None:
            made["position_ids"] = layout.position_ids()
        return layout, call.prepare(plan, layout, made)


class Survey(TorchFunctionMode, Observer):
    """One call on a short document, which leaves the model as it was.

    Attributes:
        hidden: What each chunked head got, or else the logits.
        lookups: The indices of each embedding.
        targets: Those of each cross-entropy.
        other_heads: The linear layers that made logits for one and are not chunked, once for each call.
        writes_out_far_loss: Whether targets beyond the next token are scored by other means than a cross-entropy.
    """

    def __init__(
        self,
        samples: Samples,
        plan: Plan,
        training: bool,
        with_positions: bool = True,
        lengths: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.begins()
        call = samples.call
        documents, inputs = samples.of(plan, [lengths or [SHORT]], sum(lengths or [SHORT]))
        self.labels = inputs.get(call.label_name or "")
        next_tokens, _ = next_tokens_in(inputs, call.label_name)
        known = next_tokens.flatten()[:-1].tolist() if next_tokens is not None and has_values(next_tokens) else []
        self._next_tokens = known if len(set(known)) == SHORT - 1 else []
        self.writes_out_far_loss = False
        if not with_positions:
            del inputs["position_ids"]
        with trial(call.model, training=training), contextlib.ExitStack() as stack:
            for name, part in call.owner.named_modules() if call.chunked is not None else ():
                if isinstance(part, nn.Linear):
                    stack.enter_context(part.register_forward_hook(lambda _, __, out, name=name: self._note(name, out)))
            with self:
                self.step = call.attempt(plan, documents, inputs, self)
        self._made_by.clear()
        if not self.hidden:
            raise ValueError("its head is not called")

    def begins(self) -> None:
        self.hidden: list[Tensor] = []
        self.lookups: list[Tensor] = []
        self.targets: list[Tensor] = []
        self.other_heads: list[str] = []
        self._made_by: dict[Any, tuple[str, int]] = {}

    def reached_head(self, hidden: Tensor) -> None:
        self.hidden.append(hidden.detach())

    def returned(self, output: Any) -> None:
        if not self.hidden:
            self.reached_head(logits_in(output))

    def stacks_far_targets(self) -> bool:
        """Whether one loss takes the targets of several heads, of which some leave out more of the first labels."""
        if self.labels is None or not has_values(self.labels):
            return False
        early, late = self.labels[0, 1 if self.labels[0, 0] == 3 else 0], self.labels[0, -2]
        return any(x.numel() > SHORT and (x == early).sum() < (x == late).sum() for x in self.targets)

    def computes_as(self, other: "Survey") -> bool:
        """Whether both calls gave one result from the same lookups, which show even in a table of zeros."""
        found, expected = self.hidden[0], other.hidden[0]
        if not has_values(found):
            return True
        pairs = zip(self.lookups, other.lookups, strict=True) if len(self.lookups) == len(other.lookups) else ()
        if any(left.numel() == right.numel() and not torch.equal(left, right) for left, right in pairs):
            return False
        is_half = found.itemsize < 4 or torch.is_autocast_enabled(found.device.type)
        return not (found - expected).float().norm() > (3e-2 if is_half else 1e-4) * expected.float().norm()

    def _note(self, name: str, output: Any) -> None:
        if type(output) is Tensor and output.grad_fn is not None:
            self._made_by[output.grad_fn] = name, output.shape[-1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding:
            self.lookups.append(args[0].flatten().long())
        elif func in LOSSES:
            logits, target = args
            self.targets.append(target)
            if type(logits) is Tensor and logits.ndim > 1:
                after = graph_nodes([logits], until=self._made_by)
                ends = {logits.grad_fn, *(earlier for node in after for earlier, _ in node.next_functions)}
                layers = [self._made_by[node] for node in ends if node in self._made_by]
                self.other_heads += [name for name, width in layers if width == logits.shape[1]]
        elif self._next_tokens:
            self.writes_out_far_loss |= scores_far_targets(func, [args, kwargs], self._next_tokens)
        return func(*args, **kwargs or {})


def logits_in(output: Any) -> Tensor:
    output = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
    logits: Tensor = next(x for x in output if x.ndim) if isinstance(output, (tuple, list)) else output
    return logits
