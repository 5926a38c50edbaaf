"""Add the metrics and the monitor to a LightningModule that keeps its own loss."""

import torch
import torch.nn.functional as F
from lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from lit_chunkce import BackwardMemoryMonitor, BitsPerByte, MetricsLogger, Perplexity, PerTypeAccuracy, TokenAccuracy


class Bigram(LightningModule):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 256)
        self.perplexity = Perplexity()

    def training_step(self, batch):
        logits = self.table(batch["input_ids"])
        loss = F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["input_ids"][:, 1:])
        return {"loss": loss, "logits": logits}  # MetricsLogger reads the logits from here

    def validation_step(self, batch):
        logits = self.table(batch["input_ids"])
        self.perplexity.update(logits[:, :-1], batch["input_ids"][:, 1:])  # or feed and log a metric yourself
        self.log("val/perplexity", self.perplexity)
        return {"logits": logits}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.5)


def main():
    texts = {"letters": b"abcdefgh" * 4, "digits": b"31415926" * 4}
    rows = [{"input_ids": torch.tensor(list(text)), "type_ids": index} for index, text in enumerate(texts.values())]
    loader = DataLoader(rows * 16, batch_size=2)
    metrics = [TokenAccuracy(), TokenAccuracy(top_k=5), BitsPerByte([1] * 256), PerTypeAccuracy(list(texts))]
    callbacks = [MetricsLogger(metrics), BackwardMemoryMonitor()]
    trainer = Trainer(max_epochs=1, devices=1, callbacks=callbacks, logger=False, enable_checkpointing=False)
    trainer.fit(Bigram(), loader, loader)
    return trainer.callback_metrics


if __name__ == "__main__":
    print(main())
