"""The private names of torch that the operators in ``ops`` use."""

from typing import Any

import torch
import torch.distributed as dist

from lit_chunkce._compat import private


def process_group(name: str) -> Any:
    """The group with this name. An operator can take a group's name, but not the group."""
    return private(dist, "distributed_c10d._resolve_process_group", "A sharded vocabulary")(name)


def graph_is_kept() -> bool:
    """Whether the running backward has ``retain_graph=True``. Saying yes when torch cannot tell only costs a copy."""
    ask = getattr(getattr(torch._C, "_autograd", None), "_get_current_graph_task_keep_graph", None)
    return ask is None or bool(ask())


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether this is one of torch's ``FakeTensor``s, which claim a device and hold no values."""
    return isinstance(tensor, getattr(getattr(torch, "_subclasses", None), "FakeTensor", ()))


def cpu_has_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):  # the public call, in newer versions of torch
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def last_seeding() -> tuple[object, ...]:
    """Objects that each ``torch.manual_seed`` replaces, which no generator's state can show if the seed repeats.

    torch queues the seed for each kind of device that is not in use, and no program uses both of these.
    """
    trackers = (getattr(kind, "_lazy_seed_tracker", None) for kind in (torch.cuda, torch.xpu))
    return tuple(getattr(tracker, "manual_seed_all_cb", None) for tracker in trackers)
