"""Tiny models, batches and a quiet Trainer."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn

from lit_chunkce import ChunkedLMModule

VOCAB, WIDTH = 37, 8


class Plain(nn.Module):
    """Returns logits, as lit-gpt's model does."""

    def __init__(self, tied=False, after=None, head=None):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.lm_head, self.after = head or nn.Linear(WIDTH, VOCAB, bias=not tied), after
        if tied:
            self.lm_head.weight = self.embedding.weight

    def hidden(self, idx):
        return self.mix(self.embedding(idx)).tanh()

    def forward(self, idx):
        logits = self.lm_head(self.hidden(idx))
        return self.after(logits) if self.after else logits


class Nano(Plain):
    """Computes its own loss on shifted targets, as nanoGPT does."""

    def forward(self, idx, targets=None):
        if targets is None:
            return self.lm_head(self.hidden(idx)[:, [-1], :]), None
        logits = self.lm_head(self.hidden(idx))
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


class Subclassed(ChunkedLMModule):
    def __init__(self, tied=False, **options):
        super().__init__(**options)
        plain = Plain(tied)
        self.embedding, self.mix, self.lm_head = plain.embedding, plain.mix, plain.lm_head

    def hidden_states(self, batch):
        return self.mix(self.embedding(batch["input_ids"])).tanh()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5)


SGD = {"optimizer": sgd, "schedule": "constant", "warmup_steps": 0}


def make_batch(targets=None, rows=2, length=10, seed=None):
    """``targets`` is how many tokens count."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    input_ids = torch.randint(VOCAB, (rows, length), generator=generator)
    labels = input_ids.clone()
    if targets is not None:
        labels[:, 1:] = labels[:, 1:].masked_fill(torch.arange(rows * (length - 1)).view(rows, -1) >= targets, -100)
    return {"input_ids": input_ids, "labels": labels, "type_ids": torch.arange(rows) % 2}


def joined(batches):
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def causal_loss(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], **options)


def train_plainly(model, windows, clip=None, extra=None):
    """One process, one joined batch a step, full logits."""
    optimizer = sgd(model.parameters())
    for window in windows:
        batch = joined(window)
        optimizer.zero_grad()
        count = (batch["labels"][:, 1:] >= 0).sum().clamp(min=1)
        loss = causal_loss(model(batch["input_ids"]), batch["labels"], reduction="sum") / count
        if extra:
            loss = loss + sum(extra(model, part) * (part["labels"][:, 1:] >= 0).sum() for part in window) / count
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **quiet, **options})


def tiny_llama(vocab=VOCAB, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab, initializer_range=0.3, **sizes | options))
