"""Least-squares fits of score = ceiling - A N^-alpha - B D^-beta, or of floor + the same terms for a loss."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import approx_fprime, least_squares

from tinychess.errors import DataError
from tinychess.scaling.points import Point, ScoreRange
from tinychess.scaling.records import Interval
from tinychess.scaling.uncertainty import ErrorModel, fit_error_model

EXPONENT_BOUNDS = (0.01, 3.0)
PARAMS_UNIT = 1e6  # N is in millions
TOKENS_UNIT = 1e9  # D is in billions
MIN_LEVELS = 3
MIN_POINTS = 6
MIN_R_SQUARED = 0.9  # of a fit that can be relied on
ALPHA_INDEX = 2  # in the `theta` of a law
BETA_INDEX = 4
_MIN_LEVEL_RATIO = 1.1  # counts that are closer than this carry no information about an exponent

Statistic = Callable[[np.ndarray], float]  # a function of `theta`


def _evaluate_law(theta: np.ndarray, sign: int, counts: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    terms = zip(theta[1::2], theta[2::2], counts, strict=True)
    return theta[0] - sign * sum(np.exp(log_scale) * count**-exponent for log_scale, exponent, count in terms)


def compute_bounded_exp(logarithm: float) -> float:
    """JSON has no infinity, so a value that the points do not bound is clipped near 1e100."""
    return float(np.exp(np.clip(logarithm, -230, 230)))


@dataclass(frozen=True, eq=False, kw_only=True)
class PowerLawFit:
    """A ceiling minus one power-law term for each count."""

    theta: np.ndarray  # the ceiling, then the log of the scale and the exponent of each term
    sign: int  # 1 if higher is better, -1 if lower is
    units: tuple[float, ...]
    score_range: ScoreRange
    sensitivities: np.ndarray  # (points, len(theta)): the derivative of `theta` by each point's standardised score
    error_model: ErrorModel | None  # None with no degrees of freedom
    r_squared: float

    def predict_score(self, *counts: ArrayLike, theta: np.ndarray | None = None) -> np.ndarray:
        scaled_counts = [np.divide(count, unit) for count, unit in zip(counts, self.units, strict=True)]
        return _evaluate_law(self.theta if theta is None else theta, self.sign, scaled_counts)

    def predict_possible_score(self, *counts: float) -> float:
        """Far below its points, the law predicts a negative rate."""
        return self.score_range.clip_score(float(self.predict_score(*counts)))

    @property
    def is_ceiling_bounded(self) -> bool:
        return self.theta[0] in self.score_range

    def compute_interval(self, statistic: Statistic) -> Interval | None:
        """Return the interval of `statistic`, by the delta method."""
        if self.error_model is None:
            return None
        margin = self.error_model.compute_margin(self.sensitivities @ approx_fprime(self.theta, statistic))
        estimate = statistic(self.theta)
        return float(estimate - margin), float(estimate + margin)

    def compute_score_interval(self, score: Statistic) -> Interval | None:
        """Return the interval of `score`, clipped to the possible scores."""
        interval = self.compute_interval(score)
        if interval is None:
            return None
        return self.score_range.clip_score(interval[0]), self.score_range.clip_score(interval[1])

    def compute_log_interval(self, logarithm: Statistic) -> Interval | None:
        """Return the interval of a positive quantity, from that of its `logarithm`."""
        interval = self.compute_interval(logarithm)
        if interval is None:
            return None
        return compute_bounded_exp(interval[0]), compute_bounded_exp(interval[1])


def _search_initial_theta(counts: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    """Search a grid of exponents, solving linearly for the rest. None if no fit increases with every count."""
    grid = np.geomspace(*EXPONENT_BOUNDS, 26)[1:-1]
    features = np.concatenate([-(term_counts ** -grid[:, None]) for term_counts in counts])  # (terms x grid, points)
    means = features.mean(1)
    deviations = features.std(1)
    features = (features - means[:, None]) / deviations[:, None]
    grid_indices = np.array([*itertools.product(range(len(grid)), repeat=len(counts))])  # (candidates, terms)
    feature_indices = grid_indices + len(grid) * np.arange(len(counts))
    # The normal equations of every candidate. `targets` has a mean of 0.
    gram_matrices = (features @ features.T)[feature_indices[:, :, None], feature_indices[:, None, :]]
    projections = (features @ targets)[feature_indices]
    coefficients = (np.linalg.pinv(gram_matrices, hermitian=True) @ projections[:, :, None])[:, :, 0]
    is_increasing = (coefficients > 1e-9).all(1)
    if not is_increasing.any():
        return None
    best_index = np.where(is_increasing, (coefficients * projections).sum(1), -np.inf).argmax()
    scales = coefficients[best_index] / deviations[feature_indices[best_index]]
    ceiling = -scales @ means[feature_indices[best_index]]
    return np.r_[ceiling, np.column_stack([np.log(scales), grid[grid_indices[best_index]]]).ravel()]


def _fit_power_law(
    points: Sequence[Point], counts: np.ndarray, units: tuple[float, ...], sign: int, score_range: ScoreRange
) -> PowerLawFit | None:
    """`counts` is (terms, points). The solver gets counts near 1 and standardised scores, whatever the units."""
    scores = np.array([point.score for point in points])
    if not np.ptp(scores):
        return None
    geometric_means = np.exp(np.log(counts).mean(1))
    relative_counts = counts / geometric_means[:, None]
    score_mean = scores.mean()
    score_deviation = scores.std()
    targets = sign * (scores - score_mean) / score_deviation
    initial_theta = _search_initial_theta(relative_counts, targets)
    if initial_theta is None:
        return None
    score_limit = score_range.high if sign > 0 else score_range.low
    max_ceiling = sign * (score_limit - score_mean) / score_deviation
    bounds = np.array([(-np.inf, max_ceiling), *[(-30, 30), EXPONENT_BOUNDS] * len(counts)]).T
    solution = least_squares(
        lambda theta: _evaluate_law(theta, 1, relative_counts) - targets,
        initial_theta.clip(*bounds),
        "3-point",
        bounds,
        gtol=1e-12,
    )

    # An affine map converts the solver's units to the caller's.
    matrix = np.eye(len(initial_theta))
    matrix[0, 0] = sign * score_deviation
    np.fill_diagonal(matrix[1::2, 2::2], np.log(geometric_means / units))
    offset = np.zeros(len(initial_theta))
    offset[0] = score_mean
    offset[1::2] = np.log(score_deviation)
    theta = matrix @ solution.x + offset
    if max_ceiling - solution.x[0] < 1e-6:  # the solver only approaches a bound
        theta[0] = score_limit

    left_vectors, singular_values, right_vectors = np.linalg.svd(solution.jac, full_matrices=False)
    return PowerLawFit(
        theta=theta,
        sign=sign,
        units=units,
        score_range=score_range,
        sensitivities=left_vectors / singular_values.clip(1e-12) @ right_vectors @ matrix.T,
        error_model=fit_error_model(left_vectors, solution.fun, [point.trunk for point in points]),
        r_squared=float(1 - 2 * solution.cost / len(scores)),
    )


def _count_levels(counts: Sequence[float]) -> int:
    """Count the distinct values of `counts`, merging those within _MIN_LEVEL_RATIO of each other."""
    level_count = 0
    last_level = 0.0
    for count in sorted(counts):
        if count >= last_level * _MIN_LEVEL_RATIO:
            level_count += 1
            last_level = count
    return level_count


def require_enough_points(points: Sequence[Point]) -> None:
    params = [point.params for point in points]
    tokens = [point.tokens for point in points]
    distinct_count = len(set(zip(params, tokens, strict=True)))
    size_level_count = _count_levels(params)
    token_level_count = _count_levels(tokens)
    if distinct_count < MIN_POINTS or min(size_level_count, token_level_count) < MIN_LEVELS:
        raise DataError(
            f"Too few points to fit five constants: {distinct_count}, over {size_level_count} size(s) and "
            f"{token_level_count} token count(s). A fit needs {MIN_POINTS}, over {MIN_LEVELS} sizes and {MIN_LEVELS} "
            "token counts that are at least 10% apart."
        )
    if abs(np.corrcoef(np.log([params, tokens]))[0, 1]) > 0.995:
        raise DataError("Size and tokens are collinear, so their effects cannot be separated. Vary each independently.")


def fit_joint_law(points: Sequence[Point], sign: int, score_range: ScoreRange) -> PowerLawFit | None:
    """Fit the score to size and tokens. None if it does not improve with both."""
    counts = np.array([(point.params, point.tokens) for point in points]).T
    return _fit_power_law(points, counts, (PARAMS_UNIT, TOKENS_UNIT), sign, score_range)


def fit_token_curve(points: Sequence[Point], sign: int, score_range: ScoreRange) -> PowerLawFit | None:
    """Fit one size's score to tokens alone. None if it has too few token counts, or does not improve with them."""
    tokens = [point.tokens for point in points]
    if _count_levels(tokens) < MIN_LEVELS:
        return None
    return _fit_power_law(points, np.array([tokens]), (TOKENS_UNIT,), sign, score_range)
