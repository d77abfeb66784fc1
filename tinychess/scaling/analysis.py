"""Fitting the joint law and each size's curve to a set of measurements, and reporting them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from tinychess.errors import DataError
from tinychess.scaling.budgets import CostModel, OptimumSolver, fit_flop_cost, fit_hour_cost
from tinychess.scaling.law import (
    ALPHA_INDEX,
    BETA_INDEX,
    EXPONENT_BOUNDS,
    MIN_R_SQUARED,
    PARAMS_UNIT,
    TOKENS_UNIT,
    PowerLawFit,
    compute_bounded_exp,
    fit_joint_law,
    fit_token_curve,
    require_enough_points,
)
from tinychess.scaling.points import Measurements, Point, infer_score_range, is_loss
from tinychess.scaling.records import (
    CurveIntervals,
    CurveReport,
    FittedPoint,
    Interval,
    LawIntervals,
    Optimum,
    ScalingReport,
    SizeReport,
)
from tinychess.scaling.uncertainty import CONFIDENCE
from tinychess.utils.config import require

_MAX_FLOP_COST_ERROR = 0.2  # as a natural logarithm
_DEFAULT_BUDGET_FACTORS = (0.1, 1, 10)  # of the FLOPs of the most expensive point


@dataclass(frozen=True)
class SizeGroup:
    params: float
    points: list[Point]  # sorted by tokens
    curve: PowerLawFit | None


@dataclass(frozen=True)
class Analysis:
    score_column: str
    family: str | None
    has_counted_flops: bool
    points: list[Point]
    law: PowerLawFit
    solver: OptimumSolver
    size_groups: list[SizeGroup]
    notes: list[str]


class _TermEstimate(NamedTuple):
    scale: float
    scale_interval: Interval | None
    exponent: float
    exponent_interval: Interval | None


def _list_fit_warnings(law: PowerLawFit) -> list[str]:
    warnings = []
    if law.r_squared < MIN_R_SQUARED:
        warnings.append(f"The law explains only {max(law.r_squared, 0):.0%} of the variance. Do not rely on it.")
    min_exponent, max_exponent = EXPONENT_BOUNDS
    for name, index in (("alpha", ALPHA_INDEX), ("beta", BETA_INDEX)):
        interval = law.compute_interval(itemgetter(index))
        if interval is None or interval[0] <= 1.01 * min_exponent or interval[1] >= 0.99 * max_exponent:
            warnings.append(f"The points do not determine {name}. Add runs over a wider range.")
    if law.is_ceiling_bounded:
        warnings.append(f"The fit is bounded by the best possible score, {law.theta[0]:g}, so its intervals are rough.")
    return warnings


def _describe_trunks(law: PowerLawFit) -> list[str]:
    if law.error_model is None or not law.error_model.has_shared_trunks:
        return []
    trunk_count = law.error_model.trunk_count
    note = f"The points branch from {trunk_count} trunks, and the intervals allow for an error that each trunk shares."
    if law.error_model.is_trunk_error_assumed:
        note += " They assume that it is at most 3 times a branch's own. To measure it, add runs with a new --seed."
    return [note]


def _list_cost_warnings(points: Sequence[Point], flop_cost: CostModel) -> list[str]:
    error = max(abs(math.log(flop_cost.compute_cost(point.params, point.tokens) / point.flops)) for point in points)
    if error <= _MAX_FLOP_COST_ERROR:
        return []
    return [
        f"The FLOPs of a token differ from one power of the size by up to {math.exp(error):.3g}x, and so may an "
        "optimum's tokens. Scale the models' depth and width together, with one [batch] table."
    ]


def analyse_measurements(
    measurements: Measurements, lower_is_better: bool | None = None, max_params: int | None = None
) -> Analysis:
    # A duplicate point is no further evidence, and would narrow the intervals.
    points = sorted(dict.fromkeys(measurements.points), key=lambda point: (point.params, point.tokens))
    require_enough_points(points)
    if lower_is_better is None:
        lower_is_better = is_loss(measurements.score_column)
    sign = -1 if lower_is_better else 1
    score_range = infer_score_range(measurements, lower_is_better)
    law = fit_joint_law(points, sign, score_range)
    if law is None:
        raise DataError(
            f"{measurements.score_column!r} does not {'fall' if lower_is_better else 'rise'} with both size and "
            "tokens, so the law does not describe it. Choose another --score, or pass "
            f"--{'higher' if lower_is_better else 'lower'}-is-better."
        )
    size_groups = []
    for params, group in groupby(points, key=lambda point: point.params):
        group_points = list(group)
        size_groups.append(SizeGroup(params, group_points, fit_token_curve(group_points, sign, score_range)))
    solver = OptimumSolver(
        law=law, points=points, flop_cost=fit_flop_cost(points), hour_cost=fit_hour_cost(points), max_params=max_params
    )
    notes = list(measurements.notes)
    if duplicate_count := len(measurements.points) - len(points):
        notes.append(f"Left out {duplicate_count} exact repeat(s) of other points.")
    return Analysis(
        score_column=measurements.score_column,
        family=measurements.family,
        has_counted_flops=measurements.has_counted_flops,
        points=points,
        law=law,
        solver=solver,
        size_groups=size_groups,
        notes=[
            *notes,
            *_describe_trunks(law),
            *_list_fit_warnings(law),
            *_list_cost_warnings(points, solver.flop_cost),
        ],
    )


def _estimate_term(fit: PowerLawFit, term_index: int) -> _TermEstimate:
    scale_index = 1 + 2 * term_index
    interval = fit.compute_interval(itemgetter(scale_index + 1))
    min_exponent, max_exponent = EXPONENT_BOUNDS
    return _TermEstimate(
        scale=compute_bounded_exp(fit.theta[scale_index]),
        scale_interval=fit.compute_log_interval(itemgetter(scale_index)),
        exponent=float(fit.theta[scale_index + 1]),
        exponent_interval=interval and (max(interval[0], min_exponent), min(interval[1], max_exponent)),
    )


def _build_curve_report(curve: PowerLawFit) -> CurveReport:
    term = _estimate_term(curve, 0)
    ceiling_interval = curve.compute_score_interval(itemgetter(0))
    return CurveReport(
        ceiling=float(curve.theta[0]),
        B=term.scale,
        beta=term.exponent,
        intervals=CurveIntervals(ceiling=ceiling_interval, B=term.scale_interval, beta=term.exponent_interval),
        r_squared=curve.r_squared,
    )


def _compute_optima(analysis: Analysis, flop_budgets: Sequence[float], hour_budgets: Sequence[float]) -> list[Optimum]:
    solver = analysis.solver
    require(
        solver.hour_cost or not hour_budgets,
        "A budget in hours needs times that grow with size. Give --tflops, or a column device_hours or "
        "tokens_per_second.",
    )
    if not flop_budgets and not hour_budgets:
        max_flops = max(point.flops for point in analysis.points)
        flop_budgets = [factor * max_flops for factor in _DEFAULT_BUDGET_FACTORS]
    return [*map(solver.solve_flop_budget, flop_budgets), *map(solver.solve_hour_budget, hour_budgets)]


def build_report(
    analysis: Analysis, flop_budgets: Sequence[float] = (), hour_budgets: Sequence[float] = ()
) -> ScalingReport:
    law = analysis.law
    size_term = _estimate_term(law, 0)
    token_term = _estimate_term(law, 1)
    flop_cost = analysis.solver.flop_cost
    return ScalingReport(
        score_column=analysis.score_column,
        family=analysis.family,
        lower_is_better=law.sign < 0,
        ceiling=float(law.theta[0]),
        A=size_term.scale,
        alpha=size_term.exponent,
        B=token_term.scale,
        beta=token_term.exponent,
        intervals=LawIntervals(
            ceiling=law.compute_score_interval(itemgetter(0)),
            A=size_term.scale_interval,
            alpha=size_term.exponent_interval,
            B=token_term.scale_interval,
            beta=token_term.exponent_interval,
        ),
        r_squared=law.r_squared,
        params_unit=PARAMS_UNIT,
        tokens_unit=TOKENS_UNIT,
        confidence=CONFIDENCE,
        size_exponent=token_term.exponent / (size_term.exponent + flop_cost.exponent * token_term.exponent),
        token_flops=flop_cost.compute_cost(PARAMS_UNIT, 1),
        token_flops_exponent=flop_cost.exponent,
        max_params=analysis.solver.max_params,
        sizes=[
            SizeReport(
                params=group.params,
                point_count=len(group.points),
                curve=_build_curve_report(group.curve) if group.curve else None,
            )
            for group in analysis.size_groups
        ],
        optima=_compute_optima(analysis, flop_budgets, hour_budgets),
        points=[
            FittedPoint(**asdict(point), fitted=law.predict_possible_score(point.params, point.tokens))
            for point in analysis.points
        ],
        notes=analysis.notes,
    )
