"""Tiny models, packed batches, and the same documents run alone."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

VOCAB = 41
ROWS, WIDTH = [[9, 3, 14], [5, 11]], 26  # the second row ends in padding
_SIZES = {
    "vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8,
    "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2,
}  # fmt: skip
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_OPTIONS = {
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 4, **_EXPERTS},
    "mixtral": _EXPERTS,
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 16, **_EXPERTS},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _LINEAR,
    "qwen3_next": {
        **_LINEAR, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
}  # fmt: skip


def tiny(model_type, attention=None, **options):
    sizes = _SIZES | _OPTIONS.get(model_type, {}) | options
    if model_type in ("gpt2", "bloom", "gptj"):
        del sizes["head_dim"]
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        return self.proj(F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1), is_causal=True)[:, 0])


class Block(nn.Module):
    def __init__(self, width, mlp):
        super().__init__()
        self.norm_1, self.attn, self.norm_2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = mlp(width)

    def forward(self, x):
        x = x + self.attn(self.norm_1(x))
        return x + self.mlp(self.norm_2(x))


def feed_forward(width, dropout=0.0):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * width, width))


class LitGPT(nn.Module):
    """Laid out as lit-gpt and nanoGPT are. It has learned positions, and takes no position_ids."""

    def __init__(self, mlp=feed_forward, width=8):
        super().__init__()
        blocks = nn.ModuleList(Block(width, mlp) for _ in range(2))
        self.transformer = nn.ModuleDict(
            {"wte": nn.Embedding(VOCAB, width), "wpe": nn.Embedding(64, width), "h": blocks}
        )
        self.lm_head = nn.Linear(width, VOCAB)

    def hidden(self, idx):
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(idx.shape[1], device=idx.device))
        for block in self.transformer.h:
            x = block(x)
        return x

    def forward(self, idx):
        return self.lm_head(self.hidden(idx))


def packed(rows=ROWS, width=WIDTH, seed=0):
    """As TextDataModule packs: the padding is a document of its own, with no labels."""
    ids, labels = torch.randint(3, VOCAB, (2, len(rows), width), generator=torch.Generator().manual_seed(seed))
    positions = torch.stack([torch.cat([torch.arange(n) for n in (*row, width - sum(row))]) for row in rows])
    for index, row in enumerate(rows):
        labels[index, sum(row) :] = -100
    return {"input_ids": ids, "shift_labels": labels, "position_ids": positions}


def documents(batch, rows=ROWS):
    """(ids, labels) of each, both [1, length]."""
    return [
        (ids[None], labels[None])
        for index, row in enumerate(rows)
        for ids, labels in zip(
            *(batch[name][index, : sum(row)].split(row) for name in ("input_ids", "shift_labels")), strict=True
        )
    ]


def logits_of(model, ids):
    output = model(ids)
    return getattr(output, "logits", output)


def loss_alone(model, pairs):
    logits = torch.cat([logits_of(model, ids)[0] for ids, _ in pairs])
    return F.cross_entropy(logits, torch.cat([labels[0] for _, labels in pairs]))


class Sizes(TorchDispatchMode):
    """The shape of every tensor that is made."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.shapes |= {tuple(leaf.shape) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
        return result


class Kernels(TorchDispatchMode):
    """Counts the attention kernels that run, by direction."""

    def __init__(self):
        super().__init__()
        self.forward = self.backward = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in func.__name__:
            self.backward += "backward" in func.__name__
            self.forward += "backward" not in func.__name__
        return func(*args, **(kwargs or {}))
