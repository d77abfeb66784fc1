"""A monotonic clock that stops while numba compiles, for measuring what an operation will cost when repeated."""

import threading
import time

from numba.core import event


class _CompilationListener(event.Listener):
    """Accumulate the time during which any thread holds, or waits for, numba's compiler lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._compilation_start = 0.0
        self._compilation_seconds = 0.0

    def on_start(self, _: event.Event) -> None:
        with self._lock:
            if not self._depth:
                self._compilation_start = time.monotonic()
            self._depth += 1

    def on_end(self, _: event.Event) -> None:
        with self._lock:
            if self._depth == 1:
                self._compilation_seconds += time.monotonic() - self._compilation_start
            self._depth = max(0, self._depth - 1)  # a compilation may have started before this module's import

    def get_time(self) -> float:
        with self._lock:
            return (self._compilation_start if self._depth else time.monotonic()) - self._compilation_seconds


_LISTENER = _CompilationListener()
event.register("numba:compiler_lock", _LISTENER)


def get_compute_time() -> float:
    """Return `time.monotonic()` minus the seconds that this process has spent compiling."""
    return _LISTENER.get_time()
