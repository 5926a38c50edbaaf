"""The versions of what users store. Whatever an earlier version wrote must still open: see tests/stored."""

CHECKPOINT_VERSION = 3  # see checkpoints.py
DATA_STATE_VERSION = 2  # the data module's, inside a checkpoint. 2 counts rows, and lists the documents trained on
CONFIG_VERSION = 1
EXPORT_VERSION = 1  # of lit_chunkce.json in an exported folder
PICKLE_VERSION = 1  # see pickles.py
CACHE_VERSION = 3  # raise it when the files' layout changes, or the tokens that the same input gives


def check_version(name: str, found: object, newest: int) -> None:
    """Refuse a version that this release cannot read. ``name`` says whose it is, for the error."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise ValueError(
            f"{name} is {found!r}, and this lit_chunkce reads versions up to {newest}. "
            "If a newer release wrote it, upgrade the package."
        )
