"""Random numbers for ``gradient_tolerance``, which follow torch's seed and leave torch's own stream alone."""

import hashlib
from dataclasses import dataclass

import torch

from lit_chunkce._validation import check_integer


@dataclass
class _Stream:
    seeding: tuple[object, ...] = ()
    step: tuple[int, ...] = ()
    calls: int = 0


_stream = _Stream()


def set_sampling_step(*step: int) -> None:
    """Restart the draws of ``gradient_tolerance`` at a place that depends only on torch's seed and ``step``.

    Call it before each step of your own loop, and a resumed run draws what an unbroken one would.
    ``ChunkedLMModule`` and the mixin do so by themselves.
    """
    for number in step:
        check_integer("step", number)
    _stream.step, _stream.calls = tuple(map(int, step)), 0


def fresh_generator() -> torch.Generator:
    if (seeding := _last_seeding()) != _stream.seeding:
        _stream.seeding, _stream.calls = seeding, 0
    _stream.calls += 1
    # Not the rank: tensor-parallel ranks that each hold a whole head must get the same gradient, or they drift apart.
    place = (torch.initial_seed(), _stream.step, _stream.calls)
    digest = hashlib.blake2b(repr(place).encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


def _last_seeding() -> tuple[object, ...]:
    """Changes with every ``torch.manual_seed``, even one that repeats the seed.

    The generator's state cannot show that. But each call queues a new callback for every kind of device not in use.
    """
    trackers = [getattr(backend, "_lazy_seed_tracker", None) for backend in (torch.cuda, torch.xpu)]
    return (torch.initial_seed(), *(getattr(tracker, "manual_seed_all_cb", None) for tracker in trackers))
