"""Tiny models and batches for sequence parallelism, and plain PyTorch on each document alone."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

import lit_chunkce as lc
from tests.toys import VOCAB, sgd

WIDTH = 16


def pretrained(kind, **options):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCAB, initializer_range=0.3, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


class Block(nn.Module):
    def __init__(self, heads=4, window=None, mixer=None):
        super().__init__()
        self.qkv, self.heads, self.window, self.mixer = nn.Linear(WIDTH, 3 * WIDTH), heads, window, mixer
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, hidden, positions=None):
        q, k, v = self.qkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        hidden = hidden + lc.document_attention(q, k, v, positions, window=self.window).transpose(1, 2).flatten(2)
        return self.mlp(hidden if self.mixer is None else self.mixer(hidden))


class Own(lc.ChunkedLMModule):
    """``extra`` makes a loss from the hidden states. With ``copies``, attention gets a copy of the positions."""

    def __init__(self, extra=None, copies=False, block=None, **options):
        super().__init__(**options)
        self.embedding, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(128, WIDTH)
        self.blocks = nn.ModuleList([Block(**block or {}), Block(window=3)])
        self.lm_head, self.extra, self.copies = nn.Linear(WIDTH, VOCAB), extra, copies

    def hidden_states(self, batch):
        positions = batch["position_ids"]
        hidden = self.embedding(batch["input_ids"]) + self.places(positions)
        for block in self.blocks:
            hidden = block(hidden, positions.clone() if self.copies else None)
        return hidden if self.extra is None else (hidden, {"penalty": self.extra(hidden)})

    def plain(self, ids):
        hidden = self.hidden_states({"input_ids": ids, "position_ids": torch.arange(ids.shape[1])[None]})
        return self.lm_head(hidden if self.extra is None else hidden[0])


class WithLoss(nn.Module):
    """``finish(logits, hidden, targets)`` makes its output."""

    def __init__(self, finish):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCAB, WIDTH), nn.ModuleList([Block()])
        self.lm_head, self.finish = nn.Linear(WIDTH, VOCAB), finish

    def forward(self, input_ids, position_ids=None, labels=None):
        hidden = self.blocks[0](self.embedding(input_ids), position_ids)
        logits = self.lm_head(hidden)
        return logits if labels is None else self.finish(logits, hidden, labels)


def make_batch(rows, seed, packed=True, first_target=0):
    """``rows`` are the lengths of each row's documents. Labels before ``first_target`` do not count."""
    ids = torch.randint(VOCAB, (len(rows), sum(rows[0])), generator=torch.Generator().manual_seed(seed))
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < first_target, -100)
    batch = {"input_ids": ids, "labels": labels, "num_bytes": torch.full((len(rows),), 50)}
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return batch | {"position_ids": positions} if packed else batch


def mixed_batches():
    """Eight kinds of batch. No length but one is a multiple of 2, and a document starts at a cut."""
    padded = make_batch([[13], [13]], 5, packed=False)
    padded["attention_mask"] = (torch.arange(13) < torch.tensor([[13], [9]])).long()
    return [
        make_batch([[5, 11, 3], [10, 9]], 0),
        make_batch([[19]], 1, first_target=16),  # only the last slice has targets
        make_batch([[16], [16]], 2, packed=False),
        make_batch([[2, 15], [17]], 3),
        make_batch([[3]], 4),  # too short to cut
        padded,
        make_batch([[7, 2]], 6, first_target=9),  # no target at all
        make_batch([[1, 8, 12]], 7),
    ]


def documents(batch):
    """(row, the slice of its tokens) for each document."""
    for row, ids in enumerate(batch["input_ids"]):
        seen = batch["attention_mask"][row].nonzero()[:, 0].tolist() if "attention_mask" in batch else range(len(ids))
        starts = (batch["position_ids"][row] == 0).nonzero()[:, 0].tolist() if "position_ids" in batch else [seen[0]]
        yield from ((row, slice(*ends)) for ends in itertools.pairwise([*starts, seen[-1] + 1]))


def plain_logits(model, batch):
    """[rows, length, vocabulary]: the logits that predict each label, and which labels count."""
    logits = torch.zeros(*batch["labels"].shape, VOCAB)
    counted = torch.zeros_like(batch["labels"], dtype=torch.bool)
    for row, span in documents(batch):
        output = getattr(model, "plain", model)(batch["input_ids"][row, span][None])
        logits[row, span.start + 1 : span.stop] = getattr(output, "logits", output)[0, :-1]
        counted[row, span.start + 1 : span.stop] = True
    return logits, counted & (batch["labels"] >= 0)


def plain_nll(model, batch):
    logits, counted = plain_logits(model, batch)
    return F.cross_entropy(logits.transpose(1, 2), batch["input_ids"], reduction="none") * counted, counted


def train_plainly(model, windows, clip):
    optimizer = sgd([weight for weight in model.parameters() if weight.requires_grad])
    for window in windows:
        results = [plain_nll(model, batch) for batch in window]
        optimizer.zero_grad()
        (sum(nll.sum() for nll, _ in results) / sum(counted.sum() for _, counted in results)).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
    return model
