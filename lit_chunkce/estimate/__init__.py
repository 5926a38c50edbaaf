"""A training step on fake tensors, for ``estimate_memory`` and ``lightning plan``."""
