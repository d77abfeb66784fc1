"""Intervals that cover both seeds and positions.

Every run is scored on the same games, so seeds and games are crossed random effects. The spread of the runs' rates
holds the seed's effect and each run's own luck with the games. It misses only the luck that all runs share, which is
estimated from the games. The two margins are added in quadrature, each with its own quantile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from tinychess.evaluation.figures import Interval
from tinychess.evaluation.results import GameCounts
from tinychess.evaluation.statistics import (
    MIN_PAIRED_GAMES,
    compute_game_residuals,
    compute_score_interval,
    count_effective_games,
)

CONFIDENCE = 0.95


@dataclass(frozen=True, eq=False)
class GroupScores:
    """One metric of one group. Both arrays are (run, game)."""

    position_counts: np.ndarray
    success_counts: np.ndarray

    @classmethod
    def from_game_counts(cls, counts_by_run: Sequence[GameCounts], game_keys: Sequence[str]) -> "GroupScores":
        counts = np.array([[game_counts[key] for key in game_keys] for game_counts in counts_by_run], float)
        return cls(counts[..., 0], counts[..., 1])

    @property
    def run_count(self) -> int:
        return len(self.position_counts)

    @property
    def rates(self) -> np.ndarray:
        return self.success_counts.sum(1) / self.position_counts.sum(1)

    @property
    def residuals(self) -> np.ndarray:
        return compute_game_residuals(self.position_counts, self.success_counts)

    @property
    def effective_game_count(self) -> float:
        return count_effective_games(self.position_counts.mean(0))

    @property
    def failure_shares(self) -> np.ndarray:
        """Each game's contribution to the group's mean failure rate."""
        return ((self.position_counts - self.success_counts) / self.position_counts.sum(1, keepdims=True)).mean(0)

    @property
    def seed_variance(self) -> float:
        """The sample variance of the runs' rates. It needs two runs."""
        return float(self.rates.var(ddof=1))

    @property
    def interaction_variance(self) -> float:
        """The variance of the mean rate that comes from runs disagreeing on a game. It needs two runs."""
        return float(self.residuals.var(0, ddof=1).sum()) / self.run_count


@dataclass(frozen=True, kw_only=True)
class Estimate:
    value: float
    interval: Interval
    covers_seeds: bool  # otherwise it covers only positions, and describes these weights and not their recipe


def _add_seed_margin(
    value: float,
    position_interval: Interval,
    *,
    seed_variance: float,
    degrees_of_freedom: int,
    shared_variance: float,
    probability: float,
    minimum: float,
) -> Estimate:
    """The result includes `position_interval`, because runs can have equal rates by chance, as they do at 100%."""
    seed_margin = stdtrit(degrees_of_freedom, probability) * math.sqrt(seed_variance)
    shared_margin = ndtri(probability) * math.sqrt(max(0.0, shared_variance))
    margin = math.hypot(seed_margin, shared_margin)
    low = max(minimum, min(position_interval[0], value - margin))
    high = min(1.0, max(position_interval[1], value + margin))
    return Estimate(value=value, interval=(low, high), covers_seeds=True)


def estimate_group_mean(scores: GroupScores) -> Estimate:
    """Return the mean of the runs' rates. With one run, the interval is that of `eval`."""
    mean = float(scores.rates.mean())
    game_variance = float((scores.residuals.mean(0) ** 2).sum())
    binomial_variance = mean * (1 - mean) / float(scores.position_counts.sum())
    variance = max(game_variance, binomial_variance)
    position_interval = compute_score_interval(mean, variance, scores.effective_game_count, 0.0, 1.0)
    if scores.run_count == 1:
        return Estimate(value=mean, interval=position_interval, covers_seeds=False)
    return _add_seed_margin(
        mean,
        position_interval,
        seed_variance=scores.seed_variance / scores.run_count,
        degrees_of_freedom=scores.run_count - 1,
        shared_variance=game_variance - scores.interaction_variance,
        probability=(1 + CONFIDENCE) / 2,
        minimum=0.0,
    )


def _estimate_seed_variance(first: GroupScores, second: GroupScores) -> float:
    """Return the variance of the difference of the means, as the larger of Student's and Welch's estimates.

    They are equal for groups of one size. Otherwise Student's is too small if the smaller group varies more, and
    Welch's is too small whenever a few runs agree by chance.
    """
    groups = (first, second)
    squared_deviations = sum((group.run_count - 1) * group.seed_variance for group in groups)
    pooled_variance = squared_deviations / (first.run_count + second.run_count - 2)
    student_variance = sum(pooled_variance / group.run_count for group in groups)
    welch_variance = sum(group.seed_variance / group.run_count for group in groups)
    return max(student_variance, welch_variance)


def _estimate_resolution(first: GroupScores, second: GroupScores, game_count: float) -> float:
    """Return the change in the difference from one more game on which the groups disagree.

    A score interval allows for such games that the sample missed. Their size is the mean of those in the sample and
    of one whole game. So it is a whole game if the groups never disagree, and falls as they disagree on single moves.
    """
    disagreements = np.abs(first.failure_shares - second.failure_shares)
    disagreement_count = np.count_nonzero(disagreements > 1e-12)
    return float((disagreements.sum() + 1 / game_count) / (disagreement_count + 1))


def estimate_difference(first: GroupScores, second: GroupScores, comparison_count: int = 1) -> Estimate:
    """Return the mean rate of `first` minus that of `second`. If either has one run, the interval is that of `eval`.

    The intervals of `comparison_count` differences all hold together with probability CONFIDENCE (Sidak's correction).
    """
    probability = (1 + CONFIDENCE ** (1 / comparison_count)) / 2
    z = float(ndtri(probability))
    difference = float(first.rates.mean() - second.rates.mean())
    game_variance = float(((first.residuals.mean(0) - second.residuals.mean(0)) ** 2).sum())
    game_count = min(first.effective_game_count, second.effective_game_count)
    if min(first.run_count, second.run_count) == 1:
        interval = compute_score_interval(difference, game_variance, game_count, -1.0, 1.0, z)
        return Estimate(value=difference, interval=interval, covers_seeds=False)
    observation_count = 1 / _estimate_resolution(first, second, game_count)
    return _add_seed_margin(
        difference,
        compute_score_interval(difference, game_variance, observation_count, -1.0, 1.0, z),
        seed_variance=_estimate_seed_variance(first, second),
        degrees_of_freedom=first.run_count + second.run_count - 2,
        shared_variance=game_variance - first.interaction_variance - second.interaction_variance,
        probability=probability,
        minimum=-1.0,
    )


def is_significant(difference: Estimate, game_count: int) -> bool:
    low, high = difference.interval
    return game_count >= MIN_PAIRED_GAMES and not low <= 0 <= high
