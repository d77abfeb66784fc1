"""Building the batches of the next steps in background threads."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import TracebackType

from tinychess.models.objective import Batch


class BatchQueue:
    """An endless iterator over each step's micro-batches, `depth` steps ahead. It is a context manager."""

    def __init__(
        self, build_batches: Callable[[int], list[Batch]], first_step: int, thread_count: int, depth: int
    ) -> None:
        self._pool = ThreadPoolExecutor(thread_count)
        self._futures = (self._pool.submit(build_batches, step) for step in count(first_step))
        self._queue = deque(next(self._futures) for _ in range(depth))

    def __enter__(self) -> "BatchQueue":
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._pool.shutdown(cancel_futures=True)

    def __iter__(self) -> "BatchQueue":
        return self

    def __next__(self) -> list[Batch]:
        self._queue.append(next(self._futures))
        return self._queue.popleft().result()

    def peek_steps(self) -> list[list[Batch]]:
        """Return the micro-batches of the next `depth` steps, and leave them in the queue."""
        return [future.result() for future in self._queue]
