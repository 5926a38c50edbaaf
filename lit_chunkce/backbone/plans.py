"""The ways to keep packed documents from each other, and how each is applied to a model or to ``hidden_states``."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.transformers_attention import pretrained_modules
from lit_chunkce.backbone.apart import (
    LABELS,
    Groups,
    Inputs,
    apart_in_body,
    apart_until_head,
    as_arguments,
    dummy_labels,
    hooked,
    parameters_of,
    per_token,
    required_by,
)
from lit_chunkce.backbone.document_mask import MaskRequest, document_masks
from lit_chunkce.backbone.documents import Documents
from lit_chunkce.backbone.shared import Shared
from lit_chunkce.heads.find import base_model, unwrap

# Compiled code does not notice hooks that were added after it was traced.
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
    """A model that is called as a whole, and calls its ``head``."""

    def __init__(self, model: nn.Module, head: nn.Module, label_argument: str | None) -> None:
        self.model, self.head, self.label_argument = model, head, label_argument
        self.owner, self.base = unwrap(model), base_model(model)
        self.name = type(self.base).__name__
        self.pretrained = pretrained_modules(model)
        # The inner models of a transformers model, whose outputs can be put back together.
        is_pretrained = self.base in self.pretrained
        self.bodies = [part for part in self.pretrained if is_pretrained and head not in part.modules()]
        self.computes_loss = label_argument is not None or "labels" in parameters_of(self.base)
        self.required = required_by(self.base)
        self.head_calls = 0

    @contextlib.contextmanager
    def applying(self, plan: Plan, documents: Documents, inputs: Inputs, is_trial: bool = False) -> Iterator[Inputs]:
        """Yields the arguments for the call that is to be made inside."""
        inputs, parameters = dict(inputs), parameters_of(self.base)
        if "use_cache" in parameters:
            inputs.setdefault("use_cache", False)
        if "position_ids" in parameters and inputs.get("position_ids") is None:
            inputs["position_ids"] = documents.position_ids()
        # The mask keeps the padding out of a router's loss. It also stops transformers from reading position_ids
        # for a mask of its own.
        if "attention_mask" in inputs or (
            "attention_mask" in parameters and (self.base in self.pretrained or documents.has_padding)
        ):
            is_own = not (plan.masks or plan.apart) and inputs.get("attention_mask") is not None
            inputs["attention_mask"] = inputs["attention_mask"] if is_own else documents.attention_mask()
        with contextlib.ExitStack() as stack:
            masks = stack.enter_context(_masks(plan, documents, is_trial))
            if plan.apart:
                groups = Groups(self.model, documents, plan.pad, masks)
                stack.enter_context(uncompiled())
                if self.bodies:
                    stack.enter_context(apart_in_body(self.bodies, groups))
                else:
                    stack.enter_context(apart_until_head(self.owner, self.head, groups, self.label_argument))
            yield inputs

    def hidden(
        self, plan: Plan | None, documents: Documents, inputs: Inputs, at_head: Callable[[], None] = lambda: None
    ) -> Tensor:
        """For a trial: the head's input, or the logits of a model that only uses the head's weight."""
        seen: list[Tensor] = []

        def before_head(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            at_head()
            seen.append((*args, *kwargs.values())[0].clone())

        inputs = {name: value for name, value in inputs.items() if name not in LABELS}
        inputs.update(dummy_labels(self.base, self.label_argument, documents.shape, documents.device).items())
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooked((self.head, "first", before_head)))
            if plan is not None:
                inputs = stack.enter_context(self.applying(plan, documents, inputs, is_trial=True))
            args, kwargs = as_arguments(inputs)
            output = self.model(*args, **kwargs)
        if len(seen) > 1 and plan is not None and plan.apart and not self.bodies:
            raise ValueError("It calls its head more than once.")
        if not seen:
            output = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
            seen.append(output[0] if isinstance(output, tuple) else output)
        return per_token(seen[0], documents.shape)


class HiddenStatesCall:
    """A ``function`` from a batch to the head's input, which uses the modules of ``owner``."""

    computes_loss, bodies, required = False, (), frozenset({"position_ids"})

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
        self, plan: Plan | None, documents: Documents, inputs: Inputs, at_head: Callable[[], None] = lambda: None
    ) -> Tensor:
        return per_token(self.run(plan or Plan(), documents, inputs, is_trial=True), documents.shape)
