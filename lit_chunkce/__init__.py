"""Train language models at long context without the logits tensor, in PyTorch Lightning and Fabric."""

import importlib
from typing import TYPE_CHECKING, Any

from lit_chunkce._stored.old_paths import register_old_paths
from lit_chunkce._stored.pickles import register_classes
from lit_chunkce.backbone.api import BackboneInfo, backbone_info, chunk_backbone, unchunk_backbone
from lit_chunkce.check.api import check_module
from lit_chunkce.check.report import CheckReport
from lit_chunkce.estimate.api import MemoryEstimate, estimate_memory
from lit_chunkce.head.api import head_info, logit_chunks, unchunk_head
from lit_chunkce.head.forward import HeadInfo
from lit_chunkce.head.output import ChunkedLoss, ChunkedOutput, ChunkedTuple
from lit_chunkce.lightning.callbacks.loss_spikes import LossSpikeReporter
from lit_chunkce.lightning.callbacks.memory_monitor import BackwardMemoryMonitor
from lit_chunkce.lightning.callbacks.metrics_logger import MetricsLogger
from lit_chunkce.lightning.callbacks.progress_logger import ProgressLogger
from lit_chunkce.lightning.callbacks.summary import RunSummary
from lit_chunkce.lightning.fabric import ChunkedLMHook
from lit_chunkce.lightning.global_mean import global_mean_scales
from lit_chunkce.lightning.mixin import ChunkedLMMixin
from lit_chunkce.lightning.module import ChunkedLMModule
from lit_chunkce.lightning.optimizer import CompensatedAdamW
from lit_chunkce.lightning.strategies import FabricSequenceParallelStrategy, SequenceParallelStrategy
from lit_chunkce.memory.plot import plot_memory
from lit_chunkce.metrics.accuracy import SequenceAccuracy, TokenAccuracy
from lit_chunkce.metrics.base import TokenMetric
from lit_chunkce.metrics.by_position import ByPosition
from lit_chunkce.metrics.likelihood import (
    BitsPerByte,
    CharacterPerplexity,
    Divergence,
    Entropy,
    MeanLoss,
    Perplexity,
    TokenCount,
    WordPerplexity,
)
from lit_chunkce.metrics.per_type import PerType, PerTypeAccuracy
from lit_chunkce.model.errors import UnsupportedModelError
from lit_chunkce.ops.functional import chunked_cross_entropy, distillation_loss, linear_cross_entropy, token_logprobs
from lit_chunkce.ops.on_policy import kl_estimate, masked_whiten
from lit_chunkce.ops.options import LossOptions
from lit_chunkce.ops.post_training import soft_cross_entropy, token_loss, top_logprobs
from lit_chunkce.ops.sampled.random_stream import set_sampling_step
from lit_chunkce.ops.stats import TokenStats
from lit_chunkce.packing.document_attention import document_attention
from lit_chunkce.pretrained.gpt import GPT
from lit_chunkce.pretrained.load import load_pretrained
from lit_chunkce.pretrained.parallel import ParallelGPTModule
from lit_chunkce.pretrained.save import SavePretrained
from lit_chunkce.scoring.api import chunk_head, separate_documents
from lit_chunkce.scoring.objectives import (
    model_distillation,
    model_logprobs,
    model_soft_cross_entropy,
    model_token_loss,
    model_top_logprobs,
)

if TYPE_CHECKING:
    from lit_chunkce.data import PythonTextDataModule, TextDataModule

__version__ = "0.3.0"

__all__ = [
    "GPT",
    "BackboneInfo",
    "BackwardMemoryMonitor",
    "BitsPerByte",
    "ByPosition",
    "CharacterPerplexity",
    "CheckReport",
    "ChunkedLMHook",
    "ChunkedLMMixin",
    "ChunkedLMModule",
    "ChunkedLoss",
    "ChunkedOutput",
    "ChunkedTuple",
    "CompensatedAdamW",
    "Divergence",
    "Entropy",
    "FabricSequenceParallelStrategy",
    "HeadInfo",
    "LossOptions",
    "LossSpikeReporter",
    "MeanLoss",
    "MemoryEstimate",
    "MetricsLogger",
    "ParallelGPTModule",
    "PerType",
    "PerTypeAccuracy",
    "Perplexity",
    "ProgressLogger",
    "PythonTextDataModule",
    "RunSummary",
    "SavePretrained",
    "SequenceAccuracy",
    "SequenceParallelStrategy",
    "TextDataModule",
    "TokenAccuracy",
    "TokenCount",
    "TokenMetric",
    "TokenStats",
    "UnsupportedModelError",
    "WordPerplexity",
    "backbone_info",
    "check_module",
    "chunk_backbone",
    "chunk_head",
    "chunked_cross_entropy",
    "distillation_loss",
    "document_attention",
    "estimate_memory",
    "global_mean_scales",
    "head_info",
    "kl_estimate",
    "linear_cross_entropy",
    "load_pretrained",
    "logit_chunks",
    "masked_whiten",
    "model_distillation",
    "model_logprobs",
    "model_soft_cross_entropy",
    "model_token_loss",
    "model_top_logprobs",
    "plot_memory",
    "separate_documents",
    "set_sampling_step",
    "soft_cross_entropy",
    "token_logprobs",
    "token_loss",
    "top_logprobs",
    "unchunk_backbone",
    "unchunk_head",
]  # fmt: skip

register_old_paths()
register_classes(globals())


def __getattr__(name: str) -> Any:
    # The data modules need tokenizers. The rest also works where that is missing.
    if name in ("PythonTextDataModule", "TextDataModule"):
        return getattr(importlib.import_module("lit_chunkce.data"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
