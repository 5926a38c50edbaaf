"""The public functions on models."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lit_chunkce._validation import check_integer
from lit_chunkce.heads.errors import unsupported
from lit_chunkce.heads.find import base_model, head_at, head_paths, is_under_fsdp, unwrap
from lit_chunkce.heads.forward import REQUEST, ChunkedForward, HeadInfo, Request
from lit_chunkce.heads.output import placeholders_in
from lit_chunkce.heads.overrides import evaluating, forward_replaced
from lit_chunkce.heads.placeholder import Placeholder
from lit_chunkce.heads.stand_in import standing_in
from lit_chunkce.heads.steps import replay
from lit_chunkce.heads.task import OpenHead
from lit_chunkce.heads.ties import find_ties
from lit_chunkce.ops.options import LossOptions, check_option_names

Model = TypeVar("Model", bound=nn.Module)


def chunk_head(
    model: Model,
    head: str | nn.Module | None = None,
    *,
    label_argument: str | None = None,
    causal: bool = True,
    **loss_options: Any,
) -> Model:
    """From now on, ``model(input_ids, labels=labels)`` gives ``.loss`` and ``.stats`` and builds no logits.

    The model is changed in place, and keeps its parameters and state_dict keys. Calls without labels are untouched.

    Args:
        model: A Hugging Face model, or any module that returns logits or takes their ``F.cross_entropy``.
        head: The layer that makes the logits, or its dotted name. By default it is found.
        label_argument: For a plain model with its own loss, the parameter that receives the shifted labels.
        causal: False scores each label at its own position, whatever the model's code would do.
        loss_options: As in ``LossOptions``.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    check_option_names("chunk_head", loss_options)
    core = unwrap(model)
    forward = ChunkedForward(core, head_paths(core, head), LossOptions(**loss_options), label_argument, causal)
    forward.ties = find_ties(core)
    for part in core.modules():
        if part is not core and _installed_forward(part) is not None:
            unchunk_head(part)
    core.__dict__["forward"] = forward
    return model


def unchunk_head(model: Model) -> Model:
    """Undo ``chunk_head``."""
    for part in model.modules():
        if (forward := _installed_forward(part)) is not None:
            del part.__dict__["forward"]
            if forward.previous is not None:
                part.__dict__["forward"] = forward.previous
    return model


def head_info(model: nn.Module) -> HeadInfo:
    """Which layer is the head of a chunked model, and which pass its last call took."""
    info: HeadInfo | None = getattr(getattr(model, "chunked_step", None), "head", None)  # a module with the mixin
    return info or _require_chunked(model).info


def model_logprobs(
    model: nn.Module,
    *args: Any,
    temperature: float = 1.0,
    return_entropy: bool = False,
    banned: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """``token_logprobs`` for a chunked model, lined up with the labels. Other arguments go to the model."""
    _require_chunked(model, kwargs)
    out = model(*args, **kwargs, **{REQUEST: Request(temperature=temperature, entropy=return_entropy, banned=banned)})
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
) -> Any:
    """``distillation_loss`` for a chunked student and any teacher. Both models get the other arguments.

    Returns the student's output, with ``.loss`` and ``.stats``.
    """
    chunked = _require_chunked(student, kwargs)
    opened = open_teacher(teacher, chunked, args, kwargs)
    distillation = {
        "divergence": divergence, "temperature": temperature, "jsd_weight": jsd_weight,
        "hard_label_weight": hard_label_weight,
    }  # fmt: skip
    return student(*args, **kwargs, **{REQUEST: Request(teacher=opened, distillation=distillation, banned=banned)})


def open_teacher(teacher: nn.Module, student: ChunkedForward | None, args: Any, kwargs: dict[str, Any]) -> OpenHead:
    """Run a teacher up to its head, without dropout."""
    core, request = unwrap(teacher), Request(capture=True, capture_copies=is_under_fsdp(teacher))
    forward = find_chunked(teacher)
    if forward is None:
        same_kind = student is not None and type(student.model) is type(core)
        label_argument = student.label_argument if student is not None and same_kind else None
        forward = ChunkedForward(core, head_paths(core, None), LossOptions(), label_argument, causal=True)
    with torch.no_grad(), evaluating(teacher), forward_replaced(forward.model, forward):
        teacher(*args, **kwargs, **{REQUEST: request})
    assert request.captured is not None
    return request.captured


def logit_chunks(
    model: nn.Module, input_ids: Tensor, chunk_size: int = 128, *, head: str | nn.Module | None = None, **kwargs: Any
) -> Iterator[Tensor]:
    """Run the model up to its head once, and yield its final logits for ``chunk_size`` positions at a time."""
    return chunks_of(model, head, (input_ids,), kwargs, chunk_size)


def chunks_of(model: nn.Module, head: Any, args: Any, kwargs: dict[str, Any], chunk_size: int) -> Iterator[Tensor]:
    check_integer("chunk_size", chunk_size, low=1)
    chunked = find_chunked(model)
    core = unwrap(model) if chunked is None or head is not None else chunked.model
    paths = head_paths(core, head) if chunked is None or head is not None else chunked.paths
    caught: list[Placeholder] = []

    def on_loss(logits: Placeholder, *_: Any, **__: Any) -> Tensor:
        caught.append(logits)
        return torch.zeros((), device=logits.recording.device)

    if chunked is not None and chunked.label_argument is not None:  # without targets it may score one position only
        kwargs = {chunked.label_argument: args[0] if args else kwargs["input_ids"], **kwargs}
    with standing_in(core, paths, on_loss), forward_replaced(core, chunked.__wrapped__ if chunked else core.forward):
        found = placeholders_in(model(*args, **kwargs))
    if not found and not caught:
        raise unsupported(type(core).__name__, "it does not return its head's logits.")
    recording = (found or caught)[0].recording
    layer, hidden = head_at(core, paths[0]), recording.hidden.reshape(-1, recording.hidden.shape[-1])
    rows = (
        recording.rows if found else torch.arange(len(hidden), device=hidden.device).view(recording.hidden.shape[:-1])
    )
    options = chunked.options if chunked else LossOptions()

    def logits_at(positions: Tensor) -> Tensor:
        with recording.autocast():
            return apply_options(replay(recording.steps, layer(hidden[positions])), options)

    return (logits_at(positions) for positions in rows.split(chunk_size, -1))


def apply_options(logits: Tensor, options: LossOptions) -> Tensor:
    """The logits as the loss sees them."""
    logits = logits[..., : options.vocab_size]
    if options.logit_scale != 1:
        logits = logits * options.logit_scale
    return options.softcap * torch.tanh(logits / options.softcap) if options.softcap else logits


def _installed_forward(module: nn.Module) -> ChunkedForward | None:
    forward = module.__dict__.get("forward")
    return forward if isinstance(forward, ChunkedForward) else None


def find_chunked(model: nn.Module) -> ChunkedForward | None:
    """The chunked forward of the model, or of the one that PEFT wraps."""
    return _installed_forward(unwrap(model)) or _installed_forward(base_model(model))


def _require_chunked(model: nn.Module, kwargs: dict[str, Any] | None = None) -> ChunkedForward:
    forward = find_chunked(model)
    if forward is None:
        raise ValueError(f"{type(unwrap(model)).__name__} is not chunked. Call chunk_head(model) first.")
    names = ("labels", "shift_labels", forward.label_argument)
    if kwargs is not None and all(kwargs.get(name) is None for name in names if name):
        raise ValueError("Give labels= or shift_labels=: they say which tokens to score.")
    return forward
