"""Fine-tune one model with float32 weights, with bfloat16 weights, and with those under torch's plain AdamW.

    python -m benchmarks.bfloat16_learning TEXT_FILE [--model NAME] [--steps N] [--tokens N] [--learning_rate R]

Prints each run's loss on held-out text as training goes on, and the share of the weights that have changed.
"""

import argparse
import logging
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_chunkce import ChunkedLMModule
from lit_chunkce.lightning.optimizer import DEFAULTS, decay_groups

aten = torch.ops.aten


class Float32Matmuls(TorchDispatchMode):
    """bfloat16 matmuls as a GPU does them, summed in float32 and rounded once. Most CPUs' own are very slow."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if op.overloadpacket not in (aten.mm, aten.addmm, aten.addmm_) or args[1].dtype != torch.bfloat16:
            return op(*args, **kwargs)
        out = args[0] if op.overloadpacket is aten.addmm_ else kwargs.pop("out", None)
        result = (torch.mm if op.overloadpacket is aten.mm else torch.addmm)(*(one.float() for one in args), **kwargs)
        return result.bfloat16() if out is None else out.copy_(result)


class PlainAdamW(ChunkedLMModule):
    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(decay_groups(self), **DEFAULTS | {"lr": self.learning_rate})


class HeldOutLoss(lightning.Callback):
    """From the model's full logits, so that it does not depend on this package."""

    def __init__(self, rows: torch.Tensor, every: int) -> None:
        self.rows, self.every, self.losses = rows, every, list[float]()

    @torch.no_grad()
    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step % self.every == 0:
            rows = self.rows.to(module.device)
            self.losses.append(float(F.cross_entropy(module.model(rows).logits[:, :-1].float().mT, rows[:, 1:])))

    on_train_start = on_train_batch_end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="In each step.")
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ids = AutoTokenizer.from_pretrained(options.model)(options.text.read_text()[:1_000_000]).input_ids
    rows = torch.tensor(ids[: len(ids) // options.tokens * options.tokens]).view(-1, options.tokens)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    every = max(1, options.steps // 4)
    print("held-out loss at step".ljust(28), *(f"{step:>7}" for step in range(0, options.steps + 1, every)), "changed")
    for name, dtype, kind in [
        ("float32", torch.float32, ChunkedLMModule),
        ("bfloat16", torch.bfloat16, ChunkedLMModule),
        ("bfloat16, torch's AdamW", torch.bfloat16, PlainAdamW),
    ]:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        before, held_out = [weight.detach().clone() for weight in model.parameters()], HeldOutLoss(rows[-2:], every)
        trainer = lightning.Trainer(
            devices=1, max_steps=options.steps, callbacks=[held_out], logger=False, enable_checkpointing=False,
            enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        module = kind(model, learning_rate=options.learning_rate, schedule="constant", warmup_steps=0)
        with Float32Matmuls() if trainer.strategy.root_device.type == "cpu" else nullcontext():
            trainer.fit(module, DataLoader([{"input_ids": row} for row in rows[:-2]]))
        pairs = zip(before, model.parameters(), strict=True)
        changed = sum(int((old != new).sum()) for old, new in pairs) / sum(map(torch.numel, before))
        print(name.ljust(28), *(f"{loss:7.3f}" for loss in held_out.losses), f"{changed:7.0%}", flush=True)


if __name__ == "__main__":
    main()
