"""The ``forward`` that ``chunk_head`` puts on a model, and the way that a request takes to it through any wrappers."""

import contextlib
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce._compat.capture import has_values
from lit_chunkce._untraced import untraced, untraced_context, untraced_frame
from lit_chunkce.batch import METRIC_KEYS, SHIFTED_TWICE, WIDE_UNSIGNED, is_like_targets
from lit_chunkce.head.call import ModelCall, ModelTask
from lit_chunkce.head.capture.heads import lazy_heads
from lit_chunkce.head.conventions import CallLabels, Conventions, Repeat, Route
from lit_chunkce.head.errors import HeadNotUsed, unsupported
from lit_chunkce.head.find import Paths, Ties, check_ties, is_surely_head, other_heads, output_width, part_at
from lit_chunkce.head.output import NO_LOSS, ChunkedLoss, own_loss
from lit_chunkce.model.override import overriding
from lit_chunkce.model.patch import Patch, patches_on
from lit_chunkce.model.snapshot import Snapshot
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.request import Request

Forward = Callable[..., Any]
_OWNER = "chunked_owner"  # the keyword by which a shallow copy of a model says that it is the one being called
_LOSS_CALL = re.compile(r"cross_entropy|nll_loss|CrossEntropy|criterion|loss_f")
_NO_TARGETS = re.compile(r"mask|pos|cache|past|embed|state|mem|seq|doc|type|^(use|return|output)_")
# Where ``routed_to`` sends a chunked model's next call, in this thread.
_ROUTE: ContextVar[tuple[nn.Module, Forward] | None] = ContextVar("route", default=None)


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


class ChunkedForward(Patch):
    """Holds settings, and what calls have shown about the model. What belongs to one call is in a ``ModelCall``."""

    _learned = ("info", "conventions", "warned")

    def __init__(
        self, model: nn.Module, candidates: list[Paths], options: LossOptions, label_argument: str | None, causal: bool
    ) -> None:
        super().__init__(model)
        if (installed := installed_forward(model)) is not None:
            self.previous = installed.previous
        self.options, self.label_argument, self.causal = options, label_argument, causal
        self.paths, self.other_guesses = candidates[0], candidates[1:]
        self.info, self.conventions = HeadInfo(self.paths[0]), Conventions(options.ignore_index)
        self.ties: Ties = []
        self.warned: set[str] = set()

        parameters = inspect.signature(self.__wrapped__).parameters
        if label_argument is not None and label_argument not in parameters:
            raise ValueError(
                f"label_argument={label_argument!r} is not among the parameters of {type(model).__name__}.forward: "
                f"{list(parameters)}."
            )
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self.takes_labels = "labels" in parameters or (takes_any and hasattr(model, "get_output_embeddings"))
        self.unwanted = [name for name in METRIC_KEYS if not (takes_any or name in parameters)]
        self.positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.own_targets = [] if label_argument or self.takes_labels else _possible_targets(self.__wrapped__)

    def _construct(self, state: dict[str, Any]) -> None:
        candidates, settings = [state["paths"], *state["other_guesses"]], ("options", "label_argument", "causal")
        ChunkedForward.__init__(self, state["module"], candidates, *(state[name] for name in settings))

    def name_owner(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A pre-hook. ``copy.copy`` and ``DataParallel`` copy a model's attributes, and so share its forward."""
        return None if module is self.module else (args, kwargs | {_OWNER: module})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _OWNER in kwargs:
            twin = object.__new__(type(self))
            twin.__dict__.update(self.__dict__, module=kwargs.pop(_OWNER))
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
            and self.module.training
            and torch.is_grad_enabled()
            and _ROUTE.get() is None
        ):
            self._warn_once("logits", self._logits_warning())
        return self.__wrapped__(*args, **kwargs)

    @untraced_frame
    def _with_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        route = _ROUTE.get()
        if route is not None and route[0] is self.module:
            return route[1](self.__wrapped__, args, kwargs)
        return self.call_directly(args, kwargs)

    def call_directly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The user's own call with labels. The forward that ``chunk_head`` installs reads it as a batch first."""
        return self.score(ModelTask(Request("loss", self.options), is_direct=True), self.__wrapped__, args, kwargs)

    @untraced_frame  # the model's own forward is still compiled
    def score(self, task: ModelTask, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``forward`` with lazy logits. A first call is repeated if it shows a wrong guess about the model."""
        refusal: ValueError | None = None
        guesses = [self.paths, *self.other_guesses]
        state = Snapshot(self.module) if self.info.last_pass is None else None
        while True:
            call, own_args, own_kwargs = self._begin(task, args, kwargs)
            try:
                with lazy_heads(self.module, guesses[0], call) as used:
                    output = forward(*own_args, **own_kwargs)
                if used and not call.losses and task.request.mode not in NO_LOSS:
                    self._check_own_targets(args, kwargs)
                return self._end(call, output, guesses[0], used)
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
    def _begin(self, task: ModelTask, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ModelCall, Any, Any]:
        check_ties(self.module, self.ties)
        args = tuple(map(_widened, args))
        kwargs = {name: _widened(value) for name, value in kwargs.items() if name not in self.unwanted}
        labels, shifted, weights = (kwargs.pop(name, None) for name in ("labels", "shift_labels", "token_weights"))
        route: Route = "argument" if self.label_argument else "labels" if self.takes_labels else "none"
        if self.label_argument not in (None, "labels") and (own := kwargs.pop(self.label_argument, None)) is not None:
            route, shifted = "verbatim", own
        given = labels if shifted is None else shifted
        if not isinstance(given, Tensor):
            raise TypeError(f"labels must be a tensor, got {type(given).__name__}.")
        if weights is not None:
            task = task._replace(data=task.data._replace(token_weights=weights))

        needs_shift, ignored = shifted is None and self.causal, task.request.options.ignore_index
        call_labels = CallLabels(given, needs_shift, route, self.conventions, ignored, task.force_shift)
        call_labels.reach_model |= any(value is given for value in (*args, *kwargs.values()))
        if route != "none":
            kwargs[self.label_argument or "labels"] = (
                call_labels.for_the_model() if self.label_argument else call_labels.handed
            )
        return ModelCall(type(self.module).__name__, task, call_labels), args, kwargs

    @untraced
    def _end(self, call: ModelCall, output: Any, paths: Paths, used: list[str]) -> Any:
        result = call.finish(output)
        if self.other_guesses:  # the guess is settled. A weight that was only a candidate need not be watched again.
            self.paths = tuple(
                path for path in paths if path in used or isinstance(part_at(self.module, path), nn.Module)
            )
            self.other_guesses = []
            if others := other_heads(self.module, self.paths, output_width(part_at(self.module, used[0])) or 0):
                self._warn_once(
                    "heads",
                    f"Only {used[0]!r} of {call.name} is chunked. If {others} make logits too, those are built whole. "
                    "Name all heads in a list with head=.",
                )
        self.info.name, self.info.last_pass = used[0], call.kind
        self.info.vocab_size = output_width(part_at(self.module, used[0]))

        self._check_shift(call)
        if call.task.is_direct and call.losses and own_loss(output) is output:
            return ChunkedLoss.of(result.loss, result.stats, result.total_weight)
        return result

    def _check_shift(self, call: ModelCall) -> None:
        """Only the model's loss shows whether it shifts. Reading that may wait for the device, so it is rarely done."""
        if call.alignment is None or not call.call_labels.needs_shift:
            return
        if call.task.looks_shifted and call.alignment.shifted:
            raise ValueError(SHIFTED_TWICE)
        if call.task.must_shift and not self.conventions.shift_checked and has_values(call.call_labels.given):
            if not call.alignment.shifted and call.alignment.prefix == 0:
                raise ValueError(
                    f"The labels are the inputs, and {call.name} does not shift them, so it would learn to copy. Give "
                    "label_argument='labels' to have them shifted, or causal=False if it hides its inputs itself."
                )
            self.conventions.shift_checked = True

    def _check_own_targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a forward that took no loss."""
        if self.own_targets and not {*kwargs, *self.positional[: len(args)]} & set(self.own_targets):
            name = self.own_targets[0]
            raise unsupported(
                type(self.module).__name__,
                f"its forward takes {name!r}, and would not get it. So its own loss, with any term that it adds such "
                f"as a router's, would be left out. Give label_argument={name!r} to train on that loss, or pass "
                f"{name}=None to do without it.",
            )

    def _logits_warning(self) -> str:
        name = next(iter(self.own_targets), None)
        advice = f"If {name!r} holds its labels, give label_argument={name!r}" if name else "Give it labels="
        return (
            f"{type(self.module).__name__} is chunked, but was called without labels in training. So its whole logits "
            f"are built, and no loss option applies. {advice}. transformers.Trainer withholds the labels if it has a "
            "label_smoothing_factor or a compute_loss_func; give label_smoothing to chunk_head instead."
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, stacklevel=1)


def installed_forward(module: nn.Module) -> ChunkedForward | None:
    return next(iter(patches_on(module, ChunkedForward)), None)


def is_routed(core: nn.Module) -> bool:
    """Whether this thread is inside ``routed_to`` for this model."""
    route = _ROUTE.get()
    return route is not None and route[0] is core


@untraced_context
def routed_to(core: nn.Module, handler: Forward) -> Iterator[None]:
    """In this block, a call of ``core`` with labels goes to ``handler(own_forward, args, kwargs)``.

    The wrappers around ``core`` run as usual, and so do its hooks.
    """
    installed, own_forward = installed_forward(core), core.forward
    before = _ROUTE.get()

    forward = functools.partial(_handled, core, own_forward, handler)
    try:
        _ROUTE.set((core, handler))
        with contextlib.nullcontext() if installed else overriding(core, forward=forward):
            yield
    finally:
        _ROUTE.set(before)


@untraced_frame
def _handled(core: nn.Module, own_forward: Forward, handler: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with overriding(core, forward=own_forward):  # the model may call or inspect its own forward
        return handler(own_forward, args, kwargs)


def _possible_targets(forward: Forward) -> list[str]:
    """The optional parameters that may turn on a loss of the model's own: by their names, or else by its code."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    optional = [parameter.name for parameter in parameters if parameter.default is None]
    code = getattr(inspect.unwrap(forward), "__code__", None)
    takes_loss = code is not None and any(_LOSS_CALL.search(name) for name in code.co_names)
    others = [name for name in optional if takes_loss and not _NO_TARGETS.search(name)]
    return [name for name in optional if is_like_targets(name)] or others


def _widened(value: Any) -> Any:
    return value.long() if isinstance(value, Tensor) and value.dtype in WIDE_UNSIGNED else value
