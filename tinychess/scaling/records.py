"""The report of a fit. Field names are the keys of `--json` and scaling.json, and A and B are the law's symbols."""

from dataclasses import dataclass, field

from tinychess.scaling.points import Point
from tinychess.utils.records import stored_as

Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class LawIntervals:
    ceiling: Interval | None
    A: Interval | None
    alpha: Interval | None
    B: Interval | None
    beta: Interval | None


@dataclass(frozen=True, kw_only=True)
class CurveIntervals:
    ceiling: Interval | None
    B: Interval | None
    beta: Interval | None


@dataclass(frozen=True, kw_only=True)
class CurveReport:
    """One size's curve: ceiling - B D^-beta."""

    ceiling: float
    B: float
    beta: float
    intervals: CurveIntervals
    r_squared: float


@dataclass(frozen=True, kw_only=True)
class SizeReport:
    params: float
    point_count: int = field(metadata=stored_as("points"))
    curve: CurveReport | None


@dataclass(frozen=True, kw_only=True)
class OptimumIntervals:
    params: Interval | None
    tokens: Interval | None
    score: Interval | None


@dataclass(frozen=True, kw_only=True)
class Optimum:
    """The best allocation of one budget."""

    device_hours: float | None  # None for a budget in FLOPs
    flops: float
    params: float
    tokens: float
    score: float
    intervals: OptimumIntervals
    is_extrapolated: bool = field(metadata=stored_as("extrapolated"))
    extrapolations: list[str] = field(metadata=stored_as("beyond"))  # each quantity outside the measured range
    is_capped: bool = field(metadata=stored_as("capped"))  # `params` is --max-params; the law prefers a larger model
    is_supported: bool = field(metadata=stored_as("supported"))
    unsupported_reasons: list[str]


@dataclass(frozen=True, kw_only=True)
class FittedPoint(Point):
    fitted: float  # the law's score


@dataclass(frozen=True, kw_only=True)
class ScalingReport:
    score_column: str = field(metadata=stored_as("score"))
    family: str | None
    lower_is_better: bool
    ceiling: float
    A: float
    alpha: float
    B: float
    beta: float
    intervals: LawIntervals
    r_squared: float
    params_unit: float
    tokens_unit: float
    confidence: float
    size_exponent: float  # the optimal size grows as compute to this power
    token_flops: float  # the training FLOPs of a token are token_flops x (N / params_unit) ** token_flops_exponent
    token_flops_exponent: float
    max_params: int | None
    sizes: list[SizeReport]
    optima: list[Optimum]
    points: list[FittedPoint]
    notes: list[str]
    figures: list[str] = field(default_factory=list)  # paths
