"""Random numbers for ``gradient_tolerance``, which follow torch's seed and leave torch's own stream alone.

Each call gets a generator seeded with a hash of torch's seed, the step and the number of calls since either was set.
"""

import functools
import hashlib
from dataclasses import dataclass

import torch

from lit_chunkce._validation import check_integer


@dataclass
class _Position:
    seed: int | None = None
    step: tuple[int, ...] = ()
    calls: int = 0


_position = _Position()


def set_sampling_step(*step: int) -> None:
    """Restart the random samples of ``gradient_tolerance`` at a place that depends only on torch's seed and ``step``.

    Call it before each step of your own loop, and a resumed run samples what an unbroken one would.
    ``ChunkedLMModule`` and the mixin do so by themselves.

    Args:
        *step: Integers that name the step, such as its number, or an epoch and a batch index.
    """
    for number in step:
        check_integer("step", number)
    _position.step, _position.calls = tuple(map(int, step)), 0


def fresh_generator() -> torch.Generator:
    _restart_on_seeding()
    if torch.initial_seed() != _position.seed:
        _position.seed, _position.calls = torch.initial_seed(), 0
    _position.calls += 1
    # Not the rank: tensor-parallel ranks that each hold a whole head must get the same gradient, or they drift apart.
    place = (_position.seed, _position.step, _position.calls)
    digest = hashlib.blake2b(repr(place).encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


@functools.cache
def _restart_on_seeding() -> None:
    """Restart the count at every ``torch.manual_seed``, even one that repeats the seed.

    No generator's state can show such a call. But it seeds every device, with or without a GPU, through the public
    ``torch.cuda.manual_seed_all``. That is wrapped here, once, and only in programs that sample.
    """
    seed_all = torch.cuda.manual_seed_all

    @functools.wraps(seed_all)
    def seed_all_and_restart(seed: int) -> None:
        _position.calls = 0
        seed_all(seed)

    torch.cuda.manual_seed_all = seed_all_and_restart
