"""GRPO on a tiny model, which learns to count upwards. Each update takes three matmuls in the head, and no logits.

python examples/grpo.py
"""

import torch
from torch import Tensor, nn

from lit_chunkce import kl_estimate, token_logprobs, token_loss

VOCAB, WIDTH, PROMPTS, GROUP, LENGTH = 8, 32, 8, 8, 6


def objective(logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """One token's loss: the clipped policy ratio, and a penalty for leaving the reference model."""
    ratio = (logprobs - old_logprobs).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return 0.02 * kl_estimate(reference_logprobs, logprobs) - gain


def main(steps: int = 30) -> list[float]:
    torch.manual_seed(0)
    # The smallest language model: the next token depends on the last one. Any backbone and head would do.
    backbone, head, reference_backbone, reference_head = (
        layer for _ in range(2) for layer in (nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False))
    )
    reference_backbone.load_state_dict(backbone.state_dict())
    reference_head.load_state_dict(head.state_dict())
    optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], lr=0.01)

    history = []
    for _ in range(steps):
        with torch.no_grad():
            tokens = torch.arange(PROMPTS).repeat_interleave(GROUP)[:, None]  # a group of answers for each prompt
            for _ in range(LENGTH):
                tokens = torch.cat([tokens, torch.multinomial(head(backbone(tokens[:, -1])).softmax(-1), 1)], 1)
            inputs, labels = tokens[:, :-1], tokens[:, 1:]
            rewards = (labels == (inputs + 1) % VOCAB).float().mean(1).view(PROMPTS, GROUP)
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
            advantages = advantages.view(-1, 1).expand_as(labels)
            old = token_logprobs(backbone(inputs), head.weight, labels)
            reference = token_logprobs(reference_backbone(inputs), reference_head.weight, labels)
        for _ in range(2):
            optimizer.zero_grad()
            token_loss(backbone(inputs), head.weight, labels, objective, old, reference, advantages).backward()
            optimizer.step()
        history.append(float(rewards.mean()))
    print(f"The mean reward went from {history[0]:.2f} to {history[-1]:.2f}.")
    return history


if __name__ == "__main__":
    main()
