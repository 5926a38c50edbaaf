"""Notice when sharding has untied a head from its embedding, which PyTorch does silently."""

from torch import nn

from lit_chunkce.heads.errors import unsupported
from lit_chunkce.heads.find import head_at, unwrap, walk
from lit_chunkce.ops.sharding import is_dtensor

Ties = list[tuple[str, str]]


def find_ties(model: nn.Module) -> Ties:
    """The paths of each linear layer and embedding that share a weight."""
    weights = [(path, module, module._parameters.get("weight")) for path, module in walk(model)]
    embeddings = {id(weight): path for path, module, weight in weights if isinstance(module, nn.Embedding)}
    return [
        (path, embeddings[id(weight)])
        for path, module, weight in weights
        if isinstance(module, nn.Linear) and weight is not None and id(weight) in embeddings
    ]


def check_ties(model: nn.Module, ties: Ties) -> None:
    for paths in ties:
        try:
            head, embedding = (unwrap(head_at(model, path))._parameters.get("weight") for path in paths)
        except ValueError:  # the user has replaced a part of the model
            continue
        if (
            head is not None
            and embedding is not None
            and head is not embedding
            and any(map(is_dtensor, (head, embedding)))
        ):
            raise unsupported(
                type(unwrap(model)).__name__,
                f"{paths[0]!r} was tied to {paths[1]!r}, and sharding has untied them. Split both by vocabulary and "
                "tie them again; with FSDP, put both in one unit.",
            )
