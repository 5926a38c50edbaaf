"""The FLOPs that a model needs for a batch, as MFU counts them: matmuls and attention, with no recomputation.

A matmul costs the same again for each of its two gradients that is needed. The model is looked at once. A batch then
costs a few sums over its layout, and none waits for the device.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.fabric.utilities import throughput
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_chunkce._compat.transformers_attention import pretrained_modules
from lit_chunkce._untraced import uncompiled
from lit_chunkce.batch import Batch
from lit_chunkce.head.find import head_paths, part_at
from lit_chunkce.lightning.requests import RequestPath
from lit_chunkce.model.copy import copy_module
from lit_chunkce.model.trial import trial
from lit_chunkce.model.wrappers import unwrap
from lit_chunkce.packing.api import whole_rows
from lit_chunkce.packing.plan import Plan
from lit_chunkce.packing.prefixes import Branches
from lit_chunkce.packing.running import Step, running
from lit_chunkce.scoring.calls import call_for, is_encoder_decoder


class _Work(NamedTuple):
    """Each "token", each "target", or each pair in attention that is "full", "sliding" or "chunked"."""

    unit: str
    reach: int | None = None


_Cost = tuple[_Work, float, int]  # the forward FLOPs of one unit, and how many gradients backward takes


@dataclass
class ModelFlops:
    """The FLOPs for one unit of each kind of work."""

    forward: Counter[_Work]
    backward: Counter[_Work]
    across_documents: bool

    @classmethod
    def of(cls, module: nn.Module, batch: Batch) -> "ModelFlops":
        """``batch`` shows how the model is called."""
        heads: Sequence[nn.Module | Tensor]
        if isinstance(module, RequestPath):
            model, heads = module._language_model(), module._heads()
        else:
            model = dict(module.named_children()).get("model", module)
            heads = [part_at(model, path) for path in head_paths(model, None)]
        body: Any = next(iter(pretrained_modules(model or module)), None) or unwrap(model or module)
        if is_encoder_decoder(body):
            raise ValueError("it has an encoder and a decoder")
        config = body.config.get_text_config() if hasattr(body, "get_decoder") else None
        if config is None:
            costs = [*_matmuls(body, heads, 1), *_observed_attention(body, model is None, batch)]
        else:
            body = body if config is body.config else body.get_decoder()  # without a vision tower
            names = ("num_local_experts", "num_experts", "n_routed_experts")
            experts = next(filter(None, (getattr(config, name, None) for name in names)), 1)
            active = (getattr(config, "num_experts_per_tok", None) or experts) / experts
            costs = [*_matmuls(body, heads, active), *_configured_attention(body, config)]
        found = cls(Counter(), Counter(), getattr(module, "attend_across_documents", False))
        for work, flops, gradients in costs:
            found.forward[work] += round(flops)
            found.backward[work] += round(flops * gradients)
        return found

    def count(self, batch: Batch, with_backward: bool) -> Tensor:
        """Padding counts for nothing, and a start that rows share counts once."""
        seen, total = _keys_seen(batch, self.across_documents), torch.zeros((), device="cpu")
        for (unit, reach), flops in (self.forward + self.backward if with_backward else self.forward).items():
            if unit == "target":
                amount = (batch.labels != batch.ignore_index)[..., int(batch.needs_shift) :].sum()
            elif unit == "token":
                amount = seen.count_nonzero()
            else:
                keys = seen.where(seen == 0, (seen - 1) % reach + 1) if unit == "chunked" and reach else seen
                amount = (keys if reach is None else keys.clamp(max=reach)).sum()
                amount = amount if batch.causal else 2 * amount - seen.count_nonzero()
            total = total + amount.float() * float(flops)
        return total


def peak_flops(trainer: Trainer) -> float | None:
    """Of one device in the run's precision, if Lightning's table has it."""
    weights = (weight for weight in trainer.lightning_module.parameters() if weight.is_floating_point())
    dtype, precision = next((weight.dtype for weight in weights), torch.float32), str(trainer.precision)
    dtype = torch.bfloat16 if precision.startswith("bf16") else torch.float16 if precision.startswith("16") else dtype
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns of each device that it does not know
        return throughput.get_available_flops(trainer.strategy.root_device, dtype)


def _keys_seen(batch: Batch, across_documents: bool) -> Tensor:
    """For each token that is computed, the tokens of its document up to it. 0 in the padding."""
    if isinstance(branches := batch.branches, Branches):
        pairs = zip(branches.lengths, branches.key_lengths, strict=True)
        return torch.cat([torch.arange(keys - own + 1, keys + 1, device="cpu") for own, keys in pairs])
    if (layout := batch.layout) is None:
        return torch.arange(1, batch.labels.shape[-1] + 1, device="cpu").expand(batch.labels.shape)
    visible = torch.ones_like(layout.starts) if layout.visible is None else layout.visible
    if batch.values is not None and batch.documents is not None:  # a packed row's padding shows in its labels
        visible = replace(batch.documents, device=torch.device("cpu")).attention_mask()
    return (visible.cumsum(-1) if across_documents else layout._replace(position_ids=None).positions() + 1) * visible


def _matmuls(body: nn.Module, heads: Sequence[nn.Module | Tensor], active: float) -> Iterator[_Cost]:
    """Layers are taken to run in the order of their definition, so those before the first trained one need no backward.

    A token meets the share ``active`` of the experts.
    """
    in_heads = {part for head in heads if isinstance(head, nn.Module) for part in head.modules()}
    is_live = False
    for name, part in body.named_modules():
        if part not in in_heads:
            share = active if "experts" in name.split(".") else 1
            yield from ((_Work("token"), 2 * size * share, is_live + trains) for size, trains in _matrices(part))
            is_live |= _trains(part, recurse=False)
    found = [(head.numel(), head.requires_grad) for head in heads if isinstance(head, Tensor)]
    for size, trains in [*found, *(matrix for part in in_heads for matrix in _matrices(part))]:
        yield _Work("target"), 2 * size, is_live + trains


def _matrices(part: nn.Module) -> list[tuple[int, bool]]:
    """The size of each that the module multiplies by, and whether it trains."""
    if isinstance(part, nn.Linear):  # its weight may be quantised, or flattened by FSDP1
        return [(part.in_features * part.out_features, part.weight.requires_grad)]
    own = () if isinstance(part, nn.Embedding) else part.named_parameters(recurse=False)
    return [(weight.numel(), weight.requires_grad) for name, weight in own if weight.ndim > 1 and "bias" not in name]


def _trains(part: nn.Module, recurse: bool = True) -> bool:
    return any(weight.requires_grad for weight in part.parameters(recurse))


def _configured_attention(body: Any, config: Any) -> Iterator[_Cost]:
    """That of a transformers model, layer by layer."""
    if not (heads := getattr(config, "num_attention_heads", None)):
        return
    width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    flops = 2 * heads * (width + (getattr(config, "v_head_dim", None) or width))
    window, layers = getattr(config, "sliding_window", None), config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"] * layers
    works = {
        "full_attention": _Work("full"),
        "attention": _Work("full"),
        "sliding_attention": _Work("sliding", window),
        "chunked_attention": _Work("chunked", getattr(config, "attention_chunk_size", None)),
    }
    lists = (part for part in body.modules() if isinstance(part, nn.ModuleList) and len(part) == layers)
    is_live = _trains(body.get_input_embeddings())
    for kind, block in zip(kinds, next(lists, [body] * layers), strict=False):
        is_live |= _trains(block)
        if kind in works:
            yield works[kind], flops, 2 * is_live


def _observed_attention(model: nn.Module, is_hidden_states: bool, batch: Batch) -> Iterator[_Cost]:
    """The calls of ``document_attention`` and of PyTorch's attention, in a forward of a copy on the meta device."""

    def on_meta(tensor: Tensor) -> Tensor:
        empty = torch.empty(
            tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta"
        )
        return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty

    copy: Any = copy_module(model, on_meta, hooks=False)
    args, kwargs = ((dict(batch.fields),), {}) if is_hidden_states else call_for(model, batch)[1:]
    args, kwargs = apply_to_collection((args, kwargs), Tensor, on_meta)
    calls: list[tuple[Tensor, Tensor, int | None]] = []
    step = Step(Plan(), whole_rows((1, 1), torch.device("meta")), None, is_trial=True, attention_calls=calls)
    with torch.enable_grad(), uncompiled, trial(copy), running(step), _Attention(calls):
        (copy.hidden_states if is_hidden_states else copy)(*args, **kwargs)
    for query, value, window in calls:
        flops = 2 * query.shape[1:-2].numel() * (query.shape[-1] + value.shape[-1])
        yield _Work("sliding" if window else "full", window), flops, 2 * (query.requires_grad or value.requires_grad)


class _Attention(TorchFunctionMode):
    def __init__(self, calls: list[tuple[Tensor, Tensor, int | None]]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value"), args, strict=False)) | (kwargs or {})
            self.calls.append((given["query"], given["value"], None))
        return func(*args, **kwargs or {})
