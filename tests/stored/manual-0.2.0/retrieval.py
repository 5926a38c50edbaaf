"""In-batch retrieval: the passages of all ranks are the "vocabulary", and each query's label is its own passage."""

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from lit_chunkce import TokenAccuracy, linear_cross_entropy

SCALE = 20.0


class Retriever(LightningModule):
    def __init__(self, vocab_size=100, dim=16):
        super().__init__()
        self.queries, self.passages = nn.EmbeddingBag(vocab_size, dim), nn.EmbeddingBag(vocab_size, dim)
        self.top_5 = TokenAccuracy(top_k=5)

    def embed(self, tower, tokens):
        return F.normalize(tower(tokens), dim=-1)

    def retrieve(self, queries, passages):
        """Every rank needs the same number of passages."""
        keys, labels = self.embed(self.passages, passages), torch.arange(len(queries), device=queries.device)
        if dist.is_initialized():
            keys = torch.cat(torch.distributed.nn.all_gather(keys))  # this gather carries gradients back
            labels += dist.get_rank() * len(passages)
        hidden = self.embed(self.queries, queries)
        return linear_cross_entropy(hidden, keys, labels, logit_scale=SCALE, return_stats=True, extra_stats=["rank"])

    def training_step(self, batch):
        loss, stats = self.retrieve(*batch)
        self.top_5(stats)
        self.log("train/top_5_accuracy", self.top_5)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def pairs(batch_size, batches=60):
    """Each query is three of its passage's four words."""
    passages = torch.randint(100, (batch_size * batches, 4))
    return DataLoader([(passage[:3], passage) for passage in passages], batch_size=batch_size)


def main():
    trainer = Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(Retriever(), pairs(64))
    return trainer.callback_metrics


if __name__ == "__main__":
    print(main())
