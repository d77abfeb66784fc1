"""The learning-rate schedule, and the planning that fits a run into its time limit."""

import math
import time
from collections.abc import Mapping

from tinychess.artifacts.recipe import Recipe, Schedule
from tinychess.artifacts.records import LimitName, Totals
from tinychess.games.mix import GameMixer
from tinychess.utils.config import require
from tinychess.utils.time_limits import UNLIMITED, TimeBudget, get_tolerance

_MAX_VALIDATION_FRACTION = 0.3  # of stop.seconds, for all validations together
_MIN_VALIDATION_SECONDS = 1.0
_RESERVE_FACTOR = 1.2  # the safety margin on the time reserved for the final validation and save


def _compute_warmup_factor(schedule: Schedule, step: int, progress: float) -> float:
    factors = []
    if schedule.warmup_steps:
        factors.append((step + 1) / schedule.warmup_steps)
    if schedule.warmup_fraction:
        factors.append(progress / schedule.warmup_fraction)
    return min(1, max(factors, default=1))


def _compute_anneal_factor(schedule: Schedule, progress: float) -> float:
    if not schedule.anneal_fraction:
        return 1
    anneal_progress = max(0.0, 1 - (1 - min(progress, 1)) / schedule.anneal_fraction)
    if schedule.anneal == "cosine":
        return (1 + math.cos(math.pi * anneal_progress)) / 2
    if schedule.anneal == "sqrt":
        return 1 - math.sqrt(anneal_progress)
    return 1 - anneal_progress


def compute_rate_factor(schedule: Schedule, step: int, progress: float) -> float:
    """Return the factor on every learning rate at `step`, when the fraction `progress` of the run is complete."""
    return _compute_warmup_factor(schedule, step, progress) * _compute_anneal_factor(schedule, progress)


def compute_work_limits(recipe: Recipe, mixer: GameMixer) -> dict[LimitName, float]:
    """Return the recipe's limits other than time. That of "epochs" is in steps."""
    stop = recipe.stop
    epoch_step_count = None
    if stop.epochs:
        real_games_per_step = mixer.count_real_games(recipe.data.human)
        require(real_games_per_step, "Epochs count real games, and data.human is 0. Give --time or --steps.")
        epoch_step_count = math.ceil(stop.epochs * len(mixer.real_games or ()) / real_games_per_step)
    limits: dict[LimitName, float | None] = {
        "steps": stop.steps,
        "epochs": epoch_step_count,
        "tokens": stop.tokens,
        "flops": stop.flops,
    }
    require(any(limits.values()) or stop.seconds, "The recipe has no [stop] value. Give --time, --steps or --epochs.")
    return {name: limit for name, limit in limits.items() if limit}


def compute_work_progress(limits: Mapping[LimitName, float], totals: Totals, flops: int) -> dict[LimitName, float]:
    """Return the fraction of each of `limits` that is used. It does not depend on the clock."""
    amounts = {"steps": totals.step, "epochs": totals.step, "tokens": totals.tokens, "flops": flops}
    return {name: amounts[name] / limit for name, limit in limits.items()}


def estimate_remaining_seconds(start: Totals, totals: Totals, pause_step: int | None) -> float:
    """Extrapolate the steps between `start` and `totals` to the end of the run, or to `pause_step`."""
    seconds = totals.step_seconds - start.step_seconds
    remaining_seconds = seconds * (1 - totals.progress) / (totals.progress - start.progress)
    if pause_step is None:
        return remaining_seconds
    return min(remaining_seconds, seconds * (pause_step - totals.step) / (totals.step - start.step))


class TimePlanner:
    """Fits the steps and validations into stop.seconds, using the latest durations of a validation and a save."""

    def __init__(self, recipe: Recipe, start_time: float) -> None:
        self._limit_seconds = recipe.stop.seconds
        self._validation_count = recipe.schedule.validations
        self._start_time = start_time
        self.validation_seconds = 0.0
        self.save_seconds = 0.0

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def compute_time_progress(self, totals: Totals, step_seconds: float) -> float:
        """Return the run's progress by the clock, after a step that took `step_seconds`; 0 without a time limit."""
        if not self._limit_seconds:
            return 0.0
        reserved_seconds = _RESERVE_FACTOR * (self.validation_seconds + self.save_seconds)
        remaining_seconds = self._limit_seconds - totals.seconds - reserved_seconds - step_seconds
        if remaining_seconds <= 0:
            return 1.0
        # The rest of the schedule is spread over the remaining time, so that a pause does not make it jump.
        return totals.progress + (1 - totals.progress) * (step_seconds / (step_seconds + remaining_seconds))

    def has_time_for_two_validations(self, totals: Totals) -> bool:
        """Whether a validation now would leave time for the final one."""
        limit = self._limit_seconds
        return not limit or totals.seconds + 2 * self.validation_seconds < limit + get_tolerance(limit) / 4

    def plan_validation(self) -> TimeBudget:
        """Return one validation's budget. Its timeout keeps a run within the tolerance even if no time was reserved."""
        limit = self._limit_seconds
        if not limit:
            return UNLIMITED
        target_seconds = max(_MIN_VALIDATION_SECONDS, _MAX_VALIDATION_FRACTION * limit / self._validation_count)
        overrun_seconds = max(0.0, self.get_elapsed_seconds() - limit)
        timeout_seconds = get_tolerance(limit) / 2 - overrun_seconds
        return TimeBudget(min(target_seconds, timeout_seconds), timeout_seconds)
