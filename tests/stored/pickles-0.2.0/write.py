"""Wrote objects.pt with release 0.2.0. Never run it with later code: the file stands for users' pickles."""

import sys

import lightning
import torch

import lit_chunkce as lc

assert lc.__version__ == "0.2.0"
torch.manual_seed(0)
ids = torch.randint(16, (2, 8))
batch = {"input_ids": ids, "type_ids": torch.tensor([0, 1]), "num_words": torch.tensor([2, 3])}
batch["num_chars"] = torch.tensor([7, 9])
batch["position_ids"] = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2], [0, 1, 2, 3, 0, 1, 2, 3]])

model = lc.chunk_head(lc.GPT(16, 4, 2, 1), label_smoothing=0.1, extra_stats=("rank", "entropy", "logsumexp"))
lc.chunk_backbone(model, chunk_size=4)
output = model(ids, labels=ids)
output.loss.backward()
gradient = model.embedding.weight.grad.clone()
model.zero_grad()
output.loss = output.loss.detach()

module = lc.ChunkedLMModule(
    lc.GPT(16, 4, 2, 1), types=["a", "b"], token_bytes=[1] * 16, z_loss=0.01, schedule="linear", warmup_steps=1,
    metrics=[lc.TokenAccuracy(3), lc.ByPosition(lc.MeanLoss(), [2])], learning_rate=0.1,
    chunk_backbone={"chunk_size": 4},
)  # fmt: skip
callbacks = {"monitor": lc.BackwardMemoryMonitor(), "progress": lc.ProgressLogger(), "summary": lc.RunSummary()}
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
loader = torch.utils.data.DataLoader([batch] * 3, batch_size=None)
lightning.Trainer(max_epochs=1, callbacks=list(callbacks.values()), **quiet).fit(module, loader)
module.zero_grad()

metrics = {
    "accuracy": lc.TokenAccuracy(), "top_3": lc.TokenAccuracy(3), "sequence": lc.SequenceAccuracy(),
    "loss": lc.MeanLoss(), "perplexity": lc.Perplexity(), "bits": lc.BitsPerByte([1, 2] * 8),
    "words": lc.WordPerplexity(), "characters": lc.CharacterPerplexity(), "entropy": lc.Entropy(),
    "tokens": lc.TokenCount(), "by_type": lc.PerType(lc.Perplexity(), ["a", "b"]),
    "accuracy_by_type": lc.PerTypeAccuracy(["a", "b"]), "by_position": lc.ByPosition(lc.MeanLoss(), [2]),
}  # fmt: skip
fields = {name: value for name, value in batch.items() if name not in ("input_ids", "position_ids")}
for metric in metrics.values():
    metric.update(output.stats, **fields)

objects = {
    "model": model, "module": module, "metrics": metrics, "output": output, "stats": output.stats, **callbacks,
    "options": lc.LossOptions(z_loss=0.5, memory_budget="1MiB"), "logger": lc.MetricsLogger([lc.TokenAccuracy()]),
    "hook": lc.ChunkedLMHook(z_loss=0.5, chunk_backbone=True), "saver": lc.SavePretrained(),
    "unused_module": lc.ChunkedLMModule(lc.GPT(16, 4, 1, 1), attend_across_documents=True, global_mean=False),
    "head_info": lc.head_info(model), "backbone_info": lc.backbone_info(model),
    "estimate": lc.estimate_memory(lc.GPT(16, 4, 1, 1), seq_len=16, batch_size=1),
}  # fmt: skip
expected = {
    "batch": batch, "loss": output.loss, "gradient": gradient, "module_loss": module.chunked_loss(batch).loss.detach(),
    "metrics": {name: metric.clone().compute() for name, metric in metrics.items()},
    "unused_module_loss": objects["unused_module"].chunked_loss(batch).loss.detach(),
}  # fmt: skip
torch.save(objects, f"{sys.argv[1]}/objects.pt")
trainer = lightning.Trainer(max_epochs=1, **quiet)
trainer.fit(module, loader, loader)
expected["logged"] = {name: value.item() for name, value in trainer.callback_metrics.items()}
torch.save(expected, f"{sys.argv[1]}/expected.pt")
