"""Time the heads that people really have, through ``chunk_head``, against the bare matmuls that each needs.

python -m benchmarks.heads [--tokens N] [--rounds N] [--only LoRA]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import peft
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor, nn

from lit_chunkce import chunk_head, head_info

WIDTH, VOCAB = 768, 50_257


class HeadOnly(nn.Module):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.lm_head, self.unused = head, nn.Linear(1, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)


class Casting(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight.to(hidden.dtype))


def models() -> dict[str, tuple[nn.Module, bool]]:
    """Each model, and whether its whole weight is trained."""

    def linear() -> nn.Module:
        return nn.Linear(WIDTH, VOCAB, bias=False)

    def adapted(**options: list[str]) -> nn.Module:
        config = peft.LoraConfig(r=16, init_lora_weights=False, **options)
        return peft.get_peft_model(HeadOnly(linear()), config).get_base_model()

    return {
        "nn.Linear": (HeadOnly(linear()), True),
        "LoRA, rank 16": (adapted(target_modules=["lm_head"]), False),
        "modules_to_save": (adapted(target_modules=["unused"], modules_to_save=["lm_head"]), True),
        "a casting wrapper": (HeadOnly(Casting(WIDTH, VOCAB, bias=False)), True),
        "accelerate's hook": (HeadOnly(add_hook_to_module(linear(), AlignDevicesHook("cpu"))), True),
    }


def bare_matmuls(hidden: Tensor) -> dict[bool, Callable[[], object]]:
    """Into buffers that exist already, by whether the weight is trained."""
    weight, logits = torch.randn(VOCAB, WIDTH), torch.zeros(VOCAB, len(hidden))
    hidden_grad, weight_grad = torch.zeros_like(hidden), torch.zeros_like(weight)

    def frozen() -> Tensor:
        torch.mm(weight, hidden.T, out=logits)
        return torch.mm(logits.T, weight, out=hidden_grad)

    return {False: frozen, True: lambda: (frozen(), torch.mm(logits, hidden, out=weight_grad))}


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the heads with this in their name")
    args = parser.parse_args()
    hidden, labels = torch.randn(args.tokens, WIDTH, requires_grad=True), torch.randint(VOCAB, (args.tokens,))
    bare = bare_matmuls(hidden.detach())
    for name, (model, trained) in models().items():
        if args.only not in name:
            continue
        chunk_head(model, "lm_head")

        def step(model: nn.Module = model) -> None:
            model.zero_grad()
            model(hidden, shift_labels=labels).loss.backward()

        ratios = [seconds(step) / seconds(bare[trained]) for _ in range(1 + args.rounds)][1:]
        print(f"{name:<20}{statistics.median(ratios):.2f} x bare, {head_info(model).last_pass} pass", flush=True)


if __name__ == "__main__":
    main()
