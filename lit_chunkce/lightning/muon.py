"""``optimizer="muon"``: torch's Muon for the hidden layers' matrices and AdamW for the rest, as one optimizer.

One optimizer keeps Lightning's automatic optimization, and with it one schedule, clipping and accumulation.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lit_chunkce.lightning.optimizer import CompensatedAdamW, decay_groups, is_linear
from lit_chunkce.ops.sharding import is_dtensor

# With this scaling an update is as large as AdamW's, so one learning rate and one weight decay serve both.
_OPTIONS = {"momentum": 0.95, "nesterov": True, "adjust_lr_fn": "match_rms_adamw"}


class MuonWithAdamW(CompensatedAdamW):
    """A group with ``muon`` set takes Muon's step, which also goes through the compensation of bfloat16 weights."""

    def _new_state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        if not group["muon"]:
            return super()._new_state(weight, group)
        # AdamW wants a step in each state that it loads.
        return {"step": torch.zeros((), dtype=torch.float32, device="cpu"), "momentum_buffer": torch.zeros_like(weight)}

    def _descend(self, group: dict[str, Any], weights: list[Any], targets: list[Tensor], foreach: bool | None) -> None:
        if not group["muon"]:
            return super()._descend(group, weights, targets, foreach)
        for weight, target in zip(weights, targets, strict=True):
            self.state[weight]["step"] += 1
            _muon_step(target, weight.grad, self.state[weight]["momentum_buffer"], group)


def _muon_step(target: Tensor, gradient: Tensor, momentum: Tensor, group: dict[str, Any]) -> None:
    """A shard cannot be orthogonalized alone. So each rank steps the whole matrix, and keeps its own part."""
    parts: list[Any] = [target, momentum, gradient]
    whole = [(part.full_tensor() if is_dtensor(part) else part).detach() for part in parts]
    whole[0].grad = whole[2]
    muon = torch.optim.Muon(whole[:1], **{name: group[name] for name in ("lr", "weight_decay", *_OPTIONS)})
    muon.state[whole[0]]["momentum_buffer"] = whole[1]
    muon.step()
    for part, stepped in zip(parts[:2], whole[:2], strict=True):
        if is_dtensor(part):
            from torch.distributed.tensor import distribute_tensor

            part.copy_(distribute_tensor(stepped, part.device_mesh, part.placements, src_data_rank=None))


def muon_groups(module: nn.Module, heads: Iterable[nn.Module | Tensor]) -> list[dict[str, Any]]:
    """As ``decay_groups``, after a first group with the weights of the linear layers that are no head or embedding."""
    ends = [*heads, *(part for part in module.modules() if isinstance(part, nn.Embedding))]
    kept_out = {id(weight) for end in ends for weight in ([end] if isinstance(end, Tensor) else end.parameters())}
    layers = [part for part in module.modules() if is_linear(part) or isinstance(part, nn.MultiheadAttention)]
    matrices = (weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim == 2)
    hidden = {id(x): x for x in matrices if x.requires_grad and min(x.shape) > 1 and id(x) not in kept_out}
    others = [
        group | {"params": [weight for weight in group["params"] if id(weight) not in hidden], "muon": False}
        for group in decay_groups(module)
    ]
    if not hidden:
        raise ValueError(
            f"optimizer='muon' is for the linear layers between the embedding and the head, and "
            f"{type(module).__name__} trains none. Leave the option out, for AdamW."
        )
    return [{"params": list(hidden.values()), "muon": True, **_OPTIONS}, *(one for one in others if one["params"])]
