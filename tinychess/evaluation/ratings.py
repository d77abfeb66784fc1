"""Performance ratings: the Elo rating at which a score against opponents of known ratings is the expected one."""

import math

import numpy as np

_ELO_PER_LOGIT = 400 / math.log(10)
_BISECTION_STEP_COUNT = 50


def compute_elo_difference(score: float) -> float | None:
    """None for a score of 0 or 1, which bounds the difference on only one side."""
    return _ELO_PER_LOGIT * math.log(score / (1 - score)) if 0 < score < 1 else None


def compute_expected_scores(rating: float, opponent_ratings: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh((rating - opponent_ratings) / (2 * _ELO_PER_LOGIT))


def solve_rating(score: float, opponent_ratings: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """Return the maximum-likelihood rating for a mean `score` against `opponent_ratings`, or None if it is infinite."""
    difference = compute_elo_difference(score)
    if difference is None:
        return None
    low = float(opponent_ratings.min()) + difference
    high = float(opponent_ratings.max()) + difference
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        if np.average(compute_expected_scores(middle, opponent_ratings), weights=weights) < score:
            low = middle
        else:
            high = middle
    return (low + high) / 2
