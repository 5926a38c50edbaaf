"""Direct preference optimisation on log-probabilities. Plain code would hold four sets of logits.

The two answers of a pair have one prompt, which ``share_prefixes`` computes once.
"""

import copy

import torch
import torch.nn.functional as F

from lit_chunkce import GPT, chunk_head, model_logprobs


def dpo_loss(policy, reference, input_ids, labels, beta=0.1):
    """The first half of the rows are the chosen answers, and the second half the rejected ones."""
    with torch.no_grad():
        before = model_logprobs(reference, input_ids, labels=labels).sum(1)
    chosen, rejected = (model_logprobs(policy, input_ids, labels=labels).sum(1) - before).chunk(2)
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def main(steps=10):
    policy = chunk_head(GPT(vocab_size=256, dim=32, layers=1), share_prefixes=True)
    reference = copy.deepcopy(policy).requires_grad_(False)
    input_ids = torch.tensor([list(b"2+2= four"), list(b"2+2= five")])
    labels = input_ids.clone()
    labels[:, :5] = -100  # the prompt
    optimizer, losses = torch.optim.AdamW(policy.parameters(), lr=0.01), []
    for _ in range(steps):
        loss = dpo_loss(policy, reference, input_ids, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(main())
