"""Lightning's two ``ModelParallelStrategy`` classes take their sizes only before the number of ranks is known."""

from typing import Any

from lit_chunkce._compat import private


def set_data_parallel_size(strategy: Any, size: int) -> None:
    private(strategy, "_data_parallel_size", "Sequence parallelism")
    strategy._data_parallel_size = size
