"""Apply a plan to a model's call or to ``hidden_states``, for a step or for a trial."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import held_tensors
from lit_chunkce._compat.transformers_attention import inner_models, pretrained_modules
from lit_chunkce._untraced import uncompiled
from lit_chunkce.batch import LABEL_KEYS
from lit_chunkce.documents import Documents
from lit_chunkce.head.api import chunks_of
from lit_chunkce.head.forward import ChunkedForward
from lit_chunkce.model.flow.operation import tensors_in
from lit_chunkce.model.override import overriding
from lit_chunkce.model.replay import batch_tokens
from lit_chunkce.model.wrappers import base_model, unwrap
from lit_chunkce.packing.document_mask import document_masks
from lit_chunkce.packing.far_targets import CutFarTargets
from lit_chunkce.packing.plan import EndOfCall, Inputs, Observer, Plan, as_arguments
from lit_chunkce.packing.rotary import frequencies_by_document
from lit_chunkce.packing.running import Step, carry_into_backward, running
from lit_chunkce.packing.split import (
    changing_head_inputs,
    groups_of,
    parameters_of,
    required_by,
    split_in_body,
    split_until_heads,
)


@contextlib.contextmanager
def _step(model: nn.Module, plan: Plan, documents: Documents, inputs: Inputs, is_trial: bool) -> Iterator[Step]:
    # A trial of branches runs their attention too, to see whether it is causal and has no dropout.
    step = Step(plan, documents, inputs.get("position_ids"), is_trial and plan.branches is None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(step))
        if plan.masks:
            stack.enter_context(document_masks)
        if plan.branches is not None:
            stack.callback(batch_tokens.reset, batch_tokens.set(len(plan.branches.keys)))
        if plan.rescales_rope:
            stack.enter_context(frequencies_by_document(model, step))
        if (plan.split and plan.branches is None) or plan.looks_ahead:
            stack.enter_context(uncompiled)  # groups come in ever new shapes, and each would be compiled again
        yield step
    if plan.masks and not step.masks_made:
        raise RuntimeError("The model did not ask transformers for its mask, so packed documents could see each other.")


class PackedModel:
    """A model that is called as a whole. ``chunked`` says which its head is, if that is chunked."""

    is_hidden_states = False

    def __init__(self, model: nn.Module, chunked: ChunkedForward | None) -> None:
        self.model, self.chunked = model, chunked
        self.owner, self.base = unwrap(model), base_model(model)
        self.name, self.parameters = type(self.base).__name__, parameters_of(self.base)
        self.pretrained, self.bodies = pretrained_modules(model), inner_models(self.base)
        self.required = required_by(self.base)
        self.takes_mask = "attention_mask" in self.parameters
        self.own_labels = None if chunked is None else chunked.label_argument
        # The parameter by which the forward gets labels, if it takes a loss of its own.
        self.label_name = self.own_labels or ("labels" if "labels" in self.parameters else None)

    def prepare(self, plan: Plan, documents: Documents, inputs: Inputs) -> Inputs:
        """The arguments, with the positions and the mask that the model is to get."""
        inputs, takes_mask = dict(inputs), self.takes_mask
        for name in {"position_ids", "attention_mask"} - set(self.parameters) if plan.named_only else ():
            inputs.pop(name, None)
        if "use_cache" in self.parameters:
            inputs.setdefault("use_cache", False)
        lacks_positions = "position_ids" in self.parameters and inputs.get("position_ids") is None
        if lacks_positions and (documents.shares_rows or documents.has_left_padding or not takes_mask):
            if any(str(name).endswith("grid_thw") and value is not None for name, value in inputs.items()):
                raise ValueError(f"Packed rows with images need position_ids for {self.name}, which places each patch.")
            inputs["position_ids"] = documents.position_ids()
        # The mask keeps the padding out of a router's loss. Given one, transformers no longer reads position_ids for
        # a mask of its own, so it gets none where it is left to itself.
        is_given, is_pretrained = inputs.get("attention_mask") is not None, self.base in self.pretrained
        if plan.masks or plan.split:
            wants_mask = is_given or (takes_mask and (is_pretrained or documents.has_padding))
        else:
            wants_mask = not is_given and not is_pretrained and documents.has_padding and takes_mask
        if wants_mask:
            inputs["attention_mask"] = documents.attention_mask()
        return inputs

    @contextlib.contextmanager
    def applying(
        self, plan: Plan, documents: Documents, inputs: Inputs, observer: Observer | None = None
    ) -> Iterator[Step]:
        """For one call of the model inside, with these prepared ``inputs``. A trial gives an ``observer``."""
        with contextlib.ExitStack() as stack:
            step = stack.enter_context(_step(self.model, plan, documents, inputs, observer is not None))
            if plan.split == "body":
                stack.enter_context(split_in_body(self.bodies, groups_of(self.model, plan, step, observer)))
            elif plan.split:
                groups = groups_of(self.model, plan, step, observer)
                stack.enter_context(split_until_heads(self.owner, groups, (*LABEL_KEYS, self.own_labels)))
            elif plan.reads_documents and observer is None and torch.is_grad_enabled():
                stack.enter_context(self._carried_into_backward(plan, step, inputs))
            if plan.looks_ahead:
                stack.enter_context(CutFarTargets(documents, inputs, self.own_labels))
            yield step

    def attempt(self, plan: Plan, documents: Documents, inputs: Inputs, observer: Observer) -> Step:
        """A trial's call. It computes no logits of a chunked head, and ``observer`` may end it at a head."""
        has_ended = False

        def at_head(hidden: Tensor) -> Tensor:
            observer.reached_head(hidden)
            return hidden

        def observed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal has_ended
            output = None
            observer.begins()
            with contextlib.suppress(EndOfCall):  # here, so that the hooks of a sharded model's root still run
                output = forward(*args, **kwargs)
                observer.returned(output)
            has_ended = True
            return output

        args, kwargs = as_arguments(inputs)
        if not args and "input_ids" not in kwargs and (first := list(self.parameters)[1]) in kwargs:
            args = (kwargs.pop(first),)
        with contextlib.ExitStack() as stack:
            for part in self.model.modules():  # another rank may get its first packed batch later
                if isinstance(part, nn.parallel.DistributedDataParallel):
                    stack.enter_context(overriding(part, forward=part.module.__call__))
            if plan.split != "heads":
                stack.enter_context(changing_head_inputs(self.owner, plan, at_head))
            step = stack.enter_context(self.applying(plan, documents, inputs, observer))
            forward = self.owner.forward
            stack.enter_context(overriding(self.owner, forward=lambda *a, **k: observed(forward, *a, **k)))
            if self.chunked is None:
                self.model(*args, **kwargs)
                return step
            try:
                chunks_of(self.model, self.chunked, args, kwargs, 1)
            except ValueError:  # it finds no logits in a call that ended early
                if not has_ended:
                    raise
        return step

    @contextlib.contextmanager
    def _carried_into_backward(self, plan: Plan, step: Step, inputs: Inputs) -> Iterator[None]:
        results: list[Any] = []

        def kept(value: Any) -> Any:
            results.append(value)
            return value

        forward = self.owner.forward
        with (
            overriding(self.owner, forward=functools.wraps(forward)(lambda *a, **k: kept(forward(*a, **k)))),
            changing_head_inputs(self.owner, plan, kept),
        ):
            yield
        if step.is_recomputed:
            carry_into_backward(step, [*tensors_in(results), *held_tensors(self.owner)], tensors_in(inputs))


class PackedHiddenStates:
    """A ``function`` from a batch to the head's input, alone or beside extra losses. It uses ``owner``'s modules."""

    chunked, label_name, bodies, takes_mask, is_hidden_states = None, None, (), True, True
    parameters = required = frozenset({"position_ids"})

    def __init__(self, owner: nn.Module, function: Callable[[Mapping[str, Any]], Any]) -> None:
        self.model = self.owner = self.base = owner
        self.name, self.function, self.pretrained = type(owner).__name__, function, pretrained_modules(owner)

    def prepare(self, plan: Plan, documents: Documents, inputs: Inputs) -> Inputs:
        """The batch, with positions."""
        if inputs.get("position_ids") is None:
            inputs = inputs | {"position_ids": documents.position_ids()}
        has_mask = plan.masks and inputs.get("attention_mask") is not None
        return inputs | {"attention_mask": documents.attention_mask()} if has_mask else inputs

    def run(
        self, plan: Plan, documents: Documents, inputs: Inputs, observer: Observer | None = None
    ) -> tuple[Any, Step]:
        with _step(self.model, plan, documents, inputs, observer is not None) as step:
            if plan.split:
                groups, names = groups_of(self.model, plan, step, observer), list(map(str, inputs))
                batches = (groups.start(index, inputs, names, takes_mask=False) for index in range(len(groups)))
                return groups.merge([self.function(as_arguments(batch)[1]) for batch in batches]), step
            with CutFarTargets(documents, inputs) if plan.looks_ahead else contextlib.nullcontext():
                output = self.function(as_arguments(inputs)[1])
        if step.is_recomputed and observer is None:
            carry_into_backward(step, [*tensors_in(output), *held_tensors(self.owner)], tensors_in(inputs))
        return output, step

    def attempt(self, plan: Plan, documents: Documents, inputs: Inputs, observer: Observer) -> Step:
        """A trial's call."""
        output, step = self.run(plan, documents, inputs, observer)
        with contextlib.suppress(EndOfCall):
            observer.reached_head(output[0] if isinstance(output, tuple) else output)
            observer.returned(output)
        return step


Packed = PackedModel | PackedHiddenStates
