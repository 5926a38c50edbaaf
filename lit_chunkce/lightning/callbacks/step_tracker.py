"""The callback behind the mixin. As a callback, it works even if a subclass overrides hooks without ``super()``."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lit_chunkce.lightning.global_mean import GlobalMean, reduces_tokens_itself
from lit_chunkce.lightning.patches import PatchingCallback
from lit_chunkce.lightning.record import step_record
from lit_chunkce.model.context import rope_context, warn_beyond_context
from lit_chunkce.ops.sampled.random_stream import set_sampling_step


class StepTracker(PatchingCallback):
    """Collects each step's ``chunked_loss`` calls in the module's ``StepRecord``, and applies the global mean."""

    _context = 0  # of the model, if it has RoPE

    def __init__(self) -> None:
        self.global_mean: GlobalMean | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.global_mean = None
        if getattr(pl_module, "takes_global_mean", False):
            GlobalMean.check(trainer, pl_module)
            self.global_mean = GlobalMean()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        set_sampling_step(trainer.global_step, batch_idx)
        self._start_step(trainer, pl_module)

    def _start_step(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        record = step_record(pl_module)
        record.is_open, record.calls, record.has_own_objective = True, [], False

    on_validation_batch_start = on_test_batch_start = _start_step

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._context = rope_context(getattr(pl_module, "model", pl_module))

    on_validation_start = on_test_start = on_train_start

    def _check_lengths(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        for call in step_record(pl_module).calls if self._context else ():
            if (width := call.batch.labels.shape[-1]) > self._context:
                documents = call.batch.documents
                lengths = [width] if documents is None else [span.length for span in documents.real]
                warn_beyond_context(self._context, max(lengths, default=0))

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _check_lengths

    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        if self.global_mean is not None:
            record = step_record(pl_module)
            record.has_own_objective |= reduces_tokens_itself(loss, [call.loss for call in record.calls])
            positions = max(1, sum(call.stats.mask.numel() for call in record.calls))
            self.global_mean.note_kind(record.is_token_mean, trainer)
            self.global_mean.weigh(loss, record.weight(pl_module.device), positions, trainer)
            for call in record.calls:  # the record must not keep the graph
                call.loss = call.loss.detach()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self.global_mean is not None:
            self.global_mean.rescale(optimizer, trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _close_record(pl_module)
        super().teardown(trainer, pl_module, stage)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        _close_record(pl_module)


def _close_record(module: LightningModule) -> None:
    set_sampling_step()
    record = step_record(module)
    record.is_open, record.calls = False, []
