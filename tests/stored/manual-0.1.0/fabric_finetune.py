"""A complete Fabric fine-tuning loop, with metrics and the memory monitor.

python examples/fabric_finetune.py chat.jsonl --model HuggingFaceTB/SmolLM2-135M --output finetuned
"""

import argparse
import itertools

import torch
from lightning import Fabric
from torchmetrics import MetricCollection

import lit_chunkce as lc


def finetune(source, name, output, steps=100, accumulate=2, seq_len=1024, learning_rate=5e-5, **fabric_options):
    monitor = lc.BackwardMemoryMonitor(every_n_steps=10)
    fabric = Fabric(callbacks=[monitor], **fabric_options)
    lc.ChunkedLMHook().attach(fabric)
    fabric.launch()
    fabric.seed_everything(0)

    data = lc.TextDataModule({"mine": source}, tokenizer=name, seq_len=seq_len, val_fraction=0)
    with fabric.rank_zero_first(local=True):
        data.prepare_data()
    data.setup("fit")
    loader = data.train_dataloader()
    batches = (fabric.to_device(batch) for _ in itertools.count() for batch in loader)

    pretrained = lc.load_pretrained(name)
    model, optimizer = fabric.setup(pretrained, torch.optim.AdamW(pretrained.parameters(), lr=learning_rate))
    metrics = MetricCollection([lc.MeanLoss(), lc.TokenAccuracy(), lc.BitsPerByte(data.token_bytes)]).to(fabric.device)

    history = []
    for step in range(steps):
        window = list(itertools.islice(batches, accumulate))
        for batch, scale in zip(window, lc.global_mean_scales(window), strict=True):
            inputs = {key: value for key, value in batch.items() if key != "type_ids"}
            out = model(**inputs, use_cache=False)  # with a cache, attention would cross packed documents
            fabric.backward(out.loss * scale)
            metrics.update(out.stats)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        history.append({key: round(value.item(), 3) for key, value in metrics.compute().items()})
        metrics.reset()
        fabric.print(f"step {step}: {history[-1]}, memory peak {monitor.peak_mib:,.0f} MiB")

    if fabric.is_global_zero:
        pretrained.save_pretrained(output)
        data.tokenizer.save_pretrained(output)
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a file, folder or glob of .txt or .jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--output", default="finetuned")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    finetune(args.source, args.model, args.output, args.steps, devices=1)
