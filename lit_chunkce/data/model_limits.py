"""Whether a model can take the rows: their tokens, and their positions."""

from torch import nn

from lit_chunkce.data.batches import RowDataset
from lit_chunkce.model.context import position_limit, rope_context, token_embedding, warn_beyond_context


def check_fits(model: nn.Module, rows: RowDataset, tokenizer_size: int) -> None:
    """Refuse data that the model cannot take. Its embeddings would only say "index out of range", or kill the GPU."""
    vocab, positions = getattr(token_embedding(model), "num_embeddings", 0), position_limit(model)
    if 0 < positions < max(rows.longest_window(), rows.longest_padding()):
        raise ValueError(f"seq_len={rows.seq_len} is more than the {positions} positions that the model has.")
    if 0 < vocab <= rows.largest_id():
        raise ValueError(
            f"The data has token {rows.largest_id()}, but the model has only {vocab} embeddings. "
            f"Use the model's own tokenizer, or give the model a vocabulary of {tokenizer_size}."
        )
    warn_beyond_context(rope_context(model), rows.longest_window())
