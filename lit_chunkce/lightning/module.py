"""A LightningModule for language models, with its steps, metrics and optimizer."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Literal, Self, Unpack

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from lit_chunkce._compat.hyperparameters import class_only_method
from lit_chunkce._stored.formats import CHECKPOINT_VERSION, check_version
from lit_chunkce._validation import check_choice, check_number
from lit_chunkce.backbone import api as backbone
from lit_chunkce.head.find import HeadLike, head_paths
from lit_chunkce.lightning.callbacks.early_zero_grad import EarlyZeroGrad
from lit_chunkce.lightning.callbacks.loss_spikes import LossSpikeReporter
from lit_chunkce.lightning.callbacks.metrics_logger import Metrics, named_metrics
from lit_chunkce.lightning.callbacks.module_logger import ModuleLogger
from lit_chunkce.lightning.clipping import clip_across_meshes, clips_by_norm_itself
from lit_chunkce.lightning.hyperparameters import save_plain_arguments
from lit_chunkce.lightning.mixin import ChunkedLMMixin
from lit_chunkce.lightning.muon import MuonWithAdamW, muon_groups
from lit_chunkce.lightning.optimizer import DEFAULTS, Schedule, apply_settings, compensated, decay_groups, set_option
from lit_chunkce.lightning.record import LoggedMetrics, StepRecord
from lit_chunkce.lightning.resuming.identity import KeepIdentity, load_identity, save_identity
from lit_chunkce.lightning.resuming.saved_classes import load_module
from lit_chunkce.lightning.resuming.settings import CurrentSettings
from lit_chunkce.lightning.resuming.stopping import RecentCheckpoint
from lit_chunkce.lightning.resuming.storage import check_checkpoint
from lit_chunkce.lightning.stop_rows import TrainNewStops
from lit_chunkce.metrics.likelihood import byte_table
from lit_chunkce.metrics.per_type import type_names
from lit_chunkce.model.hub_kernels import drop_hub_kernels
from lit_chunkce.ops.options import LossKeywords, LossOptions, check_option_names
from lit_chunkce.ops.stats import TokenStats


class ChunkedLMModule(ChunkedLMMixin, LightningModule):
    """Trains and evaluates a language model without its logits.

    Give it a model, or subclass it with an ``lm_head`` and a ``hidden_states`` method.

    Args:
        model: Any model that chunk_head takes.
        head: The layer or weight that makes the logits, its dotted name, or a list of them. By default it is found.
        causal: Whether labels are shifted, so that each position predicts the next token.
        types: Names of the dataset types, in the order of type_ids. By default the data module's.
        token_bytes: Each token's length in bytes, for bits per byte. By default the data module's.
        metrics: Metrics to log besides loss, perplexity, accuracy and bits per byte.
        global_mean: Weight all tokens equally across micro-batches and ranks.
        label_argument: For a plain model with its own loss, the parameter that receives its targets.
        learning_rate: The peak learning rate. By default 3e-4, or the rate that ``optimizer`` has.
        weight_decay: AdamW's, on matrices only.
        betas: AdamW's.
        schedule: "cosine", "linear", "constant" or "wsd", after the warm-up. "wsd" holds the peak, and decays late.
        warmup_steps: By default a twentieth of the run, and at most 100.
        decay_steps: The length of the decay of "wsd". By default a fifth of the run.
        min_lr_ratio: Where the decay ends, as a share of the peak.
        optimizer: "muon" trains the hidden layers' matrices with Muon, and the rest with AdamW. A function makes
            another optimizer from the parameters, which gets ``learning_rate``, ``weight_decay`` and ``betas`` if
            you set them.
        lr_scheduler: Makes another schedule from the optimizer. It steps with every optimizer step.
        chunk_backbone: Checkpoint the blocks, and run their feed-forward parts in chunks. A dict holds the options of
            the function of that name.
        attend_across_documents: Let the documents of a packed row see each other.
        exact_resume: Stop on a signal, write checkpoints safely and resume exactly. False leaves these to Lightning.
        document_isolation: How packed documents are kept apart. "auto" finds a way that is right for the model,
            "model" says that it does so itself, and "split" gives each document a row of its own.
        share_prefixes: Rows that start alike, as a prompt's answers do, compute their common start once.
        loss_options: As in LossOptions.

    Example:
        >>> module = ChunkedLMModule(GPT(vocab_size=100), label_smoothing=0.1)
        >>> module.chunked_loss({"input_ids": torch.randint(100, (2, 16))}).total_weight
        tensor(30.)
    """

    _pending_backbone: Mapping[str, Any] | None = None  # for a subclass, whose layers come after this constructor
    _given_rate: float | None = None

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        head: HeadLike | None = None,
        causal: bool = True,
        types: list[str] | None = None,
        token_bytes: list[int] | Tensor | None = None,
        metrics: Metrics | None = None,
        global_mean: bool = True,
        label_argument: str | None = None,
        learning_rate: float | None = None,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.95),
        schedule: str = "cosine",
        warmup_steps: int | None = None,
        decay_steps: int | None = None,
        min_lr_ratio: float = 0.1,
        optimizer: Literal["adamw", "muon"] | Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        chunk_backbone: bool | dict[str, Any] = False,
        attend_across_documents: bool = False,
        exact_resume: bool = True,
        document_isolation: str = "auto",
        share_prefixes: bool = False,
        **loss_options: Unpack[LossKeywords],
    ) -> None:
        super().__init__()
        save_plain_arguments(self, inspect.currentframe())
        check_option_names("ChunkedLMModule", loss_options)
        if LossOptions(**loss_options).reduction == "none":
            raise ValueError("reduction='none' leaves nothing to optimise. Pass it to a call of chunked_loss instead.")
        if isinstance(optimizer, str):
            check_choice("optimizer", optimizer, ("adamw", "muon"))
        if learning_rate is not None:
            check_number("learning_rate", learning_rate, low=0)
        if model is not None:
            if not isinstance(model, nn.Module):
                raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
            self.model = model
            drop_hub_kernels(model)
            if head is not None and not all(
                isinstance(one, str) for one in (head if isinstance(head, (list, tuple)) else [head])
            ):
                head = head_paths(model, head)  # names survive the wrapping that strategies do
        self._pending_backbone = backbone.backbone_options(chunk_backbone)
        if model is not None:
            self._prepare_model()
        self.configure_chunked_loss(
            head=head, causal=causal, global_mean=global_mean, label_argument=label_argument,
            attend_across_documents=attend_across_documents, document_isolation=document_isolation,
            share_prefixes=share_prefixes, **loss_options,
        )  # fmt: skip
        self._types = None if types is None else type_names(types)
        self._token_bytes = None if token_bytes is None else byte_table(token_bytes)
        self._metrics = [] if metrics is None else named_metrics(metrics)
        self.exact_resume = exact_resume
        self.learning_rate = DEFAULTS["lr"] if learning_rate is None else learning_rate  # the Tuner sets this
        self._given_rate, self._adamw = learning_rate, {"weight_decay": weight_decay, "betas": tuple(betas)}
        self._schedule = Schedule(schedule, warmup_steps, min_lr_ratio, decay_steps)
        self._factories = (optimizer, lr_scheduler)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own forward; for a subclass with ``hidden_states``, the full logits of a batch."""
        model = self._language_model()
        return torch.cat(list(self.logit_chunks(*args, **kwargs)), -2) if model is None else model(*args, **kwargs)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        return self.chunked_loss(batch).loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Any]:
        out = self.chunked_loss(batch)
        return {"loss": out.loss, "stats": out.stats}

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return ChunkedLMModule.validation_step(self, batch)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> TokenStats:
        return self.chunked_loss(batch).stats

    def configure_optimizers(self) -> Any:
        optimizer, make_scheduler = compensated(self._make_optimizer()), self._factories[1]
        if make_scheduler is None:
            total, rate = 0 if self._trainer is None else self.trainer.estimated_stepping_batches, self.learning_rate
            peak = float(optimizer.param_groups[0]["lr"])

            def factor(step: int) -> float:  # LearningRateFinder sets learning_rate after this method has run
                found = 1 if self.learning_rate == rate or not peak else self.learning_rate / peak
                return found * self._schedule.factor(step, total)

            scheduler: LRScheduler = LambdaLR(optimizer, factor)
        else:
            scheduler = make_scheduler(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        if not (gradient_clip_val and clips_by_norm_itself(self.trainer, gradient_clip_algorithm)):
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif isinstance(self.trainer.strategy, ModelParallelStrategy):
            clip_across_meshes(optimizer, gradient_clip_val)
        else:
            self.trainer.strategy.model.clip_grad_norm_(gradient_clip_val)  # type: ignore[union-attr, operator, unused-ignore]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["lit_chunkce_format"] = CHECKPOINT_VERSION
        save_identity(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_version("The checkpoint's format", checkpoint.get("lit_chunkce_format", 1), CHECKPOINT_VERSION)
        has_model = any(key.startswith("model.") for key in checkpoint.get("state_dict", ()))
        if has_model and type(self) is ChunkedLMModule and "model" not in self._modules:
            raise ValueError("A checkpoint has the model's weights only. Use load_from_checkpoint(path, model=model).")
        load_identity(self, checkpoint)

    @class_only_method
    def load_from_checkpoint(cls, checkpoint_path: str | Path | IO[bytes], *args: Any, **kwargs: Any) -> Self:
        """Lightning's, but a damaged checkpoint is refused, and of the classes that it names only ours are built."""
        check_checkpoint(checkpoint_path)
        return load_module(super().load_from_checkpoint, cls, checkpoint_path, *args, **kwargs)

    def _make_optimizer(self) -> Optimizer:
        if (factory := self._factories[0]) == "muon":
            if isinstance(getattr(self._trainer, "strategy", None), (FSDPStrategy, DeepSpeedStrategy)):
                raise ValueError(
                    "optimizer='muon' needs whole matrices, and this strategy flattens them. Use DDP, or FSDP2 "
                    "through ModelParallelStrategy."
                )
            return MuonWithAdamW(muon_groups(self, self._heads()), self.learning_rate, **self._adamw)  # type: ignore[arg-type]
        if factory is None or isinstance(factory, str):
            # Not fused: Lightning refuses to clip a fused optimizer's gradients under mixed precision.
            return torch.optim.AdamW(decay_groups(self), self.learning_rate, **self._adamw)  # type: ignore[arg-type]
        optimizer = factory([parameter for parameter in self.parameters() if parameter.requires_grad])
        settings = {name: value for name, value in self._adamw.items() if value != DEFAULTS[name]}
        if self.learning_rate != (DEFAULTS["lr"] if self._given_rate is None else self._given_rate):
            for group in optimizer.param_groups:  # a rate that was set later, as by the Tuner, decides
                set_option(group, "lr", self.learning_rate)
        elif self._given_rate is not None:
            settings["lr"] = self._given_rate
        apply_settings(optimizer, factory, settings)
        return optimizer

    def _prepare_model(self) -> None:
        if self._pending_backbone is not None:
            model = self._language_model()
            backbone.chunk_backbone(self if model is None else model, **self._pending_backbone)
            self._pending_backbone = None

    def _new_record(self) -> StepRecord:
        extra_stats = tuple({name for _, metric in self._metrics for name in metric.extra_stats})
        logged = LoggedMetrics(self._types, self._token_bytes, self._metrics)
        return replace(super()._new_record(), extra_stats=extra_stats, logged=logged)

    def _callback_types(self) -> list[type[Callback]]:
        resuming = [CurrentSettings, RecentCheckpoint] if self.exact_resume else [KeepIdentity]
        # Spikes come first: the records behind a NaN are wanted before the run is stopped for it.
        return [LossSpikeReporter, *super()._callback_types(), ModuleLogger, EarlyZeroGrad, TrainNewStops, *resuming]
