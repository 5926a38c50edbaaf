"""Whose code a class or a function is."""


def package_of(definition: object) -> str:
    """The top-level package that defines it, or "" if it does not say."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]
