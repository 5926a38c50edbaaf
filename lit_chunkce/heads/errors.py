"""The error for a model that cannot be chunked."""


class UnsupportedModelError(ValueError):
    """The model does something that needs the whole logits. Nothing ever falls back to building them."""


def unsupported(model_name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot chunk the head of {model_name}: {reason}")
