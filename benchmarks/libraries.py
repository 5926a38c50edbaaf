"""Language models of other libraries, each chunked with one line. ``benchmarks.architectures`` runs those installed.

lit-gpt pins versions that this package rules out, so install it with ``pip install --no-deps litgpt``.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCAB = 200


class Case(NamedTuple):
    model: nn.Module
    plain: Callable[[Any, Tensor], Tensor]  # the loss as the library's own examples take it
    chunked: Callable[[Any, Tensor], Any] = lambda model, tokens: model(tokens, labels=tokens)
    arguments: dict[str, Any] = {}  # noqa: RUF012 (for chunk_head, and never changed)


def _next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:])


def litgpt(kind: str, chunk_size: int = 0, **options: Any) -> Case:
    module = importlib.import_module(f"litgpt.{kind}")
    config = module.Config(block_size=16, padded_vocab_size=VOCAB, n_layer=1, n_head=2, n_embd=16, **options)
    model = module.GPT(config)
    for parameter in model.lm_head.parameters():
        nn.init.normal_(parameter.requires_grad_(), std=0.3)

    def plain(model: Any, tokens: Tensor) -> Tensor:
        logits = model(tokens, lm_head_chunk_size=chunk_size)
        return _next_token_loss(torch.cat(logits, 1) if chunk_size else logits, tokens)

    return Case(model, plain, lambda model, tokens: model(tokens, labels=tokens, lm_head_chunk_size=chunk_size))


def x_transformers(wrapped: bool = True, **options: Any) -> Case:
    from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

    layers = Decoder(dim=16, depth=1, heads=2, attn_dim_head=8)
    model = TransformerWrapper(num_tokens=VOCAB, max_seq_len=256, attn_layers=layers, **options)
    if wrapped:
        return Case(AutoregressiveWrapper(model), lambda model, tokens: model(tokens))
    return Case(model, lambda model, tokens: _next_token_loss(model(tokens), tokens))


def demo_transformer() -> Case:
    from lightning.pytorch.demos import Transformer

    return Case(
        Transformer(VOCAB, 16, 2, 16, 1, dropout=0.0),
        lambda model, tokens: F.nll_loss(model(tokens[:, :-1], tokens[:, 1:]), tokens[:, 1:].flatten()),
        lambda model, tokens: model(tokens[:, :-1], tokens[:, 1:]),
        {"label_argument": "target"},
    )


def demo_lstm() -> Case:
    from lightning.pytorch.demos.lstm import SimpleLSTM

    return Case(
        SimpleLSTM(VOCAB, 16, 16, 1, dropout=0.0),
        lambda model, tokens: F.nll_loss(model(tokens[:, :-1], model.init_hidden(2))[0], tokens[:, 1:].flatten()),
        lambda model, tokens: model(tokens[:, :-1], model.init_hidden(2), shift_labels=tokens[:, 1:]),
    )


CASES: dict[str, dict[str, Callable[[], Case]]] = {
    "litgpt": {
        "GPT": functools.partial(litgpt, "model"),
        "GPT, softcap, lm_head_chunk_size": functools.partial(litgpt, "model", 5, final_logit_softcapping=2.0),
        "LoRA, idle on the head": functools.partial(litgpt, "lora", lora_r=2, lora_query=True),
        "LoRA on the head": functools.partial(litgpt, "lora", 5, lora_r=2, lora_head=True),
        "adapter": functools.partial(litgpt, "adapter"),
        "adapter v2": functools.partial(litgpt, "adapter_v2"),
    },
    "x_transformers": {
        "TransformerWrapper": functools.partial(x_transformers, wrapped=False),
        "AutoregressiveWrapper": x_transformers,
        "tie_embedding": functools.partial(x_transformers, tie_embedding=True),
        "tie_embedding, unwrapped": functools.partial(x_transformers, wrapped=False, tie_embedding=True),
        "sigsoftmax_logits": functools.partial(x_transformers, sigsoftmax_logits=True),
        "mixture_of_softmax": functools.partial(x_transformers, mixture_of_softmax=True),
    },
    "lightning": {"demo Transformer": demo_transformer, "demo LSTM": demo_lstm},
}


def installed_cases() -> Iterator[tuple[str, str, Callable[[], Case]]]:
    for library, cases in CASES.items():
        if importlib.util.find_spec(library):
            yield from ((library, name, make) for name, make in cases.items())
