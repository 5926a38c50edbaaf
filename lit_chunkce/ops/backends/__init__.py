"""The code that reads and overwrites a tile of logits, and what each back end declares that it can do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    """The plan reads these fields, and never a back end's name."""

    module: str  # holds ``CrossEntropyTiles`` and ``DistillationTiles``, and is imported on first use
    work_tiles: bool  # needs float32 temporaries of a tile's size, so its tiles are narrow
    row_stride_only: bool  # needs each token's logits in one run of memory
    reads_in_place: bool  # reads logits that exist already where they lie, and writes their gradient to its place
    online: bool  # can serve the "online" schedule


BACKENDS = {
    "torch": Backend(
        f"{__name__}.torch_backend", work_tiles=True, row_stride_only=False, reads_in_place=False, online=True
    ),
    "triton": Backend(
        f"{__name__}.triton_backend", work_tiles=False, row_stride_only=True, reads_in_place=True, online=False
    ),
}
