"""The error for a model that cannot be chunked."""


class UnsupportedModelError(ValueError):
    """The model does something that needs its whole logits. The message says what, and what to write instead."""


class HeadNotUsed(UnsupportedModelError):
    """What was taken for the head made no logits."""


def unsupported(model_name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot chunk the head of {model_name}: {reason}")
