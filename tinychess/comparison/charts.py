"""The data of a comparison's charts: training curves on four axes, and legality by ply. It does not import torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tinychess.artifacts.records import Row
from tinychess.artifacts.run_tables import RunTables, read_run_tables
from tinychess.comparison.grouping import RunGroup
from tinychess.comparison.limits import MAX_CURVES
from tinychess.evaluation.results import SuiteScore
from tinychess.utils.config import build_unknown_name_error, require_at_most

if TYPE_CHECKING:
    from tinychess.comparison.scoring import RunScores

Point = tuple[float, float]

PANELS_PER_CHART = 4
_X_LABELS = {"step": "steps", "tokens": "tokens", "flops": "FLOPs", "step_seconds": "seconds in training steps"}
_DEFAULT_CURVE_TITLES = {
    "loss": "Training loss",
    "validation_loss": "Validation loss",
    "diverse": "Share of first tries that are legal, in random positions",
    "illegal_diverse": "Probability of illegal moves, in random positions",
    "move_match": "Share of first tries that match the human move",
    "gradient_norm": "Gradient norm before clipping",
}
_BOOKKEEPING_COLUMNS = {*_X_LABELS, "moves", "seconds", "progress", "rate_factor"}
_MIN_PLOTTED_POSITION_COUNT = 20  # in a range of plies


@dataclass(frozen=True)
class Line:
    """One run."""

    group_index: int
    points: list[Point]


@dataclass(frozen=True, kw_only=True)
class Panel:
    title: str = ""
    x_label: str
    lines: list[Line]


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A row of panels that share their y axis."""

    title: str
    y_label: str
    panels: list[Panel]
    allows_log_scale: bool


def _list_points(rows: list[Row], x_column: str, y_column: str) -> list[Point]:
    points = [(row[x_column], row[y_column]) for row in rows if x_column in row and y_column in row]
    return [point for point in points if all(map(math.isfinite, point))]


def _select_rows(tables: RunTables, column: str) -> list[Row]:
    return tables.curves if any(column in row for row in tables.curves) else tables.metrics


def _list_columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _select_columns(all_tables: Sequence[RunTables], requested_columns: Sequence[str]) -> list[str]:
    """By default, a run with custom code adds all its logged losses and metrics to the standard curves."""
    available_columns = _list_columns([row for tables in all_tables for row in (*tables.curves, *tables.metrics)])
    require_at_most("The number of --curve columns", len(requested_columns), MAX_CURVES)
    for column in requested_columns:
        if column not in available_columns:
            raise build_unknown_name_error("curve", column, available_columns)
    if requested_columns:
        return list(dict.fromkeys(requested_columns))
    custom_rows = [row for tables in all_tables if tables.record.parse_recipe().custom_files for row in tables.curves]
    columns = dict.fromkeys([*_DEFAULT_CURVE_TITLES, *_list_columns(custom_rows)])
    return [column for column in columns if column in available_columns and column not in _BOOKKEEPING_COLUMNS][
        :MAX_CURVES
    ]


def _build_curve_chart(column: str, tables_by_group: Sequence[Sequence[RunTables]]) -> Chart:
    rows_by_run = [
        (group_index, _select_rows(tables, column))
        for group_index, group_tables in enumerate(tables_by_group)
        for tables in group_tables
    ]
    panels = [
        Panel(x_label=x_label, lines=[Line(index, _list_points(rows, x_column, column)) for index, rows in rows_by_run])
        for x_column, x_label in _X_LABELS.items()
    ]
    title = _DEFAULT_CURVE_TITLES.get(column, column)
    if missing_count := sum(not line.points for line in panels[0].lines):
        title += f" (not recorded in {missing_count} of {len(rows_by_run)} runs)"
    return Chart(title=title, y_label=column, panels=panels, allows_log_scale=True)


def build_curve_charts(groups: Sequence[RunGroup], requested_columns: Sequence[str]) -> tuple[list[Chart], list[str]]:
    """Return a chart for each column of curves.csv or metrics.csv, and notes on them."""
    tables_by_directory = {run.directory: read_run_tables(run.directory) for group in groups for run in group.runs}
    tables_by_group = [[tables_by_directory[run.directory] for run in group.runs] for group in groups]
    columns = _select_columns(list(tables_by_directory.values()), requested_columns)
    notes = [
        f"The FLOPs of {directory} are those of a built-in model: an earlier version trained its custom code."
        for directory, tables in tables_by_directory.items()
        if tables.has_estimated_flops
    ]
    return [_build_curve_chart(column, tables_by_group) for column in columns], notes


def _list_ply_points(score: SuiteScore) -> list[Point]:
    large_ranges = [each for each in score.by_ply if each.legality.position_count >= _MIN_PLOTTED_POSITION_COUNT]
    return [(each.mean_ply, 100 * (each.legality.first_try.rate or 0)) for each in large_ranges or score.by_ply]


def build_ply_charts(groups: Sequence[RunGroup], scores_by_run: Mapping[Path, "RunScores"], split: str) -> list[Chart]:
    """Return a panel for each suite, with PANELS_PER_CHART in a chart."""
    first_scores = next(iter(scores_by_run.values()))
    legality_names = [name for name, score in first_scores.items() if not score.summary.move_match]
    panels = []
    for name in legality_names or first_scores:
        lines = [
            Line(group_index, _list_ply_points(scores_by_run[run.directory][name]))
            for group_index, group in enumerate(groups)
            for run in group.runs
        ]
        panels.append(Panel(title=name, x_label="plies played", lines=lines))
    chart_count = math.ceil(len(panels) / PANELS_PER_CHART)
    panel_count = math.ceil(len(panels) / chart_count)  # five panels make rows of three and two
    return [
        Chart(
            title=f"Legality by ply, on the {split} split",
            y_label="legal at first try (%)",
            panels=panels[start : start + panel_count],
            allows_log_scale=False,
        )
        for start in range(0, len(panels), panel_count)
    ]
