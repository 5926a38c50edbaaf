"""The way from a LightningModule to its head, behind the mixin's public methods.

``_score`` reads the batch, and sends one request through the model's forward or from ``hidden_states``. The head is
found once. What a step leaves for the callbacks goes in its ``StepRecord``.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.hooks import DataHooks
from torch import Tensor, nn

from lit_chunkce._compat.capture import is_idle_fsdp2_unit, slots
from lit_chunkce._origin import package_of
from lit_chunkce._stored.pickles import Stored
from lit_chunkce._untraced import untraced, untraced_frame
from lit_chunkce.batch import Batch, read_batch
from lit_chunkce.documents import DOCUMENT_KEYS
from lit_chunkce.head.api import find_chunked
from lit_chunkce.head.call import ModelTask
from lit_chunkce.head.find import HeadLike, Ties, check_ties, head_candidates, part_at
from lit_chunkce.head.forward import ChunkedForward, HeadInfo
from lit_chunkce.head.output import NO_LOSS, add_extra_losses
from lit_chunkce.host_copies import move_with_host_copies
from lit_chunkce.lightning.record import Scored, StepRecord
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.model.override import overriding
from lit_chunkce.model.wrappers import base_model, unwrap
from lit_chunkce.ops.options import LossOptions, check_option_names
from lit_chunkce.scoring.calls import Packing, call_for, is_bidirectional, is_encoder_decoder, signature_of
from lit_chunkce.scoring.hidden_states import hidden_states_of, own_head, score_hidden_states, score_slice
from lit_chunkce.scoring.model import capture_teacher, score_model
from lit_chunkce.sequence.ranks import Ranks

_Base = LightningModule if TYPE_CHECKING else object
_ONLY_WITH_LABELS = ("class_weights", "label_smoothing", "gradient_tolerance")


class RequestPath(Stored, _Base):  # type: ignore[valid-type, misc]
    causal = True
    attend_across_documents = False
    document_isolation = "auto"
    share_prefixes = False

    _head: tuple[HeadLike | None] = (None,)  # in a tuple, so that a module is not registered twice
    _label_argument: str | None = None
    _loss_options: Mapping[str, Any] = {}
    _ties: Ties | None = None
    _ranks: Ranks | None = None  # set by a strategy that splits rows
    _step_record: StepRecord | None = None
    _found_head: tuple[ChunkedForward | None, ChunkedForward] | None = None  # what chunk_head had put there, and ours
    _learned = ("_ranks", "_step_record", "_found_head")

    def hidden_states(self, batch: Mapping[str, Any]) -> Tensor | tuple[Tensor, Tensor | Mapping[str, Tensor]]:
        """Override it to stand in for a model.

        Args:
            batch: The batch as a mapping.

        Returns:
            The head's input, [..., T, width]. Or that and extra losses, such as a router's: a scalar, or a dict of
            scalars by name. They are added to the loss, and logged.
        """
        if hasattr(super(), "hidden_states"):  # the existing module has one
            return super().hidden_states(batch)  # type: ignore[no-any-return, unused-ignore]
        raise NotImplementedError(f"{type(self).__name__} needs a hidden_states method, or a model.")

    @wraps(DataHooks.transfer_batch_to_device, assigned=())  # or Lightning warns every user with a data module
    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Lightning's. It also keeps the batch's small tensors on the host, so that reading them is no wait."""
        transfer = super().transfer_batch_to_device
        move = partial(transfer, device=device, dataloader_idx=dataloader_idx)
        # A transfer of the user's own may change the values too.
        if getattr(transfer, "__func__", None) is not DataHooks.transfer_batch_to_device or device.type == "cpu":
            return transfer(batch, device, dataloader_idx)
        return move_with_host_copies(batch, move)

    @property
    def chunked_step(self) -> StepRecord:
        """The record of the current step, for this package's callbacks."""
        if self._step_record is None:
            self._step_record = self._new_record()
        return self._step_record

    def _new_record(self) -> StepRecord:
        return StepRecord()

    def _prepare_model(self) -> None:
        """Runs before each request, when the model is complete."""

    def _options(self, receiver: str, given: Mapping[str, Any]) -> LossOptions:
        """Those of ``chunk_head``, overridden by the module's and then by the call's, with what the metrics need."""
        check_option_names(receiver, given)
        if receiver != "chunked_loss" and (unused := [name for name in _ONLY_WITH_LABELS if name in given]):
            raise TypeError(f"{receiver} takes no {unused[0]}, which belongs to the labels' cross-entropy.")
        model = self._language_model()
        installed = None if model is None else find_chunked(model)
        changes = {**self._loss_options, **given}
        options = LossOptions(**changes) if installed is None else replace(installed.options, **changes)
        missing = [name for name in self.chunked_step.extra_stats if name not in options.extra_stats]
        return replace(options, extra_stats=(*options.extra_stats, *missing)) if missing else options

    @property
    def _packing(self) -> Packing:
        return Packing(self.document_isolation, self.attend_across_documents, self.share_prefixes, self._ranks)

    def _score(
        self, given: Any, task: ModelTask, teacher: nn.Module | None = None, aux_loss: Tensor | None = None
    ) -> Any:
        if is_idle_fsdp2_unit(self):
            return _inside_own_forward(self, lambda: self._score(given, task, teacher, aux_loss))
        self._prepare_model()
        model, record, request, packing = self._language_model(), self.chunked_step, task.request, self._packing
        chunked = None if model is None else self._chunked_forward(model)
        batch = self._read(given, model, chunked, request.options)
        if self._ties and not torch.compiler.is_compiling():
            check_ties(self, self._ties)
        if teacher is not None:
            taught = call_for(teacher, batch)
            task = task._replace(teacher=capture_teacher(teacher, chunked, taught, packing))

        if chunked is None and packing.ranks is not None:
            out, extra_losses = score_slice(self, self._own_head(), batch, task, packing)
            add_extra_losses(out, extra_losses, request)
        elif model is None or chunked is None:
            hidden, extra_losses = hidden_states_of(self, batch, packing)
            head = self._own_head()
            out = score_hidden_states(self, head, hidden, batch, task.with_batch(batch, head.last_pass is None))
            add_extra_losses(out, extra_losses, request)
        else:
            out = score_model(model, chunked, call_for(model, batch), _with_shift(task, model, batch), packing)
            record.head = chunked.info

        if record.is_open and record.forwards is not None:
            record.forwards.append((batch, torch.is_grad_enabled()))
        if aux_loss is not None:
            out.loss = out.loss + aux_loss
        # In training, a call under no_grad is a look at some other batch, not a part of the step's loss.
        if record.is_open and (torch.is_grad_enabled() or not self.trainer.training):
            if request.mode not in NO_LOSS:
                weight = out.total_weight if request.options.reduction == "mean" else None
                extra_losses = getattr(out, "extra_losses", {})
                record.calls.append(Scored(batch, out.stats, weight, out.loss, extra_losses))
            elif out.logprobs.requires_grad:
                record.has_own_objective = True
        return out

    def _read(self, given: Any, model: nn.Module | None, chunked: ChunkedForward | None, options: LossOptions) -> Batch:
        if model is not None and chunked is not None:
            return self._read_for_model(given, model, chunked, options)
        # Finding the documents breaks a compiled graph, so there it is done only for batches that mark them.
        is_marked = isinstance(given, Mapping) and any(given.get(name) is not None for name in DOCUMENT_KEYS)
        needs_values = (is_marked or self.share_prefixes) and not self.attend_across_documents
        read = _read_untraced if needs_values or self._ranks is not None else read_batch
        return read(
            given,
            causal=self.causal,
            ignore_index=options.ignore_index,
            attend_across_documents=self.attend_across_documents,
            may_wait=not options.static_shapes or self._own_head().last_pass is None,
        )

    @untraced
    def _read_for_model(self, given: Any, model: nn.Module, chunked: ChunkedForward, options: LossOptions) -> Batch:
        name, has_decoder = type(base_model(model)).__name__, is_encoder_decoder(model)
        if self.causal and not has_decoder and is_bidirectional(model):
            raise UnsupportedModelError(
                f"Each token of {name} sees those after it, so predicting the next one would show it the answer. Give "
                "causal=False and batches with masked inputs and 'labels', or make it a decoder in its config."
            )
        batch = read_batch(
            given,
            causal=self.causal,
            ignore_index=options.ignore_index,
            attend_across_documents=self.attend_across_documents,
            encoder_decoder=has_decoder,
            label_argument=chunked.label_argument,
            own_keys=signature_of(model).names,
            may_wait=not options.static_shapes or chunked.info.last_pass is None,
        )
        if has_decoder and batch.fields.get(batch.label_key) is None:
            raise ValueError(f"{name} is an encoder-decoder model, so its batches need 'labels'.")
        is_in_place = batch.label_key == "labels" and not self.causal
        return replace(batch, label_key="shift_labels") if is_in_place else batch

    def _language_model(self) -> nn.Module | None:
        """None where ``hidden_states`` stands in for it."""
        if any("hidden_states" in base.__dict__ for base in type(self).__mro__ if base is not RequestPath):
            return None
        if (model := slots(self).get("model")) is not None:
            return model  # type: ignore[no-any-return]
        if package_of(type(self).forward) not in ("lightning", "lit_chunkce"):
            return self
        models = [child for child in self.children() if any(True for _ in child.parameters())]
        if len(models) != 1:
            raise ValueError(f"{type(self).__name__} needs a model, a forward that returns logits, or hidden_states.")
        return models[0]  # type: ignore[no-any-return, unused-ignore]

    def _heads(self) -> list[nn.Module | Tensor]:
        """Before the first call, the likeliest guess."""
        if (model := self._language_model()) is None:
            return [part_at(self, self._own_head().name)]
        chunked = self._chunked_forward(model)
        return [part_at(chunked.module, path) for path in chunked.paths]

    def _own_head(self) -> HeadInfo:
        record = self.chunked_step
        if record.head is None:
            record.head = HeadInfo(own_head(self, self._head[0]))
        return record.head

    @untraced
    def _chunked_forward(self, model: nn.Module) -> ChunkedForward:
        """The head is found once. What ``chunk_head`` was told holds, unless the module says otherwise."""
        installed, head = find_chunked(model), self._head[0]
        core = unwrap(model) if installed is None else installed.module
        if installed is not None and head is None and self._label_argument in (None, installed.label_argument):
            return installed
        if self._found_head is None or self._found_head[0] is not installed or self._found_head[1].module is not core:
            if isinstance(head, (str, list, tuple)) and model is not self:
                head = [self._inside(model, one) for one in ([head] if isinstance(head, str) else head)]
            candidates = (
                head_candidates(core, head)
                if installed is None or head is not None
                else [installed.paths, *installed.other_guesses]
            )
            argument = self._label_argument or (installed.label_argument if installed else None)
            causal = installed is None or installed.causal
            self._found_head = (
                installed,
                ChunkedForward(core, candidates, self._options("", {}), argument, causal),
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


_read_untraced = untraced(read_batch)


@untraced
def _with_shift(task: ModelTask, model: nn.Module, batch: Batch) -> ModelTask:
    """Some causal models expect shifted labels. With unshifted ones they would learn to copy their input."""
    if not batch.needs_shift or is_encoder_decoder(model):
        return task
    if batch.fields.get("labels") is None or type(base_model(model)).__name__.endswith("ForCausalLM"):
        return task._replace(force_shift=True)
    return task._replace(must_shift=batch.follows_inputs)


@untraced_frame
def _inside_own_forward(module: nn.Module, function: Callable[[], Any]) -> Any:
    """If FSDP2 shards the LightningModule itself, its parameters are whole only inside its forward."""
    own_forward = module.forward

    def enter() -> Any:
        with overriding(module, forward=own_forward):  # ``function`` may need the real one
            return function()

    with overriding(module, forward=enter):
        return module()
