"""The callback behind the mixin. As a callback, it works even if a subclass overrides hooks without ``super()``."""

from collections.abc import Callable, MutableMapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_chunkce.head.find import unwrap
from lit_chunkce.lightning.global_mean import GlobalMean
from lit_chunkce.lightning.patches import PatchingCallback, wrap
from lit_chunkce.lightning.record import step_record
from lit_chunkce.ops.sampled.random_stream import set_sampling_step


class StepTracker(PatchingCallback):
    """Collects each step's ``chunked_loss`` calls in the module's ``StepRecord``, and applies the global mean."""

    def __init__(self) -> None:
        self.global_mean: GlobalMean | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        wrap(trainer, trainer.precision_plugin, "convert_input", _convert_input)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.global_mean = None
        if getattr(pl_module, "takes_global_mean", False):
            GlobalMean.check(trainer, pl_module)
            self.global_mean = GlobalMean()
        if hasattr(pl_module, "chunked_step"):
            _leave_eval_mode(pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        set_sampling_step(trainer.global_step, batch_idx)
        self._start_step(trainer, pl_module)

    def _start_step(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        record = step_record(pl_module)
        record.is_open, record.calls = True, []

    on_validation_batch_start = on_test_batch_start = _start_step

    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        if self.global_mean is not None:
            record = step_record(pl_module)
            positions = max(1, sum(call.stats.mask.numel() for call in record.calls))
            self.global_mean.weigh(loss, record.weight(pl_module.device), positions, trainer)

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


def _convert_input(convert: Callable[[Any], Any], batch: Any) -> Any:
    """True half precision casts every float in a batch, and would round the token weights."""
    converted = convert(batch)
    if isinstance(converted, MutableMapping) and "token_weights" in converted:
        converted["token_weights"] = batch["token_weights"]
    return converted


def _leave_eval_mode(module: Any) -> None:
    """``from_pretrained`` returns a model in eval mode, and the Trainer would train it so, without dropout.

    A second pretrained model may be a reference that is meant to stay so, and Lightning warns about those itself.
    """
    model = dict(module.named_children()).get("model")
    found = _pretrained_parts(module) if model is None else [unwrap(model), *_pretrained_parts(model)]
    if model is not None or len(found) == 1:
        for part in found:
            if not part.training and any(parameter.requires_grad for parameter in part.parameters()):
                part.train()


def _pretrained_parts(module: nn.Module) -> list[nn.Module]:
    """The outermost Hugging Face models in ``module`` that have something to train."""
    if hasattr(type(module), "get_input_embeddings") and hasattr(type(module), "from_pretrained"):
        return [module] if any(parameter.requires_grad for parameter in module.parameters()) else []
    return [part for child in module.children() for part in _pretrained_parts(child)]
