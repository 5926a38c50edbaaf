"""``chunked_loss`` for a LightningModule that keeps its own steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lit_chunkce._validation import check_integer
from lit_chunkce.heads import api
from lit_chunkce.heads.forward import ChunkedForward, HeadInfo, Request, result_of
from lit_chunkce.heads.labels import as_mapping, warn_of_unread_labels
from lit_chunkce.heads.overrides import forward_replaced
from lit_chunkce.heads.task import Task
from lit_chunkce.heads.ties import Ties, check_ties, find_ties
from lit_chunkce.ops.options import LossOptions, check_option_names
from lit_chunkce.training import scoring
from lit_chunkce.training.callbacks import MIXIN_CALLBACKS
from lit_chunkce.training.record import Scored, StepRecord

_Base = LightningModule if TYPE_CHECKING else object
_DISTILLATION = ("divergence", "temperature", "jsd_weight", "hard_label_weight")


class ChunkedLMMixin(_Base):  # type: ignore[valid-type, misc]
    """List it before the LightningModule: ``class Mine(ChunkedLMMixin, ExistingModule)``.

    The logits are those of ``hidden_states`` and ``lm_head`` if you define that method, or else of ``self.model``,
    or else of the module's own ``forward``.
    """

    causal = True
    global_mean = False

    _head: tuple[str | nn.Module | None] = (None,)  # in a tuple, so that a module is not registered twice
    _label_argument: str | None = None
    _loss_options: Mapping[str, Any] = {}
    _own_ignore_index: int | None = None
    _ties: Ties | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if LightningModule in cls.__mro__[: cls.__mro__.index(ChunkedLMMixin)]:
            raise TypeError(f"List ChunkedLMMixin before the LightningModule among the bases of {cls.__name__}.")

    def configure_chunked_loss(
        self,
        *,
        head: str | nn.Module | None = None,
        causal: bool | None = None,
        global_mean: bool | None = None,
        label_argument: str | None = None,
        **loss_options: Any,
    ) -> Self:
        """Change the settings that you name. ``loss_options`` are those of ``LossOptions``."""
        check_option_names("configure_chunked_loss", loss_options)
        merged = {**self._loss_options, **loss_options}
        LossOptions(**merged)
        self._loss_options = merged
        self._head = self._head if head is None else (head,)
        self._label_argument = label_argument or self._label_argument
        self.causal = self.causal if causal is None else causal
        self.global_mean = self.global_mean if global_mean is None else global_mean
        return self

    def chunked_loss(
        self, batch: Any, *, aux_loss: Tensor | None = None, teacher: nn.Module | None = None, **options: Any
    ) -> Any:
        """The batch's ``.loss`` and ``.stats``, with no logits.

        Args:
            batch: A mapping with ``input_ids``, or an (inputs, targets) pair.
            aux_loss: Added to the loss. Under ``global_mean`` it is weighted by this batch's tokens too.
            teacher: A model to distil from. ``options`` may then hold ``divergence``, ``temperature``,
                ``jsd_weight``, ``hard_label_weight`` and ``banned``.
            options: Loss options for this call only.
        """
        batch = as_mapping(batch)
        check_ties(self, self._ties or [])
        fields: dict[str, Any] = {"token_weights": batch.get("token_weights")}
        if teacher is not None:
            fields["distillation"] = {name: options.pop(name) for name in _DISTILLATION if name in options}
            fields["banned"] = options.pop("banned", None)
        check_option_names("chunked_loss", options)
        out = scoring.inside_root_unit(self, lambda: self._score(batch, options, fields, teacher))
        if aux_loss is not None:
            out.loss = out.loss + aux_loss
        # In training, a call under no_grad is a look at some other batch, not a part of the step's loss.
        if self.chunked_step.is_open and (torch.is_grad_enabled() or not self.trainer.training):
            self.chunked_step.calls.append(
                Scored(
                    batch,
                    out.stats,
                    out.total_weight if fields["options"].reduction == "mean" else None,
                    out.loss.detach(),
                )
            )
        return out

    def token_logprobs(
        self, batch: Any, *, temperature: float = 1.0, return_entropy: bool = False, banned: Tensor | None = None
    ) -> Any:
        """Each label's log-probability, or (log-probabilities, entropies), lined up with the labels."""
        fields = {"temperature": temperature, "entropy": return_entropy, "banned": banned}
        out = scoring.inside_root_unit(self, lambda: self._score(as_mapping(batch), {}, fields, None))
        return (out.logprobs, out.entropy) if return_entropy else out.logprobs

    def logit_chunks(self, batch: Any, chunk_size: int = 128) -> Iterator[Tensor]:
        """The batch's logits, ``chunk_size`` positions at a time."""
        check_integer("chunk_size", chunk_size, low=1)
        batch = as_mapping(batch)
        model: Any = self._language_model()
        if model is None:
            head, options = scoring.own_head(self, self._head[0]), LossOptions(**self._loss_options)
            return (api.apply_options(head(part), options) for part in self.hidden_states(batch).split(chunk_size, -2))
        forward = self._chunked_forward(model, {})
        args, kwargs = scoring.model_arguments(model, batch)
        if "decoder_input_ids" not in kwargs and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            kwargs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])
        with forward_replaced(forward.model, forward):
            return api.chunks_of(model, None, args, kwargs, chunk_size)

    def hidden_states(self, batch: Mapping[str, Any]) -> Tensor:
        """Override it to return the head's input, [..., sequence, width]."""
        if hasattr(super(), "hidden_states"):  # the existing module has one
            return super().hidden_states(batch)  # type: ignore[no-any-return, unused-ignore]
        raise NotImplementedError(f"{type(self).__name__} needs a hidden_states method, or a model.")

    @property
    def trainer(self) -> Trainer:
        return LightningModule.trainer.fget(self)  # type: ignore[attr-defined, no-any-return]

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        """The Trainer sets this before any hook, so the callbacks go in whichever hooks a subclass overrides."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        callbacks: list[Callback] | None = getattr(trainer, "callbacks", None)
        if callbacks is not None:
            self._ties = self._ties or find_ties(self)  # before any strategy shards the model
            present = {type(callback) for callback in callbacks}
            callbacks[:0] = [kind() for kind in self._callback_types() if kind not in present]

    @property
    def takes_global_mean(self) -> bool:
        """Whether each step's loss is weighted by its tokens."""
        return self.global_mean and self._loss_options.get("reduction", "mean") == "mean"

    @cached_property
    def chunked_step(self) -> StepRecord:
        """The record of the current step, for this package's callbacks."""
        return self._new_record()

    def _new_record(self) -> StepRecord:
        return StepRecord(head=self.__dict__.pop("_last_pass", None))  # a pickle of release 0.1.0 has that name

    def _callback_types(self) -> list[type[Callback]]:
        return list(MIXIN_CALLBACKS)

    def _language_model(self) -> nn.Module | None:
        """None where ``hidden_states`` stands in for it."""
        if any("hidden_states" in vars(base) for base in type(self).__mro__ if base is not ChunkedLMMixin):
            return None
        if (model := self._modules.get("model")) is not None:
            return model  # type: ignore[no-any-return, unused-ignore]
        if getattr(type(self).forward, "__module__", "").partition(".")[0] not in ("lightning", "lit_chunkce"):
            return self
        models = [child for child in self.children() if any(True for _ in child.parameters())]
        if len(models) != 1:
            raise ValueError(f"{type(self).__name__} needs a model, a forward that returns logits, or hidden_states.")
        return models[0]  # type: ignore[no-any-return, unused-ignore]

    def _chunked_forward(self, model: nn.Module, options: dict[str, Any]) -> ChunkedForward:
        head = self._head[0]
        if isinstance(head, str) and model is not self and self._modules.get(head.partition(".")[0]) is model:
            inside = head.partition(".")[0] in model._modules and _has_submodule(model, head)
            head = head if inside else head.partition(".")[2]
        forward = scoring.chunked_forward(model, head, self._label_argument, {**self._loss_options, **options})
        if self._own_ignore_index is not None:
            forward.own_ignore_index = self._own_ignore_index
        return forward

    def _score(self, batch: Mapping[str, Any], options: dict[str, Any], fields: dict[str, Any], teacher: Any) -> Any:
        model = self._language_model()
        forward = None if model is None else self._chunked_forward(model, options)
        chosen = LossOptions(**{**self._loss_options, **options}) if forward is None else forward.options
        fields["options"] = replace(chosen, extra_stats=tuple({*chosen.extra_stats, *self.chunked_step.extra_stats}))
        if "temperature" not in fields:  # a caller who wants log-probabilities masks them afterwards
            warn_of_unread_labels(batch, None if forward is None else forward.label_argument)
        if teacher is not None:
            args, kwargs = scoring.model_arguments(teacher, batch)
            kwargs |= scoring.label_arguments(batch, self.causal, chosen.ignore_index)
            fields["teacher"] = api.open_teacher(teacher, forward, args, kwargs)
        if model is not None and forward is not None:
            out = scoring.score_with_model(model, forward, batch, self.causal, fields)
            self.chunked_step.head, self._own_ignore_index = forward.info, forward.own_ignore_index
            return out
        head, hidden = scoring.own_head(self, self._head[0]), self.hidden_states(batch)
        session, loss = scoring.score_hidden_states(
            type(self).__name__, head, hidden, batch, self.causal, Task(**fields)
        )
        self.chunked_step.head = HeadInfo(self._head[0] if isinstance(self._head[0], str) else "lm_head")
        return result_of(session, Request(), self.chunked_step.head, None, loss)


def _has_submodule(model: nn.Module, path: str) -> bool:
    return any(name == path for name, _ in model.named_modules(remove_duplicate=False))
