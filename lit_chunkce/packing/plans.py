"""The ways to keep packed documents from each other, and how each is applied to a model or to ``hidden_states``."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.transformers_attention import inner_models, pretrained_modules
from lit_chunkce.documents import Documents
from lit_chunkce.head.api import chunks_of
from lit_chunkce.head.capture.heads import replacing_head_input
from lit_chunkce.head.find import base_model, unwrap
from lit_chunkce.head.forward import ChunkedForward
from lit_chunkce.packing.apart import (
    LABELS,
    Groups,
    Inputs,
    apart_in_body,
    apart_until_head,
    as_arguments,
    parameters_of,
    per_token,
    required_by,
)
from lit_chunkce.packing.document_mask import MaskRequest, document_masks
from lit_chunkce.packing.shared import Shared

# Groups and trials come in ever new shapes, and each would be compiled again.
uncompiled = Shared(lambda: torch.compiler.set_stance("force_eager"))


@dataclass(frozen=True)
class Plan:
    """With nothing set, the model gets the packed rows as they are, and keeps the documents apart itself.

    Attributes:
        masks: transformers' masks are replaced, so that attention runs inside each document.
        apart: Each document becomes a row of its own.
        pad: Documents of different lengths may then share a call.
    """

    masks: bool = False
    apart: bool = False
    pad: bool = False


@contextlib.contextmanager
def _masks(plan: Plan, documents: Documents, is_trial: bool) -> Iterator[MaskRequest | None]:
    if not plan.masks:
        yield None
        return
    request = MaskRequest(None if plan.apart else documents, is_trial)
    with document_masks(request):
        yield request
    if not request.masks_made:
        raise RuntimeError("The model did not ask transformers for its mask, so packed documents could see each other.")


class ModelCall:
    """A model that is called as a whole. ``chunked`` says which its head is, if that is chunked."""

    def __init__(self, model: nn.Module, chunked: ChunkedForward | None) -> None:
        self.model, self.chunked = model, chunked
        self.owner, self.base = unwrap(model), base_model(model)
        self.name = type(self.base).__name__
        self.pretrained = pretrained_modules(model)
        self.bodies = inner_models(self.base)
        self.label_argument = None if chunked is None else chunked.label_argument
        self.computes_loss = self.label_argument is not None or "labels" in parameters_of(self.base)
        self.required, self.takes_positions = required_by(self.base), "position_ids" in parameters_of(self.base)

    @contextlib.contextmanager
    def applying(
        self, plan: Plan, documents: Documents, inputs: Inputs, at_head: Callable[[Tensor], Tensor] | None = None
    ) -> Iterator[Inputs]:
        """Yields the arguments for the call that is to be made inside. A trial gives ``at_head``."""
        inputs, parameters = dict(inputs), parameters_of(self.base)
        if "use_cache" in parameters:
            inputs.setdefault("use_cache", False)
        if "position_ids" in parameters and inputs.get("position_ids") is None and documents.shares_rows:
            inputs["position_ids"] = documents.position_ids()
        # The mask keeps the padding out of a router's loss. Given one, transformers no longer reads position_ids for
        # a mask of its own, so it gets none where it is left to itself.
        is_given, is_pretrained = inputs.get("attention_mask") is not None, self.base in self.pretrained
        if plan == Plan():
            wants_mask = not is_given and not is_pretrained and documents.has_padding and "attention_mask" in parameters
        else:
            wants_mask = is_given or ("attention_mask" in parameters and (is_pretrained or documents.has_padding))
        if wants_mask:
            inputs["attention_mask"] = documents.attention_mask()
        with contextlib.ExitStack() as stack:
            masks = stack.enter_context(_masks(plan, documents, is_trial=at_head is not None))
            if plan.apart:
                groups = Groups(self.model, documents, plan.pad, masks)
                stack.enter_context(uncompiled())
                if self.bodies:
                    stack.enter_context(apart_in_body(self.bodies, groups))
                elif self.chunked is None:
                    raise ValueError("they have to run apart, which needs chunk_head(model) first")
                else:
                    stack.enter_context(
                        apart_until_head(self.base, groups, self.label_argument, at_head or (lambda x: x))
                    )
            yield inputs

    def hidden(
        self, plan: Plan | None, documents: Documents, inputs: Inputs, reached_head: Callable[[], None] = lambda: None
    ) -> Tensor:
        """For a trial: the head's input, or the logits of a model whose head is not chunked."""
        seen: list[Tensor] = []

        def at_head(hidden: Tensor) -> Tensor:
            reached_head()
            seen.append(hidden)
            return hidden

        inputs = {name: value for name, value in inputs.items() if name not in (*LABELS, self.label_argument)}
        for name in {self.label_argument, *(self.required & set(LABELS))} - {None}:
            inputs[str(name)] = torch.zeros(documents.shape, dtype=torch.long, device=documents.device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replacing_head_input(at_head))
            if plan is not None:
                inputs = stack.enter_context(self.applying(plan, documents, inputs, at_head))
            args, kwargs = as_arguments(inputs)
            if self.chunked is not None:
                chunks_of(self.model, self.chunked, args, kwargs, 1)  # it computes no logits until they are read
            else:
                output = self.model(*args, **kwargs)
                output = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
                seen.append(output[0] if isinstance(output, tuple) else output)
        if (
            plan is not None
            and plan.apart
            and not self.bodies
            and any(x.shape != seen[0].shape or not torch.equal(x, seen[0]) for x in seen[1:])
        ):
            raise ValueError("its heads get different hidden states")
        return per_token(seen[0], documents.shape)


class HiddenStatesCall:
    """A ``function`` from a batch to the head's input, which uses the modules of ``owner``."""

    computes_loss, takes_positions, bodies, required = False, True, (), frozenset({"position_ids"})

    def __init__(self, owner: nn.Module, function: Callable[[Mapping[str, Any]], Tensor]) -> None:
        self.model, self.owner, self.function = owner, owner, function
        self.name, self.pretrained = type(owner).__name__, pretrained_modules(owner)

    def run(self, plan: Plan, documents: Documents, inputs: Inputs, is_trial: bool = False) -> Tensor:
        with _masks(plan, documents, is_trial) as masks:
            if not plan.apart:
                return self.function(as_arguments(inputs)[1])
            groups, names = Groups(self.model, documents, plan.pad, masks), list(map(str, inputs))
            batches = (groups.start(index, inputs, names, takes_mask=False) for index in range(len(groups)))
            merged: Tensor = groups.merge([self.function(as_arguments(batch)[1]) for batch in batches])
            return merged

    def hidden(
        self, plan: Plan | None, documents: Documents, inputs: Inputs, reached_head: Callable[[], None] = lambda: None
    ) -> Tensor:
        return per_token(self.run(plan or Plan(), documents, inputs, is_trial=True), documents.shape)
