"""The smallest use: a backbone, a head, and ``hidden_states``."""

import torch
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lit_chunkce import ChunkedLMModule


class TinyLM(ChunkedLMModule):
    def __init__(self, vocab_size=256, dim=32, **options):
        super().__init__(**options)
        self.embedding = nn.Embedding(vocab_size, dim)
        self.backbone = nn.GRU(dim, dim, batch_first=True)
        self.lm_head = nn.Linear(dim, vocab_size, bias=False)

    def hidden_states(self, batch):
        return self.backbone(self.embedding(batch["input_ids"]))[0]


def main():
    rows = torch.tensor(list(b"The logits never exist, so they take no memory. " * 32)).view(-1, 48)
    loader = DataLoader([{"input_ids": row} for row in rows], batch_size=4)
    trainer = Trainer(max_epochs=4, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(TinyLM(token_bytes=[1] * 256, learning_rate=0.03), loader, loader)
    return trainer.callback_metrics


if __name__ == "__main__":
    print(main())
