"""The HTML page of a sweep."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tinychess.artifacts.records import Row
from tinychess.evaluation.figures import SuiteFigures
from tinychess.reports.drawing import Bar, LineChart, Series, build_line_chart
from tinychess.reports.pages import COLOR_COUNT, build_card, get_environment
from tinychess.reports.tables import Table, build_score_table
from tinychess.reports.trials import (
    Finalist,
    TokenizerSummary,
    TrialSummary,
    build_failure_table,
    build_finalist_table,
    build_tokenizer_table,
    build_trial_score_table,
    build_trial_settings_table,
    format_rate_cells,
    format_setting,
    list_rate_keys,
    sort_trials,
)
from tinychess.utils.json_types import JsonValue


@dataclass(frozen=True, kw_only=True)
class LongRun:
    """The run that trains the winner further."""

    trial_number: int
    init_name: str | None  # the sweep's run whose weights it starts from; None if another machine trained the trial
    scaled_settings: dict[str, tuple[JsonValue, JsonValue]]  # the trial's value and this run's, by dotted key
    curves: list[Row]
    metrics: list[Row]


@dataclass(frozen=True, kw_only=True)
class _LongRunSection:
    run: LongRun
    setting_changes: list[str]
    loss_chart: LineChart | None
    validation_table: Table


def _build_learning_curves(trials: Sequence[TrialSummary], is_timed: bool) -> LineChart | None:
    all_series = []
    for rank, trial in enumerate(sort_trials(trials)):
        curve = trial.curve if is_timed else [(number, value) for number, (_, value) in enumerate(trial.curve, 1)]
        points = [point for point in curve if all(map(math.isfinite, point))]
        if points:
            css_class = f"c{rank}" if rank < COLOR_COUNT else "background"
            all_series.append(Series(f"{trial.number}: {trial.label}", points, css_class))
    x_label = "seconds" if is_timed else "validation (evenly spaced over the budget)"
    return build_line_chart(all_series, x_label, "objective (lower is better)", allow_log_scale=True)


def _build_importance_bars(importances: Mapping[str, float]) -> list[Bar]:
    finite_importances = {key: value for key, value in importances.items() if math.isfinite(value)}
    maximum = max(finite_importances.values(), default=0) or 1
    return [
        Bar(label=key, length=100 * importance / maximum, text=f"{importance:.0%}")
        for key, importance in sorted(finite_importances.items(), key=lambda item: -item[1])
    ]


def _build_validation_table(metrics: Sequence[Row]) -> Table:
    rate_keys = list_rate_keys(metrics)
    rows = [
        [
            f"{row['step']:,.0f}",
            f"{row['seconds']:,.0f}",
            f"{row['tokens']:,.0f}",
            f"{row['validation_loss']:.4f}",
            *format_rate_cells(row, rate_keys),
        ]
        for row in metrics
    ]
    columns = ["step", "seconds", "tokens", "validation loss", *rate_keys]
    return Table("Validations of the long run", columns, rows, text_column_count=0)


def _build_long_run_section(run: LongRun) -> _LongRunSection:
    loss_series = [
        Series("validation", [(row["step"], row["validation_loss"]) for row in run.metrics], "c1"),
        Series("training", [(row["step"], row["loss"]) for row in run.curves], "c0"),
    ]
    return _LongRunSection(
        run=run,
        setting_changes=[
            f"{key} from {format_setting(trial_value)} to {format_setting(value)}"
            for key, (trial_value, value) in run.scaled_settings.items()
        ],
        loss_chart=build_line_chart(loss_series, "step", "loss", allow_log_scale=True),
        validation_table=_build_validation_table(run.metrics),
    )


def render_sweep_page(
    title: str,
    trials: Sequence[TrialSummary],
    importances: Mapping[str, float],
    suites: Mapping[str, SuiteFigures],
    *,
    finalists: Sequence[Finalist] = (),
    tokenizers: Sequence[TokenizerSummary] = (),
    winner_number: int | None = None,
    long_run: LongRun | None = None,
    is_timed: bool = True,
    is_entry_kept: bool = False,
) -> str:
    """`suites` holds the winner's figures. Without a `long_run`, the winning trial itself was scored.

    `is_timed` is whether trials got equal seconds, and not equal steps, tokens or FLOPs. `is_entry_kept` is whether
    the sweep was given more time, which gave no better model.
    """
    template = get_environment().get_template("sweep.html.jinja")
    return template.render(
        title=title,
        cards=[build_card(name, figures) for name, figures in suites.items()],
        score_table=build_score_table(suites) if suites else None,
        winner_number=winner_number,
        long_run=_build_long_run_section(long_run) if long_run else None,
        is_entry_kept=is_entry_kept,
        tokenizer_table=build_tokenizer_table(tokenizers, winner_number),
        finalist_table=build_finalist_table(finalists, trials),
        trial_score_table=build_trial_score_table(trials, winner_number),
        settings_table=build_trial_settings_table(trials, winner_number),
        failure_table=build_failure_table(trials),
        learning_curves=_build_learning_curves(trials, is_timed),
        importance_bars=_build_importance_bars(importances),
    )
