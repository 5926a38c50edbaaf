"""Train one model with the plain and with the chunked loss, and draw the memory of both.

python examples/memory_picture.py docs/memory.png
"""

import gc
import sys

import torch
import torch.nn.functional as F
from lightning import Trainer, seed_everything
from torch.utils.data import DataLoader

from lit_chunkce import GPT, BackwardMemoryMonitor, ChunkedLMModule, plot_memory


class PlainLoss(ChunkedLMModule):
    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return F.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())


def monitored_fit(module_class, tokens, vocab_size, steps):
    seed_everything(0)
    rows = torch.randint(vocab_size, (steps, tokens + 1))
    monitor = BackwardMemoryMonitor(every_n_steps=1)
    trainer = Trainer(max_epochs=1, devices=1, callbacks=[monitor], logger=False, enable_checkpointing=False)
    trainer.fit(module_class(GPT(vocab_size, heads=1)), DataLoader([(row[:-1], row[1:]) for row in rows]))
    return monitor.peak_mib, monitor.history  # not the monitor: Lightning gives a callback a reference to the module


def main(path, tokens=4096, vocab_size=32768, steps=4):
    histories = {}
    for title, module_class in {"Plain loss": PlainLoss, "lit_chunkce": ChunkedLMModule}.items():
        gc.collect()  # a Trainer and its module refer to each other, so the last run's would still count
        peak, history = monitored_fit(module_class, tokens, vocab_size, steps)
        histories[f"{title}: peak {peak:,.0f} MiB"] = history
    plot_memory(histories, path)
    return histories


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "memory.png")
