"""``chunk_head`` and ``separate_documents``, for a loop that calls the model itself."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, Unpack

from torch import nn

from lit_chunkce._untraced import untraced_context, untraced_frame
from lit_chunkce.batch import LOSS_MASKS, as_fields
from lit_chunkce.head.api import find_chunked, unchunk_head
from lit_chunkce.head.call import ModelTask
from lit_chunkce.head.find import HeadLike, find_ties, head_candidates
from lit_chunkce.head.forward import ChunkedForward, routed_to
from lit_chunkce.model.wrappers import unwrap
from lit_chunkce.ops.options import LossKeywords, LossOptions, check_option_names
from lit_chunkce.ops.request import Request
from lit_chunkce.scoring.calls import Call, Packing, read_call, signature_of
from lit_chunkce.scoring.model import isolating, on_slice

Model = TypeVar("Model", bound=nn.Module)


class BatchForward(ChunkedForward):
    """Reads a call with labels as a batch, so that its masks are obeyed and its documents stay apart."""

    packing = Packing()
    reads_padding = False  # if not, a model that takes the mask of a padded batch scores the labels as it would itself

    @untraced_frame
    def call_directly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        batch, args, kwargs = read_call(self.module, self, args, kwargs, self.packing, self.reads_padding)
        kwargs |= batch.label_arguments | ({} if batch.weights is None else {"token_weights": batch.weights})
        if self.packing.ranks is not None:
            task = ModelTask(Request("loss", self.options), is_direct=True)
            with (
                on_slice(self.module, self, Call(batch, args, kwargs), task, self.packing) as (task, args, kwargs),
                routed_to(self.module, functools.partial(self.score, task)),
            ):
                return self.module.forward(*args, **kwargs)  # its hooks are running already
        if batch.layout is None and not self.packing.share_prefixes:
            task = ModelTask(Request("loss", self.options), is_direct=True)
            task = task.with_batch(batch, self.info.last_pass is None)
            return self.score(task, self.__wrapped__, args, kwargs)
        with _separating(self.module, self, Call(batch, args, kwargs), self.packing) as given:
            return self.module.forward(*args, **given)  # its hooks are running already


def packing_of(chunked: ChunkedForward | None) -> Packing:
    """What ``chunk_head`` was told."""
    return chunked.packing if isinstance(chunked, BatchForward) else Packing()


def chunk_head(
    model: Model,
    head: HeadLike | None = None,
    *,
    label_argument: str | None = None,
    causal: bool = True,
    document_isolation: str | None = None,
    attend_across_documents: bool = False,
    share_prefixes: bool = False,
    **loss_options: Unpack[LossKeywords],
) -> Model:
    """From now on, ``model(input_ids, labels=labels)`` gives ``.loss`` and ``.stats`` and builds no logits.

    The model keeps its parameters and state_dict keys. Calls without labels give logits as before.

    Args:
        model: A Hugging Face model, or any module that returns logits [..., V] or takes their cross-entropy.
        head: The layer that makes the logits, a weight or embedding that the model multiplies by, the dotted name of
            either, or a list of them. By default it is found.
        label_argument: For a plain model with its own loss, the parameter that receives its targets.
        causal: False scores each label at its own position, whatever the model's code would do.
        document_isolation: As for ``ChunkedLMModule``. By default packed rows are "auto", and the labels of padded
            rows count as they do in the model's own loss.
        attend_across_documents: Let the documents of a packed row see each other.
        share_prefixes: Rows that start alike compute their common start once, in calls with labels.
        loss_options: As in ``LossOptions``.

    Returns:
        The same model, changed in place.

    Example:
        >>> model = chunk_head(GPT(vocab_size=100))
        >>> tokens = torch.randint(100, (2, 16))
        >>> out = model(tokens, labels=tokens)
        >>> out.loss.shape, out.stats.nll.shape
        (torch.Size([]), torch.Size([2, 16]))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    check_option_names("chunk_head", loss_options)
    core = unwrap(model)
    forward = BatchForward(core, head_candidates(core, head), LossOptions(**loss_options), label_argument, causal)
    forward.packing = Packing(document_isolation or "auto", attend_across_documents, share_prefixes)
    forward.reads_padding, forward.ties = document_isolation is not None or share_prefixes, find_ties(core)
    unchunk_head(core)
    core.register_forward_pre_hook(forward.install().name_owner, with_kwargs=True)
    return model


def separate_documents(model: nn.Module, batch: Mapping[str, Any]) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """For your own loop: inside this context, the documents of a packed batch do not affect each other.

    A chunked model does this by itself in calls with labels. Backward may come after the context has ended.

    Args:
        model: The model that you call inside, in Fabric's wrapper or not. Call ``chunk_head`` on it first.
        batch: Its keyword arguments: ``input_ids`` and ``position_ids``, both [batch, sequence], and any others.
            Any other way to mark documents may take the place of ``position_ids``.

    Returns:
        A context that gives the keyword arguments to call the model with, once. In them, unshifted ``labels`` are
        ignored at the start of each document. For a forward with no ``input_ids`` parameter, the ids are under the
        name of its first.

    Example:
        >>> from lit_chunkce import GPT, chunk_head
        >>> model, ids = chunk_head(GPT(vocab_size=100)), torch.tensor([[5, 6, 7, 8, 9]])
        >>> batch = {"input_ids": ids, "labels": ids, "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
        >>> with separate_documents(model, batch) as inputs:
        ...     loss = model(**inputs).loss
        >>> inputs["labels"]
        tensor([[-100,    6,    7, -100,    9]])
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be a mapping of the model's keyword arguments, got {type(batch).__name__}.")
    chunked, signature = find_chunked(model), signature_of(model)
    kwargs = dict(as_fields(batch))
    if "input_ids" in kwargs and "input_ids" not in signature.names and signature.positional:
        kwargs[signature.positional[0]] = kwargs.pop("input_ids")
    packing = replace(packing_of(chunked), share_prefixes=False)  # the caller may still change the inputs
    call = read_call(model, chunked, (), kwargs, packing)
    call.kwargs.update({name: batch[name] for name in ("labels", "token_weights") if name in batch})
    if any(batch.get(name) is not None for name in (call.batch.label_key, *LOSS_MASKS)):
        call.kwargs.update(call.batch.label_arguments)
    if packing.ranks is not None and chunked is not None and call.batch.label_key in call.kwargs:
        return _read_again(chunked, kwargs)
    return _separating(model, chunked, call, packing)


@contextlib.contextmanager
def _read_again(chunked: ChunkedForward, kwargs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A call with labels splits its rows over ranks, and keeps its documents apart itself."""
    calls: list[None] = []

    def call(_: Any, args: tuple[Any, ...], given: dict[str, Any]) -> Any:
        calls.append(None)
        return chunked.call_directly(args, given)

    with routed_to(chunked.module, call):
        yield kwargs
    if not calls:
        raise RuntimeError("The model was not given the batch's labels, so its documents were not kept apart.")


@untraced_context
def _separating(
    model: nn.Module, chunked: ChunkedForward | None, call: Call, packing: Packing
) -> Iterator[dict[str, Any]]:
    """The calls inside have been read already, so they go straight to the head."""
    with contextlib.ExitStack() as stack:
        context = isolating(model, chunked, call, packing)
        if chunked is not None:
            task = ModelTask(Request("loss", chunked.options), is_direct=True)
            stack.enter_context(routed_to(chunked.module, functools.partial(_score_read, chunked, task, call)))
        yield stack.enter_context(context)


@untraced_frame
def _score_read(
    chunked: ChunkedForward, task: ModelTask, call: Call, forward: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """What was read holds for the labels that were read. The caller may have put in others."""
    batch = call.batch
    is_read = kwargs.get(batch.label_key) is batch.labels and kwargs.get("token_weights") is batch.weights
    return chunked.score(
        task.with_batch(batch, chunked.info.last_pass is None) if is_read else task, forward, args, kwargs
    )
