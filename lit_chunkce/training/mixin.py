"""``chunked_loss`` for a LightningModule that keeps its own steps.

Each public method makes one ``ModelRequest``, and ``_answer`` takes it to the head: through the model's forward, or
from ``hidden_states``. What a step leaves for the callbacks goes in its ``StepRecord``.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lit_chunkce._compat.capture import is_idle_fsdp2_unit, slots
from lit_chunkce._untraced import untraced
from lit_chunkce._validation import check_integer
from lit_chunkce.heads import api
from lit_chunkce.heads.call import ModelRequest, Teacher, TokenData
from lit_chunkce.heads.capture.expression import apply_options
from lit_chunkce.heads.find import HeadLike, Ties, check_ties, find_ties, head_candidates, part_at, unwrap
from lit_chunkce.heads.forward import ChunkedForward, HeadInfo
from lit_chunkce.heads.labels import LabelWatch, as_mapping, warn_of_unread_labels
from lit_chunkce.heads.objectives import capture_teacher, teacher_forward
from lit_chunkce.heads.output import ChunkedOutput, ChunkedTuple
from lit_chunkce.ops.options import LossKeywords, LossOptions, check_option_names
from lit_chunkce.ops.request import Request
from lit_chunkce.training import scoring
from lit_chunkce.training.callbacks import MIXIN_CALLBACKS
from lit_chunkce.training.record import Scored, StepRecord

_Base = LightningModule if TYPE_CHECKING else object
Output = ChunkedOutput | ChunkedTuple


class _DistillationKeywords(TypedDict, total=False):
    divergence: str
    temperature: float
    jsd_weight: float
    hard_label_weight: float
    banned: Tensor | None


class _CallKeywords(LossKeywords, _DistillationKeywords, total=False):
    """The loss options, and with a teacher those of ``distillation_loss``."""


_DISTILLATION = tuple(_DistillationKeywords.__annotations__)


class ChunkedLMMixin(_Base):  # type: ignore[valid-type, misc]
    """Gives a LightningModule ``chunked_loss`` and its kin. List it first: ``class Mine(ChunkedLMMixin, Existing)``.

    The logits are those of ``hidden_states`` and ``lm_head`` if you define that method, or else of ``self.model``,
    or else of the module's own ``forward``.

    A batch is a mapping with ``input_ids`` [..., T] and, if you like, ``labels``, ``shift_labels`` and
    ``token_weights`` of that shape; or an (inputs, targets) pair; or just the inputs. Results line up with the labels.
    """

    causal = True
    global_mean = False
    attend_across_documents = False

    _head: tuple[HeadLike | None] = (None,)  # in a tuple, so that a module is not registered twice
    _label_argument: str | None = None
    _loss_options: Mapping[str, Any] = {}
    _ties: Ties | None = None
    _step_record: StepRecord | None = None
    _found_head: tuple[ChunkedForward | None, ChunkedForward] | None = None  # what chunk_head had put there, and ours
    _label_watch: LabelWatch | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if LightningModule in cls.__mro__[: cls.__mro__.index(ChunkedLMMixin)]:
            raise TypeError(f"List ChunkedLMMixin before the LightningModule among the bases of {cls.__name__}.")

    def configure_chunked_loss(
        self,
        *,
        head: HeadLike | None = None,
        causal: bool | None = None,
        global_mean: bool | None = None,
        label_argument: str | None = None,
        attend_across_documents: bool | None = None,
        **loss_options: Unpack[LossKeywords],
    ) -> Self:
        """Change the settings that you name.

        Args:
            head: As for ``chunk_head``.
            causal: Whether labels are shifted, so that each position predicts the next token.
            global_mean: Weight all tokens equally across micro-batches and ranks.
            label_argument: For a plain model with its own loss, the parameter that receives its targets.
            attend_across_documents: Let the documents of a packed row see each other.
            loss_options: As in ``LossOptions``.

        Returns:
            The module.
        """
        check_option_names("configure_chunked_loss", loss_options)
        merged: dict[str, Any] = {**self._loss_options, **loss_options}
        LossOptions(**merged)
        self._loss_options, self._found_head = merged, None
        if head is not None:
            self._head = (head,)
            if self._step_record is not None:
                self._step_record.head = None
        self._label_argument = label_argument or self._label_argument
        self.causal = self.causal if causal is None else causal
        self.global_mean = self.global_mean if global_mean is None else global_mean
        if attend_across_documents is not None:
            self.attend_across_documents = attend_across_documents
        return self

    def chunked_loss(
        self,
        batch: Any,
        *,
        aux_loss: Tensor | None = None,
        teacher: nn.Module | None = None,
        **options: Unpack[_CallKeywords],
    ) -> Output:
        """The batch's cross-entropy, or its distillation loss, with no logits.

        Args:
            batch: As the class describes.
            aux_loss: Added to the loss. Under ``global_mean`` it is weighted by this batch's tokens too.
            teacher: A model to distil from. ``options`` may then hold ``divergence``, ``temperature``,
                ``jsd_weight``, ``hard_label_weight`` and ``banned``.
            options: Loss options for this call only.

        Returns:
            The model's output without its logits, with ``.loss``, and with ``.stats`` shaped like the labels.
        """
        given: dict[str, Any] = dict(options)
        distillation = {} if teacher is None else {name: given.pop(name) for name in _DISTILLATION if name in given}
        chosen = self._options("chunked_loss", given)
        request = Request("loss" if teacher is None else "distillation", chosen, **distillation)
        return self._answer(as_mapping(batch), ModelRequest(request), teacher, aux_loss)  # type: ignore[no-any-return]

    def token_loss(
        self,
        batch: Any,
        objective: Callable[..., Tensor],
        *per_token: Tensor,
        temperature: float = 1.0,
        with_entropy: bool = False,
        banned: Tensor | None = None,
        aux_loss: Tensor | None = None,
        **options: Unpack[LossKeywords],
    ) -> Output:
        """As ``chunked_loss``, for your own function of each label's log-probability.

        Args:
            batch: As the class describes.
            objective: ``objective(logprobs, *per_token)`` gives each token's loss, element by element.
            per_token: Tensors that line up with the labels, [..., T].
            temperature: Divides the final logits.
            with_entropy: Call ``objective(logprobs, entropy, *per_token)`` instead.
            banned: [V] bool. These vocabulary entries get probability 0.
            aux_loss: Added to the loss.
            options: Loss options for this call only.

        Returns:
            As ``chunked_loss`` does.
        """
        chosen = self._options("token_loss", options)
        request = Request(
            "token_loss",
            chosen,
            objective=objective,
            temperature=temperature,
            entropy=bool(with_entropy),
            banned=banned,
        )
        asked = ModelRequest(request, TokenData(per_token=per_token))
        return self._answer(as_mapping(batch), asked, None, aux_loss)  # type: ignore[no-any-return]

    def soft_cross_entropy(
        self,
        batch: Any,
        indices: Tensor,
        probabilities: Tensor,
        *,
        temperature: float = 1.0,
        banned: Tensor | None = None,
        aux_loss: Tensor | None = None,
        **options: Unpack[LossKeywords],
    ) -> Output:
        """As ``chunked_loss``, on sparse targets such as a teacher's ``top_logprobs``.

        Args:
            batch: As the class describes. Its labels say which positions count, and the statistics are about them.
            indices: [..., T, k], lined up with the labels.
            probabilities: [..., T, k]. They need not sum to 1.
            temperature: Divides the final logits.
            banned: [V] bool. These vocabulary entries get probability 0.
            aux_loss: Added to the loss.
            options: Loss options for this call only.

        Returns:
            As ``chunked_loss`` does.
        """
        request = Request(
            "soft_cross_entropy", self._options("soft_cross_entropy", options), temperature=temperature, banned=banned
        )
        asked = ModelRequest(request, TokenData(indices=indices, probabilities=probabilities))
        return self._answer(as_mapping(batch), asked, None, aux_loss)  # type: ignore[no-any-return]

    @overload
    def token_logprobs(
        self, batch: Any, *, temperature: float = ..., return_entropy: Literal[False] = ..., banned: Tensor | None = ...
    ) -> Tensor: ...
    @overload
    def token_logprobs(
        self, batch: Any, *, temperature: float = ..., return_entropy: Literal[True], banned: Tensor | None = ...
    ) -> tuple[Tensor, Tensor]: ...
    def token_logprobs(
        self, batch: Any, *, temperature: float = 1.0, return_entropy: bool = False, banned: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Each label's log-probability.

        Args:
            batch: As the class describes.
            temperature: Divides the final logits.
            return_entropy: Also return each position's entropy.
            banned: [V] bool. These vocabulary entries get probability 0.

        Returns:
            The log-probabilities, [..., T], or those and the entropies. Both are differentiable, and 0 where ignored.
        """
        request = Request(
            "logprobs",
            self._options("token_logprobs", {}),
            temperature=temperature,
            entropy=bool(return_entropy),
            banned=banned,
        )
        out = self._answer(as_mapping(batch), ModelRequest(request))
        return (out.logprobs, out.entropy) if return_entropy else out.logprobs

    def top_logprobs(
        self, batch: Any, k: int, *, temperature: float = 1.0, banned: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """What the model finds most likely in the place of each label.

        Args:
            batch: As the class describes.
            k: How many vocabulary entries to return for each position.
            temperature: Divides the final logits.
            banned: [V] bool. These vocabulary entries get probability 0.

        Returns:
            (log-probabilities, indices), each [..., T, k]. Where a label does not count, -inf and the ignore index.
        """
        request = Request(
            "top_logprobs", self._options("top_logprobs", {}), k=k, temperature=temperature, banned=banned
        )
        out = self._answer(as_mapping(batch), ModelRequest(request))
        return out.logprobs, out.indices

    def logit_chunks(self, batch: Any, chunk_size: int = 128) -> Iterator[Tensor]:
        """The batch's logits, a few positions at a time.

        Args:
            batch: As the class describes.
            chunk_size: Positions in a chunk.

        Returns:
            An iterator over the final logits, each [..., chunk_size, V].
        """
        check_integer("chunk_size", chunk_size, low=1)
        batch, options, apart = as_mapping(batch), self._options("logit_chunks", {}), not self.attend_across_documents
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "shift_labels")}
        model: Any = self._language_model()
        if model is None:
            head, hidden = (
                part_at(self, self._own_head().name),
                scoring.hidden_states_of(self, batch, options.ignore_index, apart),
            )
            return (apply_options(scoring.logits_of(head, part), options) for part in hidden.split(chunk_size, -2))
        chunked, (args, kwargs) = self._chunked_forward(model), scoring.model_arguments(model, batch, apart)
        if "decoder_input_ids" not in kwargs and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            kwargs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])
        with scoring.keeping_apart(model, chunked, inputs, (args, kwargs), options.ignore_index, apart) as kwargs:
            return api.chunks_of(model, chunked, args, kwargs, chunk_size, options)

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

    @LightningModule.trainer.setter  # type: ignore[attr-defined, untyped-decorator]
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

    def _callback_types(self) -> list[type[Callback]]:
        return list(MIXIN_CALLBACKS)

    def _options(self, receiver: str, given: Mapping[str, Any]) -> LossOptions:
        """Those of ``chunk_head``, overridden by the module's and then by the call's, with what the metrics need."""
        check_option_names(receiver, given)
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
        if any("hidden_states" in base.__dict__ for base in type(self).__mro__ if base is not ChunkedLMMixin):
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
