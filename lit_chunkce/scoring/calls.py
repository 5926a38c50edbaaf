"""Between a batch and the arguments of a model's forward."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_chunkce._compat.transformers_attention import attention_implementation
from lit_chunkce._untraced import untraced
from lit_chunkce._validation import check_choice
from lit_chunkce.batch import LABEL_KEYS, LOSS_MASKS, METRIC_KEYS, Batch, read_batch
from lit_chunkce.documents import DOCUMENT_KEYS
from lit_chunkce.head.forward import ChunkedForward
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.model.wrappers import base_model
from lit_chunkce.sequence.ranks import Ranks

_FOR_THE_READER = (*METRIC_KEYS, *LOSS_MASKS, *DOCUMENT_KEYS, "attention_mask")


@dataclass(frozen=True)
class Packing:
    """What the user has said about packed rows."""

    isolation: str = "auto"
    attend_across: bool = False
    share_prefixes: bool = False
    ranks: Ranks | None = None  # those that split each row. Rows then share no prefixes.

    def __post_init__(self) -> None:
        if not isinstance(self.share_prefixes, bool):
            raise TypeError(f"share_prefixes must be True or False, got {self.share_prefixes!r}.")
        check_choice("document_isolation", self.isolation, ("auto", "model", "split"))
        if self.attend_across and self.isolation == "split":
            raise ValueError("document_isolation='split' keeps documents apart, and attend_across_documents does not.")

    @property
    def way(self) -> Any:
        """The ``isolation`` that packing takes."""
        return "none" if self.attend_across else self.isolation


class Call(NamedTuple):
    """A batch, and the arguments that a model gets for it besides its labels."""

    batch: Batch
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Signature(NamedTuple):
    positional: list[str]
    names: frozenset[str]
    takes_any: bool


def signature_of(model: nn.Module) -> Signature:
    return _signature(type(base_model(model)).forward)


@functools.lru_cache(maxsize=64)
def _signature(forward: Callable[..., Any]) -> Signature:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return Signature(
        [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD],
        frozenset(p.name for p in parameters),
        any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


@untraced
def call_for(model: nn.Module, batch: Batch) -> Call:
    """The call with those of the batch's fields that the model's forward can take."""
    positional, names, takes_any = signature_of(model)
    kwargs = {
        name: value
        for name, value in batch.fields.items()
        if name not in (*LABEL_KEYS, batch.label_key)
        and (name in names or (takes_any and name not in METRIC_KEYS and isinstance(value, (Tensor, int))))
    }
    if "use_cache" in names or (takes_any and hasattr(getattr(base_model(model), "config", None), "use_cache")):
        kwargs.setdefault("use_cache", False)  # with a cache, transformers lets attention cross packed documents
    if "input_ids" in names or "input_ids" not in batch.fields:
        return Call(batch, (), kwargs)
    for name in ("input_ids", *positional[:1]):  # a data set's own "idx" is not the forward's
        kwargs.pop(name, None)
    return Call(batch, (batch.fields["input_ids"],), kwargs)


@untraced
def read_call(
    model: nn.Module,
    chunked: ChunkedForward | None,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    packing: Packing,
    reads_padding: bool = True,
) -> Call:
    """For a caller who gives the model's arguments. The model keeps its own way with ``labels``."""
    positional, names, takes_any = signature_of(model)
    if 1 < len(args) <= len(positional):  # the labels, the mask and the positions are known by their names
        args, kwargs = args[:1], {**dict(zip(positional[1:], args[1:], strict=False)), **kwargs}
    first = args[0] if args else kwargs.get(positional[0]) if positional else None
    is_tokens = isinstance(first, Tensor) and not first.is_floating_point()
    batch = read_batch(
        {"input_ids": first, **kwargs} if is_tokens else kwargs,
        causal=(chunked is None or chunked.causal) and not is_bidirectional(model),
        ignore_index=-100 if chunked is None else chunked.options.ignore_index,
        attend_across_documents=packing.attend_across,
        encoder_decoder=is_encoder_decoder(model),
        label_argument=None if chunked is None else chunked.label_argument,
        own_keys=names,
        check_shift=False,
        reads_padding=reads_padding or packing.ranks is not None or not (takes_any or "attention_mask" in names),
        may_wait=chunked is None or not chunked.options.static_shapes or chunked.info.last_pass is None,
    )
    return Call(batch, args, without_reader_keys(model, batch, kwargs))


def without_reader_keys(model: nn.Module, batch: Batch, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Less the labels, and the keys that the reader has used and the model cannot take."""
    _, names, takes_any = signature_of(model)
    unwanted = [name for name in _FOR_THE_READER if not (takes_any or name in names)]
    return {name: value for name, value in kwargs.items() if name not in (*unwanted, *LABEL_KEYS, batch.label_key)}


@untraced
def across_documents(model: nn.Module, batch: Batch, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments under which a row's documents see each other. The model still gets the positions."""
    if batch.layout is None or batch.layout.has_own_mask:
        return kwargs
    kwargs = {name: value for name, value in kwargs.items() if name not in DOCUMENT_KEYS or name == "position_ids"}
    if isinstance(mask := kwargs.get("attention_mask"), Tensor):
        kwargs["attention_mask"] = mask.ne(0).to(mask.dtype)
    base = base_model(model)
    if kwargs.get("position_ids") is None or not hasattr(base, "get_input_embeddings") or not hasattr(base, "config"):
        return kwargs
    if "flash" in str(attention_implementation(base.config)) and batch.layout.starts[..., 1:].any():
        raise UnsupportedModelError(
            "transformers' flash attention keeps documents apart wherever position_ids start again, so "
            "attend_across_documents cannot apply. Leave position_ids out of the batch, or use sdpa attention."
        )
    if mask is None:  # without a mask, transformers would make one from the positions
        kwargs["attention_mask"] = torch.ones_like(batch.layout.starts, dtype=torch.long, device=batch.labels.device)
    return kwargs


def is_encoder_decoder(model: nn.Module) -> bool:
    declared = getattr(getattr(base_model(model), "config", None), "is_encoder_decoder", False)
    return bool(declared) or "decoder_input_ids" in signature_of(model).names


def is_bidirectional(model: nn.Module) -> bool:
    """Whether a transformers model says that each token sees those after it."""
    base = base_model(model)
    config = getattr(base, "config", None)
    if getattr(config, "is_causal", None) is False:
        return True
    kind: type = type(base)
    return getattr(config, "is_decoder", None) is not True and _is_masked_lm(kind, hasattr(config, "is_decoder"))


@functools.lru_cache(maxsize=64)
def _is_masked_lm(kind: type, may_be_decoder: bool) -> bool:
    """Families such as BERT's are bidirectional in all their classes, unless the config makes them decoders."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("transformers.models.")][:1]
    family = [name for base in ours if may_be_decoder for name in vars(sys.modules[base.__module__])]
    return any(name.endswith("ForMaskedLM") for name in (*family, *(base.__name__ for base in kind.__mro__)))
