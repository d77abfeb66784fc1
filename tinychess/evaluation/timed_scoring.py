"""Fitting the number of scored positions to a time budget, from the model's measured speed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TypeVar

from torch.overrides import TorchFunctionMode

from tinychess.utils.compute_clock import get_compute_time

Result = TypeVar("Result")
_CALIBRATION_DIVISOR = 8  # a speed measurement scores at most 1/8 of the final size
_SAFETY_FACTOR = 0.8


class _ScoringTimeout(BaseException):
    """Not an Exception, so that no handler of a model's failures catches it."""


class _TimeoutMode(TorchFunctionMode):
    def __init__(self, timeout_seconds: float) -> None:
        super().__init__()
        self.deadline = get_compute_time() + timeout_seconds
        self.has_expired = False

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        # It raises only once, so that the cleanup of the aborted block can call torch.
        if not self.has_expired and get_compute_time() > self.deadline and _is_interruptible(function):
            self.has_expired = True
            raise _ScoringTimeout
        return function(*args, **(kwargs or {}))


def _is_interruptible(function: Callable[..., object]) -> bool:
    """Private functions such as `_set_grad_enabled` restore global state."""
    name = getattr(function, "__name__", "")
    return name.startswith("__") or not name.startswith("_")


@contextmanager
def abort_after(timeout_seconds: float) -> Iterator[None]:
    """Exit the block, without an error, at its first torch operation after `timeout_seconds`. Do not nest it."""
    timeout_mode = _TimeoutMode(timeout_seconds) if math.isfinite(timeout_seconds) else nullcontext()
    with suppress(_ScoringTimeout), timeout_mode:
        yield


def iterate_growing_results(
    compute: Callable[[int], Result], max_size: int, target_seconds: float, min_size: int = 1
) -> Iterator[Result]:
    """Yield `compute(size)` for increasing sizes, ending with the largest that fits `target_seconds`."""
    deadline = get_compute_time() + target_seconds
    size = max_size if target_seconds == math.inf else min(min_size, max_size)
    while True:
        start = get_compute_time()
        yield compute(size)
        end = get_compute_time()
        if size == max_size:
            return
        seconds_per_item = max(end - start, 1e-6) / size
        affordable_size = min(max_size, int(_SAFETY_FACTOR * (deadline - end) / seconds_per_item))
        if affordable_size < min(2 * size, max_size):
            return
        # A small size overestimates the cost per item, so a larger one is measured before the time is committed.
        calibration_size = affordable_size // _CALIBRATION_DIVISOR
        size = calibration_size if calibration_size >= 2 * size else affordable_size
