"""Chunked cross-entropy for PyTorch Lightning and Fabric."""

from lit_chunkce.ops.functional import chunked_cross_entropy, distillation_loss, linear_cross_entropy, token_logprobs
from lit_chunkce.ops.on_policy import kl_estimate, masked_whiten
from lit_chunkce.ops.sampling import set_sampling_step
from lit_chunkce.ops.stats import TokenStats

__version__ = "0.1.0"
