"""Rates, means and paired differences with 95% intervals. Positions of a game are correlated, so games are the unit."""

import math
from dataclasses import dataclass, field

import numpy as np

from tinychess.evaluation.figures import Interval, Mean, Rate
from tinychess.evaluation.results import GameCounts
from tinychess.utils.records import stored_as

_Z = 1.959964
MIN_PAIRED_GAMES = 5


@dataclass(frozen=True, kw_only=True)
class PairedDifference:
    difference: float
    interval: Interval
    game_count: int = field(metadata=stored_as("games"))
    is_noise: bool = field(metadata=stored_as("noise"))  # the interval includes 0, or there are too few games


def _compute_margin(distance: float, variance: float, game_count: float, z: float) -> float:
    """Return the margin of error of a mean towards the bound of its range that is `distance` away.

    The sample can miss a small share of games that lie entirely at the bound, and `variance` does not show them.
    So this solves for the largest such share that a score test accepts:

        (share * distance)^2 = z^2 * (1 - share) * (variance + share * distance^2 / game_count)

    With one position a game the result is Wilson's interval, and at 0% or 100% it is Wilson's on `game_count`.
    """
    if distance <= 0:
        return 0.0
    game_term = z**2 / game_count
    variance_term = z**2 * variance / distance**2
    linear = game_term - variance_term
    share = (linear + math.sqrt(linear**2 + 4 * variance_term * (1 + game_term))) / (2 * (1 + game_term))
    return min(share, 1.0) * distance


def compute_score_interval(
    estimate: float, variance: float, game_count: float, minimum: float, maximum: float, z: float = _Z
) -> Interval:
    """`z` is the normal quantile of the confidence level."""
    low = estimate - _compute_margin(estimate - minimum, variance, game_count, z)
    high = estimate + _compute_margin(maximum - estimate, variance, game_count, z)
    return low, high


def count_effective_games(position_counts: np.ndarray) -> float:
    """Kish's effective sample size: the number of games if they are equally long, and fewer otherwise."""
    return float(position_counts.sum() ** 2 / (position_counts**2).sum())


def _estimate_variance(values: np.ndarray, game_ids: np.ndarray) -> tuple[float, float]:
    """Return the cluster-robust variance of the mean of `values`, and the effective number of games."""
    _, game_indices, position_counts = np.unique(game_ids, return_inverse=True, return_counts=True)
    residuals = np.bincount(game_indices, values - values.mean()) / len(values)
    return float((residuals**2).sum()), count_effective_games(position_counts)


def estimate_rate(successes: np.ndarray, game_ids: np.ndarray, *, distinct_count: int | None = None) -> Rate:
    """`distinct_count` is the number of positions without repeats, if some are repeated."""
    if not len(successes):
        return Rate(0, None, None)
    success_count = int(successes.sum())
    rate = success_count / len(successes)
    position_count = distinct_count or len(successes)
    variance, game_count = _estimate_variance(successes.astype(float), game_ids)
    variance = max(variance, rate * (1 - rate) / position_count)
    return Rate(success_count, rate, compute_score_interval(rate, variance, min(game_count, position_count), 0.0, 1.0))


def estimate_mean(values: np.ndarray, game_ids: np.ndarray, maximum: float = math.inf) -> Mean:
    """`values` lie between 0 and `maximum`. With no maximum, the mean of one game has no interval."""
    from scipy.special import stdtrit

    if not len(values) or not np.isfinite(values).all():
        return Mean(None, None)
    mean = float(values.mean())
    variance, game_count = _estimate_variance(values, game_ids)
    if math.isfinite(maximum):
        return Mean(mean, compute_score_interval(min(mean, maximum), variance, game_count, 0.0, maximum))
    if game_count <= 1:
        return Mean(mean, None)
    degrees_of_freedom = game_count - 1
    quantile = float(stdtrit(max(1.0, degrees_of_freedom), 0.975))
    margin = quantile * math.sqrt(variance * game_count / degrees_of_freedom)
    return Mean(mean, (max(0.0, mean - margin), mean + margin))


def count_by_game(successes: np.ndarray, game_ids: np.ndarray, suite_name: str) -> GameCounts:
    unique_ids, game_indices = np.unique(game_ids, return_inverse=True)
    position_counts = np.bincount(game_indices).tolist()
    success_counts = np.bincount(game_indices, successes).astype(int).tolist()
    keys = [f"{suite_name}/{game_id}" for game_id in unique_ids.tolist()]
    return dict(zip(keys, zip(position_counts, success_counts, strict=True), strict=True))


def compute_game_residuals(position_counts: np.ndarray, success_counts: np.ndarray) -> np.ndarray:
    """Return each game's contribution to the sampling error of each model's rate. All arrays are (model, game)."""
    totals = position_counts.sum(1, keepdims=True)
    rates = success_counts.sum(1, keepdims=True) / totals
    return (success_counts - rates * position_counts) / totals


def estimate_paired_difference(first: GameCounts, second: GameCounts) -> PairedDifference | None:
    """Return the success rate of `first` minus that of `second` on their common games, or None if there are none."""
    keys = sorted(first.keys() & second.keys())
    if not keys:
        return None
    counts = np.array([[side[key] for key in keys] for side in (first, second)], float)  # (side, game, 2)
    position_counts, success_counts = np.moveaxis(counts, 2, 0)
    rates = success_counts.sum(1) / position_counts.sum(1)
    residuals = compute_game_residuals(position_counts, success_counts)
    variance = float(((residuals[0] - residuals[1]) ** 2).sum())
    difference = (rates[0] - rates[1]).item()
    effective_game_count = min(map(count_effective_games, position_counts))
    low, high = compute_score_interval(difference, variance, effective_game_count, -1.0, 1.0)
    is_noise = low <= 0 <= high or len(keys) < MIN_PAIRED_GAMES
    return PairedDifference(difference=difference, interval=(low, high), game_count=len(keys), is_noise=is_noise)
