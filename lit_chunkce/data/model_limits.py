"""Refuse data that the model cannot take. Its embeddings would only say "index out of range", or kill the GPU."""

from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn

from lit_chunkce.data.batches import RowDataset


def check_fits(model: nn.Module, vocab_size: int, rows: RowDataset) -> None:
    words, positions = _limits(model)
    for layout in filter(len, rows.layouts):
        lengths = layout.windows[:, 3] - layout.windows[:, 1]
        padding = rows.seq_len - np.add.reduceat(lengths, layout.bounds[:-1]).min() if rows.packed else 0
        if 0 < positions < max(lengths.max(), padding):
            raise ValueError(f"seq_len={rows.seq_len} is more than the {positions} positions that the model has.")
        if 0 < words < vocab_size and (token := int(layout.cache.tokens.max())) >= words:
            raise ValueError(
                f"The data has token {token}, but the model has only {words} embeddings. "
                f"Use the model's own tokenizer, or give the model a vocabulary of {vocab_size}."
            )


def _limits(model: Any) -> tuple[int, int]:
    """The model's words and positions, each 0 if it is unknown or no hard limit."""
    tokens = getattr(model, "embedding", None)
    with suppress(AttributeError, NotImplementedError):
        tokens = model.get_input_embeddings()
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    others = [part for part in model.modules() if isinstance(part, nn.Embedding) and part is not tokens]
    learned = any(0 <= table.num_embeddings - positions <= 2 for table in others)  # some have two rows to spare
    return tokens.num_embeddings if isinstance(tokens, nn.Embedding) else 0, positions if learned else 0
