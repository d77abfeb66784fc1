"""The errors of a least-squares fit whose points may share a trunk.

A point's error is its own error plus its trunk's: a random-intercept model. A few trunks say little about the ratio of
the two standard deviations, so an interval averages over that ratio's posterior. If no trunk is shared, the result is
Student's t interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax, stdtr, stdtrit

CONFIDENCE = 0.95
_DEVIATION_RATIOS = np.geomspace(0.01, 300, 64)  # of a trunk's error to a point's own
# Priors on that grid. The first is flat in the logarithm of a large ratio, which gives the intervals their coverage.
_VAGUE_PRIOR = _DEVIATION_RATIOS / (1 + _DEVIATION_RATIOS)
# A half-Cauchy, for points that say nothing about the ratio. Its scale makes the intervals hold for a ratio up to 3.
_ASSUMED_PRIOR = _DEVIATION_RATIOS / (0.6**2 + _DEVIATION_RATIOS**2)
_MIN_TRUNK_RESIDUAL = 0.01
_MIN_SQUARED_ERROR = 1e-300


@dataclass(frozen=True, eq=False, kw_only=True)
class ErrorModel:
    trunk_indices: np.ndarray  # (points,)
    degrees_of_freedom: int
    is_trunk_error_assumed: bool  # the constants can fit any offset of each trunk, as with three sizes of one seed
    # One element for each of _DEVIATION_RATIOS.
    probabilities: np.ndarray
    own_variances: np.ndarray

    @property
    def trunk_count(self) -> int:
        return int(self.trunk_indices.max()) + 1

    @property
    def has_shared_trunks(self) -> bool:
        return self.trunk_count < len(self.trunk_indices)

    def compute_margin(self, point_weights: np.ndarray) -> float:
        """Return the half-width of the interval of a weighted sum of the points' scores."""
        trunk_weights = np.bincount(self.trunk_indices, point_weights)
        variance_factors = np.square(point_weights).sum() + _DEVIATION_RATIOS**2 * np.square(trunk_weights).sum()
        deviations = np.sqrt(self.own_variances) * np.sqrt(variance_factors)
        if not np.isfinite(deviations).all():
            return float(np.finfo(np.float32).max)  # JSON has no infinity
        if not deviations.all():
            return 0.0
        level = (1 + CONFIDENCE) / 2

        def compute_level_error(log_margin: float) -> float:
            return self.probabilities @ stdtr(self.degrees_of_freedom, np.exp(log_margin) / deviations) - level

        log_margins = np.log(stdtrit(self.degrees_of_freedom, level) * deviations)
        return float(np.exp(brentq(compute_level_error, log_margins.min() - 1, log_margins.max() + 1)))


def _number_trunks(trunks: Sequence[str | None]) -> np.ndarray:
    """Return each point's trunk index. A point with no trunk gets an index of its own."""
    indices: dict[str | int, int] = {}
    keys = [point_index if trunk is None else trunk for point_index, trunk in enumerate(trunks)]
    return np.array([indices.setdefault(key, len(indices)) for key in keys])


def fit_error_model(basis: np.ndarray, residuals: np.ndarray, trunks: Sequence[str | None]) -> ErrorModel | None:
    """`basis` is (points, constants): an orthonormal basis of the fit's Jacobian. None with no degrees of freedom."""
    degrees_of_freedom = basis.shape[0] - basis.shape[1]
    if degrees_of_freedom < 1:
        return None
    trunk_indices = _number_trunks(trunks)
    branch_counts = np.bincount(trunk_indices)
    columns = np.column_stack([basis, residuals])
    trunk_means = np.column_stack([np.bincount(trunk_indices, column) / branch_counts for column in columns.T])
    # The squared norm of the trunks' indicator vectors outside the span of `basis`.
    trunk_residual = len(trunks) - np.square(trunk_means[:, :-1] * branch_counts[:, None]).sum()
    is_trunk_error_assumed = bool(trunk_residual < _MIN_TRUNK_RESIDUAL)
    squared_errors = []
    log_determinants = []
    for ratio in _DEVIATION_RATIOS:
        inflations = 1 + branch_counts * ratio**2  # of the variance of each trunk's mean
        whitened_columns = columns - (trunk_means * (1 - inflations[:, None] ** -0.5))[trunk_indices]
        diagonal = np.abs(np.diagonal(np.linalg.qr(whitened_columns, mode="r")))
        squared_errors.append(max(diagonal[-1] ** 2, _MIN_SQUARED_ERROR))
        log_determinants.append(np.log(inflations).sum() + 2 * np.log(diagonal[:-1]).sum())
    # The restricted (REML) likelihood.
    log_likelihoods = -(np.array(log_determinants) + degrees_of_freedom * np.log(squared_errors)) / 2
    log_priors = np.log(_ASSUMED_PRIOR if is_trunk_error_assumed else _VAGUE_PRIOR)
    return ErrorModel(
        trunk_indices=trunk_indices,
        degrees_of_freedom=degrees_of_freedom,
        is_trunk_error_assumed=is_trunk_error_assumed,
        probabilities=softmax(log_likelihoods + log_priors),
        own_variances=np.array(squared_errors) / degrees_of_freedom,
    )
