"""Random numbers for ``gradient_tolerance``, which follow torch's seed and leave torch's own stream alone.

Each call gets a generator seeded with a hash of torch's seed, the step and the number of calls since either was set.
"""

import hashlib
from dataclasses import dataclass

import torch

from lit_chunkce._compat.operators import last_seeding
from lit_chunkce._validation import check_integer


@dataclass
class _Position:
    seeding: tuple[object, ...] = ()  # tells one call of torch.manual_seed from the next, even with the same seed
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
    if (seeding := (torch.initial_seed(), *last_seeding())) != _position.seeding:
        _position.seeding, _position.calls = seeding, 0
    _position.calls += 1
    # Not the rank: tensor-parallel ranks that each hold a whole head must get the same gradient, or they drift apart.
    place = (torch.initial_seed(), _position.step, _position.calls)
    digest = hashlib.blake2b(repr(place).encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))
