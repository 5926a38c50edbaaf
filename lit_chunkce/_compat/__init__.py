"""Every use of a private name of torch, Lightning or another library, each with a test in tests/compat.

Where a library lacks such a name, only the feature that needs it fails, and the error says why. This is a folder
because the lower layers must not import Lightning.
"""

from typing import Any


def private(owner: Any, path: str, feature: str) -> Any:
    """The attribute at the dotted ``path`` of ``owner``. ``feature`` says what needs it, for the error."""
    found = owner
    for name in path.split("."):
        try:
            found = getattr(found, name)
        except AttributeError:
            library = getattr(owner, "__name__", None) or type(owner).__name__
            raise RuntimeError(
                f"{feature} needs {library}.{path}, a private name that the installed version lacks. "
                "Upgrade lit_chunkce, or use the library's version that constraints.txt names."
            ) from None
    return found
