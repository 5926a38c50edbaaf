"""The error for a model that cannot be chunked."""

from lit_chunkce.model.errors import UnsupportedModelError


class HeadNotUsed(UnsupportedModelError):
    """What was taken for the head made no logits."""


def unsupported(model_name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot chunk the head of {model_name}: {reason}")
