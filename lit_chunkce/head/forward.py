"""The ``forward`` that ``chunk_head`` puts on a model, and the way that a request takes to it through any wrappers."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._untraced import untraced, untraced_context, untraced_frame
from lit_chunkce.head.call import ModelCall, ModelRequest
from lit_chunkce.head.capture.heads import lazy_heads
from lit_chunkce.head.capture.routing import overriding
from lit_chunkce.head.conventions import Conventions, Handover, Repeat, Route
from lit_chunkce.head.errors import HeadNotUsed
from lit_chunkce.head.find import Paths, Ties, check_ties, is_surely_head, other_heads, output_width, part_at
from lit_chunkce.head.labels import BATCH_ONLY, LIKE_TARGETS, WIDE_UNSIGNED, LabelWatch
from lit_chunkce.head.output import ChunkedLoss, own_loss
from lit_chunkce.head.rewind import ModelState
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.request import Request

Forward = Callable[..., Any]
_OWNER = "chunked_owner"  # the keyword by which a shallow copy of a model says that it is the one being called
# Where ``routed_to`` sends a chunked model's next call, in this thread.
_ASKED: ContextVar[tuple[nn.Module, Forward] | None] = ContextVar("asked", default=None)


@dataclass
class HeadInfo:
    """What ``head_info`` returns.

    Attributes:
        name: The head's dotted name; the first one's if there are several.
        last_pass: "fast" or "recomputed", or None before the first call with labels.
        vocab_size: The head's number of logits a token, or None before that call.
    """

    name: str
    last_pass: str | None = None
    vocab_size: int | None = field(default=None, repr=False, compare=False)


class ChunkedForward:
    """An object rather than a closure, so that a copy or a pickle of the model points at itself.

    It holds settings, and what calls have shown about the model. What belongs to one call is in a ``ModelCall``.
    """

    def __init__(
        self, model: nn.Module, candidates: list[Paths], options: LossOptions, label_argument: str | None, causal: bool,
        previous: Forward | None = None,
    ) -> None:  # fmt: skip
        self.model, self.options, self.label_argument, self.causal = model, options, label_argument, causal
        self.paths, self.previous = candidates[0], previous
        self.info = HeadInfo(self.paths[0])
        self.ties: Ties = []
        self._start_afresh(candidates[1:])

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

    def _start_afresh(self, other_guesses: list[Paths]) -> None:
        self.other_guesses = other_guesses
        self.conventions, self.watch = Conventions(self.options.ignore_index), LabelWatch()
        self.active = True  # False after ``unchunk_head``, where another library's wrapper holds on to this forward
        self.warned: set[str] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "conventions" not in state:  # a pickle of release 0.1.0
            self._start_afresh([])

    @property
    def __wrapped__(self) -> Forward:
        """The model's own forward. ``inspect.signature`` follows this, and ``generate`` relies on the signature."""
        return self.previous or type(self.model).forward.__get__(self.model)

    def name_owner(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A pre-hook. ``copy.copy`` and ``DataParallel`` copy a model's attributes, and so share its forward."""
        return None if module is self.model else (args, kwargs | {_OWNER: module})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _OWNER in kwargs:
            twin = object.__new__(ChunkedForward)
            twin.__dict__.update(self.__dict__, model=kwargs.pop(_OWNER))
            return twin(*args, **kwargs)
        if not self.active:
            return self.__wrapped__(*args, **kwargs)
        name = self.label_argument or "labels"
        if name in self.positional[: len(args)] and len(args) <= len(self.positional):
            place = self.positional.index(name)
            args, kwargs = args[:place], dict(zip(self.positional[place:], args[place:], strict=False)) | kwargs
        if any(kwargs.get(key) is not None for key in (name, "labels", "shift_labels")):
            return self._with_labels(args, kwargs)
        for ours in ("labels", "shift_labels", "token_weights"):
            if ours not in self.positional and kwargs.get(ours, True) is None:
                del kwargs[ours]
        if (
            not torch.compiler.is_compiling()
            and self.model.training
            and torch.is_grad_enabled()
            and _ASKED.get() is None
        ):
            self._warn_once("logits", self._logits_warning())
        return self.__wrapped__(*args, **kwargs)

    @untraced_frame
    def _with_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        asked = _ASKED.get()
        if asked is not None and asked[0] is self.model:
            return asked[1](self.__wrapped__, args, kwargs)
        return self.score(None, self.__wrapped__, args, kwargs)

    @untraced_frame  # the model's own forward is still compiled
    def score(self, asked: ModelRequest | None, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``forward`` with lazy logits. A first call is repeated if it shows a wrong guess about the model."""
        refusal: ValueError | None = None
        guesses = [self.paths, *self.other_guesses]
        state = ModelState(self.model) if self.info.last_pass is None else None
        while True:
            call, own_args, own_kwargs = self._begin(asked, args, kwargs)
            try:
                with lazy_heads(self.model, guesses[0], call) as used:
                    output = forward(*own_args, **own_kwargs)
                return self._end(call, output, guesses[0], used, asked is None, args, kwargs)
            except Repeat:
                pass
            except ValueError as error:
                unused = isinstance(error, HeadNotUsed)
                refusal = refusal if unused and refusal is not None else error
                if len(guesses) == 1 or (is_surely_head(guesses[0]) and not unused):
                    raise refusal from refusal.__cause__
                del guesses[0]
            if state is not None:
                state.restore()

    @untraced
    def _begin(
        self, asked: ModelRequest | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[ModelCall, Any, Any]:
        check_ties(self.model, self.ties)
        args = tuple(map(_widened, args))
        kwargs = {name: _widened(value) for name, value in kwargs.items() if name not in self.unwanted}
        labels, shifted, weights = (kwargs.pop(name, None) for name in ("labels", "shift_labels", "token_weights"))
        route: Route = "argument" if self.label_argument else "labels" if self.takes_labels else "none"
        if self.label_argument not in (None, "labels") and (own := kwargs.pop(self.label_argument, None)) is not None:
            route, shifted = "verbatim", own
        given = labels if shifted is None else shifted
        if not isinstance(given, Tensor):
            raise TypeError(f"labels must be a tensor, got {type(given).__name__}.")
        asked = asked or ModelRequest(Request("loss", self.options))
        if weights is not None:
            asked = asked._replace(data=asked.data._replace(token_weights=weights))

        needs_shift, ignored = shifted is None and self.causal, asked.request.options.ignore_index
        handover = Handover(given, needs_shift, route, self.conventions, ignored, asked.force_shift)
        handover.reach_model |= any(value is given for value in (*args, *kwargs.values()))
        if route != "none":
            kwargs[self.label_argument or "labels"] = (
                handover.for_the_model() if self.label_argument else handover.handed
            )
        return ModelCall(type(self.model).__name__, asked, handover), args, kwargs

    @untraced
    def _end(
        self, call: ModelCall, output: Any, paths: Paths, used: list[str], direct: bool, args: Any, kwargs: Any
    ) -> Any:
        result = call.finish(output)
        if self.other_guesses:  # the guess is settled. A weight that was only a candidate need not be watched again.
            self.paths = tuple(
                path for path in paths if path in used or isinstance(part_at(self.model, path), nn.Module)
            )
            self.other_guesses = []
            if others := other_heads(self.model, self.paths, output_width(part_at(self.model, used[0])) or 0):
                self._warn_once(
                    "heads",
                    f"Only {used[0]!r} of {call.name} is chunked. If {others} make logits too, those are built whole. "
                    "Name all heads in a list with head=.",
                )
        self.info.name, self.info.last_pass = used[0], call.kind
        self.info.vocab_size = output_width(part_at(self.model, used[0]))

        handover = call.handover
        unused = self._own_targets() if handover.route == "none" and not call.losses else None
        if unused is not None and unused not in kwargs and unused not in self.positional[: len(args)]:
            self._warn_once(
                "targets",
                f"{call.name}.forward takes {unused!r}, and does not get it. So its own loss, with any term that it "
                f"adds such as a router's, is left out. Give label_argument={unused!r} to train on that loss.",
            )
        if handover.needs_shift and call.alignment is not None and not self.watch.settled:
            inputs = kwargs.get("input_ids", args[0] if args else None)
            self.watch.check_shift(inputs, kwargs["labels"], handover.ignore_index, call.alignment.shifted)
        if direct and call.losses and own_loss(output) is output:
            return ChunkedLoss.of(result.loss, result.stats, result.total_weight)
        return result

    def _own_targets(self) -> str | None:
        return (
            None if self.label_argument else next((name for name in self.positional[1:] if name in LIKE_TARGETS), None)
        )

    def _logits_warning(self) -> str:
        name = self._own_targets()
        advice = f"If {name!r} holds its labels, give label_argument={name!r}" if name else "Give it labels="
        return (
            f"{type(self.model).__name__} is chunked, but was called without labels in training. So its whole logits "
            f"are built, and no loss option applies. {advice}. transformers.Trainer withholds the labels if it has a "
            "label_smoothing_factor or a compute_loss_func; give label_smoothing to chunk_head instead."
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, stacklevel=1)


def installed_forward(module: nn.Module) -> ChunkedForward | None:
    """Also under the wrappers that accelerate puts around a forward. It may be inactive."""
    forward = module.__dict__.get("forward")
    if forward is not None:
        forward = inspect.unwrap(forward, stop=lambda found: isinstance(found, ChunkedForward))
    return forward if isinstance(forward, ChunkedForward) else None


@untraced_context
def routed_to(core: nn.Module, handler: Forward) -> Iterator[None]:
    """In this block, a call of ``core`` with labels goes to ``handler(own_forward, args, kwargs)``.

    The wrappers around ``core`` run as usual, and so do its hooks.
    """
    installed, own_forward = installed_forward(core), core.forward
    before = _ASKED.get()

    forward = functools.partial(_handled, core, own_forward, handler)
    try:
        _ASKED.set((core, handler))
        with contextlib.nullcontext() if installed and installed.active else overriding(core, forward=forward):
            yield
    finally:
        _ASKED.set(before)


@untraced_frame
def _handled(core: nn.Module, own_forward: Forward, handler: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with overriding(core, forward=own_forward):  # the model may call or inspect its own forward
        return handler(own_forward, args, kwargs)


def _widened(value: Any) -> Any:
    return value.long() if isinstance(value, Tensor) and value.dtype in WIDE_UNSIGNED else value
