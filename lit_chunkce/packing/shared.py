"""A process-wide change that several threads may need at once."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Shared:
    """Enters a context for its first user, and leaves it after its last."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._context, self._users = context, 0
        self._lock, self._stack = threading.Lock(), contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._context())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stack.close()
