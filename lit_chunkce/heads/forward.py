"""The ``forward`` that ``chunk_head`` puts on a model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from lit_chunkce.heads.eager import eager, eager_frame
from lit_chunkce.heads.find import head_at, output_width
from lit_chunkce.heads.labels import BATCH_ONLY, shift_left
from lit_chunkce.heads.output import ChunkedOutput, build_output
from lit_chunkce.heads.session import OtherIgnoreIndex, Session
from lit_chunkce.heads.stand_in import standing_in
from lit_chunkce.heads.task import OpenHead, Task
from lit_chunkce.heads.ties import Ties, check_ties
from lit_chunkce.ops.options import LossOptions

REQUEST = "chunked_request"


class Request:
    """Asks one call for more than the loss. It is opaque, so that Fabric and FSDP cast nothing inside it."""

    def __init__(self, *, force_shift: bool = False, **task_fields: Any) -> None:
        self.force_shift, self.task_fields = force_shift, task_fields
        self.captured: OpenHead | None = None


@dataclass
class HeadInfo:
    """The head's dotted ``name``, and the ``last_pass`` over it: "fast", "recomputed", or None before the first."""

    name: str
    last_pass: str | None = None
    vocab_size: int | None = field(default=None, repr=False, compare=False)


class ChunkedForward:
    """An object rather than a closure, so that a copy or a pickle of the model points at itself."""

    def __init__(
        self, model: nn.Module, paths: tuple[str, ...], options: LossOptions, label_argument: str | None, causal: bool
    ) -> None:
        self.model, self.paths, self.options = model, paths, options
        self.label_argument, self.causal = label_argument, causal
        previous = model.__dict__.get("forward")
        self.previous: Callable[..., Any] | None = previous.previous if isinstance(previous, type(self)) else previous
        self.info = HeadInfo(paths[0])
        self.ties: Ties = []
        self.own_ignore_index = options.ignore_index

        parameters = inspect.signature(self.__wrapped__).parameters
        if label_argument is not None and label_argument not in parameters:
            raise ValueError(
                f"label_argument={label_argument!r} is not among the parameters of {type(model).__name__}.forward: "
                f"{list(parameters)}."
            )
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self.takes_labels = "labels" in parameters or (takes_any and hasattr(model, "get_output_embeddings"))
        self.unwanted = [name for name in BATCH_ONLY if not (takes_any or name in parameters)]
        self.positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own forward. ``inspect.signature`` follows this, and ``generate`` relies on the signature."""
        return self.previous or type(self.model).forward.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self.label_argument or "labels"
        if name in self.positional[: len(args)] and len(args) <= len(self.positional):
            place = self.positional.index(name)
            args, kwargs = args[:place], dict(zip(self.positional[place:], args[place:], strict=False)) | kwargs
        if any(kwargs.get(key) is not None for key in (name, "labels", "shift_labels")):
            return self._with_labels(args, kwargs)
        for ours in ("labels", "shift_labels", "token_weights"):
            if ours not in self.positional and kwargs.get(ours, True) is None:
                del kwargs[ours]
        return self.__wrapped__(*args, **kwargs)

    @eager_frame  # the model's own forward is still compiled
    def _with_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        request: Request = kwargs.pop(REQUEST, None) or Request()
        task = replace(Task(self.options, kwargs.pop("token_weights", None)), **request.task_fields)
        session = self._start(task, request, kwargs)
        try:
            output = self._run(session, args, kwargs)
        except OtherIgnoreIndex as other:
            self.own_ignore_index = other.args[0]
            output = self._run(session, args, kwargs)
        loss = session.finish(output)
        return result_of(session, request, self.info, output, loss)

    @eager
    def _start(self, task: Task, request: Request, kwargs: dict[str, Any]) -> Session:
        check_ties(self.model, self.ties)
        for name in self.unwanted:  # so that model(**batch) works
            kwargs.pop(name, None)
        labels, shifted = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        if self.label_argument not in (None, "labels") and (own := kwargs.pop(self.label_argument, None)) is not None:
            shifted = own
        needs_shift = shifted is None and self.causal
        source = "causal" if request.force_shift and needs_shift else "model"
        if self.label_argument is None and not (self.takes_labels and needs_shift):
            source = "caller"
        given = labels if shifted is None else shifted
        if not isinstance(given, Tensor):
            raise TypeError(f"labels must be a tensor, got {type(given).__name__}.")
        name = type(self.model).__name__
        return Session(name, head_at(self.model, self.paths[0]), task, given, needs_shift, source)

    @eager_frame
    def _run(self, session: Session, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        labels, ignore_index = session.labels, session.task.options.ignore_index
        if self.label_argument is not None:
            targets = shift_left(labels, ignore_index) if session.needs_shift else labels
            kwargs = kwargs | {self.label_argument: targets.masked_fill(targets == ignore_index, self.own_ignore_index)}
            session.expected_ignore_index = self.own_ignore_index
        elif self.takes_labels:
            kwargs = kwargs | {"labels": labels}
        with standing_in(self.model, self.paths, session.cross_entropy):
            return self.__wrapped__(*args, **kwargs)


@eager
def result_of(session: Session, request: Request, info: HeadInfo, output: Any, loss: Tensor | None) -> Any:
    assert session.run is not None
    info.last_pass, result = session.run.kind, session.run.result
    info.vocab_size = output_width(session.head)
    if result is None:
        request.captured = session.run.captured
        return None
    assert result.stats is not None
    stats, alignment = result.stats, session.alignment
    if alignment is not None:
        stats = alignment.stats_to_labels(stats, session.task.options.ignore_index)
    if loss is not None and session.task.temperature is None:
        return build_output(output, loss, stats, result.total_weight)
    entropy = {} if result.entropy is None else {"entropy": session.to_labels(result.entropy)}
    return ChunkedOutput(logprobs=session.to_labels(result.value), stats=stats, **entropy)
