"""A process-wide change that several threads may need at once."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any


class Shared:
    """Enters a context for its first user, and leaves it after its last."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._context, self._users = context, 0
        self._lock = threading.RLock()  # the garbage collector may make a user leave at any moment
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                try:
                    self._stack.enter_context(self._context())
                except BaseException:
                    self._users -= 1
                    raise

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()
