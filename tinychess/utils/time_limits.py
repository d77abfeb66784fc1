"""The time limits that `--time` sets for a command and its stages. It imports neither torch nor numba."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tinychess.utils.config import require

Progress = TypeVar("Progress")

MIN_TOLERANCE_SECONDS = 30.0
TOLERANCE_SHARE = 0.1


@dataclass(frozen=True)
class TimeBudget:
    """The time for one stage, compilation excluded. It plans for `target_seconds` and is aborted at the timeout."""

    target_seconds: float = math.inf
    timeout_seconds: float = math.inf


UNLIMITED = TimeBudget()


def get_tolerance(limit_seconds: float) -> float:
    """Return the seconds by which a command may exceed a `--time` of `limit_seconds`."""
    return max(MIN_TOLERANCE_SECONDS, TOLERANCE_SHARE * limit_seconds)


def limit_reading_time(
    on_reading: Callable[[Progress], None] | None, start_time: float, limit_seconds: float | None
) -> Callable[[Progress], None]:
    """Wrap a reading callback, so that it stops a command whose `--data` leaves no time to train."""

    def check_elapsed_time(progress: Progress) -> None:
        if limit_seconds:
            require(
                time.monotonic() - start_time < limit_seconds + get_tolerance(limit_seconds) / 2,
                f"Reading --data takes longer than --time ({limit_seconds:g} s). Run `tinychess data prepare` once "
                "and pass its corpus as --data, or raise --time.",
            )
        if on_reading:
            on_reading(progress)

    return check_elapsed_time
