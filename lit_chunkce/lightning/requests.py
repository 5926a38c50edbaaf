"""The way from a LightningModule to its head, behind the mixin's public methods.

``_answer`` takes one request there: through the model's forward, or from ``hidden_states``. The head is found once.
What a step leaves for the callbacks goes in its ``StepRecord``.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_chunkce._compat.capture import is_idle_fsdp2_unit, slots
from lit_chunkce._untraced import untraced
from lit_chunkce.head import api
from lit_chunkce.head.call import ModelRequest, Teacher
from lit_chunkce.head.find import HeadLike, Ties, check_ties, head_candidates, part_at, unwrap
from lit_chunkce.head.forward import ChunkedForward, HeadInfo
from lit_chunkce.head.labels import LabelWatch, warn_of_unread_labels
from lit_chunkce.head.objectives import capture_teacher, teacher_forward
from lit_chunkce.lightning import scoring
from lit_chunkce.lightning.record import Scored, StepRecord
from lit_chunkce.ops.options import LossOptions, check_option_names

_Base = LightningModule if TYPE_CHECKING else object
_ONLY_WITH_LABELS = ("class_weights", "label_smoothing", "gradient_tolerance")


class RequestPath(_Base):  # type: ignore[valid-type, misc]
    causal = True
    attend_across_documents = False

    _head: tuple[HeadLike | None] = (None,)  # in a tuple, so that a module is not registered twice
    _label_argument: str | None = None
    _loss_options: Mapping[str, Any] = {}
    _ties: Ties | None = None
    _step_record: StepRecord | None = None
    _found_head: tuple[ChunkedForward | None, ChunkedForward] | None = None  # what chunk_head had put there, and ours
    _label_watch: LabelWatch | None = None

    def hidden_states(self, batch: Mapping[str, Any]) -> Tensor:
        """Override it to stand in for a model.

        Args:
            batch: The batch as a mapping.

        Returns:
            The head's input, [..., T, width].
        """
        if hasattr(super(), "hidden_states"):  # the existing module has one
            return super().hidden_states(batch)  # type: ignore[no-any-return, unused-ignore]
        raise NotImplementedError(f"{type(self).__name__} needs a hidden_states method, or a model.")

    @property
    def chunked_step(self) -> StepRecord:
        """The record of the current step, for this package's callbacks."""
        if self._step_record is None:
            self._step_record = self._new_record()
        return self._step_record

    def _new_record(self) -> StepRecord:
        return StepRecord(head=getattr(self, "_last_pass", None))  # a pickle of release 0.1.0 has that name

    def _prepare_model(self) -> None:
        """Runs before each request, when the model is complete."""

    def _options(self, receiver: str, given: Mapping[str, Any]) -> LossOptions:
        """Those of ``chunk_head``, overridden by the module's and then by the call's, with what the metrics need."""
        check_option_names(receiver, given)
        if receiver != "chunked_loss" and (unused := [name for name in _ONLY_WITH_LABELS if name in given]):
            raise TypeError(f"{receiver} takes no {unused[0]}, which belongs to the labels' cross-entropy.")
        model = self._language_model()
        installed = None if model is None else api.find_chunked(model)
        changes = {**self._loss_options, **given}
        options = LossOptions(**changes) if installed is None else replace(installed.options, **changes)
        missing = [name for name in self.chunked_step.extra_stats if name not in options.extra_stats]
        return replace(options, extra_stats=(*options.extra_stats, *missing)) if missing else options

    def _answer(
        self,
        batch: Mapping[str, Any],
        asked: ModelRequest,
        teacher: nn.Module | None = None,
        aux_loss: Tensor | None = None,
    ) -> Any:
        if is_idle_fsdp2_unit(self):
            return scoring.inside_own_forward(self, lambda: self._answer(batch, asked, teacher, aux_loss))
        self._prepare_model()
        model, record, options = self._language_model(), self.chunked_step, asked.request.options
        chunked = None if model is None else self._chunked_forward(model)
        apart, is_loss = not self.attend_across_documents, asked.request.mode not in ("logprobs", "top_logprobs")
        labels = scoring.label_arguments(
            batch, self.causal, options.ignore_index, apart and not (model is not None and scoring.is_seq2seq(model))
        )
        if is_loss:  # a caller who wants log-probabilities masks them afterwards
            asked = asked._replace(data=asked.data._replace(token_weights=batch.get("token_weights")))
        if not torch.compiler.is_compiling():
            self._check(batch, chunked, is_loss, options.ignore_index)
        if teacher is not None:
            asked = asked._replace(teacher=self._capture(teacher, chunked, batch, labels, options.ignore_index))

        if model is None or chunked is None:
            hidden = scoring.hidden_states_of(self, batch, options.ignore_index, apart)
            out = scoring.score_hidden_states(self, self._own_head(), hidden, labels, asked)
        else:
            asked = asked._replace(force_shift=scoring.must_shift(model, batch))
            args, kwargs = scoring.model_arguments(model, batch, apart)
            with scoring.keeping_apart(
                model, chunked, batch, (args, kwargs | labels), options.ignore_index, apart
            ) as kwargs:
                out = api.ask(model, chunked, asked, args, kwargs)
            record.head = chunked.info

        if aux_loss is not None:
            out.loss = out.loss + aux_loss
        # In training, a call under no_grad is a look at some other batch, not a part of the step's loss.
        if is_loss and record.is_open and (torch.is_grad_enabled() or not self.trainer.training):
            weight = out.total_weight if options.reduction == "mean" else None
            record.calls.append(Scored(batch, out.stats, weight, out.loss.detach()))
        return out

    def _check(
        self, batch: Mapping[str, Any], chunked: ChunkedForward | None, is_loss: bool, ignore_index: int
    ) -> None:
        check_ties(self, self._ties or [])
        if is_loss and chunked is not None:  # only its call can tell whether labels get shifted
            warn_of_unread_labels(batch, chunked.label_argument)
        elif is_loss:
            self._label_watch = self._label_watch or LabelWatch()
            self._label_watch.check(batch, self.causal, ignore_index)

    def _capture(
        self,
        teacher: nn.Module,
        student: ChunkedForward | None,
        batch: Mapping[str, Any],
        labels: dict[str, Tensor],
        ignore_index: int,
    ) -> Teacher:
        chunked, apart = teacher_forward(teacher, student), not self.attend_across_documents
        args, kwargs = scoring.model_arguments(teacher, batch, apart)
        with scoring.keeping_apart(teacher, chunked, batch, (args, kwargs | labels), ignore_index, apart) as kwargs:
            return capture_teacher(teacher, chunked, args, kwargs)

    def _language_model(self) -> nn.Module | None:
        """None where ``hidden_states`` stands in for it."""
        if any("hidden_states" in base.__dict__ for base in type(self).__mro__ if base is not RequestPath):
            return None
        if (model := slots(self).get("model")) is not None:
            return model  # type: ignore[no-any-return]
        if getattr(type(self).forward, "__module__", "").partition(".")[0] not in ("lightning", "lit_chunkce"):
            return self
        models = [child for child in self.children() if any(True for _ in child.parameters())]
        if len(models) != 1:
            raise ValueError(f"{type(self).__name__} needs a model, a forward that returns logits, or hidden_states.")
        return models[0]  # type: ignore[no-any-return, unused-ignore]

    def _own_head(self) -> HeadInfo:
        record = self.chunked_step
        if record.head is None:
            record.head = HeadInfo(scoring.own_head(self, self._head[0]))
        return record.head

    @untraced
    def _chunked_forward(self, model: nn.Module) -> ChunkedForward:
        """The head is found once. What ``chunk_head`` was told holds, unless the module says otherwise."""
        installed, head = api.find_chunked(model), self._head[0]
        core = unwrap(model) if installed is None else installed.model
        if installed is not None and head is None and self._label_argument in (None, installed.label_argument):
            return installed
        if self._found_head is None or self._found_head[0] is not installed or self._found_head[1].model is not core:
            if isinstance(head, (str, list, tuple)) and model is not self:
                head = [self._inside(model, one) for one in ([head] if isinstance(head, str) else head)]
            candidates = (
                head_candidates(core, head)
                if installed is None or head is not None
                else [installed.paths, *installed.other_guesses]
            )
            argument = self._label_argument or (installed.label_argument if installed else None)
            previous = core.__dict__.get("forward") if installed is None else installed.previous
            causal = installed is None or installed.causal
            self._found_head = (
                installed,
                ChunkedForward(core, candidates, self._options("", {}), argument, causal, previous),
            )
            if installed is not None:
                self._found_head[1].info = installed.info
        return self._found_head[1]

    def _inside(self, model: nn.Module, head: Any) -> Any:
        """A path may start at the module, as "model.lm_head" does, or at its model."""
        if not isinstance(head, str) or slots(self).get(head.partition(".")[0]) is not model:
            return head
        try:
            part_at(model, head)
        except ValueError:
            return head.partition(".")[2]
        return head
