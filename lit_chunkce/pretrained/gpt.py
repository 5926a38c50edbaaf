"""A small GPT for the built-in configs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_chunkce._validation import check_integer
from lit_chunkce.packing.document_attention import document_attention


class GPT(nn.Module):
    """A pre-norm decoder with rotary positions. It returns logits, and knows nothing of chunking.

    Args:
        vocab_size: At least the tokenizer's. In a config, null takes it from the data.
        dim: The width of the hidden states.
        layers: The number of blocks.
        heads: The number of attention heads.
        tie_embeddings: Share one weight between the embedding and the head.

    Example:
        >>> import torch
        >>> GPT(vocab_size=100)(torch.zeros(2, 5, dtype=torch.long)).shape
        torch.Size([2, 5, 100])
    """

    def __init__(
        self,
        vocab_size: int | None = 32768,
        dim: int = 64,
        layers: int = 2,
        heads: int = 2,
        tie_embeddings: bool = True,
    ) -> None:
        super().__init__()
        if vocab_size is None:
            raise ValueError("Only a config can leave vocab_size open. Give GPT(vocab_size=data.count_vocabulary()).")
        for name, value in {"vocab_size": vocab_size, "dim": dim, "layers": layers, "heads": heads}.items():
            check_integer(name, value, low=1)
        if dim % (2 * heads):
            raise ValueError(f"dim must be a multiple of 2 * heads = {2 * heads}, got {dim}.")
        self.head_dim = dim // heads
        self.embedding = nn.Embedding(vocab_size, dim)
        self.blocks = nn.ModuleList(Block(dim, self.head_dim) for _ in range(layers))
        self.norm = nn.LayerNorm(dim)
        self.lm_head = nn.Linear(dim, vocab_size, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
        if tie_embeddings:
            self.lm_head.weight = self.embedding.weight

    def architecture(self) -> dict[str, int]:
        """The arguments that made this model. A checkpoint records them, since the weights do not show them all."""
        vocab_size, dim = self.embedding.num_embeddings, self.embedding.embedding_dim
        tied = self.lm_head.weight is self.embedding.weight
        sizes = {"vocab_size": vocab_size, "dim": dim, "layers": len(self.blocks), "heads": dim // self.head_dim}
        return sizes | {"tie_embeddings": tied}

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """The logits of the next token at each position.

        Args:
            input_ids: [batch, sequence].
            position_ids: [batch, sequence]. Where they start again a new document starts, and attention stays
                inside each document.

        Returns:
            [batch, sequence, vocabulary].
        """
        device = input_ids.device
        positions = torch.arange(input_ids.shape[1], device=device) if position_ids is None else position_ids
        rates = 10_000 ** -torch.linspace(0, 1, self.head_dim // 2, device=device, dtype=torch.float32)
        angles = positions[..., None, None] * rates  # [..., sequence, 1, head_dim / 2]
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden, angles, position_ids)
        return self.lm_head(self.norm(hidden))  # type: ignore[no-any-return]


class Block(nn.Module):
    """Attention and a feed-forward layer, each behind a norm."""

    def __init__(self, dim: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.attention_norm, self.mlp_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.query, self.key, self.value, self.out = (nn.Linear(dim, dim, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(dim, 4 * dim, bias=False), nn.Linear(4 * dim, dim, bias=False)

    def forward(self, hidden: Tensor, angles: Tensor, position_ids: Tensor | None) -> Tensor:
        hidden = hidden + self._attend(self.attention_norm(hidden), angles, position_ids)
        return hidden + self.feed_forward(hidden)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.mlp_norm(hidden))))  # type: ignore[no-any-return]

    def _attend(self, normed: Tensor, angles: Tensor, position_ids: Tensor | None) -> Tensor:
        # [batch, sequence, heads, head_dim]; under tensor parallelism, this rank's heads
        q, k, v = (layer(normed).unflatten(-1, (-1, self.head_dim)) for layer in (self.query, self.key, self.value))
        q, k, v = (x.transpose(1, 2) for x in (_rotate(q, angles), _rotate(k, angles), v))
        attended = document_attention(q, k, v, position_ids).transpose(1, 2)
        return self.out(attended.reshape(*normed.shape[:2], -1))  # type: ignore[no-any-return]


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary embedding."""
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)
