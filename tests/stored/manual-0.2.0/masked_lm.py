"""A masked language model with a sentence-order loss beside it. Each loss is logged."""

import torch
import torch.nn.functional as F
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lit_chunkce import ChunkedLMModule

MASK, LENGTH = 0, 16


class MaskedLM(ChunkedLMModule):
    def __init__(self, vocab_size=64, dim=32, **options):
        super().__init__(causal=False, **options)
        self.embedding, self.positions = nn.Embedding(vocab_size, dim), nn.Parameter(torch.randn(LENGTH, dim))
        self.encoder = nn.TransformerEncoderLayer(dim, nhead=2, dim_feedforward=64, dropout=0.0, batch_first=True)
        self.lm_head, self.order_head = nn.Linear(dim, vocab_size), nn.Linear(dim, 2)

    def hidden_states(self, batch):
        if "hidden" in batch:  # training_step needs them twice, and encodes once
            return batch["hidden"]
        return self.encoder(self.embedding(batch["input_ids"]) + self.positions)

    def training_step(self, batch, batch_idx):
        hidden = self.hidden_states(batch)
        order_loss = F.cross_entropy(self.order_head(hidden[:, 0]), batch["swapped"])
        masked_loss = self.chunked_loss({**batch, "hidden": hidden}).loss
        self.log_dict({"train/masked_loss": masked_loss, "train/order_loss": order_loss})
        return masked_loss + order_loss


def example(swapped):
    tokens = torch.arange(1, LENGTH + 1).roll(LENGTH // 2 * swapped)
    hidden = torch.rand(LENGTH) < 0.25
    return {
        "input_ids": tokens.masked_fill(hidden, MASK),
        "labels": tokens.masked_fill(~hidden, -100),
        "swapped": swapped,
    }


def main():
    loader = DataLoader([example(index % 2) for index in range(480)], batch_size=16)
    trainer = Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(MaskedLM(learning_rate=0.02), loader)
    return trainer.callback_metrics


if __name__ == "__main__":
    print(main())
