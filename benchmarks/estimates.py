"""``estimate_memory`` against the peak that the monitor measures in a real Trainer's second step.

python -m benchmarks.estimates [--device cuda] [--lengths 256 1024 2048] [--models Llama GPT-2] [--features plain]
"""

import argparse
import gc
import logging
import warnings

import torch
import torch.nn.functional as F
from lightning import Trainer

import lit_chunkce as lc
from benchmarks.measure import table
from lit_chunkce.backbone.api import chunk_backbone
from lit_chunkce.estimate.api import estimate_memory

VOCAB = 4096
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 4096}
_GATED = _SIZES | {"intermediate_size": 224, "num_key_value_heads": 1, "head_dim": 32}
MODELS = {
    "GPT": None,
    "Llama": ("llama", _GATED),
    "Qwen3": ("qwen3", _GATED),
    "Gemma 2": ("gemma2", _GATED | {"sliding_window": 128}),
    "GPT-2": ("gpt2", _SIZES),
    "GPT-NeoX": ("gpt_neox", _SIZES | {"intermediate_size": 256}),
    "OPT": ("opt", _SIZES | {"ffn_dim": 256, "word_embed_proj_dim": 64}),
}
FEATURES = {
    "plain": {"plain": True},
    "chunked head": {},
    "packed": {"documents": 4},
    "backbone": {"backbone": {}},
    "no checkpoint": {"backbone": {"checkpoint": False}},
    "offload": {"backbone": {"offload": True}},
    "LoRA": {"lora": True},
    "bf16-mixed": {"precision": "bf16-mixed"},
    "accumulation": {"accumulate": 2},
}


class PlainLoss(lc.ChunkedLMModule):
    def training_step(self, batch, batch_idx=0):
        ids = batch["input_ids"]
        if not isinstance(self.model, lc.GPT):
            return self.model(ids, labels=ids, use_cache=False).loss
        return F.cross_entropy(self.model(ids).flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def make_model(name, lora=False):
    if MODELS[name] is None:
        model = lc.GPT(VOCAB)
    else:
        from transformers import AutoConfig, AutoModelForCausalLM

        kind, sizes = MODELS[name]
        config = AutoConfig.for_model(kind, vocab_size=VOCAB, bos_token_id=2, eos_token_id=2, **sizes)
        model = AutoModelForCausalLM.from_config(config)
    if lora:
        from peft import LoraConfig, get_peft_model

        targets = ["query", "up"] if name == "GPT" else "all-linear"
        model = get_peft_model(model, LoraConfig(r=8, target_modules=targets))
    return model


def compare(
    name, length, device="cpu", plain=False, documents=1, backbone=None, lora=False, precision="32-true", accumulate=1
):
    """(estimated, measured) MiB."""
    model = make_model(name, lora)
    estimate = estimate_memory(
        model, seq_len=length, device=device, precision=precision, chunk_head=not plain, documents=documents,
        chunk_backbone=False if backbone is None else backbone, accumulate_grad_batches=accumulate,
    )  # fmt: skip
    if backbone is not None:
        chunk_backbone(model, **backbone)
    batch = {"input_ids": torch.randint(3, VOCAB, (1, length))}
    if documents > 1:
        batch["position_ids"] = (torch.arange(length) % (length // documents))[None]
    monitor = lc.BackwardMemoryMonitor(every_n_steps=1)
    trainer = Trainer(
        accelerator=device, devices=1, precision=precision, accumulate_grad_batches=accumulate, max_epochs=1,
        callbacks=[monitor], logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False,
    )  # fmt: skip
    gc.collect()
    loader = torch.utils.data.DataLoader([batch] * 2 * accumulate, batch_size=None)
    trainer.fit((PlainLoss if plain else lc.ChunkedLMModule)(model), loader)
    first, second = monitor.history
    # What else the process held at the start, such as another run's leftovers, is no part of this step.
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 2**20
    return estimate.peak_mib, second["peak_mib"] - (first["baseline_mib"] - weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 1024, 2048])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--features", nargs="+", default=list(FEATURES), choices=FEATURES)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = []
    for name in args.models:
        cells = []
        for feature in args.features:
            pairs = [compare(name, length, args.device, **FEATURES[feature]) for length in args.lengths]
            cells.append(f"{100 * max((estimated / measured - 1 for estimated, measured in pairs), key=abs):+.1f}")
        rows.append([name, *cells])
        print(rows[-1], flush=True)
    print(f"\nThe estimate's largest error in percent, of those at {args.lengths} tokens\n")
    print(table(["Model", *args.features], rows))


if __name__ == "__main__":
    main()
