"""The model size and token count that give the best score for a compute budget, and whether the fit supports them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinychess.errors import DataError
from tinychess.scaling.law import (
    ALPHA_INDEX,
    BETA_INDEX,
    EXPONENT_BOUNDS,
    MIN_R_SQUARED,
    PARAMS_UNIT,
    TOKENS_UNIT,
    PowerLawFit,
    compute_bounded_exp,
)
from tinychess.scaling.points import Point
from tinychess.scaling.records import Interval, Optimum, OptimumIntervals

MAX_SIZE_INTERVAL_RATIO = 4  # of the two ends of a supported optimum's size
# Most of a small board model's parameters are tables of a fixed size, so its cost grows much faster than its size.
_COST_EXPONENT_BOUNDS = (0.01, 30)


@dataclass(frozen=True)
class CostModel:
    """Training N parameters on D tokens costs `exp(log_scale) * N ** exponent * D`."""

    log_scale: float
    exponent: float

    def _compute_log_token_cost(self, params: float) -> float:
        return self.log_scale + self.exponent * math.log(params)

    def compute_cost(self, params: float, tokens: float) -> float:
        return compute_bounded_exp(self._compute_log_token_cost(params) + math.log(tokens))

    def compute_tokens(self, budget: float, params: float) -> float:
        return compute_bounded_exp(math.log(budget) - self._compute_log_token_cost(params))

    def compute_optimal_params(self, theta: np.ndarray, budget: float) -> float:
        """Return the size at which the law's derivative at constant `budget` is zero."""
        _, log_a, alpha, log_b, beta = theta
        log_tokens = np.log(self.compute_tokens(budget, PARAMS_UNIT) / TOKENS_UNIT)
        log_ratio = np.log(alpha / (self.exponent * beta)) + log_a - log_b
        return PARAMS_UNIT * compute_bounded_exp((log_ratio + beta * log_tokens) / (alpha + self.exponent * beta))


def _fit_cost(token_costs: Sequence[tuple[float, float]]) -> CostModel | None:
    """Fit a power law to pairs of a size and the cost of a token. None unless that cost grows with the size."""
    if len({params for params, _ in token_costs}) < 2:
        return None
    log_params, log_costs = np.log(token_costs).T
    exponent, log_scale = np.polyfit(log_params, log_costs, 1)
    min_exponent, max_exponent = _COST_EXPONENT_BOUNDS
    return CostModel(float(log_scale), float(exponent)) if min_exponent < exponent < max_exponent else None


def fit_flop_cost(points: Sequence[Point]) -> CostModel:
    cost_model = _fit_cost([(point.params, point.flops / point.tokens) for point in points])
    if cost_model is None:
        raise DataError(
            "The FLOPs of a token do not grow as a power of the size. Fit models that differ only in scale."
        )
    return cost_model


def fit_hour_cost(points: Sequence[Point]) -> CostModel | None:
    """Hours are not proportional to FLOPs, since small models use a device less well. None if not measured."""
    return _fit_cost([(point.params, point.device_hours / point.tokens) for point in points if point.device_hours])


def _describe_extrapolation(name: str, value: float, measured_values: list[float]) -> str | None:
    if value > 1.001 * max(measured_values):
        return f"{name} {value / max(measured_values):.3g}x the most measured"
    if value < 0.999 * min(measured_values):
        return f"{name} {value / min(measured_values):.3g}x the least measured"
    return None


def _list_fit_defects(law: PowerLawFit) -> list[str]:
    """Return the reasons for which `law` supports no optimum at all."""
    min_exponent, max_exponent = EXPONENT_BOUNDS
    defects = [
        f"{name} is at its bound"
        for name, index in (("alpha", ALPHA_INDEX), ("beta", BETA_INDEX))
        if not 1.01 * min_exponent < law.theta[index] < 0.99 * max_exponent
    ]
    if law.is_ceiling_bounded:
        defects.append(f"the {'ceiling' if law.sign > 0 else 'floor'} is at its bound")
    if law.r_squared < MIN_R_SQUARED:
        defects.append(f"R^2 is under {MIN_R_SQUARED}")
    return defects


@dataclass(frozen=True, kw_only=True)
class OptimumSolver:
    law: PowerLawFit
    points: Sequence[Point]
    flop_cost: CostModel
    hour_cost: CostModel | None
    max_params: int | None

    def solve_flop_budget(self, flops: float) -> Optimum:
        return replace(self._solve_budget(self.flop_cost, flops), flops=flops)

    def solve_hour_budget(self, device_hours: float) -> Optimum:
        assert self.hour_cost is not None
        return replace(self._solve_budget(self.hour_cost, device_hours), device_hours=device_hours)

    def _apply_cap(self, params: float) -> float:
        """At a fixed budget the score has one peak, so the cap is the best size if the peak is above it."""
        return min(params, self.max_params or math.inf)

    def _compute_size_interval(self, cost_model: CostModel, budget: float) -> Interval:
        interval = self.law.compute_log_interval(lambda theta: np.log(cost_model.compute_optimal_params(theta, budget)))
        assert interval is not None  # the joint law has at least one degree of freedom
        return self._apply_cap(interval[0]), self._apply_cap(interval[1])

    def _list_extrapolations(self, params: float, tokens: float, flops: float) -> list[str]:
        descriptions = (
            _describe_extrapolation("size", params, [point.params for point in self.points]),
            _describe_extrapolation("tokens", tokens, [point.tokens for point in self.points]),
            _describe_extrapolation("compute", flops, [point.flops for point in self.points]),
        )
        return [description for description in descriptions if description]

    def _solve_budget(self, cost_model: CostModel, budget: float) -> Optimum:
        law = self.law
        uncapped_params = cost_model.compute_optimal_params(law.theta, budget)
        params = self._apply_cap(uncapped_params)
        tokens = cost_model.compute_tokens(budget, params)
        flops = self.flop_cost.compute_cost(params, tokens)
        min_params, max_params = self._compute_size_interval(cost_model, budget)
        score = law.predict_possible_score(params, tokens)
        extrapolations = self._list_extrapolations(params, tokens, flops)
        unsupported_reasons = [*extrapolations, *_list_fit_defects(law)]
        if max_params > MAX_SIZE_INTERVAL_RATIO * min_params:
            unsupported_reasons.append(f"the size's interval spans over {MAX_SIZE_INTERVAL_RATIO}x")
        if score != law.predict_score(params, tokens):
            unsupported_reasons.append("the law predicts an impossible score")
        return Optimum(
            device_hours=None,
            flops=flops,
            params=params,
            tokens=tokens,
            score=score,
            intervals=OptimumIntervals(
                params=(min_params, max_params),
                tokens=(cost_model.compute_tokens(budget, max_params), cost_model.compute_tokens(budget, min_params)),
                # At an optimum, a small change of the size does not change the score.
                score=law.compute_score_interval(lambda theta: float(law.predict_score(params, tokens, theta=theta))),
            ),
            is_extrapolated=bool(extrapolations),
            extrapolations=extrapolations,
            is_capped=params < uncapped_params,
            is_supported=not unsupported_reasons,
            unsupported_reasons=unsupported_reasons,
        )
