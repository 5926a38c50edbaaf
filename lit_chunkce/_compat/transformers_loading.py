"""What transformers knows about a model's files."""

from typing import Any


def skipped_weights(model: Any) -> list[str]:
    """Patterns for the weights that ``from_pretrained`` leaves unread, and does not report."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
