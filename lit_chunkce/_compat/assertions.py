"""A check that a compiled graph can hold. PyTorch documents it, but under a private name."""

import torch
from torch import Tensor


def assert_on_device(holds: Tensor, message: str) -> None:
    torch._assert_async(holds, message)
