"""The error for a model that cannot be rewritten."""


class UnsupportedModelError(ValueError):
    """The model does something that chunking or packing would change. The message says what, and what to do."""
