"""The public functions that ask a chunked model for something other than its cross-entropy.

Each mirrors a function on hidden states. Its results line up with the labels as they were given.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, Literal, overload

from torch import Tensor, nn

from lit_chunkce.batch import LOSS_MASKS
from lit_chunkce.head.api import require_chunked
from lit_chunkce.head.call import ModelTask
from lit_chunkce.head.labels import TokenData
from lit_chunkce.head.output import ChunkedOutput, ChunkedTuple
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.request import Request
from lit_chunkce.scoring.api import packing_of
from lit_chunkce.scoring.calls import read_call, without_reader_keys
from lit_chunkce.scoring.model import capture_teacher, score_model


@overload
def model_logprobs(
    model: nn.Module,
    *args: Any,
    temperature: float = ...,
    return_entropy: Literal[False] = ...,
    banned: Tensor | None = ...,
    **kwargs: Any,
) -> Tensor: ...
@overload
def model_logprobs(
    model: nn.Module,
    *args: Any,
    temperature: float = ...,
    return_entropy: Literal[True],
    banned: Tensor | None = ...,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]: ...
def model_logprobs(
    model: nn.Module,
    *args: Any,
    temperature: float = 1.0,
    return_entropy: bool = False,
    banned: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """``token_logprobs`` for a chunked model.

    Args:
        model: A model after ``chunk_head``, with any wrappers.
        args: Go to the model.
        temperature: Divides the final logits.
        return_entropy: Also return each position's entropy.
        banned: [V] bool. These vocabulary entries get probability 0.
        kwargs: Go to the model. They must hold ``labels`` or ``shift_labels``, [..., T].

    Returns:
        Each label's log-probability, [..., T], or that and the entropies. Both are differentiable, and 0 where ignored.

    Example:
        >>> tokens = torch.randint(100, (2, 16))
        >>> model_logprobs(chunk_head(GPT(100)), tokens, labels=tokens).shape
        torch.Size([2, 16])
    """
    chunked = require_chunked(model)
    request = Request("logprobs", chunked.options, temperature=temperature, banned=banned, entropy=bool(return_entropy))
    out = _score(model, ModelTask(request), args, kwargs)
    return (out.logprobs, out.entropy) if return_entropy else out.logprobs


def model_distillation(
    student: nn.Module,
    teacher: nn.Module,
    *args: Any,
    divergence: str = "forward_kl",
    temperature: float = 1.0,
    jsd_weight: float = 0.5,
    hard_label_weight: float = 0.0,
    banned: Tensor | None = None,
    **kwargs: Any,
) -> ChunkedOutput | ChunkedTuple:
    """``distillation_loss`` for a chunked student and any teacher, which runs without dropout.

    Args:
        student: A model after ``chunk_head``, with any wrappers.
        teacher: Any model that ``chunk_head`` takes, with the same vocabulary.
        args: Go to both models.
        divergence: "forward_kl", "reverse_kl", "jsd" or "cross_entropy".
        temperature: Divides both models' final logits.
        jsd_weight: The teacher's share of the mixture, for "jsd".
        hard_label_weight: The share of the labels' cross-entropy in the loss.
        banned: [V] bool. These vocabulary entries get probability 0.
        kwargs: Go to both models. They must hold ``labels`` or ``shift_labels``, [..., T].

    Returns:
        The student's output, with ``.loss`` and ``.stats``.
    """
    chunked = require_chunked(student)
    request = Request(
        "distillation", chunked.options, temperature=temperature, banned=banned, divergence=divergence,
        jsd_weight=jsd_weight, hard_label_weight=hard_label_weight,
    )  # fmt: skip
    return _score(student, ModelTask(request), args, kwargs, teacher)  # type: ignore[no-any-return]


def model_token_loss(
    model: nn.Module,
    objective: Callable[..., Tensor],
    *args: Any,
    per_token: Sequence[Tensor] = (),
    temperature: float = 1.0,
    with_entropy: bool = False,
    banned: Tensor | None = None,
    **kwargs: Any,
) -> ChunkedOutput | ChunkedTuple:
    """``token_loss`` for a chunked model: your own function of each label's log-probability.

    Args:
        model: A model after ``chunk_head``, with any wrappers.
        objective: ``objective(logprobs, *per_token)`` gives each token's loss, element by element.
        args: Go to the model.
        per_token: Tensors that line up with the labels, [..., T].
        temperature: Divides the final logits.
        with_entropy: Call ``objective(logprobs, entropy, *per_token)`` instead.
        banned: [V] bool. These vocabulary entries get probability 0.
        kwargs: Go to the model. They must hold ``labels`` or ``shift_labels``, [..., T].

    Returns:
        The model's output, with ``.loss`` and ``.stats``.
    """
    chunked = require_chunked(model)
    _refuse_loss_options("model_token_loss", kwargs)
    if isinstance(per_token, Tensor):
        raise TypeError("per_token must be a list of tensors, as in per_token=[advantages].")
    request = Request(
        "token_loss",
        chunked.options,
        objective=objective,
        temperature=temperature,
        entropy=bool(with_entropy),
        banned=banned,
    )
    task = ModelTask(request, TokenData(per_token=tuple(per_token)))
    return _score(model, task, args, kwargs)  # type: ignore[no-any-return]


def model_top_logprobs(
    model: nn.Module, k: int, *args: Any, temperature: float = 1.0, banned: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """``top_logprobs`` for a chunked model: what it finds most likely in the place of each label.

    Args:
        model: A model after ``chunk_head``, with any wrappers.
        k: How many vocabulary entries to return for each position.
        args: Go to the model.
        temperature: Divides the final logits.
        banned: [V] bool. These vocabulary entries get probability 0.
        kwargs: Go to the model. They must hold ``labels`` or ``shift_labels``, [..., T], which say where to look.

    Returns:
        (log-probabilities, indices), each [..., T, k], the most likely first. Where a label does not count they are
        -inf and the ignore index.
    """
    chunked = require_chunked(model)
    request = Request("top_logprobs", chunked.options, k=k, temperature=temperature, banned=banned)
    out = _score(model, ModelTask(request), args, kwargs)
    return out.logprobs, out.indices


def model_soft_cross_entropy(
    model: nn.Module,
    indices: Tensor,
    probabilities: Tensor,
    *args: Any,
    temperature: float = 1.0,
    banned: Tensor | None = None,
    **kwargs: Any,
) -> ChunkedOutput | ChunkedTuple:
    """``soft_cross_entropy`` for a chunked model, on targets such as those of ``model_top_logprobs``.

    Args:
        model: A model after ``chunk_head``, with any wrappers.
        indices: [..., T, k], lined up with the labels.
        probabilities: [..., T, k]. They need not sum to 1.
        args: Go to the model.
        temperature: Divides the final logits.
        banned: [V] bool. These vocabulary entries get probability 0.
        kwargs: Go to the model. They must hold ``labels`` or ``shift_labels``, [..., T], which the statistics are
            about. A position counts if it has a label and a target.

    Returns:
        The model's output, with ``.loss`` and ``.stats``.
    """
    chunked = require_chunked(model)
    _refuse_loss_options("model_soft_cross_entropy", kwargs)
    request = Request("soft_cross_entropy", chunked.options, temperature=temperature, banned=banned)
    task = ModelTask(request, TokenData(indices=indices, probabilities=probabilities))
    return _score(model, task, args, kwargs)  # type: ignore[no-any-return]


def _score(
    model: nn.Module, task: ModelTask, args: Any, kwargs: dict[str, Any], teacher: nn.Module | None = None
) -> Any:
    chunked = require_chunked(model)
    if all(
        kwargs.get(name) is None for name in ("labels", "shift_labels", chunked.label_argument, *LOSS_MASKS) if name
    ):
        raise ValueError("Give labels= or shift_labels=: they say which tokens to score.")
    packing = packing_of(chunked)
    call = read_call(model, chunked, args, kwargs, packing)
    if teacher is not None:
        taught = call._replace(kwargs=without_reader_keys(teacher, call.batch, {**kwargs, **call.kwargs}))
        task = task._replace(teacher=capture_teacher(teacher, chunked, taught, packing))
    return score_model(model, chunked, call, task, packing)


def _refuse_loss_options(receiver: str, kwargs: dict[str, Any]) -> None:
    """A model that takes any keyword would swallow them."""
    if given := [field.name for field in fields(LossOptions) if field.name in kwargs]:
        raise TypeError(f"{receiver} passes its keywords to the model. Give {given[0]} to chunk_head instead.")
