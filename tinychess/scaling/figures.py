"""The five figures. Each shows the points. The only optima that they mark are the report's supported ones."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.typing import ColorType

from tinychess.scaling.analysis import Analysis, SizeGroup
from tinychess.scaling.points import format_count
from tinychess.scaling.records import Optimum

_EXTRAPOLATION_FACTOR = 10  # how far past the points a curve is drawn
_MAX_LEGEND_SIZES = 10
_REFERENCE_BUDGET_COUNT = 5
_SCORE_MARGIN = 0.15  # how far the score axis extends past the worst point, as a fraction of the points' range


def _list_colors(count: int) -> np.ndarray:
    return colormaps["viridis"](np.linspace(0, 0.85, count))


def _iterate_size_styles(analysis: Analysis) -> Iterator[tuple[SizeGroup, ColorType, str | None]]:
    """Yield each size with its colour and its legend label, which at most _MAX_LEGEND_SIZES of them have."""
    groups = analysis.size_groups
    label_interval = math.ceil(len(groups) / _MAX_LEGEND_SIZES)
    for index, (group, color) in enumerate(zip(groups, _list_colors(len(groups)), strict=True)):
        label = f"{format_count(group.params)} parameters" if index % label_interval == 0 else None
        yield group, color, label


def _get_values(group: SizeGroup, attribute: str) -> np.ndarray:
    return np.array([getattr(point, attribute) for point in group.points], float)  # None becomes NaN: not drawn


def _plot_curve(
    axes: Axes, x: np.ndarray, y: np.ndarray, is_solid: np.ndarray, color: ColorType, label: str | None = None
) -> None:
    axes.plot(x, y, "--", linewidth=1, color=color)
    axes.plot(x, np.where(is_solid, y, np.nan), color=color, label=label)


def _mask_impossible_scores(scores: np.ndarray, analysis: Analysis) -> np.ndarray:
    low, high = analysis.law.score_range
    return np.where((low <= scores) & (scores <= high), scores, np.nan)


def _plot_optima(axes: Axes, optima: Sequence[Optimum], x_attribute: str) -> None:
    styles = (False, "*", 15, "the best size"), (True, "s", 7, "the best size is --max-params")
    for is_capped, marker, size, label in styles:
        if marked := [optimum for optimum in optima if optimum.is_supported and optimum.is_capped == is_capped]:
            x = [getattr(optimum, x_attribute) for optimum in marked]
            scores = [optimum.score for optimum in marked]
            axes.plot(x, scores, marker, color="crimson", markersize=size, zorder=4, label=label)


def _limit_score_axis(axes: Axes, analysis: Analysis) -> None:
    """Keep the axis within the possible scores, and near the points on the side where the law diverges."""
    scores = [score for point in analysis.points for score in (point.score, point.pre_anneal) if score is not None]
    margin = _SCORE_MARGIN * (max(scores) - min(scores))
    low, high = axes.get_ylim()
    if analysis.law.sign > 0:
        low = max(low, min(scores) - margin)
    else:
        high = min(high, max(scores) + margin)
    score_range = analysis.law.score_range
    axes.set_ylim(score_range.clip_score(low), score_range.clip_score(high))


def _format_count_axis(axes: Axes, label: str) -> None:
    axes.set(xscale="log", xlabel=label)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_count(value)))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _plot_annealing(axes: Axes, analysis: Analysis, optima: Sequence[Optimum]) -> None:
    for group, color, label in _iterate_size_styles(analysis):
        tokens = _get_values(group, "tokens")
        pre_anneal_scores = _get_values(group, "pre_anneal")
        scores = _get_values(group, "score")
        axes.plot(tokens, scores, "o-", color=color, label=label)
        axes.plot(tokens, pre_anneal_scores, "o:", color=color, markerfacecolor="white")
        axes.vlines(tokens, pre_anneal_scores, scores, color=color, alpha=0.2)
    axes.set_title("Before annealing (open) and after (filled)")
    _format_count_axis(axes, "the branch's tokens")


def _get_flop_label(analysis: Analysis) -> str:
    return "training FLOPs" if analysis.has_counted_flops else "training FLOPs (6ND)"


def _compute_iso_flop_curve(analysis: Analysis, params: np.ndarray, budget: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the law's score at each of `params`, and whether that size and its tokens are in the measured ranges."""
    tokens = np.array([analysis.solver.flop_cost.compute_tokens(budget, size) for size in params])
    measured_tokens = [point.tokens for point in analysis.points]
    is_measured = (analysis.size_groups[0].params <= params) & (params <= analysis.size_groups[-1].params)
    is_measured &= (min(measured_tokens) <= tokens) & (tokens <= max(measured_tokens))
    return _mask_impossible_scores(analysis.law.predict_score(params, tokens), analysis), is_measured


def _annotate_peak(axes: Axes, x: np.ndarray, scores: np.ndarray, sign: int, text: str) -> None:
    """Curves of different budgets converge at small sizes, and are apart at their peaks."""
    index = np.nanargmax(sign * scores)
    alignment = "right" if index > len(x) / 2 else "left"
    peak = x[index], scores[index]
    axes.annotate(text, peak, (0, -14 * sign), textcoords="offset points", ha=alignment, color="crimson", size="small")


def _plot_iso_flop(axes: Axes, analysis: Analysis, optima: Sequence[Optimum]) -> None:
    points = analysis.points
    flop_optima = [optimum for optimum in optima if optimum.device_hours is None]
    measured_flops = [point.flops for point in points]
    flop_norm = LogNorm(min(measured_flops), max(measured_flops))
    colormap = ListedColormap(_list_colors(256))
    min_params = analysis.size_groups[0].params
    max_params = analysis.size_groups[-1].params
    size_margin = min(_EXTRAPOLATION_FACTOR, max_params / min_params) ** 0.5
    params = np.geomspace(min_params / size_margin, max_params * size_margin, 200)
    for budget in np.geomspace(min(measured_flops), max(measured_flops), _REFERENCE_BUDGET_COUNT + 2)[1:-1]:
        _plot_curve(axes, params, *_compute_iso_flop_curve(analysis, params, budget), colormap(flop_norm(budget)))
    for index, optimum in enumerate(flop_optima):
        scores, is_measured = _compute_iso_flop_curve(analysis, params, optimum.flops)
        _plot_curve(axes, params, scores, is_measured, "crimson", None if index else "the report's budgets")
        if len(flop_optima) <= _MAX_LEGEND_SIZES and np.isfinite(scores).any():
            _annotate_peak(axes, params, scores, analysis.law.sign, f"{optimum.flops:.2g}")
    sizes = [point.params for point in points]
    measured_scores = [point.score for point in points]
    markers = axes.scatter(sizes, measured_scores, c=measured_flops, cmap=colormap, norm=flop_norm, zorder=3)
    markers.set(edgecolor="white", label="measured")
    axes.figure.colorbar(markers, label=_get_flop_label(analysis))
    _plot_optima(axes, flop_optima, "params")
    axes.set(xscale="log", xlim=(params[0], params[-1]))
    if (cap := analysis.solver.max_params) and params[0] <= cap <= params[-1]:
        axes.axvline(cap, color="gray", linestyle=":", label="--max-params")
    axes.set_title("The law at fixed compute (dashed: extrapolated)")
    _format_count_axis(axes, "parameters")


def _plot_score_by_cost(
    axes: Axes, analysis: Analysis, cost_attribute: str, solve_budget: Callable[[float], Optimum] | None
) -> None:
    for group, color, label in _iterate_size_styles(analysis):
        costs = _get_values(group, cost_attribute)
        axes.plot(costs, _get_values(group, "score"), "o-", linewidth=1, color=color, label=label)
    if solve_budget is None:
        return
    costs = np.concatenate([_get_values(group, cost_attribute) for group in analysis.size_groups])
    budgets = np.geomspace(np.nanmin(costs), np.nanmax(costs) * _EXTRAPOLATION_FACTOR, 80)
    optima = [solve_budget(budget) for budget in budgets]
    scores = np.array([analysis.law.predict_score(optimum.params, optimum.tokens) for optimum in optima])
    is_supported = np.array([optimum.is_supported for optimum in optima])
    cap = analysis.solver.max_params
    label = f"the law at its best size up to {format_count(cap)}" if cap else "the law at its best size"
    _plot_curve(axes, budgets, _mask_impossible_scores(scores, analysis), is_supported, "black", label)
    y_limits = axes.get_ylim()  # restored below: a wide interval would compress the points
    low, high = np.array([optimum.intervals.score for optimum in optima]).T
    axes.fill_between(budgets, low, high, color="black", alpha=0.1, linewidth=0, label="95% interval")
    axes.set_ylim(y_limits)


def _plot_frontier(axes: Axes, analysis: Analysis, optima: Sequence[Optimum]) -> None:
    _plot_score_by_cost(axes, analysis, "flops", analysis.solver.solve_flop_budget)
    _plot_optima(axes, [optimum for optimum in optima if optimum.device_hours is None], "flops")
    axes.set(xscale="log", xlabel=_get_flop_label(analysis))
    axes.set_title("The compute frontier (dashed: not supported by the fit)")


def _plot_wall_clock(axes: Axes, analysis: Analysis, optima: Sequence[Optimum]) -> None:
    solver = analysis.solver
    _plot_score_by_cost(axes, analysis, "device_hours", solver.solve_hour_budget if solver.hour_cost else None)
    _plot_optima(axes, [optimum for optimum in optima if optimum.device_hours is not None], "device_hours")
    axes.set_title("The score for the time spent (dashed: not supported by the fit)")
    _format_count_axis(axes, "device hours")


def _plot_projection(axes: Axes, analysis: Analysis, optima: Sequence[Optimum]) -> None:
    max_tokens = max(point.tokens for point in analysis.points) * _EXTRAPOLATION_FACTOR
    for group, color, label in _iterate_size_styles(analysis):
        tokens = np.geomspace(group.points[0].tokens, max_tokens, 200)
        axes.plot(_get_values(group, "tokens"), _get_values(group, "score"), "o", color=color, label=label)
        if group.curve:
            curve_scores = _mask_impossible_scores(group.curve.predict_score(tokens), analysis)
            _plot_curve(axes, tokens, curve_scores, tokens <= group.points[-1].tokens, color)
        law_scores = _mask_impossible_scores(analysis.law.predict_score(group.params, tokens), analysis)
        axes.plot(tokens, law_scores, ":", color=color, linewidth=1)
    axes.set_title("Each size's own curve (dashed: extrapolated; dotted: the joint law)")
    _format_count_axis(axes, "tokens")


class FigureSpec(NamedTuple):
    plot: Callable[[Axes, Analysis, Sequence[Optimum]], None]
    required_attribute: str  # the figure is drawn only if some point has this attribute
    requirement: str = ""  # how a user supplies that attribute, if it is optional


FIGURES = {
    "anneal": FigureSpec(_plot_annealing, "pre_anneal", "runs from `train --branches`, or a column pre_anneal_SCORE"),
    "iso-flop": FigureSpec(_plot_iso_flop, "flops"),
    "frontier": FigureSpec(_plot_frontier, "flops"),
    "projection": FigureSpec(_plot_projection, "tokens"),
    "wall-clock": FigureSpec(
        _plot_wall_clock, "device_hours", "--tflops, or a column device_hours or tokens_per_second"
    ),
}


def draw_figure(name: str, analysis: Analysis, optima: Sequence[Optimum] = ()) -> Figure | None:
    """Return the figure `name` with the report's `optima`, or None if no point has its required attribute."""
    spec = FIGURES[name]
    if all(getattr(point, spec.required_attribute) is None for point in analysis.points):
        return None
    figure = Figure(figsize=(7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    spec.plot(axes, analysis, optima)
    _limit_score_axis(axes, analysis)
    axes.set_ylabel(analysis.score_column, parse_math=False, usetex=False)
    axes.grid(alpha=0.25)
    axes.legend(loc="best", fontsize="small")  # with the default `loc`, matplotlib warns if there are many points
    return figure


def render_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()
