"""transformers' switch for kernels from the hub."""

from typing import Any

from lit_chunkce._compat import private


def turn_kernels_off(model: Any) -> None:
    """The public switch also takes out the kernels that were loaded, but it refuses the meta device, which has none."""
    if model.device.type != "meta":
        model.use_kernels = False
    elif private(model, "_use_kernels", "Turning off kernels from the hub"):
        model._use_kernels = False
