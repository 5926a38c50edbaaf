"""``chunked_loss`` and its kin, for a LightningModule that keeps its own steps. Each makes one ``ModelTask``."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_chunkce._validation import check_integer
from lit_chunkce.head.api import chunks_of
from lit_chunkce.head.call import ModelTask
from lit_chunkce.head.capture.expression import apply_options
from lit_chunkce.head.find import HeadLike, part_at
from lit_chunkce.head.labels import TokenData
from lit_chunkce.head.output import ChunkedOutput, ChunkedTuple
from lit_chunkce.lightning.guest import TrainerGuest
from lit_chunkce.lightning.requests import RequestPath
from lit_chunkce.ops.options import LossKeywords, LossOptions, check_option_names
from lit_chunkce.ops.request import Request
from lit_chunkce.scoring.calls import Packing, call_for
from lit_chunkce.scoring.hidden_states import hidden_states_of, logits_of
from lit_chunkce.scoring.model import isolating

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


class ChunkedLMMixin(RequestPath, TrainerGuest):
    """Gives a LightningModule ``chunked_loss`` and its kin. List it first: ``class Mine(ChunkedLMMixin, Existing)``.

    The logits are those of ``hidden_states`` and ``lm_head`` if you define that method, or else of ``self.model``,
    or else of the module's own ``forward``.

    A batch is a mapping with ``input_ids`` [..., T] and, if you like, ``labels``, ``shift_labels``, ``loss_mask`` and
    ``token_weights`` of that shape; or an (inputs, targets) pair; or just the inputs. Results line up with the labels.
    """

    global_mean = False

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
        document_isolation: str | None = None,
        exact_resume: bool | None = None,
        share_prefixes: bool | None = None,
        **loss_options: Unpack[LossKeywords],
    ) -> Self:
        """Change the settings that you name.

        Args:
            head: As for ``chunk_head``.
            causal: Whether labels are shifted, so that each position predicts the next token.
            global_mean: Weight all tokens equally across micro-batches and ranks.
            label_argument: For a plain model with its own loss, the parameter that receives its targets.
            attend_across_documents: Let the documents of a packed row see each other.
            document_isolation: How packed documents are kept apart. "auto" finds a way that is right for the model,
                "model" says that it does so itself, and "split" gives each document a row of its own.
            exact_resume: Stop on a signal and resume exactly. False leaves both to Lightning.
            share_prefixes: Rows that start alike compute their common start once.
            loss_options: As in ``LossOptions``.

        Returns:
            The module.
        """
        check_option_names("configure_chunked_loss", loss_options)
        merged: dict[str, Any] = {**self._loss_options, **loss_options}
        LossOptions(**merged)
        across = self.attend_across_documents if attend_across_documents is None else attend_across_documents
        shares = self.share_prefixes if share_prefixes is None else share_prefixes
        packing = Packing(self.document_isolation if document_isolation is None else document_isolation, across, shares)
        self.document_isolation, self.attend_across_documents = packing.isolation, packing.attend_across
        self.share_prefixes, self._loss_options, self._found_head = shares, merged, None
        if head is not None:
            self._head = (head,)
            if self._step_record is not None:
                self._step_record.head = None
        self._label_argument = label_argument or self._label_argument
        self.causal = self.causal if causal is None else causal
        self.global_mean = self.global_mean if global_mean is None else global_mean
        self.exact_resume = self.exact_resume if exact_resume is None else exact_resume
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
        return self._score(batch, ModelTask(request), teacher, aux_loss)  # type: ignore[no-any-return]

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
        task = ModelTask(request, TokenData(per_token=per_token))
        return self._score(batch, task, None, aux_loss)  # type: ignore[no-any-return]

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
            batch: As the class describes. A position counts if it has a label and a target.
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
        task = ModelTask(request, TokenData(indices=indices, probabilities=probabilities))
        return self._score(batch, task, None, aux_loss)  # type: ignore[no-any-return]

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
        out = self._score(batch, ModelTask(request))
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
        out = self._score(batch, ModelTask(request))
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
        options = self._options("logit_chunks", {})
        model: Any = self._language_model()
        chunked = None if model is None else self._chunked_forward(model)
        read = self._read(batch, model, chunked, options)
        if chunked is None:
            head, (hidden, _) = part_at(self, self._own_head().name), hidden_states_of(self, read, self._packing)
            return (apply_options(logits_of(head, part), options) for part in hidden.split(chunk_size, -2))
        call = call_for(model, read)
        if "decoder_input_ids" not in call.kwargs and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            call.kwargs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=read.labels)
        with isolating(model, chunked, call, self._packing) as kwargs:
            return chunks_of(model, chunked, call.args, kwargs, chunk_size, options)

    @property
    def takes_global_mean(self) -> bool:
        """Whether each step's loss is weighted by its tokens."""
        return self.global_mean and self._loss_options.get("reduction", "mean") == "mean"
